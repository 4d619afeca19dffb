"""A listing with its memory found and its steps prepared."""

import functools
import itertools
import time
from collections.abc import Sequence

from opreg.core.errors import printable
from opreg.device.context import CPU, wait_for
from opreg.kernel.program import run_each
from opreg.runtime.compute import Step
from opreg.runtime.prepared import Prepared, Work
from opreg.storage import Storage
from opreg.storage.checks import checked_at_once
from sym.execution import simplifying
from sym.execution.buffers import assign_buffers
from sym.execution.fusion import fuse
from sym.execution.instructions import BACKWARD, FORWARD, Instruction, Listing, Value
from sym.execution.ordering import order_writes

PASSES = (
    simplifying.merge_repeats,
    simplifying.feed_slices_to_updates,
    simplifying.drop_dead,
    simplifying.compute_gradients_in_place,
    fuse,
)


class Program:
    def __init__(self, listing: Listing, outputs: Sequence[Storage] | None, optimize: bool) -> None:
        """outputs are the results of another program for the same graph, to be written too."""
        if optimize:
            for simplify in PASSES:
                simplify(listing)
        order_writes(listing)
        for value, storage in zip(listing.results, outputs or (), strict=False):
            value.storage = value.storage or storage
        self._instructions = listing.instructions
        self._storages = assign_buffers(listing, reuse=optimize)
        self.outputs = [self._storages[value] for value in listing.results]
        self._works: tuple[list[tuple[str, Work]], ...] = ([], [])
        for each in self._instructions:
            inputs = [self._storages[value] for value in each.inputs]
            outputs = [self._storages[value] for value in each.outputs]
            work = Work(
                each.plan, each.params, inputs, outputs, each.request, f"node {each.name!r}"
            )
            self._works[each.phase].append((each.name, work))
        # simple_bind asks for gradients by default, so many a backward pass never runs.
        self._phases = {FORWARD: self._prepared(FORWARD)}

    def _prepared(self, phase: int) -> Step:
        """A GPU is waited for once, for the checks of all ids, before any array is overwritten."""
        works = [work for _, work in self._works[phase]]
        if all(work.plan.call.ctx is CPU for work in works):
            return Prepared(works).run
        own = (each for each in self._instructions if each.phase == phase)
        cut = len(list(itertools.takewhile(_is_repeatable, own)))
        first = functools.partial(checked_at_once, Prepared(works[:cut]).run)
        return functools.partial(run_each, [first, Prepared(works[cut:]).run])

    def reads(self, storage: Storage) -> bool:
        return any(value.storage is storage for value in self._storages)

    def run(self, phase: int, seconds: dict[str, float] | None = None) -> None:
        """Runs one phase. Given seconds, adds each step's time to it."""
        if seconds is None:
            if phase not in self._phases:
                self._phases[phase] = self._prepared(phase)
            self._phases[phase]()
            return
        devices = {each.plan.call.ctx for each in self._instructions}
        for name, prepared in self._one_by_one[phase]:
            start = time.perf_counter()
            prepared.run()
            for ctx in devices:
                wait_for(ctx)
            seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start

    @functools.cached_property
    def _one_by_one(self) -> list[list[tuple[str, Prepared]]]:
        return [[(name, Prepared([work])) for name, work in works] for works in self._works]

    def describe(self) -> str:
        """The steps with their kernels, storage types, fallbacks and bytes."""
        lines = []
        for phase, title in ((FORWARD, "forward"), (BACKWARD, "backward")):
            members = [each for each in self._instructions if each.phase == phase]
            lines += (
                [f"{title}: {len(members)} steps", *map(self._line, members)] if members else []
            )
        sizes = self.buffer_sizes()
        return "\n".join([*lines, f"{sum(sizes):,} bytes in {len(sizes)} buffers"])

    def buffer_sizes(self) -> list[int]:
        """In bytes, of the memory that it holds besides the bound arrays."""
        own = (storage for value, storage in self._storages.items() if not value.storage)
        return list({storage.memory: _bytes(storage) for storage in own}.values())

    def _line(self, each: Instruction) -> str:
        stypes = ", ".join(value.spec.stype for value in each.inputs)
        results = "; ".join(f"{value.spec}, {self._place(value)}" for value in each.outputs)
        fallback = f"  FALLBACK: {each.plan.warning}" if each.plan.warning else ""
        how = each.plan.runner.description
        return printable(f"  {each.name}: {each.op.name} [{how}] ({stypes}) -> {results}{fallback}")

    def _place(self, value: Value) -> str:
        return "in place" if value.storage else f"{_bytes(self._storages[value]):,} bytes"


def _is_repeatable(each: Instruction) -> bool:
    return each.request == "write" and not each.overwritten()


def _bytes(storage: Storage) -> int:
    return int(storage.buffer().nbytes) if storage.owner else 0
