"""The rules behind the optimizers with parameter groups, which give PyTorch's numbers.

They differ from MXNet's in structure: none clips, decay enters the gradient first, and a momentum
never includes the learning rate. An option that is None is left out of the kernel.
"""

from typing import Annotated

from operators.updates.formulas import (
    adadelta_step,
    denominator,
    momentum_step,
    moving_average,
    track_moments,
)
from opreg import Decay, Epsilon, Momentum, Rate, RowState, State, Tensor, update_op
from opreg.kernel import maximum, row_mean

Penalty = Annotated[Decay | None, "Weight decay that is added to the gradient."]
Shrinkage = Annotated[float | None, "The share of the weight that decoupled decay removes."]
Average = Annotated[State, "The running average of the gradient."]
Squares = Annotated[State, "The running average of the gradient's square."]
Buffer = Annotated[State, "The momentum, before the learning rate is applied."]


def _penalised(grad: Tensor, weight: Tensor, wd: float | None) -> Tensor:
    return grad if wd is None else grad + wd * weight


def _shrunk(weight: Tensor, shrinkage: float | None) -> Tensor:
    return weight if shrinkage is None else (1 - shrinkage) * weight


@update_op(lazy_rows=True)
def _torch_sgd_mom_update(
    weight: Tensor,
    grad: Tensor,
    buffer: Buffer,
    *,
    lr: Rate,
    momentum: Momentum = 0.0,
    dampening: Annotated[float, "The share of the gradient that the momentum leaves out."] = 0.0,
    nesterov: Annotated[bool, "Whether to look one step ahead."] = False,
    wd: Penalty = None,
) -> Tensor:
    """SGD with momentum.

    buffer = momentum*buffer + (1 - dampening)*(grad + wd*weight)
    weight = weight - lr*buffer
    """
    push = (1 - dampening) * _penalised(grad, weight, wd)
    return weight - lr * momentum_step(buffer, push, momentum, nesterov=nesterov)


@update_op(lazy_rows=True)
def _torch_adam_update(
    weight: Tensor,
    grad: Tensor,
    mean: Average,
    var: Squares,
    *,
    lr: Rate,
    beta1: Momentum = 0.9,
    beta2: Momentum = 0.999,
    epsilon: Epsilon = 1e-8,
    wd: Penalty = None,
    shrinkage: Shrinkage = None,
) -> Tensor:
    """Adam with either kind of decay. Callers fold bias correction into lr and epsilon.

    weight = (1 - shrinkage)*weight - lr*mean/(sqrt(var) + epsilon)
    """
    track_moments(mean, var, _penalised(grad, weight, wd), beta1, beta2)
    return _shrunk(weight, shrinkage) - lr * mean / denominator(var, outer=epsilon)


@update_op(lazy_rows=True)
def _torch_amsgrad_update(
    weight: Tensor,
    grad: Tensor,
    mean: Average,
    var: Squares,
    peak: Annotated[State, "The largest value that var has had."],
    *,
    lr: Rate,
    beta1: Momentum = 0.9,
    beta2: Momentum = 0.999,
    epsilon: Epsilon = 1e-8,
    wd: Penalty = None,
    shrinkage: Shrinkage = None,
) -> Tensor:
    """Adam whose denominator never falls (Reddi et al., 2018).

    weight = (1 - shrinkage)*weight - lr*mean/(sqrt(peak) + epsilon)
    """
    track_moments(mean, var, _penalised(grad, weight, wd), beta1, beta2)
    peak[...] = maximum(peak, var)
    return _shrunk(weight, shrinkage) - lr * mean / denominator(peak, outer=epsilon)


def _normalised(
    grad: Tensor, squares: State, mean: State | None, alpha: float, epsilon: float
) -> Tensor:
    """RMSprop's direction. Given a mean, it divides by the deviation about it."""
    squares[...] = moving_average(squares, grad * grad, alpha)
    if mean is None:
        return grad / denominator(squares, outer=epsilon)
    mean[...] = moving_average(mean, grad, alpha)
    # Under a steady gradient, rounding can take the difference below zero.
    return grad / denominator(maximum(squares - mean * mean, 0), outer=epsilon)


@update_op(lazy_rows=True)
def _torch_rmsprop_update(
    weight: Tensor,
    grad: Tensor,
    squares: Squares,
    *,
    lr: Rate,
    alpha: Momentum = 0.99,
    epsilon: Epsilon = 1e-8,
    wd: Penalty = None,
) -> Tensor:
    """RMSprop: weight = weight - lr*g/(sqrt(squares) + epsilon)."""
    return weight - lr * _normalised(_penalised(grad, weight, wd), squares, None, alpha, epsilon)


@update_op(lazy_rows=True)
def _torch_rmsprop_centered_update(
    weight: Tensor,
    grad: Tensor,
    squares: Squares,
    mean: Average,
    *,
    lr: Rate,
    alpha: Momentum = 0.99,
    epsilon: Epsilon = 1e-8,
    wd: Penalty = None,
) -> Tensor:
    """Centered RMSprop: weight = weight - lr*g/(sqrt(squares - mean*mean) + epsilon)."""
    return weight - lr * _normalised(_penalised(grad, weight, wd), squares, mean, alpha, epsilon)


@update_op(lazy_rows=True)
def _torch_rmsprop_mom_update(
    weight: Tensor,
    grad: Tensor,
    squares: Squares,
    buffer: Buffer,
    *,
    lr: Rate,
    alpha: Momentum = 0.99,
    epsilon: Epsilon = 1e-8,
    momentum: Momentum = 0.0,
    wd: Penalty = None,
) -> Tensor:
    """RMSprop whose direction goes through a momentum."""
    push = _normalised(_penalised(grad, weight, wd), squares, None, alpha, epsilon)
    return weight - lr * momentum_step(buffer, push, momentum)


@update_op(lazy_rows=True)
def _torch_rmsprop_centered_mom_update(
    weight: Tensor,
    grad: Tensor,
    squares: Squares,
    mean: Average,
    buffer: Buffer,
    *,
    lr: Rate,
    alpha: Momentum = 0.99,
    epsilon: Epsilon = 1e-8,
    momentum: Momentum = 0.0,
    wd: Penalty = None,
) -> Tensor:
    """Centered RMSprop whose direction goes through a momentum."""
    push = _normalised(_penalised(grad, weight, wd), squares, mean, alpha, epsilon)
    return weight - lr * momentum_step(buffer, push, momentum)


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
    return weight - lr * adadelta_step(squares, moves, _penalised(grad, weight, wd), rho, epsilon)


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
    grad = _penalised(grad, weight, wd)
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
    grad = _penalised(grad, weight, wd)
    total += row_mean(grad * grad)
    return weight - lr / denominator(total, outer=epsilon) * grad
