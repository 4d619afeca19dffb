"""Whether arrays share memory. Whatever writes asks here first."""

import collections
from collections.abc import Iterable

from opreg.device.memory import bounds, overlap
from opreg.storage.base import Storage


def shares_memory(first: Storage, second: Storage) -> bool:
    """Whether a write to one could change the other."""
    if first is second:
        return True
    if first.owner and second.owner and first.owner is not second.owner:
        return False
    return first.spec.ctx == second.spec.ctx and overlap(first.buffer(), second.buffer())


def overlapping(storages: Iterable[Storage]) -> dict[Storage, list[Storage]]:
    """For each that shares memory with others, those others. Only neighbours are compared."""
    distinct = dict.fromkeys(storages)
    owners = {storage.owner for storage in distinct}
    if len(owners) == len(distinct) and None not in owners:
        return {}
    found = collections.defaultdict(list)
    reaching: list[tuple[int, Storage]] = []
    spans = {storage: bounds(storage.buffer()) for storage in distinct}
    for storage, (start, stop) in sorted(spans.items(), key=lambda item: item[1]):
        reaching = [(end, earlier) for end, earlier in reaching if end > start]
        for _, earlier in reaching:
            if shares_memory(storage, earlier):
                found[storage].append(earlier)
                found[earlier].append(storage)
        reaching.append((stop, storage))
    return dict(found)
