"""Follow-the-leader updates, which work the weight out afresh from their states at each step."""

from typing import Annotated

from operators.updates.formulas import denominator, filled_share, moving_average, unbiased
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
from opreg.kernel import clip, sign, sqrt, where

Linear = Annotated[State, "The linear term of the loss that the weight minimises."]


@update_op(lazy_rows=True)
def ftrl_update(
    weight: Tensor,
    grad: Tensor,
    z: Linear,
    n: Annotated[State, "The sum of the squared gradients."],
    *,
    lr: Rate,
    lamda1: Annotated[Decay, "The strength of the L1 penalty."] = 0.01,
    beta: Epsilon = 1.0,
    wd: Annotated[Decay, "The strength of the L2 penalty."] = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
) -> Tensor:
    """Follow the regularised leader (McMahan et al., 2013), which leaves many weights at zero.

    g = clip(rescale_grad*grad)
    z = z + g - (sqrt(n + g*g) - sqrt(n))*weight/lr
    n = n + g*g
    weight = (sign(z)*lamda1 - z)/((sqrt(n) + beta)/lr + wd) if abs(z) > lamda1 else 0
    """
    grad = clip(rescale_grad * grad, clip_gradient)
    z += grad - (sqrt(n + grad * grad) - sqrt(n)) * weight / lr
    n += grad * grad
    leader = (sign(z) * lamda1 - z) / (denominator(n, outer=beta) / lr + wd)
    return where(abs(z) <= lamda1, 0, leader)


@update_op(lazy_rows=True)
def ftml_update(
    weight: Tensor,
    grad: Tensor,
    d: Annotated[State, "The quadratic term of the loss that the weight minimises."],
    v: Annotated[State, "The running average of the squared gradient."],
    z: Linear,
    *,
    lr: Rate,
    beta1: Momentum = 0.6,
    beta2: Momentum = 0.999,
    epsilon: Epsilon = 1e-8,
    t: StepCount,
    wd: Decay = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_grad: Bound = -1.0,
) -> Tensor:
    """Follow the moving leader (Zheng and Kwok, 2017). Clipping follows the decay.

    g = clip(rescale_grad*grad + wd*weight)
    v = beta2*v + (1 - beta2)*g*g
    new_d = (1 - beta1**t)/lr*(sqrt(v/(1 - beta2**t)) + epsilon)
    z = beta1*z + (1 - beta1)*g - (new_d - beta1*d)*weight
    d = new_d
    weight = -z/d
    """
    grad = clip(rescale_grad * grad + wd * weight, clip_grad)
    v[...] = moving_average(v, grad * grad, beta2)
    new_d = filled_share(beta1, t) / lr * denominator(unbiased(v, beta2, t), outer=epsilon)
    z[...] = moving_average(z, grad, beta1) - (new_d - beta1 * d) * weight
    d[...] = new_d
    return -z / d
