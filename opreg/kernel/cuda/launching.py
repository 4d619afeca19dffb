"""Queues launches on the current stream of their arrays' device. Nothing here waits."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from opreg.core.dtypes import DType
from opreg.device.context import Context, activated
from opreg.device.gpus import load_cupy
from opreg.kernel import arrays
from opreg.kernel.cuda.drivers import source_of, symbol_of
from opreg.kernel.cuda.tasks import FIRST_OPERAND, THREADS, SpanSums, TaskLayout, span_of
from opreg.kernel.program import Batch, Executable, Kernel, Launch, Operand, load, run_each

if typing.TYPE_CHECKING:
    from opreg.storage import Dense

# A fused multiply-add would round once where NumPy rounds twice.
OPTIONS = ("--std=c++17", "--fmad=false")


class _Grid:
    """Launches of one kernel on one device, as one launch on the device."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches = launches
        self.executable = typing.cast(Compiled, launches[0].executable)
        layout, self.ctx = self.executable.layout, launches[0].operands[0].spec.ctx
        self.capacity = 1 if len(launches) == 1 else layout.capacity
        self.packed, self.blocks = bytearray(), 0
        for launch in launches:
            sums = [each.operands[1] for each in launch.before or ()]
            head, blocks = layout.head(launch, self.blocks, sums)
            self.packed += head.ljust(layout.size, b"\0")
            self.blocks += blocks
        ends = range(layout.size, len(self.packed) + 1, layout.size)
        self.scalars = [
            (slice(end - 8 * layout.scalars, end), np.frombuffer(launch.scalars)[: layout.scalars])
            for end, launch in zip(ends, launches, strict=True)
        ]
        self.packed += layout.unused * (self.capacity - len(launches))

    def __call__(self) -> None:
        raw, argument = self.executable.function(self.capacity)
        for place, scalars in self.scalars:
            self.packed[place] = scalars.tobytes()
        with activated(self.ctx):
            raw((self.blocks,), (THREADS,), (np.frombuffer(bytes(self.packed), argument),))


def _span_sums(launch: Launch, layout: TaskLayout) -> Iterator[Launch]:
    """The launches that share out the long groups of another, such as that of a padding id."""
    kernel, groups = layout.kernel, launch.groups
    if not groups or not (count := groups.order.spec.size // span_of(groups)):
        return
    # Its steps are the spans, however many groups there are.
    launch = dataclasses.replace(launch, count=count, groups=groups._replace(padded=False))
    factors = [] if kernel.factor is None else [kernel.factor]
    for at in layout.spanned:
        slices, *others = (launch.operands[number] for number in (at, *factors))
        sums = slices.empty(slices.spec.but(shape=(count, launch.width), dtype=kernel.real))
        executable = span_summer(kernel.real, *(kernel.operands[n] for n in (at, *factors)))
        operands = slices, sums, *others
        yield dataclasses.replace(
            launch, executable=executable, operands=operands, indexes=(), depth=1
        )


@functools.cache
def span_summer(real: DType, slices: Operand, *factors: Operand) -> Executable:
    operands = slices, Operand(real), *factors
    return compile_kernel(SpanSums("sum_spans", operands, ((1, load(0, slices)),), real))


def _grids(launches: Sequence[Launch]) -> list[_Grid]:
    alike: dict[tuple[Compiled, Context], list[Launch]] = {}
    for launch in launches:
        if launch.count:
            executable = typing.cast(Compiled, launch.executable)
            alike.setdefault((executable, launch.operands[0].spec.ctx), []).append(launch)
    return [
        _Grid(group[start : start + executable.layout.capacity])
        for (executable, _), group in alike.items()
        for start in range(0, len(group), executable.layout.capacity)
    ]


class Grids(Batch):
    """As few launches on the device as can hold the tasks."""

    def __init__(self, launches: Sequence[Launch], moving: Container[Dense] = ()) -> None:
        for launch in launches:
            launch.executable.reserve(launch)
        earlier = _grids([each for launch in launches for each in launch.before or ()])
        grids = _grids(launches)
        super().__init__(launches)
        self.run = functools.partial(run_each, [*earlier, *grids])
        if not moving:
            return
        for grid in grids:
            words, length = memoryview(grid.packed).cast("q"), grid.executable.layout.size // 8
            for number, launch in enumerate(grid.launches):
                self._track(words, number * length + FIRST_OPERAND, launch, moving)

    @classmethod
    def run_once(cls, launches: Sequence[Launch]) -> None:
        cls(launches).run()


class Compiled(Executable):
    backend, batch = "cuda", Grids

    def __init__(self, layout: TaskLayout) -> None:
        super().__init__(layout.kernel)
        self.layout = layout
        self.function = functools.cache(self._function)

    def _function(self, tasks: int) -> tuple[Any, np.dtype[Any]]:
        """The kernel on so many tasks, which CuPy compiles at its first call, and its argument."""
        raw = load_cupy().RawKernel(source_of(self.kernel, tasks), symbol_of(self.kernel), OPTIONS)
        # CuPy passes a NumPy array of one record by value, as a struct.
        return raw, np.dtype([("words", np.int64, (tasks * len(self.layout.fields),))])

    def run(self, launch: Launch) -> None:
        if launch.groups:
            Grids.run_once([launch])
        elif launch.count:
            _Grid([launch])()

    def reserve(self, launch: Launch) -> None:
        if launch.before is None:
            launch.before = list(_span_sums(launch, self.layout))


def compile_kernel(kernel: Kernel) -> Executable:
    """A kernel with more operands than a launch can name is left to the array module."""
    layout = TaskLayout(kernel)
    return Compiled(layout) if layout.capacity else arrays.compile_kernel(kernel)
