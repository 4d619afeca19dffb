"""Makes inputs for tests. As in MXNet, `numpy.random.seed` governs them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nd
from nd import NDArray
from nd.io import DataBatch, DataIter
from opreg.core.inference import Shape
from opreg.core.parsers import Choice, Float, parsed
from opreg.device.context import Context, current_context
from opreg.device.gpus import num_gpus

Modifier = Callable[[float], float] | None


def default_context() -> Context:
    """The device that these helpers use unless given another."""
    return current_context()


def set_default_context(ctx: Context) -> None:
    """Makes ctx the default device of the running thread."""
    Context.default_ctx = ctx


def default_dtype() -> type[np.float32]:
    """The type that these helpers use unless given another."""
    return np.float32


def list_gpus() -> range:
    """The numbers of the GPUs."""
    return range(num_gpus())


def _sizes(highest: Sequence[int], allow_zero_size: bool) -> Shape:
    return tuple(np.random.randint(not allow_zero_size, each + 1) for each in highest)


def rand_shape_2d(dim0: int = 10, dim1: int = 10, allow_zero_size: bool = False) -> Shape:
    """Two sizes, up to those given."""
    return _sizes((dim0, dim1), allow_zero_size)


def rand_shape_3d(
    dim0: int = 10, dim1: int = 10, dim2: int = 10, allow_zero_size: bool = False
) -> Shape:
    """Three sizes, up to those given."""
    return _sizes((dim0, dim1, dim2), allow_zero_size)


def rand_shape_nd(num_dim: int, dim: int = 10, allow_zero_size: bool = False) -> Shape:
    """num_dim sizes, each up to dim."""
    return _sizes([dim] * num_dim, allow_zero_size)


def random_arrays(*shapes: Shape) -> Any:
    """A float32 NumPy array of normal values for each shape; a list if there are several."""
    arrays = [np.asarray(np.random.standard_normal(shape), np.float32) for shape in shapes]
    return arrays[0] if len(arrays) == 1 else arrays


def rand_sparse_ndarray(
    shape: Shape,
    stype: str,
    density: float | None = None,
    dtype: Any = None,
    distribution: str | None = None,
    data_init: float | None = None,
    rsp_indices: Any = None,
    modifier_func: Modifier = None,
    shuffle_csr_indices: bool = False,
    ctx: Context | None = None,
) -> tuple[NDArray, tuple[Any, ...]]:
    """A sparse array and its parts: (values, rows), or for csr (indptr, indices, data).

    It stores about the share `density` of its rows or elements, or else the rows in rsp_indices.
    They hold data_init or values in [0, 1), as modifier_func changes them. distribution can only
    be "uniform", and shuffle_csr_indices has no effect, since columns are always sorted.
    """
    parsed("distribution", Choice("uniform"), distribution or "uniform")
    by_rows = parsed("stype", Choice("row_sparse", "csr"), stype) == "row_sparse"
    share = np.random.rand() if density is None else parsed("density", Float(0, 1), density)
    places = np.nonzero(np.random.rand(*shape[: 1 if by_rows else 2]) < share)
    rows = places[0] if rsp_indices is None or not by_rows else np.asarray(rsp_indices, "int64")
    values = np.random.rand(len(rows), *shape[len(places) :])
    if data_init is not None:
        values[...] = data_init
    if modifier_func:
        values = np.vectorize(modifier_func, otypes="d")(values)
    values = values.astype(dtype or np.float32)
    if by_rows:
        return nd.sparse.row_sparse_array((values, rows), shape, ctx), (values, rows)
    matrix: Any = nd.sparse.csr_matrix((values, places), shape, ctx)
    return matrix, (matrix.indptr, matrix.indices, matrix.data)


def rand_ndarray(
    shape: Shape,
    stype: str = "default",
    density: float | None = None,
    dtype: Any = None,
    modifier_func: Modifier = None,
    shuffle_csr_indices: bool = False,
    distribution: str | None = None,
    ctx: Context | None = None,
) -> NDArray:
    """A dense array of normal values, or the array of rand_sparse_ndarray."""
    if stype == "default":
        return nd.array(random_arrays(shape), ctx, dtype)
    return rand_sparse_ndarray(
        shape, stype, density, dtype, distribution, modifier_func=modifier_func, ctx=ctx
    )[0]


def create_sparse_array(
    shape: Shape,
    stype: str,
    data_init: float | None = None,
    rsp_indices: Any = None,
    dtype: Any = None,
    modifier_func: Modifier = None,
    density: float = 0.5,
    shuffle_csr_indices: bool = False,
) -> NDArray:
    """The array of rand_sparse_ndarray."""
    return rand_sparse_ndarray(
        shape, stype, density, dtype, None, data_init, rsp_indices, modifier_func
    )[0]


def create_sparse_array_zd(
    shape: Shape,
    stype: str,
    density: float,
    data_init: float | None = None,
    rsp_indices: Any = None,
    dtype: Any = None,
    modifier_func: Modifier = None,
    shuffle_csr_indices: bool = False,
) -> NDArray:
    """create_sparse_array, with the density third."""
    return create_sparse_array(shape, stype, data_init, rsp_indices, dtype, modifier_func, density)


class DummyIter(DataIter):
    """Gives the first batch of real_iter for ever, to time a network without its reader."""

    def __init__(self, real_iter: DataIter) -> None:
        super().__init__(real_iter.batch_size)
        self.provide_data, self.provide_label = real_iter.provide_data, real_iter.provide_label
        self._batch = real_iter.next()

    def next(self) -> DataBatch:
        return self._batch
