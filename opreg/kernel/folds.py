"""The second half of a reduction: partial results are folded into one, in a fixed order."""

from __future__ import annotations

import array
import functools
from typing import TYPE_CHECKING

from opreg.core.dtypes import FLOAT64, DType
from opreg.device.context import CPU
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import Expression, Kind, Level, expression
from opreg.kernel.functions import where
from opreg.kernel.program import Kernel, Launch, Operand, Reach, load
from opreg.kernel.tracer import Tensor

if TYPE_CHECKING:
    from opreg.storage import Dense

_TERMS, _ROWS = 16384, 32  # what one team of a GPU folds: of a vector, and of a matrix
_NO_SCALARS = array.array("d")


def added_to_block(total: Expression, term: Expression) -> Expression:
    """What to store in an operand of Reach.BLOCK, so that it holds the sum of its rows' terms."""
    first = Tensor(expression("block_start", kind=Kind.TRUTH, level=Level.ROW))
    return where(first, Tensor(term), Tensor(total) + Tensor(term)).expression


@functools.cache
def folding_kernel(reduction: str, dtype: DType, ragged: bool = False) -> Kernel:
    parts = Operand(dtype)
    if reduction == "column_sum":
        total = Operand(dtype, reach=Reach.BLOCK)
        stores = ((1, added_to_block(load(1, total), load(0, parts))),)
        return Kernel("fold_columns", (parts, total), stores, dtype)
    stores = ((1, expression(reduction, load(0, parts), level=Level.ROW)),)
    return Kernel("fold", (parts, Operand(FLOAT64, Level.ROW)), stores, FLOAT64, ragged=ragged)


def fold(reduction: str, parts: Dense, total: Dense) -> list[Launch]:
    """row_sum and row_max make one float64 of a vector, and column_sum one row of a matrix.

    A GPU folds many parts as a tree, since one sum of them all would keep few threads busy.
    """
    spec, columns = parts.spec, reduction == "column_sum"
    length, limit = spec.shape[0], _ROWS if columns else _TERMS
    if spec.ctx is CPU or length <= limit:
        executable = executable_for(folding_kernel(reduction, spec.dtype), spec.ctx)
        count, width = spec.shape if columns else (1, length)
        return [Launch(executable, (parts, total), _NO_SCALARS, count, width, depth=max(count, 1))]
    count = -(-length // limit)
    fewer = total.empty(total.spec.but(shape=(count, *spec.shape[1:])))
    executable = executable_for(folding_kernel(reduction, spec.dtype, not columns), spec.ctx)
    launch = functools.partial(Launch, executable, (parts, fewer), _NO_SCALARS)
    if columns:
        return [launch(length, spec.width, depth=limit), *fold(reduction, fewer, total)]
    return [launch(count, limit, lacking=count * limit - length), *fold(reduction, fewer, total)]
