"""Chooses the rows that have been unused for longest."""

import numpy as np

from opreg.storage.id_map import Ids


class Recency:
    """Works on `times`, the time at which each place was last used, which the caller holds.

    A use only writes its time. One pass over all times queues the oldest eighth of the places, and
    those that are used again before their turn are passed over. So the order is exact, at a
    constant cost for each use and eviction.
    """

    def __init__(self, now: int = 0) -> None:
        self.now = now
        self._queue: Ids = np.empty(0, np.int64)
        self._queued_at = now

    def use(self, times: Ids, places: Ids) -> None:
        """Later places count as more recent, so no two have one time."""
        times[places] = np.arange(self.now, self.now + len(places))
        self.now += len(places)

    def oldest(self, times: Ids, count: int) -> Ids:
        """So many places, which the caller is about to use."""
        length = 2 * count
        while True:
            head = self._queue[:length]
            unused = np.flatnonzero(times[head] < self._queued_at)
            if len(unused) >= count:
                self._queue = self._queue[unused[0] :]
                return head[unused[:count]]
            if length < len(self._queue):
                length *= 2
            else:
                self._refill(times, min(len(times), count + len(times) // 8))

    def _refill(self, times: Ids, count: int) -> None:
        places = np.argpartition(times, count - 1)[:count]
        self._queue, self._queued_at = places[times[places].argsort()], self.now
