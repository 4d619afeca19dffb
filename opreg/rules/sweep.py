"""Lays an elementwise rule over the loop drivers, with broadcasting and without temporaries.

The output is seen as a matrix. Along a row, each input either varies in full or is constant, and
an input with fewer rows than the output is reached through an index.
"""

import array
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opreg.core.dtypes import INT64, DType, is_float, widened
from opreg.core.inference import Shape
from opreg.device.context import Context, activated, array_module
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import ALONG_ROWS, Expression, Level
from opreg.kernel.functions import row_sum
from opreg.kernel.program import Executable, Kernel, Launch, Operand, Reach, load, scalar
from opreg.kernel.repeatability import traced_repeatably
from opreg.kernel.tracer import Tensor, as_expression
from opreg.runtime.planned import Preparer, Slot
from opreg.storage import Dense, Spec

Trace = Callable[[Sequence[Tensor]], Tensor | tuple[Tensor, ...]]


@dataclass(frozen=True, eq=False)
class Formula:
    """A call as a traced function of one element of each input. Graphs fuse these."""

    trace: Callable[..., Any]
    """Takes the elements, and optionally the number of the kernel's scalar that is its first."""
    shapes: Sequence[Shape]
    """How the inputs are seen, each broadcasting to the domain."""
    domain: Shape
    summed: int = 0
    """The output is the sum along so many of the domain's last axes."""
    repeats: bool = False
    """It does little but repeat its input, so each reader may as well do that for itself."""

    @functools.cached_property
    def padded(self) -> list[Shape]:
        """The shapes, with the domain's rank."""
        whole, size = self.domain, math.prod(self.domain)
        return [
            (1,) * (len(whole) - len(shape)) + shape if 0 < size != math.prod(shape) else whole
            for shape in self.shapes
        ]


def splits_at(cut: int, domain: Shape, shapes: Iterable[Shape]) -> bool:
    """Whether the axes from cut on can be the rows, for inputs of some padded shapes."""
    return all(shape[cut:] == domain[cut:] or math.prod(shape[cut:]) == 1 for shape in shapes)


def kernel_of(
    name: str, trace: Trace, inputs: Sequence[Operand], outputs: Sequence[Operand]
) -> Kernel:
    """The kernel on some inputs and then some outputs. It computes in their widest float."""
    loads = [load(number, operand) for number, operand in enumerate(inputs)]

    def results() -> list[Expression]:
        returned = trace([*map(Tensor, loads)])
        return [*map(as_expression, returned if isinstance(returned, tuple) else [returned])]

    operands, dtype = (*inputs, *outputs), outputs[0].dtype
    floats = [widened(each.dtype) for each in operands if is_float(each.dtype)]
    whole = np.dtype("int8") if dtype.kind == "b" else dtype
    real = max(floats, key=lambda each: each.itemsize, default=whole)
    return Kernel(name, operands, tuple(enumerate(traced_repeatably(results), len(inputs))), real)


class Sweep:
    """The kernel and the loop for a formula."""

    def __init__(
        self, name: str, formula: Formula, dtypes: Sequence[DType], outputs: Sequence[Spec]
    ) -> None:
        """dtypes are those of the inputs. An output smaller than the domain has a value a row."""
        whole, padded, self.ctx = formula.domain, formula.padded, outputs[0].ctx
        full = -1 if formula.summed else math.prod(whole)
        levels = (Level.ELEMENT if out.size == full else Level.ROW for out in outputs)
        stored = [Operand(out.dtype, level) for out, level in zip(outputs, levels, strict=True)]

        def summed(values: Sequence[Tensor]) -> Tensor:
            return row_sum(formula.trace(values))

        def kernel_at(cut: int) -> Kernel:
            pairs = zip(padded, dtypes, strict=True)
            inputs = [_operand(shape, whole, dtype, cut) for shape, dtype in pairs]
            return kernel_of(name, summed if formula.summed else formula.trace, inputs, stored)

        cuts = [len(whole) - formula.summed] if formula.summed else range(len(whole) + 1)
        cut = next(at for at in cuts if splits_at(at, whole, padded))
        self.kernel = kernel_at(cut)
        self.along_rows = not formula.summed and any(
            n.name in ALONG_ROWS for n in self.kernel.nodes
        )
        """The formula has row reductions of its own, which are along the last axis."""
        if self.along_rows and cut != len(whole[:-1]):
            self.kernel = kernel_at(cut := len(whole[:-1]))
        self.indexed = [(padded[number][:cut], whole[:cut]) for number in self.kernel.indexed]
        self.count, self.width = math.prod(whole), 1
        if self.kernel.by_rows:
            self.count, self.width = math.prod(whole[:cut]), math.prod(whole[cut:])

    def launch(
        self, executable: Executable, operands: Sequence[Dense], scalars: "array.array[float]"
    ) -> Launch:
        indexes = [_row_index(*pair, self.ctx) for pair in self.indexed] if self.indexed else ()
        return Launch(executable, operands, scalars, self.count, self.width, indexes)


def _operand(shape: Shape, whole: Shape, dtype: DType, cut: int) -> Operand:
    # Uniform values pass through float64, which would round large integers.
    if math.prod(shape) == 1 < math.prod(whole) and is_float(dtype):
        return Operand(dtype, Level.UNIFORM)
    level = Level.ELEMENT if shape[cut:] == whole[cut:] else Level.ROW
    if shape[:cut] == whole[:cut]:
        return Operand(dtype, level)
    return Operand(dtype, level, Reach.FIRST if math.prod(shape[:cut]) == 1 else Reach.INDEXED)


def _row_index(own: Shape, whole: Shape, ctx: Context) -> Dense:
    """Only short ones are kept, to bound the memory. A long one is cheap beside its kernel."""
    return (_kept_index if math.prod(whole) <= 1 << 15 else _new_index)(own, whole, ctx)


def _new_index(own: Shape, whole: Shape, ctx: Context) -> Dense:
    xp = array_module(ctx)
    with activated(ctx):
        rows = xp.arange(math.prod(own), dtype=INT64).reshape(own)
        return Dense.copy_of(xp.broadcast_to(rows, whole).reshape(-1))


_kept_index = functools.lru_cache(maxsize=64)(_new_index)


def fill(
    out: Dense,
    rule: Callable[..., Tensor | tuple[Tensor, ...]],
    inputs: Sequence[Dense],
    numbers: Sequence[float] = (),
    shapes: Sequence[Shape] | None = None,
    *,
    others: Sequence[Dense] = (),
    domain: Shape | None = None,
) -> Dense:
    """For array functions: fills out with rule(*inputs, *numbers), traced and compiled.

    The operands are plain. The inputs are broadcast to the domain, by default out's shape, as if
    they had `shapes`. Any further results of the rule go to `others`.
    """
    seen = tuple(shapes or [each.spec.shape for each in inputs])
    dtypes, specs = tuple(x.spec.dtype for x in inputs), tuple(x.spec for x in (out, *others))
    sweep = _sweep_of(rule, len(numbers), seen, dtypes, domain or out.spec.shape, specs)
    executable = executable_for(sweep.kernel, out.spec.ctx)
    sweep.launch(executable, (*inputs, out, *others), array.array("d", numbers))()
    return out


def planned_fill(
    out: Slot,
    rule: Callable[..., Tensor],
    inputs: Sequence[Slot],
    numbers: Sequence[float],
    shapes: Sequence[Shape],
    domain: Shape | None = None,
) -> Preparer:
    """As fill, for a call that is being planned."""
    dtypes = tuple(each.spec.dtype for each in inputs)
    sweep = _sweep_of(
        rule, len(numbers), tuple(shapes), dtypes, domain or out.spec.shape, (out.spec,)
    )
    executable, scalars = executable_for(sweep.kernel, out.spec.ctx), array.array("d", numbers)
    chosen = operator.itemgetter(*[each.at for each in (*inputs, out)])
    return lambda operands: sweep.launch(executable, chosen(operands), scalars)


@functools.lru_cache(maxsize=256)
def _sweep_of(
    rule: Callable[..., Tensor | tuple[Tensor, ...]],
    numbers: int,
    shapes: tuple[Shape, ...],
    dtypes: tuple[DType, ...],
    domain: Shape,
    outputs: tuple[Spec, ...],
) -> Sweep:
    scalars = [scalar(number) for number in range(numbers)]
    formula = Formula(lambda values: rule(*values, *scalars), shapes, domain)
    return Sweep(rule.__name__.strip("_"), formula, dtypes, outputs)
