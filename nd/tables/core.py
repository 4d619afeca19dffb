"""What a table is on either front: rows that lookups bring up to date, and steps leave behind."""

from collections.abc import Sequence
from typing import Any

from nd.tables.catch_up import Lag, Trained
from nd.tables.history import why_inexact
from opreg import Array
from opreg.core.dtypes import widened
from opreg.core.forking import forkable_lock
from opreg.device.context import activated
from opreg.rules.idle import Idle
from opreg.storage import Dense, RowSlices, RowSparse, Storage, checked_indices

LISTED_ROWS, CATCH_UP, EVERY_ROW = "listed rows", "catch-up", "every row"

_writing = forkable_lock()  # A read may write, and threads that only read expect to be safe.


class TableCore:
    """A front calls locate() for a lookup, and settle() before any other read or write."""

    weight: Dense

    def __init__(self) -> None:
        self.sparse = False
        """Whether its gradient means that the other rows stay, rather than that theirs is 0."""
        self.lag: Lag | None = None
        """None while every row is up to date."""
        self.update_path: str | None = None

    def locate(self, ids: Array) -> Array:
        """The weight's row for each id, flat and checked. Those rows are then up to date."""
        with activated(self.weight.spec.ctx):
            rows = checked_indices(ids, self.weight.spec.shape[0], "id")
        self._catch_up(rows)
        return rows

    def _catch_up(self, rows: Array) -> None:
        with _writing:
            if self.lag:
                self.lag.catch_up(rows)

    def settle(self) -> None:
        """Brings every row of the weight and of its states up to date."""
        with _writing:
            if self.lag:
                self.lag.settle()
                self.lag = None

    def watch(self, states: Sequence[Any]) -> bool:
        """Makes the front's arrays settle when read. False if the rows can be seen another way."""
        raise NotImplementedError

    def follow(self, trained: Trained, idle: Idle | None, rows: Array) -> None:
        """Readies the rows that a step will update. idle is given if the rest are to catch up."""
        if self.lag and not (idle and self.lag.can_follow(trained, idle)):
            self.settle()
        self._catch_up(rows)
        if idle and not self.lag:
            self.lag = Lag(trained, idle)


class Visit:
    """One step of one table. An optimizer makes it, and calls begin() and, if it steps, end()."""

    def __init__(
        self,
        table: TableCore,
        trained: Trained,
        idle: Idle | None,
        *,
        lazy: bool,
        watched: bool,
    ) -> None:
        """lazy says that the rule can leave rows out, and watched that every read will be seen."""
        self.table, self._trained, self._idle = table, trained, None
        if (table.sparse and lazy) or (idle and idle.changes_nothing):
            self.path = LISTED_ROWS
        elif reason := _why_every_row(trained, idle):
            self.path = f"{EVERY_ROW}: {reason}"
        elif not watched:
            self.path = f"{EVERY_ROW}: another array shares the memory of the weight or of a state"
        else:
            self.path, self._idle = CATCH_UP, idle

    @property
    def listed(self) -> bool:
        """Whether the update is to visit only the rows that the gradient lists."""
        return self.path in (LISTED_ROWS, CATCH_UP)

    def begin(self, gradient: Storage | None) -> None:
        """Takes the gradient, if it is not a plain dense one. It changes nothing visible."""
        if isinstance(gradient, RowSlices | RowSparse):
            self._rows = gradient.rows.array
            self.table.follow(self._trained, self._idle, self._rows)
        else:
            self.path, self._idle = f"{EVERY_ROW}: the gradient is dense", None
            self.table.settle()

    def end(self) -> None:
        self.table.update_path = self.path
        if self._idle and self.table.lag:
            self.table.lag.advance(self._idle, self._rows)


def _why_every_row(trained: Trained, idle: Idle | None) -> str | None:
    if idle is None:
        return "with these options, the optimizer has no closed form for a row without a gradient"
    weight = trained.weight.spec
    arrays = [trained.master or trained.weight, *trained.states.values()]
    if any(each.spec.dtype != widened(weight.dtype) for each in arrays):
        return "the weight or a state is rounded at random in each step"
    if not all(each.plain for each in [trained.weight, *arrays]):
        return "the weight or a state is not contiguous"
    return why_inexact(idle)
