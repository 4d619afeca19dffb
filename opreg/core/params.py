"""The declaration of one parameter, and the parsed values of one call."""

import array
import enum
import itertools
from collections.abc import ItemsView, Iterator, KeysView, Mapping
from dataclasses import dataclass
from typing import Any

from opreg.core.parsers import Parser


class Marker(enum.Enum):
    """What may stand where a parameter's value is expected."""

    REQUIRED = "required"  # As a default: there is none.
    FROM_INPUT = "from input"  # As a value: it comes as a one-element array, after the inputs.
    RUNTIME = "runtime"  # In Params.static: some number.


REQUIRED, FROM_INPUT, RUNTIME = Marker.REQUIRED, Marker.FROM_INPUT, Marker.RUNTIME

MODE = "is_train"
"""An op that declares this parameter has it set by the front, from the mode it runs in."""


@dataclass(frozen=True)
class Param:
    """One keyword of an op.

    Args:
        name: The keyword.
        parser: What checks and converts its value, such as one of `opreg.parsers`.
        default: Its value in a call that omits it. Without a default it is required.
        doc: Its line of documentation.
        runtime: Whether it is a number that affects neither inference nor the choice of kernel.
        accepts_array: Whether a one-element array or symbol may stand for the number.

    Example:
        >>> shift = mx.Param("shift", mx.parsers.Int(0), default=1, doc="How far rows move.")
        >>> shift.parser("2")
        2
    """

    name: str
    parser: Parser
    default: Any = REQUIRED
    doc: str = ""
    runtime: bool = False
    accepts_array: bool = False


class Params(Mapping[str, Any]):
    """Every parameter of a call, defaults included. Read them as attributes or items."""

    __slots__ = ("__dict__", "_values", "scalars", "static")

    def __init__(self, values: dict[str, Any], runtime: tuple[str, ...] = ()) -> None:
        self._hold(values)
        numbers = {name: values[name] for name in runtime if values[name] not in (None, FROM_INPUT)}
        lengths = {
            name: (RUNTIME, len(each)) for name, each in numbers.items() if type(each) is tuple
        }
        self.static = tuple({**values, **dict.fromkeys(numbers, RUNTIME), **lengths}.items())
        """Equal for any two calls that can share a plan."""
        listed = [numbers.get(name, 0.0) for name in runtime]
        tuples = [value for value in listed if type(value) is tuple]
        singles = [0.0 if type(value) is tuple else value for value in listed]
        self.scalars = array.array("d", itertools.chain(singles, *tuples))
        """The run-time numbers in their declared order, as kernels take them; then the tuples'."""

    def _hold(self, values: dict[str, Any]) -> None:
        self._values = values
        if _METHODS.isdisjoint(values):  # Python reaches __getattr__ only by way of an exception.
            self.__dict__ = values

    def place_of(self, name: str, runtime: tuple[str, ...]) -> int:
        """Where in `scalars` a run-time number is, or a tuple of them starts."""
        at, values = runtime.index(name), self._values
        if type(values[name]) is not tuple:
            return at
        earlier = (values[each] for each in runtime[:at])
        return len(runtime) + sum(len(value) for value in earlier if type(value) is tuple)

    def with_numbers(self, numbers: dict[str, Any], runtime: tuple[str, ...]) -> "Params":
        """A copy in which some run-time numbers are other numbers, so `static` is the same."""
        if tuple in map(type, numbers.values()):
            return Params(self._values | numbers, runtime)
        copy = Params.__new__(Params)
        copy._hold(self._values | numbers)
        copy.static = self.static
        copy.scalars = self.scalars[:]
        for name, number in numbers.items():
            copy.scalars[runtime.index(name)] = number
        return copy

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    def keys(self) -> KeysView[str]:
        return self._values.keys()

    def items(self) -> ItemsView[str, Any]:
        return self._values.items()

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Params({self._values})"


_METHODS = frozenset(dir(Params))
