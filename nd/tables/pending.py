"""The rows of a table that have missed steps, since they had no gradient in them."""

import typing
from collections.abc import Mapping

import numpy as np

from opreg import Array
from opreg.device.context import activated, array_module
from opreg.runtime.compute import Step
from opreg.storage import Column, Dense, Rows
from opreg.storage.id_map import spans

MARKS, MARK = "marks", np.dtype(np.int32)


class PendingRows:
    """Each row's mark says how many steps it has taken. A subclass says how it takes the rest."""

    def __init__(self, rows: Rows, states: Mapping[str, Column]) -> None:
        self.rows, self.states, self.marks = rows, states, rows.columns[MARKS]

    @property
    def taken(self) -> int:
        """The mark of a row that is up to date."""
        return typing.cast(int, self.marks.initial)

    def catching_up(self, rows: Dense) -> Step:
        """The step that brings some rows up to date. They may repeat."""
        raise NotImplementedError

    def current(self, rows: Array) -> Dense:
        """A copy of some rows of the weight, up to date. Nothing else is written."""
        raise NotImplementedError

    def settle(self, start: int, stop: int) -> None:
        """Brings a range of rows up to date."""
        for span in spans(stop - start):
            with activated(ctx := self.rows.ctx):
                rows = array_module(ctx).arange(start + span.start, start + span.stop, dtype="i8")
            self.catching_up(Dense(rows))()

    def stepped(self) -> Step | None:
        """Counts a step. Returns any work that is left for when its rows have been marked."""
        raise NotImplementedError

    def has(self, states: Mapping[str, Column]) -> bool:
        """Whether these are the very states that it brings up to date."""
        return states is self.states or _places(states) == _places(self.states)


def _places(states: Mapping[str, Column]) -> dict[str, object]:
    return {name: (column.dense.address, column.dense.spec) for name, column in states.items()}
