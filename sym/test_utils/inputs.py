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
    """The device that these helpers use unless given another.

    Example:
        >>> mx.test_utils.default_context()
        cpu(0)
    """
    return current_context()


def set_default_context(ctx: Context) -> None:
    """Sets the default device of the running thread.

    Args:
        ctx: The device.

    Example:
        >>> mx.test_utils.set_default_context(mx.cpu())
    """
    Context.default_ctx = ctx


def default_dtype() -> type[np.float32]:
    """The type that these helpers use unless given another.

    Example:
        >>> mx.test_utils.default_dtype()
        <class 'numpy.float32'>
    """
    return np.float32


def list_gpus() -> range:
    """The numbers of the GPUs.

    Example:
        >>> devices = [mx.gpu(number) for number in mx.test_utils.list_gpus()]
    """
    return range(num_gpus())


def _sizes(highest: Sequence[int], allow_zero_size: bool) -> Shape:
    return tuple(np.random.randint(not allow_zero_size, each + 1) for each in highest)


def rand_shape_2d(dim0: int = 10, dim1: int = 10, allow_zero_size: bool = False) -> Shape:
    """A random shape with two axes.

    Args:
        dim0, dim1: The largest size of each.
        allow_zero_size: Whether a size may be 0.

    Example:
        >>> x = nd.ones(mx.test_utils.rand_shape_2d())
    """
    return _sizes((dim0, dim1), allow_zero_size)


def rand_shape_3d(
    dim0: int = 10, dim1: int = 10, dim2: int = 10, allow_zero_size: bool = False
) -> Shape:
    """A random shape with three axes.

    Args:
        dim0, dim1, dim2: The largest size of each.
        allow_zero_size: Whether a size may be 0.

    Example:
        >>> x = nd.ones(mx.test_utils.rand_shape_3d(2, 3, 4))
    """
    return _sizes((dim0, dim1, dim2), allow_zero_size)


def rand_shape_nd(num_dim: int, dim: int = 10, allow_zero_size: bool = False) -> Shape:
    """A random shape.

    Args:
        num_dim: The number of axes.
        dim: The largest size.
        allow_zero_size: Whether a size may be 0.

    Example:
        >>> len(mx.test_utils.rand_shape_nd(5))
        5
    """
    return _sizes([dim] * num_dim, allow_zero_size)


def random_arrays(*shapes: Shape) -> Any:
    """A float32 NumPy array of normal values for each shape; a list if there are several.

    Args:
        *shapes: The shapes.

    Example:
        >>> x, y = mx.test_utils.random_arrays((2, 3), (3,))
    """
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
    """A random sparse array, and its parts.

    Args:
        shape: Its shape.
        stype: "row_sparse" or "csr".
        density: About what share of its rows or elements it stores. By default that is random too.
        dtype: The element type, by default float32.
        distribution: Can only be "uniform".
        data_init: The value of all that it stores. By default they are random, in [0, 1).
        rsp_indices: The rows to store, in place of random ones.
        modifier_func: A function that is applied to each stored value.
        shuffle_csr_indices: Has no effect, since columns are always sorted.
        ctx: The device, by default the current one.

    Returns:
        The array, and `(values, rows)` or, for csr, `(indptr, indices, data)`.

    Example:
        >>> x, (values, rows) = mx.test_utils.rand_sparse_ndarray((100, 4), "row_sparse", 0.1)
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
    """A dense array of normal values, or a random sparse one.

    Args:
        shape: Its shape.
        stype: Its storage type.
        density, dtype, modifier_func, shuffle_csr_indices, distribution, ctx: As for
            `rand_sparse_ndarray`.

    Example:
        >>> mx.test_utils.rand_ndarray((10, 4), "csr", density=0.2).stype
        'csr'
    """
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
    """A random sparse array, without its parts.

    Args:
        shape, stype, data_init, rsp_indices, dtype, modifier_func, density, shuffle_csr_indices: As
            for `rand_sparse_ndarray`.

    Example:
        >>> mx.test_utils.create_sparse_array((3, 1), "row_sparse", 7, rsp_indices=[1]).asnumpy().T
        array([[0., 7., 0.]], dtype=float32)
    """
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
    """create_sparse_array, with the density third.

    Args:
        shape, stype, density, data_init, rsp_indices, dtype, modifier_func, shuffle_csr_indices: As
            for `rand_sparse_ndarray`.

    Example:
        >>> mx.test_utils.create_sparse_array_zd((3, 2), "row_sparse", 0).data.size
        0
    """
    return create_sparse_array(shape, stype, data_init, rsp_indices, dtype, modifier_func, density)


class DummyIter(DataIter):
    """Gives one batch for ever, to time a network without its reader.

    Args:
        real_iter: The iterator whose first batch it repeats.

    Example:
        >>> batches = mx.test_utils.DummyIter(mx.io.NDArrayIter(np.eye(2)))
        >>> next(batches) is next(batches)
        True
    """

    def __init__(self, real_iter: DataIter) -> None:
        super().__init__(real_iter.batch_size)
        self.provide_data, self.provide_label = real_iter.provide_data, real_iter.provide_label
        self._batch = real_iter.next()

    def next(self) -> DataBatch:
        return self._batch
