"""Makes arrays."""

from typing import Any

from nd.arrays.conversion import chosen_dtype, copied, csr_of, is_matrix, values_of
from nd.arrays.handle import storage_of, wrap
from nd.ndarray import NDArray
from nd.runtime.invoke import call
from opreg import parsers, storage
from opreg.core.dtypes import FLOAT32, as_dtype
from opreg.core.errors import OpregError, OpregValueError
from opreg.core.inference import Shape
from opreg.device.context import Context, as_context

_SHAPE = parsers.Tuple(parsers.Int(0))


def checked_shape(shape: Any) -> Shape:
    """A tuple of sizes from a size or a sequence of them."""
    try:
        return _SHAPE(shape)
    except OpregError as error:
        raise error.within("shape") from None


def checked_spec(shape: Any, ctx: Any, dtype: Any, stype: str | None = None) -> storage.Spec:
    if stype is not None and stype not in storage.STYPES:
        raise OpregValueError(f"stype must be one of {', '.join(storage.STYPES)}, not {stype!r}")
    dtype = FLOAT32 if dtype is None else as_dtype(dtype)
    return storage.spec_of(checked_shape(shape), dtype, stype or "default", as_context(ctx))


def array(source_array: Any, ctx: Context | None = None, dtype: Any = None) -> NDArray:
    """Makes an array that holds a copy of some values.

    Args:
        source_array: A list, a NumPy or CuPy array, an NDArray or a SciPy sparse matrix.
        ctx: The device, by default the current one.
        dtype: The element type. As in MXNet the default is float32, unless the source is an NDArray
            or sparse. There is a warning if that changes an integer.

    Example:
        >>> nd.array([[1, 2], [3, 4]], dtype="int64")
        [[1 2]
         [3 4]]
        <NDArray 2x2 int64 @cpu(0)>
    """
    ctx = as_context(ctx)
    if is_matrix(source_array):
        return wrap(csr_of(source_array, ctx, dtype))
    if isinstance(source_array, NDArray):
        source = source_array._storage
        dtype = chosen_dtype(source.buffer(), dtype, source.spec.dtype)
        return source_array.detach()._converted(dtype=dtype, ctx=ctx)
    values = values_of(source_array, text_as=FLOAT32 if dtype is None else as_dtype(dtype))
    return wrap(copied(values, ctx, chosen_dtype(values, dtype)))


def empty(
    shape: Any, ctx: Context | None = None, dtype: Any = None, stype: str | None = None
) -> NDArray:
    """An array to write into. It starts as zeros, so it never shows what its memory held before.

    Args:
        shape: A size, or a tuple of sizes.
        ctx: The device, by default the current one.
        dtype: The element type, by default float32.
        stype: The storage type: "default", "row_sparse" or "csr".

    Example:
        >>> nd.add_n(nd.ones(2), nd.ones(2), out=nd.empty(2))
        [2. 2.]
        <NDArray 2 float32 @cpu(0)>
    """
    return zeros(shape, ctx, dtype, stype)


def zeros(
    shape: Any,
    ctx: Context | None = None,
    dtype: Any = None,
    stype: str | None = None,
    *,
    out: NDArray | None = None,
) -> NDArray:
    """An array of zeros.

    Args:
        shape: A size, or a tuple of sizes.
        ctx: The device, by default the current one.
        dtype: The element type, by default float32.
        stype: The storage type: "default", "row_sparse" or "csr".
        out: An array to fill and return, in place of a new one.

    Example:
        >>> nd.zeros(3, dtype="bfloat16")
        [0 0 0]
        <NDArray 3 bfloat16 @cpu(0)>
    """
    if out is not None:
        return full(shape, 0, ctx, dtype, out)
    return wrap(storage.zeros(checked_spec(shape, ctx, dtype, stype)))


def ones(
    shape: Any, ctx: Context | None = None, dtype: Any = None, *, out: NDArray | None = None
) -> NDArray:
    """An array of ones.

    Args:
        shape: A size, or a tuple of sizes.
        ctx: The device, by default the current one.
        dtype: The element type, by default float32.
        out: An array to fill and return, in place of a new one.

    Example:
        >>> nd.ones((1, 3))
        [[1. 1. 1.]]
        <NDArray 1x3 float32 @cpu(0)>
    """
    return full(shape, 1, ctx, dtype, out)


def full(
    shape: Any,
    val: float,
    ctx: Context | None = None,
    dtype: Any = None,
    out: NDArray | None = None,
) -> NDArray:
    """An array with one value in every element.

    Args:
        shape: A size, or a tuple of sizes.
        val: The value.
        ctx: The device, by default the current one.
        dtype: The element type, by default float32.
        out: An array to fill and return, in place of a new one.

    Example:
        >>> nd.full(2, 0.5)
        [0.5 0.5]
        <NDArray 2 float32 @cpu(0)>
    """
    value = values_of(val)
    if out is None:
        out = wrap(storage.empty(checked_spec(shape, ctx, chosen_dtype(value, dtype))))
        value = copied(value, out.context, as_dtype(out.dtype)).array
    else:
        own = storage_of(out).spec
        wanted = checked_spec(shape, ctx or own.ctx, own.dtype if dtype is None else dtype)
        if wanted is not own.but(stype="default"):
            raise OpregValueError(f"out is {own}, but the result is {wanted}")
    out[...] = value
    return out


def reset_arrays(*data: NDArray, num_arrays: int | None = None) -> None:
    """Sets each array to zero, in place.

    Args:
        *data: The arrays.
        num_arrays: How many there are. MXNet asks for this, and opreg checks it if it is given.

    Example:
        >>> a, b = nd.ones(2), nd.ones(3)
        >>> nd.reset_arrays(a, b)
        >>> a
        [0. 0.]
        <NDArray 2 float32 @cpu(0)>
    """
    if num_arrays not in (None, len([*map(storage_of, data)])):
        raise OpregValueError(f"reset_arrays: num_arrays is {num_arrays}, for {len(data)} arrays")
    for each in data:
        each[...] = 0


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    ctx: Context | None = None,
    dtype: Any = None,
) -> NDArray:
    """A vector of values a fixed step apart.

    Args:
        start, stop: The first value, and the bound, which is left out. Given only one number, the
            values go from 0 up to it.
        step: The distance between two values.
        repeat: How often each value appears.
        ctx: The device, by default the current one.
        dtype: The element type, by default float32.

    Example:
        >>> nd.arange(2, 8, step=3, repeat=2)
        [2. 2. 5. 5.]
        <NDArray 4 float32 @cpu(0)>
    """
    bounds = {"start": start, "stop": stop, "step": step}
    result: NDArray = call("_arange", **bounds, repeat=repeat, ctx=ctx, dtype=dtype)
    return result


def linspace(
    start: float,
    stop: float,
    num: int,
    endpoint: bool = True,
    ctx: Context | None = None,
    dtype: Any = None,
) -> NDArray:
    """A vector of so many evenly spaced values.

    Args:
        start, stop: The first value and the last.
        num: How many there are.
        endpoint: Whether `stop` is among them.
        ctx: The device, by default the current one.
        dtype: The element type, by default float32.

    Example:
        >>> nd.linspace(0, 1, 5)
        [0.   0.25 0.5  0.75 1.  ]
        <NDArray 5 float32 @cpu(0)>
    """
    bounds = {"start": start, "stop": stop, "endpoint": endpoint}
    result: NDArray = call("_linspace", **bounds, num=num, ctx=ctx, dtype=dtype)
    return result


def eye(N: int, M: int = 0, k: int = 0, ctx: Context | None = None, dtype: Any = None) -> NDArray:
    """A matrix with ones on one diagonal, and zeros elsewhere.

    Args:
        N, M: The numbers of rows and of columns. With M=0 the matrix is square.
        k: The diagonal: 0 is the main one, and positive ones lie above it.
        ctx: The device, by default the current one.
        dtype: The element type, by default float32.

    Example:
        >>> nd.eye(2, 3, k=1)
        [[0. 1. 0.]
         [0. 0. 1.]]
        <NDArray 2x3 float32 @cpu(0)>
    """
    result: NDArray = call("_eye", N=N, M=M, k=k, ctx=ctx, dtype=dtype)
    return result
