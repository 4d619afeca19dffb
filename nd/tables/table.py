"""The embedding table of the imperative front."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nd import autograd, random
from nd.arrays.handle import Handle, storage_of, wrap
from nd.ndarray import NDArray
from nd.runtime.invoke import call
from nd.tables.keyed.arrays import KeyedArrayTable
from nd.tables.keyed.entries import entries_of, put_entries
from nd.tables.keyed.files import Options, Storable, make_table
from nd.tables.watched import ArrayTable, Watched
from operators.layers.embedding_bag import Bags
from opreg import Array
from opreg.core.dtypes import as_dtype, is_float
from opreg.core.errors import OpregTypeError, OpregValueError, placed
from opreg.core.files import PathLike
from opreg.core.parsers import Bool, Int, parsed
from opreg.device.context import CPU, Context, activated, array_module, as_context, moved
from opreg.device.randomness import generator
from opreg.storage import Dense, converted
from opreg.storage.checks import checked_at_once
from opreg.storage.folder import Folder
from opreg.storage.id_map import Ids
from opreg.storage.keyed import IDS

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


def _of_weight(name: str) -> Any:
    """An attribute that tells nothing of the values, so that no row has to catch up for it."""
    return property(
        lambda table: getattr(table._weight, name),
        lambda table, value: setattr(table._weight, name, value),
    )


def _plain(weight: Dense) -> ArrayTable:
    table = ArrayTable()
    table.weight = weight
    return table


def _random_seed() -> int:
    return int(generator(CPU).integers(2**63))


class Table(Watched, Storable):
    """An embedding table: a matrix of rows by id, whose step costs only as much as the rows read.

    It starts as draws from the standard normal, and with a gradient attached. Give it to an
    optimizer of `nd.optim`. In all else it is an `NDArray`. See docs/tables.md, and for the last
    four arguments docs/large-tables.md.

    Args:
        rows: The number of rows. With None the table is keyed: any int64 id gets a row when
            training first looks it up.
        width: The number of values in a row.
        sparse: Whether a row moves only in the steps that look it up. Otherwise the table trains to
            the numbers of a dense gradient.
        dtype, ctx: The element type and the device.
        path: A folder whose files hold the table and its optimizer's states. It is reopened if it
            has them.
        capacity: The most ids that a keyed table holds. Those unused for longest make way.
        seed: For a table that is keyed or in files. With its id, it decides a row's first values.
        init: In place of a seed, a function from a NumPy array of ids to their first rows.

    Example:
        >>> table = nd.Table(100_000, 16)
        >>> optimizer = nd.optim.AdamW([table])
        >>> with nd.autograd.record():
        ...     loss = table.lookup([3, 17]).sum()
        >>> loss.backward()
        >>> optimizer.step()
        >>> table.update_path
        'catch-up'
    """

    __slots__ = ("_weight",)

    def __init__(
        self,
        rows: int | None,
        width: int,
        *,
        sparse: bool = False,
        dtype: DTypeLike = "float32",
        ctx: Context | None = None,
        path: PathLike | None = None,
        capacity: int | None = None,
        seed: int | None = None,
        init: Callable[[Ids], ArrayLike] | None = None,
    ) -> None:
        with placed("Table"):
            sparse, options = parsed("sparse", Bool(), sparse), Options(path, capacity, seed, init)
            if options.needed(rows):
                spec = (rows, width), as_dtype(dtype), as_context(ctx)
                self._begin(make_table(KeyedArrayTable, *spec, options, _random_seed), sparse)
            else:
                shape = parsed("rows", Int(1), rows), parsed("width", Int(1), width)
                weight = random.normal(shape=shape, dtype=as_dtype(dtype), ctx=ctx)._storage
                self._begin(_plain(weight), sparse)

    def _begin(self, table: ArrayTable, sparse: bool) -> None:
        super().__init__(table, table.weight)
        table.sparse = sparse
        self._weight = wrap(table.weight)  # What the tape and lookups see: its rows may be behind.
        self.attach_grad()
        if isinstance(table, KeyedArrayTable):
            table.attach(self)

    @classmethod
    def from_array(cls, values: NDArray | ArrayLike, sparse: bool = False) -> Table:
        """A table that starts as a copy of a matrix of floats, in its dtype and on its device."""
        with placed("Table.from_array"):
            source = storage_of(values) if isinstance(values, Handle) else Dense(np.asarray(values))
            if not is_float(source.spec.dtype):
                raise OpregTypeError(f"a table holds floats, not {source.spec.dtype}")
            if len(source.spec.shape) != 2 or not source.spec.size:
                raise OpregValueError(f"expected a matrix with rows, not shape {source.spec.shape}")
            table = cls.__new__(cls)
            weight = converted(source, source.spec.but(stype="default"))
            table._begin(_plain(weight), parsed("sparse", Bool(), sparse))  # type: ignore[arg-type]
        return table

    def __repr__(self) -> str:
        table = self._table
        if isinstance(table, KeyedArrayTable) and isinstance(table.home, Folder):
            # Showing the values would make every row.
            (rows, width), dtype = self.shape, table.weight.spec.dtype
            return f"<{type(self).__name__} {rows}x{width} {dtype} in {table.home.path}>"
        return super().__repr__()

    def __reduce__(self) -> tuple[Any, ...]:
        table = self._table
        if not isinstance(table, KeyedArrayTable) or table.limit is not None:
            return type(self).from_array, (self.detach(), self.sparse)
        options = Options(capacity=table.capacity, init=table.origin.init)
        return type(self)._from_entries, (self.detach(), entries_of(table), self.sparse, *options)

    @classmethod
    def _from_entries(
        cls, weight: NDArray, entries: Mapping[str, Array], sparse: bool, *options: Any
    ) -> Table:
        """Stored pickles name this method."""
        named = Options(*options)._replace(seed=0)._asdict()
        table = cls(
            None, weight.shape[1], sparse=sparse, dtype=weight.dtype, ctx=weight.ctx, **named
        )
        put_entries(table._keyed(), storage_of(weight).buffer()[: len(entries[IDS])], entries)
        return table

    @property
    def ids(self) -> NDArray:
        """A copy of the ids that a keyed table has, in the order of its rows."""
        return wrap(Dense.adopt(self._copy_of_ids()))

    shape, size, dtype, stype = map(_of_weight, ("shape", "size", "dtype", "stype"))
    context, ctx, grad, _entry = map(_of_weight, ("context", "ctx", "grad", "_entry"))

    @property
    def sparse(self) -> bool:
        """Whether a row moves only in the steps that look it up."""
        return self._table.sparse

    @property
    def update_path(self) -> str | None:
        """How the last step went: "listed rows", "catch-up", or "every row" and the reason."""
        return self._table.update_path

    def attach_grad(self, grad_req: str = "write", stype: str | None = None) -> None:
        """As for any array, but `grad` is row_sparse, and None until a backward pass sets it."""
        self._weight.attach_grad(grad_req, stype or "row_sparse")
        self.grad = None

    def lookup(self, ids: NDArray | ArrayLike) -> NDArray:
        """The row of each id. An id out of range is an error."""

        def looked_up() -> NDArray:
            rows, known = self._located(ids)
            found = self._called("Embedding", rows, self._reached(rows, known))
            if known is None:
                return found
            with activated(self.context):
                mask = wrap(Dense.adopt(known[..., None].repeat(self.shape[1], -1)))
            masked: NDArray = call("where", mask, found, call("zeros_like", found))
            return masked

        with placed("Table.lookup"):
            return checked_at_once(looked_up)

    __call__ = lookup

    def pool(
        self,
        ids: NDArray | ArrayLike,
        offsets: NDArray | ArrayLike,
        weights: NDArray | None = None,
        mode: Literal["sum", "mean"] = "sum",
    ) -> NDArray:
        """The sum or the mean of the rows in each bag of ids. An empty bag gives zeros.

        Args:
            ids: The ids of all bags, one bag after another.
            offsets: The position among the ids at which each bag starts.
            weights: A factor for each id.
            mode: "sum" or "mean".

        Example:
            >>> table = nd.Table.from_array([[1.0], [2.0], [4.0]])
            >>> table.pool([0, 1, 2], offsets=[0, 2])
            [[3.]
             [4.]]
            <NDArray 2x1 float64 @cpu(0)>
        """

        def pooled(weights: NDArray | None = weights) -> NDArray:
            (rows, known), starts = self._located(ids), self._beside(offsets)
            weight = self._reached(rows, known)
            if known is not None and known.ndim == 1:
                xp, flat = array_module(self.context), rows._storage.array
                with activated(self.context):
                    bags = Bags.checked(xp, flat, starts._storage.array, None, mode).only(known)
                    places = wrap(Dense.adopt(xp.flatnonzero(known)))
                rows, starts = wrap(Dense(bags.ids)), wrap(Dense(bags.bounds[:-1]))
                if weights is not None and weights.shape == known.shape:
                    weights = call("take", weights, places)
            inputs = [rows, starts, weight]
            inputs += [] if weights is None else [weights]
            return self._called("EmbeddingBag", *inputs, mode=mode)

        with placed("Table.pool"):
            return checked_at_once(pooled)

    def _called(self, op: str, *inputs: NDArray, **options: object) -> NDArray:
        rows, width = self.shape
        sizes = {"input_dim": rows, "output_dim": width}
        found: NDArray = call(op, *inputs, **sizes, **options, sparse_grad=True)
        return found

    def _beside(self, values: NDArray | ArrayLike) -> NDArray:
        """A copy of numbers of any origin, on the table's device. Large integers stay exact."""
        given = storage_of(values).to_dense() if isinstance(values, Handle) else np.asarray(values)
        return wrap(Dense.copy_of(moved(given, self.context)))

    def _located(self, ids: NDArray | ArrayLike) -> tuple[NDArray, Array | None]:
        """A row for each id. If some have none, they get row 0, and a mask tells the others."""
        given, training = self._beside(ids), autograd.is_training()
        with activated(self.context):
            rows = self._table.locate(given._storage.array, training).reshape(given.shape)
            keyed = isinstance(self._table, KeyedArrayTable)
            if training or not keyed or (known := rows >= 0).all():
                return wrap(Dense(rows)), None
            return wrap(Dense.adopt(rows * known)), known

    def _reached(self, rows: NDArray, known: Array | None) -> NDArray:
        """The weight, as a lookup of these rows is to see it."""
        table = self._table
        return table.reached(rows, known) if isinstance(table, KeyedArrayTable) else self._weight
