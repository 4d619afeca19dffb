"""The three ways in which a table's ids lead to the places of its rows."""

import os
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from opreg import Array
from opreg.core.errors import OpregRuntimeError, OpregValueError
from opreg.device.context import CPU, activated, moved
from opreg.storage import Dense, KeyedRows, Rows, RowSlices, RowSparse, checked_indices
from opreg.storage.changes import Log
from opreg.storage.id_map import Ids

WEIGHT = "weight"
SparseGradient: TypeAlias = RowSlices | RowSparse
GradientRows: TypeAlias = Callable[[Array], Array]
"""From the places that a lookup read to the rows that its gradient lists."""


class Index:
    """Each id is the place of its row."""

    grows = False
    """Whether the weight that users see gains rows."""
    is_arranged = True
    """Whether the columns are as users see them."""
    retired = False
    """Whether a load has replaced it."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def locate(self, ids: Array, *, training: bool, writing: bool) -> Array:
        """The place of each id, flat and checked, or -1 if it has none."""
        with activated(self.rows.ctx):
            return checked_indices(ids, self.rows.count, "id")

    def lacks_some(self, places: Array) -> bool:
        return False

    def absent_rows(self, ids: Ids) -> Array:
        """What the ids without a place read as: a number, or their rows on the host."""
        return 0

    def place_of(self, id_: int) -> int | None:
        return id_

    def gradient_rows(self, places: Array) -> GradientRows | None:
        """None if a gradient lists the places themselves."""
        return None

    def placed(self, gradient: SparseGradient) -> SparseGradient:
        """The gradient with places for its rows, which a step is about to write."""
        return gradient

    def arrange(self) -> None:
        """Makes the columns as users see them."""

    def forget_gradients(self) -> None:
        """Called when the weight has no gradient."""

    def stepped(self) -> None:
        """Called after each step."""


class _Mapped(Index):
    """Rows take places in the order in which their ids arrive."""

    rows: KeyedRows

    def lacks_some(self, places: Array) -> bool:
        with activated(self.rows.ctx):
            return bool(len(places) and places.min() < 0)

    def place_of(self, id_: int) -> int | None:
        place = int(moved(self.rows.locate(np.array([id_]), add=False), CPU)[0])
        return None if place < 0 else place

    def _check_current(self) -> None:
        if self.retired:
            raise OpregRuntimeError("the table was loaded between a lookup and its gradient")


class KeyedIndex(_Mapped):
    """Any int64 is an id. Users see the weight and its gradient by place."""

    grows = True

    def __init__(self, rows: KeyedRows) -> None:
        super().__init__(rows)
        self._graded = Log()
        """The places that have a gradient."""
        self.reused = Log()
        """The places that have passed to other ids since the last step."""

    def locate(self, ids: Array, *, training: bool, writing: bool) -> Array:
        return self.rows.locate(ids, training, self._evicting)

    def _evicting(self, places: Ids) -> None:
        if np.isin(places, self._graded.sorted()).any():
            raise self._too_small()
        self.reused.add(places)

    def gradient_rows(self, places: Array) -> GradientRows:
        rows, moves = self.rows, self.rows.moves
        known = moved(places, CPU) if rows.capacity else np.empty(0, np.int64)
        known = known[known >= 0]
        ids = rows.ids[known]

        def checked(listed: Array) -> Array:
            self._check_current()
            if moves != rows.moves and (rows.ids[known] != ids).any():
                raise self._too_small()
            self._graded.add(known)
            return listed

        return checked

    def _too_small(self) -> Exception:
        return OpregRuntimeError(
            f"one step needs more ids than the capacity, {self.rows.capacity}; "
            "a gradient would be lost"
        )

    def placed(self, gradient: SparseGradient) -> SparseGradient:
        if len(listed := gradient.rows.array) and listed[-1] >= self.rows.count:
            raise OpregValueError("its gradient lists a row that no id has")
        self.rows.note_changes(listed)
        return gradient

    def arrange(self) -> None:
        self.rows.reserve(self.rows.size)  # Users see the spare rows too.

    def forget_gradients(self) -> None:
        self._graded = Log()

    def stepped(self) -> None:
        self._graded, self.reused = Log(), Log()


class SparseIndex(_Mapped):
    """Ids lie below a limit, and users see the weight and its gradient by id.

    A row takes no room until it is written. Any read but a lookup makes all rows, in order.
    """

    @property
    def is_arranged(self) -> bool:  # type: ignore[override]
        return self.rows.in_order

    def locate(self, ids: Array, *, training: bool, writing: bool) -> Array:
        return self.rows.locate(ids, writing)

    def absent_rows(self, ids: Ids) -> Array:
        return self.rows.columns[WEIGHT].first_rows(ids)

    def gradient_rows(self, places: Array) -> GradientRows:
        ids = self.rows.ids

        def by_id(listed: Array) -> Array:
            self._check_current()
            return ids[listed]

        return by_id

    def placed(self, gradient: SparseGradient) -> SparseGradient:
        """Kernels on listed rows do not need them to ascend."""
        places, shape = Dense.adopt(self.rows.locate(gradient.rows.array)), gradient.spec.shape
        self.rows.note_changes(places.array)
        if isinstance(gradient, RowSparse):
            return RowSparse(gradient.values, places, shape)
        groups = gradient.groups._replace(rows=places)
        return RowSlices(gradient.values, groups, shape, gradient.spec.stype)

    def arrange(self) -> None:
        if self.rows.in_order:
            return
        size = sum(column.dense.spec.nbytes for column in self.rows.columns.values())
        if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise OpregRuntimeError(
                f"this needs every row of a table of {size / 1e9:.0f} GB, which is more than the "
                "memory; use lookups, save(), and an optimizer that visits only the listed rows"
            )
        self.rows.fill()


def lengthened(gradient: SparseGradient, rows: int) -> SparseGradient:
    """The same gradient, for a table that has grown to so many rows."""
    if gradient.spec.shape[0] == rows:
        return gradient
    shape = (rows, *gradient.spec.shape[1:])
    if isinstance(gradient, RowSparse):
        return RowSparse(gradient.values, gradient.rows, shape)
    return RowSlices(gradient.values, gradient.padded, shape, gradient.spec.stype)
