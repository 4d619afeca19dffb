"""Updates that follow only a sign (Bernstein et al., 2018; Chen et al., 2023)."""

from typing import Annotated

from operators.updates.formulas import moving_average
from opreg import Bound, Decay, Momentum, Rate, Rescale, State, Tensor, update_op
from opreg.kernel import clip, sign

_IGNORED = "Accepted and ignored, as in MXNet."


@update_op(lazy_rows=True)
def signsgd_update(
    weight: Tensor,
    grad: Tensor,
    *,
    lr: Rate,
    wd: Decay = 0.0,
    rescale_grad: Annotated[Rescale, _IGNORED] = 1.0,
    clip_gradient: Annotated[Bound, _IGNORED] = -1.0,
) -> Tensor:
    """Moves each weight by lr against the sign of its gradient. The sign of NaN is 0.

    weight = (1 - lr*wd)*weight - lr*sign(grad)
    """
    return (1 - lr * wd) * weight - lr * sign(grad)


@update_op(lazy_rows=True)
def signum_update(
    weight: Tensor,
    grad: Tensor,
    mom: Annotated[State, "The running average of the negated gradient."],
    *,
    lr: Rate,
    momentum: Momentum = 0.0,
    wd: Decay = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
    wd_lh: Annotated[Decay, "Weight decay that bypasses the momentum."] = 0.0,
) -> Tensor:
    """Moves each weight by lr along the sign of its momentum. Clipping precedes the decay.

    g = clip(rescale_grad*grad) + wd*weight
    mom = momentum*mom - (1 - momentum)*g
    weight = (1 - lr*wd_lh)*weight + lr*sign(mom)
    """
    grad = clip(rescale_grad * grad, clip_gradient) + wd * weight
    # MXNet averages the negated gradient, and saved states rely on it.
    mom[...] = moving_average(mom, -grad, momentum)
    return (1 - lr * wd_lh) * weight + lr * sign(mom)


@update_op(lazy_rows=True)
def lion_update(
    weight: Tensor,
    grad: Tensor,
    mom: Annotated[State, "The running average of the gradient."],
    *,
    lr: Rate,
    beta1: Annotated[Momentum, "The share of mom in the direction of this step."] = 0.9,
    beta2: Momentum = 0.99,
    wd: Annotated[Decay, "Weight decay, which bypasses the momentum."] = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
) -> Tensor:
    """Lion: moves each weight by lr against the sign of a blend of momentum and gradient.

    g = clip(rescale_grad*grad)
    weight = (1 - lr*wd)*weight - lr*sign(beta1*mom + (1 - beta1)*g)
    mom = beta2*mom + (1 - beta2)*g
    """
    grad = clip(rescale_grad * grad, clip_gradient)
    direction = moving_average(mom, grad, beta1)
    mom[...] = moving_average(mom, grad, beta2)
    return signsgd_update(weight, direction, lr=lr, wd=wd)
