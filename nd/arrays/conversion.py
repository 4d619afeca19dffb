"""Takes values in from lists, NumPy, CuPy and SciPy, and sees that integers stay exact."""

import sys
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from nd.arrays.handle import Handle
from nd.runtime import tape
from nd.runtime.calls import is_foreign
from opreg.core.dtypes import FLOAT32, FLOAT64, INT64, DType, as_dtype, is_bfloat16, is_float
from opreg.core.errors import OpregTypeError, OpregValueError, warn
from opreg.device.context import CPU, Context, activated, context_of, moved
from opreg.device.memory import note_writes, overlap
from opreg.storage import Csr, Dense, Storage, assign, converted, shares_memory
from opreg.storage.exactness import WIDEN, refuse_changes, report_changes


def is_matrix(value: object) -> bool:
    """Whether value is a sparse matrix of SciPy or CuPy, neither of which is imported to tell."""
    libraries = (sys.modules.get(name) for name in ("scipy.sparse", "cupyx.scipy.sparse"))
    return any(library and library.issparse(value) for library in libraries)


def _beside(matrix: Any) -> AbstractContextManager[Any]:
    """Makes the device of a sparse matrix the current one. Some of SciPy's have no `data`."""
    data = getattr(matrix, "data", None)
    return activated(context_of(data) if is_foreign(data) else CPU)


def values_of(source: Any, text_as: DType | None = None) -> Any:
    """The numbers in source, as a NumPy or CuPy array that may share its memory."""
    if isinstance(source, Handle):
        return source._storage.to_dense()
    if is_matrix(source):
        with _beside(source):
            return source.toarray()
    try:
        values = source if is_foreign(source) else np.asarray(source)
        if text_as is not None and values.dtype.kind in "US":  # as read from a file, unconverted
            values = values.astype(FLOAT64 if is_float(text_as) else INT64)
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise OpregValueError(f"{source!r:.80} is not an array of numbers: {error}") from None
    if values.dtype.kind not in "biuf" and not is_bfloat16(values.dtype):
        raise OpregTypeError(f"an array holds real numbers of up to 64 bits, not {source!r:.80}")
    if isinstance(source, list | tuple) and values.dtype == FLOAT64:
        return _unrounded(source, values)
    return values


def _unrounded(source: Any, values: Any) -> Any:
    """One float in a list makes NumPy take all of its integers as floats."""
    if not (large := abs(values) >= 2**53).any():
        return values
    given = np.array(source, object)
    for number in given[large]:
        if isinstance(number, int | np.integer) and float(number) != int(number):
            if (abs(values) < 2**63).all() and not (values % 1).any():
                return given.astype(INT64)
            warn(f"the integer {number} is rounded, since its list is read as float64")
            break
    return values


def chosen_dtype(values: Any, dtype: Any, default: DType = FLOAT32) -> DType:
    """The dtype to store values in.

    Integers that do not fit the integer type asked for are an error. Those that a default
    changes get a warning; whoever asks for a float by name expects rounding.
    """
    chosen = default if dtype is None else as_dtype(dtype)
    if not is_float(chosen):
        require_exact(values, chosen)
    elif dtype is None:
        report_changes(values, chosen, "it is only the default, so pass dtype='int64'")
    return chosen


def require_exact(values: Any, dtype: DType) -> None:
    """Raises if storing an array as dtype would change an integer. Floats may still be rounded."""
    if is_float(values.dtype):
        report_changes(values, dtype, WIDEN)
    else:
        refuse_changes(values, dtype, WIDEN)


def copied(values: Any, ctx: Context, dtype: DType) -> Dense:
    """New storage on ctx with the values of a NumPy or CuPy array."""
    with np.errstate(all="ignore"):
        return Dense.copy_of(moved(values, ctx), dtype)


def csr_of(matrix: Any, ctx: Context, dtype: Any = None) -> Csr:
    """A checked copy of a sparse matrix of SciPy or CuPy, in any format."""
    if matrix.ndim != 2:
        raise OpregValueError(f"a csr array has two axes, not the shape {matrix.shape}")
    with _beside(matrix):
        matrix = matrix.tocsr()
    data = values_of(matrix.data)
    values = copied(data, ctx, chosen_dtype(data, data.dtype if dtype is None else dtype)).array
    indices, indptr = moved(matrix.indices, ctx), moved(matrix.indptr, ctx)
    return Csr.from_parts(values, indices, indptr, matrix.shape)


def assign_exactly(target: Handle, source: Any) -> None:
    """Gives target the values of an array or list of its shape. No integer may change."""
    storage = target._storage
    if isinstance(source, Handle) or is_matrix(source):
        given = source._storage if isinstance(source, Handle) else csr_of(source, storage.spec.ctx)
        shape, values = given.spec.shape, given.buffer()
    else:
        values = values_of(source)
        given, shape = None, values.shape
    if shape != storage.spec.shape:
        raise OpregValueError(
            f"values of shape {shape} do not fit an array of shape {storage.spec.shape}"
        )
    require_exact(values, storage.spec.dtype)
    tape.require_untracked("assignment", target, source)
    if given is None and isinstance(storage, Dense):
        store(storage, ..., values)
    else:
        overwrite(storage, given or copied(values, storage.spec.ctx, storage.spec.dtype))


def overwrite(target: Storage, source: Storage) -> None:
    """Gives target the values of source, which has its shape, and tells autograd."""
    if target is not source:
        _require_writable(target)
        assign(target, converted(source, source.spec) if shares_memory(target, source) else source)
        note_writes([target.memory])


def store(target: Dense, key: Any, values: Any) -> None:
    """Sets the elements at a checked key from a NumPy or CuPy array that broadcasts to them."""
    _require_writable(target)
    with activated(target.spec.ctx), np.errstate(all="ignore"):
        values = moved(values, target.spec.ctx)
        target.array[key] = values.copy() if overlap(values, target.array) else values
    note_writes([target.memory])


def _require_writable(storage: Storage) -> None:
    if not storage.owner and not getattr(storage.buffer().flags, "writeable", True):
        raise OpregValueError("the array is read-only")
