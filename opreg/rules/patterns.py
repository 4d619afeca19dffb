"""Lines up the stored values of sparse arrays, so that a dense kernel can combine them."""

from collections.abc import Sequence
from typing import Any

from opreg.device.context import array_module
from opreg.storage import Csr, Dense, RowSparse, Spec, Storage, sorted_ids


def aligned(inputs: Sequence[Any], spec: Spec) -> tuple[list[Dense], Storage]:
    """Each input's values wherever any stores one, and an unfilled result with that pattern.

    The sparse inputs have the result's spec, and the dense ones broadcast to it.
    """
    sparse = [each for each in inputs if not isinstance(each, Dense)]
    if len(inputs) == 1:
        return [_values_of(sparse[0])], _with_pattern_of(sparse[0])
    union, places = _union([_pattern_of(each) for each in sparse])
    found = iter(places)
    values, spare = [], None
    for each in inputs:
        if isinstance(each, Dense):
            spare = _dense_at(each, union, spec)
            values.append(spare)
        elif len(own := next(found)) == len(each.buffer()):
            values.append(_values_of(each))
        else:
            spare = sorted_ids.gather(_values_of(each), own)
            values.append(spare)
    # An elementwise kernel may write over an input, and one that was made here is in the cache.
    unfilled = spare or Dense.empty(values[0].spec)
    if spec.stype == "csr":
        return values, Csr.from_cells(unfilled.array, union, spec.shape)
    return values, RowSparse(unfilled, Dense.adopt(union), spec.shape)


def _union(patterns: Sequence[Any]) -> tuple[Any, list[Any]]:
    """All that is in any of some lists, and its places in each."""
    if len(patterns) == 2:
        union, *places = sorted_ids.merge(*patterns)
        return union, places
    union = _merged(patterns)
    # Only the number of places is looked at where a list is the whole union.
    return union, [p if len(p) == len(union) else sorted_ids.locate(p, union) for p in patterns]


def _merged(patterns: Sequence[Any]) -> Any:
    if len(patterns) == 1:
        return patterns[0]
    half = len(patterns) // 2
    return sorted_ids.merge(_merged(patterns[:half]), _merged(patterns[half:]))[0]


def _with_pattern_of(model: RowSparse | Csr) -> Storage:
    unfilled = Dense.empty(_values_of(model).spec)
    if isinstance(model, Csr):
        return Csr(unfilled.array, model.columns, model.indptr, model.spec.shape)
    return RowSparse(unfilled, model.rows, model.spec.shape)


def _pattern_of(storage: RowSparse | Csr) -> Any:
    return storage.cells() if isinstance(storage, Csr) else storage.rows.array


def _values_of(storage: RowSparse | Csr) -> Dense:
    return Dense(storage.values) if isinstance(storage, Csr) else storage.values


def _dense_at(storage: Dense, union: Any, spec: Spec) -> Dense:
    key = (union // spec.width, union % spec.width) if spec.stype == "csr" else union
    return Dense.adopt(array_module(spec.ctx).broadcast_to(storage.array, spec.shape)[key])
