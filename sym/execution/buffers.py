"""Finds memory for the values that have no array of their own, reusing what is no longer read."""

import collections
from typing import Any

from opreg.storage import Dense, RowSlices, Storage, empty
from sym.execution.instructions import Instruction, Listing, Value


def assign_buffers(listing: Listing, *, reuse: bool) -> dict[Value, Storage]:
    """The storage of every value."""
    last_use = _last_uses(listing) if reuse else {}
    storages: dict[Value, Any] = {value: value.home for value in listing.results if value.home}
    free: dict[Any, list[Dense]] = collections.defaultdict(list)
    for each in listing.instructions:
        storages.update((value, value.home) for value in each.inputs if value.home)
        dying = [v for v in dict.fromkeys([*each.inputs, *each.outputs]) if last_use.get(v) is each]
        for at, value in enumerate(each.outputs):
            spec, donors = value.spec, [] if at else _overwritable(each, dying)
            if value.home:
                storages[value] = value.home
            elif donors:
                dying.remove(donors[0])
                storages[value] = storages[donors[0]]
            elif spec.stype == "default" and (pool := free[_size_class(value)]):
                buffer = pool.pop()
                same = buffer.spec is spec
                storages[value] = buffer if same else buffer.view(buffer.array.reshape(spec.shape))
            else:
                storages[value] = empty(spec)
        for value in dying:
            free[_size_class(value)].append(storages[value])
    return storages


def _size_class(value: Value) -> tuple[Any, ...]:
    return value.spec.ctx, value.spec.dtype, value.spec.size


def _overwritable(each: Instruction, dying: list[Value]) -> list[Value]:
    """The inputs that the first output may take the place of."""
    allowed = next(iter(each.plan.runner.in_place), ())
    safe = [each.inputs[at] for at in allowed]
    unsafe = [v for at, v in enumerate(each.inputs) if at not in allowed]
    return [v for v in safe if v in dying and v not in unsafe and v.spec is each.outputs[0].spec]


def _last_uses(listing: Listing) -> dict[Value, Instruction]:
    """For each value whose buffer can be reused, the instruction after which it can."""
    last: dict[Value, Instruction] = {}
    phases: dict[Value, int] = {}
    kept = set(listing.results)
    for each in listing.instructions:
        phases.update(dict.fromkeys(each.outputs, each.phase))
        last.update(dict.fromkeys([*each.inputs, *each.outputs], each))
        # backward() may run twice on one forward pass, and row slices borrow their values.
        kept.update(value for value in each.inputs if phases.get(value) != each.phase)
        if any(value.spec.stype in RowSlices.STYPES for value in each.outputs):
            kept.update(each.inputs)
    return {
        value: each
        for value, each in last.items()
        if value not in kept and not value.home and value.spec.stype == "default"
    }
