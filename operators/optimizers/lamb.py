"""LAMB (You et al., 2020)."""

from operators.optimizers.common import Betas, Eps, LearningRate, WeightDecay
from operators.updates.lamb import lamb_update
from opreg.rules.recipes import Recipe, optimizer


@optimizer("LAMB")
def lamb(
    lr: LearningRate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Eps = 1e-6,
    weight_decay: WeightDecay = 0.0,
) -> Recipe:
    """Adam's direction, scaled to the norm of each whole parameter (You et al., 2020).

    m = β₁·m + (1 - β₁)·g
    v = β₂·v + (1 - β₂)·g²
    u = m/(1 - β₁ᵗ)/(√(v/(1 - β₂ᵗ)) + ε) + λ·w
    w = w - r·u·‖w‖/‖u‖, where the ratio is 1 if either norm is 0
    """
    numbers = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "epsilon": eps, "wd": weight_decay}
    return Recipe(lamb_update, numbers, names={"mean": "exp_avg", "var": "exp_avg_sq"})
