"""Brings rows that have missed steps up to date on a GPU: by replay, or in closed form.

A row's team claims it by exchanging its mark, so the rows may repeat, and need no sorting.
"""

from __future__ import annotations

import array
import dataclasses
import functools
import typing
from collections.abc import Sequence

from opreg.core.dtypes import FLOAT64, DType, named
from opreg.device.context import activated
from opreg.kernel import arrays
from opreg.kernel.cuda.launching import Compiled, Grids
from opreg.kernel.cuda.tasks import (
    ClosedFormKernel,
    PreviewKernel,
    ReplayKernel,
    StaleRowsKernel,
    TaskLayout,
)
from opreg.kernel.expression import Level
from opreg.kernel.program import Batch, Executable, Kernel, Launch, Operand, Reach
from opreg.kernel.replaying import Previewed, Replayed, rows_of

if typing.TYPE_CHECKING:
    from opreg.storage import Dense


def _on_stale_rows(
    kind: type[StaleRowsKernel], kernel: Kernel, columns: Sequence[Operand], numbers: DType
) -> StaleRowsKernel:
    marks = Operand(named("int32"), Level.ROW, Reach.INDEXED)
    own = (each._replace(reach=Reach.DIRECT) for each in columns)
    return kind(
        kernel.name, (*own, marks, Operand(numbers, Level.UNIFORM)), kernel.stores, kernel.real
    )


def looping(kernel: Replayed) -> StaleRowsKernel:
    kind = PreviewKernel if isinstance(kernel, Previewed) else ReplayKernel
    return _on_stale_rows(kind, kernel, kernel.operands, FLOAT64)


def closed(kernel: Kernel) -> StaleRowsKernel:
    columns = [each for each in kernel.operands if each.level is Level.ELEMENT]
    return _on_stale_rows(ClosedFormKernel, kernel, columns, kernel.real)


@functools.cache
def _compiled(kernel: StaleRowsKernel) -> Compiled:
    """Tables of all widths share it, and so their launches."""
    return Compiled(TaskLayout(kernel))


class StaleRows:
    """The launch's operands are the arrays, and then the rows of one matrix, indexed by marks."""

    def __init__(self, launch: Launch, marks: Dense) -> None:
        self._compiled = _compiled(closed(launch.executable.kernel))
        count = len(self._compiled.kernel.operands) - 2
        first, second = launch.operands[count : count + 2]
        self._operands, self._width = (*launch.operands[:count], marks, first), launch.width
        self._pitch = (second.address - first.address) // first.spec.dtype.itemsize

    def on(self, rows: Dense, current: int) -> Launch:
        scalars = array.array("d", (current, 0, self._pitch, 0))
        return Launch(self._compiled, self._operands, scalars, rows.spec.size, self._width, [rows])


class _Replays(Batch):
    @classmethod
    def run_once(cls, launches: Sequence[Launch]) -> None:
        Grids.run_once([typing.cast(Replayer, each.executable).looped(each) for each in launches])


class Replayer(Executable):
    backend = "cuda"
    batch: type[Batch] = _Replays

    def __init__(self, kernel: Replayed) -> None:
        super().__init__(kernel)
        self._compiled = _compiled(looping(kernel))

    def looped(self, launch: Launch) -> Launch:
        operands = launch.operands[: len(self.kernel.operands) + 2]
        scalars = array.array("d", (*launch.scalars[:2], *reversed(operands[-1].spec.shape)))
        return Launch(self._compiled, operands, scalars, launch.count, launch.width, launch.indexes)

    def run(self, launch: Launch) -> None:
        self.looped(launch)()


class Previewer(Replayer):
    """Replays copies of the rows."""

    batch = Batch

    def run(self, launch: Launch) -> None:
        *columns, marks, ring, out = launch.operands
        with activated(marks.spec.ctx):
            rows = rows_of(launch)
            copies = [each.adopt(each.array.take(rows, 0)) for each in columns]
            super().run(dataclasses.replace(launch, operands=(*copies, marks, ring)))
            out.array.reshape(copies[0].spec.shape)[...] = copies[0].array


def compile_replay(kernel: Replayed) -> Executable:
    if not TaskLayout(looping(kernel)).capacity:
        return arrays.compile_replay(kernel)
    return Previewer(kernel) if isinstance(kernel, Previewed) else Replayer(kernel)
