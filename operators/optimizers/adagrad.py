"""Adagrad (Duchi et al., 2011), with a sum for each element or for each row."""

from typing import Annotated

from operators.optimizers.common import Eps, LearningRate, Size, WeightDecay
from operators.updates.formulas import Penalty, denominator, penalised, rowwise_adagrad_step
from opreg import Epsilon, Rate, RowState, State, Tensor, update_op
from opreg.rules.idle import Idle
from opreg.rules.recipes import Keywords, Recipe, optimizer

_Fall = Annotated[Size, "How fast the rate falls."]
_First = Annotated[Size, "The first value of h."]


@update_op(lazy_rows=True)
def _torch_adagrad_update(
    weight: Tensor,
    grad: Tensor,
    total: Annotated[State, "The sum of the squared gradients."],
    *,
    lr: Rate,
    epsilon: Epsilon = 1e-10,
    wd: Penalty = None,
) -> Tensor:
    """Adagrad: weight = weight - lr*g/(sqrt(total) + epsilon)."""
    grad = penalised(grad, weight, wd)
    total += grad * grad
    return weight - lr * grad / denominator(total, outer=epsilon)


@update_op(lazy_rows=True)
def _torch_rowwise_adagrad_update(
    weight: Tensor,
    grad: Tensor,
    total: Annotated[RowState, "For each row, the sum of its mean squared gradients."],
    *,
    lr: Rate,
    epsilon: Epsilon = 1e-10,
    wd: Penalty = None,
) -> Tensor:
    """Adagrad with one rate a row: weight = weight - lr/(sqrt(total) + epsilon)*g."""
    return weight - rowwise_adagrad_step(total, penalised(grad, weight, wd), lr, epsilon)


def _idle(wd: float | None, **_: object) -> Idle | None:
    return None if wd else Idle()


@optimizer("Adagrad")
def adagrad(
    lr: LearningRate = 1e-2,
    lr_decay: _Fall = 0.0,
    weight_decay: WeightDecay = 0.0,
    initial_accumulator_value: _First = 0.0,
    eps: Eps = 1e-10,
) -> Recipe:
    """Divides the gradient by the root of the sum of all its squares (Duchi et al., 2011).

    g = g + λ·w
    h = h + g²
    w = w - r/(1 + (t - 1)·lr_decay)·g/(√h + ε)
    """

    def numbers(step: int) -> Keywords:
        return {"lr": lr / (1 + (step - 1) * lr_decay), "epsilon": eps, "wd": weight_decay or None}

    first = {"total": initial_accumulator_value}
    return Recipe(_torch_adagrad_update, numbers, names={"total": "sum"}, initial=first, idle=_idle)


@optimizer("RowWiseAdagrad")
def rowwise_adagrad(
    lr: LearningRate = 1e-2,
    lr_decay: _Fall = 0.0,
    weight_decay: WeightDecay = 0.0,
    initial_accumulator_value: _First = 0.0,
    eps: Eps = 1e-10,
) -> Recipe:
    """Adagrad with one sum for each row, which suits large tables of embeddings.

    g = g + λ·w
    h = h + (the mean of g² along the row)
    w = w - r/(1 + (t - 1)·lr_decay)·g/(√h + ε)
    """
    numbers = adagrad(lr, lr_decay, weight_decay, eps=eps).keywords
    first = {"total": initial_accumulator_value}
    return Recipe(
        _torch_rowwise_adagrad_update, numbers, names={"total": "sum"}, initial=first, idle=_idle
    )
