"""A keyed table behind an nd.Table."""

from nd.arrays.handle import storage_of, wrap
from nd.ndarray import NDArray
from nd.runtime import tape
from nd.tables.keyed.core import KeyedTable
from nd.tables.watched import ArrayTable, Watched
from opreg import Array
from opreg.core.errors import OpregRuntimeError
from opreg.device.context import activated
from opreg.storage import Dense, RowSparse, converted


class KeyedArrayTable(KeyedTable, ArrayTable):
    def array_over(self, dense: Dense) -> Watched:
        array = Watched(self, dense)
        array._entry = array._seen = array.grad = None
        return array

    def rebind(self) -> None:
        table, weight = self.param, self.weight
        Watched.__init__(table, self, weight)
        table._weight._storage, table._weight._repeat = weight, None
        if table._entry and isinstance(variable := table._entry.node, tape.Variable):
            variable.values, variable.versions = [weight], [weight.memory.version]
        if table.grad is not None:
            old = storage_of(table.grad)
            listed = converted(old, old.spec.but(stype="row_sparse"))
            longer = RowSparse(listed.values, listed.rows, weight.spec.shape)  # type: ignore[attr-defined]
            table.grad = wrap(longer).tostype(old.spec.stype)

    def reached(self, rows: NDArray, known: Array | None) -> NDArray:
        """The weight as it is now. Its gradient finds the table, which may have grown by then."""
        weight, count = self.param._weight, self.count
        if not tape.mode.recording:
            return wrap(self.weight)
        with activated(self.ctx):
            places = storage_of(rows).buffer()
            listed = self.gradient_rows(places.reshape(-1) if known is None else places[known])

        def transposed(grad: NDArray) -> NDArray:
            if tape.mode.recording:
                raise OpregRuntimeError(
                    "the gradient of this table cannot itself be differentiated"
                )
            given = storage_of(grad if grad.stype == "row_sparse" else grad.tostype("row_sparse"))
            values, own, shape = given.values, given.rows, self.weight.spec.shape  # type: ignore[attr-defined]
            if not count:  # Row 0 stood in for unknown ids, and was nobody's.
                return wrap(RowSparse.empty(given.spec.but(shape=shape)))
            if (ids := listed(own.array)) is own.array:
                return wrap(RowSparse(values, own, shape))
            return wrap(RowSparse.from_parts(values.array, ids, shape))

        return tape.linked(weight, wrap(self.weight), transposed)
