"""Annotations and scraps of formula that the optimizers share."""

from typing import Annotated

from opreg import Decay, State, Tensor
from opreg.core.errors import OpregValueError
from opreg.core.parsers import Float, Tuple


def _betas(value: object) -> tuple[float, ...]:
    betas = Tuple(Float(0, 1))(value)
    if len(betas) != 2 or 1 in betas:
        raise OpregValueError(f"expected two floats in [0, 1), got {value!r:.80}")
    return betas


Size = Annotated[float, Float(0, finite=True)]
Betas = Annotated[tuple[float, float], _betas]
Penalty = Annotated[Decay | None, "Weight decay that is added to the gradient."]
Shrinkage = Annotated[float | None, "The share of the weight that decoupled decay removes."]
Average = Annotated[State, "The running average of the gradient."]
Squares = Annotated[State, "The running average of the gradient's square."]
Buffer = Annotated[State, "The momentum, before the learning rate is applied."]


def penalised(grad: Tensor, weight: Tensor, wd: float | None) -> Tensor:
    return grad if wd is None else grad + wd * weight


def shrunk(weight: Tensor, shrinkage: float | None) -> Tensor:
    return weight if shrinkage is None else (1 - shrinkage) * weight
