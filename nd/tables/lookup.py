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
from opreg.device.context import CPU, Context, activated, array_module, context_of, moved
from opreg.device.memory import address_of
from opreg.kernel.backends import backend, executable_for, run_together
from opreg.kernel.program import Kernel, Launch, Operand, Reach, load
from opreg.kernel.rows import pooling_kernel
from opreg.storage import SUMMED_SLICES, Dense, RowGroups, RowSlices, RowSparse, Spec, group_rows
from opreg.storage.indices import Grouping, bag_of_each, checked_bounds, group_together
from opreg.storage.slices import LookupGradient, slices_on_gpu

_NO_SCALARS = array.array("d")


class Lookup:
    """One call on one table, whose lock the caller holds from making it until it has been read."""

    __slots__ = (
        "_absent",
        "_copied",
        "_ids",
        "_listed",
        "_masked",
        "_moves",
        "_sizes",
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
        offsets: Array | int | None = None,
        factors: Dense | None = None,
        mean: bool = False,
        padding: int | None = None,
    ) -> None:
        """Checks the ids and any offsets. In training, a keyed table admits the new ones.

        Only if `writing` do the rows catch up in place, as those must that will get a gradient.
        The id `padding` has no gradient, and is left out of bags. In place of offsets, a number
        says that every bag has so many ids. The factors are borrowed until it has been read.
        """
        table.check()
        index, self.table, self.writing, self._ids = table.index, table, writing, ids
        if isinstance(offsets, int):
            bounds = _multiples(ids.size // offsets + 1, offsets, index.rows.ctx).array
        else:
            bounds = None if offsets is None else checked_bounds(offsets, ids.size)
        self.places = places = index.locate(ids, training=training, writing=writing)
        self._absent = index.lacks_some(places)
        if table.states and training:
            table.states.ahead_of_rows = False
        self.padding, self._copied, self._moves = padding, None, index.rows.moves
        self._listed = index.gradient_rows(places) if writing else None
        self.bags, self._masked = None, False
        self._sizes: Dense | None = None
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

    def _reading(self, out: Dense, pitch: int, earlier: list[object]) -> Launch:
        """The launch that puts row i of the result in row i*pitch of out.

        On a GPU, it adds the tasks that must run before that to `earlier`.
        """
        source, places = self.source()
        spec, count = source.spec, len(self)
        targets = [] if pitch == 1 else [_multiples(count, pitch, spec.ctx)]
        if self.bags is None:
            if self.writing and (self.padding is not None or self._absent):
                bounds = _multiples(count + 1, 1, spec.ctx).array
                self.bags = Bags(array_module(spec.ctx), self.places, bounds)
                self._leave_out(self.bags, places, earlier)
            executable = executable_for(_gathering_kernel(spec.dtype, pitch > 1), spec.ctx)
            indexes = [_index(places), *targets]
            return Launch(executable, (source, out), _NO_SCALARS, count, spec.width, indexes)
        if self.writing and self.bags.factors:  # Their owner may write them before backward().
            self.bags = self.bags._replace(factors=_copy_of(self.bags.factors, earlier))
        bags = self._leave_out(self.bags, places, earlier)
        bounds = _index(bags.bounds)
        kernel = pooling_kernel(spec.dtype, bags.factors is not None, bags.mean, pitch > 1)
        operands = list(filter(None, [source, out, bags.factors, self._sizes]))
        groups = RowGroups(rows=bounds, order=_index(bags.ids), starts=bounds)
        executable = executable_for(kernel, spec.ctx)
        return Launch(executable, operands, _NO_SCALARS, count, spec.width, targets, groups)

    def _leave_out(self, own: Bags, places: Array, earlier: list[object]) -> Bags:
        """Takes the ids that do not count out of its bags. Gives those with the source's places.

        A GPU would wait to drop them, so there they become -1, which kernels pass over.
        """
        bags, sizes = own._replace(ids=places), None
        if self.table.states or self.table.index.rows.ctx is CPU:
            if (counted := self.counted()) is not None:
                bags = bags.only(counted)
                self.bags = bags if places is self.places else own.only(counted)
            sizes = bags.sizes() if bags.mean else None
        elif bags.mean or self.padding is not None:
            counting = backend("cuda").routines.counting
            masked, sizes, task = counting(self.places, places, bags.bounds, self.padding)
            earlier.append(task)
            self.bags = bags = bags._replace(ids=masked)
            self._masked = self.padding is not None
        self._sizes = Dense(sizes) if bags.mean else None
        return bags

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
        if self._masked:
            bags = bags.only(bags.ids >= 0)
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

    def _on_gpu(self, grad: Array) -> LookupGradient:
        ids = self.places if self.bags is None else self.bags.ids
        ids = self._listed(ids) if self._listed else ids
        if self.bags is None:
            return LookupGradient(grad, ids)
        sizes, factors = (each and each.array for each in (self._sizes, self.bags.factors))
        return LookupGradient(grad, ids, self.bags.bounds, sizes, factors)


def read_rows(lookups: Sequence[Lookup], outs: Sequence[tuple[Dense, int]]) -> None:
    """Puts row i of each one's result in row i*pitch of a matrix. Each comes with that pitch."""
    earlier: list[object] = []
    launches = [each._reading(*out, earlier) for each, out in zip(lookups, outs, strict=True)]
    if earlier:
        backend("cuda").routines.run(earlier)
    run_together(launches)


def _copy_of(factors: Dense, earlier: list[object]) -> Dense:
    if factors.spec.ctx is CPU:
        return Dense.copy_of(factors.array)
    copy = Dense.empty(factors.spec)
    earlier.append(backend("cuda").routines.copying(factors.array[:, None], copy.array))
    return copy


def gradients_on_gpu(
    lookups: Sequence[Lookup], grads: Sequence[Array]
) -> dict[TableCore, SparseGradient]:
    """One for each table, from the results' gradients. Those may have any strides, and are copied.

    Adding up the gradients of a table's lookups afterwards would wait for each.
    """
    parts: dict[TableCore, list[LookupGradient]] = {}
    for lookup, grad in zip(lookups, grads, strict=True):
        parts.setdefault(lookup.table, []).append(lookup._on_gpu(grad))
    found = slices_on_gpu([(table.weight.spec.shape, own) for table, own in parts.items()])
    return dict(zip(parts, found, strict=True))


def gradients(
    lookups: Sequence[Lookup], grads: Sequence[tuple[Dense, int]]
) -> list[SparseGradient]:
    """Each table's. It may borrow its result's gradient, which lies as the result did."""
    found = [lookup._slices(*grad) for lookup, grad in zip(lookups, grads, strict=True)]
    jobs = [each[1] for each in found if isinstance(each, tuple)]
    groups = iter(group_together(jobs))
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
        if len(parts) > 1 and rows.ctx is CPU:  # A GPU's teams claim a row before they write it.
            parts = [np.concatenate(parts)]
        for places in parts:
            rows.note_changes(places)
            if pending := table.pending:
                steps.append(pending.catching_up(_index(places)))
    run_together(steps)


def _index(checked: Array) -> Dense:
    """Checked indices are plain, and finding that out again shows in a small lookup's time."""
    return Dense.at(checked, address_of(checked), context_of(checked))


def _distinct(places: Array, weight: Spec) -> tuple[Array, Array]:
    """Places that cover these, and where each is among those. A GPU would wait to drop repeats."""
    if weight.ctx is not CPU:
        return places, _multiples(len(places), 1, weight.ctx).array
    groups, inverse = group_rows(places, weight.shape[0]), np.empty(len(places), INT64)
    inverse[groups.order.array] = bag_of_each(np, groups.starts.array, len(places))
    return groups.rows.array, inverse


@functools.lru_cache(maxsize=64)
def _multiples(count: int, pitch: int, ctx: Context) -> Dense:
    """Batches of like sizes share an array, so that a GPU need not fill one for each."""
    return Dense(_many_multiples(1 << count.bit_length(), pitch, ctx)[:count])


@functools.lru_cache(maxsize=64)
def _many_multiples(count: int, pitch: int, ctx: Context) -> Array:
    with activated(ctx):
        return array_module(ctx).arange(0, count * pitch, pitch, dtype=INT64)


@functools.cache
def _gathering_kernel(dtype: DType, scattered: bool) -> Kernel:
    source = Operand(dtype, reach=Reach.INDEXED)
    out = source if scattered else Operand(dtype)
    return Kernel("gather_rows", (source, out), ((1, load(0, source)),), widened(dtype))
