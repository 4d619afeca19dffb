"""Repeats an array: along axes of size 1, tile by tile, or element by element."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from operators.tensor.common import (
    Data,
    Head,
    Like,
    axes_in,
    axis_in,
    resized,
    shape_of_input,
    written,
)
from operators.tensor.creation import Size
from operators.tensor.sums import add_up
from opreg import Array, array_op, output_shape, per_input
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import PartialShape, Shape, describe, same_type_except, size_of
from opreg.core.params import Params
from opreg.storage import Dense


def _padded(shape: Sequence[Any], rank: int) -> tuple[Any, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def spread_axes(shape: Shape, target: Shape) -> list[int]:
    """The axes of target along which broadcasting repeats an array of some shape."""
    return [at for at, size in enumerate(_padded(shape, len(target))) if size != target[at]]


def _checked(shape: PartialShape, target: PartialShape) -> PartialShape:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    if len(shape) > len(target) or any(b is not None and a not in (1, b, None) for a, b in pairs):
        raise OpregValueError(f"{describe(shape)} does not broadcast to {describe(target)}")
    return target


def _summed_shape(params: Params, grad: Shape, like: Shape) -> Shape:
    _checked(like, grad)
    return like


@array_op(
    infer_shape=output_shape(_summed_shape, partial=True),
    gradient=per_input(lambda forward, grad: forward.ops.broadcast_like(grad, forward.grad)),
    on_storage=True,
)
def _sum_like(xp: Any, grad: Head, like: Like, *, out: Dense) -> Dense:
    """The gradient of broadcasting: sums grad down to the shape of like."""
    return add_up(xp, grad, spread_axes(like.shape, grad.spec.shape), out)


_sum_back = per_input(lambda forward, grad: forward.ops._sum_like(grad, forward.inputs[0]))


def _spread(out: Array, data: Array) -> Array:
    out[...] = data
    return out


def _target_shape(params: Params, data: PartialShape) -> PartialShape:
    own = _padded(data, len(params.shape))
    return _checked(data, tuple(new or old for new, old in zip(params.shape, own, strict=False)))


@array_op(infer_shape=output_shape(_target_shape, partial=True), gradient=_sum_back)
def broadcast_to(
    xp: Any,
    data: Data,
    *,
    shape: Annotated[tuple[Size, ...], "The shape of the result; 0 keeps a size."] = (),
    out: Array,
) -> Array:
    """Repeats data along its axes of size 1."""
    return _spread(out, data)


def _stretched(data: PartialShape, axes: Sequence[int], sizes: Sequence[Any]) -> PartialShape:
    if len(axes) != len(sizes):
        raise OpregValueError(f"there are {len(axes)} axes, but {len(sizes)} sizes for them")
    new = dict(zip(axes_in(axes, len(data)), sizes, strict=True))
    return _checked(data, tuple(new.get(at, size) for at, size in enumerate(data)))


@array_op(
    aliases=("broadcast_axes",),
    infer_shape=output_shape(lambda p, data: _stretched(data, p.axis, p.size), partial=True),
    gradient=_sum_back,
)
def broadcast_axis(
    xp: Any,
    data: Data,
    *,
    axis: Annotated[tuple[int, ...], "Axes of size 1."] = (),
    size: Annotated[tuple[Size, ...], "The new size of each."] = (),
    out: Array,
) -> Array:
    """Repeats data along some of its axes of size 1."""
    return _spread(out, data)


def _like_shape(params: Params, lhs: PartialShape, rhs: PartialShape) -> PartialShape:
    if params.lhs_axes is None and params.rhs_axes is None:
        return _checked(lhs, rhs)
    sizes = [rhs[axis_in(axis, len(rhs))] for axis in params.rhs_axes or ()]
    return _stretched(lhs, params.lhs_axes or (), sizes)


@array_op(
    infer_shape=output_shape(_like_shape, partial=True),
    infer_type=same_type_except(1),
    gradient=_sum_back,
)
def broadcast_like(
    xp: Any,
    lhs: Data,
    rhs: Like,
    *,
    lhs_axes: Annotated[tuple[int, ...] | None, "The axes to stretch; by default all."] = None,
    rhs_axes: Annotated[tuple[int, ...] | None, "The axes of rhs that give their sizes."] = None,
    out: Array,
) -> Array:
    """Repeats lhs along its axes of size 1, to the shape of rhs."""
    return _spread(out, lhs)


Reps = Annotated[tuple[Size, ...], "How often to repeat along each of the last axes."]
Repeats = Annotated[Size, "How often to repeat each element."]
RepeatAxis = Annotated[int | None, "The axis; by default the array is flattened."]


def _tiling(shape: PartialShape, reps: Shape) -> list[tuple[int, Any]]:
    """Each axis of the result as (copies, size)."""
    rank = max(len(shape), len(reps))
    return list(zip(_padded(reps, rank), _padded(shape, rank), strict=True))


def _tile_gradient(forward: Forward, grad: Any) -> Any:
    return forward.ops._tile_backward(grad, forward.data, reps=forward.reps)


@array_op(
    infer_shape=output_shape(
        lambda params, data: tuple(map(size_of, _tiling(data, params.reps))), partial=True
    ),
    gradient=per_input(_tile_gradient),
)
def tile(xp: Any, data: Data, *, reps: Reps, out: Array) -> Array:
    """Repeats the whole array."""
    return written(out, xp.tile(data, reps))


@array_op(
    infer_shape=shape_of_input(1),
    gradient=per_input(lambda f, grad: grad.tile(reps=f.reps).reshape_like(f.grad)),
    on_storage=True,
)
def _tile_backward(xp: Any, grad: Head, like: Like, *, reps: Reps, out: Dense) -> Dense:
    """The gradient of tile: the sum of the tiles."""
    sizes = [size for pair in _tiling(like.shape, reps) for size in pair]
    return _sum_copies(xp, grad, sizes, range(0, len(sizes), 2), out)


def _sum_copies(
    xp: Any, grad: Dense, sizes: Sequence[int], axes: Sequence[int], out: Dense
) -> Dense:
    if grad.spec.size != math.prod(sizes):
        raise OpregValueError(f"grad {grad.spec.shape} does not hold copies of {out.spec.shape}")
    return add_up(xp, grad.view(grad.array.reshape(sizes)), axes, out)


def _repeated_shape(params: Params, data: PartialShape) -> PartialShape:
    if params.axis is None:
        return (size_of((*data, params.repeats)),)
    size = data[axis_in(params.axis, len(data))]
    return resized(data, params.axis, size_of((size, params.repeats)))


def _repeat_gradient(forward: Forward, grad: Any) -> Any:
    return forward.ops._repeat_backward(grad, forward.data, **forward.params)


@array_op(
    infer_shape=output_shape(_repeated_shape, partial=True), gradient=per_input(_repeat_gradient)
)
def repeat(xp: Any, data: Data, *, repeats: Repeats, axis: RepeatAxis = None) -> Array:
    """Repeats each element, with its copies side by side."""
    return xp.repeat(data, repeats, axis)


@array_op(
    infer_shape=shape_of_input(1),
    gradient=per_input(lambda f, grad: grad.repeat(**f.params).reshape_like(f.grad)),
    on_storage=True,
)
def _repeat_backward(
    xp: Any, grad: Head, like: Like, *, repeats: Repeats, axis: RepeatAxis = None, out: Dense
) -> Dense:
    """The gradient of repeat: the sum of each element's copies."""
    at = len(like.shape) if axis is None else axis_in(axis, len(like.shape)) + 1
    return _sum_copies(xp, grad, (*like.shape[:at], repeats, *like.shape[at:]), [at], out)
