"""Moves the rows of tables between the ranks that own them and the ranks that use them."""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from nd.distributed.world import World
from opreg.core.annotations import Array
from opreg.core.dtypes import INT64, DType
from opreg.core.errors import OpregValueError
from opreg.core.files import PathLike, naming
from opreg.core.inference import Shape
from opreg.device.context import CPU, Context, array_module, context_of, moved
from opreg.device.memory import allocate
from opreg.storage import RowSparse

RowType: TypeAlias = tuple[Shape, DType]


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


def own_folder(path: PathLike, rank: int, size: int) -> Path:
    """This rank's working files, which suit only the number of ranks that made them."""
    with naming(path):
        for other in Path(path).glob("rank-*"):
            match = re.fullmatch(r"rank-\d+-of-(\d+)", other.name)
            if match and int(match[1]) != size:
                raise OpregValueError(
                    f"{match[1]} ranks made these files; for {size}, load a checkpoint"
                )
    return Path(path, f"rank-{rank}-of-{size}")


def by_owner(owners: Array, size: int) -> tuple[Array, Array]:
    """The order that puts each rank's ids together, and how many each has."""
    narrow = owners.astype(np.min_scalar_type(size))  # NumPy sorts 16-bit keys by radix.
    return narrow.argsort(kind="stable"), np.bincount(narrow, minlength=size)


class _Stack:
    """The rows of tables of one type, in one array: those that leave, stay and arrive.

    So an exchange needs no packing, and the rows that stay are never copied.
    """

    def __init__(self, rank: int, sent: Array, received: Array, row: RowType, ctx: Context) -> None:
        others = np.arange(sent.shape[1]) != rank
        leaving, staying, arriving = sent * others, sent[:, rank], received * others
        self.sent, self.received = leaving.sum(0), arriving.sum(0)
        first, second, count = np.cumsum([leaving.sum(), staying.sum(), arriving.sum()]).tolist()
        self.rows = allocate((count, *row[0]), row[1], ctx)
        self.row_bytes = math.prod(row[0]) * row[1].itemsize
        self.leaving, self.arriving = self.rows[:first], self.rows[second:]
        sources, targets = _starts(leaving.T).T, second + _starts(arriving.T).T
        sources[:, rank] = targets[:, rank] = first + _starts(staying)
        self.sources, self.targets = _places(sources, sent), _places(targets, received)


def _starts(counts: Array) -> Array:
    return counts.cumsum().reshape(counts.shape) - counts


def _places(starts: Array, counts: Array) -> list[Array]:
    """For each table, the runs of so many places from these starts, end to end."""
    places = np.repeat((starts - _starts(counts)).ravel(), counts.ravel())
    places += np.arange(len(places))
    ends = itertools.pairwise([0, *counts.sum(1).cumsum().tolist()])
    return [places[start:stop] for start, stop in ends]


class Shipment:
    """Rows of any number of tables, which travel in one exchange.

    Table t sends sent[t, r] rows to rank r. Write them to `rows[t]` at `sources[t]`, rank after
    rank, and send(). Those from all ranks are then in `rows[t]` at `targets[t]`.
    """

    def __init__(
        self, world: World, sent: Array, received: Array, types: Sequence[RowType], ctx: Context
    ) -> None:
        self._world, self._ctx, self._stacks = world, ctx, list[_Stack]()
        self.rows: dict[int, Array] = {}
        self.sources: dict[int, Array] = {}
        self.targets: dict[int, Array] = {}
        for row in dict.fromkeys(types):
            tables = [at for at, each in enumerate(types) if each == row]
            stack = _Stack(world.rank, sent[tables], received[tables], row, ctx)
            self._stacks.append(stack)
            self.rows.update(dict.fromkeys(tables, stack.rows))
            self.sources.update(zip(tables, stack.sources, strict=True))
            self.targets.update(zip(tables, stack.targets, strict=True))

    def send(self) -> None:
        if len(stacks := self._stacks) == 1:
            (stack,) = stacks
            self._world.exchange_into(stack.leaving, stack.sent, stack.received, stack.arriving)
            return
        sent = np.array([stack.sent * stack.row_bytes for stack in stacks])
        received = np.array([stack.received * stack.row_bytes for stack in stacks])
        packed = array_module(self._ctx).concatenate(_by_rank([s.leaving for s in stacks], sent))
        arrived, start = self._world.exchange(packed, sent.sum(0), received.sum(0)), 0
        for piece in _by_rank([stack.arriving for stack in stacks], received):
            piece[...] = arrived[start : start + len(piece)]
            start += len(piece)


def _by_rank(arrays: Sequence[Array], sizes: Array) -> list[Array]:
    """The bytes that each array has for rank 0, then those for rank 1, and so on."""
    flat, starts = [each.reshape(-1).view(np.uint8) for each in arrays], sizes.cumsum(1) - sizes
    pairs = itertools.product(range(sizes.shape[1]), range(len(arrays)))
    return [flat[at][starts[at, rank] : starts[at, rank] + sizes[at, rank]] for rank, at in pairs]


def transposed(world: World, numbers: Array) -> Array:
    """Tells rank r numbers[:, r]. In the result, that column is what rank r has told this one."""
    each = np.full(world.size, len(numbers))
    return world.exchange(numbers.T.ravel(), each, each).reshape(world.size, -1).T


class Routes:
    """The ways from this rank's ids of some tables to their owners. Making it is an exchange."""

    def __init__(self, world: World, ids: Sequence[Array], sent: Array, received: Array) -> None:
        """Table t has sent[t, r] ids for rank r, rank after rank, and gets received[t, r]."""
        self.world, self.sent, self.received = world, sent, received
        shipment = self.to_owners([((), INT64)] * len(ids), CPU)
        for at, own in enumerate(ids):
            shipment.rows[at][shipment.sources[at]] = own
        shipment.send()
        self.ids = [shipment.rows[at][shipment.targets[at]] for at in range(len(ids))]
        """For each table, the ids that this rank owns, from every rank in turn."""

    def to_owners(self, types: Sequence[RowType], ctx: Context) -> Shipment:
        """It takes a row for each id given, and brings one for each of `ids`."""
        return Shipment(self.world, self.sent, self.received, types, ctx)

    def from_owners(self, types: Sequence[RowType], ctx: Context) -> Shipment:
        """It takes a row for each of `ids`, and brings one for each id given."""
        return Shipment(self.world, self.received, self.sent, types, ctx)


class Route:
    """The same for one table whose ids come in any order, and whose row r is on rank r % size."""

    def __init__(self, world: World, ids: Array) -> None:
        self.world, self.ctx = world, context_of(ids)
        ids = moved(ids, CPU)
        order, self.sent = by_owner(ids % world.size, world.size)
        self.order, (self.received,) = moved(order, self.ctx), transposed(world, self.sent[None])
        routes = Routes(world, [ids[order]], self.sent[None], self.received[None])
        self.ids = moved(routes.ids[0], self.ctx)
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
