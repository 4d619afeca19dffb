"""UpSampling, which enlarges images by a whole factor."""

from typing import Annotated, Any, Literal

from operators.layers.convolution import Geometry, Workspace, filtered
from operators.layers.windows import widen, with_rank
from opreg import Array, Context, Input, array_op, parsers
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import Shapes, same_float_type
from opreg.core.params import Params
from opreg.core.record import MAX_ARITY
from opreg.storage import Spec

Mode = Annotated[Literal["concat", "sum"], "How the enlarged inputs of 'nearest' are joined."]
_IMAGES = "A batch: (batch, channels, height, width)."


def _inputs(params: Params) -> list[Input]:
    if params.sample_type == "bilinear":
        weight = Input("weight", "A filter for each channel.", init='["bilinear", {}]')
        return [Input("data", _IMAGES), weight]
    return [Input("data", _IMAGES, variadic=True)]


def _check(params: Params) -> None:
    if params.sample_type == "bilinear" and not params.num_filter:
        raise OpregValueError("sample_type 'bilinear' needs num_filter, the number of channels")


def _geometry(scale: int, channels: int) -> Geometry:
    """That of the Deconvolution behind 'bilinear'."""
    return Geometry((scale, scale), (), (scale // 2, scale // 2), channels)


def _joined_channels(shapes: list[Any], sizes: list[Any], mode: str) -> int | None:
    """Checks that each input can be enlarged to the output's sizes."""
    for shape in shapes:
        if None not in (*shape[2:], *sizes):
            scale = sizes[0] // (shape[2] or 1)
            if [size * scale for size in shape[2:]] != sizes:
                raise OpregValueError(f"no whole factor enlarges {shape[2:]} to {tuple(sizes)}")
    counts = [shape[1] for shape in shapes]
    return counts[0] if mode == "sum" else None if None in counts else sum(counts)


def _infer_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    shapes, scale = [with_rank(shape, 4) for shape in inputs], params.scale
    batch, sizes = shapes[0][0], [size and size * scale for size in shapes[0][2:]]
    if params.sample_type == "bilinear":
        channels, side = params.num_filter, 2 * scale - scale % 2
        wanted = [(batch, channels, None, None), (channels, 1, side, side)]
    else:
        channels = _joined_channels(shapes, sizes, params.multi_input_mode)
        each = channels if params.multi_input_mode == "sum" else None
        wanted = [(batch, each, None, None)] * len(inputs)
    return wanted, [(batch, channels, *sizes)]


def _gradient(forward: Forward, grad: Any) -> list[Any]:
    ops, inputs = forward.ops, forward.inputs
    if forward.sample_type == "bilinear":
        geometry = _geometry(forward.scale, forward.num_filter)._asdict()
        return [
            ops._backward_convolution(grad, *inputs, of=of, transposed=True, **geometry)
            if needed
            else None
            for of, needed in zip(("data", "weight"), forward.needed, strict=True)
        ]
    # Under "concat", an input's channels come after those of the inputs before it.
    joined = forward.multi_input_mode == "concat"
    return [
        ops._backward_UpSampling(grad, *inputs[0 if joined else at : at + 1]) if needed else None
        for at, needed in enumerate(forward.needed)
    ]


def _enlarged(data: Array, height: int) -> Array:
    scale = height // data.shape[2]
    return data.repeat(scale, axis=3).repeat(scale, axis=2)


@array_op(
    list_inputs=_inputs,
    check=_check,
    infer_shape=_infer_shape,
    infer_type=same_float_type,
    gradient=_gradient,
)
def UpSampling(
    xp: Any,
    *data: Annotated[Array, "Batches of images for 'nearest'; data and weight for 'bilinear'."],
    scale: Annotated[int, parsers.Int(1), "The factor by which the first input grows."],
    num_filter: Annotated[int, parsers.Int(0), "The number of channels, for 'bilinear'."] = 0,
    sample_type: Annotated[Literal["nearest", "bilinear"], "How new values are made."],
    multi_input_mode: Mode = "concat",
    num_args: Annotated[int, parsers.Int(1, MAX_ARITY), "The number of inputs."],
    workspace: Workspace = 512,
    out: Array,
    ctx: Context,
) -> Array:
    """Enlarges images. With 'nearest', further inputs grow to the size that the first does.

    'bilinear' is a Deconvolution of each channel. It interpolates only if its weight says so,
    as that from `init.Bilinear` does.
    """
    if sample_type == "bilinear":
        geometry = _geometry(scale, num_filter)
        return filtered(xp, ctx, (data[0], data[1], None), out, geometry, transposed=True)
    if not out.size:
        return out
    parts = [_enlarged(widen(each), out.shape[2]) for each in data]
    return sum(parts[1:], parts[0]) if multi_input_mode == "sum" else xp.concatenate(parts, axis=1)


def _infer_backward(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    grad, *shapes = (with_rank(shape, 4) for shape in inputs)
    if (_joined_channels(shapes, list(grad[2:]), "concat") or 0) > (grad[1] or 0) and grad[1]:
        raise OpregValueError(f"grad has only {grad[1]} channels")
    return [grad, *((grad[0], *shape[1:]) for shape in shapes)], inputs[-1:]


@array_op(
    count_inputs=lambda count: {"num_args": count - 1},
    infer_shape=_infer_backward,
    infer_type=same_float_type,
    gradient=None,
)
def _backward_UpSampling(
    xp: Any,
    grad: Annotated[Array, "The gradient of the output."],
    *data: Annotated[Spec, Input(shape_only=True), "The inputs up to the one that is wanted."],
) -> Array:
    """The gradient of one input of UpSampling's 'nearest'."""
    batch, channels, height, width = data[-1].shape
    if not (grad.size and data[-1].size):
        return xp.zeros(data[-1].shape, grad.dtype)
    first, scale = sum(each.shape[1] for each in data[:-1]), grad.shape[2] // height
    own = widen(grad[:, first : first + channels])
    return own.reshape(batch, channels, height, scale, width, scale).sum(axis=(3, 5))
