"""Dropout."""

from typing import Annotated, Any, Literal

from operators.layers.standardizing import channel_axis
from opreg import Array, Context, array_op, parsers
from opreg.core.dtypes import widened
from opreg.core.gradient import Forward
from opreg.core.inference import PartialShape, Shapes, common_shape, same_float_type
from opreg.core.params import Params
from opreg.device.randomness import generator


def _mask_shape(shape: PartialShape, axes: tuple[int, ...]) -> PartialShape:
    shared = {channel_axis(shape, axis) for axis in axes}
    return tuple(1 if axis in shared else size for axis, size in enumerate(shape))


def _infer_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    data = common_shape([inputs[0], outputs[0]])
    return [data], [data, None if data is None else _mask_shape(data, params.axes)]


def _gradient(forward: Forward, grad: Any) -> list[Any]:
    return [forward.ops.broadcast_mul(grad, forward.output_at(1))]


@array_op(
    outputs=("output", "mask"),
    visible_outputs=lambda params: 1,
    infer_shape=_infer_shape,
    infer_type=same_float_type,
    gradient=_gradient,
    random=True,
)
def Dropout(
    xp: Any,
    data: Annotated[Array, "The values."],
    *,
    p: Annotated[float, parsers.Float(0, 1), "The chance that a value is dropped."] = 0.5,
    mode: Annotated[Literal["training", "always"], "When values are dropped."] = "training",
    axes: Annotated[tuple[int, ...], "Along these, values are kept or dropped together."] = (),
    cudnn_off: Annotated[bool | None, "A hint for cuDNN, which opreg does not use."] = False,
    is_train: Annotated[bool, "Whether this pass is for training."] = False,
    ctx: Context,
) -> tuple[Array, Array]:
    """Sets values to zero at random, and scales the others by 1 / (1 - p)."""
    shape = _mask_shape(data.shape, axes)
    if not (p and (is_train or mode == "always")):
        return data, xp.ones(shape, data.dtype)
    kept = generator(ctx).random(shape, dtype="float32") >= p
    mask = kept.astype(widened(data.dtype)) * (1 / (1 - p) if p < 1 else 0)
    return data * mask, mask
