"""Parameter parsers. Each takes a Python value or MXNet's text for it; as_text() goes back."""

import math
import numbers
import re
import sys
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from opreg.core.dtypes import DType, as_dtype
from opreg.core.errors import OpregError, OpregTypeError, OpregValueError, did_you_mean, warn

MAX_TEXT = 100_000
_INTEGER = re.compile(r"([+-]?[0-9]{1,19})(?:L|\.0*)?")  # Python 2 wrote long integers as 3L.
_DIGITS = re.compile(r"[+-]?[0-9]{1,308}")


class Parser(Protocol):
    """Checks and converts one value. Its str() describes what it accepts."""

    def __call__(self, value: Any, /) -> Any: ...


def parsed(name: str, parser: Parser, value: Any) -> Any:
    """The value as the parser gives it. An error names the argument."""
    try:
        return parser(value)
    except OpregError as error:
        raise error.within(name) from None


def as_text(value: Any) -> str:
    """MXNet's spelling of a value, which parses back to exactly that value."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, np.dtype | type):
        return as_dtype(value).name
    if isinstance(value, list):
        return f"[{', '.join(map(as_text, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(as_text, value))}{',' * (len(value) == 1)})"
    return str(value)


def _refusal(parser: object, value: Any, hint: str = "") -> OpregValueError:
    return OpregValueError(f"expected {parser}, got {value!r:.80}{hint}")


def _is_whole(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return float(value).is_integer()
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _integer(value: Any) -> int | None:
    """The value, if it is an integer or the text of one. A whole float is neither."""
    if isinstance(value, str):
        return int(value) if _DIGITS.fullmatch(value.strip()) else None
    return int(value) if isinstance(value, int | np.integer) else None


def is_rounded(value: Any) -> bool:
    """Whether value is an integer that changes when it is taken as a float."""
    number = _integer(value)
    return (
        number is not None and 2**53 < abs(number) <= sys.float_info.max and float(number) != number
    )


@dataclass(frozen=True)
class _Bounded:
    low: float = -math.inf
    high: float = math.inf
    static: bool = field(default=False, kw_only=True, repr=False)

    def _range(self) -> str:
        if self.high < math.inf:
            return f" in [{self.low:g}, {self.high:g}]"
        return f" >= {self.low:g}" if self.low > -math.inf else ""


@dataclass(frozen=True)
class Float(_Bounded):
    """Parses a real number. Only one without bounds may be NaN.

    Args:
        low, high: The inclusive bounds.
        finite: Whether to refuse infinities and NaN.
        static: Whether a rule gets the number itself, and is compiled anew for each value.

    Example:
        >>> mx.parsers.Float(0, 1)("0.9")
        0.9
    """

    finite: bool = False

    def __str__(self) -> str:
        return ("finite float" if self.finite else "float") + self._range()

    def __call__(self, value: Any) -> float:
        if type(value) is float and self.low < value < self.high:  # A schedule's, at every step.
            return value
        number = self._checked(value)
        if is_rounded(value):
            warn(f"the integer {value} is taken as the nearest float, {number:.0f}")
        return number

    def _checked(self, value: Any) -> float:
        if isinstance(value, bool) or not (isinstance(value, str) or hasattr(value, "__float__")):
            raise OpregTypeError(f"expected {self}, got {value!r:.80}")
        try:
            number = float(value)
        except (ValueError, TypeError, OverflowError):
            raise _refusal(self, value) from None
        inside = self.low <= number <= self.high or (math.isnan(number) and not self._range())
        if not inside or (self.finite and not math.isfinite(number)):
            raise _refusal(self, value)
        return number


@dataclass(frozen=True)
class Number(Float):
    """As Float, but an integer stays one, and so keeps all of its digits."""

    def __call__(self, value: Any) -> float:
        number = self._checked(value)
        return _integer(value) or number


@dataclass(frozen=True)
class Int(_Bounded):
    """Parses a 64-bit integer. A whole float will do.

    Args:
        low, high: The inclusive bounds.
        static: Whether a rule gets the number itself, and is compiled anew for each value.

    Example:
        >>> mx.parsers.Int(1, 8)("3")
        3
    """

    def __str__(self) -> str:
        return "int" + self._range()

    def __call__(self, value: Any) -> int:
        if isinstance(value, str) and (match := _INTEGER.fullmatch(value.strip())):
            number = int(match[1])
        elif _is_whole(value):
            number = int(value)
        else:
            raise _refusal(self, value)
        if not (self.low <= number <= self.high and -(2**63) <= number < 2**63):
            raise _refusal(self, value)
        return number


@dataclass(frozen=True)
class Bool:
    """Parses True or False, and also 1 or 0.

    Example:
        >>> mx.parsers.Bool()("true")
        True
    """

    def __str__(self) -> str:
        return "bool"

    def __call__(self, value: Any) -> bool:
        if isinstance(value, str | int | np.bool_ | np.integer):
            text = str(value).strip().lower()
            if text in ("true", "1", "false", "0"):
                return text in ("true", "1")
        raise _refusal(self, value)


@dataclass(frozen=True)
class Text:
    """Accepts any string.

    Example:
        >>> mx.parsers.Text()("relu")
        'relu'
    """

    def __str__(self) -> str:
        return "str"

    def __call__(self, value: Any) -> str:
        if not isinstance(value, str):
            raise _refusal(self, value)
        return value


class Choice:
    """Accepts one of some strings.

    Args:
        *options: The strings.

    Example:
        >>> mx.parsers.Choice("sum", "mean")("mean")
        'mean'
    """

    def __init__(self, *options: str) -> None:
        self.options = options

    def __str__(self) -> str:
        return "one of " + ", ".join(map(repr, self.options))

    def __call__(self, value: Any) -> str:
        if not isinstance(value, str) or value not in self.options:
            raise _refusal(self, value, did_you_mean(value, self.options))
        return value


@dataclass(frozen=True)
class DataType:
    """Parses an element type, by name or as NumPy gives it.

    Example:
        >>> mx.parsers.DataType()("float16")
        dtype('float16')
    """

    def __str__(self) -> str:
        return "dtype"

    def __call__(self, value: Any) -> DType:
        return as_dtype(value)


@dataclass(frozen=True)
class Tuple:
    """Parses a flat tuple. A bare item is a tuple of one.

    Args:
        item: The parser of each item, by default `Int()`.

    Example:
        >>> mx.parsers.Tuple()("(3, 3)")
        (3, 3)
    """

    item: Parser = Int()

    def __str__(self) -> str:
        return f"tuple of {self.item}"

    def __call__(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if isinstance(value, str):
            items = self._split(value.strip())
        else:
            items = list(value) if isinstance(value, tuple | list | range) else [value]
        return tuple(map(self.item, items))

    def _split(self, text: str) -> list[Any]:
        if len(text) > MAX_TEXT:
            raise OpregValueError(f"a tuple's text may have {MAX_TEXT} characters, not {len(text)}")
        if text[:1] + text[-1:] in ("()", "[]"):
            text = text[1:-1].strip()
        return text.removesuffix(",").split(",") if text else []


@dataclass(frozen=True)
class Optional:
    """Accepts None, or what another parser takes.

    Args:
        parser: The other parser.

    Example:
        >>> [mx.parsers.Optional(mx.parsers.Int())(text) for text in ("None", "2")]
        [None, 2]
    """

    parser: Parser

    def __str__(self) -> str:
        return f"{self.parser} or None"

    def __call__(self, value: Any) -> Any:
        absent = value is None or (isinstance(value, str) and value.strip() == "None")
        return None if absent else self.parser(value)
