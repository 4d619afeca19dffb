"""Launches that run together again and again, while one of their operands moves in memory.

Gradients are such operands: many training loops free them after each step. Preparing every launch
anew would cost more than running it, and holding on to the old ones would double their memory.
"""

import array
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg.core.dtypes import FLOAT64, DType, widened
from opreg.device.context import activated
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import Level
from opreg.kernel.functions import row_sum
from opreg.kernel.program import Kernel, Launch, Operand, load, run_each
from opreg.kernel.tracer import Tensor
from opreg.storage import Dense, Spec
from opreg.storage.borrowed import borrowed

_RUN = 4096  # squares that are summed in the kernel's precision; their sums add up in float64


class Vacancy(Dense):
    """Stands in a launch for a plain operand whose address comes later."""

    __slots__ = ()

    def __init__(self, spec: Spec) -> None:
        self.spec, self.address = spec, 0


class Batch:
    """Independent launches, each with a Vacancy as its operand of the given number."""

    def __init__(self, launches: Sequence[Launch], operand: int) -> None:
        self._launches, self._operand = launches, operand
        kinds = {launch.executable.batch for launch in launches}
        slots = {launch.operands[operand]: at for at, launch in enumerate(launches)}
        packs = len(kinds) == 1 and launches[0].executable.backend != "numpy"
        self._packed = kinds.pop()(launches, slots) if packs else None

    def at(self, addresses: Any) -> Callable[[], None]:
        """The step for an int64 array of addresses. Keep the batch, and what lies there, alive."""
        if self._packed:
            self._packed.point(addresses)
            return self._packed.run
        return functools.partial(
            run_each, list(map(self._filled, self._launches, addresses.tolist()))
        )

    def _filled(self, launch: Launch, address: int) -> Launch:
        operands = list(launch.operands)
        operands[self._operand] = borrowed(address, operands[self._operand].spec)
        return dataclasses.replace(launch, operands=operands)


@functools.cache
def squaring_kernel(dtype: DType) -> Kernel:
    source, real = Operand(dtype), widened(dtype)
    value = Tensor(load(0, source))
    stores = ((1, row_sum(value * value).expression),)
    return Kernel("sum_squares", (source, Operand(real, Level.ROW)), stores, real)


class SumOfSquares:
    """Sums the squares of plain float arrays with the given specs, wherever they are.

    The order of the sum is fixed, so the result does not depend on the thread count.
    """

    def __init__(self, specs: Sequence[Spec]) -> None:
        pieces: dict[Spec, list[tuple[int, int, int, int]]] = {}
        for at, spec in enumerate(specs):
            whole, rest = divmod(spec.size, _RUN)
            kind = spec.but(shape=())
            for piece in ((at, 0, whole, _RUN), (at, whole * _RUN, 1, rest)):
                if piece[2] and piece[3]:
                    pieces.setdefault(kind, []).append(piece)
        launches, owners, offsets = [], [], []
        self._sums: list[Dense] = []
        for kind, own in pieces.items():
            executable = executable_for(squaring_kernel(kind.dtype), kind.ctx)
            total, start = sum(piece[2] for piece in own), 0
            self._sums.append(Dense.empty(kind.but(shape=(total,), dtype=widened(kind.dtype))))
            for at, first, count, width in own:
                sums = self._sums[-1].view(self._sums[-1].array[start : start + count])
                operands = (Vacancy(kind.but(shape=(count, width))), sums)
                launches.append(Launch(executable, operands, array.array("d"), count, width))
                owners.append(at)
                offsets.append(first * kind.dtype.itemsize)
                start += count
        self._batch = Batch(launches, 0)
        self._owners, self._offsets = np.array(owners, np.int64), np.array(offsets, np.int64)

    def __call__(self, addresses: Any) -> float:
        self._batch.at(addresses[self._owners] + self._offsets)()
        total = 0.0
        for sums in self._sums:
            with activated(sums.spec.ctx), np.errstate(all="ignore"):
                total += sums.array.sum(dtype=FLOAT64).item()
        return total
