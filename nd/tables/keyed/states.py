"""An optimizer's states for a keyed table, which the table holds so that they follow its rows."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from nd.tables.catch_up import Trained
from nd.tables.core import Trainer
from nd.tables.keyed.head import STATE, WEIGHT, Head, Progress, Unseen
from nd.tables.reach import counts_rows
from nd.update.members import STEP, count_of
from nd.update.method import Setup
from nd.update.modes import MODE
from nd.update.precision import MASTER, other_forms, recoded, state_specs
from nd.update.states import State
from opreg import Array
from opreg.core.errors import OpregValueError, warn
from opreg.device.context import CPU, moved
from opreg.kernel.expression import Axes
from opreg.rules import variants
from opreg.rules.layouts import Layout
from opreg.storage import Dense, Spec, assign
from opreg.storage.id_map import Ids

if TYPE_CHECKING:
    from nd.tables.keyed.core import KeyedTable

_SCHEDULE = "schedule_step"


def _has_rows(layout: Layout) -> bool:
    return layout.axes in (Axes.ELEMENT, Axes.ROW)


def _carried(trainer: Trainer) -> dict[str, object]:
    """The options that its steps, or its train() and eval(), have left in the group."""
    recipe, options = trainer.method.read(trainer.group).recipe, trainer.method.parse(trainer.group)
    return {name: options[name] for name in [*(recipe.carried or ()), *[MODE] * bool(recipe.turn)]}


class TableStates:
    """Keeps the optimizer's dict of states and the table's columns in step, both ways.

    States that were stored with the table go into the dict of the first optimizer of their kind.
    Those that anything else puts there, as load_state_dict() does, are copied into columns.
    """

    def __init__(self, table: KeyedTable) -> None:
        self._table = table
        self._trainer: Trainer | None = None
        self._owner: Trainer | None = None
        """The one whose dict, `_state`, has the columns."""
        self._state: dict[str, Any] = {}
        self._entries = 0

    def restart(self, head: Head) -> None:
        self.initials = {
            name.removeprefix(STATE): layout.initial
            for name, layout in head.columns.items()
            if name.startswith(STATE)
        }
        self._state.clear()
        self._state, self._owner = {}, None
        self.arrays: dict[str, Any] = {}
        self._stored = head.progress
        self._others = {name: each for name, each in head.arrays.items() if name.startswith(STATE)}

    def _dense(self, name: str) -> Dense:
        return self._table.rows.columns[STATE + name].dense

    def trained(self) -> Trained:
        states = {name: self._dense(name) for name in self.initials}
        return Trained(self._table.weight, master=states.pop(MASTER, None), states=states)

    def column_of(self, array: object) -> Dense | None:
        return next((self._dense(n) for n, own in self.arrays.items() if own is array), None)

    def first_rows(self, column: str, ids: Ids) -> Array:
        name, table = column.removeprefix(STATE), self._table
        if isinstance(initial := self.initials[name], str):
            return table.drawn(ids, table.unseen.weight)
        if share := table.unseen.pulled.get(name):
            return table.drawn(ids, share)
        return initial * table.unseen.kept.get(name, 1.0)

    def refresh(self) -> None:
        """Gives the dict new arrays, which also makes its optimizer prepare the step anew."""
        for name in self.initials:
            old, self.arrays[name] = (
                self.arrays.get(name),
                self._table.array_over(self._dense(name)),
            )
            if self._owner and self._state.get(name) is old:
                self._state[name] = self.arrays[name]
        self._renew_count()

    def _renew_count(self) -> None:
        if STEP in self._state:
            self._state[STEP] = count_of(self._state[STEP])

    def enrol(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.adopt()

    def adopt(self) -> None:
        """Notices what has changed on either side. It comes before any change to the rows."""
        if (trainer := self._trainer) is None:
            return
        if self._stored and self._stored.optimizer == trainer.method.name:
            self._hand_over(trainer, self._stored)
        state = trainer.states.get(trainer.param)
        if state is self._state:
            own = all(state.get(name) is array for name, array in self.arrays.items())
            if own and len(state) == self._entries:
                return
        elif not state:
            return
        self._take(trainer, trainer.method.read(trainer.group), state)

    def _hand_over(self, trainer: Trainer, stored: Progress) -> None:
        carried = {name: stored.carried.get(name) for name in _carried(trainer)}
        trainer.method.read({**trainer.group, **carried})
        state = State({STEP: stored.step, **self.arrays})
        for name, values in self._others.items():
            array = trainer.front.zeros(trainer.param, values.shape, values.dtype)
            assign(trainer.front.storage(array), Dense(values))
            state[name.removeprefix(STATE)] = array
        if _SCHEDULE in trainer.group:
            trainer.group[_SCHEDULE] = stored.schedule_step
        trainer.group.update(carried)
        trainer.states[trainer.param] = state
        self._own(trainer, state)

    def _own(self, trainer: Trainer, state: dict[str, Any]) -> None:
        if state is not self._state:
            self._renew_count()
        self._owner, self._state, self._entries = trainer, state, len(state)
        self._stored, self._others = None, {}

    def complete(self, setup: Setup) -> None:
        """Makes the states that a step needs, so that the optimizer finds nothing to make."""
        if not (trainer := self._trainer):
            return
        table, weight = self._table, self._table.weight.spec
        if table.limit is None and counts_rows(setup, weight):
            raise OpregValueError(
                "this update depends on the number of rows, which a keyed table does not fix; "
                "give the table another optimizer"
            )
        specs = [pair for pair in state_specs(setup, weight) if _has_rows(pair[0])]
        state = trainer.states.setdefault(trainer.param, State())
        if not state:
            if self._stored:
                warn(f"the table's states are {self._stored.optimizer}'s, so they start afresh")
            state[STEP], table.unseen = 0, Unseen(table.unseen.weight)
        self._take(trainer, setup, state)
        self._recode(setup, specs, state)
        for layout, spec in specs:
            old = self._dense(layout.name) if layout.name in self.arrays else None
            if old is None or old.spec is not spec:
                state[layout.name] = self._make(layout, spec, old)
        self._own(trainer, state)

    def _take(self, trainer: Trainer, setup: Setup, state: dict[str, Any]) -> None:
        """Makes the columns just those of the dict's states, at the precision that they have."""
        weight, stacked = self._table.weight.spec, setup.recipe.op.rule.stacked
        layouts = [*setup.recipe.states(weight.shape), variants.MASTER.named(MASTER)]
        layouts += itertools.chain(*other_forms(setup, weight.shape).values())
        self._trainer = None  # Reading a view of a state settles the table, which comes back here.
        try:
            given = [
                (each, trainer.front.storage(array))
                for each in filter(_has_rows, layouts)
                if (array := state.get(each.name)) is not None
                and array is not self.arrays.get(each.name)
            ]
        finally:
            self._trainer = trainer
        for layout, found in given:
            if found.spec.shape != (shape := layout.shape_for(weight.shape, stacked=stacked)):
                raise OpregValueError(
                    f"{layout.name} has shape {found.spec.shape}, but the table needs {shape}; "
                    "load the table before its optimizer"
                )
        for name in [name for name, own in self.arrays.items() if state.get(name) is not own]:
            self._drop(name)
        for layout, source in given:
            state[layout.name] = self._make(layout, source.spec, source)
        self._own(trainer, state)

    def _recode(
        self, setup: Setup, specs: list[tuple[Layout, Spec]], state: dict[str, Any]
    ) -> None:
        """Converts the states that are to go into 8 bits or out of them, a block at a time."""
        weight, rows = self._table.weight.spec, self._table.rows
        for name, pair in other_forms(setup, weight.shape).items():
            forms = {name, *(each.name for each in pair)}
            wanted = {each.name: (each, spec) for each, spec in specs if each.name in forms}
            if not (held := (forms - wanted.keys()) & self.arrays.keys()):
                continue
            made = {each: self._make(*wanted[each], None) for each in wanted}
            for span in rows.blocks():
                old = {each: Dense(self._dense(each).array[span]) for each in held}
                new = {each: Dense(self._dense(each).array[span]) for each in wanted}
                block = weight.but(shape=(span.stop - span.start, weight.width))
                targets = {each: dense.spec for each, dense in new.items()}
                for each, values in recoded(old, setup, block, targets, lambda it: it).items():
                    assign(new[each], values)
            state.update(made)
            for each in held:
                del state[each]
                self._drop(each)

    def _drop(self, name: str) -> None:
        self._table.end_lag()
        self._table.rows.drop_column(STATE + name)
        del self.arrays[name], self.initials[name]

    def _make(self, layout: Layout, spec: Spec, source: Dense | None) -> Any:
        """A column, in place of any other of its name, and its array."""
        table, name, initial = self._table, layout.name, layout.initial
        table.end_lag()
        if name in self.arrays:
            self._drop(name)
        source = source or (table.weight if initial == WEIGHT else None)
        number = 0 if source or isinstance(initial, str) else initial
        column = table.rows.add_column(STATE + name, spec.shape[1:], spec.dtype, number)
        for span in table.rows.blocks() if source else ():
            column.write(span, source and source.array[span])
        column.initial, self.initials[name] = table.initial_of(STATE + name), initial
        self.arrays[name] = table.array_over(column.dense)
        return self.arrays[name]

    def described(self) -> tuple[Progress | None, dict[str, Array]]:
        """The counts, and the states that are no columns, for a head."""
        if (owner := self._owner) is None:
            return self._stored, dict(self._others)
        counts = count_of(self._state.get(STEP, 0)), count_of(owner.group.get(_SCHEDULE, 0))
        others = {
            STATE + name: moved(owner.front.storage(value).array, CPU)
            for name, value in self._state.items()
            if name != STEP and name not in self.arrays and value is not None
        }
        return Progress(owner.method.name, *counts, _carried(owner)), others
