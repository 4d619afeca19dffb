"""An optimizer's states for a table that grows or lies in files.

The table owns them, so that they follow its rows and are saved with them. `optimizer.state` has a
TableState for it, which holds nothing itself.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from nd.tables.core import TableCore
from nd.tables.index import WEIGHT
from nd.tables.new_rows import Decay, NewRows
from nd.update.front import Front
from nd.update.members import STEP
from nd.update.method import Method, Setup
from nd.update.modes import MODE
from nd.update.precision import MASTER, other_forms, recoded, state_specs
from nd.update.reach import counts_rows
from opreg.core.errors import OpregRuntimeError, OpregValueError
from opreg.kernel.expression import Axes
from opreg.rules import variants
from opreg.rules.layouts import Layout
from opreg.storage import Column, Dense, KeyedRows, Spec, assign

STATE, SCHEDULE_STEP = "state.", "schedule_step"
clock = itertools.count(1)
"""Orders the making of optimizers and their steps."""


class StateColumns:
    def __init__(self, rows: KeyedRows, new_rows: NewRows) -> None:
        self.rows, self.new_rows = rows, new_rows
        self.optimizer: str | None = None
        """The kind that they are for."""
        self.entries: dict[str, object] = {}
        """The count, and the states that have no row for each id, as the front's arrays."""
        self.options: dict[str, object] = {}
        """Those that the optimizer keeps up to date in its group, without which states mislead."""
        self.holder: int | None = None
        """The optimizer that steps them, by when it was made. Stored ones go to any of the kind."""
        self.last_step = 0
        self.displaced: set[int | None] = set()
        """The optimizers whose states have made way for another's."""
        self.ahead_of_rows = False
        """Whether they were put in from outside, and no lookup has followed."""

    @property
    def columns(self) -> dict[str, Column]:
        named = self.rows.columns.items()
        return {name[len(STATE) :]: each for name, each in named if name.startswith(STATE)}

    @property
    def has_arrays(self) -> bool:
        return bool(self.columns or self.entries.keys() - {STEP})

    def add(self, layout: Layout, spec: Spec, source: Dense | None) -> None:
        """Makes a column, in place of any other of its name. No row may be behind."""
        name, rows = layout.name, self.rows
        if source is None or name not in self.new_rows.initials:
            self.new_rows.initials[name] = layout.initial
        if source is None and layout.initial == WEIGHT:
            source = rows.columns[WEIGHT].dense
        first = 0 if source else float(layout.initial)
        column = rows.add_column(STATE + name, spec.shape[1:], spec.dtype, first)
        for span in rows.blocks() if source else ():
            column.write(span, source and source.array[span])
        column.initial = functools.partial(self.new_rows.states, name)


def drop_states(table: TableCore, states: StateColumns, kept: frozenset[str] = frozenset()) -> None:
    with table.guard:
        table.check(writing=True)
        for name in states.columns.keys() - kept:
            table.settle()
            states.rows.drop_column(STATE + name)
        states.rows.backing.before_write(states.rows.ids_at(slice(0, 0)))
        states.entries, states.options = {}, {}
        states.optimizer = states.holder = None


class TableState(MutableMapping[str, Any]):
    """What one optimizer sees of a table's states. Whatever is put here goes to the table."""

    def __init__(
        self, table: TableCore, method: Method, front: Front[Any], group: Any, made: int
    ) -> None:
        """made tells when the optimizer was, and so names it."""
        self._table, self._method, self._front, self._made = table, method, front, made
        self.group: Any = group
        self._arrays: dict[str, tuple[Dense, object]] = {}
        self.closed = False
        """Whether the optimizer has put something else in its place."""
        table.shown[made] = self

    @property
    def _states(self) -> StateColumns:
        states: StateColumns = self._table.states  # type: ignore[assignment]
        return states

    @property
    def is_shown(self) -> bool:
        """Whether the table's states are this optimizer's, or are there for it to take."""
        states = self._states
        if states.holder == self._made:
            return True
        # Those in files outlast an optimizer, as they outlast the program.
        inherited = states.rows.backing.lasting and self._made > states.last_step
        return states.optimizer == self._method.name and (states.holder is None or inherited)

    def _contents(self) -> dict[str, object]:
        if self.closed or self._made in self._states.displaced:
            raise OpregRuntimeError(
                "these states of a table have been dropped, or have made way for another "
                "optimizer's; a table that is keyed or in files holds one optimizer's at a time"
            )
        if not self.is_shown:
            return {}
        table, old = self._table, self._arrays
        self._arrays = {
            name: old[name]
            if name in old and old[name][0] is column.dense
            else (column.dense, table.views.over(table, column))
            for name, column in self._states.columns.items()
        }
        return self._states.entries | {name: array for name, (_, array) in self._arrays.items()}

    def __getitem__(self, name: str) -> Any:
        return self._contents()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents())

    def __len__(self) -> int:
        return len(self._contents())

    def items(self) -> Any:
        return self._contents().items()

    def __repr__(self) -> str:
        return repr(self._contents())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._contents(),)

    def copy(self) -> dict[str, object]:
        return self._contents()

    def __setitem__(self, name: str, value: object) -> None:
        self.update({name: value})

    def update(self, given: Any = (), /, **more: Any) -> None:
        self.replace({**self._contents(), **dict(given, **more)})

    def __delitem__(self, name: str) -> None:
        del (contents := self._contents())[name]
        self.replace(contents)

    def clear(self) -> None:
        self.replace({})

    def replace(self, given: Mapping[str, Any]) -> None:
        """The one place where states come in. If one does not fit, nothing changes."""
        table, states, given = self._table, self._states, dict(given.items())
        with table.guard:
            states.displaced.discard(self._made)
            if not (given or self.is_shown):
                return
            held = self._contents()
            kept = frozenset(n for n in self._arrays if n in held and given.get(n) is held[n])
            if given.keys() == held.keys() and kept == self._arrays.keys():
                states.entries.update({name: given[name] for name in given.keys() - kept})
                return
            sources = self._sources({n: v for n, v in given.items() if n not in kept})
            if sources:
                table.expose(writing=False)
            self._take_over(kept)
            for layout, source in sources.values():
                states.add(layout, source.spec, source)
            states.entries.update({n: v for n, v in given.items() if n not in {*kept, *sources}})
            states.ahead_of_rows |= bool(sources)
            if not given:
                states.optimizer = states.holder = None

    def _sources(self, given: Mapping[str, Any]) -> dict[str, tuple[Layout, Dense]]:
        """Those of some arrays that are to become columns."""
        setup, shape = self._method.read(self.group), self._table.weight.spec.shape
        layouts = [*setup.recipe.states(shape), variants.MASTER.named(MASTER)]
        layouts += itertools.chain(*other_forms(setup, shape).values())
        layouts += self._method.read({**self.group, **self._method.defaults}).recipe.states(shape)
        sources = {}
        for layout in filter(_has_rows, layouts):
            if (array := given.get(layout.name)) is not None:
                source = self._front.storage(self._front.state_for(None, array))
                wanted = layout.shape_for(shape, stacked=setup.recipe.op.rule.stacked)
                if source.spec.shape != wanted:
                    raise OpregValueError(
                        f"{layout.name} has shape {source.spec.shape}, but the table needs "
                        f"{wanted}; load the table before its optimizer"
                    )
                sources[layout.name] = layout, source
        return sources

    def _take_over(self, kept: frozenset[str] = frozenset()) -> None:
        states = self._states
        if states.holder not in (None, self._made) and states.has_arrays:
            states.displaced.add(states.holder)
        drop_states(self._table, states, kept)
        states.optimizer, states.holder = self._method.name, self._made
        self.note_options()

    def claim(self) -> None:
        """Makes this the optimizer that steps the table, unless that would lose states."""
        states = self._states
        if states.holder == self._made:
            return
        self._contents()
        if self.is_shown:
            states.displaced |= {states.holder} - {None}
            states.holder = self._made
            return
        succeeds = self._made > states.last_step and states.holder is not None
        if states.has_arrays and (states.rows.backing.lasting or not succeeds):
            raise OpregRuntimeError(
                f"the table holds the states of another optimizer ({states.optimizer}), and has "
                "room for one's alone; go on with that, or call the table's drop_states()"
            )
        self._take_over()

    def complete(self, setup: Setup) -> None:
        """Makes the columns that a step needs, so that the engine finds none to make."""
        table, states, weight = self._table, self._states, self._table.weight.spec
        if table.index.grows and counts_rows(setup, weight):
            raise OpregValueError(
                "this update depends on the number of rows, which a keyed table does not fix; "
                "give the table another optimizer"
            )
        if not (states.entries or states.columns):
            states.entries[STEP], states.new_rows.decay = 0, Decay(states.new_rows.decay.weight)
        wanted = {each.name: (each, spec) for each, spec in state_specs(setup, weight)}
        wanted = {name: pair for name, pair in wanted.items() if _has_rows(pair[0])}
        self._recode(setup, wanted)
        for name, (layout, spec) in wanted.items():
            old = states.columns.get(name)
            if old is None or old.dense.spec is not spec:
                table.settle()
                states.add(layout, spec, old.dense if old else None)

    def _recode(self, setup: Setup, wanted: Mapping[str, tuple[Layout, Spec]]) -> None:
        """Converts the states that are to go into 8 bits or out of them, a block at a time."""
        states, weight = self._states, self._table.weight.spec
        for name, pair in other_forms(setup, weight.shape).items():
            forms = {name, *(each.name for each in pair)}
            if not (held := (forms - wanted.keys()) & states.columns.keys()):
                continue
            self._table.settle()
            for each in (made := forms & wanted.keys()):
                states.add(*wanted[each], None)
            for span in states.rows.blocks():
                old, new = (
                    {each: Dense(states.columns[each].dense.array[span]) for each in names}
                    for names in (held, made)
                )
                block = weight.but(shape=(span.stop - span.start, weight.width))
                targets = {each: dense.spec for each, dense in new.items()}
                for each, values in recoded(old, setup, block, targets, lambda it: it).items():
                    assign(new[each], values)
            for each in held:
                states.rows.drop_column(STATE + each)

    def _own_options(self) -> list[str]:
        recipe = self._method.read(self.group).recipe
        return [*(recipe.carried or ()), *([MODE] if recipe.turn else [])]

    def note_options(self) -> None:
        """Gives the table what steps, or train() and eval(), have left in the group."""
        if self._states.holder == self._made:
            names = self._states.options.keys() or [SCHEDULE_STEP, *self._own_options()]
            defaults = {SCHEDULE_STEP: 0, **self._method.defaults}
            self._states.options = {name: self.group.get(name, defaults[name]) for name in names}

    def restore_options(self) -> None:
        """The reverse, for states that have been stored, or that another optimizer has left."""
        states = self._states
        if self.is_shown and states.holder != self._made and not self.closed:
            options = {name: states.options.get(name) for name in self._own_options()}
            self._method.read({**self.group, **options})
            if SCHEDULE_STEP in self.group:
                options[SCHEDULE_STEP] = states.options.get(SCHEDULE_STEP, 0)
            self.group.update(options)


def _has_rows(layout: Layout) -> bool:
    return layout.axes in (Axes.ELEMENT, Axes.ROW)
