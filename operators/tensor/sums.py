"""Adds up dense or sparse storage along some axes."""

import array
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from operators.tensor.common import summed_at, wide, written
from opreg import Array, Tensor
from opreg.core.dtypes import FLOAT64, INT64, DType, is_float, widened
from opreg.device.context import CPU
from opreg.kernel import row_sum
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import Level
from opreg.kernel.program import Kernel, Launch, Operand, load, scalar
from opreg.kernel.rows import pooling_kernel
from opreg.runtime.planned import Preparer, when_run
from opreg.storage import Csr, Dense, RowGroups, RowSparse, Spec, Storage

SHORT = 4096  # So many float32 terms can be added one after another with little loss.
# Down so few columns, a kernel is quicker than NumPy, which starts anew in each row.
_NARROW = 1024
_RUN = 512  # the rows that it adds one after another
_KEPT = 1 << 16  # The list of up to so many rows is kept.


@functools.cache
def row_sum_kernel(dtype: DType) -> Kernel:
    """The sum of each row, divided by a run-time number."""
    operands = (Operand(dtype), Operand(dtype, Level.ROW))
    total = row_sum(Tensor(load(0, operands[0]))) / scalar(0)
    return Kernel("row_sums", operands, ((1, total.expression),), widened(dtype))


def add_up(xp: Any, data: Storage, axes: Sequence[int], out: Dense, divisor: int = 1) -> Dense:
    """Fills out with the sums along some ascending axes, each divided by divisor."""
    planned_sums(xp, data.spec, tuple(axes), out.spec, divisor)([data, out])()
    return out


def planned_sums(xp: Any, data: Spec, axes: tuple[int, ...], out: Spec, divisor: int) -> Preparer:
    """What add_up does, on the operands data and out."""
    terms = math.prod(data.shape[axis] for axis in axes)
    if data.stype == "default" and is_float(data.dtype) and terms > 1:
        if terms == math.prod(data.shape[axes[0] :]) and terms <= SHORT:
            executable = executable_for(row_sum_kernel(data.dtype), data.ctx)
            scalars = array.array("d", [divisor])
            return lambda own: Launch(executable, own, scalars, out.size, terms)
        leading = terms == math.prod(data.shape[: axes[-1] + 1])
        if leading and data.ctx is CPU and 1 < out.size <= _NARROW and data.dtype.itemsize > 2:
            return _column_sums(terms, out, divisor)

    def by_library(own: Sequence[Storage]) -> None:
        sums = totals(xp, own[0], axes)
        if divisor > 1 and not is_float(sums.dtype):  # towards zero, and without a float
            sums = xp.sign(sums) * (abs(sums) // divisor)
        elif divisor != 1:
            sums = sums / divisor
        written(own[1].buffer(), sums)

    return when_run(by_library, out.ctx)


def _column_sums(terms: int, out: Spec, divisor: int) -> Preparer:
    """A kernel sums runs of rows, as it does bags. NumPy adds up the runs, if there are several."""
    pooling = executable_for(pooling_kernel(out.dtype, False, False), CPU)
    scalars, count = array.array("d"), -(-terms // _RUN)
    if count == 1 and divisor == 1:
        return lambda own: Launch(pooling, own, scalars, 1, out.size, (), _runs(terms))

    def in_runs(own: Sequence[Dense]) -> None:
        sums = Dense.empty(out.but(shape=(count, out.size)))
        runs = _runs(terms) if terms <= _KEPT else _runs.__wrapped__(terms)
        Launch(pooling, (own[0], sums), scalars, count, out.size, (), runs)()
        written(own[1].array, sums.array.sum(0, FLOAT64) / divisor)

    return when_run(in_runs, CPU)


@functools.lru_cache(maxsize=64)
def _runs(terms: int) -> RowGroups:
    starts = Dense.adopt(np.append(np.arange(0, terms, _RUN, dtype=INT64), terms))
    return RowGroups(starts, Dense.adopt(np.arange(terms, dtype=INT64)), starts)


def totals(
    xp: Any, data: Storage, axes: Sequence[int], term: Callable[[Array], Array] = lambda x: x
) -> Array:
    """The sums of term(element), in a wide type. Only stored values are read, so term(0) is 0."""
    values = term(wide(data.buffer()))
    if isinstance(data, Csr):
        if len(axes) == 1:
            ids = data.row_of_each() if axes[0] == 1 else data.columns
            exact = values.astype(FLOAT64 if is_float(values.dtype) else INT64)
            return summed_at(exact, ids, data.spec.shape[1 - axes[0]])
        return (
            values.sum()
            if axes
            else Csr(values, data.columns, data.indptr, data.spec.shape).to_dense()
        )
    sums = _dense_totals(values, tuple(axes))
    if isinstance(data, RowSparse) and 0 not in axes:
        every_row = xp.zeros((data.spec.shape[0], *sums.shape[1:]), sums.dtype)
        every_row[data.rows.array] = sums
        return every_row
    return sums


def _dense_totals(values: Array, axes: tuple[int, ...]) -> Array:
    if not axes:
        return values
    if not is_float(values.dtype):
        return values.sum(axes, dtype=INT64)
    # NumPy sums pairwise along the last axes only. Along others, float32 would stall at 2**24.
    outer = [axis for axis in axes if not set(range(axis, values.ndim)) <= set(axes)]
    long = math.prod(values.shape[axis] for axis in outer) > SHORT
    return values.sum(axes, dtype=FLOAT64 if long else values.dtype)
