"""A listing with its memory found and its steps prepared."""

import functools
import time
from collections.abc import Sequence

from opreg.core.errors import OpregError
from opreg.device.context import wait_for
from opreg.device.memory import Memory
from opreg.runtime.compute import Step
from opreg.storage import Dense, Outline, Storage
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
        for simplify in PASSES if optimize else ():
            simplify(listing)
        order_writes(listing)
        for value, storage in zip(listing.results, outputs or (), strict=False):
            value.home = value.home or storage
        self._instructions = listing.instructions
        self._storages = assign_buffers(listing, reuse=optimize)
        self.outputs = [self._storages[value] for value in listing.results]
        self._steps: tuple[list[tuple[str, Step]], ...] = ([], [])
        self._written: tuple[set[Memory], ...] = ({s.memory for s in self.outputs}, set())
        for each in self._instructions:
            self._steps[each.phase].append((each.name, self._step(each)))
            written = [*each.overwritten(), *each.outputs]
            self._written[each.phase].update(value.home.memory for value in written if value.home)

    def _step(self, each: Instruction) -> Step:
        inputs = [self._storages[value] for value in each.inputs]
        outputs = [self._storages[value] for value in each.outputs]
        prepare = functools.partial(each.plan.prepare, each.params, inputs, outputs, each.request)
        dense = all(isinstance(storage, Dense | Outline) for storage in inputs + outputs)
        if dense or (each.plan.runner.lasting and not each.plan.warning):
            try:
                return prepare()
            except OpregError as error:
                raise error.within(f"node {each.name!r}") from None
        return lambda: prepare()()  # What a sparse array stores changes from run to run.

    def reads(self, storage: Storage) -> bool:
        return any(value.home is storage for value in self._storages)

    def run(self, phase: int, seconds: dict[str, float] | None = None) -> None:
        """Runs one phase. Given seconds, adds each step's time to it."""
        for memory in self._written[phase]:
            memory.version += 1
        name = ""
        try:
            if seconds is None:
                for name, step in self._steps[phase]:  # noqa: B007 - for the error below
                    step()
                return
            devices = {each.plan.call.ctx for each in self._instructions}
            for name, step in self._steps[phase]:
                start = time.perf_counter()
                step()
                for ctx in devices:
                    wait_for(ctx)
                seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start
        except OpregError as error:
            raise error.within(f"node {name!r}") from None

    def describe(self) -> str:
        """The steps with their kernels, storage types, fallbacks and bytes."""
        lines = []
        for phase, title in ((FORWARD, "forward"), (BACKWARD, "backward")):
            members = [each for each in self._instructions if each.phase == phase]
            lines += (
                [f"{title}: {len(members)} steps", *map(self._line, members)] if members else []
            )
        buffers = {
            storage.memory: _bytes(storage)
            for value, storage in self._storages.items()
            if not value.home
        }
        return "\n".join([*lines, f"{sum(buffers.values()):,} bytes in {len(buffers)} buffers"])

    def _line(self, each: Instruction) -> str:
        stypes = ", ".join(value.spec.stype for value in each.inputs)
        results = "; ".join(f"{value.spec}, {self._place(value)}" for value in each.outputs)
        fallback = f"  FALLBACK: {each.plan.warning}" if each.plan.warning else ""
        how = each.plan.runner.description
        return f"  {each.name}: {each.op.name} [{how}] ({stypes}) -> {results}{fallback}"

    def _place(self, value: Value) -> str:
        return "in place" if value.home else f"{_bytes(self._storages[value]):,} bytes"


def _bytes(storage: Storage) -> int:
    return int(storage.buffer().nbytes) if storage.owner else 0
