"""The engine's front for NDArrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nd.arrays.handle import Handle, storage_of, wrap
from nd.tables.arrays import Watched
from nd.tables.core import TableCore
from nd.tables.steps import TableSteps
from nd.tables.table import Table
from nd.update.front import IRREGULAR, GradientInfo
from nd.update.method import Method
from opreg.core.dtypes import INT64, DType
from opreg.core.errors import OpregTypeError
from opreg.core.inference import Shape
from opreg.storage import Dense, Storage, zeros


class Arrays:
    mixes_dtypes = False

    def hooks(self, method: Method) -> TableSteps[Any]:
        return TableSteps(method, self, _table_of)

    def memory(self, array: Any) -> Dense:
        return array._unwatched if isinstance(array, Watched) else self.storage(array)

    def storage(self, array: Any) -> Dense:
        storage = storage_of(array)
        if not isinstance(storage, Dense):
            raise OpregTypeError(f"it must be dense, not {storage.spec.stype}; a gradient need not")
        return storage

    def shard(self, param: Any) -> None:
        return None

    def check_real(self, param: Any) -> None:
        pass

    def state_for(self, param: Any, state: Any) -> Any:
        return state

    def gradients(self, params: Sequence[Any]) -> list[Any]:
        return [param.grad for param in params]

    def gradient(self, array: Any, param: Any) -> Storage:
        if not isinstance(array, Handle):
            raise OpregTypeError(f"its grad must be an NDArray or None, not {type(array).__name__}")
        return storage_of(array)

    def zeros(self, param: Any, shape: Shape, dtype: DType) -> Any:
        return wrap(zeros(self.memory(param).spec.but(shape=shape, dtype=dtype)))

    def counter(self, old: Any, count: int) -> tuple[Any, NDArray[Any]]:
        usable = type(old) is np.ndarray and old.dtype == INT64 and old.flags.behaved
        cell = old if usable and old.item() == count else np.array(count, INT64)
        return cell, cell

    def gradient_reader(self, params: Sequence[Any]) -> Callable[[list[Any]], GradientInfo[Any]]:
        return _read_gradients

    def watcher(
        self, params: Sequence[Any], states: Sequence[Any], counts: Sequence[Any]
    ) -> Callable[[], bool]:
        return lambda: True  # An array has one storage for life.

    def write_noter(self, arrays: Sequence[Any]) -> None:
        return None


def _table_of(param: object) -> TableCore | None:
    return param._table if isinstance(param, Table) else None


def _read_gradients(gradients: list[Any]) -> GradientInfo[Any]:
    layouts, addresses = list[Any](), []
    for gradient in gradients:
        try:
            storage = gradient._storage
            layout, address = storage.spec if storage.plain else IRREGULAR, storage.address
        except AttributeError:  # It is absent or sparse; or no array, which gradient() reports.
            layout, address = None if gradient is None else IRREGULAR, 0
        layouts.append(layout)
        addresses.append(address)
    return GradientInfo(gradients, layouts, addresses)
