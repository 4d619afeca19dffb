"""The array classes."""

from typing import Any

import numpy as np

from opreg.context import CPU, Context, moved
from opreg.inference import Shape
from opreg.storage import Storage


class NDArray:
    """A dense array on one device."""

    __slots__ = ("_storage", "grad")

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.grad: NDArray | None = None

    @property
    def shape(self) -> Shape:
        return self._storage.spec.shape

    @property
    def dtype(self) -> Any:
        return self._storage.spec.dtype.type

    @property
    def stype(self) -> str:
        return self._storage.spec.stype

    @property
    def context(self) -> Context:
        return self._storage.spec.ctx

    def asnumpy(self) -> Any:
        return np.array(moved(self._storage.to_dense(), CPU))

    def wait_to_read(self) -> None:
        pass


def wrap(storage: Storage) -> NDArray:
    """The array of the class that suits storage."""
    return NDArray(storage)


def storage_of(array: NDArray) -> Storage:
    return array._storage
