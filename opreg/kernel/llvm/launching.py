"""Packs launches into tasks, and runs the small ones on the calling thread."""

from __future__ import annotations

import array
import ctypes
import functools
import operator
import re
import struct
import typing
from collections.abc import Container, Sequence

import numpy as np
from numpy.typing import NDArray

from opreg.device.memory import address_of
from opreg.device.threads import get_num_threads
from opreg.kernel.expression import ROW_REDUCTIONS
from opreg.kernel.llvm.drivers import Word, render
from opreg.kernel.llvm.machine import CONVERTS_HALVES, compile_functions, fresh_symbol
from opreg.kernel.llvm.scattering import MAX_STEP_BYTES, scattering_task
from opreg.kernel.llvm.sharing import PER_THREAD, run_tasks
from opreg.kernel.program import Batch, Executable, Kernel, Launch, Reach

if typing.TYPE_CHECKING:
    from opreg.storage import Dense, RowSlices, RowSparse

CHUNK = 1 << 14  # the fewest elements that a thread claims at a time
NARROW = 256  # Up to this width, the loops along a listed row cost as much as its arithmetic.

_HEAD = struct.Struct("8q")
_address = operator.attrgetter("address")
_word = ctypes.c_int64
_KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_char_p, _word, _word)  # ctypes drops the GIL.
_function_at = functools.cache(_KernelFunction)


def source_of(kernel: Kernel) -> str:
    return render(kernel, _symbol(kernel), CONVERTS_HALVES)


def _symbol(kernel: Kernel) -> str:
    return "opreg_" + re.sub(r"[^A-Za-z0-9_]", "_", kernel.name[:60])


def symbol_for(kernel: Kernel) -> str:
    return fresh_symbol(_symbol(kernel))


def scalars_address(launch: Launch) -> int:
    scalars = launch.scalars
    return scalars.buffer_info()[0] if isinstance(scalars, array.array) else address_of(scalars)


def _chunk_for(launch: Launch) -> int:
    """Long runs suit the processor's prefetchers, but each thread needs many, to end together."""
    chunks = launch.count * launch.width // (32 * CHUNK)
    return CHUNK * (min(chunks // get_num_threads(), 16) or 1) if chunks else CHUNK


class Tasks(Batch):
    """One native call, in which the threads share all the launches."""

    def __init__(self, launches: Sequence[Launch], moving: Container[Dense] = ()) -> None:
        super().__init__(launches)
        compiled = [typing.cast(Native, launch.executable) for launch in launches]
        tasks = [each.task(launch) for each, launch in zip(compiled, launches, strict=True)]
        packed, first = bytearray().join(tasks), len(Word)
        words = memoryview(packed).cast("q")
        if moving:
            for task, launch in zip(tasks, launches, strict=True):
                self._track(words, first, launch, moving)
                first += len(task) // 8
        self._words, self._tasks = words, tasks
        buffer = (ctypes.c_char * len(packed)).from_buffer(packed)
        elements = sum(each.work(launch) for each, launch in zip(compiled, launches, strict=True))
        self.run = functools.partial(run_tasks, buffer, elements)
        if len(launches) == 1 and elements < 2 * PER_THREAD:
            # Arguments that have their C types already need no prototype, which saves time.
            function = ctypes.CFUNCTYPE(None)(compiled[0].address_for(launches[0]))
            self.run = functools.partial(function, buffer, _word(0), _word(launches[0].count))

    @classmethod
    def run_once(cls, launches: Sequence[Launch]) -> None:
        tasks, work = [], 0
        for launch in launches:
            native: Native = launch.executable  # type: ignore[assignment]
            tasks.append(native.task(launch))
            work += native.work(launch)
        run_tasks(b"".join(tasks), work)

    def only(self, running: Sequence[bool], moving: Container[Dense]) -> Batch:
        """A task without chunks is passed over, so nothing is packed again."""
        places, chunks = self._chunks
        np.asarray(self._words)[places] = chunks * running
        return self

    @functools.cached_property
    def _chunks(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where each task has its number of chunks, and that number."""
        places = np.cumsum([0, *map(len, self._tasks[:-1])]) // 8 + Word.CHUNKS
        return places, np.asarray(self._words)[places]


class Native(Executable):
    """Code that threads can share, in chunks of a task."""

    backend, batch = "llvm", Tasks

    def address_for(self, launch: Launch) -> int:
        """The address of the launch's code, which is compiled at first use."""
        raise NotImplementedError

    def task(self, launch: Launch) -> bytes:
        """The launch as native code reads it. It holds addresses: keep the launch alive."""
        raise NotImplementedError

    def work(self, launch: Launch) -> int:
        """In elements, to decide how many threads it is worth."""
        return launch.count * launch.width

    def run(self, launch: Launch) -> None:
        if (work := self.work(launch)) < 2 * PER_THREAD:
            _function_at(self.address_for(launch))(self.task(launch), 0, launch.count)
        else:
            run_tasks(self.task(launch), work)


class Compiled(Native):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        listed = bool(kernel.indexed) or any(o.reach is Reach.SUMMED for o in kernel.operands)
        reduces = any(node.name in ROW_REDUCTIONS for node in kernel.nodes)
        self._unrolls = listed or (reduces and not kernel.ragged)
        self._addresses: dict[int, int] = {}
        self._length = len(Word) + len(kernel.operands) + len(kernel.indexed)
        self._pack = struct.Struct(f"{self._length - _HEAD.size // 8}q").pack
        self._small_heads: dict[tuple[int, ...], bytes] = {}

    def address_for(self, launch: Launch) -> int:
        """Many narrow rows that are listed or reduced get code for their width."""
        own = self._unrolls and launch.width <= NARROW and launch.count * launch.width >= CHUNK
        if (width := launch.width * own) not in self._addresses:
            symbol = symbol_for(self.kernel)
            source = render(self.kernel, symbol, CONVERTS_HALVES, width)
            (self._addresses[width],) = compile_functions(source, symbol, unrolled=own)
        return self._addresses[width]

    def task(self, launch: Launch) -> bytes:
        groups, sizes = launch.groups, (launch.count, launch.width, launch.depth, launch.lacking)
        if (head := self._small_heads.get(sizes)) is None:
            head = self._head(launch)
            if launch.count * launch.width < CHUNK and len(self._small_heads) < 256:
                self._small_heads[sizes] = head
        return head + self._pack(
            scalars_address(launch),
            groups.order.address if groups else 0,
            groups.starts.address if groups else 0,
            *map(_address, launch.operands),
            *map(_address, launch.indexes),
        )

    def _head(self, launch: Launch) -> bytes:
        """The words of a task that follow from its sizes."""
        depth = launch.depth
        grain = (_chunk_for(launch) // (launch.width * depth or 1) or 1) * depth
        return _HEAD.pack(
            self._length,
            self.address_for(launch),
            launch.count,
            grain,
            -(-launch.count // grain),
            launch.width,
            depth,
            launch.count * launch.width - launch.lacking,
        )

    def run_on_sparse(self, launch: Launch, number: int, sparse: RowSparse | RowSlices) -> None:
        """Slices have been summed."""
        itemsize, rows = sparse.spec.dtype.itemsize, sparse.rows
        if not (sparse.spec.size and launch.width * itemsize <= MAX_STEP_BYTES):
            super().run_on_sparse(launch, number, sparse)
            return
        sizes = sparse.spec.width * itemsize, launch.width * itemsize
        task = scattering_task(self.task(launch), number, rows.address, rows.spec.size, *sizes)
        run_tasks(task, self.work(launch))
