"""Adamax (Kingma and Ba, 2015)."""

from operators.optimizers.common import Betas, Eps, LearningRate, WeightDecay
from operators.updates.formulas import filled_share, moving_average, penalised
from opreg import Rate, State, StepCount, Tensor
from opreg.kernel import maximum
from opreg.rules.recipes import Recipe, optimizer
from opreg.rules.update import update_rule


@update_rule(lazy_rows=True)
def adamax_rule(
    weight: Tensor,
    grad: Tensor,
    exp_avg: State,
    exp_inf: State,
    *,
    lr: Rate,
    t: StepCount,
    beta1: float,
    beta2: float,
    eps: float,
    wd: float | None,
) -> Tensor:
    grad = penalised(grad, weight, wd)
    exp_avg[...] = moving_average(exp_avg, grad, beta1)
    exp_inf[...] = maximum(beta2 * exp_inf, abs(grad) + eps)
    return weight - lr / filled_share(beta1, t) * exp_avg / exp_inf


@optimizer("Adamax")
def adamax(
    lr: LearningRate = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: Eps = 1e-8,
    weight_decay: WeightDecay = 0.0,
) -> Recipe:
    """Adam that divides by the largest recent gradient (Kingma and Ba, 2015).

    g = g + λ·w
    m = β₁·m + (1 - β₁)·g
    u = max(β₂·u, |g| + ε)
    w = w - r·m/((1 - β₁ᵗ)·u)
    """
    numbers = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "eps": eps}
    return Recipe(adamax_rule, {**numbers, "wd": weight_decay or None})
