"""The parameters of an optimizer in a row, with their states and their counts of steps."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from nd.update.counts import Counts
from nd.update.front import A, Front
from nd.update.members import STEP, Member
from nd.update.method import Setup
from nd.update.states import NO_STATE, Snapshot, State, StatesOf
from opreg.core.errors import OpregValueError
from opreg.device.memory import address_of
from opreg.kernel.expression import Axes

Groups = Sequence[Mapping[str, Any]]


def label_of(group: Mapping[str, Any], number: int, at: int) -> str:
    """How messages name a parameter."""
    names = group.get("param_names", ())
    return f"parameter {names[at]!r}" if at < len(names) else f"parameter {at} of group {number}"


class ParameterSet(Generic[A]):
    """A parameter goes by its place in the row, and is a member from its first gradient on."""

    def __init__(
        self,
        front: Front[A],
        groups: Groups,
        states: StatesOf[A],
        chosen: Sequence[int] | None = None,
    ) -> None:
        """It has all the groups' parameters, or those at the chosen places among them."""
        self.front, self._states, params = front, states, params_of(groups)
        starts = [0, *itertools.accumulate(len(group["params"]) for group in groups)]
        places = range(len(params)) if chosen is None else chosen
        self.params: list[A] = [params[at] for at in places]
        if len(set(map(id, self.params))) < len(self.params):
            raise OpregValueError("a parameter is listed twice")
        self.group_of = [bisect.bisect(starts, at) - 1 for at in places]
        self.labels = [
            label_of(groups[number], number, at - starts[number])
            for at, number in zip(places, self.group_of, strict=True)
        ]
        self.members: dict[int, Member[A]] = {}
        self.shared: dict[str, Any] | None = None
        """The states that all members share, once there is a member."""
        self._counts, self._cells = np.zeros(len(self.params)), list[Counts]()
        self._counters: dict[int, tuple[int, object]] = {}
        """By its address, each count's member and its memory."""
        self._newcomers: list[int] = []
        self._in_place: Callable[[], bool] | None = None

    def holds(self, states: StatesOf[A]) -> bool:
        """Whether all is as the last commit left it."""
        return (
            self._in_place is not None
            and self._snapshot.holds(states)
            and self._in_place()
            and all(map(Counts.hold, self._cells))
        )

    def next_step(self, at: int) -> int:
        return int(self._counts.item(at)) + 1

    def write_noter(self, places: Iterable[int]) -> Callable[[], None] | None:
        arrays = [each for at in places for each in (self.params[at], *self.members[at].states)]
        return self.front.write_noter(arrays)

    def admit(self, setup: Setup, at: int, *, by_rows: bool = False) -> Member[A]:
        """Users see its states only from the next commit on."""
        if self.shared is None:
            common = [each.name for each in setup.recipe.states(()) if each.axes is Axes.GLOBAL]
            known = list(self._states.values())[::-1] if common else []
            self.shared = {name: each[name] for each in known for name in common if name in each}
        param = self.params[at]
        state = self._states.get(param, NO_STATE)
        member = Member(self.front, setup, param, state, self.shared, by_rows=by_rows)
        if member.cell is not None:
            if self._counters.setdefault(address_of(member.cell), (at, member.cell))[0] != at:
                raise OpregValueError("it shares its count with another parameter")
            self._counts[at] = member.cell.item()
        self.members[at] = member
        self._newcomers.append(at)
        return member

    def commit(self) -> None:
        """Shows users the new members' states, and notes what all rest on."""
        if self._newcomers or self._in_place is None:
            self._show_states()
            self._watch()

    def count(self, stepped: NDArray[np.bool_]) -> None:
        self._counts += stepped
        for each in self._cells:
            each.write(self._counts)

    def _show_states(self) -> None:
        for at in self._newcomers:
            state = self._states.setdefault(self.params[at], State())
            state.update(self.members[at].entries)
            for name in self.members[at].outdated & state.keys():
                del state[name]
        # A load gives each a copy, which must not go stale in one that has no gradient.
        shared, self._newcomers = self.shared or {}, []
        if shared:
            for state in self._states.values():
                state.update({name: shared[name] for name in shared.keys() & state.keys()})

    def _watch(self) -> None:
        self._snapshot: Snapshot = Snapshot(self.params, self._states)
        self._in_place = self.front.watcher(
            [self.params[at] for at in self.members],
            [array for member in self.members.values() for array in member.states],
            [member.entries[STEP] for member in self.members.values()],
        )
        cells = {at: each.cell for at, each in self.members.items() if each.cell is not None}
        self._cells = [Counts(cells, dtype) for dtype in {each.dtype for each in cells.values()}]


def params_of(groups: Groups) -> list[Any]:
    return list(itertools.chain.from_iterable(group["params"] for group in groups))
