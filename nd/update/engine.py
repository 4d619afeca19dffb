"""Takes the steps of every optimizer with parameter groups, whichever library holds the arrays.

Checking and preparing an update costs far more than running it on a small parameter. So two things
are kept, and a step only confirms, list by list, that what each rests on is as it was:

    ParameterSet  the parameters with their states   while none of these is replaced, moved or added
    Update  one prepared call for them all     while, too, the same ones have like gradients
"""

import math
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from nd.tables.core import Trainer
from nd.update import modes
from nd.update.capturing import Skips, has_array_rate, settled
from nd.update.front import Front
from nd.update.method import Method, Setup
from nd.update.parameters import Groups, ParameterSet
from nd.update.states import same_objects
from nd.update.updates import Updates
from opreg.core.errors import OpregValueError, placed
from opreg.core.interrupts import uninterrupted
from opreg.device.context import CPU
from opreg.device.gpus import is_capturing, refuse_capture
from opreg.runtime.totals import Peers, number_in, zeroed
from opreg.storage import Dense


class Engine:
    def __init__(self, method: Method, front: Front, peers: Peers | None = None) -> None:
        """peers are processes that step the model's other parameters, which global sums span."""
        self._method, self._front, self._peers = method, front, peers
        self._read: list[tuple[Setup, list[Any]]] = []
        """For each group: its setup, and the options that it was read from."""
        self._kept: tuple[object, Updates] | None = None
        """The groups' outline in the last step, and what was prepared for it."""
        self._has_tables = False
        self._squares: Dense | None = None
        self._captured: list[object] = []
        """What CUDA graphs point to."""
        self.sparse: set[Any] = set()
        """The parameters whose last gradient was sparse."""

    @property
    def grad_norm(self) -> float | None:
        return None if self._squares is None else math.sqrt(settled(self._squares))

    def enrol(self, groups: Groups, states: MutableMapping[Any, Any]) -> None:
        """Tells the tables where their states are, as some must grow before the next step."""
        for group in groups:
            for param in group["params"]:
                if table := self._front.table(param):
                    self._has_tables = True
                    table.enrol(Trainer(self._method, self._front, group, states, param))

    def begin(self, groups: Groups, states: MutableMapping[Any, Any]) -> None:
        """Makes the states of these groups now, and not at each parameter's first gradient."""
        parameters, setups = (
            ParameterSet(self._front, groups, states),
            self._setups(groups, states, False),
        )
        for at, number in enumerate(parameters.group_of):
            with placed(parameters.labels[at]):
                parameters.admit(setups[number], at)
        parameters.commit()

    def step(
        self,
        groups: Groups,
        states: MutableMapping[Any, Any],
        unseen: Skips,
        *,
        voted: bool = False,
    ) -> bool:
        """Checks every parameter, and then updates them. Returns False if it skipped the step.

        Where all groups are capturable, the host never learns that, and `unseen` counts it.
        voted says that the gradients are the signs of a majority.
        """
        if not self._has_tables:
            return self._step(groups, states, unseen, voted)
        with uninterrupted:  # A table's rows and its record of their steps must not part.
            return self._step(groups, states, unseen, voted)

    def _step(
        self, groups: Groups, states: MutableMapping[Any, Any], unseen: Skips, voted: bool
    ) -> bool:
        setups, captured = self._setups(groups, states, voted), is_capturing()
        outline = [
            (setup.outline(), len(g["params"])) for setup, g in zip(setups, groups, strict=True)
        ]
        if captured and not all(setup.counted for setup in setups):
            refuse_capture("its rate and count would stay as they are now; pass capturable=True")
        # Only a step that ends gives it back, so nothing of a refused or broken one lingers.
        kept, self._kept = self._kept, None
        if kept and kept[0] == outline and kept[1].parameters.holds(groups, states):
            updates = kept[1]
        else:
            self.enrol(groups, states)
            updates = Updates(ParameterSet(self._front, groups, states), self.sparse, self._peers)
        update, step = updates.fed(setups, captured=captured)
        if captured:
            self._captured.append((updates, update, step))
        skips = any(setup.skips for setup in setups[:1])
        asks = skips and not all(setup.counted for setup in setups)
        if not asks:
            updates.commit(update)
        step()
        measured = any(setup.measured for setup in setups[:1])
        self._squares = (update.prepared.totals.first() or zeroed((1,), CPU)) if measured else None
        if asks:
            if self._squares and not math.isfinite(number_in(self._squares)):
                return False
            updates.commit(update)
        elif skips and self._squares:
            unseen.note(self._squares)
        self._kept = outline, updates
        return True

    def carry(self, groups: Sequence[dict[str, Any]], states: Mapping[Any, Any]) -> None:
        """Gives the groups what a step that has been taken leaves in them."""
        for group, (setup, _) in zip(groups, self._read, strict=False):
            if setup.recipe.carried:
                group.update(setup.recipe.carried)
            for name in setup.recipe.shown:
                if holder := next((each for each in states.values() if name in each), None):
                    held = self._front.storage(holder[name])  # Reading it would make a GPU wait.
                    group[name] = number_in(held) if held.spec.ctx is CPU else holder[name]

    def switch(
        self, groups: Sequence[dict[str, Any]], states: MutableMapping[Any, Any], training: bool
    ) -> None:
        self.enrol(groups, states)
        modes.switch(self._method, self._front, groups, states, training)

    def _setups(self, groups: Groups, states: Mapping[Any, Any], voted: bool) -> list[Setup]:
        read, self._read = self._read, []
        for number, group in enumerate(groups):
            options = list(map(group.get, self._method.params))
            if number < len(read) and same_objects(options, read[number][1]):
                self._read.append(read[number])
                continue
            with placed(f"group {number}"):
                setup = self._method.read(group)
            unread = group["lr"] if has_array_rate(group) else None
            lasting = all(each is unread or _is_constant(each) for each in options)
            self._read.append((setup, options if lasting else []))
        setups = [_after_vote(setup) if voted else setup for setup, _ in self._read]
        for number, setup in enumerate(setups):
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


def _after_vote(setup: Setup) -> Setup:
    """The ballots have had the gradient's sign, and whatever else comes before the vote."""
    vote = setup.recipe.vote
    if vote and setup.counted:
        raise OpregValueError("a step that follows a vote cannot be capturable")
    return Setup(vote.step, setup.handling._replace(maximize=False)) if vote else setup


def _is_constant(option: Any) -> bool:
    """False for what can change in place, such as a rate that is a tensor."""
    parts = option if isinstance(option, tuple) else (option,)
    return all(isinstance(part, float | int | str | None) for part in parts)
