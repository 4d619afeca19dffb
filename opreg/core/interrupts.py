"""The guard around changes that are right only together, such as the writes of one step.

Other threads wait for it, and so do Ctrl-C and the program's signal handlers, which are apt to save
a checkpoint.
"""

import _signal  # type: ignore[import-not-found]  # signal's enums would cost a small step 8 µs.
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import TypeAlias

from opreg.core.forking import after_fork

_Handler: TypeAlias = Callable[[int, FrameType | None], object]
_SIGNALS = sorted(_signal.valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_ACTION_BYTES = 256  # more than a struct sigaction has on any system


class _Uninterrupted:
    """A block whose signals are handled once it has ended. Until then it is their handler."""

    def __init__(self) -> None:
        self._seen: list[object] = []
        """Every signal's handler when the last block began."""
        self._handlers: dict[int, tuple[_Handler, ctypes.Array[ctypes.c_char]]] = {}
        """Those that are Python functions, each with room for the system's own record."""
        self._begin()
        after_fork(self._begin)

    def _begin(self) -> None:
        self._main, self._depth, self._arrived = threading.main_thread().ident, 0, list[int]()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._depth:
            self._arrived.append(number)
        else:
            self._handlers[number][0](number, frame)

    def __enter__(self) -> None:
        if threading.get_ident() != self._main:  # No other thread runs handlers.
            return
        if not self._depth:
            self._take_over()
        self._depth += 1

    def _take_over(self) -> None:
        if (present := list(map(_signal.getsignal, _SIGNALS))) != self._seen:
            known = self._handlers
            self._handlers = {
                # An interrupt can leave us installed, and then we still stand for the old one.
                number: known[number] if handler is self else (handler, _room_for_action())
                for number, handler in zip(_SIGNALS, present, strict=True)
                if callable(handler)
            }
            self._seen = present
        for number, (_, action) in self._handlers.items():
            _sigaction(number, None, action)
            _signal.signal(number, self)

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() != self._main or not self._depth:
            return
        self._depth -= 1
        if self._depth:
            return
        arrived, self._arrived = self._arrived, []
        for number, (handler, action) in self._handlers.items():
            if _signal.getsignal(number) is self:
                _signal.signal(number, handler)
                _sigaction(number, action, None)  # signal() drops a native one, as faulthandler's.
        self._deliver(arrived)

    def _deliver(self, numbers: list[int]) -> None:
        """Each handler runs once, even if an earlier one raises."""
        if numbers:
            try:
                self._handlers[numbers[0]][0](numbers[0], sys._getframe(2))
            finally:
                self._deliver([number for number in numbers if number != numbers[0]])


def _room_for_action() -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(_ACTION_BYTES)


uninterrupted = _Uninterrupted()


class Guard:
    """A reentrant lock whose holder is not interrupted. `lock` alone is for work that may be."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _guards.add(self)

    def __reduce__(self) -> tuple[type["Guard"], tuple[()]]:
        """A copy of an object has a guard of its own."""
        return Guard, ()

    def __enter__(self) -> None:
        uninterrupted.__enter__()
        self.lock.acquire()

    def __exit__(self, *_: object) -> None:
        self.lock.release()
        uninterrupted.__exit__()


_guards = weakref.WeakSet[Guard]()


def _open_locks() -> None:
    """A forked child lacks the other threads, and so must not wait for the locks that they held."""
    for guard in _guards:
        if guard.lock.acquire(blocking=False):
            guard.lock.release()
        else:
            guard.lock = threading.RLock()


after_fork(_open_locks)
