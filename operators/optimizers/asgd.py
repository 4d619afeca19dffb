"""Averaged gradient descent (Polyak and Juditsky, 1992)."""

from typing import Annotated

from operators.optimizers.common import LearningRate, Precise, Size, WeightDecay
from operators.updates.formulas import penalised
from opreg import Rate, StepCount, Tensor, TensorState
from opreg.kernel import maximum, where
from opreg.rules.recipes import Recipe, optimizer
from opreg.rules.update import update_rule


@update_rule()
def asgd_rule(
    weight: Tensor,
    grad: Tensor,
    eta: TensorState,
    mu: TensorState,
    ax: Precise,
    *,
    lr: Rate,
    t: StepCount,
    lambd: float,
    alpha: float,
    t0: float,
    wd: float | None,
) -> Tensor:
    weight = (1 - lambd * eta) * weight - eta * penalised(grad, weight, wd)
    ax[...] = where(mu == 1, weight, ax + mu * (weight - ax))
    eta[...] = lr / (1 + lambd * lr * t) ** alpha
    mu[...] = 1 / maximum(t - t0, 1)
    return weight


@optimizer("ASGD")
def asgd(
    lr: LearningRate = 1e-2,
    lambd: Annotated[Size, "Shrinks the weight, and lowers the rate."] = 1e-4,
    alpha: Annotated[float, "The power by which the rate falls."] = 0.75,
    t0: Annotated[float, "The step after which averaging begins."] = 1e6,
    weight_decay: WeightDecay = 0.0,
) -> Recipe:
    """Gradient descent that keeps an average of the weight, as the state `ax`.

    w = (1 - lambd·η)·w - η·(g + λ·w)
    ax = ax + μ·(w - ax)
    η = r/(1 + lambd·r·t)^alpha, at first r
    μ = 1/max(1, t - t0), at first 1
    """
    numbers = {"lr": lr, "lambd": lambd, "alpha": alpha, "t0": t0, "wd": weight_decay or None}
    return Recipe(asgd_rule, numbers, initial={"eta": lr, "mu": 1})
