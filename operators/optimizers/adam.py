"""Adam (Kingma and Ba, 2015), with either kind of decay, and AMSGrad (Reddi et al., 2018)."""

import functools
from typing import Annotated

from operators.optimizers.common import (
    Average,
    Betas,
    Decoupled,
    Eps,
    LearningRate,
    Shrinkage,
    Squares,
    WeightDecay,
    shrunk,
)
from operators.updates.formulas import (
    Penalty,
    bias_correction,
    denominator,
    filled_share,
    penalised,
    track_moments,
)
from opreg import Epsilon, Momentum, Rate, State, Tensor
from opreg.kernel import maximum
from opreg.rules.idle import Idle
from opreg.rules.recipes import Keywords, Recipe, optimizer
from opreg.rules.update import update_rule

_AmsGrad = Annotated[bool, "Divides by the largest v so far, instead of the last."]
_NAMES = {"mean": "exp_avg", "var": "exp_avg_sq", "peak": "max_exp_avg_sq"}


@update_rule(lazy_rows=True)
def adam_rule(
    weight: Tensor,
    grad: Tensor,
    mean: Average,
    var: Squares,
    peak: Annotated[State | None, "The largest value that var has had."],
    *,
    lr: Rate,
    beta1: Momentum = 0.9,
    beta2: Momentum = 0.999,
    epsilon: Epsilon = 1e-8,
    wd: Penalty = None,
    shrinkage: Shrinkage = None,
) -> Tensor:
    """Adam with either kind of decay. Callers fold bias correction into lr and epsilon.

    weight = (1 - shrinkage)*weight - lr*mean/(sqrt(peak or var) + epsilon)
    """
    track_moments(mean, var, penalised(grad, weight, wd), beta1, beta2)
    if peak is not None:
        peak[...] = maximum(peak, var)
    scale = denominator(var if peak is None else peak, outer=epsilon)
    return shrunk(weight, shrinkage) - lr * mean / scale


def _idle(
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    wd: float = 0.0,
    shrinkage: float = 0.0,
    amsgrad: bool = False,
) -> Idle | None:
    kept = {"exp_avg": beta1, "exp_avg_sq": beta2}
    idle = Idle(
        kept, 1 - shrinkage, momentum="exp_avg", rate=lr, squares="exp_avg_sq", epsilon=epsilon
    )
    if amsgrad:
        idle = idle._replace(squares=_NAMES["peak"], peak_of=idle.squares)
    return None if wd else idle


@optimizer("Adam")
def adam(
    lr: LearningRate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Eps = 1e-8,
    weight_decay: WeightDecay = 0.0,
    amsgrad: _AmsGrad = False,
    *,
    decoupled_weight_decay: Decoupled = False,
) -> Recipe:
    """Divides the gradient's average by its root mean square (Kingma and Ba, 2015).

    g = g + λ·w
    m = β₁·m + (1 - β₁)·g
    v = β₂·v + (1 - β₂)·g²
    w = w - r·m/(1 - β₁ᵗ)/(√(v/(1 - β₂ᵗ)) + ε)
    """
    decay = {"shrinkage": lr * weight_decay} if decoupled_weight_decay else {"wd": weight_decay}

    def numbers(step: int) -> Keywords:
        return {
            "lr": lr * bias_correction(betas[0], betas[1], step),
            "beta1": betas[0],
            "beta2": betas[1],
            "epsilon": eps * filled_share(betas[1], step) ** 0.5,
            **(decay if weight_decay else {}),
        }

    idle = functools.partial(_idle, amsgrad=amsgrad)
    return Recipe(adam_rule, numbers, names=_NAMES, optional=["peak"] * amsgrad, idle=idle)


@optimizer("AdamW", extends="Adam")
def adamw(
    lr: LearningRate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Eps = 1e-8,
    weight_decay: WeightDecay = 1e-2,
    amsgrad: _AmsGrad = False,
) -> Recipe:
    """Adam with weight decay that bypasses the moments (Loshchilov and Hutter, 2019).

    m = β₁·m + (1 - β₁)·g
    v = β₂·v + (1 - β₂)·g²
    w = (1 - r·λ)·w - r·m/(1 - β₁ᵗ)/(√(v/(1 - β₂ᵗ)) + ε)
    """
    return adam(lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True)


@optimizer("SparseAdam")
def sparse_adam(
    lr: LearningRate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Eps = 1e-8,
    *,
    weight_decay: WeightDecay = 0.0,
) -> Recipe:
    """Adam whose eps is added before bias correction. It takes dense gradients too.

    g = g + λ·w
    m = β₁·m + (1 - β₁)·g
    v = β₂·v + (1 - β₂)·g²
    w = w - r·√(1 - β₂ᵗ)/(1 - β₁ᵗ)·m/(√v + ε)
    """
    plain = adam(lr, betas, eps, weight_decay)
    return Recipe(
        adam_rule, lambda step: {**plain.keywords(step), "epsilon": eps}, names=_NAMES, idle=_idle
    )
