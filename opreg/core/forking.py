"""What a forked child must put right before it goes on."""

import os
import threading
from collections.abc import Callable
from typing import Any


def after_fork(function: Callable[[], object]) -> None:
    """Registers a function that every forked child calls before it goes on."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def forkable_lock() -> Any:
    """A reentrant lock that a child finds open, since the thread that held it is not there."""
    lock: Any = threading.RLock()
    after_fork(lambda: lock._at_fork_reinit())
    return lock
