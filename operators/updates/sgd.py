"""Stochastic gradient descent, plain and with momentum, as MXNet has it."""

from typing import Annotated

from operators.updates.formulas import momentum_step, stepped
from opreg import Bound, Decay, Momentum, Rate, Rescale, State, Tensor, update_op
from opreg.kernel import clip

Velocity = Annotated[State, "The last step that the weight took."]


@update_op(lazy_rows=True)
def sgd_update(
    weight: Tensor,
    grad: Tensor,
    *,
    lr: Rate,
    wd: Decay = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
) -> Tensor:
    """Moves each weight against its gradient. Clipping precedes the decay.

    weight = (1 - lr*wd)*weight - lr*clip(rescale_grad*grad)
    """
    return stepped(weight, lr * clip(rescale_grad * grad, clip_gradient), lr * wd)


@update_op(lazy_rows=True)
def sgd_mom_update(
    weight: Tensor,
    grad: Tensor,
    mom: Velocity,
    *,
    lr: Rate,
    momentum: Momentum = 0.0,
    wd: Decay = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
) -> Tensor:
    """SGD with a momentum that includes the learning rate. Clipping precedes the decay.

    g = clip(rescale_grad*grad) + wd*weight
    mom = momentum*mom - lr*g
    weight = weight + mom
    """
    grad = clip(rescale_grad * grad, clip_gradient) + wd * weight
    return weight + momentum_step(mom, -lr * grad, momentum)


@update_op(lazy_rows=True)
def nag_mom_update(
    weight: Tensor,
    grad: Tensor,
    mom: Annotated[State, "The step that plain momentum would have taken last."],
    *,
    lr: Rate,
    momentum: Momentum = 0.0,
    wd: Decay = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
) -> Tensor:
    """SGD with Nesterov's momentum. Clipping precedes the decay, which uses the old weight.

    g = clip(rescale_grad*grad) + wd*weight
    mom = momentum*mom - lr*g
    weight = weight + momentum*mom - lr*g
    """
    grad = clip(rescale_grad * grad, clip_gradient) + wd * weight
    return weight + momentum_step(mom, -lr * grad, momentum, nesterov=True)
