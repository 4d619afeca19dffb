"""Adagrad (Duchi et al., 2011), with a sum for each element or for each row."""

from typing import Annotated

from operators.optimizers.common import (
    Penalty,
    Size,
    penalised,
)
from operators.updates.formulas import (
    denominator,
)
from opreg import Decay, Epsilon, Rate, RowState, State, Tensor, update_op
from opreg.kernel import row_mean
from opreg.rules.idle import Idle
from opreg.rules.recipes import Keywords, Recipe, optimizer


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
    grad = penalised(grad, weight, wd)
    total += row_mean(grad * grad)
    return weight - lr / denominator(total, outer=epsilon) * grad


def _idle(wd: float | None, **_: object) -> Idle | None:
    return None if wd else Idle()


@optimizer("Adagrad")
def adagrad(
    lr: Size = 1e-2,
    lr_decay: Size = 0.0,
    weight_decay: Decay = 0.0,
    initial_accumulator_value: Size = 0.0,
    eps: Epsilon = 1e-10,
) -> Recipe:
    """Adagrad (Duchi et al., 2011). Each group may have its own initial_accumulator_value."""

    def numbers(step: int) -> Keywords:
        return {"lr": lr / (1 + (step - 1) * lr_decay), "epsilon": eps, "wd": weight_decay or None}

    first = {"total": initial_accumulator_value}
    return Recipe(_torch_adagrad_update, numbers, names={"total": "sum"}, initial=first, idle=_idle)


@optimizer("RowWiseAdagrad")
def rowwise_adagrad(
    lr: Size = 1e-2,
    lr_decay: Size = 0.0,
    weight_decay: Decay = 0.0,
    initial_accumulator_value: Size = 0.0,
    eps: Epsilon = 1e-10,
) -> Recipe:
    """Adagrad with one sum for each row, which grows by the row's mean squared gradient."""
    numbers = adagrad(lr, lr_decay, weight_decay, eps=eps).keywords
    first = {"total": initial_accumulator_value}
    return Recipe(
        _torch_rowwise_adagrad_update, numbers, names={"total": "sum"}, initial=first, idle=_idle
    )
