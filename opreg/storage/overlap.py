"""Whether arrays share memory. Whatever writes asks here first."""

from opreg.device.memory import overlap
from opreg.storage.base import Storage


def shares_memory(first: Storage, second: Storage) -> bool:
    """Whether a write to one could change the other."""
    if first is second:
        return True
    if first.owner and second.owner and first.owner is not second.owner:
        return False
    return first.spec.ctx == second.spec.ctx and overlap(first.buffer(), second.buffer())
