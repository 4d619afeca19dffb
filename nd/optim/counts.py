"""The counts of steps, each of which lies wherever its parameter's state has it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opreg.device.context import CPU
from opreg.device.memory import address_of
from opreg.storage import spec_of
from opreg.storage.borrowed import borrowed

FLOAT32_LIMIT = 2**24
"""Here float32 stops counting."""


class Counts:
    """Reads and writes many scattered numbers at once.

    They are indexed as elements of one array that spans them all, of which no other is touched.
    """

    def __init__(self, cells: Mapping[int, NDArray[Any]]) -> None:
        """Each cell is an aligned array of one element, under its parameter's place."""
        self._cells, self._spans = cells, []
        for dtype in {cell.dtype for cell in cells.values()}:
            own = {at: address_of(cell) for at, cell in cells.items() if cell.dtype == dtype}
            start = min(own.values())
            index = (np.array(list(own.values())) - start) // dtype.itemsize
            span = borrowed(start, spec_of((int(index.max()) + 1,), dtype, "default", CPU)).array
            self._spans.append((np.array(list(own)), span, index))

    def read(self, counts: NDArray[np.float64]) -> bool:
        """Fills in their places. Returns False if some count has outgrown its type."""
        fits = True
        for places, span, index in self._spans:
            counts[places] = found = span[index]
            fits &= span.itemsize == 8 or found.max() < FLOAT32_LIMIT
        return fits

    def write(self, counts: NDArray[np.float64]) -> None:
        for places, span, index in self._spans:
            span[index] = counts[places]
