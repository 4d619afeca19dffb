"""The tables' side of an optimizer: it holds their locks, and lets each take part in a step."""

import weakref
from collections.abc import Callable, Sequence
from typing import Generic

from nd.tables.core import Locks, TableCore
from nd.tables.history import History
from nd.tables.paths import CATCH_UP, Cohort, TableUpdate, share_histories
from nd.tables.states import TableState, clock
from nd.update.front import A, Front, GradientInfo
from nd.update.method import Method, Setup
from nd.update.parameters import Groups, ParameterSet, params_of
from nd.update.states import State, StatesOf, same_objects
from opreg.core.errors import placed
from opreg.device.gpus import is_capturing, refuse_capture
from opreg.kernel.backends import run_together
from opreg.rules.idle import Idle
from opreg.storage import Storage
from opreg.storage.indices import mark_rows


class TableSteps(Generic[A]):
    """The engine's hooks for one optimizer."""

    def __init__(
        self, method: Method, front: Front[A], table_of: Callable[[A], TableCore | None]
    ) -> None:
        self._method, self._front, self._table_of = method, front, table_of
        self._made = next(clock)
        self._tables: dict[A, TableCore] = {}
        self._shown: dict[A, TableState] = {}
        """For the tables that hold their states."""
        self._attached: tuple[Sequence[A], StatesOf[A], int] = (), {}, -1
        self._locks = Locks(())
        self._members = weakref.WeakKeyDictionary[
            ParameterSet[A], dict[int, TableUpdate[A] | None]
        ]()
        """For each set of parameters: its tables, by their places."""
        self._updates: dict[int, TableUpdate[A]] = {}
        """Those of the present step."""
        self._histories: dict[History, Idle] = {}
        self._begun: list[TableCore] = []
        """The tables in files or with keys that the present step has begun to write."""

    def is_attached(self, params: Sequence[A], states: StatesOf[A]) -> bool:
        known, known_states, latest = self._attached
        if states is not known_states or latest != TableCore.latest:  # A model may be converted.
            return False
        return same_objects(params, known) and all(
            states.get(param) is shown for param, shown in self._shown.items()
        )

    def attach(self, groups: Groups, states: StatesOf[A]) -> None:
        self._attached, known = (params_of(groups), states, TableCore.latest), self._tables.copy()
        new = set()
        for group in groups:
            for param in group["params"]:
                if not (table := self._table_of(param)):
                    continue
                self._tables[param] = table
                if param in self._shown:
                    self._shown[param].group = group
                elif table.states:
                    self._shown[param] = self._view(param, group)
                    new.add(param)
        if self._tables != known:  # shard() gives a weight a new table.
            self._locks = Locks(self._tables.values())
            self._members.clear()
        for param in new:
            if not states.get(param):
                self._shown[param].restore_options()
                dict.__setitem__(states, param, self._shown[param])  # type: ignore[index]
        if self._shown and isinstance(states, State):
            states.listener = weakref.WeakMethod(self._take_in)
        self._take_in()

    def _view(self, param: A, group: object) -> TableState:
        return TableState(self._tables[param], self._method, self._front, group, self._made)

    def _take_in(self) -> None:
        """Gives a table whatever has been put in the place of its states, even if it is nothing."""
        states = self._attached[1]
        for param, shown in self._shown.items():
            if (given := states.get(param)) is not shown:
                try:
                    shown.replace(given or {})
                    shown.closed, self._shown[param] = True, self._view(param, shown.group)
                finally:
                    dict.__setitem__(states, param, self._shown[param])  # type: ignore[index]

    def __enter__(self) -> None:
        self._locks.__enter__()

    def __exit__(self, error: object = None, *_: object) -> None:
        if error is None:
            for table in self._begun:
                table.index.rows.backing.end()
        self._updates, self._histories, self._begun = {}, {}, []
        self._locks.__exit__()

    def ready(self) -> None:
        for param, table in self._tables.items():
            table.views.ready(table, param)

    def plan(
        self, parameters: ParameterSet[A], setups: Sequence[Setup], info: GradientInfo[A]
    ) -> list[int]:
        if not self._tables:
            return []
        if (members := self._members.get(parameters)) is None:
            places = (at for at, param in enumerate(parameters.params) if param in self._tables)
            members = self._members[parameters] = dict.fromkeys(places)
        changed, cohorts = [], dict[tuple[int, int], Cohort]()
        for at, update in members.items():
            if info.layouts[at] is None:
                continue
            setup = setups[group := parameters.group_of[at]]
            if not update or update.table.states or update.member is not parameters.members[at]:
                with placed(parameters.labels[at]):
                    known, update = update, self._update_of(parameters, at, setup, update)
                if update is not known:
                    members[at] = update
                    changed.append(at)
            key = group, parameters.next_step(at)
            cohort = cohorts.get(key) or cohorts.setdefault(key, Cohort(setup, key[1]))
            self._updates[at] = update
            if update.choose(cohort, dense=bool(info.layouts[at])):
                changed.append(at)
        if self._updates and is_capturing():
            refuse_capture("a table's step needs the host")
        return changed

    def _update_of(
        self, parameters: ParameterSet[A], at: int, setup: Setup, known: TableUpdate[A] | None
    ) -> TableUpdate[A]:
        table = self._tables[param := parameters.params[at]]
        table.check(writing=True)
        shown, member = self._shown.get(param), parameters.members.get(at)
        if shown is not None:
            shown.claim()
        if member is None or member.weight is not table.weight:
            if shown is not None:
                shown.complete(setup)
            member = parameters.admit(setup, at)
        return known if known and known.member is member else TableUpdate(table, member)

    def begin(self, gradients: dict[int, Storage]) -> None:
        if not (updates := self._updates.values()):
            return
        for at, update in self._updates.items():
            if placed_gradient := update.begin(gradients.get(at)):
                gradients[at] = placed_gradient
        self._histories = share_histories([each for each in updates if each.path == CATCH_UP])
        pairs = [(each.table.pending, each.rows) for each in updates if each.rows]
        notes = [each.noting for each in updates if each.noting]
        run_together(notes + [pending.catching_up(rows) for pending, rows in pairs if pending])
        self._begun = [update.table for update in updates if update.table.states]
        for table in self._begun:
            table.index.rows.backing.begin()

    def end(self) -> None:
        for history, idle in self._histories.items():
            history.append(idle)
        sweeps, marks = [], []
        for update in self._updates.values():
            if sweep := update.end():
                sweeps.append(sweep)
            if update.rows and (pending := update.table.pending):
                marks.append((pending.marks.dense, update.rows, pending.taken))
        if marks:
            mark_rows(marks)
            run_together(sweeps)
        for shown in self._shown.values():
            shown.note_options()
