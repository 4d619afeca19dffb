"""Makes Ctrl-C wait for changes that are right only together."""

import _signal  # type: ignore[import-not-found]  # signal's enums would cost a lookup 8 µs.
import sys
import threading
from collections.abc import Callable
from types import FrameType

from opreg.core.forking import after_fork, forkable_lock

# A scheduler ends a job with the second, whose handler is apt to save a checkpoint.
_SIGNALS = _signal.SIGINT, _signal.SIGTERM


class _Uninterrupted:
    """A block whose signals are handled once it has ended. It is itself their handler till then."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._begin()
        after_fork(self._begin)

    def _begin(self) -> None:
        self._main, self._depth, self._arrived = threading.main_thread().ident, 0, list[int]()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._depth:
            self._arrived.append(number)
        else:
            self._handlers[number](number, frame)

    def __enter__(self) -> None:
        if threading.get_ident() != self._main:  # No other thread runs handlers.
            return
        for number in () if self._depth else _SIGNALS:
            if callable(handler := _signal.getsignal(number)) and handler is not self:
                self._handlers[number] = handler
                _signal.signal(number, self)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() != self._main or not self._depth:
            return
        self._depth -= 1
        if self._depth:
            return
        arrived, self._arrived = self._arrived, []
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:
                _signal.signal(number, handler)
        for number in arrived:
            self._handlers[number](number, sys._getframe(1))


uninterrupted = _Uninterrupted()


class Guard:
    """A reentrant lock whose holder is not interrupted. `lock` alone is for work that may be."""

    def __init__(self) -> None:
        self.lock = forkable_lock()

    def __enter__(self) -> None:
        uninterrupted.__enter__()
        self.lock.acquire()

    def __exit__(self, *_: object) -> None:
        self.lock.release()
        uninterrupted.__exit__()
