"""Keeps one prepared call for a set of parameters, for as long as their gradients suit it.

Where the set of gradients keeps changing, one call is prepared for all, and each step runs a part.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nd.update.front import A, GradientInfo, Hooks
from nd.update.method import Setup
from nd.update.parameters import ParameterSet
from nd.update.sharding import Gathered, Team
from opreg.core.errors import placed
from opreg.core.params import Params
from opreg.core.record import Op
from opreg.device.context import gpu
from opreg.device.gpus import capturing_device, refuse_capture
from opreg.rules.update_rule import GRADIENT, REACHES
from opreg.runtime.compute import Step
from opreg.runtime.dispatch import Plan
from opreg.runtime.numbers import Numbers
from opreg.runtime.prepared import Prepared, Work
from opreg.runtime.totals import Peers
from opreg.storage import Dense, Spec, Storage, empty
from opreg.storage.checks import checked_at_once
from opreg.storage.placeholder import Placeholder

SETTLED = 16
"""After so many steps with the same set of gradients, it is worth a call of its own again."""

Fetched = dict[int, Storage]
"""By their parameters' places, the gradients for which an address will not do."""


class Call(NamedTuple):
    """The prepared call, and all that it rests on."""

    prepared: Prepared
    layouts: list[object]
    """Of the gradients."""
    fetched: dict[int, Spec]
    cohorts: list[tuple[int, Numbers]]
    """Like parameters of one group and one age share their numbers: one of them, and those."""
    active: NDArray[np.bool_]

    def covers(self, layouts: Sequence[object]) -> bool:
        """Whether these gradients are its own, but that some may be absent."""
        pairs = zip(layouts, self.layouts, strict=True)
        return all(given is None or given == own for given, own in pairs)

    def among(self, layouts: list[object], note: Callable[[], None] | None) -> "Call":
        """For gradients that it covers. Each parameter must have numbers of its own."""
        active = _present(layouts)
        return Call(
            self.prepared.among(active[self.active].tolist(), note),
            layouts,
            {at: each for at, each in self.fetched.items() if active[at]},
            [each for each in self.cohorts if layouts[each[0]] is not None],
            active,
        )


class _Planned(NamedTuple):
    """One parameter's call, which serves again for a gradient of this layout, if it has one."""

    layout: object
    static: object
    plan: Plan
    inputs: list[Storage]


class KeptCalls(Generic[A]):
    def __init__(
        self,
        parameters: ParameterSet[A],
        hooks: Hooks[A],
        sparse: set[A],
        peers: Peers | None,
        team: Team | None,
    ) -> None:
        """It keeps in sparse the parameters whose last gradient was so."""
        self.parameters, self._front, self._hooks = parameters, parameters.front, hooks
        self._sparse, self._peers, self._team = sparse, peers, team
        self._read_gradients = self._front.gradient_reader(parameters.params)
        self._plans: dict[int, _Planned] = {}
        self._last: Call | None = None
        self._union: Call | None = None
        """While the set of gradients keeps changing: the call of which each step runs a part."""
        self._alike = 0
        """The steps since that set last changed."""

    def fed(
        self, setups: Sequence[Setup], gradients: list[A | None], *, captured: bool
    ) -> tuple[Call, Step]:
        """The step on these gradients. It makes every check, and changes nothing visible."""
        info = self._read_gradients(gradients)
        for at in self._hooks.plan(self.parameters, setups, info):
            self._plans.pop(at, None)
            self._last = self._union = None
        if captured:
            self._check_replayable(setups, info)
        call, storages = checked_at_once(lambda: self._call_for(setups, info))
        self._last = call
        self._hooks.begin(storages)
        return call, call.prepared.feed(info.addresses, storages)

    def commit(self, call: Call) -> None:
        """Counts the step that fed() gave."""
        self.parameters.commit()
        self.parameters.count(call.active)

    def _call_for(self, setups: Sequence[Setup], info: GradientInfo[A]) -> tuple[Call, Fetched]:
        call, self._alike = self._last, self._alike + 1
        if call and call.layouts != info.layouts:
            call = self._part_of_union(call, setups, info)
        elif self._union and self._alike > SETTLED:
            call = None
        storages = self._renewed(call, setups, info) if call else None
        if call is None or storages is None:
            self._union = None
            return self._prepare(setups, info)
        return call, storages

    def _part_of_union(
        self, last: Call, setups: Sequence[Setup], info: GradientInfo[A]
    ) -> Call | None:
        """None unless other parameters have gradients than last time, and can run apart."""
        active, parameters = _present(info.layouts), self.parameters
        if (active == last.active).all() or parameters.shared or last.prepared.totals.pauses:
            return None
        if not (self._union and self._union.covers(info.layouts)):
            self._union = self._prepare(setups, info, union=True)[0]
        if parameters.shared or self._union.prepared.totals.pauses:  # Newcomers have brought them.
            return None
        self._alike = 0
        return self._union.among(info.layouts, parameters.write_noter(active.nonzero()[0].tolist()))

    def _renewed(
        self, call: Call, setups: Sequence[Setup], info: GradientInfo[A]
    ) -> Fetched | None:
        """Gives the kept call this step's numbers, and fetches gradients, if it still serves."""
        if info.layouts != call.layouts:
            return None
        leaders: dict[object, Numbers] = {}
        for at, numbers in call.cohorts:
            leader = leaders.setdefault(self._cohort(at), numbers)
            own = leader is numbers
            if not (numbers.update(self._keywords(setups, at)) if own else numbers.follow(leader)):
                return None
        storages = {}
        for at, spec in call.fetched.items():
            with placed(self.parameters.labels[at]):
                gradient = self._gradient(info, at)
            if gradient.spec is not spec and not _both_sparse(gradient.spec, spec):
                return None
            storages[at] = self.parameters.members[at].arranged(gradient)
        return storages

    def _gradient(self, info: GradientInfo[A], at: int) -> Storage:
        return self._front.gradient(info.gradients[at], self.parameters.params[at])

    def _cohort(self, at: int) -> tuple[object, ...]:
        """Is equal for members whose steps take the same numbers."""
        parameters, member = self.parameters, self.parameters.members[at]
        age = parameters.next_step(at)
        return parameters.group_of[at], age, member.op, member.noise, *member.flags.items()

    def _keywords(self, setups: Sequence[Setup], at: int) -> dict[str, object]:
        setup, member = setups[self.parameters.group_of[at]], self.parameters.members[at]
        return setup.keywords(self.parameters.next_step(at), member.noise) | member.flags

    def _prepare(
        self, setups: Sequence[Setup], info: GradientInfo[A], *, union: bool = False
    ) -> tuple[Call, Fetched]:
        """A union also has the members whose last gradient was plain, if they have none now."""
        cohorts: dict[object, tuple[int, Numbers]] = {}
        works, slots, fetched, storages = [], dict[Storage, int](), {}, {}
        layouts = list(info.layouts)
        for at, label in enumerate(self.parameters.labels):
            idle = layouts[at] is None
            if idle and not (union and at in self._plans and self._plans[at].layout):
                continue
            with placed(label):
                if not idle:
                    self._enlist(setups, at, info)
                member, known = self.parameters.members[at], self._plans.get(at)
                key = at if union else self._cohort(at)
                cohort = cohorts.get(key) or (at, _numbers(member.op, self._keywords(setups, at)))
                params, layout = cohort[1].params, known.layout if idle and known else layouts[at]
                if not (known and known.layout == layout and known.static == params.static):
                    if idle:
                        continue
                    gradient = self._gradient(info, at)
                    known, seen = self._plan(at, params, gradient, layout)
                    if not known.layout:
                        fetched[at], storages[at] = gradient.spec, seen
            weight, model, *others = known.inputs
            stand_in = _stand_in(model)  # The old one still has the last gradient's address.
            slots[stand_in], layouts[at], cohorts[key] = at, layout, cohort
            shard = None if isinstance(known.plan, Gathered) else member.shard
            inputs = [weight, stand_in, *others]
            works.append(Work(known.plan, params, inputs, [weight], "write", label, shard))
        note = self.parameters.write_noter(slots.values())
        team, params_in_call = self._team, (self.parameters.params[at] for at in slots.values())
        copies = (
            [n for n, param in enumerate(params_in_call) if team.is_copy(param)] if team else []
        )
        peers = team or self._peers
        prepared = Prepared(works, slots, joint=True, peers=peers, copies=copies, note=note)
        return Call(prepared, layouts, fetched, [*cohorts.values()], _present(layouts)), storages

    def _enlist(self, setups: Sequence[Setup], at: int, info: GradientInfo[A]) -> None:
        """Makes a parameter a member, with states that suit its gradient."""
        parameters, setup = self.parameters, setups[self.parameters.group_of[at]]
        member = parameters.members.get(at) or parameters.admit(setup, at)
        if member.flat_codes and member.must_go_by_rows(
            self._keywords(setups, at), self._gradient(info, at)
        ):
            parameters.admit(setup, at, by_rows=True)
            self._plans.pop(at, None)

    def _plan(
        self, at: int, params: Params, gradient: Storage, layout: object
    ) -> tuple[_Planned, Storage]:
        """Also gives the gradient as the plan sees it."""
        plan, inputs = self.parameters.members[at].planned(params, gradient)
        seen, inputs[GRADIENT] = inputs[GRADIENT], _stand_in(inputs[GRADIENT])
        note = self._sparse.discard if isinstance(seen, Dense) else self._sparse.add
        note(self.parameters.params[at])
        by_address = layout and isinstance(seen, Dense) and seen.plain
        self._plans[at] = _Planned(layout if by_address else None, params.static, plan, inputs)
        return self._plans[at], seen

    def _check_replayable(self, setups: Sequence[Setup], info: GradientInfo[A]) -> None:
        """A replay would make new states anew, and would use temporaries that have been freed."""
        call = self._last
        captured = gpu(capturing_device() or 0)
        for at, member in self.parameters.members.items():
            if info.layouts[at] is not None and (ctx := member.weight.spec.ctx) is not captured:
                refuse_capture(
                    f"{self.parameters.labels[at]} is on {ctx}, and replays run only on "
                    f"{captured}; give it to an optimizer that steps outside the capture"
                )
        if call and (call.fetched or not call.prepared.only_launches):
            refuse_capture(
                "it needs dense gradients that are laid out as their weights are, weights "
                "without gaps, and a fused rule"
            )
        if not call or self._renewed(call, setups, info) is None:
            refuse_capture("first take a step outside the capture, on gradients like these")


def _present(layouts: Sequence[object]) -> NDArray[np.bool_]:
    return np.array([layout is not None for layout in layouts], np.bool_)


def _numbers(op: Op, keywords: Mapping[str, object]) -> Numbers:
    return Numbers(op, keywords, op.parse(keywords))


def _both_sparse(first: Spec, second: Spec) -> bool:
    """Whether two specs differ only in how they store rows."""
    return {first.stype, second.stype} <= REACHES.keys() and first.but(stype=second.stype) is second


def _stand_in(gradient: Storage) -> Storage:
    """What a prepared call holds in a gradient's place."""
    return (
        Placeholder(gradient, moves=True) if isinstance(gradient, Dense) else empty(gradient.spec)
    )
