"""A kernel that rows run once for each step that they have missed, and the reference for that.

A launch of it has, as
    operands   the kernel's own, of which the first is the weight; then the int32 marks, which count
               the steps that each row has taken; then the ring, whose row i % capacity holds the
               kernel's scalars in step i; and, if it only reads, the output
    scalars    the number of steps so far, and the first row of a range
    indexes    the rows, unless they are a range
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

from opreg.core.dtypes import FLOAT32
from opreg.device.context import CPU, activated, array_module, moved
from opreg.kernel.expression import replaced
from opreg.kernel.program import Executable, Kernel, Launch, Operand, load
from opreg.kernel.rounding import to_bits
from opreg.kernel.tracer import Tensor

_BLOCK = 1 << 16  # elements that are copied at a time


@dataclasses.dataclass(frozen=True)
class Replayed(Kernel):
    """Its stores are one step, in place."""

    width: int = 1
    """The number of elements in a row of the weight."""

    @classmethod
    def of(cls, step: Kernel, width: int) -> Self:
        fields = step.name, step.operands, step.stores, step.real
        return cls(*fields, keeps_rows=step.keeps_rows, width=width)

    @functools.cached_property
    def written(self) -> frozenset[int]:
        """The marks too."""
        return frozenset([*self.stepped, len(self.operands)])

    @functools.cached_property
    def stepped(self) -> list[int]:
        return [number for number, _ in self.stores]

    @functools.cached_property
    def on_copies(self) -> Kernel:
        """One step on copies of some rows.

        Random rounding needs each element's position in the table. That becomes one more operand,
        which has the bits of those numbers.
        """
        operands, stores = self.operands, self.stores
        if position := next((node for node in self.nodes if node.name == "position"), None):
            operands = (*operands, Operand(FLOAT32))
            bits = to_bits(Tensor(load(len(self.operands), operands[-1]))).expression
            values = replaced((node for _, node in stores), {position: bits})
            stores = tuple(zip(self.stepped, values, strict=True))
        return Kernel(self.name, operands, stores, self.real, keeps_rows=self.keeps_rows)


class Previewed(Replayed):
    """It leaves the rows as they are, and fills the output with the weight that each would have."""

    @functools.cached_property
    def written(self) -> frozenset[int]:
        return frozenset([len(self.operands) + 2])


def rows_of(launch: Launch) -> Any:
    """The launch's rows, as an array on its device."""
    if launch.indexes:
        return launch.indexes[0].array[: launch.count]
    first = int(launch.scalars[1])
    return array_module(launch.operands[0].spec.ctx).arange(first, first + launch.count)


class Replayer(Executable):
    """Copies rows, the furthest behind first, so that each step is one launch on the first few."""

    backend = "numpy"
    kernel: Replayed

    def __init__(self, kernel: Replayed, compile_kernel: Callable[[Kernel], Executable]) -> None:
        super().__init__(kernel)
        self._step = compile_kernel(kernel.on_copies)

    def run(self, launch: Launch) -> None:
        launch = launch.trimmed()
        size = max(1, _BLOCK // launch.width)
        with activated(launch.operands[0].spec.ctx):
            rows = rows_of(launch)
            for start in range(0, launch.count, size):
                self._block(launch, rows[start : start + size], start)

    def _block(self, launch: Launch, rows: Any, start: int) -> None:
        kernel, now, width = self.kernel, int(launch.scalars[0]), launch.width
        *columns, marks, ring = launch.operands[: len(kernel.operands) + 2]
        xp, numbers = array_module(marks.spec.ctx), moved(ring.array, CPU)
        taken = marks.array[rows]
        order = xp.argsort(taken)
        rows, taken = rows[order], moved(taken[order], CPU)
        copies = [column.adopt(column.array[rows]) for column in columns]
        if len(self._step.kernel.operands) > len(copies):
            positions = (rows[:, None] * width + xp.arange(width)).astype("uint32")
            copies.append(marks.adopt(positions.view(FLOAT32)))
        for step in range(max(int(taken[0]), now - len(numbers)), now):
            count = int(taken.searchsorted(step, "right"))
            extent = (count, width) if self._step.kernel.by_rows else (count * width, 1)
            Launch(self._step, copies, numbers[step % len(numbers)], *extent)()
        if isinstance(kernel, Previewed):
            out = launch.operands[-1].array.reshape(launch.count, width)
            out[start + order] = copies[0].array.reshape(-1, width)
            return
        for number in kernel.stepped:
            columns[number].array[rows] = copies[number].array
        marks.array[rows] = now
