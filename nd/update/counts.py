"""The counts of steps, each of which lies wherever its parameter's state has it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opreg.core.dtypes import DType
from opreg.device.memory import address_of
from opreg.storage.borrowed import host_array

FLOAT32_LIMIT = 2**24
"""Here float32 stops counting."""


class Counts:
    """Many scattered numbers of one type, which are checked and written at once.

    They are indexed as elements of one array that spans them all, of which no other is touched.
    """

    def __init__(self, cells: Mapping[int, NDArray[Any]], dtype: DType) -> None:
        """Each cell is an aligned array of one element, under its parameter's place."""
        own = {at: address_of(cell) for at, cell in cells.items() if cell.dtype == dtype}
        self._places, start = np.array(list(own)), min(own.values())
        self._index = (np.array(list(own.values())) - start) // dtype.itemsize
        self._span = host_array(start, (self._index.max() + 1,), dtype, owner=cells)
        self._written = self._span[self._index]
        self._room = FLOAT32_LIMIT - int(self._written.max()) if dtype.itemsize < 8 else np.inf

    def hold(self) -> bool:
        """Whether they are as they were written, and their type has room for another step."""
        return self._room > 0 and self._span[self._index].tobytes() == self._written.tobytes()

    def write(self, counts: NDArray[np.float64]) -> None:
        """Takes every parameter's, after one step."""
        self._written[:] = counts[self._places]
        self._span[self._index] = self._written
        self._room -= 1
