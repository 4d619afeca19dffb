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
    """A copy of a list, a NumPy or CuPy array, an NDArray or a SciPy sparse matrix.

    As in MXNet the dtype is float32, unless the source is an NDArray or sparse. There is a
    warning if that changes an integer.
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
    """An array whose values are not set."""
    return wrap(storage.empty(checked_spec(shape, ctx, dtype, stype)))


def zeros(
    shape: Any,
    ctx: Context | None = None,
    dtype: Any = None,
    stype: str | None = None,
    *,
    out: NDArray | None = None,
) -> NDArray:
    """An array of zeros, float32 by default."""
    if out is not None:
        return full(shape, 0, ctx, dtype, out)
    return wrap(storage.zeros(checked_spec(shape, ctx, dtype, stype)))


def ones(
    shape: Any, ctx: Context | None = None, dtype: Any = None, *, out: NDArray | None = None
) -> NDArray:
    """An array of ones, float32 by default."""
    return full(shape, 1, ctx, dtype, out)


def full(
    shape: Any,
    val: float,
    ctx: Context | None = None,
    dtype: Any = None,
    out: NDArray | None = None,
) -> NDArray:
    """An array with val in every element, float32 by default."""
    value = values_of(val)
    if out is None:
        out = empty(shape, ctx, chosen_dtype(value, dtype))
        value = copied(value, out.context, as_dtype(out.dtype)).array
    else:
        own = storage_of(out).spec
        wanted = checked_spec(shape, ctx or own.ctx, own.dtype if dtype is None else dtype)
        if wanted is not own.but(stype="default"):
            raise OpregValueError(f"out is {own}, but the result is {wanted}")
    out[...] = value
    return out


def reset_arrays(*data: NDArray, num_arrays: int | None = None) -> None:
    """Sets each array to zero, in place. num_arrays, which MXNet asks for, must count them."""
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
    """Evenly spaced values from start up to stop, each repeated; from 0, given one bound."""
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
    """num evenly spaced values from start to stop."""
    bounds = {"start": start, "stop": stop, "endpoint": endpoint}
    result: NDArray = call("_linspace", **bounds, num=num, ctx=ctx, dtype=dtype)
    return result


def eye(N: int, M: int = 0, k: int = 0, ctx: Context | None = None, dtype: Any = None) -> NDArray:
    """N rows and M (or N) columns, with ones on diagonal k."""
    result: NDArray = call("_eye", N=N, M=M, k=k, ctx=ctx, dtype=dtype)
    return result
