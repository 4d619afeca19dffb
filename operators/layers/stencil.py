"""Depthwise convolution as a traced kernel: a weighted sum of shifted views of each plane.

A padded plane is one row of the row driver, so each place in the window is the same buffer at
another offset, and its weight is a value of the row. A stride splits the plane into phases,
within which the stride is 1.
"""

import array
import functools
import itertools
import math
import operator
import threading
from typing import Any

from operators.layers.patches import GPU_BLOCK, Sweeps
from opreg import Array, Tensor
from opreg.core.dtypes import DType
from opreg.device.context import CPU, Context, array_module
from opreg.device.memory import allocate
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import Level
from opreg.kernel.program import Kernel, Launch, Operand, load
from opreg.storage import Dense

MAX_TAPS = 49  # Each place in the window is two operands of the kernel.
CPU_BLOCK = 1 << 17  # elements of scratch
_VECTOR = 16  # Rows are a multiple of this, which spares the driver its tails.
_KEPT = 32  # stencils


def suits(weight: Array, groups: int) -> bool:
    """Whether each filter has a channel of its own, and a small window."""
    return bool(weight.shape[:2] == (groups, 1) and math.prod(weight.shape[2:]) <= MAX_TAPS)


def convolve(
    ctx: Context, image: Array, weight: Array, bias: Array | None, sweeps: Sweeps, out: Array
) -> None:
    """Fills out, which is contiguous, with the response."""
    xp, (batch, channels) = array_module(ctx), image.shape[:2]
    table = xp.empty((weight[0].size + 1, batch, channels), out.dtype)
    table[:-1] = weight.reshape(channels, 1, -1).T
    table[-1] = 0 if bias is None else bias
    factors = table.reshape(len(table), -1)
    planes, targets = image.reshape(-1, *image.shape[2:]), out.reshape(-1, *out.shape[2:])

    stencil = _kept_stencil(sweeps, len(planes), out.dtype, ctx, threading.get_ident())
    stencil = stencil or _Stencil(sweeps, len(planes), out.dtype, ctx)
    for start in range(0, len(planes), stencil.capacity):
        block = slice(start, start + stencil.capacity)
        stencil.apply(planes[block], factors[:, block], targets[block])


@functools.lru_cache(_KEPT)
def _kept_stencil(
    sweeps: Sweeps, planes: int, dtype: DType, ctx: Context, thread: int
) -> "_Stencil | None":
    """Setting up costs as much as a small layer, so each thread keeps those with small scratch."""
    small = ctx is CPU and math.prod(sweep.extent for sweep in sweeps) <= CPU_BLOCK
    return _Stencil(sweeps, planes, dtype, ctx) if small else None


@functools.cache
def stencil_kernel(taps: int, dtype: DType) -> Kernel:
    """Its operands: a view for each tap, a weight for each tap, the bias and the result."""
    element, row = Operand(dtype), Operand(dtype, Level.ROW)
    operands = (*[element] * taps, *[row] * (taps + 1), element)
    *values, bias = (Tensor(load(number, each)) for number, each in enumerate(operands[:-1]))
    total = sum(map(operator.mul, values[:taps], values[taps:]), bias)
    return Kernel("depthwise", operands, ((len(operands) - 1, total.expression),), dtype)


class _Stencil:
    """Scratch for a block of planes, and the launch over it. The padding in it stays zero."""

    def __init__(self, sweeps: Sweeps, planes: int, dtype: DType, ctx: Context) -> None:
        # For each axis and each place in the window: a shift within a phase, and the phase.
        moves = [[divmod(k * s.dilate, s.stride) for k in range(s.kernel)] for s in sweeps]
        self.extents = [s.windows + move[-1][0] for s, move in zip(sweeps, moves, strict=True)]
        steps = [math.prod(self.extents[axis + 1 :]) for axis in range(len(sweeps))]
        taps = [tuple(zip(*tap, strict=True)) for tap in itertools.product(*moves)]
        phases = {phase for _, phase in taps}

        self.width = -(-math.prod(self.extents) // _VECTOR) * _VECTOR
        limit = CPU_BLOCK if ctx is CPU else GPU_BLOCK
        blocks = -(-planes * self.width * len(phases) // limit)
        self.capacity = -(-planes // blocks)
        size = self.capacity * self.width
        # The spare row keeps the shifted views of the last plane inside the buffer.
        buffers = {p: allocate((size + self.width,), dtype, ctx, zeroed=True) for p in phases}
        self.fills = [self._fill(sweeps, phase, buffers[phase][:size]) for phase in phases]
        views = [
            buffers[phase][sum(map(operator.mul, shifts, steps)) :][:size] for shifts, phase in taps
        ]
        self.factors = allocate((len(taps) + 1, self.capacity), dtype, ctx)
        result = allocate((size,), dtype, ctx)
        self.result = self._planes(result)[:, *(slice(sweep.windows) for sweep in sweeps)]

        executable = executable_for(stencil_kernel(len(taps), dtype), ctx)
        operands = [Dense(each) for each in (*views, *self.factors, result)]
        self.launch = Launch(executable, operands, array.array("d"), self.capacity, self.width)

    def _planes(self, buffer: Array) -> Array:
        rows = buffer.reshape(self.capacity, self.width)
        return rows[:, : math.prod(self.extents)].reshape(self.capacity, *self.extents)

    def _fill(self, sweeps: Sweeps, phase: tuple[int, ...], buffer: Array) -> tuple[Array, Any]:
        """The part of a phase that is not padding, and the elements of a plane that go there."""
        axes = zip(sweeps, phase, self.extents, strict=True)
        places, elements = zip(*(s.inside(at, s.stride, n) for s, at, n in axes), strict=True)
        return self._planes(buffer)[:, *places], (slice(None), *elements)

    def apply(self, planes: Array, factors: Array, out: Array) -> None:
        count = self.launch.count = len(planes)
        for target, elements in self.fills:
            target[:count] = planes[elements]
        self.factors[:, :count] = factors
        self.launch()
        out[...] = self.result[:count]
