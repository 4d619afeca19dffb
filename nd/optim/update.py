"""One prepared call for many parameters."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opreg.runtime.numbers import Numbers
from opreg.runtime.prepared import Prepared
from opreg.storage import Spec


class Update(NamedTuple):
    """The prepared call, and all that it rests on. Parameters go by their place in the roster."""

    prepared: Prepared
    layouts: list[Any]
    """Of the gradients."""
    fetched: dict[int, tuple[Spec, str]]
    """The gradients for which an address will not do, with their specs and labels."""
    cohorts: list[tuple[int, int, Numbers]]
    """Like parameters of one age share their numbers: a group's number, one of them, and those."""
    active: NDArray[np.bool_]

    def covers(self, layouts: Sequence[Any]) -> bool:
        """Whether these gradients are its own, but that some may be absent."""
        pairs = zip(layouts, self.layouts, strict=True)
        return all(given is None or given == own for given, own in pairs)

    def among(self, layouts: list[Any], note: Callable[[], None] | None) -> "Update":
        """For gradients that it covers. Each parameter must have numbers of its own."""
        active = present(layouts)
        return Update(
            self.prepared.among(active[self.active].tolist(), note),
            layouts,
            {at: each for at, each in self.fetched.items() if active[at]},
            [each for each in self.cohorts if layouts[each[1]] is not None],
            active,
        )


def present(layouts: Sequence[Any]) -> NDArray[np.bool_]:
    return np.array([layout is not None for layout in layouts], np.bool_)
