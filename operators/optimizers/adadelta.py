"""Adadelta (Zeiler, 2012)."""

from typing import Annotated

from operators.optimizers.common import Eps, Kept, LearningRate, Squares, WeightDecay
from operators.updates.formulas import Penalty, adadelta_step, penalised
from opreg import Epsilon, Momentum, Rate, State, Tensor, update_op
from opreg.rules.idle import Idle
from opreg.rules.recipes import Recipe, optimizer


@update_op(lazy_rows=True)
def _torch_adadelta_update(
    weight: Tensor,
    grad: Tensor,
    squares: Squares,
    moves: Annotated[State, "The running average of the squared update."],
    *,
    lr: Rate,
    rho: Momentum = 0.9,
    epsilon: Epsilon = 1e-6,
    wd: Penalty = None,
) -> Tensor:
    """Adadelta: weight = weight - lr*g*sqrt(moves + epsilon)/sqrt(squares + epsilon)."""
    return weight - lr * adadelta_step(squares, moves, penalised(grad, weight, wd), rho, epsilon)


@optimizer("Adadelta")
def adadelta(
    lr: LearningRate = 1.0, rho: Kept = 0.9, eps: Eps = 1e-6, weight_decay: WeightDecay = 0.0
) -> Recipe:
    """Scales the gradient by the ratio of recent steps to recent gradients (Zeiler, 2012).

    g = g + λ·w
    v = μ·v + (1 - μ)·g²
    u = g·√(d + ε)/√(v + ε)
    d = μ·d + (1 - μ)·u²
    w = w - r·u
    """
    return Recipe(
        _torch_adadelta_update,
        {"lr": lr, "rho": rho, "epsilon": eps, "wd": weight_decay or None},
        names={"squares": "square_avg", "moves": "acc_delta"},
        idle=lambda **_: None if weight_decay else Idle({"square_avg": rho, "acc_delta": rho}),
    )
