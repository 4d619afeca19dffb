"""What the engine keeps between steps: the parameters' members, and the call that updates them."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from nd.optim.counts import Counts
from nd.optim.front import Front, Survey
from nd.optim.members import STEP, Member
from nd.optim.method import Setup
from nd.optim.sharding import Gathered
from nd.optim.states import NO_STATE, Snapshot, State, same_objects
from nd.optim.update import Update, present
from nd.tables.core import Visit
from opreg.core.errors import OpregError, OpregValueError, placed
from opreg.device.gpus import refuse_capture
from opreg.device.memory import address_of
from opreg.kernel.expression import Axes
from opreg.rules.update_rule import GRADIENT, LAZY, REACHES
from opreg.runtime.compute import Step
from opreg.runtime.dispatch import Plan
from opreg.runtime.numbers import Numbers
from opreg.runtime.prepared import Prepared, Work
from opreg.runtime.totals import Peers
from opreg.storage import Dense, Spec, Storage, empty
from opreg.storage.checks import checked_at_once
from opreg.storage.placeholder import Placeholder

Groups = Sequence[Mapping[str, Any]]

SETTLED = 16
"""After so many steps with the same set of gradients, it is worth a call of its own again."""


def label_of(group: Mapping[str, Any], number: int, at: int) -> str:
    """How messages name a parameter."""
    names = group.get("param_names", ())
    return f"parameter {names[at]!r}" if at < len(names) else f"parameter {at} of group {number}"


class Roster:
    """The parameters of all groups in a row. Each is a member from its first gradient on."""

    def __init__(
        self,
        front: Front,
        outline: object,
        groups: Groups,
        sparse: set[Any],
        peers: Peers | None = None,
    ) -> None:
        self._front, self._outline, self._sparse, self._peers = front, outline, sparse, peers
        self._params = _params_of(groups)
        if len(set(map(id, self._params))) < len(self._params):
            raise OpregValueError("a parameter is listed twice")
        self._survey = front.surveyor(self._params)
        self._counts = np.zeros(len(self._params))
        self._cells: list[Counts] = []
        self._counters: dict[int, tuple[int, object]] = {}
        """By its address, each count's member and its memory."""
        self._members: dict[int, Member] = {}
        self._newcomers: list[int] = []
        self._shared: dict[str, Any] | None = None
        self._plans: dict[int, tuple[tuple[object, object] | None, Plan, list[Storage]]] = {}
        self._update: Update | None = None
        self._union: Update | None = None
        """While the set of gradients keeps changing: the call of which each step runs a part."""
        self._alike = 0
        """The steps since that set last changed."""
        self._in_place: Callable[[], bool] | None = None
        self._tables = {at: table for at, p in enumerate(self._params) if (table := front.table(p))}
        self._visits: dict[int, Visit] = {}

    def holds(self, outline: object, groups: Groups, states: MutableMapping[Any, Any]) -> bool:
        return (
            outline == self._outline
            and same_objects(_params_of(groups), self._params)
            and self._snapshot.holds(states)
            and bool(self._in_place and self._in_place())
            and all(map(Counts.hold, self._cells))
        )

    def fed(
        self,
        setups: Sequence[Setup],
        groups: Groups,
        states: MutableMapping[Any, Any],
        *,
        captured: bool,
    ) -> tuple[Update, Step]:
        """The step on the present gradients. It makes every check, and changes nothing visible."""
        survey = self._survey()
        if captured:
            self._check_replayable(setups, survey)
        if self._tables:
            self._plan_visits(setups, groups, states, survey)

        update, storages = checked_at_once(lambda: self._updating(setups, groups, states, survey))
        self._update = update
        for at, visit in self._visits.items():
            if gradient := visit.begin(storages.get(at)):
                storages[at] = gradient
            (self._sparse.add if visit.table.sparse else self._sparse.discard)(self._params[at])
        step = update.prepared.feed(survey.addresses, storages)
        for visit in self._visits.values():
            step = visit.table.guarded(step)
        return update, step

    def _updating(
        self,
        setups: Sequence[Setup],
        groups: Groups,
        states: MutableMapping[Any, Any],
        survey: Survey,
    ) -> tuple[Update, dict[int, Storage]]:
        """The call for these gradients, and those of them that it takes as storage."""
        update, self._alike = self._update, self._alike + 1
        if update and update.layouts != survey.layouts:
            update = self._part_of_union(update, setups, groups, states, survey)
        elif self._union and self._alike > SETTLED:
            update = None
        storages = self._renewed(update, setups, survey) if update else None
        if update is None or storages is None:
            self._union = None
            return self._prepare(setups, groups, states, survey)
        return update, storages

    def _part_of_union(
        self,
        last: Update,
        setups: Sequence[Setup],
        groups: Groups,
        states: MutableMapping[Any, Any],
        survey: Survey,
    ) -> Update | None:
        """None unless other parameters have gradients than last time, and can run apart."""
        active = present(survey.layouts)
        if (active == last.active).all() or self._shared or last.prepared.totals.pauses:
            return None
        if not (self._union and self._union.covers(survey.layouts)):
            self._union = self._prepare(setups, groups, states, survey, union=True)[0]
        if self._shared or self._union.prepared.totals.pauses:  # Newcomers have brought them.
            return None
        self._alike = 0
        note = self._front.write_noter(self._arrays_of(active.nonzero()[0].tolist()))
        return self._union.among(survey.layouts, note)

    def _arrays_of(self, places: Iterable[int]) -> list[Any]:
        return [each for at in places for each in (self._params[at], *self._members[at].states)]

    def _check_replayable(self, setups: Sequence[Setup], survey: Survey) -> None:
        """A replay would make new states anew, and would use temporaries that have been freed."""
        update = self._update
        if update and (self._tables or not update.prepared.only_launches):
            refuse_capture("it needs dense gradients, weights without gaps, and a fused rule")
        if not update or self._renewed(update, setups, survey) is None:
            refuse_capture("first take a step outside the capture, on gradients like these")

    def _plan_visits(
        self,
        setups: Sequence[Setup],
        groups: Groups,
        states: MutableMapping[Any, Any],
        survey: Survey,
    ) -> None:
        """Lets each table choose between its listed rows and all of them."""
        self._visits, places = {}, list(_places(groups))
        sharing = collections.Counter(self._tables.values())
        for at, table in self._tables.items():
            if survey.layouts[at] is None:
                continue
            number, within = places[at]
            setup = setups[number]
            with placed(label_of(groups[number], number, within)):
                self._front.table(self._params[at])
                if at not in self._members:
                    table.make_states(setup)
                member = self._members.get(at) or self._admit(setup, at, states)
            able = LAZY in member.op.params_by_name
            closed = able and not setup.counted  # The host cannot know a capturable step's numbers.
            visit = self._visits[at] = Visit(
                table,
                member.trained,
                setup.recipe.idle(int(self._counts.item(at)) + 1) if closed else None,
                lazy=able and bool(setup.recipe.keywords(1).get(LAZY, True)),
                states=member.states if sharing[table] == 1 else None,
            )
            if able and member.flags.get(LAZY) != visit.listed:
                member.flags[LAZY], self._update = visit.listed, None

    def _renewed(
        self, update: Update, setups: Sequence[Setup], survey: Survey
    ) -> dict[int, Storage] | None:
        """Gives the kept call this step's numbers, and fetches gradients, if it still serves."""
        if survey.layouts != update.layouts:
            return None
        leaders: dict[object, Numbers] = {}
        for number, at, numbers in update.cohorts:
            leader = leaders.setdefault(self._cohort(number, at), numbers)
            own = leader is numbers
            if not (
                numbers.update(self._keywords(setups[number], at))
                if own
                else numbers.follow(leader)
            ):
                return None
        storages = {}
        for at, (spec, label) in update.fetched.items():
            try:
                gradient = self._front.gradient(survey.gradients[at])
            except OpregError as error:
                raise error.within(label) from None
            if gradient.spec is not spec and not _both_sparse(gradient.spec, spec):
                return None
            storages[at] = self._members[at].arranged(gradient)
        return storages

    def _cohort(self, number: int, at: int) -> tuple[object, ...]:
        """Is equal for members whose steps take the same numbers."""
        member = self._members[at]
        return number, member.op, self._counts.item(at), member.noise, *member.flags.items()

    def _keywords(self, setup: Setup, at: int) -> dict[str, object]:
        member = self._members[at]
        return setup.keywords(int(self._counts.item(at)) + 1, member.noise) | member.flags

    def _prepare(
        self,
        setups: Sequence[Setup],
        groups: Groups,
        states: MutableMapping[Any, Any],
        survey: Survey,
        *,
        union: bool = False,
    ) -> tuple[Update, dict[int, Storage]]:
        """A union also has the members whose last gradient was plain, if they have none now."""
        cohorts: dict[object, tuple[int, int, Numbers]] = {}
        works, slots, fetched, storages = [], dict[Storage, int](), {}, {}
        layouts = list(survey.layouts)
        for at, (number, within) in enumerate(_places(groups)):
            known, idle = self._plans.get(at), layouts[at] is None
            if idle and not (union and known and known[0]):
                continue
            label, setup = label_of(groups[number], number, within), setups[number]
            try:
                member = self._members.get(at) or self._admit(setup, at, states)
                if not idle and member.flat_codes:
                    gradient = self._front.gradient(survey.gradients[at])
                    if member.must_go_by_rows(self._keywords(setup, at), gradient):
                        member, known = self._admit(setup, at, states, by_rows=True), None
                key = at if union else self._cohort(number, at)
                if key not in cohorts:
                    keywords = self._keywords(setup, at)
                    cohorts[key] = (
                        number,
                        at,
                        Numbers(member.op, keywords, member.op.parse(keywords)),
                    )
                params = cohorts[key][2].params
                layout = known[0][0] if idle and known and known[0] else layouts[at]
                # Only the gradients that are not plain are looked at again.
                if known is None or known[0] != (layout, params.static):
                    if idle:
                        del cohorts[key]
                        continue
                    gradient = self._front.gradient(survey.gradients[at])
                    plan, inputs = member.planned(params, gradient)
                    seen = inputs[GRADIENT]
                    by_address = bool(layout) and isinstance(seen, Dense) and seen.plain
                    if not by_address:
                        fetched[at], storages[at] = (gradient.spec, label), seen
                    (self._sparse.discard if isinstance(seen, Dense) else self._sparse.add)(
                        self._params[at]
                    )
                    inputs[GRADIENT] = _stand_in(seen)
                    known = self._plans[at] = (
                        (layout, params.static) if by_address else None,
                        plan,
                        inputs,
                    )
            except OpregError as error:
                raise error.within(label) from None
            _, plan, (weight, model, *others) = known
            stand_in = _stand_in(model)  # The old one still has the last gradient's address.
            slots[stand_in], layouts[at] = at, layout
            shard = None if isinstance(plan, Gathered) else member.shard
            inputs = [weight, stand_in, *others]
            works.append(Work(plan, params, inputs, [weight], "write", label, shard))
        note = self._front.write_noter(self._arrays_of(slots.values()))
        prepared = Prepared(works, slots, joint=True, peers=self._peers, note=note)
        return Update(
            prepared, layouts, fetched, list(cohorts.values()), present(layouts)
        ), storages

    def admit_all(
        self, setups: Sequence[Setup], groups: Groups, states: MutableMapping[Any, Any]
    ) -> None:
        for at, (number, within) in enumerate(_places(groups)):
            with placed(label_of(groups[number], number, within)):
                self._admit(setups[number], at, states)

    def _admit(
        self, setup: Setup, at: int, states: MutableMapping[Any, Any], *, by_rows: bool = False
    ) -> Member:
        if self._shared is None:
            common = [each.name for each in setup.recipe.states(()) if each.axes is Axes.GLOBAL]
            known = [states.get(param, NO_STATE) for param in reversed(self._params) if common]
            self._shared = {name: each[name] for each in known for name in common if name in each}
        param = self._params[at]
        state = states.get(param, NO_STATE)
        member = Member(self._front, setup, param, state, self._shared, by_rows=by_rows)
        if member.cell is not None:
            if self._counters.setdefault(address_of(member.cell), (at, member.cell))[0] != at:
                raise OpregValueError("it shares its count with another parameter")
            self._counts[at] = member.cell.item()
        self._members[at] = member
        self._plans.pop(at, None)
        self._newcomers.append(at)
        return self._members[at]

    def commit(self, states: MutableMapping[Any, Any]) -> None:
        """Counts the step, shows users the new members' states, and notes what all rest on."""
        if self._newcomers or self._in_place is None:
            for at in self._newcomers:
                state = states.setdefault(self._params[at], State())
                state.update(self._members[at].entries)
                for name in self._members[at].outdated & state.keys():
                    del state[name]
            # A load gives each a copy, which must not go stale in one that has no gradient.
            shared = self._shared or {}
            for state in filter(None, map(states.get, self._params if shared else ())):
                state.update({name: shared[name] for name in shared.keys() & state.keys()})
            self._newcomers = []
            self._snapshot: Snapshot = Snapshot(self._params, states)
            self._in_place = self._front.watcher(
                [self._params[at] for at in self._members],
                [array for member in self._members.values() for array in member.states],
                [member.entries[STEP] for member in self._members.values()],
            )
            cells = {at: each.cell for at, each in self._members.items() if each.cell is not None}
            self._cells = [Counts(cells, dtype) for dtype in {x.dtype for x in cells.values()}]
        for visit in self._visits.values():
            visit.end()
        self._visits = {}
        if self._update:
            self._counts += self._update.active
            for each in self._cells:
                each.write(self._counts)


def _params_of(groups: Groups) -> list[Any]:
    return list(itertools.chain.from_iterable(group["params"] for group in groups))


def _places(groups: Groups) -> Iterator[tuple[int, int]]:
    """For each parameter, its group's number and its own in that group."""
    return ((n, i) for n, group in enumerate(groups) for i in range(len(group["params"])))


def _both_sparse(first: Spec, second: Spec) -> bool:
    """Whether two specs differ only in how they store rows."""
    return {first.stype, second.stype} <= REACHES.keys() and first.but(stype=second.stype) is second


def _stand_in(gradient: Storage) -> Storage:
    """What a prepared call holds in a gradient's place."""
    return (
        Placeholder(gradient, moves=True) if isinstance(gradient, Dense) else empty(gradient.spec)
    )
