"""Runs a rule's matrix products, and finds memory for the matrices that they read and write."""

import contextvars
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opreg.core.annotations import Array
from opreg.core.dtypes import DType, named, widened
from opreg.core.inference import Shape
from opreg.device.context import Context, activated, array_module
from opreg.device.memory import allocate
from opreg.kernel.expression import Axes, Expression
from opreg.kernel.matrices import STORED, Product, dtype_in_memory, is_matrix
from opreg.kernel.program import Executable, run_each
from opreg.rules.launches import Launches
from opreg.rules.stages import Stage
from opreg.runtime.compute import Step
from opreg.runtime.totals import Totals
from opreg.storage import Dense


class Matrices(NamedTuple):
    """The operands of a product: plain, of one dtype, and with three axes if they are stacks."""

    out: Dense
    left: Dense
    right: Dense
    addend: Dense | None = None


def with_array_module(product: Product, matrices: Matrices) -> Step:
    """Sums are taken in float32 at the least, and rounded once."""
    out, left, right, addend = matrices
    ctx, wide = out.spec.ctx, widened(out.spec.dtype)

    def step() -> None:
        with activated(ctx), np.errstate(all="ignore"):
            first = left.array.astype(wide, copy=False)
            # NumPy halves the work when it sees one matrix times its own transpose.
            second = first if right is left else right.array.astype(wide, copy=False)
            pairs = zip((first, second), product.across, strict=True)
            factors = [each.swapaxes(-1, -2) if across else each for each, across in pairs]
            direct = out.array if out.spec.dtype == wide else None
            result: Array = array_module(ctx).matmul(*factors, out=direct)
            if product.alpha != 1:
                result *= product.alpha
            if addend:
                result += product.beta * addend.array.astype(wide, copy=False)
            if direct is None:
                out.array[...] = result

    return step


multiplier = contextvars.ContextVar[Callable[[Product, Matrices], Step]](
    "the library that multiplies", default=with_array_module
)
"""A front whose library has its own products sets this while calls are prepared."""

_Pool = dict[tuple[Context, DType, int, int], Dense]
_pools = weakref.WeakKeyDictionary[Totals, _Pool]()


class _Workspace:
    """Lends memory to one call's matrices, each until its last use.

    The calls of a joint step borrow the same memory, so each must run a round without a break.
    """

    def __init__(self, stages: Sequence[Stage], ctx: Context, totals: Totals | None) -> None:
        self._ctx, self._pool = ctx, _pools.setdefault(totals, {}) if totals else {}
        self._lent: dict[Expression, object] = {}
        self._last: dict[Expression, tuple[object, int]] = {}
        """The stage or product that is the last to read each, and its round."""
        for stage in stages:
            self._last.update(dict.fromkeys(stage.keys, (stage, stage.round)))
            for node in stage.products:
                self._last.update(dict.fromkeys((node, *node.arguments), (node, stage.round)))

    def lend(self, node: Expression, shape: Shape, round_: int) -> Dense:
        dtype, size = named(str(dtype_in_memory(node))), math.prod(shape)
        if not is_matrix(node) or self._last[node][1] != round_:  # Other calls may run meanwhile.
            return Dense(allocate(shape, dtype, self._ctx), owned=True)
        room = 1 << max(size - 1, 0).bit_length()
        keys = ((self._ctx, dtype, room, number) for number in itertools.count())
        self._lent[node] = key = next(key for key in keys if key not in self._lent.values())
        if key not in self._pool:
            self._pool[key] = Dense(allocate((room,), dtype, self._ctx), owned=True)
        return self._pool[key].view(self._pool[key].array[:size].reshape(shape))

    def release(self, reader: Stage | Expression) -> None:
        """Takes back what nothing after this stage or product reads."""
        self._lent = {n: key for n, key in self._lent.items() if self._last[n][0] is not reader}


class MatrixLaunches(Launches):
    """The steps of a rule that may keep values in memory, and multiply them."""

    def of(self, stages: Sequence[Stage], executables: Sequence[Executable]) -> Sequence[Step]:
        """The call's rounds."""
        # A shard's rounds have pauses, in which other calls run.
        shared = self.part.totals if self.part and not self.part.shard else None
        self._workspace = _Workspace(stages, self.ctx, shared)
        for stage, executable in zip(stages, executables, strict=True):
            self.add(stage, executable)
            self._workspace.release(stage)
            for node in stage.products:
                self.rounds[-1].append(self._product(node, stage))
                self._workspace.release(node)
        if not any(key.name == STORED for stage in stages for key in stage.keys):
            return self.rounds
        return [functools.partial(run_each, steps) for steps in self.rounds]

    def _product(self, node: Expression, stage: Stage) -> Step:
        arrays = [self._array(each, stage) for each in (node, *node.arguments)]
        return multiplier.get()(node.value, Matrices(*arrays))

    def _shape(self, axes: Axes) -> Shape:
        _, columns, height = self.matrix
        sides = {
            Axes.ROW: (height, 1),
            Axes.COLUMN: (1, columns),
            Axes.ELEMENT: (height, columns),
            Axes.ROW_PAIRS: (height, height),
            Axes.COLUMN_PAIRS: (columns, columns),
        }
        return (*[self._matrices()] * self.stacked, *sides[axes]) if axes in sides else (1,)

    def _extent(self, stage: Stage) -> tuple[int, int, int]:
        if stage.over <= Axes.ELEMENT:
            return super()._extent(stage)
        *rows, width = shape = self._shape(stage.over)
        return (math.prod(rows), width, 1) if stage.kernel.by_rows else (math.prod(shape), 1, 1)

    def _array(self, key: Expression, stage: Stage) -> Dense:
        if key not in self.scratch and dtype_in_memory(key):
            self.scratch[key] = self._workspace.lend(key, self._shape(key.axes), stage.round)
        return super()._array(key, stage)
