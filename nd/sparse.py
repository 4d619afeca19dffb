"""Sparse arrays, and the ops under the names that MXNet's `nd.sparse` gives them."""

from typing import Any

import numpy as np

from nd.arrays import creation, indexing
from nd.arrays.conversion import assign_exactly, chosen_dtype, copied, is_matrix, values_of
from nd.arrays.handle import wrap
from nd.ndarray import NDArray
from nd.runtime import tape
from nd.runtime.calls import is_foreign
from nd.runtime.invoke import call, function_of
from operators.syntax import add, divide, multiply, subtract
from opreg.core.dtypes import FLOAT32, as_dtype, widened
from opreg.core.errors import OpregIndexError, OpregTypeError, OpregValueError
from opreg.core.inference import Shape
from opreg.device.context import (
    CPU,
    Context,
    activated,
    array_module,
    as_context,
    context_of,
    moved,
    sparse_module,
)
from opreg.storage import Csr, Dense, RowSparse, checked_indices, converted
from opreg.tools.reference import Namespace

__all__ = [
    "BaseSparseNDArray",
    "CSRNDArray",
    "RowSparseNDArray",
    "add",
    "array",
    "csr_matrix",
    "divide",
    "empty",
    "multiply",
    "row_sparse_array",
    "subtract",
    "zeros",
]


class BaseSparseNDArray(NDArray):
    """An array that stores some of its elements; the others are zero.

    Example:
        >>> x = nd.array([[0, 5], [0, 0]]).tostype("csr")
        >>> isinstance(x, nd.sparse.BaseSparseNDArray), x.data.size
        (True, 1)
    """

    __slots__ = ()

    @property
    def data(self) -> NDArray:
        """The stored values. They share memory with the array until it stores other elements."""
        return wrap(Dense(self._storage.buffer(), self._storage.memory, owned=True))

    def check_format(self, full_check: bool = True) -> None:
        """Never raises: the constructors have checked every index, and none can change since."""

    def _preview(self) -> str:
        return f"{self._storage.buffer().size} stored values"

    def __getitem__(self, key: Any) -> NDArray:
        if not _is_everything(key):
            raise OpregIndexError("a row_sparse array takes only [:]; retain() selects rows")
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        if not _is_everything(key):
            raise OpregIndexError(f"a {self.stype} array is assigned whole, with [:]")
        if not (isinstance(value, NDArray) or is_matrix(value) or values_of(value).ndim):
            if value == 0:
                value = zeros(self.stype, self.shape, self.context, self.dtype)
            else:
                value = np.broadcast_to(moved(values_of(value), CPU), self.shape)
        assign_exactly(self, value)


class RowSparseNDArray(BaseSparseNDArray, holds=RowSparse):
    """An array that stores some of its rows, as the gradient of a large table does.

    `row_sparse_array` and `tostype("row_sparse")` make one. It is assigned whole, with `x[:] = y`.

    Example:
        >>> x = nd.array([[0, 0], [1, 2], [3, 4]]).tostype("row_sparse")
        >>> x.indices
        [1 2]
        <NDArray 2 int64 @cpu(0)>
        >>> x.retain(nd.array([2])).data
        [[3. 4.]]
        <NDArray 1x2 float32 @cpu(0)>
    """

    __slots__ = ()

    @property
    def indices(self) -> NDArray:
        """A copy of the numbers of the stored rows, which ascend."""
        return wrap(Dense.copy_of(self._storage.rows.array))

    def retain(self, indices: Any) -> NDArray:
        """The array with only these rows."""
        result: NDArray = call("_sparse_retain", self, indices)
        return result


class CSRNDArray(BaseSparseNDArray, holds=Csr):
    """A matrix in compressed sparse row form.

    `csr_matrix` and `tostype("csr")` make one. Indexing gives a copy of a row or of a run of rows,
    and it is assigned whole, with `x[:] = y`.

    Example:
        >>> x = nd.array([[0, 5, 0], [1, 0, 2]]).tostype("csr")
        >>> nd.dot(x, nd.ones((3, 1)))
        [[5.]
         [3.]]
        <NDArray 2x1 float32 @cpu(0)>
    """

    __slots__ = ()

    @property
    def indices(self) -> NDArray:
        """A copy of the column of each stored value. They ascend within a row."""
        return wrap(Dense.copy_of(self._storage.columns))

    @property
    def indptr(self) -> NDArray:
        """A copy of the positions in `data` at which the rows start, and the last one ends."""
        return wrap(Dense.copy_of(self._storage.indptr))

    def asscipy(self) -> Any:
        """A copy as a scipy.sparse.csr_matrix. SciPy has no 16-bit floats, so they are widened."""
        matrix = self._storage
        values = moved(matrix.values, CPU).astype(widened(matrix.spec.dtype))
        parts = (values, moved(matrix.columns, CPU), moved(matrix.indptr, CPU))
        return sparse_module(CPU).csr_matrix(parts, shape=self.shape, copy=True)

    def __getitem__(self, key: Any) -> NDArray:
        """A copy of one row, or of a run of rows."""
        if _is_everything(key):
            return self
        try:
            rows = range(len(self))[key]
        except (TypeError, IndexError, ValueError):
            rows = None
        if rows is None or (isinstance(rows, range) and rows.step != 1):
            raise OpregIndexError(
                f"a csr array takes one of its {len(self)} rows or a run of them, not {key!r:.80}"
            )
        start, count = (rows.start, len(rows)) if isinstance(rows, range) else (rows, 1)
        matrix, spec = self._storage, self._storage.spec
        with activated(spec.ctx):
            indptr = matrix.indptr[start : start + count + 1]
            cells = slice(int(indptr[0]), int(indptr[-1]))
            parts = matrix.values[cells].copy(), matrix.columns[cells].copy(), indptr - cells.start
        result = wrap(Csr(*parts, (count, spec.shape[1])))

        def transposed(grad: NDArray) -> Any:
            selection = indexing.select(slice(start, start + count), spec)
            return indexing.transpose_of(selection, grad.shape, spec)(grad)

        return tape.linked(self, result, transposed)


def _is_everything(key: Any) -> bool:
    return key is ... or (isinstance(key, slice) and key == slice(None))


def zeros(stype: str, shape: Any, ctx: Context | None = None, dtype: Any = None) -> NDArray:
    """An array of zeros with a storage type. A sparse one stores nothing.

    Args:
        stype: The storage type: "default", "row_sparse" or "csr".
        shape: A size, or a tuple of sizes.
        ctx: The device, by default the current one.
        dtype: The element type, by default float32.

    Example:
        >>> nd.sparse.zeros("row_sparse", (1_000_000, 64)).data.shape
        (0, 64)
    """
    return creation.zeros(shape, ctx, dtype, stype)


def empty(stype: str, shape: Any, ctx: Context | None = None, dtype: Any = None) -> NDArray:
    """An array with a storage type, to write into. It starts as zeros.

    Args:
        stype: The storage type: "default", "row_sparse" or "csr".
        shape: A size, or a tuple of sizes.
        ctx: The device, by default the current one.
        dtype: The element type, by default float32.

    Example:
        >>> x = nd.sparse.empty("csr", (2, 2))
        >>> x[:] = nd.eye(2)
    """
    return creation.empty(shape, ctx, dtype, stype)


def array(source_array: Any, ctx: Context | None = None, dtype: Any = None) -> NDArray:
    """A copy of a sparse NDArray or a SciPy sparse matrix.

    Args:
        source_array: The sparse array or matrix.
        ctx: The device, by default the current one.
        dtype: The element type, by default the source's.

    Example:
        >>> import scipy.sparse
        >>> nd.sparse.array(scipy.sparse.eye(3, format="csr")).stype
        'csr'
    """
    if not (isinstance(source_array, BaseSparseNDArray) or is_matrix(source_array)):
        kind = type(source_array).__name__
        raise OpregTypeError(f"sparse.array takes a sparse array, not {kind}; see tostype()")
    return creation.array(source_array, ctx, dtype)


def row_sparse_array(
    arg1: Any, shape: Any = None, ctx: Context | None = None, dtype: Any = None
) -> NDArray:
    """Makes a row_sparse array.

    Args:
        arg1: A pair `(data, indices)` of rows and their numbers, which may come in any order.
            Repeated rows are summed. It may also be another array, or the shape of an empty one.
        shape: The whole array's shape. By default the highest index is the last row.
        ctx: The device, by default the current one.
        dtype: The element type. By default it is that of the values, or float32 for a list.

    Example:
        >>> nd.sparse.row_sparse_array(([[1, 2], [3, 4]], [2, 0]), shape=(3, 2)).asnumpy()
        array([[3., 4.],
               [0., 0.],
               [1., 2.]], dtype=float32)
    """
    ctx = as_context(ctx)
    if not isinstance(arg1, tuple) or _is_shape(arg1):
        return _from_whole("row_sparse", arg1, shape, ctx, dtype)
    if len(arg1) != 2:
        raise OpregValueError(f"row_sparse_array takes (data, indices), not {len(arg1)} parts")
    values, ids = _values(arg1[0], ctx, dtype), moved(values_of(arg1[1]), ctx)
    shape = (_extent(ids), *values.shape[1:]) if shape is None else creation.checked_shape(shape)
    if values.shape == ids.shape == (0,):  # An empty list does not show the shape of a row.
        return zeros("row_sparse", shape, ctx, values.dtype)
    return wrap(RowSparse.from_parts(values, ids, shape))


def csr_matrix(
    arg1: Any, shape: Any = None, ctx: Context | None = None, dtype: Any = None
) -> NDArray:
    """Makes a csr array.

    Args:
        arg1: The parts `(data, indices, indptr)` or `(data, (rows, columns))`. Elements may come in
            any order, and repeated ones are summed. It may also be another array, a SciPy matrix,
            or the shape of an empty array.
        shape: The matrix's shape, by default the smallest that holds the elements.
        ctx: The device, by default the current one.
        dtype: The element type. By default it is that of the values, or float32 for a list.

    Example:
        >>> nd.sparse.csr_matrix(([5, 7], ([0, 1], [2, 0])), shape=(2, 3)).asnumpy()
        array([[0., 0., 5.],
               [7., 0., 0.]], dtype=float32)
    """
    ctx = as_context(ctx)
    if not isinstance(arg1, tuple) or _is_shape(arg1):
        return _from_whole("csr", arg1, shape, ctx, dtype)
    by_cell = len(arg1) == 2 and isinstance(arg1[1], tuple | list) and len(arg1[1]) == 2
    if not by_cell and len(arg1) != 3:
        raise OpregValueError("csr_matrix takes (data, indices, indptr) or (data, (rows, columns))")
    values = _values(arg1[0], ctx, dtype)
    first, second = (moved(values_of(part), ctx) for part in (arg1[1] if by_cell else arg1[1:]))
    if shape is None:
        rows = _extent(first) if by_cell else max(second.size - 1, 0)
        shape = rows, _extent(second if by_cell else first)
    shape = creation.checked_spec(shape, ctx, values.dtype, "csr").shape
    return wrap((_from_cells if by_cell else Csr.from_parts)(values, first, second, shape))


def _from_cells(values: Any, rows: Any, columns: Any, shape: Shape) -> Csr:
    if values.ndim != 1 or not values.shape == rows.shape == columns.shape:
        raise OpregValueError(
            f"data {values.shape}, rows {rows.shape} and columns {columns.shape} "
            "must be vectors of one length"
        )
    ctx = context_of(values)
    with activated(ctx):
        rows, xp = checked_indices(rows, shape[0], "row"), array_module(ctx)
        order = xp.argsort(rows)
        indptr = xp.searchsorted(rows[order], xp.arange(shape[0] + 1))
        return Csr.from_parts(values[order], columns[order], indptr, shape)


def _is_shape(parts: tuple[Any, ...]) -> bool:
    return all(isinstance(part, int | np.integer) for part in parts)


def _extent(indices: Any) -> int:
    """The size that just holds the indices. Those that are not valid are refused later."""
    with activated(context_of(indices)):
        highest = indices.max().item() if indices.size else -1
    return int(highest) + 1 if 0 <= highest < 2**62 else 0


def _values(source: Any, ctx: Context, dtype: Any) -> Any:
    """As an array on ctx. Its memory may be the caller's, so the storage must copy it."""
    values = values_of(source)
    keeps = dtype is None and (isinstance(source, NDArray) or is_foreign(source))
    dtype = chosen_dtype(values, dtype, as_dtype(values.dtype) if keeps else FLOAT32)
    return moved(values, ctx) if values.dtype == dtype else copied(values, ctx, dtype).array


def _from_whole(stype: str, source: Any, shape: Any, ctx: Context, dtype: Any) -> NDArray:
    if isinstance(source, tuple):
        result = zeros(stype, source, ctx, dtype)
    elif is_matrix(source) or isinstance(source, BaseSparseNDArray):
        result = creation.array(source, ctx, dtype)
    else:
        result = wrap(Dense(_values(source, ctx, dtype)))
    if shape is not None and creation.checked_shape(shape) != result.shape:
        raise OpregValueError(f"shape is {shape}, but the source has the shape {result.shape}")
    if result.stype == stype:
        return result
    return wrap(converted(result._storage, result._storage.spec.but(stype=stype)))


_namespace = Namespace(__name__, function_of, ("_sparse_", ""))
__getattr__ = _namespace.find


def __dir__() -> list[str]:
    return sorted({*__all__, *_namespace.names()})
