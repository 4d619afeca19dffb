"""Queues launches on the current stream of their arrays' device. Nothing here waits."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opreg.device.context import Context, activated
from opreg.device.gpus import load_cupy
from opreg.kernel import arrays
from opreg.kernel.cuda.drivers import source_of, symbol_of
from opreg.kernel.cuda.tasks import THREADS, TaskLayout, with_address
from opreg.kernel.program import Executable, Kernel, Launch

# A fused multiply-add would round once where NumPy rounds twice.
OPTIONS = ("--std=c++17", "--fmad=false")


class Compiled(Executable):
    backend = "cuda"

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
        _Batch.of(self, [launch])()

    def detached(self, launch: Launch) -> Callable[[], None]:
        return _Batch.of(self, [launch])


def compile_kernel(kernel: Kernel) -> Executable:
    """A kernel with more operands than a launch can name is left to the array module."""
    layout = TaskLayout(kernel)
    return Compiled(layout) if layout.capacity else arrays.compile_kernel(kernel)


@dataclasses.dataclass(slots=True)
class _Batch:
    """Launches of one kernel on one device, packed as one. It keeps none of their arrays alive."""

    executable: Compiled
    ctx: Context
    blocks: int
    heads: Sequence[bytes]
    scalars: Sequence[memoryview]

    @classmethod
    def of(cls, executable: Compiled, launches: Sequence[Launch]) -> "_Batch":
        layout, heads, blocks = executable.layout, [], 0
        for launch in launches:
            head, own = layout.head(launch, blocks)
            heads.append(head)
            blocks += own
        scalars = [memoryview(launch.scalars)[: layout.scalars] for launch in launches]
        return cls(executable, launches[0].operands[0].spec.ctx, blocks, heads, scalars)

    def relocated(self, operand: int, addresses: Sequence[int]) -> "_Batch":
        pairs = zip(self.heads, addresses, strict=True)
        heads = [with_address(head, operand, address) for head, address in pairs]
        return dataclasses.replace(self, heads=heads)

    def __call__(self) -> None:
        if not self.blocks:
            return
        layout, count = self.executable.layout, len(self.heads)
        slots = 1 if count == 1 else layout.capacity
        raw, argument = self.executable.function(slots)
        tasks = [head + scalars for head, scalars in zip(self.heads, self.scalars, strict=True)]
        packed = b"".join([*tasks, layout.unused * (slots - count)])
        with activated(self.ctx):
            raw((self.blocks,), (THREADS,), (np.frombuffer(packed, argument),))


def _batches(launches: Sequence[Any]) -> Iterator[tuple[list[int], _Batch]]:
    """As few batches as hold the launches, each with the places of its own among them."""
    alike: dict[tuple[Compiled, Context], list[int]] = {}
    for at, launch in enumerate(launches):
        if launch.count:
            alike.setdefault((launch.executable, launch.operands[0].spec.ctx), []).append(at)
    for (executable, _), group in alike.items():
        for start in range(0, len(group), executable.layout.capacity):
            places = group[start : start + executable.layout.capacity]
            yield places, _Batch.of(executable, [launches[at] for at in places])


def _run(batches: Sequence[_Batch], kept_alive: object = None) -> None:
    for batch in batches:
        batch()


def together(launches: Sequence[Launch]) -> Callable[[], None]:
    """Few launches for many that do not depend on each other."""
    return functools.partial(_run, [batch for _, batch in _batches(launches)], tuple(launches))


def relocating(launches: Sequence[Launch], operand: int) -> Callable[[Any], Callable[[], None]]:
    """A function from the address of one operand of each launch to one step for them all.

    The steps hold addresses: keep the launches alive.
    """
    batches = list(_batches(launches))

    def relocated(addresses: Any) -> Callable[[], None]:
        moved = [batch.relocated(operand, addresses[own].tolist()) for own, batch in batches]
        return functools.partial(_run, moved)

    return relocated
