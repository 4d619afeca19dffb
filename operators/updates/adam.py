"""Adam and its relatives."""

from typing import Annotated

from operators.updates.formulas import denominator, track_moments
from opreg import Bound, Decay, Epsilon, Momentum, Rate, Rescale, State, Tensor, update_op
from opreg.kernel import clip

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
