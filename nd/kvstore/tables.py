"""A table whose rows, and their optimizer's states, are spread over the ranks."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from nd.distributed.routing import Route, Share
from nd.distributed.sums import check_alike, shares_for_owners
from nd.distributed.world import progress
from nd.kvstore.owners import new_shard
from nd.kvstore.parallel import check_optimizer, options_of, progress_of, refuse_norms
from nd.kvstore.store import KVStore, world_of
from nd.ndarray import NDArray, storage_of, wrap
from nd.optim import Optimizer
from nd.tables.core import TableCore
from nd.tables.lookup import Lookup, catch_up
from nd.tables.stored.describing import stored_part
from nd.tables.stored.opening import Options, close
from nd.tables.table import Table
from nd.update.members import STEP, count_of
from nd.update.reach import mixes_rows
from opreg import Array
from opreg.core.dtypes import as_dtype
from opreg.core.errors import OpregValueError
from opreg.core.files import PathLike
from opreg.core.parsers import Bool, Int, Tuple, parsed
from opreg.device.context import CPU, Context, activated, array_module, as_context, moved
from opreg.storage import Dense, RowSparse, checked_indices, spec_of
from opreg.storage.indices import checked_keys


class ShardedTable:
    """An embedding table whose rows, and their optimizer states, are spread over the ranks.

    Row r lives on rank `r % num_workers`, as row `r // num_workers` of that rank's `shard`. Every
    rank must make the same calls to `lookup` and `update`, each with ids of its own, which may
    repeat or be none.

    Args:
        kvstore: The store that joins the ranks.
        shape: The whole table's. With None for the number of rows, it is keyed by any int64.
        optimizer: Makes an optimizer of `nd.optim` from a list of parameters, as its classes do.
        init: Gives the first values of the rows in a NumPy array of ids. By default they are zero.
        dtype, ctx: The element type and the device.
        sparse: Whether a row moves only in the steps that list it. With False, rows train as under
            a dense gradient.
        path: A folder, in which each rank keeps its rows in files.
        capacity: The most ids that a keyed table holds. Each rank has an equal part of them.
        seed: In place of `init`, the seed of standard normal first values.

    Example:
        >>> def descent(params):
        ...     return nd.optim.SGD(params, lr=0.5)
        >>> table = mx.kv.ShardedTable(mx.kv.create("auto"), (1000, 2), descent)
        >>> ids = nd.array([7], dtype="int64")
        >>> rows = table.lookup(ids)
        >>> with mx.autograd.record():
        ...     loss = rows.sum()
        >>> loss.backward()
        >>> table.update(ids, rows.grad)
        >>> table.lookup(ids)
        [[-0.5 -0.5]]
        <NDArray 1x2 float32 @cpu(0)>
    """

    def __init__(
        self,
        kvstore: KVStore,
        shape: Sequence[int | None],
        optimizer: Callable[[list[NDArray]], Optimizer],
        *,
        init: Callable[[Any], Any] | None = None,
        dtype: Any = "float32",
        ctx: Context | None = None,
        sparse: bool = True,
        path: PathLike | None = None,
        capacity: int | None = None,
        seed: int | None = None,
    ) -> None:
        self._world = world = world_of(kvstore)
        with contextlib.ExitStack() as on_failure:
            with world.agreed("ShardedTable") as facts:
                keyed = isinstance(shape, tuple | list) and len(shape) > 0 and shape[0] is None
                sizes = parsed("shape", Tuple(Int(0)), (0, *shape[1:]) if keyed else shape)
                self._spec = spec_of(sizes, as_dtype(dtype), "row_sparse", as_context(ctx))
                self._share = Share(world.rank, world.size, None if keyed else sizes[0])
                self.shape: tuple[Any, ...] = (self._share.total, *sizes[1:])
                options = Options(path, capacity, seed, init)
                self.shard = new_shard(self._share, self._spec, options, sparse)
                if self._keyed:
                    on_failure.callback(close, self._keyed)
                self.optimizer = optimizer([self.shard])
                self._fact = f"a table of {self._spec.dtype}{list(self.shape)}"
                facts += [self._fact, check_optimizer(self.optimizer), self._progress()]
                facts += [f"sparse={bool(sparse)}", f"capacity={capacity}", f"seed={seed}"]
                held = [each for group in self.optimizer.param_groups for each in group["params"]]
                if len(held) != 1 or held[0] is not self.shard:
                    raise OpregValueError(
                        "the optimizer must hold the array it is given, and no other"
                    )
            on_failure.pop_all()
        self._stepped = False
        # Tables that are alike must not be taken for each other.
        world.tables += 1
        self._fact += f" (number {world.tables})"

    @property
    def _keyed(self) -> TableCore | None:
        """What is behind the shard, if that is keyed or in files."""
        table = self.shard._table if isinstance(self.shard, Table) else None
        return table if table and table.states else None

    def _check_rule(self) -> None:
        method, spec = self.optimizer._method, self._spec.but(shape=self.shard.shape)
        for group in self.optimizer.param_groups:
            if group["params"] and mixes_rows(method.read(group), spec):
                raise OpregValueError(
                    "this optimizer sums over all rows, but each rank sees only its own"
                )

    def _progress(self) -> str:
        """Ranks that stopped at different steps must not go on from their files."""
        if not self._keyed:
            return "rows in memory"
        return progress(count_of(stored_part(self._keyed).entries.get(STEP, 0)))

    def _owners_agree(self, action: str) -> contextlib.AbstractContextManager[object]:
        """Surrounds work on an owner's rows, which can lack capacity or disk on one rank alone."""
        return self._world.agreed(action) if self._keyed else contextlib.nullcontext()

    def lookup(self, ids: NDArray, training: bool = True) -> NDArray:
        """The row for each id, ready to receive a gradient. Each distinct row travels once.

        With training=False, an id that a keyed table lacks reads as zeros, and gets no row.
        """
        ctx, world = self._spec.ctx, self._world
        with world.guard, activated(ctx):
            with world.agreed("ShardedTable.lookup") as facts:
                training = parsed("training", Bool(), training)
                facts += [self._fact, f"training={training}"]
                distinct, places = array_module(ctx).unique(self._checked(ids), return_inverse=True)
            route = Route(world, distinct)
            with self._owners_agree("ShardedTable.lookup"):
                own = self._rows_of(self._share.own_ids(route.ids), training)
            rows = route.from_owners(own)
            found = wrap(Dense.adopt(rows[places].reshape((*ids.shape, *self.shape[1:]))))
        found.attach_grad()
        return found

    def _rows_of(self, ids: Array, training: bool) -> Array:
        if not isinstance(self.shard, Table):
            return storage_of(self.shard).buffer()[ids]
        with (table := self.shard._table).guard:
            table.index.forget_gradients()
            catch_up([lookup := Lookup(table, ids, training=training, writing=training)])
            source, places = lookup.source()
            return source.array[places]

    def update(self, ids: NDArray, grad: NDArray) -> None:
        """Steps by the mean of the ranks' gradients. grad is that of lookup(ids)."""
        with self._world.guard:
            self.shard.grad = self._own_gradient(ids, grad)
            try:
                with self._owners_agree("ShardedTable.update"):
                    self.optimizer.step()
                self._stepped = True
            finally:
                self.shard.grad = None

    def _own_gradient(self, ids: NDArray, grad: NDArray) -> NDArray:
        """Sends each row's gradient to its owner, and returns the mean for this rank's shard."""
        spec, world = self._spec, self._world
        with activated(spec.ctx):
            with world.agreed("ShardedTable.update") as facts:
                facts += [self._fact, progress_of(self.optimizer)]
                refuse_norms(self.optimizer, "each rank sees only its own rows")
                if not self._stepped:
                    self._check_rule()
                facts += options_of(self.optimizer, sharded=True)
                flat, given = self._checked(ids), storage_of(grad)
                wanted = spec.but(shape=(*ids.shape, *self.shape[1:]), stype="default")
                check_alike("the result of lookup(ids)", wanted, given.spec)
                values = moved(given.to_dense(), spec.ctx).reshape(len(flat), *self.shape[1:])
                distinct, sums = self._summed(flat, values)
            route = Route(world, distinct)
            shares = shares_for_owners(route, sums, world.size)
            rows = self._share.own_ids(route.ids)
            with self._owners_agree("ShardedTable.update"):
                if table := self._keyed:
                    rows = Lookup(table, rows, training=True, writing=True).gradient_bags().ids
            return wrap(RowSparse.from_parts(shares, rows, self.shard.shape))

    def _summed(self, ids: Array, values: Array) -> tuple[Array, Array]:
        """The distinct ids, and the sum of each one's rows."""
        if self._share.total is not None:
            sums = RowSparse.from_parts(values, ids, self.shape)
            return sums.rows.array, sums.values.array
        distinct, places = array_module(self._spec.ctx).unique(ids, return_inverse=True)
        shape = (len(distinct), *self.shape[1:])
        return distinct, RowSparse.from_parts(values, places, shape).values.array

    def _checked(self, ids: NDArray) -> Array:
        given, ctx = storage_of(ids).to_dense(), self._spec.ctx
        if self._share.total is None:
            return moved(checked_keys(moved(given, CPU)), ctx)
        return checked_indices(moved(given, ctx), self._share.total, "row")
