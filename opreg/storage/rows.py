"""The map from ids to rows of storage, which a weight and its states share."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from opreg.core.annotations import Array
from opreg.core.dtypes import DType
from opreg.core.inference import Shape
from opreg.device.context import CPU, Context, activated, moved
from opreg.device.memory import note_writes
from opreg.storage.base import Dense
from opreg.storage.changes import Changes
from opreg.storage.homes import Home
from opreg.storage.id_map import Ids, spans
from opreg.storage.indices import checked_indices

BLOCK = 1 << 22  # elements of a column that work on every row handles at a time

Initial: TypeAlias = float | str | Callable[[Ids], Array]
"""What a row starts as: a number, a copy of the column of this name, or a function of the ids."""


@dataclass(eq=False)
class Column:
    """One array with a row for each place. `dense` is replaced when the rows outgrow it."""

    dense: Dense
    initial: Initial

    def read(self, places: Ids | slice) -> Array:
        """Some rows, on the host. Those of a slice may be the column's own memory."""
        ctx = self.dense.spec.ctx
        with activated(ctx):
            return moved(self.dense.array[_on(places, ctx)], CPU)

    def write(self, places: Ids | slice, values: Array) -> None:
        ctx = self.dense.spec.ctx
        note_writes([self.dense.memory])
        with activated(ctx):
            self.dense.array[_on(places, ctx)] = (
                values if np.isscalar(values) else moved(values, ctx)
            )


def _on(places: Ids | slice, ctx: Context) -> Array:
    return places if isinstance(places, slice) else moved(places, ctx)


class Rows:
    """Ids from 0 to count, each at the place of its number. KeyedRows take any id.

    Each column has `size` rows, of which the first `count` are in use.
    """

    def __init__(self, count: int, ctx: Context = CPU, home: Home | None = None) -> None:
        self.count = self.size = count
        self.ctx, self.home = ctx, home or Home()
        self.columns: dict[str, Column] = {}
        self.moves = 0
        """Rises whenever places that locate() gave may have passed to other ids."""
        self.changes: Changes | None = None
        """None while the next save has to write every row."""

    def add_column(self, name: str, row: Shape, dtype: DType, initial: Initial = 0.0) -> Column:
        """Makes a column whose rows have the shape `row`, in place of any other of its name."""
        self.drop_column(name)
        array = self.home.column(name, (self.size, *row), dtype, self.ctx)
        column = Column(Dense(array, owned=True), initial)
        for span in self.blocks(math.prod(row)) if initial != 0 else ():
            if isinstance(initial, str):
                column.write(span, self.columns[initial].read(span))
            else:
                column.write(span, initial(self.ids_at(span)) if callable(initial) else initial)
        self.columns[name] = column
        return column

    def drop_column(self, name: str) -> None:
        self.note_changes()
        self.columns.pop(name, None)
        self.home.drop(name)

    def locate(self, ids: Array, add: bool = True) -> Array:
        """The place of each id, as a flat int64 array on the columns' device."""
        with activated(self.ctx):
            return checked_indices(moved(ids, self.ctx), self.count, "id")

    def ids_at(self, places: Ids | slice) -> Ids:
        return np.arange(places.start, places.stop) if isinstance(places, slice) else places

    def blocks(self, width: int | None = None, count: int | None = None) -> Iterator[slice]:
        """Cuts up the rows in use, or `count` rows, by the width of all columns or the given."""
        if width is None:
            width = sum(column.dense.spec.width for column in self.columns.values())
        return spans(self.count if count is None else count, max(1, BLOCK // max(width, 8)))

    def put(self, ids: Ids, values: Mapping[str, Array]) -> None:
        """Sets the rows of distinct ids in the named columns."""
        places = moved(self.locate(ids), CPU)
        self.note_changes(places)
        with self.home.writing():
            for name, rows in values.items():
                self.columns[name].write(places, rows)

    def note_changes(self, places: Array | None = None) -> None:
        """Must be told before the rows at some places, or else all of them, are written."""
        self.home.touch()
        if places is None:
            self.changes = None
        elif self.changes:
            self.changes.written.add(moved(places, CPU))
