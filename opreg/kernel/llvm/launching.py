"""Packs launches into tasks, and runs the small ones on the calling thread."""

from __future__ import annotations

import ctypes
import functools
import itertools
import re
import struct
import typing
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from opreg.kernel.llvm.drivers import Word, render
from opreg.kernel.llvm.machine import CONVERTS_HALVES, compile_functions, fresh_symbol
from opreg.kernel.llvm.sharing import PER_THREAD, run_tasks
from opreg.kernel.program import Batch, Executable, Kernel, Launch, moving_words

if typing.TYPE_CHECKING:
    from opreg.storage import Dense

CHUNK = 1 << 14  # elements that a thread claims at a time

_word = ctypes.c_int64
_KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_char_p, _word, _word)  # ctypes drops the GIL.


def source_of(kernel: Kernel) -> str:
    return render(kernel, _symbol(kernel), CONVERTS_HALVES)


def _symbol(kernel: Kernel) -> str:
    return "opreg_" + re.sub(r"[^A-Za-z0-9_]", "_", kernel.name[:60])


class Tasks(Batch):
    """One native call, in which the threads share all the launches."""

    def __init__(self, launches: Sequence[Launch], slots: Mapping[Dense, int]) -> None:
        self.launches = launches
        self._compiled = [typing.cast(Compiled, launch.executable) for launch in launches]
        self._tasks = [each.task(at) for each, at in zip(self._compiled, launches, strict=True)]
        self._slots = slots
        self._elements = sum(launch.count * launch.width for launch in launches)
        self._take(b"".join(self._tasks))

    def _take(self, tasks: bytes) -> None:
        if len(self.launches) == 1 and self._elements < 2 * PER_THREAD:
            function, count = self._compiled[0].function, self.launches[0].count
            self.run = functools.partial(function, tasks, 0, count)
        else:
            self.run = functools.partial(run_tasks, tasks, self._elements)

    @functools.cached_property
    def _words(self) -> tuple[NDArray[np.int64], ...]:
        starts = itertools.accumulate((len(task) // 8 for task in self._tasks[:-1]), initial=0)
        moving = moving_words(self.launches, self._slots, [at + len(Word) for at in starts])
        return np.frombuffer(bytearray().join(self._tasks), np.int64), *moving

    def point(self, addresses: NDArray[np.int64]) -> None:
        words, places, slots = self._words
        words[places] = addresses[slots]
        self._take(words.tobytes())


class Compiled(Executable):
    backend, batch = "llvm", Tasks

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        symbol = fresh_symbol(_symbol(kernel))
        (self.address,) = compile_functions(render(kernel, symbol, CONVERTS_HALVES), symbol)
        self.function = _KernelFunction(self.address)
        self._length = len(Word) + len(kernel.operands) + len(kernel.indexed)
        self._pack = struct.Struct(f"{self._length}q").pack

    def task(self, launch: Launch) -> bytes:
        """The launch as native code reads it. It holds addresses: keep the launch alive."""
        groups, depth = launch.groups, launch.depth
        grain = (CHUNK // (launch.width * depth or 1) or 1) * depth
        return self._pack(
            self._length,
            self.address,
            launch.count,
            grain,
            -(-launch.count // grain),
            launch.width,
            depth,
            launch.count * launch.width - launch.lacking,
            launch.scalars.buffer_info()[0],
            groups.order.address if groups else 0,
            groups.starts.address if groups else 0,
            *[storage.address for storage in (*launch.operands, *launch.indexes)],
        )

    def run(self, launch: Launch) -> None:
        elements = launch.count * launch.width
        if elements < 2 * PER_THREAD:
            self.function(self.task(launch), 0, launch.count)
        else:
            run_tasks(self.task(launch), elements)


compile_kernel = Compiled
