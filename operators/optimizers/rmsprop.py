"""RMSprop (Tieleman and Hinton, 2012), centered or not (Graves, 2013)."""

from operators.optimizers.common import Average, Buffer, Penalty, Size, Squares, penalised
from operators.updates.formulas import denominator, momentum_step, moving_average, variance
from opreg import Decay, Epsilon, Momentum, Rate, Tensor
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
    lr: Size = 1e-2,
    alpha: Momentum = 0.99,
    eps: Epsilon = 1e-8,
    weight_decay: Decay = 0.0,
    momentum: Momentum = 0.0,
    centered: bool = False,
) -> Recipe:
    """RMSprop (Tieleman and Hinton, 2012), with eps outside the square root."""
    kept = {"square_avg": alpha} | ({"grad_avg": alpha} if centered else {})
    idle = Idle(kept)
    if momentum:
        idle = Idle(kept | {"momentum_buffer": momentum}, momentum="momentum_buffer", rate=lr)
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
        optional=["mean"] * centered + ["buffer"] * (momentum > 0),
        idle=lambda **_: None if weight_decay else idle,
    )
