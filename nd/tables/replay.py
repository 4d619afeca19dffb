"""Brings a row that has missed steps up to date by taking them, where they have no closed form."""

from collections.abc import Mapping, Sequence

from nd.tables.index import WEIGHT
from nd.tables.pending import PendingRows
from opreg import Array
from opreg.device.context import activated
from opreg.rules.replay import History, Replay
from opreg.runtime.compute import Step
from opreg.storage import Column, Dense, Rows, group_rows


class Replaying(PendingRows):
    def __init__(
        self, rows: Rows, states: Mapping[str, Column], history: History, inputs: Sequence[Column]
    ) -> None:
        """inputs are those of the step, with anything in the gradient's place."""
        super().__init__(rows, states)
        self.history, self._inputs = history, inputs
        self._kept: Replay | None = None

    @property
    def _replay(self) -> Replay:
        if not self._kept or self._kept.marks is not self.marks.dense:  # The table may have grown.
            inputs = [column.dense for column in self._inputs]
            self._kept = Replay(self.history, inputs, self.marks.dense)
        return self._kept

    def catching_up(self, rows: Dense) -> Step:
        if self._replay.takes_repeats:
            return self._replay.launch(rows)
        with activated(self.rows.ctx):
            return self._replay.launch(group_rows(rows.array, self.rows.size, padded=True))

    def current(self, rows: Array) -> Dense:
        weight = self.rows.columns[WEIGHT].dense.spec
        out = Dense.empty(weight.but(shape=(len(rows), weight.width)))
        self._replay.reading(Dense(rows), out)()
        return out

    def settle(self, start: int, stop: int) -> None:
        self._replay.catch_up(range(start, stop))

    def stepped(self) -> Step:
        """Each step also brings a slice of the table up to date, which keeps the history short."""
        sweep = self._replay.counted(self.rows.count)
        self.marks.initial = self.history.count
        return sweep
