"""A table whose rows, and their optimizer's states, are spread over the ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nd.arrays.creation import array
from nd.kvstore.parallel import check_optimizer, options_of, refuse_norms
from nd.kvstore.rows import Route
from nd.kvstore.store import KVStore, world_of
from nd.kvstore.sums import check_alike, shares_for_owners
from nd.ndarray import NDArray, storage_of, wrap
from nd.optim import Optimizer
from opreg.core.dtypes import as_dtype
from opreg.core.errors import OpregValueError
from opreg.core.parsers import Int, Tuple, parsed
from opreg.device.context import Context, activated, array_module, as_context, moved
from opreg.storage import Dense, RowSparse, checked_indices, spec_of, zeros

BLOCK = 1 << 20  # elements that init is asked for at a time


class ShardedTable:
    """Row r lives on rank r % num_workers, as row r // num_workers of `shard`.

    optimizer([shard]) makes the nd.optim optimizer. init(ids) gives the first values of the rows
    in a NumPy array of ids; by default they are zero. Every rank must make the same calls to lookup
    and update, each with ids of its own, which may repeat or be none.
    """

    def __init__(
        self,
        kvstore: KVStore,
        shape: Sequence[int],
        optimizer: Callable[[list[NDArray]], Optimizer],
        *,
        init: Callable[[Any], Any] | None = None,
        dtype: Any = "float32",
        ctx: Context | None = None,
    ) -> None:
        self._world = world = world_of(kvstore)
        with world.agreed("ShardedTable") as facts:
            self.shape: tuple[int, ...] = parsed("shape", Tuple(Int(0)), shape)
            self._spec = spec_of(self.shape, as_dtype(dtype), "row_sparse", as_context(ctx))
            owned = range(world.rank, self.shape[0], world.size)
            spec = self._spec.but(shape=(len(owned), *self.shape[1:]), stype="default")
            self.shard = wrap(zeros(spec))
            self.optimizer = optimizer([self.shard])
            self._fact = f"a table of {spec.dtype}{list(self.shape)}"
            facts += [self._fact, check_optimizer(self.optimizer)]
            held = [param for group in self.optimizer.param_groups for param in group["params"]]
            if len(held) != 1 or held[0] is not self.shard:
                raise OpregValueError("the optimizer must hold the array it is given, and no other")
            if init is not None:
                self._fill(owned, init)
        # Tables that are alike must not be taken for each other.
        world.tables += 1
        self._fact += f" (number {world.tables})"

    def _fill(self, owned: range, init: Callable[[Any], Any]) -> None:
        size = max(1, BLOCK // max(1, self._spec.width))
        for start in range(0, len(owned), size):
            ids = owned[start : start + size]
            rows = array(
                init(np.arange(ids.start, ids.stop, ids.step)), self._spec.ctx, self._spec.dtype
            )
            if rows.shape != (len(ids), *self.shape[1:]):
                raise OpregValueError(
                    f"init gave the shape {rows.shape} for {len(ids)} rows of {self.shape}"
                )
            self.shard[start : start + size] = rows

    def lookup(self, ids: NDArray) -> NDArray:
        """The row for each id, ready to receive a gradient. Each distinct row travels once."""
        ctx, world = self._spec.ctx, self._world
        with activated(ctx):
            with world.agreed("ShardedTable.lookup") as facts:
                facts.append(self._fact)
                distinct, places = array_module(ctx).unique(self._checked(ids), return_inverse=True)
            route = Route(world, distinct)
            rows = route.from_owners(storage_of(self.shard).buffer()[route.ids // world.size])
            found = wrap(Dense.adopt(rows[places].reshape((*ids.shape, *self.shape[1:]))))
        found.attach_grad()
        return found

    def update(self, ids: NDArray, grad: NDArray) -> None:
        """Steps by the mean of the ranks' gradients. grad is that of lookup(ids)."""
        spec, world = self._spec, self._world
        with activated(spec.ctx):
            with world.agreed("ShardedTable.update") as facts:
                facts.append(self._fact)
                refuse_norms(self.optimizer, "each rank sees only its own rows")
                facts += options_of(self.optimizer, sharded=True)
                flat, given = self._checked(ids), storage_of(grad)
                wanted = spec.but(shape=(*ids.shape, *self.shape[1:]), stype="default")
                check_alike("the result of lookup(ids)", wanted, given.spec)
                values = moved(given.to_dense(), spec.ctx).reshape(len(flat), *self.shape[1:])
                own = RowSparse.from_parts(values, flat, self.shape)
            route = Route(world, own.rows.array)
            shares = shares_for_owners(route, own.values.array, world.size)
            self.shard.grad = wrap(
                RowSparse.from_parts(shares, route.ids // world.size, self.shard.shape)
            )
        self.optimizer.step()
        self.shard.grad = None

    def _checked(self, ids: NDArray) -> Any:
        return checked_indices(
            moved(storage_of(ids).to_dense(), self._spec.ctx), self.shape[0], "row"
        )
