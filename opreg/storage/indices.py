"""Checks row indices, and groups the repeated ones."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opreg.core.dtypes import INT64, DType, as_dtype, is_float, widened
from opreg.core.errors import OpregIndexError, OpregTypeError, OpregValueError
from opreg.device.context import CPU, activated, array_module, context_of
from opreg.device.gpus import refuse_capture
from opreg.kernel.backends import backend, native_indices
from opreg.storage.base import Dense
from opreg.storage.checks import checked_on_gpu, passes
from opreg.storage.exactness import exact_range

if TYPE_CHECKING:
    from opreg.kernel.cuda.routines import TableIds


def checked_indices(indices: Any, limit: int, what: str = "index") -> Any:
    """A flat int64 copy of an array of whole numbers, all of them in [0, limit)."""
    flat, dtype = indices.reshape(-1), indices.dtype
    fractional = dtype.kind not in "iub" and is_float(as_dtype(dtype))
    bound = min(limit, _first_unsure(dtype)) if fractional else limit
    if (whole := _natively_checked(flat, bound)) is not None:
        return whole
    if fractional:
        flat = flat.astype(widened(as_dtype(dtype)), copy=False)
    if flat.size and limit and context_of(flat) is not CPU:
        # One comparison finds every kind of fault, and the result is in range in any case.
        whole = flat.astype(INT64).clip(0, min(bound, 2**63) - 1)
        if passes((whole == flat).all()):
            return whole
    if flat.size:
        for extreme in (flat.min().item(), flat.max().item()):
            if not 0 <= extreme < limit:
                raise OpregIndexError(f"{what} {extreme} is outside [0, {limit})")
    refuse_rounded(indices, limit, what)
    whole = flat.astype(INT64)
    if fractional and (whole != flat).any():
        raise OpregIndexError(f"{what} {flat[whole != flat][0].item()} is not a whole number")
    return whole


def _natively_checked(flat: Any, limit: int, *, bounds: bool = False) -> Any:
    """None if they are not valid, or no kernel takes them."""
    if (ctx := context_of(flat)) is not CPU:
        refuse_capture("the host has to learn whether its indices are in range")
        return checked_on_gpu(flat, limit, bounds=bounds)
    native = native_indices(ctx)
    return native and native.checked_indices(flat, limit, bounds=bounds)


def refuse_rounded(indices: Any, size: int | None = None, what: str = "index") -> None:
    """Raises if a float is so large that it may be the rounding of another index.

    Given the size of an axis, it passes over floats that are beyond the axis either way.
    """
    if not (is_float(indices.dtype) and indices.size):
        return
    unsure = _first_unsure(indices.dtype)
    if size is not None and size < unsure:
        return
    large = abs(indices.astype(widened(indices.dtype), copy=False)) >= unsure
    if not passes(~large.any()):
        raise OpregIndexError(
            f"{what} {float(indices[large][0]):.0f} may have been rounded, since {indices.dtype} "
            f"tells integers apart only below {unsure}; make the ids with dtype='int64'"
        )


@functools.cache
def _first_unsure(dtype: DType) -> int:
    return exact_range(as_dtype(dtype))[1]


def are_ascending(ids: Any, limit: int) -> bool:
    """Whether a flat host array holds some indices in [0, limit), each above the one before."""
    inside = len(ids) > 0 and ids.item(0) >= 0 and ids.item(-1) < limit
    return inside and not np.count_nonzero(ids[:-1] >= ids[1:])  # all() takes longer.


def checked_bounds(offsets: Any, count: int) -> Any:
    """Where each bag starts among so many ids, and then where the last one ends, as int64."""
    ctx, flat = context_of(offsets), offsets.reshape(-1)
    refuse_rounded(flat, count + 1, "offset")
    if (bounds := _natively_checked(flat, count + 1, bounds=True)) is not None:
        return bounds
    xp, starts = array_module(ctx), checked_indices(flat, count + 1, "offset")
    bounds = xp.concatenate([starts, xp.full(1, count, INT64)])
    rising = (bounds[0] == 0) & (bounds[1:] >= bounds[:-1]).all()
    if (count and not len(starts)) or not passes(rising):
        raise OpregValueError("offsets must start at 0 and never fall")
    return bounds


def checked_keys(ids: Any) -> Any:
    """A host array of integers as flat int64, perhaps without a copy. uint64 keeps its bits."""
    if ids.dtype.kind not in "iu" and ids.size:
        raise OpregTypeError(f"the ids of a keyed table must be integers, not {ids.dtype}")
    return np.require(ids.reshape(-1), INT64, ["C", "A"])


class RowGroups(NamedTuple):
    """Row rows[i] is named at the positions order[starts[i] : starts[i + 1]], which ascend."""

    rows: Dense
    order: Dense
    starts: Dense
    padded: bool = False
    """Whether some rows are -1, since only their device knows how many groups there are."""

    def trimmed(self) -> "RowGroups":
        """Without the padding. This waits for the device."""
        if not self.padded:
            return self
        with activated(ctx := self.rows.spec.ctx):
            xp = array_module(ctx)
            kept = xp.flatnonzero(self.rows.array >= 0)
            starts = xp.concatenate([xp.zeros(1, INT64), self.starts.array[1:][kept]])
            return RowGroups(Dense.adopt(self.rows.array[kept]), self.order, Dense.adopt(starts))


def group_rows(ids: Any, limit: int, bounds: Any = None, *, padded: bool = False) -> RowGroups:
    """Groups the result of checked_indices by row.

    If bag i holds ids[bounds[i] : bounds[i + 1]], the order names bags rather than positions.
    Only kernels can read groups that are padded, but a GPU makes those without a wait.
    """
    return group_together([Grouping(ids, limit, bounds)], padded=padded)[0]


class Grouping(NamedTuple):
    """The arguments of group_rows."""

    ids: Any
    limit: int
    bounds: Any = None
    pitch: int = 1
    """Multiplies the order, for slices that are every so many rows of a matrix."""


def group_together(jobs: Sequence[Grouping], *, padded: bool = False) -> list[RowGroups]:
    """As group_rows for each of several jobs on one device, in one call where that can be."""
    native = jobs and native_indices(context_of(jobs[0].ids))
    if native and all(map(_fits_a_key, jobs)):
        return [
            RowGroups(Dense.at(*rows), Dense.at(*order), Dense.at(*starts))
            for rows, order, starts in native.group_together(jobs)
        ]
    if jobs and context_of(jobs[0].ids) is not CPU:
        named = backend("cuda").routines.TableIds
        groups = grouped_on_gpu([named(job.limit, [_plain_parts(job)]) for job in jobs])
        groups = groups if padded else [each.trimmed() for each in groups]
    else:
        groups = [_grouped(ids, limit, bounds) for ids, limit, bounds, _ in jobs]
    for job, each in zip(jobs, groups, strict=True):
        if job.pitch > 1:
            each.order.array *= job.pitch
    return groups


def _plain_parts(job: Grouping) -> tuple[Any, Any]:
    ids, bounds = job.ids.astype(INT64, order="C", copy=False), job.bounds
    return ids, None if bounds is None else bounds.astype(INT64, order="C", copy=False)


def _fits_a_key(job: Grouping) -> bool:
    """Whether an int64 has room for a row and for a position."""
    positions = len(job.ids if job.bounds is None else job.bounds)
    return job.limit.bit_length() + positions.bit_length() < 63


def grouped_on_gpu(tables: Sequence["TableIds"]) -> list[RowGroups]:
    """The groups are padded, unless a table has so many rows that no memory could hold them."""
    routines = backend("cuda").routines
    if routines.fit_one_sort(tables):
        return [
            RowGroups(Dense.adopt(rows), Dense.adopt(order), Dense.adopt(starts), padded=True)
            for rows, order, starts in routines.grouped(tables)
        ]
    if len(tables) > 1:
        return [grouped_on_gpu([each])[0] for each in tables]
    ((ids, bounds),) = tables[0].parts
    return [_grouped(ids, tables[0].limit, bounds)]


def _grouped(ids: Any, limit: int, bounds: Any) -> RowGroups:
    xp = array_module(context_of(ids))
    ids, order = _sorted(xp, ids, limit)
    order = order if bounds is None else bag_of_each(xp, bounds, len(ids))[order]
    edges = xp.ones(len(ids) + 1, np.bool_)
    edges[1:-1] = ids[1:] != ids[:-1]
    starts = xp.flatnonzero(edges) if len(ids) else xp.zeros(1, INT64)
    return RowGroups(Dense.adopt(ids[starts[:-1]]), Dense.adopt(order), Dense.adopt(starts))


def mark_rows(jobs: Sequence[tuple[Dense, Dense, int]]) -> None:
    """For each job: gives the int32 marks of some rows, which may be padded, a value."""
    tasks = []
    for marks, rows, value in jobs:
        if marks.spec.ctx is CPU:
            marks.array[rows.array] = value
        else:
            tasks.append(backend("cuda").routines.marking(marks.array, rows.array, value))
    if tasks:
        backend("cuda").routines.run(tasks)


def bag_of_each(xp: Any, bounds: Any, count: int) -> Any:
    """For each of so many positions, the bag whose bounds hold it."""
    if xp is not np:  # CuPy's bincount waits. This also gives some bag, whatever the bounds are.
        return xp.searchsorted(bounds[1:-1], xp.arange(count, dtype=INT64), "right")
    return xp.bincount(bounds, minlength=count + 1)[:-1].cumsum() - 1


def _sorted(xp: Any, ids: Any, limit: int) -> tuple[Any, Any]:
    """The ids in ascending order, and where each one was."""
    count = len(ids)
    shift = count.bit_length()
    if limit.bit_length() + shift < 63:
        # With the position in the low bits, one plain sort does the work of a stable argsort,
        # several times faster.
        keys = (ids << shift) | xp.arange(count, dtype=INT64)
        keys.sort()
        return keys >> shift, keys & ((1 << shift) - 1)
    order = xp.argsort(ids, kind="stable")
    return ids[order], order
