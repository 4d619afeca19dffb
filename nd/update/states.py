"""The dicts that hold an optimizer's state, and a quick way to tell that nobody has edited them."""

import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias, TypeVar

_A = TypeVar("_A")
StatesOf: TypeAlias = MutableMapping[_A, MutableMapping[str, Any]]
"""An optimizer's `state`: for each parameter, its count and its arrays by name."""
NO_STATE: dict[str, Any] = {}
_last_edit = [object()]  # One mark for all dicts: edits are rare, and only prompt a closer look.


def _noting(method: Callable[..., Any]) -> Any:
    def edit(self: Any, /, *args: Any, **keywords: Any) -> Any:
        try:
            return method(self, *args, **keywords)
        finally:
            _last_edit[0] = object()
            if self.listener and (listener := self.listener()):
                listener()

    return edit


class State(dict[Any, Any]):
    """A dict whose edits are noticed."""

    listener: weakref.WeakMethod[Callable[[], None]] | None = None
    """Is called after each edit."""

    def __getstate__(self) -> None:
        """A copy has no listener."""

    __setitem__, __delitem__ = _noting(dict.__setitem__), _noting(dict.__delitem__)
    pop, popitem, clear = _noting(dict.pop), _noting(dict.popitem), _noting(dict.clear)
    update, setdefault = _noting(dict.update), _noting(dict.setdefault)
    __ior__ = _noting(dict.__ior__)


class States(State):
    """Each parameter's State. As in PyTorch, asking for an absent one makes it."""

    def __bool__(self) -> bool:
        """torch.distributed.checkpoint asks so whether there are states yet to load into."""
        return any(self.values())

    def __missing__(self, param: Any) -> State:
        state = self[param] = State()
        return state


def same_objects(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Unlike ==, this never compares two arrays."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Snapshot:
    """Which objects the states of some parameters hold. Users may have put in plain dicts."""

    def __init__(self, params: Sequence[Any], states: Mapping[Any, Any]) -> None:
        self._params, self._mark = params, _last_edit[0]
        self._states, (self._names, self._objects) = states, self._listed(states)
        dicts = (states, *self._objects[: len(params)])
        self._noticing = all(isinstance(each, State) or each is NO_STATE for each in dicts)

    def _listed(self, states: Mapping[Any, Any]) -> tuple[list[object], list[Any]]:
        own = list(map(states.get, self._params, itertools.repeat(NO_STATE)))
        pairs = [pair for state in own for pair in state.items()]
        return [name for name, _ in pairs], [*own, *(value for _, value in pairs)]

    def holds(self, states: Mapping[Any, Any]) -> bool:
        if states is not self._states:
            return False
        mark = _last_edit[0]
        unedited = self._noticing and mark is self._mark
        if not unedited:
            names, objects = self._listed(states)
            if names != self._names or not same_objects(objects, self._objects):
                return False
        self._mark = mark
        return True
