"""Tells the user, once, when a large table keeps paying for all its rows."""

from opreg.core.errors import warn
from opreg.storage import Spec

LARGE = 1 << 22  # elements
TIMES, WINDOW = 8, 16
"""It speaks when the whole table was used so many times within so many steps."""


class CostWatch:
    def __init__(self) -> None:
        self._times = self._steps = 0
        self._cause: str | None = None
        self._warned = False

    def note(self, cause: str, *, root: bool = False) -> None:
        """Takes what has used the whole table, with the remedy.

        A step's first cause counts, unless a later one is known to be the root of the others.
        """
        if root or self._cause is None:
            self._cause = cause

    def count_step(self) -> None:
        self._steps += 1
        if self._steps == WINDOW:
            self._times = self._steps = 0

    def review(self, weight: Spec) -> None:
        """Called before a lookup in training, when a warning that is raised can do no harm."""
        if self._cause is None:
            return
        cause, self._cause, self._times = self._cause, None, self._times + 1
        if self._times >= TIMES and weight.size >= LARGE and not self._warned:
            self._warned = True
            warn(f"each step pays for all {weight.shape[0]:,} rows of a table: {cause}")
