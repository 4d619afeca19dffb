"""The engine's front for PyTorch's tensors."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nd.optim.pytorch.layouts import Layouts, gradient_layout_of, layout_of
from nd.tables.pytorch.gradient import TableGradient
from nd.tables.pytorch.watched import Role, Watched, table_of, watch
from nd.tables.steps import TableSteps
from nd.torch_bridge.dtensor import Split, alike, is_split, local
from nd.torch_bridge.memory import (
    COMPLEX,
    cleared,
    dtype_of,
    lists_elements,
    obstacle,
    shape_of,
    shared,
)
from nd.torch_bridge.private import without_dispatch, without_torch_function
from nd.torch_bridge.versions import Versions
from nd.update.counts import FLOAT32_LIMIT
from nd.update.front import IRREGULAR, GradientInfo
from nd.update.method import Method
from opreg.core.dtypes import INT64, DType
from opreg.core.errors import OpregTypeError, placed
from opreg.core.inference import Shape
from opreg.device.context import CPU
from opreg.storage import Dense, RowSlices, RowSparse, Storage
from opreg.storage.indices import are_ascending

_COUNTS = (torch.float32, torch.float64, torch.int64)
_address = torch.Tensor.data_ptr


def _in_rows(gradient: torch.Tensor) -> torch.Tensor:
    """A gradient that lists single elements, as one that lists the rows that hold them."""
    ids, values = gradient._indices(), gradient._values()
    rows, places = torch.unique(ids[0], return_inverse=True)
    parts = torch.cat([places[None], ids[1:]]), values, (len(rows), *gradient.shape[1:])
    listed = torch.sparse_coo_tensor(*parts, check_invariants=True).to_dense()
    return torch.sparse_coo_tensor(rows[None], listed, gradient.shape, check_invariants=False)


def _rows_of(gradient: torch.Tensor) -> Storage:
    # Beside an update of a few rows, each call of one of PyTorch's operators shows.
    indices, values = shared(gradient._indices(), INT64), gradient._values()
    found = shared(values.resolve_conj() if values.is_conj() else values, dtype_of(values))
    ids, shape = indices.array[0], shape_of(gradient)
    # Ascending ids need no sorting. Anyone can set PyTorch's flag, so it is only a hint,
    # and on a GPU not worth the wait for its check.
    usable = indices.plain and found.plain and found.spec.shape == (len(ids), *shape[1:])
    hinted = usable and found.spec.ctx is CPU and gradient.is_coalesced()
    if hinted and are_ascending(ids, shape[0]):
        return RowSparse(found, indices.view(ids), shape)
    return RowSlices.from_parts(found, ids, shape)


def _zeros(param: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """One of the parameter's shape has its order in memory too."""
    like = param if shape == param.shape else torch.empty(shape, device="meta")
    with without_dispatch() if type(param) is Watched else contextlib.nullcontext():
        strides = torch.empty_like(like, device="meta").stride()
    return cleared(torch.empty_strided(shape, strides, dtype=dtype, device=param.device))


def _is_whole_vector(state: torch.Tensor) -> bool:
    """Its elements can lie in no other order at the same address."""
    plain = type(state) is torch.Tensor and state.dim() <= 1
    return plain and state.untyped_storage().nbytes() == state.nbytes


def new_count(count: int) -> torch.Tensor:
    """In the type that PyTorch gives it, unless that cannot go further."""
    narrow = count < FLOAT32_LIMIT and torch.get_default_dtype() != torch.float64
    return torch.tensor(count, dtype=torch.float32 if narrow else torch.float64, device="cpu")


def _watch_state(param: torch.Tensor, state: torch.Tensor) -> None:
    """Its rows may fall behind with the weight's. A table that holds its states makes its own."""
    table = table_of(param)
    if table and not table.states and state.shape[:1] == param.shape[:1]:
        watch(state, table, Role.STATE)


class Tensors:
    mixes_dtypes = True

    def __init__(self, optimizer: str = "", *, by_element: bool = False) -> None:
        """by_element refuses to update whole rows for a gradient that lists single elements."""
        self._optimizer, self._by_element = optimizer, by_element

    def hooks(self, method: Method) -> TableSteps[torch.Tensor]:
        return TableSteps(method, self, table_of)

    def storage(self, array: torch.Tensor) -> Dense:
        return shared(array := local(array), dtype_of(array))

    def memory(self, array: torch.Tensor) -> Dense:
        if type(array) is not Watched or array._role is Role.VIEW:
            return self.storage(array)
        with without_torch_function():
            if array._role is Role.STATE:
                return array._memory()
            array._bind()
        return array._table.weight

    def shard(self, param: torch.Tensor) -> Split | None:
        return Split.of(param) if is_split(param) else None

    def check_real(self, param: torch.Tensor) -> None:
        if param.is_complex():
            raise OpregTypeError(f"{self._optimizer} does not support complex parameters")

    def state_for(self, param: Any, state: Any) -> Any:
        if isinstance(state, float):  # Old versions of PyTorch kept single numbers so.
            return torch.tensor(state, dtype=torch.float64, device="cpu")
        state = state.to_dense() if getattr(state, "is_sparse", False) else state
        if isinstance(state, torch.Tensor):
            _watch_state(param, state)
        return state

    def gradients(self, params: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        return [param.grad for param in params]

    def gradient(self, array: Any, param: Any = None) -> Storage:
        if type(array) is TableGradient:
            if table_of(param) and (slices := array._slices()):
                return slices
            array = array._plain()
        with placed("its gradient"):
            if self._by_element and lists_elements(array):
                raise OpregTypeError("it lists single elements")
            if array.is_sparse and array.sparse_dim():
                return _rows_of(array if array.sparse_dim() == 1 else _in_rows(array.detach()))
            return self.storage(array.to_dense().resolve_neg().resolve_conj())

    def zeros(self, param: torch.Tensor, shape: Shape, dtype: DType) -> torch.Tensor:
        own, real = local(param), getattr(torch, dtype.name)
        if own.is_complex() and shape == shape_of(own) and real in COMPLEX.values():
            shape, real = own.shape, real.to_complex()
        return self._for(param, _zeros(own, shape, real))

    def copy_for(self, value: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
        """A copy of a saved state, in its own precision, beside param. For kernels it is dense."""
        if is_split(value) or obstacle(param):
            return value.detach().to(param.device, copy=True)
        copy = _zeros(param, value.shape, value.dtype).copy_(value.detach().to_dense())
        return self._for(param, copy)

    def _for(self, param: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        if not table_of(param):
            return self._versions.joined(state)
        _watch_state(param, state)
        return state

    @functools.cached_property
    def _versions(self) -> Versions:
        return Versions()

    def counter(self, old: Any, count: int) -> tuple[torch.Tensor, NDArray[np.generic]]:
        usable = isinstance(old, torch.Tensor) and old.is_cpu and not obstacle(old)
        usable = usable and old.dtype in _COUNTS and old.item() == count
        if not usable or (old.dtype == torch.float32 and count >= FLOAT32_LIMIT):
            old = new_count(count)
        return old, old.detach().numpy()

    def gradient_reader(
        self, params: Sequence[Any]
    ) -> Callable[[list[Any]], GradientInfo[torch.Tensor]]:
        layouts_of, split = Layouts(gradient_layout_of), any(map(is_split, params))

        def read(gradients: list[Any]) -> GradientInfo[torch.Tensor]:
            layouts = layouts_of(gradients)
            if layouts_of.regular and all(addresses := list(map(_address, gradients))):
                return GradientInfo(gradients, layouts, addresses)
            addresses = [
                _address(g) if dense else 0 for g, dense in zip(gradients, layouts, strict=True)
            ]
            # Without an address it is empty, or has been freed, which gradient() reports.
            layouts = [
                each and (each if at else IRREGULAR)
                for each, at in zip(layouts, addresses, strict=True)
            ]
            return GradientInfo(gradients, layouts, addresses)

        def of_shards(given: list[Any]) -> GradientInfo[torch.Tensor]:
            placed_alike = [
                alike(each, param.placements) if is_split(each) else each
                for param, each in zip(params, given, strict=True)
            ]
            gradients, layouts, addresses = read(list(map(local, placed_alike)))
            # Nothing else keeps a copy alive, so its address will not do.
            rows = zip(layouts, given, placed_alike, strict=True)
            layouts = [layout if first is second else IRREGULAR for layout, first, second in rows]
            return GradientInfo(gradients, layouts, addresses)

        return of_shards if split else read

    def watcher(
        self, params: Sequence[torch.Tensor], states: Sequence[torch.Tensor], counts: Sequence[Any]
    ) -> Callable[[], bool]:
        # Members keep the storage that they use alive, so an equal address means the same memory.
        layouts_of, versions, split = Layouts(layout_of), self._versions, any(map(is_split, params))
        pairs = zip(states, versions.shared_by(states), strict=True)
        simple = [joined and _is_whole_vector(state) for state, joined in pairs]
        vectors = list(itertools.compress(states, simple))
        others = [*params, *(state for state, flag in zip(states, simple, strict=True) if not flag)]
        by_address = [*vectors, *counts]

        def look() -> tuple[Sequence[object], ...]:
            own = list(map(local, others)) if split else others
            return layouts_of(own), list(map(_address, own)), list(map(_address, by_address))

        vector_layouts = Layouts(layout_of)
        first, shapes, edits = look(), vector_layouts(vectors), versions.edits

        def holds() -> bool:
            nonlocal edits
            seen, edits = edits, versions.edits
            return look() == first and (seen == edits or vector_layouts(vectors) == shapes)

        return holds

    def write_noter(self, arrays: Sequence[torch.Tensor]) -> Callable[[], None]:
        pairs = zip(arrays, self._versions.shared_by(arrays), strict=True)
        return functools.partial(
            self._versions.bump, [each for each, joined in pairs if not joined]
        )
