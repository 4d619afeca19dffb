"""Arrays made from parameters, or from another array's shape."""

import math
from typing import Annotated, Any

from operators.tensor.common import (
    Exact,
    Like,
    ResultType,
    element,
    fixed_type,
    one_value,
    stays_sparse,
    written,
)
from opreg import Array, Input, array_op, output_shape, parsers
from opreg.core.dtypes import FLOAT32, INT64, is_float
from opreg.core.errors import OpregValueError
from opreg.core.gradient import zero_gradient
from opreg.core.inference import Shape
from opreg.core.params import Params
from opreg.core.parsers import Number
from opreg.storage import Spec, Storage, empty
from opreg.storage.exactness import exact_range, report_changes

Size = Annotated[int, parsers.Int(0)]
Sizes = Annotated[tuple[Size, ...], "The shape of the result."]
OpenSizes = Annotated[
    tuple[int, ...], parsers.Tuple(parsers.Int(-1)), "The shape. A graph infers sizes of 0 or -1."
]
Measured = Annotated[Spec, Input(shape_only=True), "Any array; its values are not read."]

_MADE: dict[str, Any] = {"infer_type": fixed_type(), "gradient": zero_gradient}
_given_shape = output_shape(lambda params: params.shape)


def _filled(out: Array, value: float) -> Array:
    out[...] = element(value, out.dtype)
    return out


@array_op(infer_shape=_given_shape, **_MADE)
def _zeros(xp: Any, *, shape: OpenSizes = (), dtype: ResultType = FLOAT32, out: Array) -> Array:
    """An array of zeros."""
    return _filled(out, 0)


@array_op(infer_shape=_given_shape, **_MADE)
def _ones(xp: Any, *, shape: OpenSizes = (), dtype: ResultType = FLOAT32, out: Array) -> Array:
    """An array of ones."""
    return _filled(out, 1)


@array_op(infer_shape=_given_shape, **_MADE)
def _full(
    xp: Any,
    *,
    shape: OpenSizes = (),
    dtype: ResultType = FLOAT32,
    value: Annotated[Exact, "The value of every element."],
    out: Array,
) -> Array:
    """An array of one value."""
    return _filled(out, value)


def _are_whole(*numbers: float) -> bool:
    return all(number % 1 == 0 and abs(number) < 2**63 for number in numbers)


def _range_shape(params: Params) -> Shape:
    if params.step == 0:
        raise OpregValueError("step must not be 0")
    if params.infer_range:
        raise OpregValueError("infer_range is not supported; give stop")
    start, stop = (0, params.start) if params.stop is None else (params.start, params.stop)
    if _are_whole(start, stop, params.step):
        count = -((int(start) - int(stop)) // int(params.step))
    else:
        count = math.ceil(max(0, min((stop - start) / params.step, 2.0**63)))
    return (max(0, count) * params.repeat,)


Finite = Annotated[float, parsers.Float(finite=True)]
ExactBound = Annotated[float, Number(finite=True)]


@array_op(infer_shape=output_shape(_range_shape), **_MADE)
def _arange(
    xp: Any,
    *,
    start: Annotated[ExactBound, "The first value or, without stop, the end."],
    stop: Annotated[ExactBound | None, "The end, which is left out."] = None,
    step: Annotated[ExactBound, "The distance between values."] = 1.0,
    repeat: Annotated[int, parsers.Int(1), "How often each value occurs."] = 1,
    infer_range: Annotated[bool, "Must be false: the length is never inferred."] = False,
    dtype: ResultType = FLOAT32,
    out: Array,
) -> Array:
    """Evenly spaced values. For integers, start and step are truncated first, as in MXNet."""
    if not is_float(dtype):
        start, step = math.trunc(start), math.trunc(step)
    count, first = out.size // repeat, 0 if stop is None else start
    if _are_whole(first, step) and _are_whole(last := int(first) + (count - 1) * int(step)):
        values = xp.arange(count, dtype=INT64) * int(step) + int(first)
        low, high = exact_range(dtype)
        if min(int(first), last) < low or max(int(first), last) > high:
            report_changes(values, dtype)
    else:
        values = xp.arange(count, dtype="float64") * float(step) + float(first)
    out.reshape(len(values), repeat)[...] = values[:, None]
    return out


@array_op(infer_shape=output_shape(lambda params: (params.num,)), **_MADE)
def _linspace(
    xp: Any,
    *,
    start: Annotated[Finite, "The first value."],
    stop: Annotated[Finite, "The end."],
    num: Annotated[Size, "The number of values."],
    endpoint: Annotated[bool, "Make stop the last value, rather than leave it out."] = True,
    dtype: ResultType = FLOAT32,
) -> Array:
    """So many evenly spaced values."""
    return xp.linspace(start, stop, num, endpoint)


@array_op(infer_shape=output_shape(lambda params: (params.N, params.M or params.N)), **_MADE)
def _eye(
    xp: Any,
    *,
    N: Annotated[Size, "The number of rows."],
    M: Annotated[Size, "The number of columns; 0 means N."] = 0,
    k: Annotated[int, "Which diagonal: 0 is the main one, and positive ones lie above it."] = 0,
    dtype: ResultType = FLOAT32,
    out: Array,
) -> Array:
    """A matrix with ones on a diagonal and zeros elsewhere."""
    rows, columns = out.shape
    out[...] = xp.arange(columns) - xp.arange(rows)[:, None] == k
    return out


def _nothing_stored(xp: Any, data: Spec) -> Storage:
    return empty(data)


@array_op(infer_storage=stays_sparse, sparse=_nothing_stored, gradient=zero_gradient)
def zeros_like(xp: Any, data: Like, *, out: Array) -> Array:
    """Zeros with the shape, dtype and storage type of data."""
    return _filled(out, 0)


@array_op(gradient=zero_gradient)
def ones_like(xp: Any, data: Like, *, out: Array) -> Array:
    """Ones with the shape and dtype of data."""
    return _filled(out, 1)


@array_op(
    infer_shape=output_shape(lambda params, data: (1,) * len(data), partial=True),
    gradient=zero_gradient,
)
def _number_like(
    xp: Any, data: Measured, *, value: Annotated[Exact, "The number."], out: Array
) -> Array:
    """One element of data's dtype and rank, by which a wide integer becomes an operand."""
    return _filled(out, value)


_MEASURE: dict[str, Any] = {"infer_type": fixed_type(INT64), "gradient": zero_gradient}


@array_op(infer_shape=output_shape(lambda params, data: (len(data),), partial=True), **_MEASURE)
def shape_array(xp: Any, data: Measured, *, out: Array) -> Array:
    """The shape of data, as an int64 vector."""
    return written(out, xp.asarray(data.shape, INT64))


@array_op(infer_shape=one_value, **_MEASURE)
def size_array(xp: Any, data: Measured, *, out: Array) -> Array:
    """The number of elements of data, as an int64 vector of one."""
    return _filled(out, data.size)
