"""Majority vote on signs (Bernstein et al., 2019), with one bit per value in both directions.

A bit cannot say zero. Any fixed stand-in would push idle weights one way for ever, so it
alternates: in round t, rank r's zero or NaN counts as +1 if t + r is even, and a tie if t is.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nd.distributed.routing import Route, from_all_owners, replace_rows
from nd.distributed.world import World
from opreg.core.dtypes import FLOAT32, DType, is_float
from opreg.core.errors import OpregTypeError
from opreg.device.context import activated, array_module, context_of, moved
from opreg.device.memory import note_writes
from opreg.storage import Dense, RowSparse, Storage

_SIGNS = np.unpackbits(np.arange(256, dtype=np.uint8)).reshape(256, 8).astype(np.int8) * 2 - 1
_WORD = 64  # bytes. Slices are counted in words, so that MPI's 32-bit counts suffice.


def check_voter(name: str, storage: Storage) -> None:
    if not is_float(storage.spec.dtype):
        raise OpregTypeError(f"a vote needs floats, but {name} holds {storage.spec.dtype}")


def vote(world: World, storages: Sequence[Storage], rounds: Sequence[int]) -> None:
    """Gives each array the majority's signs. `rounds` counts the earlier votes on each."""
    pairs = list(zip(storages, rounds, strict=True))
    if dense := [(storage, number) for storage, number in pairs if isinstance(storage, Dense)]:
        _vote_on_all(world, dense)
    for storage, number in pairs:
        if isinstance(storage, RowSparse):
            with activated(storage.spec.ctx):
                _vote_on_rows(world, storage, number)
        note_writes([storage.memory])


def _packed(values: Any, turn: int) -> Any:
    """A matrix's signs, with each row padded to whole bytes. Zero is +1 on even turns."""
    ctx, (count, width) = context_of(values), values.shape
    xp, length = array_module(ctx), -(-width // 8)
    with activated(ctx), np.errstate(invalid="ignore"):
        bits = xp.zeros((count, 8 * length), bool)
        bits[:, :width] = values > 0 if turn % 2 else ~(values < 0)
        return xp.packbits(bits.reshape(-1)).reshape(count, length)


def _unpacked(packed: Any, width: int, dtype: DType) -> Any:
    """The matrix of -1 and +1 that _packed stands for."""
    signs = moved(_SIGNS.astype(dtype), context_of(packed)).take(packed, axis=0)
    return signs.reshape(len(packed), 8 * packed.shape[1])[:, :width]


def _vote_on_all(world: World, pairs: list[tuple[Dense, int]]) -> None:
    """All arrays share one ballot, of which each rank counts a slice."""
    ctx, size = pairs[0][0].spec.ctx, world.size
    xp, ends = array_module(ctx), np.cumsum([-(-each.spec.size // 8) for each, _ in pairs]).tolist()
    spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    words = -(-ends[-1] // (size * _WORD))
    counts, length = np.full(size, words), words * _WORD
    with activated(ctx):
        ballot, ties = xp.zeros((2, size * length), np.uint8)
        for (storage, number), span in zip(pairs, spans, strict=True):
            bits = _packed(storage.array.reshape(1, -1), number + world.rank)
            ballot[span], ties[span] = moved(bits[0], ctx), 0 if number % 2 else 0xFF
        slices = world.exchange(ballot.reshape(-1, _WORD), counts, counts)
        bits = xp.unpackbits(slices.reshape(-1)).reshape(size, 8 * length)
        ayes = bits.sum(axis=0, dtype=np.min_scalar_type(size))
        result = xp.packbits(ayes > size // 2)
        if size % 2 == 0:
            result |= xp.packbits(ayes == size // 2) & ties.reshape(size, length)[world.rank]
        result = world.gather(result.reshape(-1, _WORD), counts).reshape(1, -1)
    for (storage, _), span in zip(pairs, spans, strict=True):
        spec = storage.spec
        with activated(spec.ctx):
            signs = _unpacked(moved(result[:, span], spec.ctx), spec.size, spec.dtype)
            storage.array[...] = signs.reshape(spec.shape)


def _vote_on_rows(world: World, storage: RowSparse, number: int) -> None:
    """A row's owner counts the ranks that list it. The others abstain."""
    spec, ids = storage.spec, storage.rows.array
    route = Route(world, ids)
    bits = _packed(storage.values.array.reshape(len(ids), spec.width), number + world.rank)
    signs = _unpacked(route.to_owners(bits), spec.width, FLOAT32)
    tally = RowSparse.from_parts(signs, route.ids, (spec.shape[0], spec.width))
    bits, ids = from_all_owners(world, _packed(tally.values.array, number), tally.rows.array)
    signs = _unpacked(bits, spec.width, spec.dtype)
    replace_rows(storage, signs.reshape(len(ids), *spec.shape[1:]), ids)
