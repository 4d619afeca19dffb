"""Adam and its relatives."""

from typing import Annotated

from operators.updates.formulas import denominator, moving_average, track_moments, unbiased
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
from opreg.kernel import clip, isfinite, maximum, where

Mean = Annotated[State, "The running average of the gradient."]
Variance = Annotated[State, "The running average of its square."]


@update_op(lazy_rows=True)
def adam_update(
    weight: Tensor,
    grad: Tensor,
    mean: Mean,
    var: Variance,
    *,
    lr: Rate,
    beta1: Momentum = 0.9,
    beta2: Momentum = 0.999,
    epsilon: Epsilon = 1e-8,
    wd: Decay = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
) -> Tensor:
    """Adam without bias correction, which callers fold into lr. Clipping follows the decay.

    g = clip(rescale_grad*grad + wd*weight)
    mean = beta1*mean + (1 - beta1)*g
    var = beta2*var + (1 - beta2)*g*g
    weight = weight - lr*mean/(sqrt(var) + epsilon)
    """
    grad = clip(rescale_grad * grad + wd * weight, clip_gradient)
    track_moments(mean, var, grad, beta1, beta2)
    return weight - lr * mean / denominator(var, outer=epsilon)


def is_usable(scale: Tensor | float) -> Tensor:
    """Whether AdamW takes a step. Loss scaling marks an overflow by a scale that is not."""
    return isfinite(scale) & (scale != 0)


@update_op(name="_adamw_update", aliases=("adamw_update", "_contrib_adamw_update"), lazy_rows=True)
def adamw_update(
    weight: Tensor,
    grad: Tensor,
    mean: Mean,
    var: Variance,
    *,
    rescale_grad: Annotated[
        Rescale, "Multiplies the gradient. 0, infinity and NaN skip the step."
    ] = 1.0,
    lr: Rate,
    eta: Annotated[Rate, "Multiplies the whole step, decay included."],
    beta1: Momentum = 0.9,
    beta2: Momentum = 0.999,
    epsilon: Epsilon = 1e-8,
    wd: Decay = 0.0,
    clip_gradient: Bound = -1.0,
) -> Tensor:
    """Adam with decoupled decay and no bias correction. Unlike PyTorch, lr does not scale wd.

    g = clip(rescale_grad*grad)
    mean = beta1*mean + (1 - beta1)*g
    var = beta2*var + (1 - beta2)*g*g
    weight = weight - eta*(lr*mean/(sqrt(var) + epsilon) + wd*weight)
    """
    usable, old_mean, old_var = is_usable(rescale_grad), mean[...], var[...]
    track_moments(mean, var, clip(rescale_grad * grad, clip_gradient), beta1, beta2)
    step = eta * (lr * mean / denominator(var, outer=epsilon) + wd * weight)
    mean[...], var[...] = where(usable, mean, old_mean), where(usable, var, old_var)
    return where(usable, weight - step, weight)


@update_op(lazy_rows=True)
def adamax_update(
    weight: Tensor,
    grad: Tensor,
    mean: Mean,
    peak: Annotated[State, "The decaying maximum of the gradient's magnitude."],
    *,
    lr: Rate,
    beta1: Momentum = 0.9,
    beta2: Momentum = 0.999,
    wd: Decay = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
) -> Tensor:
    """Adam on the maximum norm. Callers fold the bias correction into lr.

    A weight whose gradients were all zero stays as it is; MXNet makes it NaN.

    g = clip(rescale_grad*grad + wd*weight)
    mean = beta1*mean + (1 - beta1)*g
    peak = maximum(beta2*peak, abs(g))
    weight = weight - lr*mean/peak
    """
    grad = clip(rescale_grad * grad + wd * weight, clip_gradient)
    mean[...] = moving_average(mean, grad, beta1)
    peak[...] = maximum(beta2 * peak, abs(grad))
    return weight - where(peak == 0, 0, lr * mean / peak)


@update_op(lazy_rows=True)
def nadam_update(
    weight: Tensor,
    grad: Tensor,
    mean: Mean,
    var: Variance,
    *,
    lr: Rate,
    t: StepCount,
    grad_share: Annotated[float, "The gradient's factor in this step."],
    mean_share: Annotated[float, "The mean's factor in this step."],
    beta1: Momentum = 0.9,
    beta2: Momentum = 0.999,
    epsilon: Epsilon = 1e-8,
    wd: Decay = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
) -> Tensor:
    """Adam with Nesterov's momentum. Callers work out the shares from their momentum schedule.

    g = clip(rescale_grad*grad + wd*weight)
    mean = beta1*mean + (1 - beta1)*g
    var = beta2*var + (1 - beta2)*g*g
    weight = weight - lr*(grad_share*g + mean_share*mean)/(sqrt(var/(1 - beta2**t)) + epsilon)
    """
    grad = clip(rescale_grad * grad + wd * weight, clip_gradient)
    track_moments(mean, var, grad, beta1, beta2)
    scale = denominator(unbiased(var, beta2, t), outer=epsilon)
    return weight - lr * (grad_share * grad + mean_share * mean) / scale
