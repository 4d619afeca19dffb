"""Takes a range of indices along each axis, as Python's slices do. The result is a copy."""

from collections.abc import Sequence
from typing import Annotated, Any

from operators.tensor.common import (
    Axis,
    Data,
    Head,
    Like,
    axes_in,
    axis_in,
    shape_of_input,
    written,
)
from opreg import Array, array_op, output_shape, per_input
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import PartialShape, describe, same_type_except
from opreg.core.params import Params
from opreg.storage import Csr

Bounds = tuple[int | None, ...]
Begin = Annotated[Bounds, "The first index along each of the first axes."]
End = Annotated[Bounds, "The index at which to stop, which is left out."]
Steps = Annotated[Bounds, "The distance between indices, by default 1. It may be negative."]


def _key(rank: int, begin: Bounds, end: Bounds, step: Bounds = (), axis: int = 0) -> Any:
    """One slice for each axis. The bounds apply from `axis` on."""
    first = axis_in(axis, rank) if begin else 0
    if len(begin) != len(end) or len(step) not in (0, len(begin)) or first + len(begin) > rank:
        raise OpregValueError(f"begin {begin}, end {end} and step {step} do not fit {rank} axes")
    if 0 in step:
        raise OpregValueError("a step must not be 0")
    given = list(map(slice, begin, end, step or [None] * len(begin)))
    return (*[slice(None)] * first, *given, *[slice(None)] * (rank - first - len(given)))


def _sliced(shape: PartialShape, *bounds: Any) -> PartialShape:
    pairs = zip(shape, _key(len(shape), *bounds), strict=True)
    return tuple(None if size is None else len(range(size)[part]) for size, part in pairs)


def _slice_storage(params: Params, stypes: Sequence[str]) -> list[str] | None:
    return ["csr"] if stypes[0] == "csr" and set(params.step) <= {1, None} else None


def _csr_block(xp: Any, data: Csr, *, begin: Bounds, end: Bounds) -> Csr:
    pairs = zip(data.spec.shape, _key(2, begin, end), strict=True)
    rows, columns = (range(size)[part] for size, part in pairs)
    indptr = data.indptr[rows.start : rows.start + len(rows) + 1]
    stored = slice(int(indptr[0]), int(indptr[-1]))
    shifted = data.columns[stored] - columns.start
    kept = xp.flatnonzero((shifted >= 0) & (shifted < len(columns)))
    indptr = xp.searchsorted(kept, indptr - stored.start)
    return Csr(data.values[stored][kept], shifted[kept], indptr, (len(rows), len(columns)))


@array_op(
    "slice",
    aliases=("crop",),
    infer_shape=output_shape(lambda p, data: _sliced(data, p.begin, p.end, p.step), partial=True),
    infer_storage=_slice_storage,
    sparse=_csr_block,
    gradient=per_input(lambda f, grad: f.ops._unslice(grad, f.data, **f.params)),
)
def slice_(xp: Any, data: Data, *, begin: Begin, end: End, step: Steps = (), out: Array) -> Array:
    """data[begin[0]:end[0]:step[0], ...]. Without steps, csr stays csr."""
    return written(out, data[(*_key(data.ndim, begin, end, step), ...)])


def _axis_gradient(forward: Forward, grad: Any) -> Any:
    bounds = {"begin": (forward.begin,), "end": (forward.end,)}
    return forward.ops._unslice(grad, forward.data, axis=forward.axis, **bounds)


@array_op(
    infer_shape=output_shape(
        lambda p, data: _sliced(data, (p.begin,), (p.end,), (), p.axis), partial=True
    ),
    gradient=per_input(_axis_gradient),
)
def slice_axis(
    xp: Any,
    data: Data,
    *,
    axis: Axis,
    begin: Annotated[int, "The first index."],
    end: Annotated[int | None, "The index at which to stop; None goes to the end."],
    out: Array,
) -> Array:
    """A range along one axis."""
    return written(out, data[_key(data.ndim, (begin,), (end,), (), axis)])


def _corner(shape: Sequence[int]) -> Any:
    return (*map(slice, shape), ...)


def _like_shape(params: Params, data: PartialShape, like: PartialShape) -> PartialShape:
    axes = axes_in(params.axes, len(data)) or range(len(data))
    pairs = [(data[at], like[at]) for at in axes if at < len(like)]
    if len(pairs) < len(axes) or any(own is not None and own < (cut or 0) for own, cut in pairs):
        raise OpregValueError(f"{describe(data)} cannot be cut down to {describe(like)}")
    return tuple(like[at] if at in axes else size for at, size in enumerate(data))


@array_op(
    infer_shape=output_shape(_like_shape, partial=True),
    infer_type=same_type_except(1),
    gradient=per_input(lambda f, grad: f.ops._unslice(grad, f.data, begin=(), end=())),
)
def slice_like(
    xp: Any,
    data: Data,
    shape_like: Like,
    *,
    axes: Annotated[tuple[int, ...], "The axes to cut; by default all."] = (),
    out: Array,
) -> Array:
    """The leading part of data, with the sizes of another array."""
    return written(out, data[_corner(out.shape)])


def _slice_again(forward: Forward, grad: Any) -> Any:
    if forward.axis:
        part = grad.slice_axis(forward.axis, forward.begin[0], forward.end[0])
    else:
        part = grad.slice(forward.begin, forward.end, forward.step)
    return part.slice_like(forward.grad)


@array_op(infer_shape=shape_of_input(1), gradient=per_input(_slice_again))
def _unslice(
    xp: Any,
    grad: Head,
    like: Like,
    *,
    begin: Begin,
    end: End,
    step: Steps = (),
    axis: Annotated[int, "The axis of slice_axis."] = 0,
    out: Array,
) -> Array:
    """The gradient of a slice: zeros, with grad at the start of the range."""
    if axis and (len(begin) != 1 or step):
        raise OpregValueError("with an axis, give one pair of bounds and no step")
    part = out[(*_key(out.ndim, begin, end, step, axis), ...)]
    if part.ndim != grad.ndim or part[_corner(grad.shape)].shape != grad.shape:
        raise OpregValueError(f"grad {grad.shape} does not fit in a slice of shape {part.shape}")
    out[...] = 0
    part[_corner(grad.shape)] = grad
    return out
