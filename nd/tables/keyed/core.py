"""A table over KeyedRows, on either front."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nd.tables.catch_up import Lag, Trained
from nd.tables.core import TableCore, Trainer, writing
from nd.tables.history import History
from nd.tables.keyed.head import MARK, MARKS, WEIGHT, Head
from nd.tables.keyed.states import TableStates
from nd.update.method import Setup
from opreg import Array
from opreg.core.dtypes import widened
from opreg.core.errors import OpregRuntimeError, OpregValueError
from opreg.device.context import CPU, Context, moved
from opreg.rules.idle import Idle
from opreg.runtime.compute import Step
from opreg.storage import Dense, KeyedRows, RowSlices, RowSparse
from opreg.storage.changes import Log
from opreg.storage.homes import Home
from opreg.storage.id_map import Ids
from opreg.storage.initial import normal_rows
from opreg.storage.keyed import size_for


class Origin(NamedTuple):
    """What new rows are made by, beside the seed."""

    init: Callable[[Ids], Array] | None = None
    padding: int | None = None
    """The id whose row starts as zeros."""


class KeyedTable(TableCore):
    """Its weight, the optimizer's states and the marks of catch-up are columns of one KeyedRows.

    Without a limit, users see the weight and its gradient by place. With one they see both by id:
    a gradient lists ids until the step, and any other read first puts all rows in order.
    """

    def __init__(self, head: Head, ctx: Context, origin: Origin, home: Home | None = None) -> None:
        super().__init__()
        self.ctx, self.origin, self.home = ctx, origin, home or Home()
        self.limit, self.capacity = head.limit, head.capacity
        self.states = TableStates(self)
        self.fault: str | None = None
        """Why it cannot be used, if it cannot."""
        self._graded = Log()
        """The places that backward passes have reached since the last step."""
        self.restart(head, head.count)

    param: Any = None
    """The front's array for the weight."""
    on_collection: Callable[["KeyedTable"], None] | None = None

    def __del__(self) -> None:
        if self.on_collection:
            self.on_collection(self)

    @property
    def count(self) -> int:
        return self.rows.count

    # What a front supplies.

    def array_over(self, dense: Dense) -> Any:
        """A watched array on a column."""
        raise NotImplementedError

    def rebind(self) -> None:
        """Puts the front's weight on the present column, and lengthens its gradient to match."""
        raise NotImplementedError

    def attach(self, param: Any) -> None:
        self.param = param
        self.refresh()

    def restart(self, head: Head, count: int) -> None:
        """Takes the head's columns as the home has them, with room for count rows and no ids."""
        size = self.limit or size_for(count, self.capacity)
        rows = KeyedRows(self.ctx, self.home, size=size, limit=self.limit, capacity=self.capacity)
        for name, (row, dtype, _) in head.columns.items():
            ctx = CPU if name == MARKS else self.ctx
            rows.columns[name] = rows.opened(name, row, dtype, self.initial_of(name), ctx)
        rows.on_growth, rows.on_eviction = self.refresh, self._check_eviction
        self.rows, self.lag, self.seed, self.unseen = rows, None, head.seed, head.unseen
        self.weight = rows.columns[WEIGHT].dense
        self.reused = Log()
        """The places that have passed to other ids since the last step or load."""
        self.states.restart(head)

    @contextlib.contextmanager
    def replacing(self, head: Head, count: int) -> Iterator[None]:
        """Drops every row, for a block that writes so many new ones and counts them."""
        with writing:
            self.home.clear()
            self.home.begin()
            self.fault = "a load into this table failed halfway; load it again"
            self.param.grad, self._graded = None, Log()
            self.restart(head, count)
            self.refresh()
            self.rows.reserve(count)
        yield
        with writing:
            self.rows.reindex(count)
            self.fault = None
            self.home.end()
            self.states.adopt()

    def refresh(self) -> None:
        """Points all that holds a column at its present memory."""
        self.weight = self.rows.columns[WEIGHT].dense
        self.states.refresh()
        if self.lag:
            self.resume_lag(self.lag.history)
        self.rebind()

    def initial_of(self, name: str) -> Callable[[Ids], Array]:
        if name == MARKS:
            return lambda ids: self.lag.history.steps if self.lag else 0
        if name == WEIGHT:
            return lambda ids: self.drawn(ids, self.unseen.weight)
        return functools.partial(self.states.first_rows, name)

    def drawn(self, ids: Ids, factor: float) -> Array:
        """A multiple of the weights that these ids have at step 0."""
        spec, (init, padding) = self.weight.spec, self.origin
        rows = np.asarray(init(ids.copy())) if init else normal_rows(ids, spec.width, self.seed)
        if rows.shape != (len(ids), spec.width):
            raise OpregValueError(
                f"init gave the shape {rows.shape} for {len(ids)} rows of width {spec.width}"
            )
        rows = rows.astype(spec.dtype, copy=bool(init)).astype(widened(spec.dtype), copy=False)
        if padding is not None:
            rows[ids == padding] = 0
        return rows if factor == 1 else rows * factor

    def check(self) -> None:
        if self.fault:
            raise OpregRuntimeError(self.fault)

    def locate(self, ids: Array, training: bool = True) -> Array:
        """Outside training, an id that a table without a limit has not seen gets the row -1."""
        add = training or self.limit is not None
        with writing:
            self.check()
            self.states.adopt()
            if self.param.grad is None:
                self._graded = Log()
            places = self.rows.locate(ids, add)
            self._catch_up(places if add else places[places >= 0])
        return places

    def _catch_up(self, rows: Array) -> None:
        with writing:
            if self.lag:
                self.rows.note_changes(rows)
                self.lag.catch_up(rows)

    def row_of(self, id_: int) -> int | None:
        row = int(moved(self.rows.locate(np.array([id_]), add=False), CPU)[0])
        return None if row < 0 else row

    def note_changes(self, rows: Array) -> None:
        self.rows.note_changes(rows)

    def begin_lag(self, trained: Trained, history: History) -> None:
        marks = self.rows.add_column(MARKS, (), MARK, history.steps, CPU)
        marks.initial = self.initial_of(MARKS)
        self.resume_lag(history)

    def resume_lag(self, history: History) -> None:
        self.lag = Lag(self.states.trained(), history, self.rows.columns[MARKS].dense.array)

    def end_lag(self) -> None:
        with writing:
            if self.lag:
                self.rows.note_changes()
                super().end_lag()
                self.rows.drop_column(MARKS)

    def settle(self) -> None:
        with writing:
            self.check()
            self.states.adopt()
            if self.limit is not None and not self.rows.in_order:
                self._check_fits()
            self.end_lag()
            self.rows.note_changes()
            if self.limit is None:
                self.rows.reserve(self.rows.size)
            else:
                self.rows.fill()

    def _check_fits(self) -> None:
        size = sum(column.dense.spec.nbytes for column in self.rows.columns.values())
        if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise OpregRuntimeError(
                f"this needs every row of a table of {size / 1e9:.0f} GB, which is more than the "
                "memory; use lookups, save(), and an optimizer that visits only the listed rows"
            )

    def gradient_rows(self, rows: Array) -> Callable[[Array], Array]:
        own, moves, keys = self.rows, self.rows.moves, self.rows.ids
        places = moved(rows, CPU) if self.capacity else np.empty(0, np.int64)
        places = places[places >= 0]
        ids = keys[places]

        def checked(listed: Array) -> Array:
            if own is not self.rows:
                raise OpregRuntimeError("the table was loaded between a lookup and its gradient")
            if self.limit is not None:
                return keys[listed]
            if moves != own.moves and (own.ids[places] != ids).any():
                raise self._too_small()
            self._graded.add(places)
            return listed

        return checked

    def _check_eviction(self, places: Ids) -> None:
        if np.isin(places, self._graded.sorted()).any():
            raise self._too_small()
        self.reused.add(places)

    def _too_small(self) -> Exception:
        return OpregRuntimeError(
            f"one step needs more ids than the capacity, {self.capacity}; a gradient would be lost"
        )

    # What an optimizer asks.

    def enrol(self, trainer: Trainer) -> None:
        if not self.fault:
            with writing:
                self.states.enrol(trainer)

    def make_states(self, setup: Setup) -> None:
        self.check()
        self.states.complete(setup)

    def column_of(self, array: object) -> Dense | None:
        return self.weight if array is self.param else self.states.column_of(array)

    def placed(self, gradient: RowSlices | RowSparse) -> RowSlices | RowSparse:
        self.check()
        if self.limit is not None:  # Kernels on listed rows do not need them to ascend.
            places, shape = Dense.adopt(self.rows.locate(gradient.rows.array)), gradient.spec.shape
            if isinstance(gradient, RowSparse):
                gradient = RowSparse(gradient.values, places, shape)
            else:
                groups = gradient.groups._replace(rows=places)
                gradient = RowSlices(gradient.values, groups, shape, gradient.spec.stype)
        elif len(listed := gradient.rows.array) and listed[-1] >= self.rows.count:
            raise OpregValueError("its gradient lists a row that no id has")
        self.rows.note_changes(gradient.rows.array)
        return gradient

    def guarded(self, step: Step) -> Step:
        def run() -> None:
            self.home.begin()
            step()
            self.home.end()

        return run

    def stepped(self, idle: Idle | None) -> None:
        self._graded, self.reused = Log(), Log()
        if idle:
            self.unseen.advance(idle, widened(self.weight.spec.dtype))
