"""What every array holds. The classes that users see add their methods to it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opreg.core.errors import OpregTypeError
from opreg.storage import Dense, Storage

if TYPE_CHECKING:
    from nd.ndarray import NDArray
    from nd.runtime.repeats import Repeat
    from nd.runtime.tape import Taped
    from opreg.core.graph import Entry

_classes: dict[type[Storage], Any] = {}


class Handle:
    """Storage, its gradient and its place on the tape. A subclass says which storage it holds."""

    __slots__ = ("__weakref__", "_entry", "_repeat", "_seen", "_storage", "grad")

    _storage: Any

    def __init_subclass__(cls, holds: type[Storage] | None = None) -> None:
        if holds:
            _classes[holds] = cls

    def __init__(self, storage: Storage) -> None:
        if not isinstance(storage, Storage):
            raise OpregTypeError("arrays are made by nd.array, nd.zeros and the like")
        self._storage = storage
        self._entry: Entry[Taped] | None = None
        self._repeat: Repeat | None = None
        self._seen: object = None
        """The last call that wrote it, which is prepared if it comes again."""
        self.grad: NDArray | None = None


def wrap(storage: Storage) -> NDArray:
    """The array of the class that suits storage."""
    array: NDArray = (_classes.get(type(storage)) or _classes[Dense])(storage)
    return array


def storage_of(array: Handle) -> Storage:
    if not isinstance(array, Handle):
        raise OpregTypeError(f"expected an NDArray, not {type(array).__name__}")
    storage: Storage = array._storage
    return storage
