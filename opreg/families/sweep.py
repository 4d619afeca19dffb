"""Lays an elementwise rule over the loop drivers, with broadcasting and without temporaries.

The output is seen as a matrix. Along a row, each input either varies in full or is constant, and
an input with fewer rows than the output is reached through an index.
"""

import array
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from opreg.context import Context, activated, array_module
from opreg.dtypes import INT64, is_float, widened
from opreg.errors import OpregTypeError
from opreg.inference import Shape
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import Level
from opreg.kernel.program import Executable, Kernel, Launch, Operand, Reach, load, scalar
from opreg.kernel.tracer import Tensor
from opreg.storage import Dense, Spec

Trace = Callable[[Sequence[Tensor]], Tensor]


def kernel_of(name: str, trace: Trace, inputs: Sequence[Operand]) -> Kernel:
    """The kernel on some inputs of one dtype, and then the output."""
    dtype = inputs[0].dtype
    result = trace([Tensor(load(number, operand)) for number, operand in enumerate(inputs)])
    real = np.dtype("int8") if dtype.kind == "b" else widened(dtype)
    kernel = Kernel(name, (*inputs, Operand(dtype)), ((len(inputs), result.expression),), real)
    if any(node.name in ("row_sum", "row_width") for node in kernel.nodes):
        raise OpregTypeError("row_sum and row_mean are for update rules")
    return kernel


class Sweep:
    """The kernel and the loop for inputs of some shapes, which broadcast to the output's."""

    def __init__(self, name: str, trace: Trace, shapes: Sequence[Shape], out: Spec) -> None:
        whole, self.ctx = out.shape, out.ctx
        padded = [
            (1,) * (len(whole) - len(shape)) + shape if 0 < out.size != math.prod(shape) else whole
            for shape in shapes
        ]
        cut = next(
            at
            for at in range(len(whole) + 1)
            if all(shape[at:] == whole[at:] or math.prod(shape[at:]) == 1 for shape in padded)
        )
        self.kernel = kernel_of(name, trace, [_operand(shape, out, cut) for shape in padded])
        self.indexed = [(padded[number][:cut], whole[:cut]) for number in self.kernel.indexed]
        self.count, self.width = out.size, 1
        if self.kernel.by_rows:
            self.count, self.width = math.prod(whole[:cut]), math.prod(whole[cut:])

    def launch(
        self, executable: Executable, operands: Sequence[Dense], scalars: "array.array[float]"
    ) -> Launch:
        indexes = [_row_index(*pair, self.ctx) for pair in self.indexed] if self.indexed else ()
        return Launch(executable, operands, scalars, self.count, self.width, indexes)


def _operand(shape: Shape, out: Spec, cut: int) -> Operand:
    # Uniform values pass through float64, which would round large integers.
    if math.prod(shape) == 1 < out.size and is_float(out.dtype):
        return Operand(out.dtype, Level.UNIFORM)
    level = Level.ELEMENT if shape[cut:] == out.shape[cut:] else Level.ROW
    reach = Reach.DIRECT if shape[:cut] == out.shape[:cut] else Reach.INDEXED
    return Operand(out.dtype, level, reach)


@functools.lru_cache(maxsize=32)
def _row_index(own: Shape, whole: Shape, ctx: Context) -> Dense:
    xp = array_module(ctx)
    with activated(ctx):
        rows = xp.arange(math.prod(own), dtype=INT64).reshape(own)
        return Dense.copy_of(xp.broadcast_to(rows, whole).reshape(-1))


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
    return Sweep(rule.__name__.strip("_"), lambda values: rule(*values, *scalars), shapes, out)
