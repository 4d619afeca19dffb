"""What has happened to a table's rows since its last save."""

from typing import NamedTuple

import numpy as np

from opreg.storage.id_map import Ids, distinct


class Log:
    """A set of numbers that is quick to add to. Repeats are dropped each time it has doubled."""

    def __init__(self) -> None:
        self._parts: list[Ids] = [np.empty(0, np.int64)]
        self._length = 0

    @property
    def at_least(self) -> int:
        """A lower bound on its size."""
        return len(self._parts[0])

    def add(self, numbers: Ids) -> None:
        if len(numbers):
            self._parts.append(numbers.copy())
            self._length += len(numbers)
        if self._length > 2 * self.at_least + 4096:
            self.sorted()

    def sorted(self) -> Ids:
        self._parts = [distinct(np.concatenate(self._parts))]
        self._length = self.at_least
        return self._parts[0]


class Save(NamedTuple):
    """Some rows that were written to a checkpoint together."""

    name: str
    files: int
    rows: int


class Changes:
    """The places that were written and the ids that were evicted since some saves."""

    def __init__(self, saves: list[Save]) -> None:
        self.saves, self.written, self.evicted = saves, Log(), Log()
