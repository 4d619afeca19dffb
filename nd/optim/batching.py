"""The dense updates of a group, as one native call that outlives their gradients."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opreg.kernel.batches import Batch, SumOfSquares
from opreg.kernel.program import Launch
from opreg.rules.update_rule import GRADIENT
from opreg.storage import Dense


class DenseBatch:
    """Takes those launches, by their parameter's place, that cannot disturb each other."""

    def __init__(self, launches: Mapping[int, Launch], addresses: list[int]) -> None:
        self._hold(launches)
        if launches:
            clashing = self._crowded | self._unfit(np.array(addresses, np.int64)[self._places])
            if clashing.any():
                self._hold({at: launches[at] for at in self._places[~clashing].tolist()})
        self.places = set(self._places.tolist())
        self._batch = Batch([launches[at] for at in self._places.tolist()], GRADIENT)
        self._listed: list[int] | None = None
        self.aim(addresses)

    def _hold(self, launches: Mapping[int, Launch]) -> None:
        self._places = np.array(list(launches), np.int64)
        self._specs = [launch.operands[GRADIENT].spec for launch in launches.values()]
        self._itemsizes = np.array([spec.dtype.itemsize for spec in self._specs], np.int64)
        self._lengths = self._itemsizes * np.array([spec.size for spec in self._specs], np.int64)
        spans = [(0, 1, len(launches))]  # No gradient may lie at the null address either.
        for number, launch in enumerate(launches.values()):
            written: Sequence[Dense] = launch.operands[GRADIENT + 1 :]  # the states, and the weight
            spans += [
                (s.address, s.address + s.array.nbytes, number) for s in written if s.spec.size
            ]
        self._starts, stops, owners = np.array(sorted(spans), np.int64).T.copy()
        self._reached = np.maximum.accumulate(stops)
        crowded = np.zeros(len(launches) + 1, np.bool_)
        crowded[owners[1:][self._starts[1:] < self._reached[:-1]]] = True
        crowded[owners[:-1][stops[:-1] > self._starts[1:]]] = True
        self._crowded = crowded[:-1]

    def _unfit(self, addresses: Any) -> Any:
        """Which gradients are misaligned, or lie in memory that is written."""
        last_before = self._starts.searchsorted(addresses + self._lengths) - 1
        unfit = (self._reached[last_before] > addresses) | (addresses % self._itemsizes != 0)
        return unfit & (self._lengths > 0)

    def aim(self, addresses: list[int]) -> bool:
        """Takes the gradients' addresses, one for each parameter, unless some will not do."""
        if addresses != self._listed and (self.places or self._listed is None):
            own = np.array(addresses, np.int64)[self._places]
            if self._unfit(own).any():
                return False
            self._listed, self._addresses, self.run = addresses, own, self._batch.at(own)
        return True

    @functools.cached_property
    def _squares(self) -> SumOfSquares:
        return SumOfSquares(self._specs)

    def sum_of_squares(self) -> float:
        return self._squares(self._addresses)
