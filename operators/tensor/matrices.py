"""Multiplies dense or sparse storage as matrices."""

import math
from typing import Any, NamedTuple

import numpy as np

from operators.tensor.common import wide, written
from opreg import Array
from opreg.core.dtypes import INT64, is_float, widened
from opreg.core.errors import OpregValueError
from opreg.storage import Csr, Dense, RowSparse, Storage, assign, group_rows


class Factor(NamedTuple):
    """Storage seen as a matrix: the axes before `cut` make its rows, and the rest its columns."""

    storage: Any
    cut: int
    transposed: bool = False

    @property
    def T(self) -> "Factor":
        return self._replace(transposed=not self.transposed)

    def matrix(self) -> Any:
        """As the array module or the sparse library holds it."""
        if isinstance(self.storage, Csr):
            matrix = self.storage.matrix()
        else:
            shape = self.storage.spec.shape
            sizes = math.prod(shape[: self.cut]), math.prod(shape[self.cut :])
            matrix = self.storage.to_dense().reshape(sizes)
        return matrix.T if self.transposed else matrix


def matmul(xp: Any, left: Array, right: Array, out: Array) -> Array:
    """Fills out, which may have any shape of the right size, with a dense product."""
    if widened(out.dtype) != out.dtype:
        return written(out, xp.matmul(wide(left), wide(right)))
    xp.matmul(left, right, out=out.reshape(*left.shape[:-1], right.shape[-1]))
    return out


def multiply(xp: Any, left: Factor, right: Factor, out: Storage) -> Storage:
    """Fills out, which may have any storage type, with a product."""
    if isinstance(left.storage, Csr) and isinstance(right.storage, Csr):
        right = right._replace(storage=Dense(right.storage.to_dense()))
    if isinstance(out, RowSparse) and isinstance(left.storage, Csr) and left.transposed:
        rows, transposed = used_columns(left.storage)
        values = _csr_product(xp, transposed, right).astype(out.spec.dtype, copy=False)
        stored = Dense.adopt(values.reshape(rows.spec.size, *out.spec.shape[1:]))
        assign(out, RowSparse(stored, rows, out.spec.shape), take_over=True)
    elif not isinstance(out, Dense):
        dense = Dense.empty(out.spec.but(stype="default"))
        assign(out, multiply(xp, left, right, dense))
    elif isinstance(left.storage, Csr) and not left.transposed:
        written(out.buffer(), _csr_product(xp, left.storage, right))
    elif isinstance(left.storage, Csr):
        written(out.buffer(), _times(left.matrix(), right.matrix()))
    elif isinstance(right.storage, Csr):
        written(out.buffer(), _times(right.T.matrix(), left.T.matrix()).T)
    else:
        matmul(xp, left.matrix(), right.matrix(), out.buffer())
    return out


def used_columns(matrix: Csr) -> tuple[Dense, Csr]:
    """The columns that store anything, and a matrix with one row for each of them."""
    groups = group_rows(matrix.columns, matrix.spec.shape[1])
    order, shape = groups.order.array, (groups.rows.spec.size, matrix.spec.shape[0])
    parts = matrix.values[order], matrix.row_of_each()[order], groups.starts.array
    return groups.rows, Csr(*parts, shape)


def _csr_product(xp: Any, left: Csr, right: Factor) -> Array:
    """Reads only the rows of the right factor that the left one names, which may be very few."""
    table = right.storage
    if isinstance(table, RowSparse) and right.cut == 1 and not right.transposed:
        values, places = table.find(left.columns)
        found = places >= 0
        kept_before = xp.concatenate([xp.zeros(1, INT64), xp.cumsum(found, dtype=INT64)])
        shape = left.spec.shape[0], values.spec.shape[0]
        left = Csr(left.values[found], places[found], kept_before[left.indptr], shape)
        right = Factor(values, 1)
    rows = right.matrix()
    # SciPy takes plain, wide rows as they are. It copies all others, and cuSPARSE any.
    taken = xp is np and rows.flags.c_contiguous and is_float(rows.dtype) and rows.itemsize > 2
    if not taken and (count := len(left.columns)) < len(rows):
        rows, places = rows[left.columns], xp.arange(count, dtype=INT64)
        left = Csr(left.values, places, left.indptr, (left.spec.shape[0], count))
    return _times(left.matrix(), rows)


def _times(sparse: Any, dense: Array) -> Array:
    product = sparse @ wide(dense)
    rounded = is_float(product.dtype) and not is_float(dense.dtype)
    if rounded and product.size and abs(product).max() >= 2**53:
        raise OpregValueError("on a GPU, csr products of integers round beyond 2**53; use the CPU")
    return product
