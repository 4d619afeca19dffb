"""Random rows that depend on their id and a seed alone, and not on when or where they are drawn."""

import functools
import statistics

import numpy as np
from numpy.typing import NDArray

from opreg.storage.id_map import Ids, spans

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mixed(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function, in place."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words ^= words >> shift
        words *= np.uint64(factor)
    words ^= words >> 31
    return words


@functools.cache
def _quantiles() -> NDArray[np.float32]:
    shares = (np.arange(1 << 16) + 0.5) / (1 << 16)
    return np.array(list(map(statistics.NormalDist().inv_cdf, shares.tolist())), np.float32)


def normal_rows(ids: Ids, width: int, seed: int) -> NDArray[np.float32]:
    """Standard normal values. Each 16 bits of an id's own stream pick one of 65,536 quantiles."""
    starts = mixed(ids.view(np.uint64) ^ mixed(np.array([seed], np.uint64) + GOLDEN))
    steps = np.arange(1, -(-width // 4) + 1, dtype=np.uint64) * GOLDEN
    rows = np.empty((len(ids), width), np.float32)
    for span in spans(len(ids), max(1, (1 << 16) // max(width, 1))):  # These stay in the cache.
        pieces = mixed(starts[span, None] + steps).astype("<u8", copy=False).view("<u2")
        _quantiles().take(pieces[:, :width], out=rows[span], mode="wrap")
    return rows
