"""The same elements in another shape, or with the axes in another order. All of these copy."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from operators.tensor.common import (
    Axis,
    Data,
    Declaration,
    Like,
    axes_in,
    axis_in,
    resized,
    written,
)
from opreg import Array, array_op, output_shape, parsers, per_input
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import (
    PartialShape,
    Shapes,
    common_shape,
    describe,
    is_known,
    same_type_except,
    size_of,
)
from opreg.core.params import Params

KEEP, INFER, KEEP_REST, MERGE, SPLIT = 0, -1, -2, -3, -4


def reshaped(shape: PartialShape, codes: Sequence[int], reverse: bool = False) -> PartialShape:
    """The shape that reshape's codes make of another."""
    way = -1 if reverse else 1
    try:
        sizes = _decoded(list(shape[::way]), list(codes[::way]))[::way]
        return tuple(_completed(sizes, size_of(shape)))
    except (IndexError, ValueError):
        raise OpregValueError(f"cannot reshape {describe(shape)} into {tuple(codes)}") from None


def _decoded(left: list[int | None], codes: list[int]) -> list[int | None]:
    sizes: list[int | None] = []
    while codes:
        code = codes.pop(0)
        if code == KEEP:
            sizes.append(left.pop(0))
        elif code == KEEP_REST:
            sizes, left = sizes + left, []
        elif code == MERGE:
            sizes.append(size_of([left.pop(0), left.pop(0)]))
        elif code == SPLIT:
            sizes += _completed([codes.pop(0), codes.pop(0)], left.pop(0))
        else:
            sizes.append(code)
            del left[:1]
    return sizes


def _completed(sizes: Sequence[int | None], total: int | None) -> list[int | None]:
    """sizes, with any -1 replaced so that their product is total."""
    others = [size for size in sizes if size != INFER]
    if len(sizes) - len(others) > 1 or any(size and size < 0 for size in others):
        raise ValueError
    known = size_of(others)
    missing = None if total is None or known is None else total // max(known, 1)
    completed = [missing if size == INFER else size for size in sizes]
    if total is not None and size_of(completed) not in (total, None):
        raise ValueError
    return completed


_reshape_back = per_input(lambda forward, grad: grad.reshape_like(forward.inputs[0]))


def _reshaping(name: str, rule: Callable[..., PartialShape], **fields: Any) -> Declaration:
    """Declares an op whose first input keeps its size, so the output can tell what it lacks."""
    forwards = output_shape(rule, partial=True)

    def infer(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
        data, out = inputs[0], outputs[0]
        if data and data.count(None) == 1 and out is not None and is_known(out):
            rest = math.prod(size for size in data if size is not None)
            missing = (size_of(out) or 0) // rest if rest else None
            inputs = [tuple(missing if size is None else size for size in data), *inputs[1:]]
        return forwards(params, inputs, outputs)

    return array_op(name, infer_shape=infer, gradient=_reshape_back, **fields)


def _coded_shape(params: Params, data: PartialShape) -> PartialShape:
    if params.shape or not params.target_shape:
        return reshaped(data, params.shape, params.reverse)
    codes = [size or INFER for size in params.target_shape]
    return reshaped(data, [KEEP, *codes[1:]] if params.keep_highest else codes)


@_reshaping("Reshape", _coded_shape, aliases=("reshape",))
def reshape(
    xp: Any,
    data: Data,
    *,
    shape: Annotated[tuple[Annotated[int, parsers.Int(SPLIT)], ...], "Sizes and codes."] = (),
    reverse: Annotated[bool, "Match the codes to the axes from the right."] = False,
    target_shape: Annotated[tuple[int, ...], "An older form of shape, where 0 is inferred."] = (),
    keep_highest: Annotated[bool, "With target_shape: keep the first size."] = False,
    out: Array,
) -> Array:
    """The same elements in another shape, which may hold these codes.

    0   keep this size             -3        merge two axes
    -1  infer this size            -4, a, b  split an axis; a or b may be -1
    -2  keep all remaining sizes
    """
    return written(out, data)


def _borrowed_shape(params: Params, lhs: PartialShape, rhs: PartialShape) -> PartialShape:
    start, stop, _ = slice(params.lhs_begin, params.lhs_end).indices(len(lhs))
    shape = (*lhs[:start], *rhs[params.rhs_begin : params.rhs_end], *lhs[stop:])
    if is_known(lhs) and is_known(shape) and size_of(lhs) != size_of(shape):
        raise OpregValueError(f"cannot reshape {lhs} into {shape}")
    return shape


@_reshaping("reshape_like", _borrowed_shape, infer_type=same_type_except(1))
def reshape_like(
    xp: Any,
    lhs: Data,
    rhs: Like,
    *,
    lhs_begin: Annotated[int | None, "The first axis of lhs to replace."] = None,
    lhs_end: Annotated[int | None, "The axis after the last to replace."] = None,
    rhs_begin: Annotated[int | None, "The first axis of rhs to put in their place."] = None,
    rhs_end: Annotated[int | None, "The axis after the last to put there."] = None,
    out: Array,
) -> Array:
    """The elements of lhs in the shape of rhs."""
    return written(out, lhs)


@_reshaping("Flatten", lambda _, data: (size_of(data[:1]), size_of(data[1:])), aliases=("flatten",))
def flatten(xp: Any, data: Data, *, out: Array) -> Array:
    """A matrix that keeps the first axis and merges all others."""
    return written(out, data)


def inserted(shape: PartialShape, axis: int, size: int) -> PartialShape:
    """shape with one more axis."""
    axis = axis_in(axis, len(shape) + 1)
    return (*shape[:axis], size, *shape[axis:])


def _expanded_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    data = common_shape([inputs[0], resized(outputs[0], params.axis) if outputs[0] else None])
    return [data], [None if data is None else inserted(data, params.axis, 1)]


@array_op(infer_shape=_expanded_shape, gradient=_reshape_back)
def expand_dims(xp: Any, data: Data, *, axis: Axis, out: Array) -> Array:
    """Inserts an axis of size 1."""
    return written(out, data)


def _squeezed_shape(params: Params, data: PartialShape) -> Any:
    if params.axis is None:
        return (tuple(size for size in data if size != 1) or (1,)) if is_known(data) else None
    axes = axes_in(params.axis, len(data))
    if any(data[axis] not in (1, None) for axis in axes):
        raise OpregValueError(f"the axes {params.axis} of {describe(data)} must have size 1")
    return tuple(size for at, size in enumerate(data) if at not in axes) or (1,)


@_reshaping("squeeze", _squeezed_shape)
def squeeze(
    xp: Any,
    data: Data,
    *,
    axis: Annotated[tuple[int, ...] | None, "The axes to drop; by default all of size 1."] = None,
    out: Array,
) -> Array:
    """Drops axes of size 1. As in MXNet, one axis always remains."""
    return written(out, data)


def _permuting(order_of: Callable[[Params, int], Sequence[int]]) -> Any:
    def infer(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
        data, out = inputs[0], outputs[0]
        if data is not None:
            outputs = [tuple(data[axis] for axis in order_of(params, len(data)))]
        if out is not None:
            inputs = [tuple(out[axis] for axis in _inverse(order_of(params, len(out))))]
        return inputs, outputs

    return infer


def _inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=lambda at: order[at] % len(order)))


def _transposed_order(params: Params, rank: int) -> Sequence[int]:
    if params.axes and len(params.axes) != rank:
        raise OpregValueError(f"axes {params.axes} must list all {rank} axes")
    return axes_in(params.axes, rank) or range(rank)[::-1]


@array_op(
    infer_shape=_permuting(_transposed_order),
    gradient=per_input(lambda forward, grad: grad.transpose(axes=_inverse(forward.axes))),
)
def transpose(
    xp: Any,
    data: Data,
    *,
    axes: Annotated[tuple[int, ...], "The old axis at each place; by default all reverse."] = (),
    out: Array,
) -> Array:
    """Reorders the axes."""
    return written(out, data.transpose(axes or None))


def _swapped_order(params: Params, rank: int) -> Sequence[int]:
    first, second = axis_in(params.dim1, rank), axis_in(params.dim2, rank)
    return [{first: second, second: first}.get(axis, axis) for axis in range(rank)]


def _swap_back(forward: Forward, grad: Any) -> Any:
    return grad.swapaxes(forward.dim1, forward.dim2)


@array_op(
    aliases=("swapaxes",), infer_shape=_permuting(_swapped_order), gradient=per_input(_swap_back)
)
def SwapAxis(xp: Any, data: Data, *, dim1: Axis = 0, dim2: Axis = 0, out: Array) -> Array:
    """Exchanges two axes."""
    return written(out, data.swapaxes(dim1, dim2))


@array_op(aliases=("flip",), gradient=per_input(lambda forward, grad: grad.flip(axis=forward.axis)))
def reverse(
    xp: Any, data: Data, *, axis: Annotated[tuple[int, ...], "The axes to reverse."], out: Array
) -> Array:
    """Reverses the order of the elements along some axes."""
    return written(out, xp.flip(data, axes_in(axis, data.ndim)))


Block = Annotated[int, parsers.Int(1), "The side of a square of pixels."]


def _regrouped(data: PartialShape, deeper: int, wider: int) -> PartialShape:
    """The shape of images whose squares of side `deeper` have become squares of side `wider`."""
    factors = [(1, 1), (deeper**2, wider**2), (wider, deeper), (wider, deeper)]
    pairs = list(zip(data, factors, strict=False))
    if len(data) != 4 or any((size or 0) % down for size, (_, down) in pairs):
        raise OpregValueError(f"{describe(data)} are not images in blocks of {deeper * wider}")
    return tuple(size and size * up // down for size, (up, down) in pairs)


@array_op(
    infer_shape=output_shape(lambda p, data: _regrouped(data, 1, p.block_size), partial=True),
    gradient=per_input(lambda forward, grad: grad.space_to_depth(forward.block_size)),
)
def depth_to_space(xp: Any, data: Data, *, block_size: Block, out: Array) -> Array:
    """Spreads the channels of (batch, channel, height, width) over squares of pixels."""
    blocks = data.reshape(len(data), block_size, block_size, out.shape[1], *data.shape[2:])
    return written(out, blocks.transpose(0, 3, 4, 1, 5, 2))


@array_op(
    infer_shape=output_shape(lambda p, data: _regrouped(data, p.block_size, 1), partial=True),
    gradient=per_input(lambda forward, grad: grad.depth_to_space(forward.block_size)),
)
def space_to_depth(xp: Any, data: Data, *, block_size: Block, out: Array) -> Array:
    """Gathers squares of pixels into channels, which undoes depth_to_space."""
    blocks = data.reshape(*data.shape[:2], out.shape[2], block_size, out.shape[3], block_size)
    return written(out, blocks.transpose(0, 3, 5, 1, 2, 4))
