"""RAdam (Liu et al., 2020)."""

from operators.optimizers.common import Betas, Decoupled, Eps, LearningRate, WeightDecay, decayed
from operators.updates.formulas import denominator, filled_share, track_moments
from opreg import Rate, State, StepCount, Tensor
from opreg.kernel import sqrt, where
from opreg.rules.recipes import Recipe, optimizer
from opreg.rules.update import update_rule


@update_rule(lazy_rows=True)
def radam_rule(
    weight: Tensor,
    grad: Tensor,
    exp_avg: State,
    exp_avg_sq: State,
    *,
    lr: Rate,
    t: StepCount,
    beta1: float,
    beta2: float,
    eps: float,
    wd: float | None,
    decoupled: bool,
) -> Tensor:
    weight, grad = decayed(weight, grad, lr, wd, decoupled)
    track_moments(exp_avg, exp_avg_sq, grad, beta1, beta2)
    filled, limit = filled_share(beta2, t), 2 / (1 - beta2) - 1
    rho = limit - 2 * t * beta2**t / filled
    rectifier = sqrt(filled * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    scale = where(rho > 5, rectifier / denominator(exp_avg_sq, outer=eps), 1)
    return weight - lr / filled_share(beta1, t) * exp_avg * scale


@optimizer("RAdam")
def radam(
    lr: LearningRate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Eps = 1e-8,
    weight_decay: WeightDecay = 0.0,
    decoupled_weight_decay: Decoupled = False,
) -> Recipe:
    """Adam that trusts the squares only once it has seen enough of them (Liu et al., 2020).

    g = g + λ·w
    m = β₁·m + (1 - β₁)·g
    v = β₂·v + (1 - β₂)·g²
    L = 2/(1 - β₂) - 1, and n = L - 2t·β₂ᵗ/(1 - β₂ᵗ)
    s = √((1 - β₂ᵗ)(n - 4)(n - 2)L/((L - 4)(L - 2)n))/(√v + ε) if n > 5, or else 1
    w = w - r·s·m/(1 - β₁ᵗ)
    """
    numbers = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "eps": eps}
    decay = {"wd": weight_decay or None, "decoupled": decoupled_weight_decay}
    return Recipe(radam_rule, {**numbers, **decay})
