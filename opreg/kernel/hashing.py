"""The two loops of the id map in NumPy, as the reference for llvm/probing.py.

The map is an open-addressed table with linear probing. Its slots, a power of two of which some are
empty, hold 0 or one more than a place. A slot matches an id if keys[place] is that id.
"""

import numpy as np
from numpy.typing import NDArray

SCRAMBLE = ((32, 0x9E3779B97F4A7C15), (29, 0xBF58476D1CE4E5B9))
"""Rounds of x = (x ^ x >> shift) * factor. The top bits of the result number an id's first slot."""


def _first_slots(slots: NDArray[np.uint32], ids: NDArray[np.int64]) -> NDArray[np.int64]:
    mixed = ids.view(np.uint64)
    for shift, factor in SCRAMBLE:
        mixed = (mixed ^ (mixed >> shift)) * np.uint64(factor)
    return (mixed >> (65 - len(slots).bit_length())).astype(np.int64)


def find(
    slots: NDArray[np.uint32], keys: NDArray[np.int64], ids: NDArray[np.int64]
) -> NDArray[np.int64]:
    """The place of each id, or -1."""
    places = np.empty(len(ids), np.int64)
    waiting, at = np.arange(len(ids)), _first_slots(slots, ids)
    while len(waiting):
        places[waiting] = seen = slots[at].astype(np.int64) - 1
        other = seen >= 0
        other[other] = keys[seen[other]] != ids[waiting[other]]
        waiting, at = waiting[other], (at[other] + 1) % len(slots)
    return places


def insert(slots: NDArray[np.uint32], ids: NDArray[np.int64], places: NDArray[np.int64]) -> None:
    """Gives an empty slot to each of some distinct places."""
    entries, at = places + 1, _first_slots(slots, ids)
    while len(entries):
        empty = slots[at] == 0
        slots[at[empty]] = entries[empty]  # Of those that want one slot, one gets it.
        lost = slots[at] != entries
        entries, at = entries[lost], (at[lost] + 1) % len(slots)
