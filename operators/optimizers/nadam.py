"""NAdam (Dozat, 2016)."""

from typing import Annotated

from operators.optimizers.common import (
    Betas,
    Decoupled,
    Eps,
    LearningRate,
    Size,
    WeightDecay,
    decayed,
)
from operators.updates.formulas import denominator, track_moments, unbiased
from opreg import Initial, Rate, State, StepCount, Tensor, TensorState
from opreg.rules.recipes import Recipe, optimizer
from opreg.rules.update import update_rule


@update_rule(lazy_rows=True)
def nadam_rule(
    weight: Tensor,
    grad: Tensor,
    mu_product: Annotated[TensorState, Initial(1)],
    exp_avg: State,
    exp_avg_sq: State,
    *,
    lr: Rate,
    t: StepCount,
    beta1: float,
    beta2: float,
    eps: float,
    wd: float | None,
    momentum_decay: float,
    decoupled: bool,
) -> Tensor:
    weight, grad = decayed(weight, grad, lr, wd, decoupled)
    track_moments(exp_avg, exp_avg_sq, grad, beta1, beta2)
    mu, mu_next = _momentum(beta1, t * momentum_decay), _momentum(beta1, (t + 1) * momentum_decay)
    mu_product *= mu
    ahead = (1 - mu) / (1 - mu_product) * grad + mu_next / (1 - mu_product * mu_next) * exp_avg
    return weight - lr * ahead / denominator(unbiased(exp_avg_sq, beta2, t), outer=eps)


def _momentum(beta1: float, age: float) -> float:
    remaining: float = 0.96**age
    return beta1 * (1 - remaining / 2)


@optimizer("NAdam")
def nadam(
    lr: LearningRate = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: Eps = 1e-8,
    weight_decay: WeightDecay = 0.0,
    momentum_decay: Annotated[Size, "How fast the momentum rises to β₁: ψ."] = 4e-3,
    decoupled_weight_decay: Decoupled = False,
) -> Recipe:
    """Adam with Nesterov's momentum (Dozat, 2016).

    g = g + λ·w
    m = β₁·m + (1 - β₁)·g
    v = β₂·v + (1 - β₂)·g²
    μ(t) = β₁·(1 - 0.96^(ψ·t)/2), and P(t) = μ(1)·…·μ(t)
    u = (1 - μ(t))·g/(1 - P(t)) + μ(t + 1)·m/(1 - P(t + 1))
    w = w - r·u/(√(v/(1 - β₂ᵗ)) + ε)
    """
    numbers = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "eps": eps}
    decay = {"wd": weight_decay or None, "decoupled": decoupled_weight_decay}
    return Recipe(nadam_rule, {**numbers, **decay, "momentum_decay": momentum_decay})
