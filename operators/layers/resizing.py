"""Resizes images to any size. Along each axis, that is a product with a sparse matrix."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np

from operators.layers.windows import POSITIVE, widen, with_rank
from opreg import Array, Context, Input, array_op, output_shape, parsers, per_input
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import PartialShape, Shape, Shapes, same_type_except
from opreg.core.params import Params
from opreg.device.context import sparse_module
from opreg.storage import Spec

Images = Annotated[Array, "A batch: (batch, channels, height, width)."]
Side = Annotated[int, parsers.Int(1), "The output's size, in mode 'size' without a scale."]
Scale = Annotated[
    float | None, parsers.Optional(parsers.Float(0, 2**31)), "The factor by which the size grows."
]
Entries = tuple[Any, Any, Any]
"""The values, rows and columns of a matrix from old places to new ones, on the host."""

_FLOATS = same_type_except(1, floats=True)


def _interpolation(places: Any, old: int) -> Entries:
    low = places.astype("int64")
    share, rows = places - low, np.arange(len(places))
    columns = np.concatenate([low, np.minimum(low + 1, old - 1)])
    return np.concatenate([1 - share, share]), np.tile(rows, 2), columns


def _between_corners(old: int, new: int) -> Entries:
    return _interpolation(np.linspace(0, old - 1, new), old)


def _between_centres(old: int, new: int) -> Entries:
    scale = old / new if new > 1 else 0  # As in MXNet, a single sample is the first pixel.
    return _interpolation(np.maximum((np.arange(new) + 0.5) * scale - 0.5, 0), old)


def _averages(old: int, new: int) -> Entries:
    places = np.arange(new)
    starts, stops = places * old // new, -(-(places + 1) * old // new)
    rows = places.repeat(stops - starts)
    return 1 / (stops - starts)[rows], rows, np.concatenate([*map(np.arange, starts, stops)])


_METHODS: dict[str, Callable[[int, int], Entries]] = {
    "corners": _between_corners,
    "centres": _between_centres,
    "averages": _averages,
}


def _resample(
    xp: Any, ctx: Context, data: Array, sizes: Shape, method: str, *, adjoint: bool = False
) -> Array:
    data = widen(data)
    if not (data.size and all(sizes)):
        return xp.zeros((*data.shape[:2], *sizes), data.dtype)
    # Walking the last axis needs a transposed copy, so do that where the images are smaller.
    for axis in (3, 2) if sizes[0] > data.shape[2] else (2, 3):
        lines, size = data.swapaxes(0, axis), sizes[axis - 2]
        if adjoint:
            values, columns, rows = map(xp.asarray, _METHODS[method](size, len(lines)))
        else:
            values, rows, columns = map(xp.asarray, _METHODS[method](len(lines), size))
        entries = (values.astype(data.dtype), (rows, columns))
        matrix = sparse_module(ctx).csr_matrix(entries, shape=(size, len(lines)))
        product = matrix @ lines.reshape(len(lines), -1)
        data = product.reshape(size, *lines.shape[1:]).swapaxes(0, axis)
    return data


def _new_size(params: Params, size: int, side: int, scale: float | None) -> int:
    if params.mode.startswith("to_"):
        _, parity, direction = params.mode.split("_")
        return size if size % 2 == (parity == "odd") else size + (1 if direction == "up" else -1)
    if scale is None:
        return side
    odd = params.mode == "odd_scale" and size % 2
    return int(np.float32(scale) * np.float32(size - odd)) + odd  # MXNet rounds in float32.


def _check_scales(params: Params) -> None:
    if params.mode == "odd_scale" and None in (params.scale_height, params.scale_width):
        raise OpregValueError("mode 'odd_scale' needs scale_height and scale_width")


def _resized_shape(params: Params, data: PartialShape, like: Any = None) -> PartialShape:
    batch, channels, height, width = with_rank(data, 4)
    if like is not None:
        return batch, channels, *with_rank(like, 4, "like")[2:]
    axes = (height, params.height, params.scale_height), (width, params.width, params.scale_width)
    sizes = (None if n is None else _new_size(params, n, side, scale) for n, side, scale in axes)
    return batch, channels, *sizes


def _bilinear_gradient(forward: Forward, grad: Any) -> Any:
    method = "corners" if forward.align_corners else "centres"
    return forward.ops._backward_resize(grad, forward.data, method=method)


@array_op(
    "_contrib_BilinearResize2D",
    check=_check_scales,
    infer_shape=output_shape(_resized_shape, partial=True),
    infer_type=_FLOATS,
    gradient=per_input(_bilinear_gradient),
)
def bilinear_resize(
    xp: Any,
    data: Images,
    like: Annotated[
        Spec,
        Input(shape_only=True, when=lambda params: params.mode == "like"),
        "Gives the output's height and width.",
    ],
    *,
    height: Side = 1,
    width: Side = 1,
    scale_height: Scale = None,
    scale_width: Annotated[Scale, "That for the width."] = None,
    mode: Annotated[
        Literal[
            "size", "odd_scale", "like", "to_even_down", "to_even_up", "to_odd_down", "to_odd_up"
        ],
        "What sets the size. 'odd_scale' takes an odd size n to (n - 1) * scale + 1.",
    ] = "size",
    align_corners: Annotated[bool, "Match the corner pixels' centres, not the edges."] = True,
    out: Array,
    ctx: Context,
) -> Array:
    """Resizes images by bilinear interpolation."""
    return _resample(xp, ctx, data, out.shape[2:], "corners" if align_corners else "centres")


def _averaged_shape(params: Params, data: PartialShape) -> PartialShape:
    if len(params.output_size) > 2:
        raise OpregValueError(f"output_size must have 2 sizes at most, not {params.output_size}")
    return *with_rank(data, 4)[:2], *((params.output_size or (1,)) * 2)[:2]


def _average_gradient(forward: Forward, grad: Any) -> Any:
    return forward.ops._backward_resize(grad, forward.data, method="averages")


@array_op(
    "_contrib_AdaptiveAvgPooling2D",
    infer_shape=output_shape(_averaged_shape, partial=True),
    infer_type=_FLOATS,
    gradient=per_input(_average_gradient),
)
def adaptive_average(
    xp: Any,
    data: Images,
    *,
    output_size: Annotated[tuple[int, ...], POSITIVE, "One size or two; 1 if left out."] = (),
    out: Array,
    ctx: Context,
) -> Array:
    """Average pooling, with the windows that give the size asked for."""
    return _resample(xp, ctx, data, out.shape[2:], "averages")


def _infer_backward(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    data = with_rank(inputs[1], 4)
    return [(*data[:2], None, None), data], [data]


@array_op(infer_shape=_infer_backward, infer_type=_FLOATS, gradient=None)
def _backward_resize(
    xp: Any,
    grad: Annotated[Array, "The gradient of the output."],
    data: Annotated[Spec, Input(shape_only=True), "What was resized."],
    *,
    method: Annotated[str, parsers.Choice(*_METHODS), "How it was resized."],
    ctx: Context,
) -> Array:
    """The gradient of a resizing."""
    return _resample(xp, ctx, grad, data.shape[2:], method, adjoint=True)
