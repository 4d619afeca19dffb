"""Orders instructions so that an in-place write follows every reader of the old value.

Where a reader needs the old value and also something that follows the write, it gets a copy.
"""

import collections
import heapq
from collections.abc import Callable, Iterable

from operators.tensor.ordering import AFTER, SNAPSHOT
from opreg.storage import Storage, overlapping
from sym.execution.instructions import FORWARD, Instruction, Listing, Value
from sym.graph.node import NO_PARAMS

Reach = Callable[[Iterable[Value]], Iterable[Storage]]
"""Gives the arrays that change when some values are overwritten: their own, and any view."""


def order_writes(listing: Listing) -> None:
    if not any(instruction.overwritten() for instruction in listing.instructions):
        return
    values = [v for each in listing.instructions for v in (*each.inputs, *each.outputs)]
    others = overlapping(value.storage for value in values + listing.results if value.storage)

    def reach(written: Iterable[Value]) -> Iterable[Storage]:
        storages = [value.storage for value in written if value.storage]
        return dict.fromkeys(
            each for storage in storages for each in (storage, *others.get(storage, ()))
        )

    _protect_borrowed(listing, reach)
    listing.instructions = _Scheduler(listing, reach).run()


def _protect_borrowed(listing: Listing, reach: Reach) -> None:
    """Row slices go on reading their values, so they get a copy of any that are overwritten."""
    doomed = set(reach(value for each in listing.instructions for value in each.overwritten()))
    listed = []
    for each in listing.instructions:
        if each.op.name == "_row_slices" and (values := each.inputs[1]).storage in doomed:
            name, ctx = f"{each.name}_values", values.spec.ctx
            listed.append(Instruction.of(name, SNAPSHOT, NO_PARAMS, [values], each.phase, ctx))
            each.inputs[1] = listed[-1].outputs[0]
        listed.append(each)
    listing.instructions = listed


class _Scheduler:
    def __init__(self, listing: Listing, reach: Reach) -> None:
        self.listing, self.reach, self.done = listing, reach, list[Instruction]()
        self.rank = {each: at for at, each in enumerate(listing.instructions)}
        self.followers = collections.defaultdict[Instruction, list[Instruction]](list)
        self.blockers: dict[Instruction, int] = {}
        self.current: dict[Storage | None, list[Value]] = collections.defaultdict(list)
        """The values that each array holds now."""
        self.unread = collections.defaultdict[Value, dict[Instruction, None]](dict)
        """For each value in an array, the instructions that have yet to read it."""
        producers: dict[Value, Instruction] = {}
        last_writer: dict[Value, Instruction] = {}
        for each in listing.instructions:
            written = each.overwritten()
            before = {producers[v] for v in (*each.inputs, *each.waits, *written) if v in producers}
            before.update(last_writer[value] for value in written if value in last_writer)
            self.blockers[each] = len(before)
            for blocker in before:
                self.followers[blocker].append(each)
            for value in (each.inputs[at] for at in _reads(each)):
                if value.storage:
                    self.unread[value][each] = None
            producers.update(dict.fromkeys(each.outputs, each))
            last_writer.update(dict.fromkeys(written, each))
        for value in dict.fromkeys([*self.unread, *listing.results]):
            if value.storage and value not in producers:
                self.current[value.storage].append(value)
        self.results = set(listing.results)

    def run(self) -> list[Instruction]:
        ready = [self._entry(each) for each, count in self.blockers.items() if not count]
        heapq.heapify(ready)
        while ready:
            phase, delay, rank = heapq.heappop(ready)
            each = self.listing.instructions[rank]
            # Another waiting write may unblock this one's readers, so those go first.
            if delay == 1 and self._endangered(each):
                heapq.heappush(ready, (phase, 2, rank))
                continue
            self._emit(each)
            for follower in self.followers[each]:
                self.blockers[follower] -= 1
                if not self.blockers[follower]:
                    heapq.heappush(ready, self._entry(follower))
        return self.done

    def _entry(self, each: Instruction) -> tuple[int, int, int]:
        """Writes wait until nothing else can run."""
        return each.phase, int(bool(each.overwritten())), self.rank[each]

    def _endangered(self, writer: Instruction) -> list[Value]:
        """The values that writer would destroy while they are still wanted."""
        return [
            value
            for storage in self.reach(writer.overwritten())
            for value in self.current[storage]
            if value in self.results or any(each is not writer for each in self.unread[value])
        ]

    def _emit(self, each: Instruction) -> None:
        for value in self._endangered(each):
            self._rescue(value, each)
        for at in _reads(each):
            self.unread[each.inputs[at]].pop(each, None)
        for storage in self.reach(each.overwritten()):
            self.current[storage].clear()
        if each.target:
            self.current[each.target.storage].append(each.outputs[0])
        self.done.append(each)

    def _rescue(self, value: Value, writer: Instruction) -> None:
        name = f"before_{writer.name}"
        copy = Instruction.of(name, SNAPSHOT, NO_PARAMS, [value], writer.phase, value.spec.ctx)
        self.done.append(copy)
        for reader in self.unread.pop(value, {}):
            if reader is not writer:
                for at in _reads(reader):
                    if reader.inputs[at] is value:
                        reader.inputs[at] = copy.outputs[0]
        if writer.phase == FORWARD and value in self.results:
            results = self.listing.results
            results[:] = [copy.outputs[0] if each is value else each for each in results]


def _reads(each: Instruction) -> list[int]:
    """The inputs that must hold their own value. A mutated one takes what is in its array."""
    skipped = [0] if each.op is AFTER else each.plan.mutated
    return [at for at in range(len(each.inputs)) if at not in skipped]
