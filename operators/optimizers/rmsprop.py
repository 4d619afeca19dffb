"""RMSprop (Tieleman and Hinton, 2012), centered or not (Graves, 2013)."""

from typing import Annotated

from operators.optimizers.common import (
    Average,
    Buffer,
    Eps,
    Kept,
    LearningRate,
    Squares,
    WeightDecay,
)
from operators.updates.formulas import (
    Penalty,
    denominator,
    momentum_step,
    moving_average,
    penalised,
    variance,
)
from opreg import Epsilon, Momentum, Rate, Tensor
from opreg.rules.idle import Idle
from opreg.rules.recipes import Recipe, optimizer
from opreg.rules.update import update_rule


@update_rule(lazy_rows=True)
def rmsprop_rule(
    weight: Tensor,
    grad: Tensor,
    squares: Squares,
    mean: Average | None,
    buffer: Buffer | None,
    *,
    lr: Rate,
    alpha: Momentum = 0.99,
    epsilon: Epsilon = 1e-8,
    momentum: Momentum = 0.0,
    wd: Penalty = None,
) -> Tensor:
    """RMSprop. With a mean it divides by the deviation about it, and a buffer adds momentum.

    weight = weight - lr*g/(sqrt(squares - mean*mean) + epsilon)
    """
    grad = penalised(grad, weight, wd)
    squares[...] = moving_average(squares, grad * grad, alpha)
    if mean is not None:
        mean[...] = moving_average(mean, grad, alpha)
    step = grad / denominator(squares if mean is None else variance(squares, mean), outer=epsilon)
    return weight - lr * (step if buffer is None else momentum_step(buffer, step, momentum))


@optimizer("RMSprop")
def rmsprop(
    lr: LearningRate = 1e-2,
    alpha: Annotated[Momentum, "The share of its old value that v keeps: β."] = 0.99,
    eps: Eps = 1e-8,
    weight_decay: WeightDecay = 0.0,
    momentum: Kept = 0.0,
    centered: Annotated[bool, "Puts v - a² for v, where a = β·a + (1 - β)·g."] = False,
) -> Recipe:
    """Divides the gradient by its recent root mean square (Tieleman and Hinton, 2012).

    g = g + λ·w
    v = β·v + (1 - β)·g²
    m = μ·m + g/(√v + ε)
    w = w - r·m
    """
    kept = {"square_avg": alpha} | ({"grad_avg": alpha} if centered else {})
    idle = Idle(kept)
    if momentum:
        idle = Idle(kept | {"momentum_buffer": momentum}, momentum="momentum_buffer", rate=lr)
    optional = ["mean"] if centered else []
    if momentum > 0:
        optional.append("buffer")
    return Recipe(
        rmsprop_rule,
        {
            "lr": lr,
            "alpha": alpha,
            "epsilon": eps,
            "momentum": momentum,
            "wd": weight_decay or None,
        },
        names={"squares": "square_avg", "mean": "grad_avg", "buffer": "momentum_buffer"},
        optional=optional,
        idle=lambda **_: None if weight_decay else idle,
    )
