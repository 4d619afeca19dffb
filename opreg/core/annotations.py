"""Annotations for ops' signatures. Each carries a parser, its range and a line of documentation."""

from typing import Annotated, Any, TypeAlias, TypeVar

from opreg.core.parsers import Float, Int

Array: TypeAlias = Any
"""A NumPy or CuPy array, as the functions behind array ops take it."""

Rate = Annotated[float, Float(finite=True), "The learning rate."]
Momentum = Annotated[float, Float(0, 1), "The share of the old average that each step keeps."]
Decay = Annotated[float, Float(0, finite=True), "The weight decay."]
Rescale = Annotated[float, Float(), "Multiplies the gradient before all else."]
Bound = Annotated[float, Float(), "Clips to [-bound, bound]; a negative bound turns that off."]
Epsilon = Annotated[float, Float(0, finite=True), "Keeps the denominator away from zero."]
StepCount = Annotated[int, Int(1), "The number of this step, from 1."]

STATIC = object()
_Number = TypeVar("_Number")
Static: TypeAlias = Annotated[_Number, STATIC]
"""Static[int] gives a rule a plain number, to loop or branch on. Each value compiles anew."""
