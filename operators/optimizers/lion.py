"""Lion (Chen et al., 2023)."""

from typing import Annotated

from operators.optimizers.common import Betas, LearningRate, WeightDecay
from operators.optimizers.signsgd import signsgd_update
from operators.updates.formulas import moving_average
from opreg import Bound, Decay, Momentum, Rate, Rescale, State, Tensor, update_op
from opreg.kernel import clip
from opreg.rules.recipes import Recipe, optimizer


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


@optimizer("Lion")
def lion(
    lr: LearningRate = 1e-4,
    betas: Annotated[Betas, "The shares of m in the blend and in its own update: β₁ and β₂."] = (
        0.9,
        0.99,
    ),
    weight_decay: WeightDecay = 0.0,
) -> Recipe:
    """Steps by the sign of a blend of the gradient and its average (Chen et al., 2023).

    w = (1 - r·λ)·w - r·sign(β₁·m + (1 - β₁)·g)
    m = β₂·m + (1 - β₂)·g
    """
    numbers = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "wd": weight_decay}
    return Recipe(lion_update, numbers, names={"mom": "exp_avg"})
