"""The small pieces of formula that the update rules of every dialect are made of."""

from __future__ import annotations

from typing import Annotated, TypeVar

from opreg import Decay, State, Tensor
from opreg.kernel import maximum, row_mean, sqrt
from opreg.kernel.tracer import Value

Number = TypeVar("Number", float, Tensor)

Penalty = Annotated[Decay | None, "Weight decay that is added to the gradient."]


def penalised(grad: Tensor, weight: Tensor, wd: float | None) -> Tensor:
    return grad if wd is None else grad + wd * weight


def stepped(weight: Tensor, step: Tensor, decay: Value) -> Tensor:
    """(1 - decay)*weight - step. In float32 that factor would round away much of a small decay."""
    return weight - (decay * weight + step)


def moving_average(average: Tensor, sample: Tensor, kept: Value) -> Tensor:
    """The average after one more sample, where `kept` is the old average's share."""
    return kept * average + (1 - kept) * sample


def track_moments(mean: State, squares: State, grad: Tensor, beta1: Value, beta2: Value) -> None:
    """Adds a gradient to the moving averages of itself and of its square."""
    mean[...] = moving_average(mean, grad, beta1)
    squares[...] = moving_average(squares, grad * grad, beta2)


def variance(squares: Tensor, mean: Tensor) -> Tensor:
    """From the two moments. Under a steady gradient, rounding could take it below zero."""
    return maximum(squares - mean * mean, 0)


def denominator(
    squares: Tensor, *, inner: Value | None = None, outer: Value | None = None
) -> Tensor:
    """sqrt(squares + inner) + outer. Libraries differ in which of the two is their epsilon."""
    root = sqrt(squares if inner is None else squares + inner)
    return root if outer is None else root + outer


def momentum_step(
    velocity: State, push: Tensor, momentum: Value, *, nesterov: bool = False
) -> Tensor:
    """Sets velocity to momentum*velocity + push, and returns the step that the weight takes.

    The step is the new velocity or, with nesterov, what one more such push would make of it.
    MXNet pushes -lr*grad and adds the step; Caffe2 pushes lr*grad and subtracts it; PyTorch
    pushes the gradient and subtracts lr times the step.
    """
    velocity[...] = momentum * velocity + push
    return momentum * velocity + push if nesterov else velocity[...]


def filled_share(beta: Number, step: Number | float) -> Number:
    """How much of a moving average that began at zero comes from its samples."""
    share: Number = 1 - beta**step
    return share


def unbiased(average: Tensor, beta: float, step: int) -> Tensor:
    """A moving average, corrected for having begun at zero."""
    # The reciprocal is worked out once per call, which spares each element a division.
    return average * (1 / filled_share(beta, step))


def bias_correction(beta1: Number, beta2: Number, step: Number | float) -> Number:
    """Adam's factor on the learning rate, for plain numbers or traced ones."""
    correction: Number = filled_share(beta2, step) ** 0.5 / filled_share(beta1, step)
    return correction


def adadelta_step(squares: State, steps: State, grad: Tensor, rho: Value, epsilon: Value) -> Tensor:
    """Adadelta's step. It updates the moving averages of the squared gradient and squared step."""
    squares[...] = moving_average(squares, grad * grad, rho)
    step = denominator(steps, inner=epsilon) / denominator(squares, inner=epsilon) * grad
    steps[...] = moving_average(steps, step * step, rho)
    return step


def rowwise_adagrad_step(total: State, grad: Tensor, lr: Value, epsilon: Value) -> Tensor:
    """Adagrad's step with one rate a row. It adds each row's mean square to the total."""
    total += row_mean(grad * grad)
    return lr / denominator(total, outer=epsilon) * grad
