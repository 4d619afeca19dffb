"""Whether arrays share memory. Whatever writes asks here first."""

import bisect
import collections
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from opreg.device.memory import bounds, overlap
from opreg.storage.base import Dense, Storage


def extent(storage: Storage) -> tuple[int, int]:
    """The addresses of its first byte and of the one after its last. Unknown ones are (0, 0)."""
    if isinstance(storage, Dense) and storage.plain:
        start, spec = storage.address, storage.spec
        return start, start and start + spec.nbytes
    return bounds(storage.backing())


def shares_memory(first: Storage, second: Storage) -> bool:
    """Whether a write to one could change the other."""
    if first is second:
        return True
    if first.owner and second.owner and first.owner is not second.owner:
        return False
    (start, stop), (other_start, other_stop) = extent(first), extent(second)
    if stop <= other_start or other_stop <= start:
        return False
    return first.spec.ctx == second.spec.ctx and overlap(first.backing(), second.backing())


def overlapping(storages: Iterable[Storage]) -> dict[Storage, list[Storage]]:
    """For each that shares memory with others, those others. Only neighbours are compared."""
    distinct = dict.fromkeys(storages)
    owners = {storage.owner for storage in distinct}
    if len(owners) == len(distinct) and None not in owners:
        return {}
    found = collections.defaultdict(list)
    reaching: list[tuple[int, Storage]] = []
    spans = {storage: extent(storage) for storage in distinct}
    for storage, (start, stop) in sorted(spans.items(), key=lambda item: item[1]):
        reaching = [(end, earlier) for end, earlier in reaching if end > start]
        for _, earlier in reaching:
            if shares_memory(storage, earlier):
                found[storage].append(earlier)
                found[earlier].append(storage)
        reaching.append((stop, storage))
    return dict(found)


class Footprint:
    """The memory of many arrays. Gaps within an array count as part of it."""

    def __init__(self, storages: Iterable[Storage] = ()) -> None:
        self._edges: list[int] = []
        """Ascending: where each stretch starts, and where it stops."""
        for start, stop in sorted(map(extent, storages)):
            if self._edges and start <= self._edges[-1]:
                self._edges[-1] = max(self._edges[-1], stop)
            elif start < stop:
                self._edges += start, stop

    def add(self, start: int, stop: int) -> None:
        if start < stop:
            edges = self._edges
            low, high = bisect.bisect_left(edges, start), bisect.bisect_right(edges, stop)
            edges[low:high] = [start][low % 2 :] + [stop][high % 2 :]

    def touches(self, start: int, stop: int) -> bool:
        low = bisect.bisect_right(self._edges, start)
        return start < stop and (low % 2 == 1 or low < bisect.bisect_left(self._edges, stop))

    def touching(self, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray[np.bool_]:
        """The same for many stretches at once. Nothing may be added afterwards."""
        if not hasattr(self, "_array"):
            self._array = np.array(self._edges, np.int64)
        low, high = self._array.searchsorted(starts, "right"), self._array.searchsorted(stops)
        return (starts < stops) & ((low | 1) <= high)


def are_apart(written: Sequence[Storage], read: Sequence[Storage]) -> bool:
    """Whether it is sure that nothing written overlaps anything else."""
    if len(set(written).difference(read)) < len(written):  # Even sparse storage with no values.
        return False
    spans = [(*extent(each), True) for each in written] + [(*extent(each), False) for each in read]
    end_of_any = end_of_written = 0
    for start, stop, writes in sorted(spans):
        if start < stop:
            if start < (end_of_any if writes else end_of_written):
                return False
            end_of_any = stop if stop > end_of_any else end_of_any
            end_of_written = stop if writes else end_of_written
    return True
