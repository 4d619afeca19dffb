"""Pad and Crop, which add and remove borders."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from operators.layers.windows import NATURAL, widen, with_rank
from opreg import Array, Input, array_op, get_op, output_shape, parsers, per_input
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import PartialShape, Shape, Shapes, same_type_except
from opreg.core.params import Params
from opreg.storage import Spec

Grad = Annotated[Array, "The gradient of the output."]


def _pairs(pad_width: Shape) -> list[tuple[int, int]]:
    return list(zip(pad_width[::2], pad_width[1::2], strict=True))


def _check_pairs(params: Params) -> None:
    if len(params.pad_width) % 2 or not params.pad_width:
        raise OpregValueError(f"pad_width must have two numbers for each axis: {params.pad_width}")


def _padded_shape(params: Params, data: PartialShape, sign: int = 1) -> PartialShape:
    pairs, sizes = _pairs(params.pad_width), []
    for size, pair in zip(with_rank(data, len(pairs)), pairs, strict=True):
        sizes.append(None if size is None else size + sign * sum(pair))
        inner = size if sign > 0 else sizes[-1]
        least = {"constant": 0, "edge": 1, "reflect": max(pair) + 1}[params.mode] * any(pair)
        if inner is not None and inner < least:
            raise OpregValueError(f"mode {params.mode!r} cannot pad a size of {inner} by {pair}")
    return tuple(sizes)


def _borders(size: int, before: int, after: int, mode: str) -> list[tuple[int, int]]:
    """Each place in the borders of a padded axis, and the place on it that is copied there."""
    first, last, mirror = before, before + size - 1, mode == "reflect"
    return [
        *((first - step, first + step * mirror) for step in range(1, before + 1)),
        *((last + step, last - step * mirror) for step in range(1, after + 1)),
    ]


def _pad_gradient(forward: Forward, grad: Any) -> Any:
    return forward.ops._backward_Pad(grad, **forward.params)


@array_op(
    aliases=("pad",),
    check=_check_pairs,
    infer_shape=output_shape(_padded_shape, partial=True),
    gradient=per_input(_pad_gradient),
)
def Pad(
    xp: Any,
    data: Annotated[Array, "What is padded."],
    *,
    mode: Annotated[
        Literal["constant", "edge", "reflect"],
        "What fills the border: a constant, the nearest value, or a mirror image about that.",
    ],
    pad_width: Annotated[tuple[int, ...], NATURAL, "The widths before and after each axis."],
    constant_value: Annotated[float, "The value for mode 'constant'."] = 0.0,
) -> Array:
    """Adds borders. MXNet allows them only after the first two axes, of four or five."""
    if mode != "constant":
        return xp.pad(data, _pairs(pad_width), mode)
    if data.dtype.kind in "iu" and not abs(constant_value) <= xp.iinfo(data.dtype).max + 1:
        raise OpregValueError(f"{data.dtype} cannot hold the constant_value {constant_value}")
    value = xp.asarray(constant_value).astype(data.dtype)
    axes = list(zip(data.shape, _pairs(pad_width), strict=True))
    out = xp.empty([size + sum(pair) for size, pair in axes], data.dtype)
    out[...] = value
    out[*(slice(before, before + size) for size, (before, _) in axes)] = data
    return out


@array_op(
    params=get_op("Pad").params,
    check=_check_pairs,
    infer_shape=output_shape(lambda params, grad: _padded_shape(params, grad, -1), partial=True),
    gradient=None,
)
def _backward_Pad(xp: Any, grad: Grad, *, mode: str, pad_width: Shape) -> Array:
    """The gradient of Pad: each border is added to what it was copied from."""
    total = widen(grad).copy()
    for axis, (before, after) in enumerate(_pairs(pad_width)):
        lines, size = total.swapaxes(0, axis), total.shape[axis] - before - after
        if mode != "constant":
            for border, source in _borders(size, before, after, mode):
                lines[source] += lines[border]
        total = lines[before : before + size].swapaxes(0, axis)
    return total


Pair = Annotated[tuple[int, ...], NATURAL]
Offset = Annotated[Pair, "The top and left of the window."]
Centred = Annotated[bool, "Take the window from the middle, whatever offset says."]
_IMAGES = "A batch: (batch, channels, height, width)."


def _check_window(params: Params) -> None:
    for name in ("offset", "h_w"):
        if len(params.get(name, (0, 0))) != 2:
            raise OpregValueError(f"{name} must have 2 numbers, not {params[name]}")
    if params.get("num_args") == 1 and 0 in params.h_w:
        raise OpregValueError("give either h_w or a second array")


def _window(whole: Sequence[int], part: Sequence[int], offset: Shape, centred: bool) -> list[slice]:
    axes = list(zip(whole, part, offset, strict=True))
    starts = [max(0, size - kept) // 2 if centred else start for size, kept, start in axes]
    if any(start + kept > size for start, (size, kept, _) in zip(starts, axes, strict=True)):
        raise OpregValueError(f"a window of {part} at {tuple(starts)} does not fit in {whole}")
    return [slice(start, start + kept) for start, kept in zip(starts, part, strict=True)]


def _infer_crop(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    shapes: list[Any] = [with_rank(shape, 4) for shape in inputs]
    whole, part = shapes[0][2:], shapes[1][2:] if len(shapes) == 2 else params.h_w
    if None not in (*whole, *part):
        _window(whole, part, params.offset, params.center_crop)
    return shapes, [(*shapes[0][:2], *part)]


def _crop_gradient(forward: Forward, grad: Any) -> Any:
    where = {"offset": forward.offset, "center_crop": forward.center_crop}
    return forward.ops._backward_Crop(grad, forward.inputs[0], **where)


def _crop_inputs(params: Params) -> list[Input]:
    if params.num_args == 1:
        return [Input("data", _IMAGES)]
    return [Input("arg0", _IMAGES), Input("arg1", "Gives the window's size.", shape_only=True)]


@array_op(
    check=_check_window,
    list_inputs=_crop_inputs,
    infer_shape=_infer_crop,
    infer_type=same_type_except(1),
    gradient=per_input(_crop_gradient),
)
def Crop(
    xp: Any,
    *data: Annotated[Array, "A batch of images, and perhaps another whose size is wanted."],
    num_args: Annotated[int, parsers.Int(1, 2), "The number of inputs."],
    offset: Offset = (0, 0),
    h_w: Annotated[Pair, "The window's height and width, if there is one input."] = (0, 0),
    center_crop: Centred = False,
) -> Array:
    """A window of each image."""
    part = data[1].shape[2:] if num_args == 2 else h_w
    return data[0][:, :, *_window(data[0].shape[2:], part, offset, center_crop)]


def _infer_uncrop(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    (data, _), grad = _infer_crop(params, inputs[::-1], outputs)
    return [*grad, data], [data]


@array_op(
    check=_check_window, infer_shape=_infer_uncrop, infer_type=same_type_except(1), gradient=None
)
def _backward_Crop(
    xp: Any,
    grad: Grad,
    data: Annotated[Spec, Input(shape_only=True), "What was cropped."],
    *,
    offset: Offset = (0, 0),
    center_crop: Centred = False,
) -> Array:
    """The gradient of Crop."""
    total = xp.zeros(data.shape, grad.dtype)
    total[:, :, *_window(data.shape[2:], grad.shape[2:], offset, center_crop)] = grad
    return total
