"""The record that describes one optimizer, once its options are known."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from opreg import Op, RowState, Tensor
from opreg.core.errors import OpregValueError
from opreg.core.inference import Shape


class Slot(NamedTuple):
    """A state that an optimizer keeps for each weight."""

    name: str
    initial: float
    per_row: bool

    def shape_for(self, weight: Shape) -> Shape:
        return weight[:1] if self.per_row else weight


class Recipe:
    """A step is op(weight, gradient, *states, **scalars(step)), where the first step is 1.

    `rule` is an update op, or the function that update_op made it from. `states` gives the
    dialect's name and the initial value for each state of the rule, in the rule's order; by
    default they keep the rule's names and start at zero. A RowState has one value per row.
    """

    __slots__ = ("op", "scalars", "states")

    def __init__(
        self,
        rule: Any,
        scalars: Callable[[Any], Mapping[str, Any]],
        states: Mapping[str, float] | None = None,
    ) -> None:
        self.op: Op = getattr(rule, "op", rule)
        self.scalars = scalars
        kinds = [kind for kind in self.op.rule.classes if kind is not Tensor]
        if states is None:
            states = dict.fromkeys(self.op.mutated_inputs, 0.0)
        if len(states) != len(kinds):
            raise OpregValueError(f"{self.op.name} has {len(kinds)} states, not {len(states)}")
        self.states = tuple(
            Slot(name, initial, kind is RowState)
            for (name, initial), kind in zip(states.items(), kinds, strict=True)
        )
