"""Rows for any int64 id, which are added as the ids arrive."""

import itertools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from opreg.core.annotations import Array
from opreg.core.dtypes import INT64
from opreg.core.errors import OpregValueError
from opreg.core.interrupts import Guard
from opreg.device.context import CPU, Context, activated, moved
from opreg.device.memory import note_writes
from opreg.storage.backing import Backing
from opreg.storage.base import Dense
from opreg.storage.id_map import MAX_KEYS, IdMap, Ids, distinct
from opreg.storage.indices import checked_indices, checked_keys
from opreg.storage.recency import Recency
from opreg.storage.rows import Rows

IDS, LAST_USED = "ids", "last_used"
Evicting: TypeAlias = Callable[[Ids], None]
"""Is given the places that are about to pass to other ids, and may raise."""


class KeyedRows(Rows):
    """New ids take the next places, and the columns double when they are full.

    With a limit, ids lie in [0, limit). With a capacity, new ids take the places of those that have
    been unused for longest, once there are that many. The map itself is always on the host.
    """

    def __init__(
        self,
        ctx: Context = CPU,
        backing: Backing | None = None,
        *,
        size: int = 1,
        limit: int | None = None,
        capacity: int | None = None,
    ) -> None:
        super().__init__(0, ctx, backing)
        self.size, self.limit, self.capacity = size, limit, capacity
        self._guard = Guard()  # The native loops let other threads run.
        self.books = {
            name: self.opened(name, (), INT64, 0, CPU)
            for name in ((IDS,) if capacity is None else (IDS, LAST_USED))
        }
        """The columns that the map keeps for itself."""
        self._map, self._recency = IdMap(self.backing), Recency()
        self.in_order = False
        """Whether fill() has put each id at the place of its number."""

    @property
    def ids(self) -> Ids:
        """The id at each place in use. This is the map's own memory."""
        return self._book(IDS)[: self.count]

    def ids_at(self, places: Ids | slice) -> Ids:
        return self.ids[places]

    def _book(self, name: str) -> Ids:
        book: Ids = self.books[name].dense.array
        return book

    def reindex(self, count: int) -> None:
        """Takes the first rows of the books and columns as they now stand."""
        self._map.rebuild(self._book(IDS)[:count])
        self.count, self.changes = count, None
        self.moves += 1
        if self.capacity is not None:
            self._recency = Recency(int(self._book(LAST_USED)[:count].max(initial=-1)) + 1)

    def locate(self, ids: Array, add: bool = True, evicting: Evicting | None = None) -> Array:
        """Adds the ids that are absent, or else gives them the place -1."""
        ids = moved(ids, CPU)
        ids = checked_keys(ids) if self.limit is None else checked_indices(ids, self.limit, "id")
        with self._guard:
            places = self._admitted(ids, evicting) if add else self._map.find(self.ids, ids)
        return moved(places, self.ctx)

    def _admitted(self, ids: Ids, evicting: Evicting | None) -> Ids:
        places = self._map.find(self.ids, ids)
        if len(places) and places.min() < 0:
            absent = places < 0
            self._add(distinct(missing := ids[absent]), places, evicting)
            places[absent] = self._map.find(self.ids, missing)
        if self.capacity is not None:
            self._use(places)
        return places

    def _use(self, places: Ids) -> None:
        self.note_changes(places)
        self._recency.use(self._book(LAST_USED), places)

    def _add(self, ids: Ids, wanted: Ids, evicting: Evicting | None) -> None:
        """Adds distinct ids, sparing the places that are wanted. All that may fail comes first."""
        count = min(self.count + len(ids), self.capacity or MAX_KEYS + 1)
        places, victims = np.arange(self.count, count), ids[:0]
        if len(places) < len(ids):
            victims = self._victims(len(ids), len(ids) - len(places), wanted[wanted >= 0])
            if evicting:
                evicting(victims)
            places = np.concatenate([places, victims])
        values = [moved(column.first_rows(ids), self.ctx) for column in self.columns.values()]
        on_device = moved(places, self.ctx) if len(victims) else None
        self.reserve(count)
        self._map.make_room(self.ids, len(ids))
        self.note_changes(places)
        self.backing.begin()
        self.moves += bool(len(victims))
        if self.changes:
            self.changes.evicted.add(self.ids[victims])
            if self.changes.evicted.at_least > count:
                self.changes = None
        target = places if len(victims) else slice(self.count, count)
        for column, rows in zip(self.columns.values(), values, strict=True):
            column.write(target if on_device is None else on_device, rows)
        self._book(IDS)[target], self.count = ids, count
        self._map.insert(ids, places)
        self.backing.end()

    def _victims(self, arriving: int, count: int, spared: Ids) -> Ids:
        if count + len(spared) > self.count and count + len(distinct(spared)) > self.count:
            raise OpregValueError(
                f"{arriving + len(distinct(spared))} distinct ids are needed at once, "
                f"but the capacity is {self.capacity}"
            )
        self._use(spared)
        return self._recency.oldest(self._book(LAST_USED)[: self.count], count)

    def reserve(self, count: int) -> None:
        """Makes room for so many rows in all."""
        if count > MAX_KEYS:
            raise OpregValueError(f"a table holds {MAX_KEYS} ids at most")
        if count > self.size:
            self._grow(size_for(count, self.limit or self.capacity))
        self.backing.reserve(count)

    def _grow(self, size: int) -> None:
        longer = []
        for name, column in (self.books | self.columns).items():
            spec = column.dense.spec
            array = self.backing.column(name, (size, *spec.shape[1:]), spec.dtype, spec.ctx)
            if not self.backing.lasting:
                with activated(spec.ctx):
                    array[: self.count] = column.dense.array[: self.count]
            longer.append((column, Dense(array, column.dense.memory, owned=True)))
        for column, dense in longer:
            column.dense = dense
        self.size = size

    def fill(self) -> None:
        """Adds every id below the size, and moves each to the place of its number."""
        if self.in_order:
            return
        self.note_changes()
        self.reserve(self.size)
        ids, kept = self.backing.scratch((self.count,), INT64), {}
        ids[...] = self.ids
        for name, column in self.columns.items():
            spec = column.dense.spec
            kept[name] = self.backing.scratch((self.count, *spec.shape[1:]), spec.dtype)
            for span in self.blocks():
                kept[name][span] = column.read(span)
        self.backing.begin()
        self.backing.drop(
            IDS
        )  # Whoever holds the old ids can still tell what the old places meant.
        self.books[IDS] = self.opened(IDS, (), INT64, 0, CPU)
        for span in self.blocks(self.size):
            self._book(IDS)[span] = numbers = np.arange(span.start, span.stop)
            for column in self.columns.values():
                column.write(span, column.first_rows(numbers))
        for span, (name, column) in itertools.product(self.blocks(), self.columns.items()):
            column.write(ids[span], kept[name][span])
        note_writes(column.dense.memory for column in self.columns.values())
        self.reindex(self.size)
        self.in_order = True
        self.backing.end()


def size_for(count: int, most: int | None) -> int:
    """How many rows the columns have for so many ids, in whatever batches those came."""
    return min(1 << max(count - 1, 0).bit_length(), most or MAX_KEYS)
