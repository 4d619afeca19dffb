"""Uses of the row driver with no rule at all: gathering rows, summing them by id, and counting."""

from __future__ import annotations

import array
import functools
from typing import TYPE_CHECKING

from opreg.core.dtypes import INT64, DType, widened
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import Level
from opreg.kernel.functions import maximum, row_sum, where
from opreg.kernel.program import Kernel, Launch, Operand, Reach, load
from opreg.kernel.tracer import Tensor

if TYPE_CHECKING:
    from opreg.storage import Dense, RowGroups

_NO_SCALARS = array.array("d")


@functools.cache
def gathering_kernel(dtype: DType) -> Kernel:
    source = Operand(dtype, reach=Reach.INDEXED)
    return Kernel("gather_rows", (source, Operand(dtype)), ((1, load(0, source)),), widened(dtype))


def gather_rows(table: Dense, ids: Dense, out: Dense) -> None:
    """Fills out with rows of table. All three are plain, and ids come from checked_indices."""
    executable = executable_for(gathering_kernel(out.spec.dtype), out.spec.ctx)
    Launch(executable, (table, out), _NO_SCALARS, ids.spec.size, table.spec.width, (ids,))()


@functools.cache
def pooling_kernel(dtype: DType, weighted: bool, divided: bool, scattered: bool = False) -> Kernel:
    """The kernel on the slices, the output, and then any factors and divisors."""
    out = Operand(dtype, reach=Reach.INDEXED if scattered else Reach.DIRECT)
    operands = [Operand(dtype, reach=Reach.SUMMED), out]
    operands += [Operand(dtype, Level.ROW, Reach.FACTOR)] * weighted
    operands += [Operand(INT64, Level.ROW)] * divided
    total = Tensor(load(0, operands[0]))
    if divided:
        total = total * (1 / maximum(Tensor(load(len(operands) - 1, operands[-1])), 1))
    return Kernel("sum_rows", tuple(operands), ((1, total.expression),), widened(dtype))


def sum_rows(
    slices: Dense,
    groups: RowGroups,
    out: Dense,
    factors: Dense | None = None,
    sizes: Dense | None = None,
    *,
    scattered: bool = False,
) -> None:
    """Fills each row of out with the sum of one group of slices, always in the same order.

    factors has one for each entry of the groups' order. With the groups' sizes, it gives means.
    If scattered, each sum goes to its group's own row of out, and the other rows stay.
    """
    kernel = pooling_kernel(out.spec.dtype, factors is not None, sizes is not None, scattered)
    executable, operands = executable_for(kernel, out.spec.ctx), (slices, out, factors, sizes)
    count, width = groups.starts.spec.size - 1, out.spec.width
    indexes = [groups.rows] * scattered
    Launch(executable, [*filter(None, operands)], _NO_SCALARS, count, width, indexes, groups)()


@functools.cache
def counting_kernel(dtype: DType) -> Kernel:
    source = Operand(dtype)
    count = row_sum(where(Tensor(load(0, source)) != 0, 1.0, 0.0))
    operands = source, Operand(dtype, Level.ROW)
    return Kernel("count_in_rows", operands, ((1, count.expression),), widened(dtype))


def count_in_rows(table: Dense, out: Dense) -> None:
    """Fills out, which has the table's dtype, with how many elements of each row are not zero."""
    executable = executable_for(counting_kernel(out.spec.dtype), out.spec.ctx)
    Launch(executable, (table, out), _NO_SCALARS, out.spec.size, table.spec.width)()
