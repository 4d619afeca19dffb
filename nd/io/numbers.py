"""Turns rows of text into numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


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
