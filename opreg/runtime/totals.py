"""The sums that span the calls of a joint step, or the shards of a parameter."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from opreg.core.annotations import Array
from opreg.core.dtypes import FLOAT64, DType, named
from opreg.core.errors import OpregValueError
from opreg.core.inference import Shape
from opreg.device.context import CPU, Context, activated
from opreg.device.memory import allocate
from opreg.kernel.folds import fold
from opreg.storage import Dense, Spec, Storage, assign, empty

_ALIGNMENT, _BLOCK = 256, 1 << 24  # bytes

Key: TypeAlias = tuple[int, int]
"""The round in which a sum is taken, and its number in the rule."""
Results: TypeAlias = Sequence[tuple[str, Dense]]
"""What one process has found of some reductions, each with that reduction's name."""


class Peers(Protocol):
    """Processes that hold a share each. Two that are equal stand for the same processes."""

    def combining(self, results: Results) -> Callable[[], None]:
        """A step, for all of them to take, that makes each result that of all shares."""


class Shard(Protocol):
    """One process's part of a parameter."""

    @property
    def shape(self) -> Shape:
        """The shape of the whole parameter."""

    @property
    def peers(self) -> Peers: ...


class Pause(NamedTuple):
    """Where a call must hear from the other shards before it goes on."""

    peers: Peers
    results: Results


def zeroed(shape: Shape, ctx: Context, dtype: DType = FLOAT64) -> Dense:
    return Dense(allocate(shape, dtype, ctx, zeroed=True), owned=True)


class Totals:
    """Each call stores its term in a place of its own, so the order of a sum is fixed."""

    def __init__(self, calls: int, peers: Peers | None = None, copies: Sequence[int] = ()) -> None:
        """peers are processes that have other parameters, which the sums span too.

        copies are the calls that one of those makes as well, and whose terms are left to it.
        """
        self._calls, self._peers, self._copies = calls, peers, list(copies)
        self._sums = collections.defaultdict[Key, dict[Context, tuple[Dense, Dense]]](dict)
        self._keys: list[set[Key]] = [set() for _ in range(calls)]
        self.finale: Callable[[], None] | None = None
        """Stores the states that the calls share, once all have read them."""
        self.pauses: dict[int, dict[int, Pause]] = {}
        """The pauses of each call on a shard, by the number of the step that they follow."""
        self._scratch: dict[tuple[int, int, Context], Dense] = {}
        self._zeros: dict[Context, Array] = {}
        """The unused rest of the last block of zeros that was allocated on each GPU."""

    def zeroed(self, shape: Shape, ctx: Context, dtype: DType = FLOAT64) -> Dense:
        """New zeros for one call. A GPU clears enough for all the calls in one launch."""
        size = math.prod(shape) * dtype.itemsize
        room = -(-size // _ALIGNMENT) * _ALIGNMENT
        if ctx is CPU or not 0 < room < _BLOCK:
            return zeroed(shape, ctx, dtype)
        if len(self._zeros.get(ctx, ())) < room:
            length = min(2 * room * max(self._calls, 1), _BLOCK)
            self._zeros[ctx] = allocate((length,), named("uint8"), ctx, zeroed=True)
        own, self._zeros[ctx] = self._zeros[ctx][:size], self._zeros[ctx][room:]
        return Dense(own.view(dtype).reshape(shape), owned=True)

    def scratch(self, place: int, spec: Spec) -> Storage:
        """A temporary for a call's operand. The calls run in turn, so they can share it."""
        if spec.stype != "default":
            return empty(spec)
        if (key := (place, spec.nbytes.bit_length(), spec.ctx)) not in self._scratch:
            self._scratch[key] = Dense.empty(spec.but(shape=(1 << key[1],), dtype=named("uint8")))
        room = self._scratch[key]
        return room.view(room.array[: spec.nbytes].view(spec.dtype).reshape(spec.shape))

    def term_and_total(self, key: Key, call: int, ctx: Context) -> tuple[Dense, Dense]:
        if ctx not in self._sums[key]:
            self._sums[key][ctx] = zeroed((self._calls,), ctx), zeroed((1,), ctx)
        self._keys[call].add(key)
        terms, total = self._sums[key][ctx]
        return terms.view(terms.array[call : call + 1]), total

    def steps(self, round_: int) -> list[Callable[[], None]]:
        """What takes the sums of a round, once every call has stored its terms."""
        if any(keys != self._keys[0] for keys in self._keys):
            raise OpregValueError("the rule must call global_sum alike for every parameter")
        sums = [list(devices.values()) for key, devices in self._sums.items() if key[0] == round_]
        steps: list[Callable[[], None]] = [
            launch for own in sums for pair in own for launch in fold("row_sum", *pair)
        ]
        if self._copies:
            steps[:0] = [functools.partial(self._drop_copies, own) for own in sums]
        steps += [functools.partial(_across_devices, own) for own in sums if len(own) > 1]
        if self._peers and sums:
            firsts = [own[0][1] for own in sums]
            steps.append(self._peers.combining([("tensor_sum", total) for total in firsts]))
            steps += [
                functools.partial(assign, total, first)
                for first, own in zip(firsts, sums, strict=True)
                for _, total in own[1:]
            ]
        return steps

    def _drop_copies(self, pairs: Sequence[tuple[Dense, Dense]]) -> None:
        for terms, _ in pairs:
            with activated(terms.spec.ctx):
                terms.array[self._copies] = 0

    def clear(self) -> None:
        """Calls that do not run must add nothing."""
        for devices in self._sums.values():
            for ctx, (terms, _) in devices.items():
                with activated(ctx):
                    terms.array.fill(0)

    def first(self) -> Dense | None:
        """The result of the rule's first global_sum."""
        return next(iter(self._sums[min(self._sums)].values()))[1] if self._sums else None


def _across_devices(pairs: Sequence[tuple[Dense, Dense]]) -> None:
    whole = sum(number_in(total) for _, total in pairs)
    for _, total in pairs:
        with activated(total.spec.ctx):
            total.array.fill(whole)


def number_in(storage: Dense) -> float:
    """On a GPU, this waits."""
    with activated(storage.spec.ctx):
        return float(storage.array.item())


class Part(NamedTuple):
    """One call's place in a joint step."""

    totals: Totals
    number: int
    shard: Shard | None = None
