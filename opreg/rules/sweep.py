"""Lays an elementwise rule over the loop drivers, with broadcasting and without temporaries.

The output is seen as a matrix. Along a row, each input either varies in full or is constant, and
an input with fewer rows than the output is reached through an index.
"""

import array
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from opreg.core.dtypes import INT64, DType, is_float, widened
from opreg.core.errors import OpregTypeError
from opreg.core.inference import Shape
from opreg.device.context import Context, activated, array_module
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import Level, ordered
from opreg.kernel.functions import row_sum
from opreg.kernel.program import Executable, Kernel, Launch, Operand, Reach, load, scalar
from opreg.kernel.repeatability import traced_repeatably
from opreg.kernel.tracer import Tensor
from opreg.storage import Dense, Spec

Trace = Callable[[Sequence[Tensor]], Tensor]


@dataclass(frozen=True, eq=False)
class Formula:
    """A call as a traced function of one element of each input. Graphs fuse these."""

    trace: Callable[..., Tensor]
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


def kernel_of(name: str, trace: Trace, inputs: Sequence[Operand], summed: bool = False) -> Kernel:
    """The kernel on some inputs of one dtype, and then the output."""
    dtype = inputs[0].dtype
    loads = [load(number, operand) for number, operand in enumerate(inputs)]
    result = Tensor(traced_repeatably(lambda: trace([*map(Tensor, loads)]).expression))
    if any(node.name in ("row_sum", "row_width") for node in ordered([result.expression])):
        raise OpregTypeError("row_sum and row_mean are for update rules")
    out = Operand(dtype, Level.ROW if summed else Level.ELEMENT)
    stores = ((len(inputs), (row_sum(result) if summed else result).expression),)
    real = np.dtype("int8") if dtype.kind == "b" else widened(dtype)
    return Kernel(name, (*inputs, out), stores, real)


class Sweep:
    """The kernel and the loop for a formula."""

    def __init__(self, name: str, formula: Formula, dtype: DType, ctx: Context) -> None:
        whole, padded, self.ctx = formula.domain, formula.padded, ctx
        cuts = [len(whole) - formula.summed] if formula.summed else range(len(whole) + 1)
        cut = next(at for at in cuts if splits_at(at, whole, padded))
        operands = [_operand(shape, whole, dtype, cut) for shape in padded]
        self.kernel = kernel_of(name, formula.trace, operands, bool(formula.summed))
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
    reach = Reach.DIRECT if shape[:cut] == whole[:cut] else Reach.INDEXED
    return Operand(dtype, level, reach)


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
    rule: Callable[..., Tensor],
    inputs: Sequence[Dense],
    numbers: Sequence[float] = (),
    shapes: Sequence[Shape] | None = None,
) -> Dense:
    """For array functions: fills out with rule(*inputs, *numbers), traced and compiled.

    The operands are plain and of one dtype. The inputs are broadcast as if they had `shapes`.
    """
    seen = tuple(shapes or [each.spec.shape for each in inputs])
    sweep = _sweep_of(rule, len(numbers), seen, out.spec)
    executable = executable_for(sweep.kernel, out.spec.ctx)
    sweep.launch(executable, (*inputs, out), array.array("d", numbers))()
    return out


@functools.lru_cache(maxsize=256)
def _sweep_of(
    rule: Callable[..., Tensor], numbers: int, shapes: tuple[Shape, ...], out: Spec
) -> Sweep:
    scalars = [scalar(number) for number in range(numbers)]
    formula = Formula(lambda values: rule(*values, *scalars), shapes, out.shape)
    return Sweep(rule.__name__.strip("_"), formula, out.dtype, out.ctx)
