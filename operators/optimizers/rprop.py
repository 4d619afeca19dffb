"""Rprop (Riedmiller and Braun, 1993)."""

import math
from typing import Annotated

from operators.optimizers.common import BELOW_ONE, SIZE, Precise, Size, items
from opreg import State, Tensor
from opreg.core.parsers import Float
from opreg.kernel import maximum, minimum, sign, where
from opreg.rules.recipes import Recipe, optimizer
from opreg.rules.update import update_rule

_ETAS = items(
    "two floats with 0 < etas[0] < 1 < etas[1]",
    Float(math.ulp(0), BELOW_ONE.high),
    Float(math.nextafter(1, 2), finite=True),
)
_LIMITS = items("two floats >= 0", SIZE, Float(0))


@update_rule(lazy_rows=True)
def rprop_rule(
    weight: Tensor,
    grad: Tensor,
    prev: State,
    step_size: Precise,
    *,
    shrink: float,
    grow: float,
    least: float,
    most: float,
) -> Tensor:
    agreement = grad * prev
    factor = where(agreement > 0, grow, where(agreement < 0, shrink, 1))
    step_size[...] = minimum(maximum(step_size * factor, least), most)
    prev[...] = where(agreement < 0, 0, grad)
    return weight - step_size * sign(prev)


@optimizer("Rprop")
def rprop(
    lr: Annotated[Size, "The first value of each step size, s."] = 1e-2,
    etas: Annotated[tuple[float, float], _ETAS, "The factors η₁ and η₂."] = (0.5, 1.2),
    step_sizes: Annotated[tuple[float, float], _LIMITS, "The least and the largest s."] = (
        1e-6,
        50,
    ),
) -> Recipe:
    """Steps by the gradient's sign, further while that stays (Riedmiller and Braun, 1993).

    s = η₂·s if g·p > 0, or η₁·s if g·p < 0, kept within step_sizes
    p = 0 if g·p < 0, or else g
    w = w - s·sign(p)
    """
    numbers = {"shrink": etas[0], "grow": etas[1], "least": step_sizes[0], "most": step_sizes[1]}
    return Recipe(rprop_rule, numbers, initial={"step_size": lr})
