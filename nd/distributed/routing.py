"""Moves rows of a table between ranks. Row r belongs to rank r % size, which spreads busy rows."""

from typing import NamedTuple

import numpy as np

from nd.distributed.world import World
from opreg.core.annotations import Array
from opreg.device.context import CPU, array_module, context_of, moved
from opreg.storage import RowSparse


class Share(NamedTuple):
    """The ids that leave the remainder `rank`. A keyed table has no total, and renumbers none."""

    rank: int
    size: int
    total: int | None

    @property
    def length(self) -> int | None:
        return None if self.total is None else len(range(self.rank, self.total, self.size))

    def own_ids(self, ids: Array) -> Array:
        """From the table's ids to the shard's."""
        return ids if self.total is None else ids // self.size

    def table_ids(self, ids: Array) -> Array:
        return ids if self.total is None else ids * self.size + self.rank

    def claim(self, writer: "Share", ids: Array) -> tuple[Array, Array]:
        """Which ids of another share are in this one, and what it calls them."""
        ids = writer.table_ids(ids)
        return ids % self.size == self.rank, self.own_ids(ids)


class Route:
    """The way from this rank's ids to their owners, and back. Making it is an exchange."""

    def __init__(self, world: World, ids: Array) -> None:
        self.world, self.ctx = world, context_of(ids)
        ids = moved(ids, CPU)
        # NumPy sorts 16-bit keys by radix.
        owners = (ids % world.size).astype(np.min_scalar_type(world.size))
        order, ones = owners.argsort(kind="stable"), np.ones(world.size, np.int64)
        self.order = moved(order, self.ctx)
        self.sent = np.bincount(owners, minlength=world.size)
        self.received = world.exchange(self.sent, ones, ones)
        self.ids = moved(world.exchange(ids[order], self.sent, self.received), self.ctx)
        """The ids that this rank owns, from every rank in turn."""

    def to_owners(self, rows: Array) -> Array:
        """Takes a row for each id given, and returns one for each of `ids`."""
        return self.world.exchange(rows[self.order], self.sent, self.received)

    def from_owners(self, rows: Array) -> Array:
        """Takes a row for each of `ids`, and returns one for each id given."""
        arrived = self.world.exchange(rows, self.received, self.sent)
        result = array_module(self.ctx).empty_like(arrived)
        result[self.order] = arrived
        return result


def from_all_owners(world: World, rows: Array, ids: Array) -> tuple[Array, Array]:
    """Every rank's rows and their ids."""
    counts = world.counts_of(len(ids))
    return world.gather(rows, counts), world.gather(ids, counts)


def replace_rows(storage: RowSparse, rows: Array, ids: Array) -> None:
    """Makes the storage hold these rows, which may come in any order."""
    made = RowSparse.from_parts(rows, ids, storage.spec.shape)
    storage.hold(made.values, made.rows)
