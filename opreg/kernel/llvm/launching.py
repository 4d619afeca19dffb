"""Packs launches into tasks, and runs the small ones on the calling thread."""

import ctypes
import functools
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg.kernel.llvm.drivers import Word, render
from opreg.kernel.llvm.machine import CONVERTS_HALVES, compile_functions, fresh_symbol
from opreg.kernel.llvm.sharing import PER_THREAD, run_tasks
from opreg.kernel.program import Executable, Kernel, Launch

CHUNK = 1 << 14  # elements that a thread claims at a time

_word = ctypes.c_int64
_KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_char_p, _word, _word)  # ctypes drops the GIL.


def source_of(kernel: Kernel) -> str:
    return render(kernel, _symbol(kernel), CONVERTS_HALVES)


def _symbol(kernel: Kernel) -> str:
    return "opreg_" + re.sub(r"[^A-Za-z0-9_]", "_", kernel.name[:60])


class Compiled(Executable):
    backend = "llvm"

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        symbol = fresh_symbol(_symbol(kernel))
        (self.address,) = compile_functions(render(kernel, symbol, CONVERTS_HALVES), symbol)
        self._function = _KernelFunction(self.address)
        self._length = len(Word) + len(kernel.operands) + len(kernel.indexed)
        self._pack = struct.Struct(f"{self._length}q").pack

    def task(self, launch: Launch) -> bytes:
        """The launch as native code reads it. It holds addresses: keep the launch alive."""
        groups, grain = launch.groups, CHUNK // (launch.width or 1) or 1
        return self._pack(
            self._length,
            self.address,
            launch.count,
            grain,
            -(-launch.count // grain),
            launch.width,
            launch.scalars.buffer_info()[0],
            groups.order.address if groups else 0,
            groups.starts.address if groups else 0,
            *[storage.address for storage in (*launch.operands, *launch.indexes)],
        )

    def run(self, launch: Launch) -> None:
        elements = launch.count * launch.width
        if elements < 2 * PER_THREAD:
            self._function(self.task(launch), 0, launch.count)
        else:
            run_tasks(self.task(launch), elements)

    def detached(self, launch: Launch) -> Callable[[], None]:
        elements = launch.count * launch.width
        if elements < 2 * PER_THREAD:
            return functools.partial(self._function, self.task(launch), 0, launch.count)
        return functools.partial(run_tasks, self.task(launch), elements)


compile_kernel = Compiled


def together(launches: Sequence[Any]) -> Callable[[], None]:
    """One native call for launches that do not depend on each other."""
    tasks = b"".join(launch.executable.task(launch) for launch in launches)
    elements = sum(launch.count * launch.width for launch in launches)

    def run(_kept_alive: object = tuple(launches)) -> None:
        run_tasks(tasks, elements)

    return run


def relocating(launches: Sequence[Any], operand: int) -> Callable[[Any], Callable[[], None]]:
    """A function from the address of one operand of each launch to one step for them all.

    The steps hold addresses: keep the launches alive.
    """
    tasks = [launch.executable.task(launch) for launch in launches]
    words = np.frombuffer(bytearray().join(tasks), np.int64)
    lengths = np.array([len(task) // 8 for task in tasks])
    places = lengths.cumsum() - lengths + len(Word) + operand
    elements = sum(launch.count * launch.width for launch in launches)

    def relocated(addresses: Any) -> Callable[[], None]:
        words[places] = addresses
        return functools.partial(run_tasks, words.tobytes(), elements)

    return relocated
