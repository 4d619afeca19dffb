"""Picks a regular sample of a parameter's elements."""

from opreg.kernel.expression import Axes, expression
from opreg.kernel.tracer import Tensor

PHASE = "phase"
"""For a period n: each column's number modulo n, or the first of a row's columns to be picked."""


def every(period: int) -> Tensor:
    """Whether an element is among those of weight.flatten()[::period]."""
    row, column = (expression(PHASE, axes=axes, value=period) for axes in (Axes.ROW, Axes.COLUMN))
    return Tensor(row) == Tensor(column)
