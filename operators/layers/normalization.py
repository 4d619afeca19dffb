"""The normalizations that treat each item of a batch on its own."""

import math
from typing import Annotated, Any, Literal

from operators.layers.standardizing import (
    Beta,
    Gamma,
    ShowStatistics,
    blocked,
    channel_axis,
    channel_count,
    per_channel,
    statistics_heads,
)
from operators.layers.windows import widen
from opreg import Array, Epsilon, Tensor, array_op, get_op, parsers
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import PartialShape, Shapes, common_shape, describe, same_float_type
from opreg.core.params import Params
from opreg.kernel import row_mean, row_sum, sqrt
from opreg.rules.along import along

Data = Annotated[Array, "A batch: (batch, channels, ...)."]


def _at_least(shape: PartialShape, rank: int) -> PartialShape:
    if len(shape) < rank:
        raise OpregValueError(f"data must have {rank} axes or more, not shape {describe(shape)}")
    return shape


def _standardized(x: Tensor, gamma: Tensor, beta: Tensor, eps: Tensor) -> tuple[Tensor, ...]:
    """The output, the mean and the standard deviation."""
    mean = row_mean(x)
    deviation = sqrt(row_mean((x - mean) ** 2) + eps)
    return (x - mean) * (1 / deviation) * gamma + beta, mean, deviation


def _standardize(block: Array, gamma: Array, beta: Array, over: int, eps: float) -> list[Array]:
    arrays = block, per_channel(gamma), per_channel(beta)
    return along(over, _standardized, arrays, [eps], statistics=2)


def _unit_length(x: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
    norm = sqrt(row_sum(x * x) + eps)
    return x / norm, norm


def _standardizing(over: int) -> dict[str, Any]:
    """The fields of an op whose statistics are over the channels (1) or the inner axes (2)."""

    def infer_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
        data = common_shape([inputs[0], outputs[0]])
        if data is None:
            return inputs, outputs
        axis = channel_axis(data, params.axis) if over == 1 else 1
        vector = (channel_count(data, axis, params.get("num_groups")),)
        if over == 1:
            statistics = (*data[:axis], 1, *data[axis + 1 :])
        else:
            statistics = (_at_least(data, 3)[0], *vector)
        return [data, vector, vector], [data, statistics, statistics]

    def gradient(forward: Forward, grad: Any, *heads: Any) -> list[Any]:
        view = {name: forward.params[name] for name in {"axis", "num_groups"} & {*forward.params}}
        mean, factor = forward.output_at(1), 1 / forward.output_at(2)
        backward = forward.ops._backward_normalization
        if heads:
            view |= statistics_heads(heads[0], -heads[1] / factor.square())
        return list(backward(grad, forward.data, forward.gamma, mean, factor, over=over, **view))

    return {
        "outputs": ("output", "mean", "std"),
        "visible_outputs": lambda params: 3 if params.get("output_mean_var") else 1,
        "infer_shape": infer_shape,
        "infer_type": same_float_type,
        "gradient": gradient,
    }


@array_op(**_standardizing(over=1))
def LayerNorm(
    xp: Any,
    data: Annotated[Array, "What is normalized."],
    gamma: Gamma,
    beta: Beta,
    *,
    axis: Annotated[int, "The axis of the channels."] = -1,
    eps: Epsilon = 1e-5,
    output_mean_var: ShowStatistics = False,
) -> tuple[Array, Array, Array]:
    """Standardizes along one axis, then scales and shifts each channel."""
    out, mean, deviation = _standardize(blocked(data, axis), gamma, beta, 1, eps)
    kept = list(data.shape)
    kept[axis] = 1
    return out.reshape(data.shape), mean.reshape(kept), deviation.reshape(kept)


@array_op(**_standardizing(over=2))
def GroupNorm(
    xp: Any,
    data: Data,
    gamma: Annotated[Array, "The scale of each group, as in MXNet 1.9."],
    beta: Annotated[Array, "The shift of each group."],
    *,
    num_groups: Annotated[int, parsers.Int(1), "How many groups the channels form."] = 1,
    eps: Epsilon = 1e-5,
    output_mean_var: ShowStatistics = False,
) -> tuple[Array, Array, Array]:
    """Standardizes each group of channels of each item, then scales and shifts it."""
    out, mean, deviation = _standardize(blocked(data, 1, num_groups), gamma, beta, 2, eps)
    return out.reshape(data.shape), mean[..., 0], deviation[..., 0]


@array_op(**_standardizing(over=2))
def InstanceNorm(
    xp: Any, data: Data, gamma: Gamma, beta: Beta, *, eps: Epsilon = 1e-3
) -> tuple[Array, Array, Array]:
    """Standardizes each channel of each item, then scales and shifts it."""
    return GroupNorm(xp, data, gamma, beta, num_groups=data.shape[1], eps=eps)


def _norm_axes(mode: str, rank: int) -> tuple[int, ...]:
    return (1,) if mode == "channel" else tuple(range(1 if mode == "instance" else 2, rank))


def _infer_norm(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    data = common_shape([inputs[0], outputs[0]])
    if data is None:
        return inputs, outputs
    _at_least(data, {"instance": 1, "channel": 2, "spatial": 3}[params.mode])
    axes = _norm_axes(params.mode, len(data))
    return [data], [data, tuple(1 if at in axes else size for at, size in enumerate(data))]


def _norm_gradient(forward: Forward, grad: Any) -> list[Any]:
    ops, out = forward.ops, forward.output
    axes = {"instance": (0,), "channel": (1,), "spatial": (0, 1)}[forward.mode]
    along = ops.sum(grad * out, axis=axes, exclude=forward.mode != "channel", keepdims=True)
    return [ops.broadcast_div(grad - ops.broadcast_mul(out, along), forward.output_at(1))]


@array_op(
    outputs=("output", "norm"),
    visible_outputs=lambda params: 1,
    infer_shape=_infer_norm,
    infer_type=same_float_type,
    gradient=_norm_gradient,
)
def L2Normalization(
    xp: Any,
    data: Data,
    *,
    eps: Epsilon = 1e-10,
    mode: Annotated[
        Literal["instance", "channel", "spatial"],
        "What has length 1: each item, the channels at each place, or each plane.",
    ] = "instance",
) -> tuple[Array, Array]:
    """Divides data by sqrt(sum of squares + eps)."""
    shape, axes = data.shape, _norm_axes(mode, data.ndim)
    first, count = 1 + (mode == "spatial"), len(axes)
    parts = shape[:first], shape[first : first + count], shape[first + count :]
    block = data.reshape([math.prod(part) for part in parts])
    out, norm = along(1, _unit_length, [block], [eps], statistics=1)
    return out.reshape(shape), norm.reshape(*parts[0], *[1] * count, *parts[2])


def _check_window(params: Params) -> None:
    if params.nsize % 2 == 0:
        raise OpregValueError(f"nsize must be odd, not {params.nsize}")


def _infer_alike(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    shape = common_shape([*inputs, *outputs])
    shape = None if shape is None else _at_least(shape, 2)
    return [shape] * len(inputs), [shape] * len(outputs)


def _nearby_mean(values: Array, nsize: int) -> Array:
    total = values.copy()
    for shift in range(1, min(nsize // 2 + 1, values.shape[1])):
        total[:, shift:] += values[:, :-shift]
        total[:, :-shift] += values[:, shift:]
    return total / nsize


def _response_gradient(forward: Forward, grad: Any) -> list[Any]:
    return [forward.ops._backward_LRN(grad, forward.data, **forward.params)]


def _bases(data: Array, alpha: float, knorm: float, nsize: int) -> Array:
    return knorm + alpha * _nearby_mean(data * data, nsize)


_RESPONSE: dict[str, Any] = {
    "check": _check_window,
    "infer_shape": _infer_alike,
    "infer_type": same_float_type,
}


@array_op(gradient=_response_gradient, **_RESPONSE)
def LRN(
    xp: Any,
    data: Data,
    *,
    alpha: Annotated[float, "Scales the mean of the squares."] = 1e-4,
    beta: Annotated[float, "The power of the divisor."] = 0.75,
    knorm: Annotated[float, "Added before the power is taken."] = 2.0,
    nsize: Annotated[int, parsers.Int(1), "How many channels the window holds: an odd number."],
) -> Array:
    """Divides data by (knorm + alpha * mean of the squares in nearby channels) ** beta."""
    data = widen(data)
    return data * _bases(data, alpha, knorm, nsize) ** -beta


@array_op(params=get_op("LRN").params, gradient=None, **_RESPONSE)
def _backward_LRN(
    xp: Any, grad: Annotated[Array, "The gradient of the output."], data: Data, **params: Any
) -> Array:
    """The gradient of LRN."""
    data, alpha, beta, nsize = widen(data), params["alpha"], params["beta"], params["nsize"]
    bases = _bases(data, alpha, params["knorm"], nsize)
    direct = widen(grad) * bases**-beta
    return direct - 2 * alpha * beta * data * _nearby_mean(direct * data / bases, nsize)
