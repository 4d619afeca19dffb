"""Turns rows of text into numbers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from opreg.core.dtypes import FLOAT32, FLOAT64, DType
from opreg.device.context import CPU
from opreg.kernel.backends import native_routines

_FEW = 200  # NumPy reads so many characters in less time than native code takes to start.


class Scanned(NamedTuple):
    """The numbers in some rows of plain decimals."""

    numbers: NDArray[np.float64]
    marks: NDArray[np.uint8]
    """The character after each number, which is a line feed at the end of a row."""
    fractional: NDArray[np.bool_]
    """Whether each has a point or an exponent."""

    def at(self, places: Any, dtype: DType) -> NDArray[Any] | None:
        """Some of the numbers, unless they do not suit an integer dtype."""
        numbers = self.numbers[places]
        with np.errstate(all="ignore"):
            converted: NDArray[Any] = numbers.astype(dtype)
        if dtype.kind == "i" and (self.fractional[places].any() or (converted != numbers).any()):
            return None
        return converted


def scanned(rows: Sequence[str], dtype: DType) -> Scanned | None:
    """The quick way, which gives up at anything unusual. `table_of` then decides."""
    native = native_routines("decimals", CPU)
    if not native or (dtype not in (FLOAT32, FLOAT64) and dtype.kind != "i"):
        return None
    text = "\n".join([*rows, ""])
    if len(text) < _FEW or not text.isascii():
        return None
    if found := native.scan(text.encode(), single=dtype == FLOAT32):
        numbers, marks = found
        return Scanned(numbers, marks & (native.FRACTIONAL - 1), marks >= native.FRACTIONAL)
    return None


def table_of(rows: Sequence[str], dtype: DTypeLike, separator: str | None) -> NDArray[Any] | None:
    """A row of numbers for each row of text, or None if any is bad. None separates by spaces."""
    if not rows:
        return np.empty((0, 1), dtype)
    try:
        table = np.loadtxt(rows, dtype, None, separator, ndmin=2, quotechar='"')
    except ValueError:
        return None
    # An open quote joins rows or, in the last one, goes unnoticed.
    return table if len(table) == len(rows) and not rows[-1].count('"') % 2 else None
