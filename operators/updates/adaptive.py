"""MXNet's updates that divide by the root of past squared gradients plus epsilon."""

from typing import Annotated

from operators.updates.formulas import (
    adadelta_step,
    denominator,
    momentum_step,
    moving_average,
    track_moments,
    variance,
)
from opreg import Bound, Decay, Epsilon, Momentum, Rate, Rescale, RowState, State, Tensor, update_op
from opreg.kernel import clip, row_mean

MeanSquare = Annotated[State, "The running average of the squared gradient."]
WeightBound = Annotated[Bound, "Clips the new weight to [-bound, bound], unless it is negative."]


@update_op(name="_sparse_adagrad_update", aliases=("adagrad_update",), lazy_rows=True)
def adagrad_update(
    weight: Tensor,
    grad: Tensor,
    history: Annotated[State, "The sum of the squared gradients."],
    *,
    lr: Rate,
    epsilon: Epsilon = 1e-7,
    wd: Annotated[Decay, "Weight decay, which bypasses the history."] = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
) -> Tensor:
    """Adagrad. Unlike MXNet's op, it takes dense gradients and wd, as MXNet's class does.

    g = clip(rescale_grad*grad)
    history = history + g*g
    weight = weight - lr*(g/sqrt(history + epsilon) + wd*weight)
    """
    grad = clip(rescale_grad * grad, clip_gradient)
    history += grad * grad
    return weight - lr * (grad / denominator(history, inner=epsilon) + wd * weight)


@update_op(name="_contrib_group_adagrad_update", aliases=("group_adagrad_update",), lazy_rows=True)
def group_adagrad_update(
    weight: Tensor,
    grad: Tensor,
    history: Annotated[RowState, "For each row, the sum of its mean squared gradients."],
    *,
    lr: Rate,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
    epsilon: Epsilon = 1e-5,
) -> Tensor:
    """Adagrad with one rate for each row.

    g = clip(rescale_grad*grad)
    history = history + row_mean(g*g)
    weight = weight - lr*g/sqrt(history + epsilon)
    """
    grad = clip(rescale_grad * grad, clip_gradient)
    history += row_mean(grad * grad)
    return weight - lr / denominator(history, inner=epsilon) * grad


@update_op(lazy_rows=True)
def rmsprop_update(
    weight: Tensor,
    grad: Tensor,
    n: MeanSquare,
    *,
    lr: Rate,
    gamma1: Momentum = 0.95,
    epsilon: Epsilon = 1e-8,
    wd: Decay = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
    clip_weights: WeightBound = -1.0,
) -> Tensor:
    """RMSProp (Tieleman and Hinton, 2012). Clipping follows the decay.

    g = clip(rescale_grad*grad + wd*weight)
    n = gamma1*n + (1 - gamma1)*g*g
    weight = clip(weight - lr*g/sqrt(n + epsilon), clip_weights)
    """
    grad = clip(rescale_grad * grad + wd * weight, clip_gradient)
    n[...] = moving_average(n, grad * grad, gamma1)
    return clip(weight - lr * grad / denominator(n, inner=epsilon), clip_weights)


@update_op(lazy_rows=True)
def rmspropalex_update(
    weight: Tensor,
    grad: Tensor,
    n: MeanSquare,
    g: Annotated[State, "The running average of the gradient."],
    delta: Annotated[State, "The last step that the weight took."],
    *,
    lr: Rate,
    gamma1: Momentum = 0.95,
    gamma2: Annotated[Momentum, "The momentum of the step."] = 0.9,
    epsilon: Epsilon = 1e-8,
    wd: Decay = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
    clip_weights: WeightBound = -1.0,
) -> Tensor:
    """Centered RMSProp with momentum (Graves, 2013). Clipping follows the decay.

    x = clip(rescale_grad*grad + wd*weight)
    g = gamma1*g + (1 - gamma1)*x
    n = gamma1*n + (1 - gamma1)*x*x
    delta = gamma2*delta - lr*x/sqrt(n - g*g + epsilon)
    weight = clip(weight + delta, clip_weights)
    """
    grad = clip(rescale_grad * grad + wd * weight, clip_gradient)
    track_moments(g, n, grad, gamma1, gamma1)
    push = -lr * grad / denominator(variance(n, g), inner=epsilon)
    return clip(weight + momentum_step(delta, push, gamma2), clip_weights)


@update_op(lazy_rows=True)
def adadelta_update(
    weight: Tensor,
    grad: Tensor,
    acc_g: MeanSquare,
    acc_delta: Annotated[State, "The running average of the squared step."],
    *,
    rho: Momentum = 0.9,
    epsilon: Epsilon = 1e-5,
    wd: Annotated[Decay, "Weight decay, which bypasses the averages."] = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
) -> Tensor:
    """Adadelta (Zeiler, 2012), which has no learning rate.

    g = clip(rescale_grad*grad)
    acc_g = rho*acc_g + (1 - rho)*g*g
    delta = g*sqrt(acc_delta + epsilon)/sqrt(acc_g + epsilon)
    acc_delta = rho*acc_delta + (1 - rho)*delta*delta
    weight = weight - delta - wd*weight
    """
    grad = clip(rescale_grad * grad, clip_gradient)
    return weight - (adadelta_step(acc_g, acc_delta, grad, rho, epsilon) + wd * weight)
