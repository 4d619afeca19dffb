"""Makes storage, and moves values between storage types, dtypes and devices."""

from typing import Any

import numpy as np

from opreg.core.errors import OpregValueError
from opreg.device.context import CPU, activated, array_module, moved
from opreg.storage.base import Dense, Spec, Storage
from opreg.storage.csr import Csr
from opreg.storage.row_sparse import ORDERED_SLICES, SUMMED_SLICES, RowSlices, RowSparse

_CLASSES: dict[str, Any] = {
    "default": Dense,
    "row_sparse": RowSparse,
    "csr": Csr,
    SUMMED_SLICES: RowSlices,
    ORDERED_SLICES: RowSlices,
}


def empty(spec: Spec) -> Storage:
    """New storage: dense with arbitrary values, or sparse with none."""
    if spec.stype == "default":
        return Dense.empty(spec)
    if spec.stype not in _CLASSES:
        raise OpregValueError(f"stype must be default, row_sparse or csr, not {spec.stype!r}")
    storage: Storage = _CLASSES[spec.stype].empty(spec)
    return storage


def zeros(spec: Spec) -> Storage:
    if spec.stype != "default":
        return empty(spec)
    return Dense.empty(spec, zeroed=True)


def converted(source: Storage, spec: Spec) -> Storage:
    """A copy of source with the storage type, dtype and device of spec."""
    target = empty(spec)
    assign(target, source)
    return target


def assign(target: Storage, source: Storage, *, take_over: bool = False) -> None:
    """Gives target the values of source, which has its shape.

    With take_over, source is about to be dropped, so sparse parts move without a copy.
    """
    ctx, dtype = target.spec.ctx, target.spec.dtype
    if source.spec is target.spec:  # With nothing to convert, the usual kinds take a short way.
        if isinstance(target, Dense) and ctx is CPU:
            target.array[...] = source.buffer()
            return
        if isinstance(target, RowSparse) and isinstance(source, RowSparse):
            values = source.values if take_over else Dense.copy_of(source.values.array)
            target.hold(values, source.rows)
            return

    def own(values: Any) -> Any:
        return moved(values, ctx).astype(dtype, copy=not take_over)

    if isinstance(source, RowSlices) and not isinstance(target, RowSlices):
        source, take_over = source.summed(), True
    with activated(ctx), np.errstate(all="ignore"):
        match target, source:
            case Dense(), RowSparse():
                rows, values = moved(source.rows.array, ctx), moved(source.values.array, ctx)
                target.array[...] = 0
                target.array[rows] = values
            case Dense(), _:
                target.array[...] = moved(source.to_dense(), ctx)
            case RowSparse(), RowSparse():
                rows = Dense.adopt(moved(source.rows.array, ctx))
                target.hold(Dense.adopt(own(source.values.array)), rows)
            case Csr(), Csr():
                columns, indptr = moved(source.columns, ctx), moved(source.indptr, ctx)
                target.values, target.columns, target.indptr = own(source.values), columns, indptr
            case RowSlices(), RowSlices():
                target.values = source.values if take_over else Dense.copy_of(source.values.array)
                target.padded = source.padded
            case _:
                assign(
                    target,
                    _CLASSES[target.spec.stype].from_dense(source.to_dense()),
                    take_over=True,
                )


def accumulate(target: Storage, source: Storage) -> None:
    """Adds source to target. They have one shape, dtype and device."""
    if isinstance(source, RowSlices):
        source = source.summed()
    with activated(target.spec.ctx), np.errstate(all="ignore"):
        match target, source:
            case Dense(), RowSparse():
                target.array[source.rows.array] += source.values.array
            case Dense(), _:
                array_module(target.spec.ctx).add(target.array, source.to_dense(), out=target.array)
            case RowSparse(), RowSparse():
                target.add(source)
            case Csr(), Csr():
                total = Csr.from_matrix(target.matrix() + source.matrix(), target.spec.dtype)
                assign(target, total, take_over=True)
            case _:
                assign(target, Dense(target.to_dense() + source.to_dense()))
