"""Multiplies dense or sparse storage as matrices."""

import array
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from operators.tensor.common import wide, written
from opreg import Array
from opreg.core.dtypes import INT64, is_float, widened
from opreg.core.errors import OpregValueError
from opreg.device.context import CPU
from opreg.kernel.backends import executable_for
from opreg.kernel.program import Launch
from opreg.kernel.rows import pooling_kernel, sum_rows
from opreg.runtime.compute import Step, quietly
from opreg.runtime.planned import Preparer, Slot, when_run
from opreg.storage import Csr, Dense, RowSparse, Spec, Storage, assign, group_rows

_NO_SCALARS = array.array("d")
_quiet_matmul = quietly(np.matmul)


class Factor(NamedTuple):
    """Storage seen as a matrix: the axes before `cut` make its rows, and the rest its columns."""

    storage: Any
    cut: int
    transposed: bool = False

    @property
    def T(self) -> "Factor":
        return Factor(self.storage, self.cut, not self.transposed)

    @property
    def sizes(self) -> tuple[int, int]:
        """The matrix's numbers of rows and columns, before it is transposed."""
        shape = self.storage.spec.shape
        return math.prod(shape[: self.cut]), math.prod(shape[self.cut :])

    def matrix(self) -> Any:
        """As the array module or the sparse library holds it."""
        if isinstance(self.storage, Csr):
            matrix = self.storage.matrix()
        else:
            matrix = self.storage.to_dense().reshape(self.sizes)
        return matrix.T if self.transposed else matrix


def matmul(xp: Any, left: Array, right: Array, out: Array) -> Array:
    """Fills out, which may have any shape of the right size, with a dense product."""
    if widened(out.dtype) != out.dtype:
        return written(out, xp.matmul(wide(left), wide(right)))
    xp.matmul(left, right, out=out.reshape(*left.shape[:-1], right.shape[-1]))
    return out


def planned_product(xp: Any, left: Factor, right: Factor, out: Slot) -> Preparer:
    """What multiply does, for factors that hold slots. The usual kinds take a short way."""
    first, second, spec = left.storage.at, right.storage.at, out.spec
    stypes = left.storage.spec.stype, right.storage.spec.stype, spec.stype
    if spec.ctx is CPU and stypes == ("default",) * 3 and widened(spec.dtype) == spec.dtype:
        sizes = left.sizes[left.transposed], right.sizes[not right.transposed]
        lhs, rhs = _viewer(left), _viewer(right)

        def on_dense(own: Sequence[Dense]) -> Step:
            result = own[-1].array if spec.shape == sizes else own[-1].array.reshape(sizes)
            return functools.partial(_quiet_matmul, lhs(own[first]), rhs(own[second]), result)

        return on_dense
    by_rows = not left.transposed and right.cut == 1 and not right.transposed
    if stypes == ("csr", "default", "default") and by_rows and _is_pooled(spec):
        pooling = executable_for(pooling_kernel(spec.dtype, True, False), spec.ctx)
        count, width = left.sizes[0], right.sizes[1]

        def pool(matrix: Csr, table: Dense, result: Dense) -> None:
            values, bags = matrix.bags()
            Launch(pooling, (table, result, values), _NO_SCALARS, count, width, (), bags)()

        return lambda own: functools.partial(pool, own[first], own[second], own[-1])

    def in_general(own: Sequence[Storage]) -> None:
        factors = Factor(own[first], *left[1:]), Factor(own[second], *right[1:])
        multiply(xp, *factors, own[-1])

    return when_run(in_general, spec.ctx)


def _viewer(factor: Factor) -> Callable[[Dense], Array]:
    """Gives Factor.matrix for dense storage, with the least work."""
    sizes = factor.sizes
    if factor.storage.spec.shape == sizes:
        return operator.attrgetter("array.T" if factor.transposed else "array")
    if factor.transposed:
        return lambda storage: storage.array.reshape(sizes).T
    return lambda storage: storage.array.reshape(sizes)


def multiply(xp: Any, left: Factor, right: Factor, out: Storage) -> Storage:
    """Fills out, which may have any storage type, with a product."""
    if isinstance(left.storage, Csr) and isinstance(right.storage, Csr):
        right = right._replace(storage=Dense(right.storage.to_dense()))
    if isinstance(out, RowSparse) and isinstance(left.storage, Csr) and left.transposed:
        rows, transposed = used_columns(left.storage)
        shape = rows.spec.size, *out.spec.shape[1:]
        stored = Dense.empty(out.spec.but(shape=shape, stype="default"))
        _csr_product(xp, transposed, right, stored)
        assign(out, RowSparse(stored, rows, out.spec.shape), take_over=True)
    elif not isinstance(out, Dense):
        dense = Dense.empty(out.spec.but(stype="default"))
        assign(out, multiply(xp, left, right, dense))
    elif isinstance(left.storage, Csr) and not left.transposed:
        _csr_product(xp, left.storage, right, out)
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
    parts = matrix.values.take(order), matrix.row_of_each().take(order), groups.starts.array
    return groups.rows, Csr(*parts, shape)


def _is_pooled(spec: Spec) -> bool:
    """Whether a csr matrix times a dense one is left to the kernel that pools a table's rows."""
    return spec.ctx is CPU and is_float(spec.dtype)


def _csr_product(xp: Any, left: Csr, right: Factor, out: Dense) -> None:
    """Reads only the rows of the right factor that the left one names, which may be very few."""
    table = right.storage
    if isinstance(table, RowSparse) and right.cut == 1 and not right.transposed:
        values, places = table.find(left.columns)
        left, right = _with_columns(xp, left, places, values.spec.shape[0]), Factor(values, 1)
    rows = right.matrix()
    # Plain rows are read where they are. Both libraries would copy all others, and cuSPARSE any.
    plain = _is_pooled(out.spec) and rows.flags.c_contiguous
    if not plain and (count := len(left.columns)) < len(rows):
        rows, places = rows[left.columns], xp.arange(count, dtype=INT64)
        left = Csr(left.values, places, left.indptr, (left.spec.shape[0], count))
    if _is_pooled(out.spec):
        values, bags = left.bags()
        result = out.view(out.array.reshape(left.spec.shape[0], rows.shape[1]))
        sum_rows(Dense(np.ascontiguousarray(rows)), bags, result, values)
    else:
        written(out.array, _times(left.matrix(), rows))


def _with_columns(xp: Any, matrix: Csr, places: Array, count: int) -> Csr:
    """The matrix with its columns renumbered, and without the elements whose place is -1."""
    shape, found = (matrix.spec.shape[0], count), places >= 0
    if xp is np and found.all():
        return Csr(matrix.values, places, matrix.indptr, shape)
    kept_before = xp.concatenate([xp.zeros(1, INT64), xp.cumsum(found, dtype=INT64)])
    return Csr(matrix.values[found], places[found], kept_before[matrix.indptr], shape)


def _times(sparse: Any, dense: Array) -> Array:
    product = sparse @ wide(dense)
    rounded = is_float(product.dtype) and not is_float(dense.dtype)
    if rounded and product.size and abs(product).max() >= 2**53:
        raise OpregValueError("on a GPU, csr products of integers round beyond 2**53; use the CPU")
    return product
