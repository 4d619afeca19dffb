"""LAMB (You et al., 2020) as MXNet has it: whole, and in two phases with the norms between them."""

from typing import Annotated, Any

from operators.updates.adam import Mean, Variance
from operators.updates.formulas import denominator, track_moments, unbiased
from opreg import (
    Bound,
    Decay,
    Epsilon,
    Momentum,
    Rate,
    Rescale,
    State,
    StepCount,
    Tensor,
    update_op,
)
from opreg.core.dtypes import FLOAT32
from opreg.kernel import clip, maximum, minimum, norm, where
from opreg.kernel.expression import Axes
from opreg.kernel.tracer import Value
from opreg.rules.layouts import Layout

_WEIGHT_NORM, _DIRECTION_NORM = "The norm of the weight.", "The norm of the direction."
_DIRECTION = "The direction, from the first phase."
_SINGLE, _ONE_SINGLE = Layout(dtype=FLOAT32), Layout(axes=Axes.TENSOR, dtype=FLOAT32)
Corrects = Annotated[bool, "Corrects the averages for having begun at zero."]
NormBound = Annotated[Bound, "Limits the norm of the weight, unless it is negative."]


def _trust(size: Value, stride: Value, lower_bound: float, upper_bound: float) -> Tensor:
    size = where(lower_bound >= 0, maximum(size, lower_bound), size)
    size = where(upper_bound >= 0, minimum(size, upper_bound), size)
    return where((size == 0) | (stride == 0), 1, size / stride)


@update_op
def lamb_update_phase1(
    weight: Annotated[Tensor, "The weight."],
    grad: Tensor,
    mean: Mean,
    var: Variance,
    *,
    beta1: Momentum = 0.9,
    beta2: Momentum = 0.999,
    epsilon: Epsilon = 1e-6,
    t: StepCount,
    bias_correction: Corrects = True,
    wd: Decay,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
) -> Tensor:
    """Updates LAMB's averages, and returns the direction of its step rather than a weight.

    g = clip(rescale_grad*grad)
    mean = beta1*mean + (1 - beta1)*g
    var = beta2*var + (1 - beta2)*g*g
    output = mean/(1 - beta1**t)/(sqrt(var/(1 - beta2**t)) + epsilon) + wd*weight
    """
    track_moments(mean, var, clip(rescale_grad * grad, clip_gradient), beta1, beta2)
    first = unbiased(mean, beta1, t) if bias_correction else mean
    second = unbiased(var, beta2, t) if bias_correction else var
    return first / denominator(second, outer=epsilon) + wd * weight


@update_op
def lamb_update_phase2(
    weight: Tensor,
    g: Annotated[Tensor, _DIRECTION],
    *,
    r1: Annotated[float, _WEIGHT_NORM],
    r2: Annotated[float, _DIRECTION_NORM],
    lr: Rate,
    lower_bound: NormBound = -1.0,
    upper_bound: NormBound = -1.0,
) -> Tensor:
    """Takes LAMB's step. If either norm is zero, their ratio counts as 1.

    weight = weight - lr*minimum(maximum(r1, lower_bound), upper_bound)/r2*g
    """
    return weight - lr * _trust(r1, r2, lower_bound, upper_bound) * g


@update_op
def lamb_update(
    weight: Tensor,
    grad: Tensor,
    mean: Mean,
    var: Variance,
    *,
    beta1: Momentum = 0.9,
    beta2: Momentum = 0.999,
    epsilon: Epsilon = 1e-6,
    t: StepCount,
    bias_correction: Corrects = True,
    wd: Decay,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
    lr: Rate,
    lower_bound: NormBound = -1.0,
    upper_bound: NormBound = -1.0,
) -> Tensor:
    """A whole step of LAMB: lamb_update_phase1, the two norms, then lamb_update_phase2."""
    step = lamb_update_phase1(
        weight, grad, mean, var, beta1=beta1, beta2=beta2, epsilon=epsilon, t=t,
        bias_correction=bias_correction, wd=wd, rescale_grad=rescale_grad,
        clip_gradient=clip_gradient,
    )  # fmt: skip
    return weight - lr * _trust(norm(weight), norm(step), lower_bound, upper_bound) * step


def lamb_on_master(
    weight: Tensor, grad: Tensor, mean: State, var: State, weight32: State, **params: Any
) -> Tensor:
    """MXNet's op, and so its optimizer, measures the 16-bit weight rather than its master."""
    lr, *bounds = map(params.pop, ("lr", "lower_bound", "upper_bound"))
    step = lamb_update_phase1(weight32, grad, mean, var, **params)
    weight32 -= lr * _trust(norm(weight), norm(step), *bounds) * step
    return weight32


@update_op
def mp_lamb_update_phase1(
    weight: Annotated[Tensor, "The weight."],
    grad: Tensor,
    mean: Annotated[Mean, _SINGLE],
    var: Annotated[Variance, _SINGLE],
    weight32: Annotated[Tensor, _SINGLE, "A float32 copy of the weight, read in its place."],
    *,
    beta1: Momentum = 0.9,
    beta2: Momentum = 0.999,
    epsilon: Epsilon = 1e-6,
    t: StepCount,
    bias_correction: Corrects = True,
    wd: Decay,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
) -> Annotated[Tensor, _SINGLE]:
    """lamb_update_phase1 for a 16-bit weight. The states and the direction are float32."""
    return lamb_update_phase1(
        weight32, grad, mean, var, beta1=beta1, beta2=beta2, epsilon=epsilon, t=t,
        bias_correction=bias_correction, wd=wd, rescale_grad=rescale_grad,
        clip_gradient=clip_gradient,
    )  # fmt: skip


@update_op
def mp_lamb_update_phase2(
    weight: Tensor,
    g: Annotated[Tensor, _SINGLE, _DIRECTION],
    r1: Annotated[Tensor, _ONE_SINGLE, _WEIGHT_NORM],
    r2: Annotated[Tensor, _ONE_SINGLE, _DIRECTION_NORM],
    weight32: Annotated[State, _SINGLE, "A float32 copy of the weight."],
    *,
    lr: Rate,
    lower_bound: NormBound = -1.0,
    upper_bound: NormBound = -1.0,
) -> Tensor:
    """lamb_update_phase2 for a 16-bit weight, through its float32 copy."""
    weight32 -= lr * _trust(r1, r2, lower_bound, upper_bound) * g
    return weight32
