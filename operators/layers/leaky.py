"""The rectifiers that let something through below zero."""

import math
from typing import Annotated, Any, Literal

from operators.tensor.broadcasting import spread_axes
from operators.tensor.common import Data, Head, Like, shape_of_input
from operators.tensor.sums import add_up
from opreg import Context, Input, Tensor, array_op, kernel, per_input
from opreg.core.dtypes import widened
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import Shape, Shapes, common_shape, is_known, same_float_type
from opreg.core.params import Params
from opreg.device.randomness import generator
from opreg.kernel import where
from opreg.rules.sweep import fill
from opreg.storage import Dense

# The fixed point of Klambauer et al. (2017).
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _leaky(x: Tensor, slope: Tensor) -> Tensor:
    return where(x > 0, x, slope * x)


def _elu(x: Tensor, slope: Tensor | float) -> Tensor:
    return where(x > 0, x, slope * kernel.expm1(x))


def _selu(x: Tensor, slope: Tensor) -> Tensor:
    return SELU_SCALE * _elu(x, SELU_ALPHA)


def _gelu(x: Tensor, slope: Tensor) -> Tensor:
    return 0.5 * x * (1 + kernel.erf(x * math.sqrt(0.5)))


def _leaky_slope(grad: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    return where(x > 0, grad, slope * grad)


def _by_channel(gamma: Shape, data: Shape) -> Shape:
    """The shape in which gamma broadcasts: a vector lies along axis 1."""
    return (*gamma, *[1] * (len(data) - 2)) if len(gamma) == 1 else gamma


def _infer_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    data = common_shape([inputs[0], *outputs])
    if params.act_type != "prelu" or data is None:
        return [data, *inputs[1:]], [data] * len(outputs)
    gamma: Any = inputs[1]
    if not is_known(gamma):
        return [data, data[1:2] or data[:1]], [data]
    pairs = zip(_by_channel(gamma, data)[::-1], data[::-1], strict=False)  # type: ignore[arg-type]
    if len(gamma) > len(data) or any(
        size is not None and own not in (1, size) for own, size in pairs
    ):
        raise OpregValueError(f"gamma {gamma} does not match the channels of data {data}")
    return [data, gamma], [data]


def _data_gradient(forward: Forward, grad: Any, *unused: Any) -> Any:
    x, kind = forward.data, forward.act_type
    if kind == "gelu":
        below = 0.5 + 0.5 * forward.ops.erf(x * math.sqrt(0.5))
        return grad * (below + x * (-0.5 * x.square()).exp() / math.sqrt(2 * math.pi))
    if kind == "prelu":
        return forward.ops._prelu_backward(grad, x, forward.gamma)
    if kind == "elu":
        slope = forward.output + forward.slope
    elif kind == "selu":
        slope = forward.output / SELU_SCALE + SELU_ALPHA
    else:
        slope = forward.output_at(1) if kind == "rrelu" else forward.slope
    grad = grad * ((x > 0) + (x <= 0) * slope)
    return grad * SELU_SCALE if kind == "selu" else grad


def _gamma_gradient(forward: Forward, grad: Any) -> Any:
    return forward.ops._sum_by_channel(grad * forward.data.clip(-math.inf, 0), forward.gamma)


Gamma = Annotated[Dense, "For prelu: the slope of each channel, along axis 1."]


@array_op(
    outputs=lambda params: ("output", "mask") if params.act_type == "rrelu" else ("output",),
    infer_shape=_infer_shape,
    infer_type=same_float_type,
    gradient=per_input(_data_gradient, _gamma_gradient),
    random=True,
    on_storage=True,
)
def LeakyReLU(
    xp: Any,
    data: Data,
    gamma: Annotated[
        Gamma,
        Input(when=lambda p: p.act_type == "prelu", init='["constant", {"value": 0.25}]'),
    ],
    *,
    act_type: Annotated[
        Literal["leaky", "prelu", "rrelu", "elu", "selu", "gelu"], "Which function."
    ] = "leaky",
    slope: Annotated[float, "For leaky and elu: the slope just below zero."] = 0.25,
    lower_bound: Annotated[float, "For rrelu: the lowest slope."] = 0.125,
    upper_bound: Annotated[float, "For rrelu: the highest slope."] = 0.334,
    is_train: bool = False,
    ctx: Context,
    out: Dense,
) -> Any:
    """x above zero, and below it:

    leaky  slope * x                elu   slope * (exp(x) - 1)
    prelu  gamma * x                selu  an elu, scaled to keep the variance
    rrelu  x times a random slope   gelu  everywhere, x times the normal distribution at x

    As in MXNet, rrelu gives its slopes as a second output. Outside training, they are midway
    between the bounds.
    """
    shape, dtype = data.spec.shape, data.spec.dtype
    if act_type == "prelu":
        shapes = [shape, _by_channel(gamma.spec.shape, shape)]
        return fill(out, _leaky, [data, gamma], shapes=shapes)
    if act_type == "rrelu":
        shares = generator(ctx).random(shape, widened(dtype)) if is_train else xp.full(shape, 0.5)
        slopes = Dense.copy_of(
            xp.asarray(lower_bound + shares * (upper_bound - lower_bound)), dtype
        )
        return fill(out, _leaky, [data, slopes]), slopes
    rule = {"leaky": _leaky, "elu": _elu, "selu": _selu, "gelu": _gelu}[act_type]
    return fill(out, rule, [data], [slope])


def _backward_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    forwards = Params({"act_type": "prelu"})
    (data, gamma), _ = _infer_shape(forwards, inputs[1:], [common_shape([inputs[0], *outputs])])
    return [data, data, gamma], [data]


@array_op(infer_shape=_backward_shape, gradient=None, on_storage=True)
def _prelu_backward(xp: Any, grad: Head, data: Data, gamma: Gamma, *, out: Dense) -> Dense:
    """The gradient of prelu's data."""
    shape = data.spec.shape
    shapes = [shape, shape, _by_channel(gamma.spec.shape, shape)]
    return fill(out, _leaky_slope, [grad, data, gamma], shapes=shapes)


def _channel_sum_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    inputs, _ = _infer_shape(Params({"act_type": "prelu"}), inputs, [None])
    return shape_of_input(1)(params, inputs, outputs)


@array_op(infer_shape=_channel_sum_shape, gradient=None, on_storage=True)
def _sum_by_channel(xp: Any, grad: Head, like: Like, *, out: Dense) -> Dense:
    """Sums grad down to the shape of prelu's gamma."""
    return add_up(
        xp, grad, spread_axes(_by_channel(like.shape, grad.spec.shape), grad.spec.shape), out
    )
