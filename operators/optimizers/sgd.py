"""Stochastic gradient descent, as PyTorch has it: the momentum does not include the rate."""

from typing import Annotated

from operators.optimizers.common import Buffer, Kept, LearningRate, WeightDecay
from operators.updates.formulas import Penalty, momentum_step, penalised
from operators.updates.sgd import sgd_update
from opreg import Momentum, Rate, Tensor, update_op
from opreg.core.errors import OpregValueError
from opreg.rules.idle import Idle
from opreg.rules.recipes import Keywords, Recipe, optimizer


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
    push = (1 - dampening) * penalised(grad, weight, wd)
    return weight - lr * momentum_step(buffer, push, momentum, nesterov=nesterov)


def _idle(
    lr: float, momentum: float, dampening: float, nesterov: bool, wd: float | None, **_: object
) -> Idle:
    pull, name = (1 - dampening) * (wd or 0), "momentum_buffer"
    decay, rate = (lr * pull, lr * momentum) if nesterov else (0, lr)
    return Idle({name: momentum}, decay=decay, momentum=name, rate=rate, pull=pull)


@optimizer("SGD")
def sgd(
    lr: LearningRate = 1e-3,
    momentum: Kept = 0.0,
    dampening: Annotated[Momentum, "The share of the gradient that m leaves out."] = 0.0,
    weight_decay: WeightDecay = 0.0,
    nesterov: Annotated[bool, "Steps by g + μ·m instead of m."] = False,
    *,
    lazy_update: Annotated[bool, "Momentum moves only the rows that a sparse g lists."] = False,
) -> Recipe:
    """Gradient descent, with or without momentum.

    g = g + λ·w
    m = μ·m + (1 - dampening)·g, and at first m = g
    w = w - r·m
    """
    if nesterov and (dampening or not momentum):
        raise OpregValueError("nesterov needs a momentum above 0 and a dampening of 0")
    if not momentum:
        plain = {"lr": lr, "wd": weight_decay}
        return Recipe(sgd_update, plain, idle=lambda lr, wd: Idle(decay=lr * wd))

    def numbers(step: int) -> Keywords:
        return {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening * (step > 1),  # The buffer starts as the gradient.
            "nesterov": nesterov,
            "wd": weight_decay or None,
            "lazy_update": lazy_update,
        }

    return Recipe(_torch_sgd_mom_update, numbers, names={"buffer": "momentum_buffer"}, idle=_idle)
