"""Annotations and scraps of formula that the optimizers share."""

import contextlib
import math
from typing import Annotated

from operators.updates.formulas import penalised
from opreg import Decay, Momentum, State, Tensor
from opreg.core.errors import OpregError, OpregValueError
from opreg.core.parsers import Float, Optional, Parser, Tuple
from opreg.kernel.tracer import Value
from opreg.rules.layouts import Layout, Width


def items(wanted: str, *parsers: Parser) -> Parser:
    """Parses a tuple that has one item for each of these."""

    def parse(value: object) -> tuple[float | None, ...]:
        found = Tuple(Optional(Float()))(value)
        with contextlib.suppress(OpregError):
            if len(found) == len(parsers):
                return tuple(parser(item) for parser, item in zip(parsers, found, strict=True))
        raise OpregValueError(f"expected {wanted}, got {value!r:.80}")

    return parse


BELOW_ONE, SIZE = Float(0, math.nextafter(1, 0)), Float(0, finite=True)

Size = Annotated[float, SIZE]
LearningRate = Annotated[Size, "The learning rate, r."]
WeightDecay = Annotated[Decay, "The weight decay, λ."]
Eps = Annotated[Size, "Keeps the denominator away from zero: ε."]
Betas = Annotated[
    tuple[float, float],
    items("two floats in [0, 1)", BELOW_ONE, BELOW_ONE),
    "The shares of their old values that the two averages keep: β₁ and β₂.",
]
Kept = Annotated[Momentum, "The share of its old value that the average keeps: μ."]
Decoupled = Annotated[bool, "Takes r·λ·w from the weight, instead of adding λ·w to the gradient."]

Shrinkage = Annotated[float | None, "The share of the weight that decoupled decay removes."]
Average = Annotated[State, "The running average of the gradient."]
Squares = Annotated[State, "The running average of the gradient's square."]
Buffer = Annotated[State, "The momentum, before the learning rate is applied."]
Precise = Annotated[State, Layout(dtype=Width.WIDE)]
"""A state whose small changes matter, such as a second weight. state_dtype leaves it alone."""


def shrunk(weight: Tensor, shrinkage: Value | None) -> Tensor:
    """Decoupled decay as PyTorch rounds it, by one factor. `stepped` is more exact."""
    return weight if shrinkage is None else (1 - shrinkage) * weight


def decayed(
    weight: Tensor, grad: Tensor, lr: Value, wd: float | None, decoupled: bool
) -> tuple[Tensor, Tensor]:
    """The weight and the gradient, after a decay of either kind."""
    if decoupled and wd is not None:
        return shrunk(weight, lr * wd), grad
    return weight, penalised(grad, weight, wd)
