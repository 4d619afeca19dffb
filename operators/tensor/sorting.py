"""Orders elements along an axis. Equal ones keep their order, and NaN counts as the largest."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np

from operators.tensor.common import (
    Data,
    Head,
    IndexType,
    axis_in,
    exact_indices,
    fixed_type,
    resized,
    wide,
    written,
)
from operators.tensor.indexing import along
from opreg import Array, array_op, output_shape, per_input
from opreg.core.dtypes import FLOAT32
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward, zero_gradient
from opreg.core.inference import PartialShape, Shapes, Types, same_type, size_of
from opreg.core.params import Params

SortAxis = Annotated[int | None, "The axis; None flattens the array."]
Ascending = Annotated[bool, "Put the smallest first."]
Count = Annotated[int, "How many elements to keep; below 1, all."]


def _lines(data: Array, axis: int | None) -> Array:
    """A view of data with the axis to sort along as its last."""
    return data.reshape(-1) if axis is None else data.swapaxes(axis, -1)


def _order(xp: Any, lines: Array, ascending: bool, k: int = 0) -> Array:
    """The indices of the first k elements of each line, in their order."""
    size = lines.shape[-1]
    k = k if k > 0 else size
    # Read backwards and sorted upwards, a line ends with its largest, in their first order.
    keys = wide(lines if ascending else lines[..., ::-1])
    wanted = slice(k) if ascending else slice(size - k, None)
    if 4 * k < size and xp is np:  # A NaN would upset the order in CuPy's argpartition.
        chosen = np.sort(_extremes(wide(lines), ascending, k))
        chosen = chosen if ascending else size - 1 - chosen[..., ::-1]
        order = chosen[along(xp, xp.argsort(keys[along(xp, chosen, -1)], kind="stable"), -1)]
    else:
        order = xp.argsort(keys, kind="stable")[..., wanted]
    return order if ascending else size - 1 - order[..., ::-1]


def _extremes(lines: Array, ascending: bool, k: int) -> Array:
    """The indices of the k smallest or largest elements of each line on the CPU, in any order.

    A long line is dealt into groups, and those elements lie in the k groups with the best extremes.
    Finding these is one pass with vectors, where a partition takes several without.
    """
    size = lines.shape[-1]
    if size < 32 * k or lines.size < 1 << 14:
        found = np.argpartition(lines, k - 1 if ascending else size - k)
        return found[..., :k] if ascending else found[..., size - k :]
    groups = math.isqrt(size * k)
    dealt = size - size % groups
    extreme = np.fmin if ascending else np.maximum  # Both take NaN for the largest.
    stacked = lines[..., :dealt].reshape(*lines.shape[:-1], -1, groups)
    best = _extremes(extreme.reduce(stacked, -2), ascending, k)
    members = (best[..., None] + np.arange(0, dealt, groups)).reshape(*best.shape[:-1], -1)
    rest = np.broadcast_to(np.arange(dealt, size), (*best.shape[:-1], size - dealt))
    candidates = np.concatenate([members, rest], -1)
    kept = _extremes(np.take_along_axis(lines, candidates, -1), ascending, k)
    return np.take_along_axis(candidates, kept, -1)


def _kept_shape(params: Params, data: PartialShape) -> PartialShape:
    shape, axis = ((size_of(data),), 0) if params.axis is None else (data, params.axis)
    size, k = shape[axis_in(axis, len(shape))], params.get("k", 0)
    if k > (math.inf if size is None else size):
        raise OpregValueError(f"k is {k}, but there are only {size} elements to choose from")
    return resized(shape, axis, k) if k > 0 else shape


def _unsorted(forward: Forward, grad: Any) -> Any:
    options = {"axis": forward.axis, "k": forward.params.get("k", 0)}
    return forward.ops._unsort(grad, forward.data, is_ascend=forward.is_ascend, **options)


@array_op(infer_shape=output_shape(_kept_shape, partial=True), gradient=per_input(_unsorted))
def sort(
    xp: Any, data: Data, *, axis: SortAxis = -1, is_ascend: Ascending = True, out: Array
) -> Array:
    """The elements in order."""
    ordered = xp.sort(wide(_lines(data, axis)))
    written(_lines(out, axis), ordered if is_ascend else ordered[..., ::-1])
    return out


@array_op(
    infer_shape=output_shape(_kept_shape, partial=True),
    infer_type=fixed_type(),
    gradient=zero_gradient,
)
def argsort(
    xp: Any,
    data: Data,
    *,
    axis: SortAxis = -1,
    is_ascend: Ascending = True,
    dtype: IndexType = FLOAT32,
    out: Array,
) -> Array:
    """The indices that put the elements in order."""
    order = _order(xp, _lines(data, axis), is_ascend)
    written(_lines(out, axis), exact_indices(order, dtype, order.shape[-1]))
    return out


def _top_shape(params: Params, data: PartialShape) -> PartialShape:
    kept = _kept_shape(params, data)
    return data if params.ret_typ == "mask" else kept


def _top_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    if params.ret_typ == "indices":
        return inputs, [params.dtype]
    inputs, values = same_type(params, inputs, outputs[:1])
    return inputs, [*values, params.dtype][: len(outputs)]


def _top_gradient(forward: Forward, grad: Any, *others: Any) -> Sequence[Any]:
    return [_unsorted(forward, grad) if forward.ret_typ in ("value", "both") else None]


@array_op(
    outputs=lambda params: ("output0", "output1") if params.ret_typ == "both" else ("output",),
    infer_shape=output_shape(_top_shape, partial=True),
    infer_type=_top_type,
    gradient=_top_gradient,
)
def topk(
    xp: Any,
    data: Data,
    *,
    axis: SortAxis = -1,
    k: Count = 1,
    ret_typ: Annotated[
        Literal["value", "indices", "mask", "both"],
        "Give the values, their indices, a mask in the shape of data, or values and indices.",
    ] = "indices",
    is_ascend: Ascending = False,
    dtype: IndexType = FLOAT32,
) -> Any:
    """The k largest elements, or the smallest. A tie for the last place may go either way."""
    lines = _lines(data, axis)
    order = _order(xp, lines, is_ascend, k)
    if ret_typ == "mask":
        mask = xp.zeros(data.shape, data.dtype)
        _lines(mask, axis)[along(xp, order, -1)] = 1
        return mask
    if ret_typ != "value":
        exact_indices(order, dtype, lines.shape[-1])
    values, indices = _lines(lines[along(xp, order, -1)], axis), _lines(order, axis)
    return {"value": values, "indices": indices, "both": (values, indices)}[ret_typ]


def _unsort_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    data = inputs[1]
    return [None if data is None else _kept_shape(params, data), data], [data]


@array_op(infer_shape=_unsort_shape, gradient=None)
def _unsort(
    xp: Any,
    grad: Head,
    data: Data,
    *,
    axis: SortAxis = -1,
    k: Count = 0,
    is_ascend: Ascending = True,
    out: Array,
) -> Array:
    """The gradient of sort and topk: each element of grad goes back to where its value was."""
    order = _order(xp, _lines(data, axis), is_ascend, k)
    out[...] = 0
    _lines(out, axis)[along(xp, order, -1)] = _lines(grad, axis)
    return out
