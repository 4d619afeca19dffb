"""Lines up the stored values of sparse arrays, so that a dense kernel can combine them."""

from collections.abc import Sequence
from typing import Any

from opreg.device.context import array_module
from opreg.storage import Csr, Dense, RowSparse, Spec, Storage


def aligned(inputs: Sequence[Any], spec: Spec) -> tuple[list[Dense], Storage]:
    """Each input's values wherever any stores one, and an unfilled result with that pattern.

    The sparse inputs have the result's spec, and the dense ones broadcast to it.
    """
    xp = array_module(spec.ctx)
    if len(inputs) == 1:
        return [Dense(inputs[0].buffer())], _with_pattern_of(inputs[0])
    stored = [None if isinstance(each, Dense) else _places(each) for each in inputs]
    patterns = [places for places in stored if places is not None]
    union = patterns[0] if len(patterns) == 1 else xp.unique(xp.concatenate(patterns))
    values = [
        Dense.adopt(_values_at(xp, each, places, union, spec))
        for each, places in zip(inputs, stored, strict=True)
    ]
    unfilled = Dense.empty(values[0].spec)
    if spec.stype == "csr":
        return values, Csr.from_cells(unfilled.array, union, spec.shape)
    return values, RowSparse(unfilled, Dense.adopt(union), spec.shape)


def _with_pattern_of(model: RowSparse | Csr) -> Storage:
    unfilled = Dense.empty(Dense(model.buffer()).spec)
    if isinstance(model, Csr):
        return Csr(unfilled.array, model.columns, model.indptr, model.spec.shape)
    return RowSparse(unfilled, model.rows, model.spec.shape)


def _places(storage: RowSparse | Csr) -> Any:
    return storage.cells() if isinstance(storage, Csr) else storage.rows.array


def _values_at(xp: Any, storage: Storage, places: Any, union: Any, spec: Spec) -> Any:
    values = storage.buffer()
    if places is None:
        key = (union // spec.width, union % spec.width) if spec.stype == "csr" else union
        return xp.broadcast_to(values, spec.shape)[key]
    if len(places) == len(union):
        return values
    padded = xp.zeros((len(union), *values.shape[1:]), spec.dtype)
    padded[xp.searchsorted(union, places)] = values
    return padded
