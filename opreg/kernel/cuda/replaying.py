"""Replays steps on a GPU: the row driver, with a loop over the steps that a row has missed."""

from __future__ import annotations

import array
import dataclasses

from opreg.core.dtypes import FLOAT64, named
from opreg.device.context import activated, array_module
from opreg.kernel import arrays
from opreg.kernel.cuda.launching import Compiled
from opreg.kernel.cuda.tasks import Looping, TaskLayout
from opreg.kernel.expression import Level
from opreg.kernel.program import Executable, Launch, Operand, Reach
from opreg.kernel.replaying import Previewed, Replayed, rows_of


def looping(kernel: Replayed) -> Looping:
    columns = (each._replace(reach=Reach.INDEXED) for each in kernel.operands)
    marks = Operand(named("int32"), Level.ROW, Reach.INDEXED)
    operands = (*columns, marks, Operand(FLOAT64, Level.UNIFORM))
    return Looping(kernel.name, operands, kernel.stores, kernel.real)


class Replayer(Executable):
    backend = "cuda"

    def __init__(self, kernel: Replayed, compiled: Executable) -> None:
        super().__init__(kernel)
        self._compiled = compiled

    def run(self, launch: Launch) -> None:
        *columns, marks, ring = launch.operands[: len(self.kernel.operands) + 2]
        previews, now = isinstance(self.kernel, Previewed), int(launch.scalars[0])
        with activated(marks.spec.ctx):
            rows = places = marks.adopt(rows_of(launch))
            if previews:
                columns = [each.adopt(each.array.take(rows.array, 0)) for each in columns]
                places = marks.adopt(array_module(marks.spec.ctx).arange(launch.count))
            dataclasses.replace(
                launch,
                executable=self._compiled,
                operands=(*columns, marks, ring),
                scalars=array.array("d", (now, *ring.spec.shape)),
                indexes=[*[places] * len(columns), rows],
            )()
            if previews:
                launch.operands[-1].array.reshape(columns[0].spec.shape)[...] = columns[0].array
            else:  # Not in the kernel, where the threads of a wide row cannot wait for each other.
                marks.array[rows.array] = now


def compile_replay(kernel: Replayed) -> Executable:
    layout = TaskLayout(looping(kernel))
    return Replayer(kernel, Compiled(layout)) if layout.capacity else arrays.compile_replay(kernel)
