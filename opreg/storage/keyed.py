"""Rows for any int64 id, which are added as the ids arrive."""

from collections.abc import Callable, Mapping

import numpy as np

from opreg.core.annotations import Array
from opreg.core.dtypes import INT64
from opreg.core.errors import OpregValueError
from opreg.core.forking import forkable_lock
from opreg.device.context import CPU, Context, activated, moved
from opreg.storage.base import Dense
from opreg.storage.homes import Home
from opreg.storage.id_map import MAX_KEYS, IdMap, Ids, distinct
from opreg.storage.indices import checked_indices, checked_keys
from opreg.storage.recency import Recency
from opreg.storage.rows import Column, Rows

IDS, LAST_USED = "ids", "last_used"
_lock = forkable_lock()  # The native loops let other threads run.


class KeyedRows(Rows):
    """New ids take the next places, and the columns double when they are full.

    With a limit, ids lie in [0, limit). With a capacity, new ids take the places of those that have
    been unused for longest, once there are that many. The map itself is always on the host.
    """

    def __init__(
        self,
        ctx: Context = CPU,
        home: Home | None = None,
        *,
        size: int = 0,
        limit: int | None = None,
        capacity: int | None = None,
    ) -> None:
        super().__init__(0, ctx, home)
        self.size, self.limit, self.capacity = size, limit, capacity
        self.on_growth: Callable[[], None] = lambda: None
        """Is called once the columns have been replaced by longer ones."""
        self.books = {
            name: Column(Dense(self.home.column(name, (size,), INT64, CPU), owned=True), 0)
            for name in ((IDS,) if capacity is None else (IDS, LAST_USED))
        }
        """The columns that the map keeps for itself."""
        self._map, self._recency = IdMap(self.home), Recency()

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

    def locate(self, ids: Array, add: bool = True) -> Array:
        """Adds the ids that are absent, or else gives them the place -1."""
        ids = moved(ids, CPU)
        ids = checked_keys(ids) if self.limit is None else checked_indices(ids, self.limit, "id")
        with _lock:
            places = self._admitted(ids, {}) if add else self._map.find(self.ids, ids)
        return moved(places, self.ctx)

    def put(self, ids: Ids, values: Mapping[str, Array]) -> None:
        with _lock:
            # The rows are about to be written, so their initial values need not be worked out.
            self._admitted(ids, dict.fromkeys(values, 0))
            super().put(ids, values)

    def _admitted(self, ids: Ids, initial: Mapping[str, Array]) -> Ids:
        places = self._map.find(self.ids, ids)
        if len(places) and places.min() < 0:
            absent = places < 0
            self._add(distinct(missing := ids[absent]), places, initial)
            places[absent] = self._map.find(self.ids, missing)
        if self.capacity is not None:
            self._use(places)
        return places

    def _use(self, places: Ids) -> None:
        self.note_changes(places)
        self._recency.use(self._book(LAST_USED), places)

    def _add(self, ids: Ids, wanted: Ids, initial: Mapping[str, Array]) -> None:
        """Adds distinct ids, sparing the places that are wanted. All that may fail comes first."""
        count = self.count + len(ids)
        if self.capacity is not None and count > self.capacity:
            wanted, count = wanted[wanted >= 0], self.capacity
            crowded = len(ids) + len(wanted) > count
            if crowded and (needed := len(ids) + len(distinct(wanted))) > count:
                raise OpregValueError(
                    f"{needed} distinct ids are needed at once, but the capacity is {count}"
                )
        values = self.initial_rows(ids, initial)
        self.reserve(count)
        self._map.make_room(self.ids, len(ids))
        places = np.arange(self.count, count)
        with self.home.writing():
            if evicted := len(ids) - len(places):
                places = np.concatenate([places, self._evict(evicted, wanted)])
            self.note_changes(places)
            target = places if evicted else slice(self.count, count)
            for name, column in self.columns.items():
                column.write(target, values[name])
            self._book(IDS)[target], self.count = ids, count
            self._map.insert(ids, places)

    def initial_rows(self, ids: Ids, given: Mapping[str, Array]) -> dict[str, Array]:
        """For each column but the given ones, a number or a row for each id."""
        values = dict(given)
        for name, column in self.columns.items():
            if name not in values and not isinstance(initial := column.initial, str):
                rows = initial(ids) if callable(initial) else initial
                values[name] = np.asarray(rows, column.dense.spec.dtype)[()]
        copies = self.columns.keys() - values.keys()
        return values | {name: values[str(self.columns[name].initial)] for name in copies}

    def _evict(self, count: int, spared: Ids) -> Ids:
        self._use(spared)
        places = self._recency.oldest(self._book(LAST_USED)[: self.count], count)
        self.moves += 1
        if self.changes:
            self.changes.evicted.add(self.ids[places])
            if self.changes.evicted.at_least > self.count:
                self.changes = None
        return places

    def reserve(self, count: int) -> None:
        """Makes room for so many rows in all."""
        if count > MAX_KEYS:
            raise OpregValueError(f"a table holds {MAX_KEYS} ids at most")
        if count > self.size:
            most = min(self.limit or MAX_KEYS, self.capacity or MAX_KEYS)
            self._grow(min(max(count, 2 * self.size), most))
        self.home.reserve(count)

    def _grow(self, size: int) -> None:
        longer = []
        for name, column in (self.books | self.columns).items():
            spec = column.dense.spec
            array = self.home.column(name, (size, *spec.shape[1:]), spec.dtype, spec.ctx)
            if not self.home.lasting:
                with activated(spec.ctx):
                    array[: self.count] = column.dense.array[: self.count]
            longer.append((column, Dense(array, column.dense.memory, owned=True)))
        for column, dense in longer:
            column.dense = dense
        self.size = size
        self.on_growth()
