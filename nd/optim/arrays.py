"""The engine's front for NDArrays."""

import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nd.arrays.handle import Handle, storage_of, wrap
from nd.ndarray import NDArray
from nd.tables.arrays import Watched
from nd.tables.core import TableCore
from nd.tables.steps import TableSteps
from nd.tables.table import Table
from nd.update.front import IRREGULAR, GradientInfo
from nd.update.method import Method
from opreg import Array
from opreg.core.dtypes import INT64, DType
from opreg.core.errors import OpregTypeError
from opreg.core.inference import Shape
from opreg.storage import Dense, Storage, zeros


class Arrays:
    mixes_dtypes = False

    def hooks(self, method: Method) -> TableSteps[NDArray]:
        return TableSteps(method, self, _table_of)

    def memory(self, array: NDArray) -> Dense:
        return array._unwatched if isinstance(array, Watched) else self.storage(array)

    def storage(self, array: NDArray) -> Dense:
        storage = storage_of(array)
        if not isinstance(storage, Dense):
            raise OpregTypeError(f"it must be dense, not {storage.spec.stype}; a gradient need not")
        return storage

    def shard(self, param: NDArray) -> None:
        return None

    def check_real(self, param: NDArray) -> None:
        pass

    def state_for(self, param: NDArray | None, state: object) -> NDArray:
        return typing.cast(NDArray, state)  # storage() reports any other.

    def gradients(self, params: Sequence[NDArray]) -> list[NDArray | None]:
        return [param.grad for param in params]

    def gradient(self, array: NDArray | None, param: NDArray) -> Storage:
        if not isinstance(array, Handle):
            raise OpregTypeError(f"its grad must be an NDArray or None, not {type(array).__name__}")
        return storage_of(array)

    def zeros(self, param: NDArray, shape: Shape, dtype: DType) -> NDArray:
        return wrap(zeros(self.memory(param).spec.but(shape=shape, dtype=dtype)))

    def counter(self, old: Array, count: int) -> tuple[Array, Array]:
        usable = type(old) is np.ndarray and old.dtype == INT64 and old.flags.behaved
        cell = old if usable and old.item() == count else np.array(count, INT64)
        return cell, cell

    def gradient_reader(
        self, params: Sequence[NDArray]
    ) -> Callable[[list[NDArray | None]], GradientInfo[NDArray]]:
        return _read_gradients

    def watcher(
        self, params: Sequence[NDArray], states: Sequence[NDArray], counts: Sequence[object]
    ) -> Callable[[], bool]:
        return lambda: True  # An array has one storage for life.

    def write_noter(self, arrays: Sequence[NDArray]) -> None:
        return None


def _table_of(param: object) -> TableCore | None:
    return param._table if isinstance(param, Table) else None


def _read_gradients(gradients: list[Any]) -> GradientInfo[NDArray]:
    layouts, addresses = list[object](), []
    for gradient in gradients:
        try:
            storage = gradient._storage
            layout, address = storage.spec if storage.plain else IRREGULAR, storage.address
        except AttributeError:  # It is absent or sparse; or no array, which gradient() reports.
            layout, address = None if gradient is None else IRREGULAR, 0
        layouts.append(layout)
        addresses.append(address)
    return GradientInfo(gradients, layouts, addresses)
