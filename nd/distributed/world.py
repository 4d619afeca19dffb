"""The ranks of a job, and what they can do together."""

import abc
import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from opreg.core.annotations import Array
from opreg.core.errors import OpregError, OpregRuntimeError, OpregValueError
from opreg.core.interrupts import Guard
from opreg.device.context import array_module, context_of

LEAVING = "exit"
_PROGRESS = "parameters that have taken"


def progress(steps: int) -> str:
    """The fact in which ranks differ once a step has failed on some of them.

    They must then neither step nor save, since no unbroken run has such weights.
    """
    return f"{_PROGRESS} {steps} steps"


class World(abc.ABC):
    """Every rank must make the same calls in the same order; `agreed` checks that they do.

    A transport has to define only `exchange`. The other collectives follow from it, and are
    overridden where the transport has quicker ones. Arrays are contiguous NumPy or CuPy arrays,
    and results come on the device of the argument.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.local_rank = 0
        """Its number among the ranks on this machine."""
        self.bytes_sent = 0
        self.lost: str | None = None
        """Why the others can no longer be reached, if they cannot."""
        self.tables = 0
        """How many sharded tables have been made."""
        self.guard = Guard()
        """Held from the first exchange of a step or a save to its last write. A signal handler or
        a thread that came between them would see half a step, and mix its messages with ours."""

    @abc.abstractmethod
    def exchange(self, rows: Array, sent: Array, received: Array) -> Array:
        """Sends rank r the next sent[r] rows, and returns the received[r] from each, joined."""

    def exchange_into(self, rows: Array, sent: Array, received: Array, out: Array) -> None:
        """The same, into an array that is there."""
        out[...] = self.exchange(rows, sent, received)

    def gather(self, rows: Array, counts: Array) -> Array:
        """The rows of all ranks, joined. Rank r has counts[r]."""
        copies = array_module(context_of(rows)).concatenate([rows] * self.size)
        return self.exchange(copies, np.full(self.size, len(rows)), counts)

    def add_up(self, array: Array) -> None:
        """Replaces a vector by its sum over the ranks. Each rank adds up one slice of it."""
        counts = np.diff(np.arange(self.size + 1) * len(array) // self.size)
        slices = self.exchange(array, counts, np.full(self.size, counts[self.rank]))
        own = slices.reshape(self.size, counts[self.rank]).sum(axis=0, dtype=array.dtype)
        array[...] = self.gather(own, counts)

    def broadcast(self, array: Array) -> None:
        """Replaces an array by that of rank 0."""
        counts = np.zeros(self.size, np.int64)
        counts[0] = array.size
        array[...] = self.gather(array.reshape(-1)[: counts[self.rank]], counts).reshape(
            array.shape
        )

    def all_equal(self, number: int) -> bool:
        """Waits for all ranks, and tells whether they gave one number."""
        return bool((self.counts_of(number) == number).all())

    def counts_of(self, count: int) -> Array:
        """Every rank's count."""
        return self.gather(np.array([count], np.int64), np.ones(self.size, np.int64))

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, which must suit JSON."""
        data = np.frombuffer(json.dumps(value).encode(), np.uint8)
        counts = self.counts_of(len(data))
        parts = np.split(self.gather(data, counts), counts.cumsum()[:-1])
        return [json.loads(part.tobytes()) for part in parts]

    @contextlib.contextmanager
    def agreed(self, action: str) -> Iterator[list[str]]:
        """Surrounds the checks that precede an exchange, which append the facts that it rests on.

        If the block fails on any rank, or the actions or facts differ, every rank raises. Each
        exchange begins here, so ranks that are out of step get an error rather than a hang.
        """
        facts = [action]
        try:
            yield facts
        except Exception as error:
            self._compare(facts, f"{type(error).__name__}: {error}")
            if isinstance(error, OpregError):
                raise error.within(action) from None
            raise
        if reports := self._compare(facts, None):
            raise _disagreement(reports).within(action)

    def _compare(self, facts: list[str], failure: str | None) -> list[Any]:
        """Nothing if all ranks report the same, and otherwise each one's report."""
        if self.size == 1:
            return []
        digest = hashlib.blake2b(repr((facts, failure)).encode(), digest_size=7).digest()
        return [] if self.all_equal(int.from_bytes(digest)) else self.share([facts, failure])


class LocalWorld(World):
    """One process alone."""

    def __init__(self) -> None:
        super().__init__(rank=0, size=1)

    def exchange(self, rows: Array, sent: Array, received: Array) -> Array:
        return rows

    def gather(self, rows: Array, counts: Array) -> Array:
        return rows


def _disagreement(reports: list[Any]) -> OpregError:
    for rank, (facts, failure) in enumerate(reports):
        if failure:
            return OpregRuntimeError(f"rank {rank} failed with {failure}")
        if facts == [LEAVING]:
            return OpregRuntimeError(f"rank {rank} has left the script, by its end or sys.exit")
    lists = [[*facts, "nothing more"] for facts, _ in reports]
    rank = next(rank for rank, facts in enumerate(lists) if facts != lists[0])
    first, other = next(
        pair for pair in zip(lists[0], lists[rank], strict=False) if len({*pair}) > 1
    )
    remedy = "; load a checkpoint on all ranks" if first.startswith(_PROGRESS) else ""
    return OpregValueError(
        f"the ranks disagree: rank 0 has {first}, but rank {rank} has {other}{remedy}"
    )
