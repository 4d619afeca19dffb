"""Caffe2's update rules, where they differ from the others by more than their scalars."""

from typing import Annotated

from operators.updates.formulas import (
    Penalty,
    denominator,
    momentum_step,
    moving_average,
    penalised,
    rowwise_adagrad_step,
)
from opreg import Epsilon, Momentum, Rate, RowState, State, Tensor, update_op
from opreg.kernel import row_mean

Velocity = Annotated[State, "The momentum, which includes the learning rate."]
History = Annotated[State, "The sum of the squared gradients."]
RowHistory = Annotated[RowState, "For each row, the sum of its mean squared gradients."]
Mask = Annotated[Tensor, "1 where a weight is kept, and 0 where it is pruned."]
Kept = Annotated[Momentum, "The share of the old history that each step keeps."]


@update_op(lazy_rows=True)
def _caffe2_momentum_update(
    weight: Tensor,
    grad: Tensor,
    mom: Velocity,
    *,
    lr: Rate,
    momentum: Momentum = 0.0,
    nesterov: Annotated[bool, "Look one step ahead."] = True,
) -> Tensor:
    """SGD with a momentum whose sign is the opposite of MXNet's.

    mom = momentum*mom + lr*grad
    weight = weight - (momentum*mom + lr*grad if nesterov else mom)
    """
    return weight - momentum_step(mom, lr * grad, momentum, nesterov=nesterov)


@update_op
def _caffe2_rmsprop_update(
    weight: Tensor,
    grad: Tensor,
    squares: Annotated[State, "The running average of the squared gradient."],
    mom: Velocity,
    *,
    lr: Rate,
    decay: Momentum = 0.9,
    momentum: Momentum = 0.0,
    epsilon: Epsilon = 1e-5,
) -> Tensor:
    """RMSProp in which the learning rate also scales the old momentum.

    squares = decay*squares + (1 - decay)*grad*grad
    mom = lr*(momentum*mom + grad/sqrt(squares + epsilon))
    weight = weight - mom
    """
    squares[...] = moving_average(squares, grad * grad, decay)
    push = lr * grad / denominator(squares, inner=epsilon)
    return weight - momentum_step(mom, push, lr * momentum)


@update_op(lazy_rows=True)
def _caffe2_row_adam_update(
    weight: Tensor,
    grad: Tensor,
    mean: Annotated[State, "The running average of the gradient."],
    var: Annotated[RowState, "The running average of each row's mean squared gradient."],
    *,
    lr: Rate,
    beta1: Momentum = 0.9,
    beta2: Momentum = 0.999,
    epsilon: Epsilon = 1e-8,
) -> Tensor:
    """adam_update with one second moment for each row."""
    mean[...] = moving_average(mean, grad, beta1)
    var[...] = moving_average(var, row_mean(grad * grad), beta2)
    return weight - lr * mean / denominator(var, outer=epsilon)


@update_op(lazy_rows=True)
def _caffe2_adagrad_update(
    weight: Tensor,
    grad: Tensor,
    history: History,
    *,
    lr: Rate,
    epsilon: Epsilon = 1e-4,
    decay: Kept = 1.0,
    wd: Penalty = None,
) -> Tensor:
    """Adagrad with a history that may decay.

    g = grad + wd*weight
    history = decay*history + g*g
    weight = weight - lr*g/(sqrt(history) + epsilon)
    """
    return _caffe2_open_adagrad_update(
        weight, grad, history, lr=lr, epsilon=epsilon, decay=decay, wd=wd
    )[0]


@update_op(outputs=("output", "effective_lr", "update"))
def _caffe2_open_adagrad_update(
    weight: Tensor,
    grad: Tensor,
    history: History,
    *,
    lr: Rate,
    epsilon: Epsilon = 1e-4,
    decay: Kept = 1.0,
    wd: Penalty = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Adagrad that also gives each weight's own rate, which is negative, and its change."""
    grad = penalised(grad, weight, wd)
    history[...] = decay * history + grad * grad
    rate = -lr / denominator(history, outer=epsilon)
    return weight + rate * grad, rate, rate * grad


@update_op(lazy_rows=True)
def _caffe2_masked_adagrad_update(
    weight: Tensor,
    grad: Tensor,
    history: History,
    mask: Mask,
    *,
    lr: Rate,
    epsilon: Epsilon = 1e-4,
    decay: Kept = 1.0,
) -> Tensor:
    """Adagrad, after which the weight is multiplied by a mask."""
    return mask * _caffe2_adagrad_update(weight, grad, history, lr=lr, epsilon=epsilon, decay=decay)


@update_op(lazy_rows=True)
def _caffe2_masked_row_adagrad_update(
    weight: Tensor,
    grad: Tensor,
    history: RowHistory,
    mask: Mask,
    *,
    lr: Rate,
    epsilon: Epsilon = 1e-4,
) -> Tensor:
    """Row-wise Adagrad, after which the weight is multiplied by a mask."""
    return mask * (weight - rowwise_adagrad_step(history, grad, lr, epsilon))


@update_op(lazy_rows=True)
def _caffe2_rare_row_adagrad_update(
    weight: Tensor,
    grad: Tensor,
    history: RowHistory,
    wd: Annotated[RowState, "The weight decay of each row, which is only read."],
    *,
    lr: Rate,
    epsilon: Epsilon = 1e-4,
) -> Tensor:
    """Row-wise Adagrad in which each row has a weight decay of its own."""
    wd[...] = wd  # Stored graphs have it as a state.
    return weight - rowwise_adagrad_step(history, grad + wd * weight, lr, epsilon)
