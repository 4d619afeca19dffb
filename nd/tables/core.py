"""What a table is on either front: rows that lookups bring up to date, and steps leave behind."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nd.tables.catch_up import DeviceLag, Lag, Trained
from nd.tables.history import History, why_inexact
from opreg import Array
from opreg.core.dtypes import widened
from opreg.core.interrupts import Guard
from opreg.device.context import CPU, activated, array_module
from opreg.rules.idle import Idle
from opreg.storage import Dense, RowSlices, RowSparse, Storage, checked_indices

if TYPE_CHECKING:
    from nd.update.front import Front
    from nd.update.method import Method, Setup
    from opreg.runtime.compute import Step

LISTED_ROWS, CATCH_UP, EVERY_ROW = "listed rows", "catch-up", "every row"

writing = Guard()  # A read may write, and threads that only read expect to be safe.


class Trainer(NamedTuple):
    """An optimizer, as one of its parameters sees it."""

    method: Method
    front: Front
    group: Any
    states: MutableMapping[Any, Any]
    param: Any


class TableCore:
    """A front calls locate() for a lookup, and settle() before any other read or write."""

    weight: Dense

    def __init__(self) -> None:
        self.sparse = False
        """Whether its gradient means that the other rows stay, rather than that theirs is 0."""
        self.lag: Lag | None = None
        """None while every row is up to date."""
        self.update_path: str | None = None

    @property
    def count(self) -> int:
        """How many of the weight's rows, from the first, are in use."""
        return self.weight.spec.shape[0]

    def locate(self, ids: Array, training: bool = True) -> Array:
        """The weight's row for each id, flat and checked. Those rows are then up to date."""
        with activated(self.weight.spec.ctx):
            rows = checked_indices(ids, self.count, "id")
        self._catch_up(rows)
        return rows

    def _catch_up(self, rows: Array) -> None:
        with writing:
            if self.lag:
                self.lag.catch_up(rows)

    def settle(self) -> None:
        """Readies the weight and its states for a read or a write of any row."""
        self.end_lag()

    def begin_lag(self, trained: Trained, history: History) -> None:
        with activated(ctx := trained.weight.spec.ctx):
            marks = array_module(ctx).zeros(self.count, np.int32)
        self.lag = (Lag if ctx is CPU else DeviceLag)(trained, history, marks)

    def end_lag(self) -> None:
        """Brings every row up to date."""
        with writing:
            if self.lag:
                self.lag.settle(self.count)
                self.lag = None

    def watch(self, states: Sequence[Any]) -> bool:
        """Makes the front's arrays settle when read. False if the rows can be seen another way."""
        raise NotImplementedError

    def follow(self, trained: Trained, idle: Idle | None, rows: Array) -> None:
        """Readies the rows that a step will update. idle is given if the rest are to catch up."""
        if self.lag and not (idle and self.lag.can_follow(trained, idle)):
            self.end_lag()
        self._catch_up(rows)
        if idle and not self.lag:
            spec = trained.weight.spec
            # A GPU's lookup pays for the whole history, and its rows settle quickly.
            capacity = History.capacity_for(spec.shape[0] if spec.ctx is CPU else 0)
            self.begin_lag(trained, History(idle, widened(spec.dtype), capacity))

    # The rest matters to a table whose rows are not at the places of their ids.

    def row_of(self, id_: int) -> int | None:
        """The weight's row for an id, if it has one."""
        return id_

    def gradient_rows(self, rows: Array) -> Callable[[Array], Array]:
        """For the backward pass of a lookup: from its rows to those that the gradient lists."""
        return lambda listed: listed

    def note_changes(self, rows: Array) -> None:
        """Is told before located rows are written."""

    def enrol(self, trainer: Trainer) -> None:
        """Is told of an optimizer that has been made for it, has loaded, or is about to step."""

    def make_states(self, setup: Setup) -> None:
        """May put states of its own into that optimizer's dict, which then makes none."""

    def column_of(self, array: object) -> Dense | None:
        """The memory of the weight or of such a state, whose rows may be behind."""
        return None

    def placed(self, gradient: RowSlices | RowSparse) -> RowSlices | RowSparse:
        """The gradient of a step on the listed rows, with the weight's rows for its own."""
        return gradient

    def guarded(self, step: Step) -> Step:
        return step

    def stepped(self, idle: Idle | None) -> None:
        """Is told of a step, and of its closed form for other rows if they move and it has one."""


class Visit:
    """One step of one table. An optimizer makes it, and calls begin() and, if it steps, end()."""

    def __init__(
        self,
        table: TableCore,
        trained: Trained,
        idle: Idle | None,
        *,
        lazy: bool,
        states: Sequence[object] | None,
    ) -> None:
        """lazy says that the rule can leave rows out.

        states are the front's arrays, or None if the table is behind several parameters.
        """
        self.table, self._trained, self._idle = table, trained, None
        self._others = None if table.sparse and lazy else idle
        if (table.sparse and lazy) or (idle and idle.changes_nothing):
            self.path = LISTED_ROWS
        elif reason := _why_every_row(trained, idle):
            self.path = f"{EVERY_ROW}: {reason}"
        elif states is None or not table.watch(states):
            self.path = f"{EVERY_ROW}: another array shares the memory of the weight or of a state"
        else:
            self.path, self._idle = CATCH_UP, idle

    @property
    def listed(self) -> bool:
        """Whether the update is to visit only the rows that the gradient lists."""
        return self.path in (LISTED_ROWS, CATCH_UP)

    def begin(self, gradient: Storage | None) -> Storage | None:
        """Takes the gradient, if it is not a plain dense one, and returns the one to step by.

        It changes nothing visible.
        """
        if not isinstance(gradient, RowSlices | RowSparse):
            self.path, self._idle = f"{EVERY_ROW}: the gradient is dense", None
        elif self.listed:
            with activated(gradient.spec.ctx):
                gradient = self.table.placed(gradient)
            # Padding repeats a row, and spares a GPU the wait for their number.
            listed = gradient.padded if isinstance(gradient, RowSlices) else gradient
            self._rows = listed.rows.array
            self.table.follow(self._trained, self._idle, self._rows)
            return gradient
        self.table.settle()
        return gradient

    def end(self) -> None:
        self.table.update_path = self.path
        self.table.stepped(self._others)
        if self._idle and self.table.lag:
            self.table.lag.raise_peak(self._idle, self.table.count)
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
