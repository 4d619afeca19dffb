"""The engine's front for NDArrays."""

import operator
from collections.abc import Sequence
from typing import Any

from nd.handle import Handle, storage_of, wrap
from nd.optim.front import IRREGULAR, Survey
from opreg.dtypes import INT64, DType
from opreg.errors import OpregTypeError
from opreg.inference import Shape
from opreg.storage import Dense, Storage, zeros

_storage, _memory = operator.attrgetter("_storage"), operator.attrgetter("_storage.memory")


class Arrays:
    count_dtype = INT64

    def storage(self, array: Any) -> Dense:
        storage = storage_of(array)
        if not isinstance(storage, Dense):
            raise OpregTypeError(f"it must be dense, not {storage.spec.stype}; a gradient need not")
        return storage

    def gradient(self, array: Any) -> Storage:
        if not isinstance(array, Handle):
            raise OpregTypeError(f"its grad must be an NDArray or None, not {type(array).__name__}")
        return storage_of(array)

    def zeros(self, param: Any, shape: Shape, dtype: DType) -> Any:
        return wrap(zeros(storage_of(param).spec.but(shape=shape, dtype=dtype)))

    def counter(self, cell: Any) -> Any:
        return cell

    def survey(self, params: Sequence[Any]) -> Survey:
        gradients = [param.grad for param in params]
        try:
            storages = list(map(_storage, gradients))
        except AttributeError:
            storages = [getattr(gradient, "_storage", None) for gradient in gradients]
        layouts = [
            each.spec if type(each) is Dense and each.plain else None if grad is None else IRREGULAR
            for each, grad in zip(storages, gradients, strict=True)
        ]
        pairs = zip(storages, layouts, strict=True)
        return Survey(gradients, layouts, [each.address if kind else 0 for each, kind in pairs])

    def fingerprint(self, params: Sequence[Any], states: Sequence[Any]) -> object:
        return ()  # An array has one storage for life.

    def written(self, arrays: Sequence[Any]) -> None:
        for memory in map(_memory, arrays):
            memory.version += 1
