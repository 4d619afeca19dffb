"""The closed form of a step where the gradient is zero."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class Idle(NamedTuple):
    """What one step does to a row that has no gradient. States go by name.

        state    = kept[state]*state                    for each state; 1 if it is not listed
        momentum = momentum + pull*weight
        weight   = (scale - decay)*weight - rate*momentum/(sqrt(squares) + epsilon)

    Without `squares` there is no division, and without `momentum` no such term at all. `scale`
    is a factor that the rule multiplies by, and so rounds; `decay` is a share that it subtracts.
    `peak_of` names a state of which `squares` is the running maximum, as in AMSGrad.
    """

    kept: Mapping[str, float] = MappingProxyType({})
    scale: float = 1.0
    decay: float = 0.0
    momentum: str | None = None
    rate: float = 0.0
    pull: float = 0.0
    squares: str | None = None
    epsilon: float = 0.0
    peak_of: str | None = None

    @property
    def form(self) -> tuple[tuple[str, ...], str | None, str | None]:
        """All of it but the numbers."""
        return tuple(self.kept), self.momentum, self.squares

    @property
    def changes_nothing(self) -> bool:
        return not self.kept and self.momentum is None and self.scale == 1 and not self.decay
