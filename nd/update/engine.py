"""Takes the steps of every optimizer with parameter groups, whichever library holds the arrays.

Checking and preparing an update costs far more than running it on a small parameter. So two things
are kept, and a step only confirms, list by list, that what each rests on is as it was:

    ParameterSet  the parameters and their states  while none is replaced, moved or added
    Call          one prepared call for them all   while, too, the same ones have like gradients
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic

from nd.update import modes
from nd.update.calls import KeptCalls
from nd.update.capturing import Skips, has_array_rate, settled
from nd.update.front import A, Front
from nd.update.method import Method, Setup
from nd.update.parameters import Groups, ParameterSet, params_of
from nd.update.sharding import Team
from nd.update.states import StatesOf, same_objects
from opreg.core.errors import OpregValueError, placed
from opreg.core.interrupts import Guard
from opreg.device.context import CPU
from opreg.device.gpus import is_capturing, refuse_capture
from opreg.runtime.totals import Peers, number_in, zeroed
from opreg.storage import Dense

KEPT_SETS = 8
"""Some callers show an optimizer one group at a time, so calls are kept for so many sets."""
MANY, FEW = 64, 1 / 8
"""Of so many parameters, if under this share has gradients, the step leaves the others out."""


class Engine(Generic[A]):
    def __init__(self, method: Method, front: Front[A], peers: Peers | None = None) -> None:
        """peers are processes that step the model's other parameters, which global sums span."""
        self._method, self._front, self._peers = method, front, peers
        self._hooks = front.hooks(method)
        self.team: Team | None = None
        """Those that take each step together with this one, or not at all."""
        self.guard = Guard()
        """Whoever holds it sees steps whole."""
        self._captured: list[object] = []
        """What CUDA graphs point to."""
        self.reset()

    def reset(self) -> None:
        """Forgets all that it has prepared, and so lets go of the states."""
        self._read: list[tuple[Setup, list[object]]] = []
        """For each group: its setup, and the options that it was read from."""
        self._kept: dict[tuple[int, ...], tuple[object, KeptCalls[A]]] = {}
        """By the ids of some parameters: the outline of their groups, and their calls."""
        self._squares: Dense | None = None
        self.sparse: set[A] = set()
        """The parameters whose last gradient was sparse."""

    @property
    def grad_norm(self) -> float | None:
        return None if self._squares is None else math.sqrt(settled(self._squares))

    def attach(self, groups: Groups, states: StatesOf[A]) -> None:
        """Tells the hooks of new groups or states, which cannot wait for the next step."""
        with self.guard:
            self._hooks.attach(groups, states)

    def begin(self, groups: Groups, states: StatesOf[A]) -> None:
        """Makes the states of these groups now, and not at each parameter's first gradient."""
        parameters = ParameterSet(self._front, groups, states)
        setups = self._setups(groups, states, voted=False)
        for at, number in enumerate(parameters.group_of):
            with placed(parameters.labels[at]):
                parameters.admit(setups[number], at)
        parameters.commit()

    def step(
        self,
        groups: Groups,
        states: StatesOf[A],
        unseen: Skips,
        done: Callable[[], None],
        *,
        voted: bool = False,
        veto: Dense | None = None,
    ) -> bool:
        """Checks every parameter, and then updates them. Returns False if it skipped the step.

        Where all groups are capturable, the host never learns that, and `unseen` counts it.
        `done` advances the caller's own counts, as part of a step that is taken.
        voted says that the gradients are the signs of a majority.
        A veto is a number beside the parameters. Unless it is 0, kernels skip the step unseen.
        """
        params, hooks = params_of(groups), self._hooks
        with self.guard:
            if not hooks.is_attached(params, states):
                hooks.attach(groups, states)
            with hooks:
                hooks.ready()
                setups = self._setups(groups, states, voted, veto)
                taken = self._step(groups, params, states, unseen, setups)
                if taken:
                    done()
                    hooks.end()
        if self.team:  # Only now, since the hooks would take an error for a step cut short.
            self.team.raise_failure()
        return taken

    def _step(
        self,
        groups: Groups,
        params: list[A],
        states: StatesOf[A],
        unseen: Skips,
        setups: list[Setup],
    ) -> bool:
        captured = is_capturing()
        if captured and not all(setup.handling.capturable for setup in setups):
            refuse_capture("its rate and count would stay as they are now; pass capturable=True")
        outline = [
            (setup.outline(), len(g["params"])) for setup, g in zip(setups, groups, strict=True)
        ]
        gradients = self._front.gradients(params)
        if (chosen := _few_with_gradients(gradients)) is not None:
            params, gradients = [params[at] for at in chosen], [gradients[at] for at in chosen]
        # Only a step that ends puts it back, so nothing of a refused or broken one lingers.
        kept = self._kept.pop(key := tuple(map(id, params)), None)
        if kept and kept[0] == outline and kept[1].parameters.holds(states):
            calls = kept[1]
        else:
            if kept or len(self._kept) >= KEPT_SETS:
                self._kept.clear()  # The others may hold states that users have replaced.
            parameters = ParameterSet(self._front, groups, states, chosen)
            calls = KeptCalls(parameters, self._hooks, self.sparse, self._peers, self.team)
        call, step = calls.fed(setups, gradients, captured=captured)
        if self.team and not self.team.all_ready():
            return False
        if captured:
            self._captured.append((calls, call, step))
        measured = any(setup.measured for setup in setups[:1])
        squares = (call.prepared.totals.first() or zeroed((1,), CPU)) if measured else None
        unseen_skips = all(setup.skips and setup.counted for setup in setups)
        if squares and unseen_skips:
            unseen.make_room(squares.spec.ctx)
        step()  # All that it needs has been allocated, so it is not cut short.
        self._squares = squares
        if squares and unseen_skips:
            unseen.note(squares)
        elif squares and setups[0].skips and not math.isfinite(number_in(squares)):
            return False
        calls.commit(call)
        self._kept[key] = outline, calls
        return True

    def carry(self, groups: Sequence[dict[str, Any]], states: StatesOf[A]) -> None:
        """Gives the groups what a step that has been taken leaves in them."""
        for group, (setup, _) in zip(groups, self._read, strict=False):
            if setup.recipe.carried:
                group.update(setup.recipe.carried)
            for name in setup.recipe.shown:
                if holder := next((each for each in states.values() if name in each), None):
                    held = self._front.storage(holder[name])  # Reading it would make a GPU wait.
                    group[name] = number_in(held) if held.spec.ctx is CPU else holder[name]

    def switch(self, groups: Sequence[dict[str, Any]], states: StatesOf[A], training: bool) -> None:
        with self.guard:
            self._hooks.attach(groups, states)
            with self._hooks:
                modes.switch(self._method, self._front, groups, states, training)
                self._hooks.end()

    def _setups(
        self, groups: Groups, states: StatesOf[A], voted: bool, veto: Dense | None = None
    ) -> list[Setup]:
        read, self._read = self._read, []
        for number, group in enumerate(groups):
            options = [*map(group.get, self._method.params), veto is None]
            if number < len(read) and same_objects(options, read[number][1]):
                self._read.append(read[number])
                continue
            with placed(f"group {number}"):
                setup = self._method.read(group, counted=veto is not None)
            unread = group["lr"] if has_array_rate(group) else None
            lasting = all(each is unread or _is_constant(each) for each in options)
            self._read.append((setup, options if lasting else []))
        setups = [_after_vote(setup) if voted else setup for setup, _ in self._read]
        for number, setup in enumerate(setups):
            if veto and setup.counted:
                setups[number] = setup = setup._replace(counted=setup.counted._replace(veto=veto))
            if (counted := setup.counted) and counted.formulas.takes_rate:
                with placed(f"group {number}: lr"):
                    rate = self._front.storage(groups[number]["lr"])
                    if rate.spec.size != 1:
                        raise OpregValueError(f"expected one number, not shape {rate.spec.shape}")
                recipe, params = setup.recipe, groups[number]["params"]
                if counted.recipe_at and not (is_capturing() or all(map(states.get, params))):
                    recipe = counted.recipe_at(number_in(rate))
                setups[number] = setup._replace(recipe=recipe, counted=counted._replace(rate=rate))
        skips = any(setup.handling.skip_nonfinite for setup in setups)
        if skips or any(setup.handling.max_grad_norm is not None for setup in setups):
            return [setup._replace(measured=True, skips=skips) for setup in setups]
        return setups


def _few_with_gradients(gradients: Sequence[object]) -> list[int] | None:
    """The places of those that are there, if they are few among many."""
    if len(gradients) < MANY:
        return None
    present = list(map(operator.is_not, gradients, itertools.repeat(None)))
    if sum(present) >= FEW * len(gradients):
        return None
    return list(itertools.compress(range(len(present)), present))


def _after_vote(setup: Setup) -> Setup:
    """The ballots have had the gradient's sign, and whatever else comes before the vote."""
    vote = setup.recipe.vote
    if vote and setup.counted:
        raise OpregValueError("a step that follows a vote cannot be capturable")
    return Setup(vote.step, setup.handling._replace(maximize=False)) if vote else setup


def _is_constant(option: object) -> bool:
    """False for what can change in place, such as a rate that is a tensor."""
    parts = option if isinstance(option, tuple) else (option,)
    return all(isinstance(part, float | int | str | None) for part in parts)
