"""How the arrays of an update rule are laid out: its weight, its gradient and its states."""

import dataclasses
import enum
import math
from dataclasses import dataclass
from typing import Literal

from opreg.core.dtypes import FLOAT64, DType, widened
from opreg.core.errors import OpregValueError
from opreg.core.inference import PartialShape, Shape, is_known, size_of
from opreg.core.parsers import Float, parsed
from opreg.core.record import Input
from opreg.kernel.expression import Axes
from opreg.kernel.program import tiles_in


class Width(enum.Enum):
    """A dtype, in terms of the weight's."""

    SAME = "the weight's"
    WIDE = "the weight's, and float32 at the least"
    EITHER = "that, or 16 bits beside a weight that is not float64"
    ANY = "any float"


class Encoding(enum.Enum):
    """How a value is made to fit a narrow dtype."""

    NEAREST = "rounded to the nearest"
    STOCHASTIC = "rounded up or down at random, so that it is right on average"
    CODES = "8 bits, by the scale of its tile"
    SCALES = "the scales of a state's codes"


@dataclass(frozen=True)
class Initial:
    """Annotates a state with the value that an optimizer starts it at, in place of zero.

    Args:
        value: A number, or "weight" for a copy of the weight.

    Example:
        >>> from typing import Annotated
        >>> Start = Annotated[mx.State, mx.Initial("weight")]
        >>> @mx.update_op
        ... def anchored(weight: mx.Tensor, grad: mx.Tensor, mean: Start, *, lr: mx.Rate):
        ...     mean[...] = 0.9 * mean + 0.1 * weight
        ...     return weight - lr * (grad + weight - mean)
        >>> weight = nd.ones(2)
        >>> weight.grad = nd.ones(2)
        >>> nd.optim.from_rule(anchored)([weight], lr=0.5).step()
        >>> weight
        [0.5 0.5]
        <NDArray 2 float32 @cpu(0)>
    """

    value: float | Literal["weight"]

    def __post_init__(self) -> None:
        if not (isinstance(self.value, str) and self.value == "weight"):
            object.__setattr__(self, "value", parsed("the initial value", Float(), self.value))


@dataclass(frozen=True)
class Layout:
    """One input or output of a rule. Its Input says whether it is written, and when present."""

    input: Input = dataclasses.field(default_factory=Input)
    axes: Axes = Axes.ELEMENT
    dtype: Width | DType = Width.SAME
    initial: float | Literal["weight"] = 0.0
    encoding: Encoding = Encoding.NEAREST

    @property
    def name(self) -> str:
        return self.input.name

    @property
    def in_bits(self) -> bool:
        return self.encoding in (Encoding.CODES, Encoding.SCALES)

    def named(self, name: str) -> "Layout":
        return dataclasses.replace(self, input=dataclasses.replace(self.input, name=name))

    def shape_for(self, weight: Shape, *, stacked: bool) -> Shape:
        """Its shape, as an optimizer makes it."""
        if self.axes <= Axes.TENSOR:
            return ()
        if self.encoding is Encoding.SCALES:  # A vector is one row.
            rows = weight[:-1] if stacked or len(weight) < 2 else weight[:1]
            return (*rows, tiles_in(math.prod(weight[len(rows) :])))
        if self.axes is Axes.ELEMENT:
            return weight
        if stacked and len(weight) > 1:
            axis = len(weight) - (1 if self.axes is Axes.ROW else 2)
            return (*weight[:axis], 1, *weight[axis + 1 :])
        return weight[:1] if self.axes is Axes.ROW else weight[1:]

    def inferred_shape(
        self, weight: PartialShape | None, given: PartialShape | None, *, stacked: bool
    ) -> PartialShape | None:
        """Its shape in a call. Axes of size 1 may be kept, as in MXNet's column for each row."""
        if self.axes <= Axes.TENSOR:
            return given if given is not None and is_known(given) and size_of(given) == 1 else (1,)
        if self.encoding is Encoding.SCALES:
            return self.shape_for(weight, stacked=stacked) if is_known(weight) else None  # type: ignore[arg-type]
        if self.axes is Axes.ELEMENT or weight is None:
            return weight
        if not weight:
            raise OpregValueError("a weight of rank 0 has no rows")
        shape: PartialShape = self.shape_for(weight, stacked=stacked)  # type: ignore[arg-type]
        ones = (1,) * max(len(shape if given is None else given) - len(shape), not shape)
        if given == shape:
            return shape
        return (*shape, *ones) if self.axes is Axes.ROW else (*ones, *shape)

    def inferred_dtype(self, weight: DType | None, given: DType | None) -> DType | None:
        if not isinstance(self.dtype, Width):
            return self.dtype
        if given is not None and (
            self.dtype is Width.ANY
            or (self.dtype is Width.EITHER and given.itemsize == 2 and weight != FLOAT64)
        ):
            return given
        return weight if weight is None or self.dtype is Width.SAME else widened(weight)


COUNT = Layout(Input("step", "How many steps it has taken.", mutated=True), Axes.TENSOR, FLOAT64)
"""The state of a rule that keeps its own count. Its seed then moves on with that."""
