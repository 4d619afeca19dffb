"""The embedding table of the imperative front."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nd import random
from nd.arrays.handle import Handle, storage_of, wrap
from nd.ndarray import NDArray
from nd.runtime.invoke import call
from nd.tables.watched import ArrayTable, Watched
from opreg.core.dtypes import as_dtype, is_float
from opreg.core.errors import OpregTypeError, OpregValueError, placed
from opreg.core.parsers import Bool, Int, parsed
from opreg.device.context import Context, activated, moved
from opreg.storage import Dense, converted

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


def _of_weight(name: str) -> Any:
    """An attribute that tells nothing of the values, so that no row has to catch up for it."""
    return property(
        lambda table: getattr(table._weight, name),
        lambda table, value: setattr(table._weight, name, value),
    )


class Table(Watched):
    """A matrix whose rows are looked up by id, and whose step costs only as much as those rows.

    It starts as draws from the standard normal, and with a gradient attached. Give it to an
    optimizer of nd.optim. With sparse=False it trains to the numbers of a dense gradient; with
    sparse=True, a row moves only in the steps that look it up. Otherwise it is an NDArray.

        table = nd.Table(1_000_000, 64)
        optimizer = nd.optim.AdamW([table])
        with nd.autograd.record():
            loss = table.lookup([3, 17]).sum()
        loss.backward()
        optimizer.step()
    """

    __slots__ = ("_weight",)

    def __init__(
        self,
        rows: int,
        width: int,
        *,
        sparse: bool = False,
        dtype: DTypeLike = "float32",
        ctx: Context | None = None,
    ) -> None:
        with placed("Table"):
            shape = parsed("rows", Int(1), rows), parsed("width", Int(1), width)
            self._begin(random.normal(shape=shape, dtype=as_dtype(dtype), ctx=ctx)._storage, sparse)

    def _begin(self, weight: Dense, sparse: bool) -> None:
        super().__init__(ArrayTable(weight), weight)
        self._table.sparse = parsed("sparse", Bool(), sparse)
        self._weight = wrap(weight)  # What the tape and lookups see: its rows may be behind.
        self.attach_grad()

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
            table._begin(converted(source, source.spec.but(stype="default")), sparse)  # type: ignore[arg-type]
        return table

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_array, (self.detach(), self.sparse)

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
        with placed("Table.lookup"):
            return self._called("Embedding", self._located(ids), self._weight)

    __call__ = lookup

    def pool(
        self,
        ids: NDArray | ArrayLike,
        offsets: NDArray | ArrayLike,
        weights: NDArray | None = None,
        mode: Literal["sum", "mean"] = "sum",
    ) -> NDArray:
        """The sum or mean of the rows in each bag. `offsets` has where each starts among `ids`.

        `weights` has a factor for each id. An empty bag gives zeros.
        """
        with placed("Table.pool"):
            inputs = [self._located(ids), self._beside(offsets), self._weight]
            inputs += [] if weights is None else [weights]
            return self._called("EmbeddingBag", *inputs, mode=mode)

    def _called(self, op: str, *inputs: NDArray, **options: object) -> NDArray:
        rows, width = self.shape
        sizes = {"input_dim": rows, "output_dim": width}
        found: NDArray = call(op, *inputs, **sizes, **options, sparse_grad=True)
        return found

    def _beside(self, values: NDArray | ArrayLike) -> NDArray:
        """A copy of numbers of any origin, on the table's device. Large integers stay exact."""
        given = storage_of(values).to_dense() if isinstance(values, Handle) else np.asarray(values)
        return wrap(Dense.copy_of(moved(given, self.context)))

    def _located(self, ids: NDArray | ArrayLike) -> NDArray:
        given = self._beside(ids)
        with activated(self.context):
            return wrap(Dense(self._table.locate(given._storage.array).reshape(given.shape)))
