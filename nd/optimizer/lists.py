"""Hands a list of dense weights to the engine, which updates them all in one call."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from nd.ndarray import NDArray, storage_of
from nd.optim.arrays import Arrays
from nd.update.capturing import Skips
from nd.update.engine import Engine
from nd.update.members import STEP
from nd.update.method import Handling, Method, Setup
from nd.update.precision import state_specs
from nd.update.states import States, same_objects
from opreg.core.errors import OpregValueError
from opreg.core.params import Param
from opreg.kernel.expression import Axes
from opreg.rules.recipes import Recipe
from opreg.storage import Dense, overlapping

KEPT = 8
"""So many different lists keep their prepared calls."""

_HANDLING = Handling()


def setup_of(recipe: Recipe) -> Setup:
    return Setup(recipe, _HANDLING)


class _Recipes(Method):
    """The optimizer has read its own options, so a group brings its recipe ready-made."""

    def read(self, group: Mapping[str, Any], *, counted: bool = False) -> Setup:
        return setup_of(group["recipe"])


_METHOD = _Recipes("mx.optimizer", Recipe, [Param("numbers", tuple)], ())
"""The engine reads a group anew once its "numbers" are another object."""


class _Arguments(Arrays):
    """The gradients are a call's arguments, and not the weights' own."""

    given: Sequence[NDArray] = ()

    def gradients(self, params: Sequence[NDArray]) -> list[NDArray | None]:
        return list(self.given)


class ListUpdate:
    """Serves one list of weights, while their states, counts and grouping are as it left them."""

    def __init__(
        self,
        weights: Sequence[NDArray],
        states: Sequence[object],
        counts: list[int],
        leaders: list[int],
    ) -> None:
        """leaders has, for each weight, the place of one that always has its rate and decay."""
        self._weights, self._states = list(weights), list(states)
        self._counts, self._leaders, self._options = counts, leaders, list[object]()
        self._order = sorted(range(len(weights)), key=leaders.__getitem__)
        self._groups: dict[int, dict[str, Any]] = {at: {"params": []} for at in sorted({*leaders})}
        for at in self._order:
            self._groups[leaders[at]]["params"].append(weights[at])
        self._front, self._named, self._skips = _Arguments(), States(), Skips()
        self._engine = Engine[NDArray](_METHOD, self._front)

    def adopt(self, recipe: Recipe, arrays: Sequence[Sequence[NDArray]]) -> bool:
        """Takes each weight's states, with any master last. False if the engine would copy one."""
        storages, self._op = [storage_of(each) for each in self._weights], recipe.op
        for weight, own, count in zip(self._weights, arrays, self._counts, strict=True):
            specs = state_specs(setup_of(recipe), storage_of(weight).spec)
            if len(own) != len(specs):
                return False
            self._named[weight][STEP] = count
            for state, (layout, spec) in zip(own, specs, strict=True):
                in_column = layout.axes is Axes.ROW and state.shape == (*spec.shape, 1)
                held = storage_of(state)
                shares = isinstance(held, Dense) and held.plain
                view = state.reshape(spec.shape) if in_column and shares else state
                if storage_of(view).spec is not spec:
                    return False
                self._named[weight][layout.name] = view
                storages.append(storage_of(view))
        return len(set(storages)) == len(storages) and not overlapping(storages)

    def holds(
        self,
        weights: Sequence[NDArray],
        states: Sequence[object],
        counts: list[int],
        leaders: list[int],
    ) -> bool:
        alike = counts == self._counts and leaders == self._leaders
        return alike and same_objects(weights, self._weights) and same_objects(states, self._states)

    def step(
        self,
        recipe_of: Callable[[float, float, NDArray], Recipe],
        options: list[object],
        rates: Sequence[float],
        decays: Sequence[float],
        grads: Sequence[NDArray],
    ) -> list[int]:
        """Checks all, and then updates all. Returns the new counts.

        A group keeps its recipe while its rate, its decay and the options stay as they are.
        """
        edited = not same_objects(options, self._options)
        for leader, group in self._groups.items():
            if edited or group.get("numbers") != (rates[leader], decays[leader]):
                numbers = (rates[leader], decays[leader])
                recipe = recipe_of(*numbers, self._weights[leader])
                if recipe.op is not self._op:  # The engine would make states that no one saves.
                    raise OpregValueError("the options now ask for other states")
                group.update(recipe=recipe, numbers=numbers)
        self._options = options
        self._front.given = grads if len(self._groups) == 1 else [grads[at] for at in self._order]
        try:
            self._engine.step(list(self._groups.values()), self._named, self._skips, lambda: None)
        finally:
            self._front.given = ()
        self._counts = [count + 1 for count in self._counts]
        return self._counts


class ListUpdates:
    """The updates of the latest lists, by their indices. A copy starts without any."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, ListUpdate | None] = {}

    def __reduce__(self) -> tuple[type["ListUpdates"], tuple[()]]:
        return ListUpdates, ()

    def get(self, indices: Hashable) -> ListUpdate | None:
        return self._kept.get(indices)

    def has_seen(self, indices: Hashable) -> bool:
        return indices in self._kept

    def keep(self, indices: Hashable, update: ListUpdate | None) -> None:
        self._kept[indices] = update
        if len(self._kept) > KEPT:
            del self._kept[next(iter(self._kept))]


def leaders_of(*columns: Sequence[float]) -> list[int]:
    """For each weight, the place of the last one that has the same numbers in all columns."""
    count = len(columns[0])
    varying = [column for column in columns if column.count(column[0]) < count]
    if not varying:
        return [count - 1] * count
    kinds = varying[0] if len(varying) == 1 else list(zip(*varying, strict=True))
    places = dict(zip(kinds, range(count), strict=True))
    return list(map(places.__getitem__, kinds))
