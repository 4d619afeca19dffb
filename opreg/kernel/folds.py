"""The second half of a reduction: partial results are folded into one, in a fixed order."""

from __future__ import annotations

import array
import functools
from typing import TYPE_CHECKING

from opreg.core.dtypes import FLOAT64, DType
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import Expression, Kind, Level, expression
from opreg.kernel.functions import where
from opreg.kernel.program import Kernel, Launch, Operand, Reach, load
from opreg.kernel.tracer import Tensor

if TYPE_CHECKING:
    from opreg.storage import Dense


def added_to_block(total: Expression, term: Expression) -> Expression:
    """What to store in an operand of Reach.BLOCK, so that it holds the sum of its rows' terms."""
    first = Tensor(expression("block_start", kind=Kind.TRUTH, level=Level.ROW))
    return where(first, Tensor(term), Tensor(total) + Tensor(term)).expression


@functools.cache
def folding_kernel(reduction: str, dtype: DType) -> Kernel:
    parts = Operand(dtype)
    if reduction == "column_sum":
        total = Operand(dtype, reach=Reach.BLOCK)
        stores = ((1, added_to_block(load(1, total), load(0, parts))),)
        return Kernel("fold_columns", (parts, total), stores, dtype)
    stores = ((1, expression(reduction, load(0, parts), level=Level.ROW)),)
    return Kernel("fold", (parts, Operand(FLOAT64, Level.ROW)), stores, FLOAT64)


def fold(reduction: str, parts: Dense, total: Dense) -> Launch:
    """row_sum and row_max make one float64 of a vector, and column_sum one row of a matrix."""
    spec = parts.spec
    executable = executable_for(folding_kernel(reduction, spec.dtype), spec.ctx)
    count, width = spec.shape if reduction == "column_sum" else (1, spec.size)
    return Launch(executable, (parts, total), array.array("d"), count, width, depth=max(count, 1))
