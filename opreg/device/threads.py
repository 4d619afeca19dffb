"""The helper threads that share large CPU kernels with their caller."""

import contextvars
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from opreg.core.errors import OpregError
from opreg.core.forking import after_fork
from opreg.core.parsers import Int
from opreg.core.scopes import setting
from opreg.device.cores import default_threads


class Team(NamedTuple):
    """Another library's OpenMP, as the addresses of two of its functions."""

    GOMP_parallel: int
    omp_get_thread_num: int


class _Pool:
    def __init__(self) -> None:
        self.wanted = default_threads()
        self.team_rests_until = 0.0
        self.forget_threads()

    def forget_threads(self) -> None:
        """Threads do not survive a fork, so a child starts its own."""
        self.started = 0
        self.offers: queue.SimpleQueue[Callable[[int], object]] = queue.SimpleQueue()

    def grow(self, helpers: int) -> None:
        while self.started < helpers:
            try:
                threading.Thread(
                    target=_serve, args=(self.offers, self.started + 1), name="opreg", daemon=True
                ).start()
            except RuntimeError:  # At exit, or at the system's limit. Callers can work alone.
                return
            self.started += 1


def _serve(offers: queue.SimpleQueue[Callable[[int], object]], number: int) -> None:
    while True:
        offers.get()(number)


_pool = _Pool()
_override = contextvars.ContextVar[tuple[int, Team | None]]("count and team", default=(0, None))
after_fork(_pool.forget_threads)


def get_num_threads() -> int:
    """How many threads a large kernel may use, the caller's included.

    Example:
        >>> mx.get_num_threads() >= 1
        True
    """
    return _override.get()[0] or _pool.wanted


def num_threads(count: int, team: Team | None = None) -> setting[tuple[int, Team | None]]:
    """Sets the count inside a block, for the calling thread alone.

    The threads of any team then do the helping. They spin between their own library's kernels, and
    would keep ours from their cores.
    """
    return setting(_override, (count, team))


def openmp_team() -> Team | None:
    """What num_threads was given as the team, unless that is resting."""
    team = _override.get()[1]
    return team if team and time.perf_counter() >= _pool.team_rests_until else None


def team_was_absent(seconds: float) -> None:
    """Notes a kernel that took so long, and of which one thread of the team did all.

    OpenMP waits for each of its threads, even for one that has no core, and that can cost a whole
    time slice at every kernel. Our own helpers are never waited for, so they take over for a while.
    """
    if seconds > 1e-3:
        _pool.team_rests_until = time.perf_counter() + min(20 * seconds, 1.0)


def set_num_threads(count: int) -> None:
    """Sets how many threads a large kernel may use. Results do not depend on it.

    Args:
        count: From 1 to 1024, the calling thread included.

    Example:
        >>> mx.set_num_threads(1)
        >>> mx.get_num_threads()
        1
    """
    try:
        _pool.wanted = Int(1, 1024)(count)
    except OpregError as error:
        raise error.within("set_num_threads") from None


def offer(helpers: int, function: Callable[[int], object]) -> None:
    """Asks so many helpers to call function with their number. They may come late, or never."""
    if _pool.started < helpers:
        _pool.grow(helpers)
    for _ in range(min(helpers, _pool.started) - _pool.offers.qsize()):
        _pool.offers.put(function)
