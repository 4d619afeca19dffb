"""Selects elements by arrays of indices or conditions. Float indices are truncated."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from operators.tensor.common import (
    Axis,
    Data,
    Declaration,
    Exact,
    Head,
    Like,
    ResultType,
    element,
    fixed_type,
    resized,
    shape_of_input,
    summed_at,
    wide,
    written,
)
from operators.tensor.creation import Size, Sizes
from opreg import Array, array_op, output_shape, per_input
from opreg.core.dtypes import FLOAT32, INT64
from opreg.core.errors import OpregIndexError, OpregValueError
from opreg.core.gradient import Forward, zero_gradient
from opreg.core.inference import (
    PartialShape,
    Shape,
    Shapes,
    common_shape,
    is_known,
    same_type_except,
)
from opreg.core.params import Params
from opreg.storage import Csr, Dense, RowSparse, checked_indices, refuse_rounded

Indices = Annotated[Array, "The indices, in any dtype."]
Mode = Annotated[
    Literal["clip", "wrap", "raise"],
    "What becomes of an index out of range. Clipping makes 0 of -1.",
]
KeepAxis = Annotated[bool, "Keep the axis, with size 1."]

_indexed_type = same_type_except(1)


def _positions(xp: Any, indices: Array, size: int, mode: str) -> Array:
    """Flat int64 indices, all of them in range."""
    if mode == "raise" or not size:
        return checked_indices(indices, size)
    refuse_rounded(indices, None if mode == "wrap" else size)
    flat = wide(indices).reshape(-1)
    if mode == "wrap":
        return flat.astype(INT64) % size
    if flat.dtype.kind == "f":
        flat = xp.clip(flat, 0, 2.0**62)  # Beyond int64, the conversion loses the sign.
    return xp.minimum(xp.maximum(flat.astype(INT64, copy=False), 0), size - 1)  # clip is slower.


def _taken_shape(params: Params, a: PartialShape, indices: PartialShape) -> PartialShape:
    return resized(a, params.axis, *indices)


def _scattering(backward: str) -> Any:
    """The gradient of an op on (data, indices), whose backward op takes the same parameters."""

    def gradient(forward: Forward, grad: Any) -> Any:
        data, indices = forward.inputs
        return getattr(forward.ops, backward)(grad, indices, data, **forward.params)

    return per_input(gradient)


def _backward_op(name: str, rule: Any) -> Declaration:
    """Declares the backward op of `name`, whose shape rule is given."""

    def infer(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
        (_, indices, like), outputs = shape_of_input(2)(params, inputs, outputs)
        _, grad = output_shape(rule)(params, [like, indices], [None])
        return [*grad, indices, like], outputs

    def again(forward: Forward, grad: Any) -> Any:
        return getattr(forward.ops, name)(grad, forward.inputs[1], **forward.params)

    return array_op(infer_shape=infer, infer_type=_indexed_type, gradient=per_input(again))


def _take_storage(params: Params, stypes: Sequence[str]) -> list[str] | None:
    by_rows = tuple(stypes) == ("csr", "default") and params.axis == 0 and params.mode != "raise"
    return ["csr"] if by_rows else None


def _taken_rows(xp: Any, a: Csr, indices: Dense, *, mode: str) -> Csr:
    rows = _positions(xp, indices.array, a.spec.shape[0], mode)
    counts = xp.diff(a.indptr)[rows]
    indptr = xp.concatenate([xp.zeros(1, INT64), xp.cumsum(counts)])
    places = xp.arange(int(indptr[-1]))
    places += (a.indptr[rows] - indptr[:-1])[xp.searchsorted(indptr, places, side="right") - 1]
    return Csr(a.values[places], a.columns[places], indptr, (len(rows), a.spec.shape[1]))


def _take_gradient(forward: Forward, grad: Any) -> Any:
    data, indices = forward.inputs
    if forward.axis == 0 and forward.takes_rows(0):
        return forward.ops._take_backward_rows(grad, indices, data, mode=forward.mode)
    return forward.ops._take_backward(grad, indices, data, **forward.params)


@array_op(
    infer_shape=output_shape(_taken_shape, partial=True),
    infer_type=_indexed_type,
    infer_storage=_take_storage,
    sparse=_taken_rows,
    gradient=per_input(_take_gradient),
)
def take(xp: Any, a: Data, indices: Indices, *, axis: Axis = 0, mode: Mode = "clip") -> Array:
    """The slices of a at some indices along an axis. The rows of a csr matrix stay csr."""
    return a.take(_positions(xp, indices, a.shape[axis], mode).reshape(indices.shape), axis)


@_backward_op("take", _taken_shape)
def _take_backward(
    xp: Any, grad: Head, indices: Indices, like: Like, *, axis: Axis = 0, mode: Mode = "clip"
) -> Array:
    """The gradient of take. Slices with one index add up."""
    ids = _positions(xp, indices, like.shape[axis], mode)
    slices = xp.moveaxis(grad.reshape(resized(like.shape, axis, len(ids))), axis, 0)
    return xp.moveaxis(summed_at(slices, ids, like.shape[axis]), 0, axis)


@array_op(
    infer_shape=shape_of_input(2),
    infer_type=_indexed_type,
    infer_storage=lambda params, stypes: ["row_sparse"],
    gradient=None,
    on_storage=True,
)
def _take_backward_rows(
    xp: Any, grad: Head, indices: Indices, like: Like, *, mode: Mode = "clip"
) -> RowSparse:
    """The gradient of take along the first axis, as a row_sparse array."""
    ids, values = _positions(xp, indices.to_dense(), like.shape[0], mode), grad.to_dense()
    if values.size != len(ids) * like.width:
        raise OpregValueError(f"grad has shape {values.shape}, for {len(ids)} rows of {like.shape}")
    return RowSparse.from_parts(values.reshape(len(ids), *like.shape[1:]), ids, like.shape)


def along(xp: Any, ids: Array, axis: int) -> tuple[Array, ...]:
    """The key that takes ids along one axis, and each element's own place along the others."""
    ones = (1,) * ids.ndim
    places = [xp.arange(size).reshape(resized(ones, at, size)) for at, size in enumerate(ids.shape)]
    return resized(places, axis, ids)


def _picked_shape(params: Params, data: Shape, index: Shape) -> Shape:
    axis = params.get("axis", 1)
    kept, dropped = resized(data, axis, 1), resized(data, axis) or (1,)
    if index not in (kept, dropped):
        raise OpregValueError(f"index has shape {index}, but data {data} needs {dropped}")
    return kept if params.get("keepdims") else dropped


def _picks(xp: Any, index: Array, shape: Shape, axis: int, mode: str) -> tuple[Array, ...]:
    ids = _positions(xp, index, shape[axis], mode)
    return along(xp, ids.reshape(resized(shape, axis, 1)), axis)


def _pick_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    """The index may keep the axis or drop it. If nothing tells which, it drops it."""
    data, index = inputs
    if data is None or (is_known(data) and is_known(index)):
        return output_shape(_picked_shape)(params, inputs, outputs)
    if index is None:
        inputs = [data, resized(data, params.axis) or (1,)]
    return inputs, [resized(data, params.axis, *[1] * params.keepdims) or (1,)]


@array_op(
    aliases=("choose_element_0index",),
    infer_shape=_pick_shape,
    infer_type=_indexed_type,
    gradient=_scattering("_pick_backward"),
)
def pick(
    xp: Any,
    data: Data,
    index: Indices,
    *,
    axis: Axis = -1,
    keepdims: KeepAxis = False,
    mode: Mode = "clip",
    out: Array,
) -> Array:
    """One element along an axis for each place along the others."""
    return written(out, data[_picks(xp, index, data.shape, axis, mode)])


@_backward_op("pick", _picked_shape)
def _pick_backward(
    xp: Any,
    grad: Head,
    index: Indices,
    like: Like,
    *,
    axis: Axis = -1,
    keepdims: KeepAxis = False,
    mode: Mode = "clip",
    out: Array,
) -> Array:
    """The gradient of pick."""
    picks = _picks(xp, index, like.shape, axis, mode)
    out[...] = 0
    out[picks] = grad.reshape(resized(like.shape, axis, 1))
    return out


@array_op(
    infer_shape=output_shape(_picked_shape),
    infer_type=_indexed_type,
    gradient=per_input(lambda f, grad: f.ops._pick_backward(grad, f.indices, f.a, axis=1)),
)
def batch_take(xp: Any, a: Data, indices: Indices, *, out: Array) -> Array:
    """One element of each row: pick along axis 1."""
    return written(out, a[_picks(xp, indices, a.shape, 1, "clip")])


@array_op(
    infer_shape=output_shape(lambda params, indices: (*indices, params.depth), partial=True),
    infer_type=fixed_type(),
    gradient=zero_gradient,
)
def one_hot(
    xp: Any,
    indices: Indices,
    *,
    depth: Annotated[Size, "The size of the new last axis."],
    on_value: Annotated[Exact, "The value at each index."] = 1.0,
    off_value: Annotated[Exact, "The value elsewhere."] = 0.0,
    dtype: ResultType = FLOAT32,
    out: Array,
) -> Array:
    """A row for each index, which is on at that index. One out of range leaves its row off."""
    refuse_rounded(indices, depth)
    ids = wide(indices).reshape(-1).astype(INT64)
    rows = xp.flatnonzero((ids >= 0) & (ids < depth))
    on, off = element(on_value, dtype), element(off_value, dtype)
    out[...] = off
    out.reshape(len(ids), depth)[rows, ids[rows]] = on
    return out


Coordinates = Annotated[Array, "Along its first axis, one index for each of the first axes."]


def _gathered_shape(params: Params, data: Shape, indices: Shape) -> Shape:
    if not (indices and 0 < indices[0] <= len(data)):
        raise OpregValueError(f"indices of shape {indices} do not address an array of {data}")
    return (*indices[1:], *data[indices[0] :]) or (1,)


def _cells(xp: Any, indices: Array, shape: Shape) -> tuple[Array, Shape]:
    """The addressed rows of the array seen as a matrix, and that matrix's shape."""
    depth, cells = len(indices), 0
    refuse_rounded(indices, max(shape[:depth]))
    coordinates = wide(indices).reshape(depth, indices.size // depth).astype(INT64)
    for along_axis, size in zip(coordinates, shape, strict=False):
        outside = (along_axis < -size) | (along_axis >= size)
        if outside.any():
            raise OpregIndexError(
                f"index {int(along_axis[outside][0])} is outside an axis of {size}"
            )
        cells = cells * size + along_axis % max(size, 1)
    return cells, (math.prod(shape[:depth]), math.prod(shape[depth:]))


def _scattered(xp: Any, values: Array, indices: Array, shape: Shape) -> Array:
    cells, (rows, width) = _cells(xp, indices, shape)
    return summed_at(values.reshape(len(cells), width), cells, rows).reshape(shape)


@array_op(
    infer_shape=output_shape(_gathered_shape),
    infer_type=_indexed_type,
    gradient=_scattering("_gather_nd_backward"),
)
def gather_nd(xp: Any, data: Data, indices: Coordinates, *, out: Array) -> Array:
    """data[indices[0], indices[1], ...]. Negative indices count from the end."""
    cells, matrix = _cells(xp, indices, data.shape)
    return written(out, data.reshape(matrix).take(cells, 0))


@_backward_op("gather_nd", _gathered_shape)
def _gather_nd_backward(xp: Any, grad: Head, indices: Coordinates, like: Like) -> Array:
    """The gradient of gather_nd."""
    return _scattered(xp, grad, indices, like.shape)


def _scatter_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    _, data = output_shape(_gathered_shape)(params, [params.shape, inputs[1]], [None])
    return [*data, inputs[1]], [params.shape]


@array_op(
    infer_shape=_scatter_shape,
    infer_type=_indexed_type,
    gradient=per_input(lambda forward, grad: forward.ops.gather_nd(grad, forward.indices)),
)
def scatter_nd(xp: Any, data: Data, indices: Coordinates, *, shape: Sizes) -> Array:
    """Zeros, with data put where gather_nd would take it from. Values at one place add up."""
    return _scattered(xp, data, indices, shape)


def _where_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    condition = inputs[0]
    by_rows = condition is not None and len(condition) == 1
    shape = common_shape([*inputs[1:], *outputs, None if by_rows else condition])
    if condition is not None:  # Nothing tells which of its two forms an unknown one has.
        condition = shape and shape[:1] if by_rows else shape
    return [condition, shape, shape], [shape]


@array_op(
    infer_shape=_where_shape,
    infer_type=same_type_except(0),
    gradient=per_input(
        None,
        lambda forward, grad: forward.ops.where(forward.condition, grad, grad.zeros_like()),
        lambda forward, grad: forward.ops.where(forward.condition, grad.zeros_like(), grad),
    ),
)
def where(
    xp: Any,
    condition: Annotated[Array, "In the shape of x, or a vector with one element for each row."],
    x: Annotated[Array, "The values where condition is not zero."],
    y: Annotated[Array, "The values elsewhere."],
) -> Array:
    """Chooses between two arrays, element by element or row by row."""
    holds = condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)) != 0
    return xp.where(holds, x, y)
