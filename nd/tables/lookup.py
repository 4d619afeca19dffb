"""Reads rows by id, singly or pooled, and makes the gradient of that. Many tables take one call."""

import array
import functools
from collections.abc import Sequence

import numpy as np

from nd.tables.core import TableCore
from nd.tables.index import SparseGradient
from operators.layers.embedding_bag import Bags
from opreg import Array
from opreg.core.dtypes import INT64, DType, widened
from opreg.core.errors import OpregRuntimeError
from opreg.device.context import CPU, Context, activated, array_module, moved
from opreg.kernel.backends import executable_for, run_together
from opreg.kernel.program import Kernel, Launch, Operand, Reach, load
from opreg.kernel.rows import pooling_kernel
from opreg.storage import SUMMED_SLICES, Dense, RowGroups, RowSlices, RowSparse, Spec, group_rows
from opreg.storage.indices import Grouping, bag_of_each, checked_bounds, group_together

_NO_SCALARS = array.array("d")


class Lookup:
    """One call on one table, whose lock the caller holds from making it until it has been read."""

    __slots__ = (
        "_absent",
        "_copied",
        "_ids",
        "_listed",
        "_moves",
        "bags",
        "padding",
        "places",
        "table",
        "writing",
    )

    def __init__(
        self,
        table: TableCore,
        ids: Array,
        *,
        training: bool,
        writing: bool,
        offsets: Array | None = None,
        factors: Dense | None = None,
        mean: bool = False,
        padding: int | None = None,
    ) -> None:
        """Checks the ids and any offsets. In training, a keyed table admits the new ones.

        Only if `writing` do the rows catch up in place, as those must that will get a gradient.
        The id `padding` has no gradient, and is left out of bags.
        """
        table.check()
        index, self.table, self.writing, self._ids = table.index, table, writing, ids
        bounds = None if offsets is None else checked_bounds(offsets, ids.size)
        self.places = places = index.locate(ids, training=training, writing=writing)
        self._absent = index.lacks_some(places)
        if table.states and training:
            table.states.ahead_of_rows = False
        self.padding, self._copied, self._moves = padding, None, index.rows.moves
        self._listed = index.gradient_rows(places) if writing else None
        self.bags = None
        if bounds is not None:
            self.bags = Bags(array_module(index.rows.ctx), places, bounds, factors, mean)

    def __len__(self) -> int:
        """The number of rows in its result."""
        return len(self.places) if self.bags is None else len(self.bags.bounds) - 1

    @property
    def known(self) -> Array:
        """The places of the ids that have one."""
        return self.places[self.places >= 0] if self._absent else self.places

    def check_not_evicted(self) -> None:
        """Refuses it if a later lookup has given one of its rows to another id."""
        rows = self.table.index.rows
        if rows.moves != self._moves and self.table.index.grows:
            ids = moved(self._ids, CPU).reshape(-1)
            if (rows.locate(ids, add=False) != self.places).any():
                raise OpregRuntimeError("one call needs more ids than its table's capacity")

    def counted(self) -> Array | None:
        """Which ids count in a bag and have a gradient, or None if all do."""
        counted = self.places >= 0 if self._absent and self.table.index.grows else None
        if self.padding is not None:
            ids = moved(self._ids, self.table.index.rows.ctx).reshape(-1)
            counted = ids != self.padding if counted is None else counted & (ids != self.padding)
        return counted

    def source(self) -> tuple[Dense, Array]:
        """A matrix that has the ids' rows up to date, and the place of each there."""
        table, pending = self.table, None if self.writing else self.table.pending
        if not (pending or self._absent):
            return table.weight, self.places
        with table.guard:
            spec, xp = table.weight.spec, array_module(table.weight.spec.ctx)
            (distinct, inverse), pending = _distinct(known := self.known, spec), table.pending
            rows = pending.current(distinct).array if pending else table.weight.array[distinct]
        self._copied = distinct
        if not self._absent:
            return Dense(rows), inverse
        absent = self.places < 0
        others = xp.empty((len(absent) - len(known), spec.width), spec.dtype)
        ids = moved(self._ids, CPU).reshape(-1)[moved(absent, CPU)].astype(INT64)
        others[...] = table.index.absent_rows(ids)
        places = xp.cumsum(absent, dtype=INT64) + (len(rows) - 1)
        places[~absent] = inverse
        return Dense(xp.concatenate([rows, others])), places

    def reading(self, out: Dense, pitch: int = 1) -> Launch:
        """The launch that puts row i of the result in row i*pitch of out."""
        (source, places), counted = self.source(), self.counted()
        spec, count = source.spec, len(self)
        targets = [] if pitch == 1 else [_multiples(count, pitch, spec.ctx)]
        if self.bags is None:
            if counted is not None and self.writing:
                singles = Bags(
                    array_module(spec.ctx), self.places, _multiples(count + 1, 1, spec.ctx).array
                )
                self.bags = singles.only(counted)
            executable = executable_for(_gathering_kernel(spec.dtype, pitch > 1), spec.ctx)
            indexes = [Dense(places), *targets]
            return Launch(executable, (source, out), _NO_SCALARS, count, spec.width, indexes)
        bags = self.bags._replace(ids=places)
        if counted is not None:
            bags = bags.only(counted)
            self.bags = bags if places is self.places else self.bags.only(counted)
        bounds, sizes = Dense(bags.bounds), Dense(bags.sizes()) if bags.mean else None
        kernel = pooling_kernel(spec.dtype, bags.factors is not None, bags.mean, pitch > 1)
        operands = list(filter(None, [source, out, bags.factors, sizes]))
        groups = RowGroups(rows=bounds, order=Dense(bags.ids), starts=bounds)
        executable = executable_for(kernel, spec.ctx)
        return Launch(executable, operands, _NO_SCALARS, count, spec.width, targets, groups)

    def from_source(self, gradient: RowSparse) -> RowSparse:
        """The table's gradient, from that of the matrix that source() gave."""
        values, rows = gradient.values.array, gradient.rows.array
        if self._copied is not None:
            own = rows < len(self._copied)
            values, rows = values[own], self._copied[rows[own]]
        listed, shape = self._listed(rows) if self._listed else rows, self.table.weight.spec.shape
        if listed is gradient.rows.array:
            return RowSparse(gradient.values, gradient.rows, shape)
        return RowSparse.from_parts(values, listed, shape)

    def gradient_bags(self) -> Bags:
        """For each row of the result that has been read, the gradient's rows that it reaches."""
        ctx, bags = self.table.index.rows.ctx, self.bags
        if bags is None:
            bags = Bags(array_module(ctx), self.places, _multiples(len(self) + 1, 1, ctx).array)
        return bags._replace(ids=self._listed(bags.ids)) if self._listed else bags

    def _slices(self, grad: Dense, pitch: int) -> tuple[Dense, Grouping] | SparseGradient:
        """The slices of its gradient, and how to group them; or else the gradient itself."""
        spec, bags = self.table.weight.spec, self.bags
        if bags is None:
            rows = self._listed(self.places) if self._listed else self.places
            return grad, Grouping(rows, spec.shape[0], None, pitch)
        bags = self.gradient_bags()
        if bags.mean or bags.factors:
            grad, pitch = Dense.copy_of(grad.array[::pitch]) if pitch > 1 else grad, 1
            if bags.factors:
                return bags.table_gradient(grad, spec.shape)
        return bags.averaged(grad), Grouping(bags.ids, spec.shape[0], bags.bounds, pitch)


def gradients(
    lookups: Sequence[Lookup], grads: Sequence[tuple[Dense, int]]
) -> list[SparseGradient]:
    """Each table's. It may borrow its result's gradient, which lies as reading() put the result."""
    found = [lookup._slices(*grad) for lookup, grad in zip(lookups, grads, strict=True)]
    jobs = [each[1] for each in found if isinstance(each, tuple)]
    groups = iter(group_together(jobs, padded=True))
    return [
        RowSlices(each[0], next(groups), (each[1].limit, each[0].spec.width), SUMMED_SLICES)
        if isinstance(each, tuple)
        else each
        for each in found
    ]


def catch_up(lookups: Sequence[Lookup]) -> None:
    """Brings the rows of the writing lookups up to date. It comes before any is read."""
    wanted: dict[TableCore, list[Array]] = {}
    for lookup in lookups:
        table = lookup.table
        if table.states:
            table.index.rows.backing.before_read(lookup.known)
        if lookup.writing and table.pending:
            wanted.setdefault(table, []).append(lookup.known)
    steps = []
    for table, parts in wanted.items():
        rows = table.index.rows
        places = parts[0] if len(parts) == 1 else array_module(rows.ctx).concatenate(parts)
        rows.note_changes(places)
        if pending := table.pending:
            steps.append(pending.catching_up(Dense(places)))
    run_together(steps)


def _distinct(places: Array, weight: Spec) -> tuple[Array, Array]:
    """Places that cover these, and where each is among those. A GPU would wait to drop repeats."""
    if weight.ctx is not CPU:
        return places, _multiples(len(places), 1, weight.ctx).array
    groups, inverse = group_rows(places, weight.shape[0]), np.empty(len(places), INT64)
    inverse[groups.order.array] = bag_of_each(np, groups.starts.array, len(places))
    return groups.rows.array, inverse


@functools.lru_cache(maxsize=64)
def _multiples(count: int, pitch: int, ctx: Context) -> Dense:
    with activated(ctx):
        return Dense(array_module(ctx).arange(0, count * pitch, pitch, dtype=INT64))


@functools.cache
def _gathering_kernel(dtype: DType, scattered: bool) -> Kernel:
    source = Operand(dtype, reach=Reach.INDEXED)
    out = source if scattered else Operand(dtype)
    return Kernel("gather_rows", (source, out), ((1, load(0, source)),), widened(dtype))
