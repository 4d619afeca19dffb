"""Which rows a table's step visits, and how the others make up for it."""

import collections
import functools
import typing
from collections.abc import Sequence
from typing import Generic

from nd.tables.catch_up import CatchUp
from nd.tables.core import TableCore
from nd.tables.history import History, why_inexact
from nd.tables.index import WEIGHT
from nd.tables.pending import MARK, MARKS
from nd.tables.replay import Replaying
from nd.tables.states import clock
from nd.update.front import A
from nd.update.members import Member
from nd.update.method import Setup
from nd.update.precision import MASTER
from opreg.core.dtypes import widened
from opreg.core.params import Params
from opreg.device.context import CPU, activated
from opreg.device.memory import prefer_huge_pages
from opreg.rules import replay, variants
from opreg.rules.idle import Idle
from opreg.rules.update_rule import LAZY
from opreg.runtime.compute import Step
from opreg.storage import Column, Dense, RowSlices, RowSparse, Storage

LISTED_ROWS, CATCH_UP, REPLAY, EVERY_ROW = "listed rows", "catch-up", "replay", "every row: "
_SHARED = "another array shares the memory of the weight or of a state"
_UNSEEN = "only the device knows which steps are skipped"
_REMEDIES = {
    _SHARED: "drop that array or keep a copy instead, and under PyTorch call convert()",
    _UNSEEN: "leave out capturable=True",
}


class Cohort:
    """What one step is for all the tables of a group that have taken as many."""

    def __init__(self, setup: Setup, number: int) -> None:
        self.setup, self.number = setup, number
        self._able = LAZY in setup.recipe.op.params_by_name
        self._params: dict[object, Params] = {}

    @functools.cached_property
    def lazy(self) -> bool:
        """Whether the rule leaves out the rows that a sparse gradient does not list."""
        return self._able and bool(self.setup.recipe.keywords(self.number).get(LAZY, True))

    @functools.cached_property
    def idle(self) -> Idle | None:
        """The host cannot know a capturable step's numbers."""
        return (
            self.setup.recipe.idle(self.number) if self._able and not self.setup.counted else None
        )

    @functools.cached_property
    def leaves_others(self) -> bool:
        return bool(self.idle and self.idle.changes_nothing)

    @functools.cached_property
    def is_closed(self) -> bool:
        return bool(self.idle and not why_inexact(self.idle))

    def params_for(self, member: Member[A]) -> Params:
        flags = member.flags | {LAZY: True}
        if (key := (member.op, member.noise, *flags.items())) not in self._params:
            keywords = self.setup.keywords(self.number, member.noise)
            self._params[key] = member.op.parse(keywords | flags)
        return self._params[key]


class TableUpdate(Generic[A]):
    """The steps of one table, for as long as it has the same arrays.

    Each calls choose(), begin() and, if it is taken, end().
    """

    cohort: Cohort
    path: str
    rows: Dense | None
    """The places that the present step updates, unless it updates all."""
    noting: Step | None
    """What keeps its numbers for replay. It has to run before the update."""

    def __init__(self, table: TableCore, member: Member[A]) -> None:
        self.table, self.member, weight = table, member, member.weight
        member.op, member.flags[LAZY] = variants.with_lazy_rows(member.op), False
        own = table.states.columns if table.states else {}
        self.states = {n: own.get(n) or Column(each, 0) for n, each in member.operands.items()}
        self.real = widened(weight.spec.dtype)
        arrays = [member.operands.get(MASTER, weight), *member.operands.values()]
        self._is_exact = all(each.spec.dtype == self.real for each in arrays)
        """Whether nothing is rounded at random."""
        self._idle_steps: dict[object, replay.IdleStep | str] = {}
        self._obstacle = None
        if not all(each.plain for each in (weight, *arrays)):
            self._obstacle = "the weight or a state is not contiguous"
        elif not (table.states or table.views.watch(table, member.states)):
            self._obstacle = _SHARED
        if weight.spec.ctx is CPU and weight.plain and not table.states:
            prefer_huge_pages(weight.address, weight.spec.nbytes, now=True)  # Training repays it.

    def choose(self, cohort: Cohort, *, dense: bool) -> bool:
        """Returns whether the member's call has changed."""
        self.cohort = cohort
        if dense:
            return False
        self.path, flags = self._path(cohort), self.member.flags
        before, flags[LAZY] = flags[LAZY], not self.path.startswith(EVERY_ROW)
        return before != flags[LAZY]

    def _path(self, cohort: Cohort) -> str:
        if (self.table.sparse and cohort.lazy) or cohort.leaves_others:
            return LISTED_ROWS
        if self._obstacle:
            return EVERY_ROW + self._obstacle
        if self.table.views.is_shared():
            return EVERY_ROW + _SHARED
        if cohort.is_closed and self._is_exact:
            return CATCH_UP
        if cohort.setup.counted and cohort.setup.skips:
            return EVERY_ROW + _UNSEEN
        idle = self._idle_step()
        return EVERY_ROW + idle if isinstance(idle, str) else REPLAY

    def _idle_step(self) -> replay.IdleStep | str:
        params = self.cohort.params_for(self.member)
        if params.static not in self._idle_steps:
            gradient = RowSparse.empty(self.member.weight.spec.but(stype="row_sparse"))
            plan, _ = self.member.planned(params, gradient)
            self._idle_steps[params.static] = replay.idle_step_of(plan)
        return self._idle_steps[params.static]

    def begin(self, gradient: Storage | None) -> Storage | None:
        """Takes the gradient, unless it is plainly dense, and returns any other to step by."""
        table, self.rows, self.noting = self.table, None, None
        if not isinstance(gradient, RowSlices | RowSparse):
            self.path = EVERY_ROW + table.why_dense
            if table.pending or table.states:
                table.expose(writing=True)
            return None
        if self.path.startswith(EVERY_ROW):
            reason = self.path.removeprefix(EVERY_ROW)
            remedy = _REMEDIES.get(reason, "use another optimizer for it, or sparse=True")
            table.cost.note(f"{reason}; {remedy}")
            table.expose(writing=True)
            return None
        if table.pending and not self._can_follow():
            table.settle()
        if self.path == REPLAY:
            self._begin_replay()
        if table.states:
            with activated(gradient.spec.ctx):
                gradient = table.index.placed(gradient)
        # Padding spares a GPU the wait for their number.
        self.rows = (gradient.padded if isinstance(gradient, RowSlices) else gradient).rows
        return gradient

    def _can_follow(self) -> bool:
        """Whether the rows that are behind can miss this step too."""
        pending = self.table.pending
        if self.path == REPLAY and isinstance(pending, Replaying):
            idle = typing.cast(replay.IdleStep, self._idle_step())
            return pending.has(self.states) and pending.history.accepts(idle)
        return self.path == CATCH_UP and isinstance(pending, CatchUp) and pending.has(self.states)

    def _begin_replay(self) -> None:
        table, rows = self.table, self.table.index.rows
        idle = typing.cast(replay.IdleStep, self._idle_step())
        if not isinstance(pending := table.pending, Replaying):
            table.expose(writing=True)  # Every row will move, whether or not it has been made.
            weight = rows.columns[WEIGHT]
            rows.add_column(MARKS, (), MARK)
            inputs = [weight, weight, *self.states.values()]
            history = replay.History(idle, rows.ctx)
            table.pending = pending = Replaying(rows, self.states, history, inputs)
        inputs_now = self.member.inputs(self.member.weight)
        self.noting = pending.history.noting(idle, self.cohort.params_for(self.member), inputs_now)

    def begin_catch_up(self, history: History, idle: Idle) -> None:
        table, rows = self.table, self.table.index.rows
        table.settle()
        if idle.peak_of:
            rows.note_changes()
        rows.add_column(MARKS, (), MARK, history.steps)
        (pending := CatchUp(rows, self.states, history)).raise_peak(idle)
        table.pending = pending

    def end(self) -> Step | None:
        """Returns any work that is left for when its rows have been marked."""
        table, cohort = self.table, self.cohort
        table.update_path = self.path
        table.cost.count_step()
        if table.states:
            table.states.last_step = next(clock)
            table.index.stepped()
            if cohort.idle and not (table.sparse and cohort.lazy):
                table.states.new_rows.decay.advance(cohort.idle, self.real)
        return table.pending.stepped() if table.pending and self.rows else None


def share_histories(updates: Sequence[TableUpdate[A]]) -> dict[History, Idle]:
    """Gives each table a history that can take its step, and that no other step will change."""
    if not updates:
        return {}
    sharing = collections.defaultdict[tuple[History | None, Cohort], list[TableUpdate[A]]](list)
    for update in updates:
        pending = update.table.pending
        sharing[pending.history if isinstance(pending, CatchUp) else None, update.cohort].append(
            update
        )
    histories, lacking = dict[History, Cohort](), list[TableUpdate[A]]()
    for (history, cohort), own in sharing.items():
        if not (history and cohort.idle and history.can_take(cohort.idle)):
            lacking += own
        elif len(own) == len(history.users):
            histories[history] = cohort
        elif history.steps < (capacity := _capacity_for(own)):
            histories[copy := history.copy(capacity)] = cohort
            for update in own:
                typing.cast(CatchUp, update.table.pending).follow(copy)
        else:
            lacking += own
    known = {(cohort, each.real, each.ctx): each for each, cohort in histories.items()}
    for update in lacking:
        key = cohort, real, ctx = update.cohort, update.real, update.table.index.rows.ctx
        idle = typing.cast(Idle, cohort.idle)
        if key not in known:
            capacity = _capacity_for([each for each in lacking if each.cohort is cohort])
            known[key] = History(idle.form, real, ctx, capacity)
            histories[known[key]] = cohort
        update.begin_catch_up(known[key], idle)
    return {history: typing.cast(Idle, cohort.idle) for history, cohort in histories.items()}


def _capacity_for(updates: Sequence[TableUpdate[A]]) -> int:
    return History.capacity_for(max(update.table.index.rows.size for update in updates))
