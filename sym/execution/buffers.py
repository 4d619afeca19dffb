"""Finds memory for the values that have no array of their own, reusing what is no longer read."""

import collections
from typing import Any

from opreg.storage import Dense, RowSlices, Storage, zeros
from sym.execution.instructions import Instruction, Listing, Value


def assign_buffers(listing: Listing, *, reuse: bool) -> dict[Value, Storage]:
    """The storage of every value."""
    deaths = _dying(listing) if reuse else {}
    storages: dict[Value, Any] = {
        value: value.storage for value in listing.results if value.storage
    }
    free: dict[Any, list[Dense]] = collections.defaultdict(list)
    for each in listing.instructions:
        for value in each.inputs:
            if value.storage:
                storages[value] = value.storage
        dying = deaths.get(each, [])
        for at, value in enumerate(each.outputs):
            spec = value.spec
            donors = _overwritable(each, dying) if at == 0 else []
            if value.storage:
                storages[value] = value.storage
            elif donors:
                dying.remove(donors[0])
                storages[value] = storages[donors[0]]
            elif spec.stype == "default" and (pool := free[_size_class(value)]):
                buffer = pool.pop()
                same = buffer.spec is spec
                storages[value] = buffer if same else buffer.view(buffer.array.reshape(spec.shape))
            else:
                storages[value] = zeros(spec)  # Users can look at an output before the first run.
        for value in dying:
            free[_size_class(value)].append(storages[value])
    return storages


def _size_class(value: Value) -> tuple[Any, ...]:
    return value.spec.ctx, value.spec.dtype, value.spec.size


def _overwritable(each: Instruction, dying: list[Value]) -> list[Value]:
    """The inputs that the first output may take the place of."""
    allowed = next(iter(each.plan.runner.in_place), ())
    # Row slices may have borrowed it.
    if not (allowed and dying) or any(v.spec.stype in RowSlices.STYPES for v in each.inputs):
        return []
    safe = [each.inputs[at] for at in allowed]
    unsafe = [v for at, v in enumerate(each.inputs) if at not in allowed]
    return [v for v in safe if v in dying and v not in unsafe and v.spec is each.outputs[0].spec]


def _dying(listing: Listing) -> dict[Instruction, list[Value]]:
    """For each instruction, the values whose buffers can be reused after it."""
    last: dict[Value, Instruction] = {}
    phases: dict[Value, int] = {}
    borrowed: dict[Value, list[Value]] = {}  # Row slices go on reading what they were made of.
    kept = set(listing.results)
    for each in listing.instructions:
        read = each.inputs
        if borrowed:
            read = [*read, *(v for value in read for v in borrowed.get(value, ()))]
        for value in read:
            last[value] = each
            if phases.get(value) != each.phase:  # backward() may run twice on one forward pass.
                kept.add(value)
        for value in each.outputs:
            last[value], phases[value] = each, each.phase
            if value.spec.stype in RowSlices.STYPES:
                borrowed[value] = read
    kept.update(v for value in listing.results for v in borrowed.get(value, ()))
    dying = collections.defaultdict(list)
    for value, each in last.items():
        if value not in kept and not value.storage and value.spec.stype == "default":
            dying[each].append(value)
    return dying
