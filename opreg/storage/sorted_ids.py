"""Set operations on row ids that ascend without repeats, as sparse storage holds them.

The ids are int64 and in range. A place is a position in such a list, or -1 for an id that it lacks.
The CPU runs native loops, and NumPy or CuPy do the same work elsewhere.
"""

from typing import Any

from opreg.core.dtypes import INT64
from opreg.device.context import CPU, array_module, context_of
from opreg.kernel.backends import native_routines
from opreg.storage.base import Dense
from opreg.storage.indices import are_ascending, group_rows


def distinct(ids: Any, limit: int) -> Dense:
    """Takes over the result of checked_indices, and gives each id once, in order."""
    if context_of(ids) is CPU and are_ascending(ids, limit):
        return Dense.adopt(ids)
    return group_rows(ids, limit).rows


def locate(listed: Any, wanted: Any) -> Any:
    """The place in a list of each wanted id. Those may come in any order."""
    ctx = context_of(listed)
    xp = array_module(ctx)
    if not (len(listed) and len(wanted)):
        return xp.full(len(wanted), -1, INT64)
    if native := native_routines("sorted_ids", ctx):
        return native.locate(listed, wanted)
    places = xp.minimum(xp.searchsorted(listed, wanted), len(listed) - 1)
    return xp.where(listed[places] == wanted, places, -1)


def merge(first: Any, second: Any) -> tuple[Any, Any, Any]:
    """The ids that are in either list, with their places in the first and in the second."""
    ctx = context_of(first)
    if len(first) and len(second) and (native := native_routines("sorted_ids", ctx)):
        ids, in_first, in_second = native.merge(first, second)
        return ids.copy(), in_first, in_second  # The ids are kept, so they take no spare room.
    xp = array_module(ctx)
    ids = xp.unique(xp.concatenate([first, second]))
    return ids, locate(first, ids), locate(second, ids)


def gather(values: Dense, places: Any) -> Dense:
    """New storage with the row of values at each place, and zeros for -1."""
    spec = values.spec
    wanted = spec.but(shape=(len(places), *spec.shape[1:]))
    if wanted.size and values.plain and (native := native_routines("sorted_ids", spec.ctx)):
        out = Dense.empty(wanted)
        native.gather(values.address, places, out.address, spec.width * spec.dtype.itemsize)
        return out
    out, found = Dense.empty(wanted, zeroed=True), places >= 0
    out.array[found] = values.array[places[found]]
    return out
