"""Queues launches on the current stream of their arrays' device. Nothing here waits."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg.context import Context, activated
from opreg.gpus import load_cupy
from opreg.kernel import arrays
from opreg.kernel.cuda.drivers import source_of, symbol_of
from opreg.kernel.cuda.tasks import THREADS, TaskLayout
from opreg.kernel.program import Executable, Kernel, Launch

# A fused multiply-add would round once where NumPy rounds twice.
OPTIONS = ("--std=c++17", "--fmad=false")
_NO_BLOCK = struct.pack("q", 2**62)  # the first block of a task that a batch does not use


class _Function:
    """A kernel that takes so many tasks. CuPy compiles it at its first call on each device."""

    def __init__(self, layout: TaskLayout, tasks: int) -> None:
        kernel = layout.kernel
        self._raw = load_cupy().RawKernel(source_of(kernel, tasks), symbol_of(kernel), OPTIONS)
        # CuPy passes a NumPy array of one record by value, as a struct.
        self._batch = np.dtype([("words", np.int64, (tasks * len(layout.fields),))])

    def __call__(self, ctx: Context, blocks: int, tasks: bytes) -> None:
        with activated(ctx):
            self._raw((blocks,), (THREADS,), (np.frombuffer(tasks, self._batch),))


class Compiled(Executable):
    backend = "cuda"

    def __init__(self, layout: TaskLayout) -> None:
        super().__init__(layout.kernel)
        self.layout = layout

    @functools.cached_property
    def one(self) -> _Function:
        return _Function(self.layout, 1)

    @functools.cached_property
    def many(self) -> _Function:
        return _Function(self.layout, self.layout.capacity)

    def run(self, launch: Launch) -> None:
        head, blocks = self.layout.head(launch)
        if blocks:
            scalars = launch.scalars[: self.layout.scalars].tobytes()
            self.one(launch.operands[0].spec.ctx, blocks, head + scalars)


def compile_kernel(kernel: Kernel) -> Executable:
    """A kernel with more operands than a launch can name is left to the array module."""
    layout = TaskLayout(kernel)
    return Compiled(layout) if layout.capacity else arrays.compile_kernel(kernel)


class _Batch:
    """Some launches of one kernel on one device, packed once. Only their scalars change."""

    def __init__(self, executable: Compiled, ctx: Context, launches: Sequence[Launch]) -> None:
        self.executable, self.ctx, self.launches = executable, ctx, launches
        self.heads, self.blocks, layout = [], 0, executable.layout
        for launch in launches:
            head, blocks = layout.head(launch, self.blocks)
            self.heads.append(head)
            self.blocks += blocks
        self.unused = _NO_BLOCK.ljust(layout.size, b"\0") * (layout.capacity - len(launches))

    def __call__(self) -> None:
        used, parts = self.executable.layout.scalars, list[Any]()
        for head, launch in zip(self.heads, self.launches, strict=True):
            parts += (head, launch.scalars[:used])
        self.executable.many(self.ctx, self.blocks, b"".join([*parts, self.unused]))


def together(launches: Sequence[Any]) -> Callable[[], None]:
    """Few launches for many that do not depend on each other: one for each batch of a kernel."""
    alike: dict[tuple[Compiled, Context], list[Launch]] = {}
    for launch in launches:
        if launch.count:
            alike.setdefault((launch.executable, launch.operands[0].spec.ctx), []).append(launch)
    steps: list[Callable[[], None]] = []
    for (executable, ctx), group in alike.items():
        for start in range(0, len(group), executable.layout.capacity):
            batch = group[start : start + executable.layout.capacity]
            steps.append(_Batch(executable, ctx, batch) if len(batch) > 1 else batch[0])

    def run() -> None:
        for step in steps:
            step()

    return run
