"""Two uses of the row driver with no rule at all: gathering rows, and summing them by id."""

from __future__ import annotations

import array
import functools
from typing import TYPE_CHECKING

from opreg.core.dtypes import DType, widened
from opreg.kernel.backends import executable_for
from opreg.kernel.program import Kernel, Launch, Operand, Reach, load

if TYPE_CHECKING:
    from opreg.storage import Dense, RowGroups

_NO_SCALARS = array.array("d")


@functools.cache
def copying_kernel(dtype: DType, reach: Reach) -> Kernel:
    source = Operand(dtype, reach=reach)
    name = "gather_rows" if reach is Reach.INDEXED else "sum_rows"
    return Kernel(name, (source, Operand(dtype)), ((1, load(0, source)),), widened(dtype))


def gather_rows(table: Dense, ids: Dense, out: Dense) -> None:
    """Fills out with rows of table. All three are plain, and ids come from checked_indices."""
    executable = executable_for(copying_kernel(out.spec.dtype, Reach.INDEXED), out.spec.ctx)
    Launch(executable, (table, out), _NO_SCALARS, ids.spec.size, table.spec.width, (ids,))()


def sum_rows(slices: Dense, groups: RowGroups, out: Dense) -> None:
    """Fills each row of out with the sum of one group of slices, always in the same order."""
    executable = executable_for(copying_kernel(out.spec.dtype, Reach.SUMMED), out.spec.ctx)
    Launch(
        executable, (slices, out), _NO_SCALARS, groups.rows.spec.size, out.spec.width, (), groups
    )()
