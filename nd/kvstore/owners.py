"""Makes the array or table in which a rank keeps its rows of a sharded table."""

import functools
from collections.abc import Callable

import numpy as np

from nd.arrays.creation import array
from nd.distributed.routing import Share, own_folder
from nd.ndarray import NDArray, storage_of, wrap
from nd.tables.stored.opening import Options
from nd.tables.table import Table
from opreg import Array
from opreg.core.errors import OpregValueError
from opreg.core.parsers import Bool, Int, parsed
from opreg.device.context import CPU
from opreg.storage import Spec, zeros
from opreg.storage.id_map import Ids, spans
from opreg.storage.initial import normal_rows

BLOCK = 1 << 20  # elements that init is asked for, or that are read, at a time


def new_shard(share: Share, whole: Spec, options: Options, sparse: bool) -> NDArray:
    """A plain array where that will do, as it may have any shape, and otherwise a Table."""
    sparse, count = parsed("sparse", Bool(), sparse), share.length
    keyed = Options(options.path, options.capacity).needed(count)
    first_rows = functools.partial(_first_rows, share, whole, _initializer(options, whole))
    too_short = share.total is not None and share.total < share.size
    if (keyed or not sparse) and (len(whole.shape) != 2 or too_short):
        raise OpregValueError(
            "a table that is keyed, has a path or has sparse=False must be a matrix, "
            "with a row for each rank"
        )
    if keyed:
        path, capacity = options.path, options.capacity
        return Table(
            count,
            whole.width,
            sparse=sparse,
            dtype=whole.dtype,
            ctx=whole.ctx,
            path=None if path is None else own_folder(path, share.rank, share.size),
            capacity=capacity if capacity is None else _part_of(capacity, share),
            seed=0,
            init=first_rows,
        )
    shard = wrap(zeros(whole.but(shape=(count or 0, *whole.shape[1:]), stype="default")))
    shard = shard if sparse else Table.from_array(shard)
    if (options.init, options.seed) != (None, None):
        for span in spans(len(shard), max(1, BLOCK // max(1, whole.width))):
            shard[span] = array(
                first_rows(np.arange(span.start, span.stop)), whole.ctx, whole.dtype
            )
    return shard


def _part_of(capacity: int, share: Share) -> int:
    part: int = -(-parsed("capacity", Int(1), capacity) // share.size)
    return part


def _initializer(options: Options, whole: Spec) -> Callable[[Ids], Array] | None:
    if options.seed is None:
        return options.init
    if options.init is not None:
        raise OpregValueError("give either init or seed")
    seed = parsed("seed", Int(0, 2**63 - 1), options.seed)
    return lambda ids: normal_rows(ids, whole.width, seed).reshape(len(ids), *whole.shape[1:])


def _first_rows(share: Share, whole: Spec, init: Callable[[Ids], Array] | None, ids: Ids) -> Array:
    shape = (len(ids), *whole.shape[1:])
    if init is None:
        return np.zeros(shape, whole.dtype)
    rows = array(init(share.table_ids(ids)), CPU, whole.dtype)
    if rows.shape != shape:
        raise OpregValueError(f"init gave the shape {rows.shape} for rows of {shape}")
    return storage_of(rows).buffer()
