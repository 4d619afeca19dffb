"""What the normalizations that subtract a mean share.

Each sees its data as (outer, channels, inner), has a gamma and a beta for each channel, and takes
its statistics over some of those three axes.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from operators.layers.windows import widen
from opreg import Array, Input, Tensor, array_op, parsers
from opreg.core.dtypes import widened
from opreg.core.errors import OpregValueError
from opreg.core.inference import PartialShape, Shapes, Types, describe
from opreg.core.params import Params
from opreg.kernel import row_mean
from opreg.rules.along import along

Gamma = Annotated[Array, "The scale of each channel."]
Beta = Annotated[Array, "The shift of each channel."]
ShowStatistics = Annotated[bool, "Also give the statistics."]

_OF_STATISTICS = Input(when=lambda params: params.with_statistics)


def channel_axis(shape: PartialShape, axis: int) -> int:
    if not -len(shape) <= axis < len(shape):
        raise OpregValueError(f"data of shape {describe(shape)} has no axis {axis}")
    return axis % len(shape)


def channel_count(shape: PartialShape, axis: int, groups: int | None = None) -> int | None:
    """The length of gamma and beta."""
    size = shape[channel_axis(shape, axis)]
    if groups and size and size % groups:
        raise OpregValueError(f"num_groups={groups} does not divide the {size} channels of data")
    return groups or size


def blocked(data: Array, axis: int, groups: int | None = None) -> Array:
    """The data as (outer, channels, inner), in the type that it is computed in."""
    axis %= data.ndim
    channels = groups or data.shape[axis]
    inner = math.prod(data.shape[axis:]) // (channels or 1)
    return widen(data).reshape(math.prod(data.shape[:axis]), channels, inner)


def per_channel(vector: Array) -> Array:
    return widen(vector).reshape(1, len(vector), 1)


def mean_over(values: Array, axes: Sequence[int]) -> Array:
    """Unlike NumPy's mean, it takes empty arrays without a warning."""
    count = math.prod(values.shape[axis] for axis in axes)
    return values.sum(axis=tuple(set(axes)), keepdims=True) / max(count, 1)


def centre(block: Array, axes: Sequence[int]) -> tuple[Array, Array, Array]:
    """The block less its mean; the mean; the biased variance."""
    mean = mean_over(block, axes)
    centred = block - mean
    return centred, mean, mean_over(centred * centred, axes)


def statistics_heads(mean_grad: Any, factor_grad: Any) -> dict[str, Any]:
    """The keywords of _backward_normalization for an op whose statistics are outputs."""
    return {"mean_grad": mean_grad, "factor_grad": factor_grad, "with_statistics": True}


def _statistics_shape(params: Params, data: PartialShape) -> list[int | None]:
    axis = channel_axis(data, params.axis)
    channels = channel_count(data, axis, params.num_groups)
    kept = [data[:axis], (channels,), data[axis + 1 :]]
    return [size for at, sizes in enumerate(kept) if at not in params.over for size in sizes]


def _infer_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    data = inputs[1]
    if data is None:
        return inputs, outputs
    vector = (channel_count(data, params.axis, params.num_groups),)
    for shape in inputs[3:]:
        sizes: list[Any] = [_statistics_shape(params, data), [None] if shape is None else shape]
        if None not in (*sizes[0], *sizes[1]) and math.prod(sizes[0]) != math.prod(sizes[1]):
            raise OpregValueError(f"statistics of shape {shape} do not suit data of shape {data}")
    return [data, data, vector, *inputs[3:]], [data, vector, vector]


def _infer_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    data, gamma = inputs[1:3]
    if data is not None and widened(data).kind != "f":
        raise OpregValueError(f"needs floats, not {data}")
    return [data, data, *[gamma] * (len(inputs) - 2)], [data, gamma, gamma]


def _through_statistics(
    x: Tensor, grad: Tensor, gamma: Tensor, mean: Tensor, factor: Tensor
) -> Tensor:
    """The gradient of x, whose statistics are those of its rows."""
    normalized, scaled = (x - mean) * factor, grad * gamma
    return (scaled - row_mean(scaled) - normalized * row_mean(scaled * normalized)) * factor


@array_op(
    outputs=("data", "gamma", "beta"),
    infer_shape=_infer_shape,
    infer_type=_infer_type,
    gradient=None,
)
def _backward_normalization(
    xp: Any,
    grad: Annotated[Array, "The gradient of the output."],
    data: Annotated[Array, "What was normalized."],
    gamma: Gamma,
    mean: Annotated[Array, "What was subtracted."],
    factor: Annotated[Array, "The inverse of the standard deviation."],
    mean_grad: Annotated[Array, _OF_STATISTICS, "The gradient of mean, where that is an output."],
    factor_grad: Annotated[Array, _OF_STATISTICS, "The gradient of factor."],
    *,
    axis: Annotated[int, "The axis of the channels."] = 1,
    num_groups: Annotated[int | None, parsers.Optional(parsers.Int(1)), "Joins channels."] = None,
    over: Annotated[
        tuple[int, ...],
        parsers.Tuple(parsers.Int(0, 2)),
        "Which of (outer, channels, inner) the statistics are over.",
    ],
    frozen: Annotated[bool, "The statistics do not depend on data."] = False,
    frozen_for_inference: Annotated[bool, "They depend on data only in training."] = False,
    is_train: Annotated[bool, "Whether the forward pass was for training."] = False,
    with_statistics: Annotated[bool, "The statistics have gradients of their own."] = False,
) -> tuple[Array, Array, Array]:
    """The gradients of data, gamma and beta."""
    block, grad = blocked(data, axis, num_groups), blocked(grad, axis, num_groups)
    shape = [1 if at in over else size for at, size in enumerate(block.shape)]
    mean, factor = widen(mean).reshape(shape), widen(factor).reshape(shape)
    normalized, gamma = (block - mean) * factor, per_channel(gamma)
    frozen = frozen or (frozen_for_inference and not is_train)
    sums = ((grad * normalized).sum(axis=(0, 2)), grad.sum(axis=(0, 2)))
    if frozen:
        return (grad * (gamma * factor)).reshape(data.shape), *sums
    count = max(math.prod(block.shape[axis] for axis in over), 1)
    if len(over) == 1:
        (result,) = along(over[0], _through_statistics, [block, grad, gamma, mean, factor])
    else:
        scaled = grad * gamma
        scaled -= mean_over(scaled, over) + normalized * mean_over(scaled * normalized, over)
        result = scaled * factor
    if with_statistics:
        by_mean, by_factor = (widen(x).reshape(shape) / count for x in (mean_grad, factor_grad))
        result += by_mean - by_factor * factor * factor * normalized
    return result.reshape(data.shape), *sums
