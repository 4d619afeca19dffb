"""From a table to the head that describes it, and from a head to a table's parts."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from nd.tables.catch_up import CatchUp
from nd.tables.core import TableCore
from nd.tables.history import MOMENTS, History, divides
from nd.tables.index import WEIGHT, Index, KeyedIndex, SparseIndex
from nd.tables.new_rows import NewRows
from nd.tables.pending import MARKS
from nd.tables.states import SCHEDULE_STEP, STATE, StateColumns
from nd.tables.stored.head import HISTORY, Behind, ColumnLayout, Head, Progress
from nd.update.members import STEP, count_of
from nd.update.precision import MASTER
from opreg.core.dtypes import widened
from opreg.core.errors import OpregValueError
from opreg.device.context import Context
from opreg.storage import KeyedRows
from opreg.storage.backing import Backing
from opreg.storage.id_map import Ids
from opreg.storage.keyed import size_for


def stored_part(table: TableCore | None) -> StateColumns:
    if not (table and table.states):
        raise OpregValueError("this is for a table that is keyed, or has a path")
    return table.states


def outline_of(table: TableCore) -> Head:
    """The head without the optimizer's progress or the steps that rows have missed."""
    rows, new = stored_part(table).rows, stored_part(table).new_rows
    initials = {STATE + name: initial for name, initial in new.initials.items()}
    columns = {
        name: ColumnLayout(each.dense.spec.shape[1:], each.dense.spec.dtype, initials.get(name, 0))
        for name, each in rows.columns.items()
    }
    sizes = rows.count, rows.limit, rows.capacity
    return Head(*sizes, new.seed, columns, copy.deepcopy(new.decay), init=new.needs_init)


def head_of(table: TableCore) -> Head:
    """The table as it is. Rows that catch up in closed form need not do so for this."""
    states = stored_part(table)
    with table.guard:
        if not isinstance(table.pending, CatchUp):
            table.settle()  # Only this version of a rule could replay its steps.
        head = outline_of(table)
        if states.optimizer:
            carried = dict(states.options)
            step = count_of(table.views.to_host(states.entries.get(STEP, 0)))
            schedule_step = count_of(carried.pop(SCHEDULE_STEP, 0))
            head.progress = Progress(states.optimizer, step, schedule_step, carried)
        for name, value in states.entries.items():
            if name != STEP and value is not None:
                head.arrays[STATE + name] = table.views.to_host(value)
        if isinstance(table.pending, CatchUp):
            head.behind = Behind(*table.pending.history.form, waiting=0)
            head.arrays[HISTORY] = table.pending.history.matrices()
    return head


def parts_for(
    head: Head,
    count: int,
    ctx: Context,
    backing: Backing,
    init: Callable[[Ids], ArrayLike] | None,
    padding: int | None,
) -> tuple[Index, StateColumns]:
    """The head's columns as the backing has them, with room for count rows and no ids."""
    size, ((width,), dtype, _) = head.limit or size_for(count, head.capacity), head.columns[WEIGHT]
    rows = KeyedRows(ctx, backing, size=size, limit=head.limit, capacity=head.capacity)
    new = NewRows(width, dtype, head.seed, init, head.init or bool(init), padding, head.decay)
    for name, (row, dtype, initial) in head.columns.items():
        column = rows.columns[name] = rows.opened(name, row, dtype, 0, ctx)
        if name == WEIGHT:
            column.initial = new.weights
        elif name != MARKS:
            new.initials[state := name.removeprefix(STATE)] = initial
            column.initial = functools.partial(new.states, state)
    return (KeyedIndex if head.limit is None else SparseIndex)(rows), StateColumns(rows, new)


def take_progress(table: TableCore, head: Head) -> None:
    """Gives the table the head's count, options and states without rows, and shows them."""
    states = stored_part(table)
    if head.progress:
        states.optimizer, states.entries[STEP], schedule_step, carried = head.progress
        states.options = {SCHEDULE_STEP: schedule_step, **carried}
        for name, values in head.arrays.items():
            if name.startswith(STATE):
                states.entries[name.removeprefix(STATE)] = table.views.from_host(table, values)
    for shown in list(table.shown.values()):
        shown.restore_options()


@contextlib.contextmanager
def replacing(
    table: TableCore,
    head: Head,
    count: int,
    ctx: Context | None = None,
    continuing: StateColumns | None = None,
) -> Iterator[None]:
    """Drops every row, for a block that writes so many new ones. The table keeps its own limits.

    The progress is the head's, unless the optimizer of `continuing` goes on.
    """
    old = stored_part(table)
    backing, init, padding = old.rows.backing, old.new_rows.init, old.new_rows.padding
    head = dataclasses.replace(head, limit=old.rows.limit, capacity=old.rows.capacity)
    with table.guard:
        backing.clear()
        backing.begin()
        table.unusable = "a load into this table failed halfway; load it again"
        table.index.retired, table.pending = True, None
        table.index, new = parts_for(head, count, ctx or old.rows.ctx, backing, init, padding)
        table.states = new
        new.rows.reserve(count)
        yield
        new.rows.reindex(count)
        if continuing:
            vars(new).update(vars(old), rows=new.rows, new_rows=new.new_rows, ahead_of_rows=False)
        else:
            take_progress(table, head)
        table.unusable = None
        backing.end()


def history_of(head: Head, ctx: Context) -> History | None:
    """What the rows that were behind have missed."""
    if (MARKS in head.columns) != (head.behind is not None):
        raise OpregValueError("the rows' marks and their history do not go together")
    if head.behind is None:
        return None
    kept, momentum, squares, waiting = head.behind
    weight, runs = head.columns[WEIGHT], head.arrays.get(HISTORY, np.empty(0))
    real, steps = widened(weight.dtype), runs.shape[2] - 1 if runs.ndim == 4 else -1
    names = [name for name in (*kept, momentum, squares) if name is not None]
    names += [MASTER] * (real != weight.dtype)
    matrices = len(kept) + (MOMENTS if divides(form := (kept, momentum, squares)) else 1)
    layouts = (head.columns.get(f"{STATE}{name}", ())[:2] for name in names)
    suits = waiting <= steps and runs.shape == (matrices, 2, steps + 1, 2)
    if not (suits and all(layout == (weight.row, real) for layout in layouts)):
        raise OpregValueError("the history of catch-up does not suit the states")
    capacity = History.capacity_for(head.limit or size_for(head.count, head.capacity))
    history = History(form, real, ctx, max(steps, capacity))
    history.restore(runs.astype(np.float64), waiting)
    return history


def resume(table: TableCore, history: History) -> None:
    """Leaves rows behind as their marks say."""
    states = stored_part(table)
    states.rows.columns[MARKS].initial = history.steps
    table.pending = CatchUp(states.rows, states.columns, history)
