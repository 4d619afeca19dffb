"""Joins arrays, and splits them."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any

from operators.tensor.common import Axis, Data, Head, Like, axis_in, resized
from operators.tensor.reshaping import inserted
from opreg import Array, array_op, output_shape, parsers
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import PartialShape, Shapes, common_shape, describe, size_of
from opreg.core.params import Params
from opreg.storage import Csr

Parts = Annotated[Array, "The arrays to join."]
SqueezeAxis = Annotated[bool, "Drop the axis, along which each part must have size 1."]


def numbered(count: int) -> list[str]:
    return [f"output{number}" for number in range(count)]


def _listed(result: Any, count: int) -> list[Any]:
    """The outputs of an op, which a front gives bare if there is just one."""
    return [result] if count == 1 else list(result)


def _concat_shape(params: Params, parts: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    every, axis = [*parts, outputs[0]], params.dim
    frame = common_shape([resized(shape, axis, None) for shape in every if shape is not None])
    if frame is None:
        return parts, outputs
    *sizes, total = (None if shape is None else shape[axis] for shape in every)
    known = sum(size for size in sizes if size is not None)
    if None not in sizes:
        total = known
    elif sizes.count(None) == 1 and total is not None and total >= known:
        sizes[sizes.index(None)] = total - known
    return [resized(frame, axis, size) for size in sizes], [resized(frame, axis, total)]


def _concat_storage(params: Params, stypes: Sequence[str]) -> list[str] | None:
    return ["csr"] if set(stypes) == {"csr"} and params.dim in (0, -2) else None


def _stacked_rows(xp: Any, *parts: Csr) -> Csr:
    before = itertools.accumulate((len(part.values) for part in parts), initial=0)
    ends = [part.indptr[1:] + count for part, count in zip(parts, before, strict=False)]
    indptr = xp.concatenate([parts[0].indptr[:1], *ends])
    values = xp.concatenate([part.values for part in parts])
    columns = xp.concatenate([part.columns for part in parts])
    return Csr(values, columns, indptr, (len(indptr) - 1, parts[0].spec.shape[1]))


def _concat_gradient(forward: Forward, grad: Any) -> list[Any]:
    return _listed(forward.ops._unconcat(grad, *forward.inputs, **forward.params), forward.num_args)


@array_op(
    aliases=("concat",),
    infer_shape=_concat_shape,
    infer_storage=_concat_storage,
    sparse=_stacked_rows,
    gradient=_concat_gradient,
)
def Concat(xp: Any, *data: Parts, dim: Axis = 1, out: Array) -> Array:
    """Joins arrays along an axis that they have. Along axis 0, csr stays csr."""
    xp.concatenate(data, dim, out=out)
    return out


def _cut(array: Array, axis: int, sizes: Sequence[int]) -> list[Array]:
    before = (slice(None),) * axis_in(axis, array.ndim)
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [array[(*before, slice(*pair))] for pair in bounds]


def _unconcat_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    parts, whole = _concat_shape(params, inputs[1:], inputs[:1])
    return [*whole, *parts], parts


def _concat_again(forward: Forward, *grads: Any) -> list[Any]:
    return [forward.ops.Concat(*grads, dim=forward.dim), *[None] * len(grads)]


@array_op(
    outputs=lambda params: numbered(params.num_args),
    count_inputs=lambda count: {"num_args": count - 1},
    infer_shape=_unconcat_shape,
    gradient=_concat_again,
)
def _unconcat(xp: Any, grad: Head, *likes: Like, dim: Axis = 1) -> list[Array]:
    """The gradient of Concat: grad, cut into the shapes that were joined."""
    return _cut(grad, dim, [like.shape[dim] for like in likes])


def _stack_shape(params: Params, parts: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    whole = outputs[0]
    part = common_shape([*parts, None if whole is None else resized(whole, params.axis)])
    return [part] * len(parts), [None if part is None else inserted(part, params.axis, len(parts))]


def _stack_gradient(forward: Forward, grad: Any) -> list[Any]:
    return _listed(grad.split(forward.num_args, forward.axis, True), forward.num_args)


@array_op(infer_shape=_stack_shape, gradient=_stack_gradient)
def stack(xp: Any, *data: Parts, axis: Axis = 0, out: Array) -> Array:
    """Joins arrays of one shape along a new axis."""
    xp.concatenate([xp.expand_dims(part, axis) for part in data], axis, out=out)
    return out


def _part_shape(params: Params, whole: PartialShape) -> PartialShape:
    size, count = whole[axis_in(params.axis, len(whole))], params.num_outputs
    if size is not None and (size != count if params.squeeze_axis else size % count):
        parts = f"{count} parts of size 1" if params.squeeze_axis else f"{count} equal parts"
        raise OpregValueError(f"axis {params.axis} of {describe(whole)} does not make {parts}")
    return resized(whole, params.axis, *([] if params.squeeze_axis else [size and size // count]))


def _split_shape(params: Params, inputs: Shapes, parts: Shapes) -> tuple[Shapes, Shapes]:
    whole, axis, count = inputs[0], params.axis, params.num_outputs
    part = common_shape([None if whole is None else _part_shape(params, whole), *parts])
    if part is None:
        return inputs, parts
    if params.squeeze_axis:
        return [inserted(part, axis, count)], [part] * count
    size = size_of((part[axis_in(axis, len(part))], count))
    return [resized(part, axis, size)], [part] * count


def _split_gradient(forward: Forward, *grads: Any) -> list[Any]:
    if forward.squeeze_axis:
        return [forward.ops.stack(*grads, axis=forward.axis)]
    return [forward.ops.Concat(*grads, dim=forward.axis)]


@array_op(
    aliases=("split",),
    outputs=lambda params: numbered(params.num_outputs),
    infer_shape=_split_shape,
    gradient=_split_gradient,
)
def SliceChannel(
    xp: Any,
    data: Data,
    *,
    num_outputs: Annotated[int, parsers.Int(1, 100_000), "The number of parts."],
    axis: Axis = 1,
    squeeze_axis: SqueezeAxis = False,
) -> list[Array]:
    """Splits data into equal parts along an axis."""
    parts = _cut(data, axis, [data.shape[axis] // num_outputs] * num_outputs)
    return [part.squeeze(axis) for part in parts] if squeeze_axis else parts


def _ranges(params: Params, size: int | None) -> list[tuple[int | None, int | None]]:
    """The bounds of _split_v2's parts along an axis of some size."""
    starts = params.indices
    if params.sections:
        starts = [at * (size or 0) // params.sections for at in range(params.sections)]
    return list(itertools.pairwise([*starts, None]))


def _uneven_shapes(params: Params, whole: PartialShape) -> list[PartialShape]:
    size = whole[axis_in(params.axis, len(whole))]
    sizes = [size and len(range(size)[slice(*bounds)]) for bounds in _ranges(params, size)]
    if not params.squeeze_axis:
        return [resized(whole, params.axis, each) for each in sizes]
    if set(sizes) - {1, None}:
        raise OpregValueError(f"only parts of size 1 can be squeezed, not those of sizes {sizes}")
    return [resized(whole, params.axis) or (1,)] * len(sizes)


def _split_v2_shape(params: Params, inputs: Shapes, parts: Shapes) -> tuple[Shapes, Shapes]:
    if params.sections:
        return _split_shape(Params({**params, "num_outputs": params.sections}), inputs, parts)
    if not params.squeeze_axis:  # The other axes are those of any part.
        others = [resized(part, params.axis, None) for part in parts if part is not None]
        inputs = [common_shape([*inputs, *others])]
    return output_shape(_uneven_shapes, partial=True)(params, inputs, parts)


def _uneven_gradient(forward: Forward, *grads: Any) -> list[Any]:
    if forward.sections:
        return _split_gradient(forward, *grads)
    ops, data, axis = forward.ops, forward.data, forward.axis
    spread = [
        ops._unslice(
            grad.reshape_like(data.slice_axis(axis, start, end)), data, (start,), (end,), axis=axis
        )
        for grad, (start, end) in zip(grads, _ranges(forward.params, None), strict=True)
    ]
    return [ops.add_n(*spread)]


def _check_cuts(params: Params) -> None:
    if not (params.sections or params.indices):
        raise OpregValueError("give indices, or at least one section")


@array_op(
    outputs=lambda params: numbered(params.sections or len(params.indices)),
    check=_check_cuts,
    infer_shape=_split_v2_shape,
    gradient=_uneven_gradient,
)
def _split_v2(
    xp: Any,
    data: Data,
    *,
    indices: Annotated[tuple[int, ...], "Where each part starts."],
    axis: Axis = 1,
    squeeze_axis: SqueezeAxis = False,
    sections: Annotated[int, parsers.Int(0, 100_000), "If not 0: so many equal parts."] = 0,
) -> list[Array]:
    """The op behind split_v2."""
    before = (slice(None),) * axis_in(axis, data.ndim)
    bounds = _ranges(Params({"indices": indices, "sections": sections}), data.shape[axis])
    parts = [data[(*before, slice(*pair))] for pair in bounds]
    return (
        [p.squeeze(axis) for p in parts] if squeeze_axis and (sections or data.ndim > 1) else parts
    )
