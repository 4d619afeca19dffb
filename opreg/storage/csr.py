"""Compressed sparse rows, over scipy.sparse or its CuPy twin."""

from typing import Any

from opreg.core.dtypes import FLOAT64, INT64, DType, as_dtype, is_float, widened
from opreg.core.errors import OpregValueError
from opreg.core.inference import Shape
from opreg.device.context import CPU, activated, array_module, context_of, sparse_module
from opreg.device.memory import Memory
from opreg.storage.base import Dense, Spec, Storage, spec_of
from opreg.storage.indices import RowGroups, checked_indices
from opreg.storage.row_sparse import RowSparse


def columns_ascend(columns: Any, indptr: Any) -> bool:
    """Whether they do so within each row, given an indptr that is valid."""
    rises = array_module(context_of(columns)).ones(len(columns) + 1, bool)
    rises[1:-1] = columns[1:] > columns[:-1]
    rises[indptr] = True
    return bool(rises.all())


class Csr(Storage):
    """A matrix whose columns ascend, without repeats, within each row.

    The parts are kept apart from the library's matrix, which cannot hold every dtype.
    """

    __slots__ = ("_bags", "columns", "indptr", "values")

    def __init__(self, values: Any, columns: Any, indptr: Any, shape: Shape) -> None:
        """Takes over arrays that are known to be valid. from_parts() is for all others."""
        self.spec = spec_of(shape, as_dtype(values.dtype), "csr", context_of(values))
        self.memory = self.owner = Memory()
        self.values, self.columns, self.indptr = values, columns, indptr
        self._bags: tuple[Any, Dense, RowGroups] | None = None

    @classmethod
    def empty(cls, spec: Spec) -> "Csr":
        xp = array_module(spec.ctx)
        with activated(spec.ctx):
            indptr = xp.zeros(spec.shape[0] + 1, INT64)
            return cls(xp.zeros(0, spec.dtype), xp.zeros(0, INT64), indptr, spec.shape)

    @classmethod
    def from_parts(cls, values: Any, columns: Any, indptr: Any, shape: Shape) -> "Csr":
        """Checks and copies three arrays, sorting each row's columns and summing repeats."""
        spec = spec_of(shape, as_dtype(values.dtype), "csr", context_of(values))
        if values.ndim != 1 or columns.shape != values.shape or indptr.shape != (shape[0] + 1,):
            raise OpregValueError(
                f"data {values.shape}, indices {columns.shape} and indptr {indptr.shape} "
                f"do not make a csr matrix of shape {shape}"
            )
        xp = array_module(spec.ctx)
        with activated(spec.ctx):
            columns = checked_indices(columns, shape[1], "column")
            indptr = checked_indices(indptr, len(values) + 1, "indptr entry")
            if indptr[0] != 0 or indptr[-1] != len(values) or (xp.diff(indptr) < 0).any():
                raise OpregValueError(f"indptr must rise from 0 to {len(values)}")
            matrix = cls(values.astype(spec.dtype), columns, indptr, shape)
            return matrix if columns_ascend(columns, indptr) else matrix._merged(matrix.cells())

    def _merged(self, cells: Any) -> "Csr":
        flat = RowSparse.from_parts(self.values, cells, (self.spec.size,))
        return self.from_cells(flat.values.array, flat.rows.array, self.spec.shape)

    @classmethod
    def from_cells(cls, values: Any, cells: Any, shape: Shape) -> "Csr":
        """Takes over values whose places in the flattened matrix ascend."""
        xp = array_module(context_of(values))
        indptr = xp.searchsorted(cells, xp.arange(shape[0] + 1, dtype=INT64) * shape[1])
        return cls(values, cells % max(shape[1], 1), indptr, shape)

    @classmethod
    def from_dense(cls, array: Any) -> "Csr":
        """Stores the elements that are not zero."""
        spec = Dense(array).spec.but(stype="csr")
        with activated(spec.ctx):
            flat = array.reshape(-1)
            cells = array_module(spec.ctx).flatnonzero(flat != 0)
            return cls.from_cells(flat[cells].astype(spec.dtype, copy=False), cells, spec.shape)

    @classmethod
    def from_matrix(cls, matrix: Any, dtype: DType) -> "Csr":
        """Takes over a matrix that the sparse library has just computed."""
        matrix = matrix.tocsr()
        matrix.sum_duplicates()
        parts = (matrix.indices.astype(INT64), matrix.indptr.astype(INT64))
        return cls(matrix.data.astype(dtype, copy=False), *parts, matrix.shape)

    def matrix(self) -> Any:
        """The sparse library's matrix, in a wide type. CuPy's cannot hold integers."""
        dtype = self.spec.dtype
        held = widened(dtype) if is_float(dtype) else INT64 if self.spec.ctx is CPU else FLOAT64
        with activated(self.spec.ctx):
            parts = (self.values.astype(held, copy=False), self.columns, self.indptr)
            return sparse_module(self.spec.ctx).csr_matrix(parts, shape=self.spec.shape)

    def bags(self) -> tuple[Dense, RowGroups]:
        """The values, and each row's columns as a group, for the kernel that pools rows."""
        # Whatever changes the pattern also gives the matrix another array of values.
        if self._bags is None or self._bags[0] is not self.values:
            parts = (Dense(each) for each in (self.values, self.columns, self.indptr))
            values, columns, indptr = (p if p.plain else Dense.copy_of(p.array) for p in parts)
            if not self.values.flags.c_contiguous:  # A kept copy would miss a write to `data`.
                return values, RowGroups(columns, columns, indptr)
            self._bags = self.values, values, RowGroups(columns, columns, indptr)
        return self._bags[1:]

    def row_of_each(self) -> Any:
        """The row of each stored value."""
        xp = array_module(self.spec.ctx)
        if self.spec.ctx is CPU and self.spec.shape[0] <= 8 * len(self.values):
            return xp.arange(self.spec.shape[0]).repeat(self.indptr[1:] - self.indptr[:-1])
        return xp.searchsorted(self.indptr, xp.arange(len(self.values)), side="right") - 1

    def cells(self) -> Any:
        """The place of each stored value in the flattened matrix."""
        return self.row_of_each() * self.spec.shape[1] + self.columns

    def to_dense(self) -> Any:
        with activated(self.spec.ctx):
            dense = array_module(self.spec.ctx).zeros(self.spec.shape, self.spec.dtype)
            dense[self.row_of_each(), self.columns] = self.values
        return dense

    def buffer(self) -> Any:
        return self.values
