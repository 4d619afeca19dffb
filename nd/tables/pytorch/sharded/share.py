"""Which rank owns each row of a sharded table."""

import dataclasses
from typing import NamedTuple

import numpy as np

from nd.distributed.routing import RowType, by_owner
from nd.distributed.world import World
from nd.tables.core import TableCore
from nd.tables.pytorch.watched import table_of
from opreg.core.errors import OpregValueError
from opreg.storage import checked_indices, group_rows
from opreg.storage.id_map import Ids
from opreg.storage.indices import bag_of_each, checked_keys
from opreg.storage.initial import mixed

BUCKETS = 384
"""A keyed table's ids are hashed into so many. Checkpoints go by them, so this cannot change."""


class Distinct(NamedTuple):
    ids: Ids
    """Each once, with rank 0's first."""
    counts: Ids
    """How many of them each rank owns."""
    places: Ids
    """Where each of the given ids is among them."""


@dataclasses.dataclass
class Sharding:
    """Rows go to the ranks in equal runs, as a DTensor's do. A keyed table's buckets go in turn."""

    world: World
    name: str
    """It tells the table from all others, and is the same on all ranks."""
    total: int | None
    """The whole table's number of rows, unless it is keyed."""
    torn: bool = False
    """Whether a step has failed halfway, and nothing has been loaded since."""

    def __post_init__(self) -> None:
        total, size = self.total or 0, self.world.size
        self.bounds = np.minimum(np.arange(size + 1) * -(-total // size), total)
        self.start, self.stop = self.bounds[self.world.rank : self.world.rank + 2].tolist()

    @property
    def buckets(self) -> range:
        return range(self.world.rank, BUCKETS, self.world.size)

    def checked(self, ids: Ids) -> Ids:
        """A flat copy."""
        if self.total is None:
            return np.array(checked_keys(ids))
        whole: Ids = checked_indices(ids, self.total, "id")
        return whole

    def distinct(self, ids: Ids) -> Distinct:
        if self.total is None:
            ids, places = np.unique(ids, return_inverse=True)
            order, counts = by_owner(buckets_of(ids) % self.world.size, self.world.size)
            return Distinct(ids[order], counts, order.argsort()[places])
        groups, places = group_rows(ids, self.total), np.empty_like(ids)
        places[groups.order.array] = bag_of_each(np, groups.starts.array, len(ids))
        ends = groups.rows.array.searchsorted(self.bounds)
        return Distinct(groups.rows.array, ends[1:] - ends[:-1], places)

    def check_whole(self) -> None:
        if self.torn:
            raise OpregValueError(f"a step of {self.name} was cut short; load a checkpoint")


def buckets_of(ids: Ids) -> Ids:
    """A hash, since ids often share their low bits or their high ones."""
    return (mixed(ids.astype(np.uint64)) % np.uint64(BUCKETS)).astype(np.int64)


def sharding_of(param: object) -> Sharding | None:
    return table.sharding if (table := table_of(param)) else None


def row_type(table: TableCore) -> RowType:
    spec = table.weight.spec
    return spec.shape[1:], spec.dtype
