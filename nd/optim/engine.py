"""Takes the steps of every optimizer with parameter groups, whichever library holds the arrays.

Checking and preparing an update costs far more than running it on a small parameter. So what was
prepared is kept, and a step only confirms, list by list, that what it rests on is as it was.
"""

import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from nd.optim.batching import DenseBatch
from nd.optim.front import Front, Survey
from nd.optim.members import Member, Setup
from nd.optim.method import Method
from nd.optim.states import NO_STATE, Snapshot, State, same_objects
from opreg import Op
from opreg.core.errors import OpregError, placed
from opreg.core.params import Params
from opreg.kernel.batches import SumOfSquares
from opreg.kernel.program import Launch
from opreg.rules.update_rule import SEED
from opreg.runtime.compute import Step
from opreg.storage import Dense, RowSlices, Storage


def label_of(group: Mapping[str, Any], number: int, at: int) -> str:
    """How messages name a parameter."""
    names = group.get("param_names", ())
    return f"parameter {names[at]!r}" if at < len(names) else f"parameter {at} of group {number}"


class Engine:
    def __init__(self, method: Method, front: Front) -> None:
        self._method, self._front = method, front
        self._groups: list[_Group] = []
        self.grad_norm: float | None = None
        self.sparse: set[Any] = set()
        """The parameters whose last gradient was irregular, as sparse ones are."""

    def step(self, groups: Sequence[Mapping[str, Any]], states: MutableMapping[Any, Any]) -> bool:
        """Checks every parameter, and then updates them. Returns False if it skipped the step."""
        runs = self._groups
        del runs[len(groups) :]
        runs += [
            _Group(self._front, number, self.sparse) for number in range(len(runs), len(groups))
        ]
        try:
            for run, group in zip(runs, groups, strict=True):
                run.prepare(self._method, group, states)
            self.grad_norm, skips = None, any(run.handling.skip_nonfinite for run in runs)
            if skips or any(run.handling.max_grad_norm is not None for run in runs):
                self.grad_norm = math.sqrt(sum(run.sum_of_squares() for run in runs))
                if skips and not math.isfinite(self.grad_norm):
                    return False
            for run in runs:
                run.commit(states, self.grad_norm or 0.0)
            return True
        finally:
            for run in runs:
                run.loose.clear()  # They hold gradients, which the user may want freed.


class _Group:
    """What is kept for one parameter group.

    Members last while the parameters and states stay where they are. The batch lasts while, too,
    the same ones have gradients, laid out alike. Loose updates are prepared in every step.
    """

    def __init__(self, front: Front, number: int, sparse: set[Any]) -> None:
        self._front, self._number, self._sparse = front, number, sparse
        self._options: list[Any] = []
        self._setup: Setup | None = None
        self._in_place: Callable[[], bool] | None = None
        """Watches the members' arrays. None until a step with these members has been taken."""
        self.loose: list[tuple[Step, Storage]] = []

    def prepare(
        self, method: Method, group: Mapping[str, Any], states: MutableMapping[Any, Any]
    ) -> None:
        """Makes every check, and changes nothing that users can see."""
        options = list(map(group.get, method.params))
        if not same_objects(options, self._options):
            self._read(method, group)
            self._options = options if all(map(_is_constant, options)) else []
        setup = self._wanted
        if setup != self._setup or not self._unmoved(group["params"], states):
            self._start_over(setup, group["params"])
        self._at: int | None = None  # the parameter in hand, for errors
        try:
            survey = self._survey()
            if not (self._as_before(survey) and self._refreshed()):
                self._assemble(setup, survey, states)
            for at, params in self._apart:
                self._at = at
                gradient = self._front.gradient(survey.gradients[at])
                self.loose.append((self._members[at].step(params, gradient), gradient))
        except OpregError as error:
            if self._at is None:
                raise
            raise error.within(label_of(group, self._number, self._at)) from None

    def _read(self, method: Method, group: Mapping[str, Any]) -> None:
        with placed(f"group {self._number}"):
            self._recipe, self.handling = recipe, handling = method.read(group)
        scaled = handling.maximize or handling.max_grad_norm is not None
        narrow = handling.state_dtype is not None
        self._wanted = Setup(recipe.op, recipe.states, handling.stochastic_rounding, narrow, scaled)

    def _start_over(self, setup: Setup, params: Sequence[Any]) -> None:
        self._setup, self._params, self._in_place = setup, list(params), None
        self._survey = self._front.surveyor(self._params)
        self._members: dict[int, Member] = {}
        self._newcomers: list[int] = []
        self._counts = np.zeros(len(params), self._front.count_dtype)
        self._layouts: list[Any] | None = None

    def _unmoved(self, params: Sequence[Any], states: MutableMapping[Any, Any]) -> bool:
        return (
            self._in_place is not None
            and same_objects(params, self._params)
            and self._snapshot.holds(states)
            and self._in_place()
        )

    def _as_before(self, survey: Survey) -> bool:
        return (
            survey.layouts == self._layouts
            and self._counts.tobytes() == self._expected
            and self._batch.aim(survey.addresses)
        )

    def _scalars(self, op: Op, at: int) -> Params:
        step = int(self._counts[at]) + 1
        values = self._recipe.scalars(step)
        if op.rule.stochastic:
            values = {**values, SEED: (self.handling.seed * 0x9E3779B1 + step) % 2**32}
        return op.parse(values)

    def _refreshed(self) -> bool:
        """Gives the kept launches this step's numbers, unless these call for other kernels."""
        for op, at, params in self._cohorts:
            fresh = self._scalars(op, at)
            if fresh.static != params.static:
                return False
            params.scalars[:] = fresh.scalars
        return True

    def _assemble(self, setup: Setup, survey: Survey, states: MutableMapping[Any, Any]) -> None:
        self._layouts = None
        # Parameters of one age and precision share their scalars.
        cohorts: dict[tuple[Op, float], tuple[Op, int, Params]] = {}
        active: dict[int, Params] = {}
        launches: dict[int, Launch] = {}
        for at, layout in enumerate(survey.layouts):
            if layout is None:
                continue
            self._at = at
            member = self._members.get(at) or self._admit(setup, at, states)
            (self._sparse.discard if layout else self._sparse.add)(self._params[at])
            key = (member.op, self._counts.item(at))
            if key not in cohorts:
                cohorts[key] = (member.op, at, self._scalars(member.op, at))
            active[at] = params = cohorts[key][2]
            if layout and (launch := member.launch(params, layout, survey.gradients[at])):
                launches[at] = Launch(
                    launch.executable, launch.operands, params.scalars, launch.count, launch.width
                )
        self._batch = DenseBatch(launches, survey.addresses)
        self._apart = [
            (at, params) for at, params in active.items() if at not in self._batch.places
        ]
        self._cohorts = list(cohorts.values())
        self._active = np.array([layout is not None for layout in survey.layouts], np.bool_)
        self._note_writes = self._front.write_noter(
            [array for at in active for array in (self._params[at], *self._members[at].states)]
        )
        self._layouts, self._expected = survey.layouts, self._counts.tobytes()

    def _admit(self, setup: Setup, at: int, states: MutableMapping[Any, Any]) -> Member:
        self._in_place = None  # If this step is not taken, the next one starts over.
        param, cell = self._params[at], self._counts[at : at + 1].reshape(())
        self._members[at] = Member(self._front, setup, param, states.get(param, NO_STATE), cell)
        self._newcomers.append(at)
        return self._members[at]

    def sum_of_squares(self) -> float:
        values = [_plain_values(gradient) for _, gradient in self.loose]
        addresses = np.array([each.address for each in values], np.int64)
        loose = SumOfSquares([each.spec for each in values])(addresses) if values else 0.0
        return self._batch.sum_of_squares() + loose

    def commit(self, states: MutableMapping[Any, Any], norm: float) -> None:
        if self._in_place is None:
            self._settle(states)
        limit, scale = self.handling.max_grad_norm, -1.0 if self.handling.maximize else 1.0
        if limit is not None:
            scale *= min(limit / (norm + 1e-6), 1.0)  # In this order, NaN stays NaN.
        for op, _, params in self._cohorts:
            if op.rule.scaled:
                params.scalars[-1] = scale
        self._note_writes()
        self._counts += self._active
        self._expected = self._counts.tobytes()
        self._batch.run()
        for step, _ in self.loose:
            step()

    def _settle(self, states: MutableMapping[Any, Any]) -> None:
        """Shows users the new members' states, and notes what all members rest on."""
        for at in self._newcomers:
            states.setdefault(self._params[at], State()).update(self._members[at].entries)
        self._newcomers = []
        self._snapshot: Snapshot = Snapshot(self._params, states)
        self._in_place = self._front.watcher(
            [self._params[at] for at in self._members],
            [array for member in self._members.values() for array in member.states],
        )


def _is_constant(option: Any) -> bool:
    """False for what can change in place, such as a rate that is a tensor."""
    parts = option if isinstance(option, tuple) else (option,)
    return all(isinstance(part, float | int | str | None) for part in parts)


def _plain_values(gradient: Storage) -> Dense:
    values = Dense((gradient.summed() if isinstance(gradient, RowSlices) else gradient).buffer())
    return values if values.plain else Dense.copy_of(values.array)
