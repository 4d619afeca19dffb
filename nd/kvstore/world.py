"""The ranks of a job and what they can do together. This World has one; MpiWorld has many."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from opreg.core.errors import OpregError, OpregRuntimeError, OpregValueError

LEAVING = "exit"


class World:
    """Every rank must make the same calls in the same order; `agreed` checks that they do.

    Arrays are contiguous NumPy or CuPy arrays, and results come on the device of the argument.
    """

    rank, size, bytes_sent = 0, 1, 0
    local_rank = 0
    """Its number among the ranks on this machine."""
    tables = 0
    """How many sharded tables have been made."""

    def add_up(self, array: Any) -> None:
        """Replaces a vector by its sum over the ranks."""

    def broadcast(self, array: Any) -> None:
        """Replaces an array by that of rank 0."""

    def exchange(self, rows: Any, sent: Any, received: Any) -> Any:
        """Sends rank r the next sent[r] rows, and returns the received[r] from each, joined."""
        return rows

    def gather(self, rows: Any, counts: Any) -> Any:
        """The rows of all ranks, joined. Rank r has counts[r]."""
        return rows

    def all_equal(self, number: int) -> bool:
        """Waits for all ranks, and tells whether they gave one number."""
        return True

    def counts_of(self, count: int) -> Any:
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
    return OpregValueError(f"the ranks disagree: rank 0 has {first}, but rank {rank} has {other}")
