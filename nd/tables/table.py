"""The embedding table of the imperative front."""

from __future__ import annotations

import typing
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nd import autograd, random
from nd.arrays.handle import Handle, storage_of, wrap
from nd.ndarray import NDArray
from nd.runtime import tape
from nd.runtime.invoke import call
from nd.tables.arrays import ArrayViews, Watched
from nd.tables.core import TableCore, plain_index
from nd.tables.index import lengthened
from nd.tables.lookup import Lookup, catch_up
from nd.tables.stored.entries import entries_of, put_entries
from nd.tables.stored.methods import Storable
from nd.tables.stored.opening import Options, make_table, path_of
from operators.layers.embedding_bag import Bags
from opreg import Array
from opreg.core.dtypes import as_dtype, is_float
from opreg.core.errors import OpregRuntimeError, OpregTypeError, OpregValueError, placed
from opreg.core.files import PathLike
from opreg.core.parsers import Bool, Int, parsed
from opreg.device.context import (
    CPU,
    Context,
    activated,
    array_module,
    as_context,
    context_of,
    moved,
)
from opreg.device.randomness import generator
from opreg.storage import Dense, RowSparse, converted
from opreg.storage.checks import checked_at_once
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


def _plain(weight: Dense) -> TableCore:
    return TableCore(plain_index(weight), ArrayViews())


def _rows_of(gradient: NDArray) -> RowSparse:
    storage = storage_of(
        gradient if gradient.stype == "row_sparse" else gradient.tostype("row_sparse")
    )
    return typing.cast(RowSparse, storage)


def _random_seed() -> int:
    return int(generator(CPU).integers(2**63))


class Table(Watched, Storable):
    """An embedding table: a matrix of rows by id, whose step costs only as much as the rows read.

    It starts as draws from the standard normal, and with a gradient attached. Give it to an
    optimizer of `nd.optim`. In all else it is an `NDArray`. See docs/tables.md, and for the last
    five arguments docs/large-tables.md.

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
        read_only: Opens the files at `path` without writing to them, as any number of tables may.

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

    __slots__ = ("_variable",)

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
        read_only: bool = False,
    ) -> None:
        with placed("Table"):
            sparse = parsed("sparse", Bool(), sparse)
            options = Options(path, capacity, seed, init, read_only)
            if options.needed(rows):
                spec = (rows, width), as_dtype(dtype), as_context(ctx)
                self._begin(make_table(ArrayViews(), *spec, options, _random_seed), sparse)
            else:
                shape = parsed("rows", Int(1), rows), parsed("width", Int(1), width)
                weight = random.normal(shape=shape, dtype=as_dtype(dtype), ctx=ctx)._storage
                self._begin(_plain(weight), sparse)

    def _begin(self, table: TableCore, sparse: bool) -> None:
        super().__init__(table, None)
        table.sparse, self._variable = sparse, wrap(table.weight)
        self.attach_grad("null" if table.unwritable else "write")

    @property
    def _weight(self) -> NDArray:
        """What the tape and lookups see. Its rows may be behind, and it follows any growth."""
        variable, weight = self._variable, self._table.weight
        if variable._storage is not weight:
            variable._storage, variable._repeat = weight, None
            if variable._entry and isinstance(node := variable._entry.node, tape.Variable):
                node.values, node.versions = [weight], [weight.memory.version]
            if (old := variable.grad) is not None and len(old) > weight.spec.shape[0]:
                variable.grad = None  # A load has shortened the table.
            elif old is not None:
                variable.grad = wrap(lengthened(_rows_of(old), len(variable))).tostype(old.stype)
        return variable

    def _loaded(self) -> None:
        self.grad = None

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
        if path := path_of(self._table):  # Showing the values would make every row.
            (rows, width), dtype = self.shape, self._table.weight.spec.dtype
            return f"<{type(self).__name__} {rows}x{width} {dtype} in {path}>"
        return super().__repr__()

    def __setitem__(self, key: Any, value: Any) -> None:
        self._table.check_write()
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        table = self._table
        if not (table.index.grows and table.states):
            return type(self).from_array, (self.detach(), self.sparse)
        options = table.states.rows.capacity, table.states.new_rows.init
        return type(self)._from_entries, (self.detach(), entries_of(table), self.sparse, *options)

    @classmethod
    def _from_entries(
        cls,
        weight: NDArray,
        entries: Mapping[str, Array],
        sparse: bool,
        capacity: int | None,
        init: Callable[[Ids], ArrayLike] | None,
    ) -> Table:
        options = {"sparse": sparse, "dtype": weight.dtype, "ctx": weight.ctx}
        table = cls(None, weight.shape[1], **options, capacity=capacity, seed=0, init=init)
        put_entries(table._table, storage_of(weight).buffer()[: len(entries[IDS])], entries)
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
        """How the last step went: "listed rows", "catch-up", "replay", or "every row" and why."""
        return self._table.update_path

    def attach_grad(self, grad_req: str = "write", stype: str | None = None) -> None:
        """As for any array, but `grad` is row_sparse, and None until a backward pass sets it."""
        self._weight.attach_grad(grad_req, stype or "row_sparse")
        self.grad = None

    def lookup(self, ids: NDArray | ArrayLike) -> NDArray:
        """The row of each id. An id out of range is an error."""
        with placed("Table.lookup"):
            return self._read(self._beside(ids), None, None, "sum")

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
        with placed("Table.pool"):
            return self._read(self._beside(ids), self._beside(offsets), weights, mode)

    def _beside(self, values: NDArray | ArrayLike) -> Array:
        """A copy of numbers of any origin, on the table's device. Large integers stay exact."""
        given = storage_of(values).to_dense() if isinstance(values, Handle) else np.asarray(values)
        return Dense.copy_of(moved(given, self.context)).array

    def _read(
        self, ids: Array, offsets: Array | None, factors: NDArray | None, mode: str
    ) -> NDArray:
        """The ops that any array would take do the reading, so that autograd knows all of it."""
        table, trainable = self._table, tape.is_tracked(self._weight) and not self._table.unwritable
        recorded = tape.mode.recording and trainable
        training = autograd.is_training() and trainable

        def read() -> NDArray:
            lookup = Lookup(table, ids, training=training, writing=recorded)
            catch_up([lookup])
            source, places = lookup.source()
            weight = self._tracked(lookup, source) if recorded else wrap(source)
            options: dict[str, object] = {"input_dim": len(weight), "output_dim": source.spec.width}
            places = places.reshape(ids.shape)
            if offsets is None:
                op, inputs = "Embedding", [wrap(Dense(places)), weight]
            else:
                op, inputs = "EmbeddingBag", _bags(places, offsets, factors, lookup.counted())
                inputs.insert(2, weight)
                options["mode"] = mode
            rows: NDArray = call(op, *inputs, **options, sparse_grad=True)
            return rows

        with table.guard.lock, activated(self.context):
            if recorded:
                table.cost.review(table.weight.spec)
                if self.grad is None:
                    table.index.forget_gradients()
            return checked_at_once(read)

    def _tracked(self, lookup: Lookup, source: Dense) -> NDArray:
        """The source of a lookup, whose gradient finds the table, however that has grown."""
        if not self._table.states:
            return self._weight

        def transposed(grad: NDArray) -> NDArray:
            if tape.mode.recording:
                raise OpregRuntimeError(
                    "the gradient of this table cannot itself be differentiated"
                )
            with activated(self.context):
                return wrap(lookup.from_source(_rows_of(grad)))

        return tape.linked(self._weight, wrap(source), transposed)


def _bags(
    places: Array, offsets: Array, factors: NDArray | None, counted: Array | None
) -> list[NDArray]:
    """The inputs of EmbeddingBag but for the table, without the ids that do not count."""
    if counted is not None and places.ndim == 1:
        xp = array_module(context_of(places))
        bags = Bags.checked(xp, places, offsets, None, "sum").only(counted)
        places, offsets = bags.ids, bags.bounds[:-1]
        if factors is not None and factors.shape == counted.shape:
            factors = call("take", factors, wrap(Dense.adopt(xp.flatnonzero(counted))))
    return [wrap(Dense(places)), wrap(Dense(offsets)), *([] if factors is None else [factors])]
