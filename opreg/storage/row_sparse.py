"""Storage that holds some rows of a table."""

import functools
from typing import Any

import numpy as np

from opreg.core.dtypes import INT64, is_float
from opreg.core.errors import OpregValueError
from opreg.core.inference import Shape
from opreg.device.context import CPU, Context, activated, array_module, context_of, moved
from opreg.device.memory import Memory, allocate
from opreg.kernel.rows import count_in_rows, sum_rows
from opreg.storage import sorted_ids
from opreg.storage.base import Dense, Spec, Storage
from opreg.storage.indices import RowGroups, are_ascending, checked_indices, group_rows
from opreg.storage.keyed import IDS, KeyedRows
from opreg.storage.rows import Column

SUMMED_SLICES, ORDERED_SLICES = "summed_slices", "ordered_slices"
_VALUES = "values"


class RowSparse(Storage):
    """Some rows and their values; the rest are zero.

    `rows` ascends without repeats and is in range. Kernels rely on that, so it is never written
    in place and never handed to users without a copy.

    Rows that are added wait unsorted in KeyedRows, so that adding one costs no more than that row.
    Reading `rows` or `values` sorts them in; find() and placed() do not.
    """

    __slots__ = ("_held",)
    _held: tuple[Dense, Dense] | KeyedRows

    def __init__(self, values: Dense, rows: Dense, shape: Shape) -> None:
        """Takes over parts that are known to be valid. from_parts() is for all others."""
        self.spec = values.spec.but(shape=shape, stype="row_sparse")
        self.memory = self.owner = Memory()
        self.hold(values, rows)

    @classmethod
    def empty(cls, spec: Spec) -> "RowSparse":
        return cls(*_no_rows(spec), spec.shape)

    @classmethod
    def from_parts(cls, values: Any, ids: Any, shape: Shape) -> "RowSparse":
        """Checks and copies two arrays, sorting the rows and summing repeated ones."""
        _check_parts(values.shape, context_of(values), ids, shape)
        if context_of(ids) is CPU:
            ids = checked_indices(ids, shape[0], "row")
            if are_ascending(ids, shape[0]):
                return cls(Dense.copy_of(values), Dense.adopt(ids), shape)
        return RowSlices.from_parts(Dense(values), ids, shape).summed()

    @classmethod
    def from_dense(cls, array: Any) -> "RowSparse":
        """Stores the rows that are not all zero."""
        dense = Dense(array)
        spec = dense.spec.but(stype="row_sparse")
        with activated(spec.ctx):
            if spec.ctx is CPU and dense.plain and is_float(spec.dtype) and spec.width >= 8:
                used = Dense.empty(dense.spec.but(shape=spec.shape[:1]))
                count_in_rows(dense, used)  # NumPy's any() takes long to start each row.
                rows = np.flatnonzero(used.array != 0)
            else:
                found = (array != 0).reshape(len(array), spec.width).any(axis=1)
                rows = array_module(spec.ctx).flatnonzero(found)
            return cls(Dense.adopt(array.take(rows, 0)), Dense.adopt(rows), spec.shape)

    def hold(self, values: Dense, rows: Dense) -> None:
        """Takes over other valid parts."""
        self._held = values, rows

    def swap(self, other: "RowSparse") -> None:
        """Exchanges contents with storage of the same spec, and sorts neither."""
        self._held, other._held = other._held, self._held

    def _sorted(self) -> tuple[Dense, Dense]:
        held = self._held
        if isinstance(held, KeyedRows):
            order = held.ids.argsort()
            with activated(held.ctx):
                values = held.columns[_VALUES].dense.array[moved(order, held.ctx)]
            self._held = held = Dense.adopt(values), Dense.adopt(moved(held.ids[order], held.ctx))
        return held

    @property
    def values(self) -> Dense:
        return self._sorted()[0]

    @property
    def rows(self) -> Dense:
        return self._sorted()[1]

    def to_dense(self) -> Any:
        dense = allocate(self.spec.shape, self.spec.dtype, self.spec.ctx, zeroed=True)
        with activated(self.spec.ctx):
            dense[self.rows.array] = self.values.array
        return dense

    def buffer(self) -> Any:
        return self.values.array

    def backing(self) -> Any:
        held = self._held
        return (held.columns[_VALUES].dense if isinstance(held, KeyedRows) else held[0]).array

    def find(self, rows: Any) -> tuple[Dense, Any]:
        """The stored values in some order, and the place there of each of some rows, or -1."""
        held = self._held
        if isinstance(held, KeyedRows):
            values = held.columns[_VALUES].dense
            return values.view(values.array[: held.count]), held.locate(rows, add=False)
        own = held[1]
        if own.spec.size == self.spec.shape[0]:
            return held[0], rows
        with activated(self.spec.ctx):
            return held[0], sorted_ids.locate(own.array, rows)

    def take(self, rows: Any) -> Dense:
        """New storage with the values of some rows."""
        with activated(self.spec.ctx):
            return sorted_ids.gather(*self.find(rows))

    def placed(self, rows: Dense) -> tuple[Dense, Dense]:
        """As find(), but rows that were absent are added, as zeros."""
        held = self._held
        if not isinstance(held, KeyedRows):
            values, places = self.find(rows.array)
            if places is rows.array:
                return values, rows
            with activated(self.spec.ctx):
                if (places >= 0).all():
                    return values, Dense.adopt(places)
            self._held = held = self._keyed(*held)
        places = held.locate(rows.array)
        return held.columns[_VALUES].dense, Dense.adopt(places)

    def add(self, other: "RowSparse") -> None:
        """Adds another's rows, at a cost that follows their number and not that of its own."""
        held, (values, rows) = self._held, other._sorted()
        if isinstance(held, KeyedRows) or held[1].spec.size > 4 * rows.spec.size:
            own, places = self.placed(rows)
            own.array[places.array] += values.array
            return
        union, in_own, in_other = sorted_ids.merge(held[1].array, rows.array)
        if len(union) > held[1].spec.size:
            self.hold(sorted_ids.gather(held[0], in_own), Dense.adopt(union))
        total = self.values.array
        total += sorted_ids.gather(values, in_other).array

    def _keyed(self, values: Dense, rows: Dense) -> KeyedRows:
        keyed = KeyedRows(self.spec.ctx, size=rows.spec.size, limit=self.spec.shape[0])
        keyed.columns[_VALUES] = Column(values, 0)
        keyed.books[IDS].write(slice(None), rows.array)
        keyed.reindex(keyed.size)
        return keyed

    def filled(self) -> Dense:
        """Stores every row from now on, and returns the values."""
        if self.rows.spec.size < self.spec.shape[0]:
            with activated(self.spec.ctx):
                rows = array_module(self.spec.ctx).arange(self.spec.shape[0], dtype=INT64)
            self.hold(Dense(self.to_dense(), owned=True), Dense.adopt(rows))
        return self.values


class RowSlices(Storage):
    """A gradient as a lookup leaves it: one slice of values per id, with repeats not yet merged.

    An update reads it without storing the merged rows. It sums a row's slices first, or applies
    them one by one, as the storage type says. Users never hold this storage.
    """

    __slots__ = ("padded", "values")
    STYPES = (SUMMED_SLICES, ORDERED_SLICES)

    def __init__(self, values: Dense, groups: RowGroups, shape: Shape, stype: str) -> None:
        self.spec = values.spec.but(shape=shape, stype=stype)
        self.memory = Memory()
        self.owner = None  # The values are borrowed, so they may overlap anything.
        self.values, self.padded = values, groups

    @classmethod
    def empty(cls, spec: Spec) -> "RowSlices":
        return cls(_no_rows(spec)[0], _no_groups(spec), spec.shape, spec.stype)

    @classmethod
    def from_parts(
        cls, values: Dense, ids: Any, shape: Shape, stype: str = SUMMED_SLICES
    ) -> "RowSlices":
        """Checks and groups the ids. The values are borrowed, if a kernel can walk them."""
        _check_parts(values.spec.shape, values.spec.ctx, ids, shape)
        with activated(values.spec.ctx):
            groups = group_rows(checked_indices(ids, shape[0], "row"), shape[0], padded=True)
        return cls(values if values.plain else Dense.copy_of(values.array), groups, shape, stype)

    @property
    def groups(self) -> RowGroups:
        """On a GPU this waits to learn their number, which a kernel on `padded` need not."""
        self.padded = self.padded.trimmed()
        return self.padded

    @property
    def rows(self) -> Dense:
        return self.groups.rows

    def summed(self) -> RowSparse:
        """The same values, with each row stored once."""
        shape = (self.rows.spec.size, *self.spec.shape[1:])
        sums = Dense.empty(self.values.spec.but(shape=shape))
        sum_rows(self.values, self.groups, sums)
        return RowSparse(sums, self.rows, self.spec.shape)

    def to_dense(self) -> Any:
        dense = allocate(self.spec.shape, self.spec.dtype, self.spec.ctx, zeroed=True)
        sum_rows(self.values, self.padded, Dense(dense), scattered=True)
        return dense

    def buffer(self) -> Any:
        return self.values.array


def _check_parts(values: Shape, ctx: Context, ids: Any, shape: Shape) -> None:
    if not shape or ids.ndim != 1 or values != (len(ids), *shape[1:]):
        raise OpregValueError(
            f"values of shape {values} and indices of shape {ids.shape} "
            f"do not make rows of an array of shape {shape}"
        )
    if context_of(ids) != ctx:
        raise OpregValueError(f"values are on {ctx}, indices on {context_of(ids)}")


@functools.lru_cache(maxsize=256)  # Parts without elements cannot change, so all may share them.
def _no_rows(spec: Spec) -> tuple[Dense, Dense]:
    values = spec.but(shape=(0, *spec.shape[1:]), stype="default")
    return Dense.empty(values), Dense.empty(values.but(shape=(0,), dtype=INT64))


@functools.lru_cache(maxsize=256)
def _no_groups(spec: Spec) -> RowGroups:
    ids = _no_rows(spec)[1]
    return RowGroups(ids, ids, Dense.empty(ids.spec.but(shape=(1,)), zeroed=True))
