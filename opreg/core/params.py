"""The declaration of one parameter, and the parsed values of one call."""

import array
import enum
from collections.abc import Iterator, Mapping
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
    """One keyword of an op."""

    name: str
    parser: Parser
    default: Any = REQUIRED
    doc: str = ""
    runtime: bool = False
    """The number affects neither inference nor the choice of kernel."""
    accepts_array: bool = False
    """A one-element array or symbol may stand for the number."""


class Params(Mapping[str, Any]):
    """Every parameter of a call, defaults included. Read them as attributes or items."""

    __slots__ = ("_values", "scalars", "static")

    def __init__(self, values: dict[str, Any], runtime: tuple[str, ...] = ()) -> None:
        self._values = values
        numbers = {name: values[name] for name in runtime if values[name] not in (None, FROM_INPUT)}
        self.static = tuple({**values, **dict.fromkeys(numbers, RUNTIME)}.items())
        """Equal for any two calls that can share a plan."""
        self.scalars = array.array("d", [numbers.get(name, 0.0) for name in runtime])
        """The run-time numbers in their declared order, as kernels take them."""

    def with_numbers(self, numbers: dict[str, Any], runtime: tuple[str, ...]) -> "Params":
        """A copy in which some run-time numbers are other numbers, so `static` is the same."""
        copy = Params.__new__(Params)
        copy._values, copy.static = self._values | numbers, self.static
        copy.scalars = self.scalars[:]
        for name, number in numbers.items():
            copy.scalars[runtime.index(name)] = number
        return copy

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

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
