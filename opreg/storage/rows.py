"""The map from ids to rows of storage, which a weight and its states share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from opreg.core.annotations import Array
from opreg.core.dtypes import DType
from opreg.core.inference import Shape
from opreg.device.context import CPU, Context, activated, moved
from opreg.storage.backing import Backing
from opreg.storage.base import Dense
from opreg.storage.changes import Changes
from opreg.storage.id_map import Ids, spans
from opreg.storage.indices import checked_indices

BLOCK = 1 << 24  # elements that work on every row handles at a time

Initial: TypeAlias = float | Callable[[Ids], Array]
"""What a row starts as: a number, or a function from ids to a number or their rows."""


@dataclass(eq=False)
class Column:
    """One array with a row for each place. `dense` is replaced when the rows outgrow it."""

    dense: Dense
    initial: Initial

    def first_rows(self, ids: Ids) -> Array:
        """A number for all of them, or a row for each."""
        values = self.initial(ids) if callable(self.initial) else self.initial
        return np.asarray(values, self.dense.spec.dtype)[()]

    def read(self, places: Ids | slice) -> Array:
        """Some rows, on the host. Those of a slice may be the column's own memory."""
        ctx = self.dense.spec.ctx
        with activated(ctx):
            return moved(self.dense.array[_on(places, ctx)], CPU)

    def write(self, places: Ids | slice, values: Array) -> None:
        ctx = self.dense.spec.ctx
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

    def __init__(self, count: int, ctx: Context = CPU, backing: Backing | None = None) -> None:
        self.count = self.size = count
        self.ctx, self.backing = ctx, backing or Backing()
        self.columns: dict[str, Column] = {}
        self.moves = 0
        """Rises whenever places that locate() gave may have passed to other ids."""
        self.changes: Changes | None = None
        """None while the next save has to write every row."""

    def add_column(
        self, name: str, row: Shape, dtype: DType, initial: Initial = 0, ctx: Context | None = None
    ) -> Column:
        """Makes a column whose rows have the shape `row`, in place of any other of its name."""
        self.drop_column(name)
        self.columns[name] = column = self.opened(name, row, dtype, initial, ctx or self.ctx)
        if initial != 0:
            for span in self.blocks():
                column.write(span, column.first_rows(self.ids_at(span)))
        return column

    def opened(self, name: str, row: Shape, dtype: DType, initial: Initial, ctx: Context) -> Column:
        """A column with whatever the backing has under its name, or else zeros."""
        array = self.backing.column(name, (self.size, *row), dtype, ctx)
        return Column(Dense(array, owned=True), initial)

    def drop_column(self, name: str) -> None:
        self.changes = None
        self.columns.pop(name, None)
        self.backing.drop(name)

    def locate(self, ids: Array, add: bool = True) -> Array:
        """The place of each id, as a flat int64 array on the columns' device."""
        with activated(self.ctx):
            return checked_indices(moved(ids, self.ctx), self.count, "id")

    def ids_at(self, places: Ids | slice) -> Ids:
        return np.arange(places.start, places.stop) if isinstance(places, slice) else places

    def blocks(self, count: int | None = None) -> Iterator[slice]:
        """Cuts up the rows in use, or `count` rows."""
        width = sum(column.dense.spec.width for column in self.columns.values())
        return spans(self.count if count is None else count, max(1, BLOCK // max(width, 16)))

    def note_changes(self, places: Array | None = None) -> None:
        """Must be told before the rows at some places, or else all of them, are written."""
        self.backing.before_write(places)
        if places is None:
            self.changes = None
        elif self.changes:
            self.changes.written.add(moved(places, CPU))
