"""Finds the place of an int64 id in constant time."""

import importlib
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from opreg.device.context import CPU
from opreg.kernel import hashing
from opreg.kernel.backends import native_indices
from opreg.storage.backing import Backing

Ids: TypeAlias = NDArray[np.int64]
"""Ids or places on the host: flat and contiguous."""

MAX_KEYS = 2**32 - 1
_SLOT = np.dtype(np.uint32)


def spans(count: int, size: int = 1 << 18) -> Iterator[slice]:
    """Cuts range(count) up, so that work on every row needs little memory."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def distinct(ids: Ids) -> Ids:
    """As np.unique, whose hashing is many times slower than a sort."""
    ids = np.sort(ids)
    return np.concatenate([ids[:1], ids[1:][ids[1:] != ids[:-1]]])


class IdMap:
    """An index over `keys`, the id at each place, which the caller holds and passes in.

    Nothing is ever removed. When a place gets another key, its old slot no longer matches, and the
    next rebuild drops it. At most half of the slots are in use.
    """

    def __init__(self, backing: Backing) -> None:
        self._backing, self._used = backing, 0
        self.slots: NDArray[np.uint32] = np.zeros(2, _SLOT)
        native = native_indices(CPU) is not None
        self._loops = importlib.import_module("opreg.kernel.llvm.probing") if native else hashing

    def find(self, keys: Ids, ids: Ids) -> Ids:
        """The place of each id, or -1."""
        places: Ids = self._loops.find(self.slots, keys, ids)
        return places

    def make_room(self, keys: Ids, extra: int) -> None:
        """Sees to it that so many more can be inserted. keys are all that are in use."""
        if 2 * (self._used + extra) > len(self.slots):
            self.rebuild(keys, extra)

    def rebuild(self, keys: Ids, extra: int = 0) -> None:
        # With three slots a key, half as many keys again come before the next rebuild.
        wanted = max(3 * len(keys), 2 * (len(keys) + extra), 2)
        slots = self._backing.scratch((1 << (wanted - 1).bit_length(),), _SLOT)
        for span in spans(len(keys)):
            self._loops.insert(slots, keys[span], np.arange(span.start, span.stop))
        self.slots, self._used = slots, len(keys)

    def insert(self, ids: Ids, places: Ids) -> None:
        """Adds ids that are absent and distinct, after make_room."""
        self._used += len(ids)
        self._loops.insert(self.slots, ids, places)
