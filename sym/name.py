"""Automatic names for nodes."""

import collections
import contextvars
from typing import Self

__all__ = ["NameManager", "Prefix"]


class NameManager:
    """Numbers unnamed nodes by their op. Inside `with NameManager():` counting starts anew.

    Example:
        >>> with mx.name.NameManager():
        ...     [sym.relu(sym.var("x")).name for _ in range(2)]
        ['relu0', 'relu1']
    """

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()

    def get(self, name: str | None, hint: str) -> str:
        """name, or the next one made from hint."""
        if name:
            return name
        self._counts[hint] += 1
        return f"{hint}{self._counts[hint] - 1}"

    def __enter__(self) -> Self:
        _managers.set((*_managers.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _managers.set(_managers.get()[:-1])


class Prefix(NameManager):
    """Puts a prefix on the name of every node made inside its `with` block.

    Args:
        prefix: The text to put first.

    Example:
        >>> with mx.name.Prefix("encoder_"):
        ...     sym.relu(sym.var("x")).name
        'encoder_relu0'
    """

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def get(self, name: str | None, hint: str) -> str:
        return self._prefix + super().get(name, hint)


_managers = contextvars.ContextVar[tuple[NameManager, ...]]("names", default=(NameManager(),))


def next_name(name: str | None, hint: str) -> str:
    return _managers.get()[-1].get(name, hint)
