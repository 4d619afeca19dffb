"""Packs launches into tasks, and runs them on one thread or several."""

import ctypes
import functools
import itertools
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg import threads
from opreg.kernel.llvm import sharing
from opreg.kernel.llvm.drivers import Word, render
from opreg.kernel.llvm.machine import CONVERTS_HALVES, compile_function
from opreg.kernel.program import Executable, Kernel, Launch

CHUNK = 1 << 14  # elements that a thread claims at a time
PER_THREAD = (
    1 << 15
)  # With fewer elements than this each, waking a helper costs more than it saves.

_word, _pointer = ctypes.c_int64, ctypes.c_void_p
_KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_char_p, _word, _word)  # ctypes drops the GIL.
_Counters = _word * 2
_numbers = itertools.count()


def source_of(kernel: Kernel, suffix: str = "") -> str:
    return render(kernel, _symbol(kernel, suffix), CONVERTS_HALVES)


def _symbol(kernel: Kernel, suffix: str) -> str:
    return "opreg_" + re.sub(r"[^A-Za-z0-9_]", "_", kernel.name[:60]) + suffix


class Compiled(Executable):
    backend = "llvm"

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        suffix = f"_{next(_numbers)}"
        self.address = compile_function(source_of(kernel, suffix), _symbol(kernel, suffix))
        self._function = _KernelFunction(self.address)
        self._length = len(Word) + len(kernel.operands) + len(kernel.indexed)
        self._pack = struct.Struct(f"{self._length}q").pack

    def task(self, launch: Launch) -> bytes:
        """The launch as native code reads it. It holds addresses: keep the launch alive."""
        groups = launch.groups
        return self._pack(
            self._length,
            self.address,
            launch.count,
            CHUNK // (launch.width or 1) or 1,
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


def run_tasks(tasks: bytes, elements: int) -> None:
    """Runs packed tasks that cover so many elements in all, and returns once all are done."""
    share, counters, words = _share(), _Counters(), len(tasks) // 8
    helpers = min(threads.get_num_threads(), elements // PER_THREAD) - 1
    try:
        threads.offer(helpers, share, counters, tasks, words, 0)
    finally:  # Even after Ctrl-C: a helper may have begun, and must not outlive this call.
        share(counters, tasks, words, 1)


@functools.cache
def _share() -> Any:
    name = f"share_{next(_numbers)}"
    address = compile_function(sharing.SOURCE.replace("@share", "@" + name), name)
    return ctypes.CFUNCTYPE(None, _pointer, ctypes.c_char_p, _word, _word)(address)
