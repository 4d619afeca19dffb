"""Pools the table's rows for each bag of ids, without ever storing a row for each id."""

import array
import functools
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from operators.tensor.common import Head, Like, shape_of_input, wide, written
from operators.tensor.matrices import Factor, multiply
from opreg import Array, Input, Tensor, array_op, parsers, per_input
from opreg.core.dtypes import FLOAT32, INT64, DType, widened
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import Shape, Shapes, Types, common_shape, first_known, same_type_except
from opreg.core.params import Params
from opreg.device.context import CPU
from opreg.kernel import row_sum
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import Level
from opreg.kernel.program import Kernel, Launch, Operand, Reach, load
from opreg.kernel.rows import sum_rows
from opreg.storage import (
    SUMMED_SLICES,
    Csr,
    Dense,
    RowGroups,
    RowSlices,
    Storage,
    checked_indices,
    group_rows,
)
from opreg.storage.checks import checked_at_once
from opreg.storage.indices import bag_of_each, checked_bounds
from opreg.storage.slices import LookupGradient, slices_on_gpu

Ids = Annotated[Dense, "The row numbers of all bags, end to end."]
Offsets = Annotated[Dense, "Where each bag starts in data: from 0, never falling."]
Table = Annotated[Storage, "The table."]
SampleWeights = Annotated[
    Dense | None, Input(when=lambda params: params.weighted), "A factor for each id's row."
]
Mode = Annotated[Literal["sum", "mean"], "mean divides each sum by its bag's number of ids."]
Weighted = Annotated[bool, "Whether there are sample_weights. A fourth array implies it."]


class Bags(NamedTuple):
    """Bag i holds ids[bounds[i] : bounds[i + 1]]. An id may have a factor for its row."""

    xp: Any
    ids: Array
    bounds: Array
    factors: Dense | None = None
    mean: bool = False

    @classmethod
    def checked(
        cls, xp: Any, ids: Array, offsets: Array, factors: Dense | None, mode: str
    ) -> "Bags":
        """The bags of checked ids."""
        return cls(xp, ids, checked_bounds(offsets, len(ids)), factors, mode == "mean")

    def only(self, kept: Array) -> "Bags":
        """The bags with just those ids for which kept is true."""
        before = self.xp.concatenate([self.xp.zeros(1, INT64), kept.cumsum(dtype=INT64)])
        factors = self.factors and Dense.adopt(self.factors.array[kept])
        return self._replace(ids=self.ids[kept], bounds=before[self.bounds], factors=factors)

    def sizes(self) -> Array:
        return self.bounds[1:] - self.bounds[:-1]

    def bag_of_each(self) -> Array:
        return bag_of_each(self.xp, self.bounds, len(self.ids))

    def averaged(self, pooled: Dense) -> Dense:
        """A row for each bag, divided by the bag's size if the bags are means."""
        if not self.mean:
            return pooled
        sizes = self.xp.maximum(self.sizes(), 1).astype(widened(pooled.spec.dtype))
        means = wide(pooled.array) / sizes[:, None]
        return Dense.adopt(means.astype(pooled.spec.dtype, copy=False))

    def pool(self, weight: Storage, out: Dense) -> None:
        """Fills out with a row for each bag."""
        if isinstance(weight, Dense):
            ids, bounds = Dense(self.ids), Dense(self.bounds)
            sizes = Dense(self.sizes()) if self.mean else None
            groups = RowGroups(rows=bounds, order=ids, starts=bounds)  # A sum reads no `rows`.
            sum_rows(weight, groups, out, self.factors, sizes)
            return
        factors = self.factors.array if self.factors else self.xp.ones(len(self.ids), FLOAT32)
        shape = len(self.bounds) - 1, weight.spec.shape[0]
        matrix = Csr(factors.copy(), self.ids, self.bounds, shape)
        multiply(self.xp, Factor(matrix, 1), Factor(weight, 1), out)
        if self.mean:
            written(out.array, self.averaged(out).array)

    def table_gradient(self, grad: Dense, shape: Shape) -> RowSlices:
        """It borrows grad, unless the bags have factors or are means."""
        shares = self.averaged(grad)
        # Every id of a bag has the same slice, so the groups name bags rather than ids.
        if self.factors is None:
            groups = group_rows(self.ids, shape[0], self.bounds, padded=True)
            return RowSlices(shares, groups, shape, SUMMED_SLICES)
        if grad.spec.ctx is not CPU:
            own = LookupGradient(shares.array, self.ids, self.bounds, None, self.factors.array)
            return slices_on_gpu([(shape, [own])])[0]
        groups = group_rows(self.ids, shape[0])
        by_bag = groups._replace(order=Dense.adopt(self.bag_of_each()[groups.order.array]))
        sums = Dense.empty(shares.spec.but(shape=(groups.rows.spec.size, *shape[1:])))
        sum_rows(shares, by_bag, sums, Dense.adopt(self.factors.array[groups.order.array]))
        each = self.xp.arange(groups.starts.spec.size, dtype=INT64)
        singles = groups._replace(order=Dense(each[:-1]), starts=Dense(each))
        return RowSlices(sums, singles, shape, SUMMED_SLICES)

    def factor_gradient(self, grad: Dense, weight: Dense, out: Dense) -> None:
        """Fills out with a number for each id."""
        executable = executable_for(paired_dots_kernel(out.spec.dtype), out.spec.ctx)
        operands = self.averaged(grad), weight, out
        indexes = [Dense.adopt(self.bag_of_each()), Dense.adopt(self.ids)]
        Launch(executable, operands, array.array("d"), out.spec.size, weight.spec.width, indexes)()


def _bags_of(
    xp: Any, data: Dense, offsets: Dense, rows: int, factors: Dense | None, mode: str
) -> Bags:
    def bags() -> Bags:
        ids = checked_indices(data.array, rows, "id")
        return Bags.checked(xp, ids, offsets.array, factors, mode)

    return checked_at_once(bags)


def _infer_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    ids = common_shape([(None,), inputs[0], *inputs[3:]])
    bags: Any = common_shape([(None,), inputs[1], outputs[0] and outputs[0][:1]])
    table = params.input_dim, params.output_dim
    return [ids, bags, table, ids][: len(inputs)], [(*bags, params.output_dim)]


def _infer_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    dtype = first_known([*inputs[2:], *outputs, params.dtype])
    return same_type_except(0, 1, floats=True)(params, inputs, [dtype])


def _infer_storage(params: Params, stypes: Sequence[str]) -> list[str] | None:
    others = {*stypes[:2], *stypes[3:]}
    return ["default"] if stypes[2] == "row_sparse" and others == {"default"} else None


def _table_gradient(forward: Forward, grad: Any) -> Any:
    ops = forward.ops
    rows = ops._sum_slices(ops._bag_slices(grad, *forward.inputs, mode=forward.mode))
    return rows if forward.sparse_grad else ops.cast_storage(rows, stype="default")


def _factor_gradient(forward: Forward, grad: Any) -> Any:
    return forward.ops._bag_factors(grad, *forward.inputs[:3], mode=forward.mode)


@array_op(
    count_inputs=lambda count: {"weighted": True} if count == 4 else {},
    infer_shape=_infer_shape,
    infer_type=_infer_type,
    infer_storage=_infer_storage,
    gradient=per_input(None, None, _table_gradient, _factor_gradient),
    on_storage=True,
)
def EmbeddingBag(
    xp: Any,
    data: Ids,
    offsets: Offsets,
    weight: Table,
    sample_weights: SampleWeights,
    *,
    input_dim: Annotated[int, parsers.Int(1), "The number of rows."],
    output_dim: Annotated[int, parsers.Int(1), "The length of a row."],
    mode: Mode = "sum",
    weighted: Weighted = False,
    dtype: Annotated[DType, "The table's type, where nothing else tells it."] = FLOAT32,
    sparse_grad: Annotated[bool, "Make the table's gradient row_sparse."] = True,
    out: Dense,
) -> Dense:
    """The sum or mean of the table's rows for each bag of ids. An empty bag gives zeros."""
    _bags_of(xp, data, offsets, input_dim, sample_weights, mode).pool(weight, out)
    return out


def _bag_shapes(inputs: Shapes) -> Shapes:
    """What the backward ops know of (grad, data, offsets, weight, sample_weights)."""
    grad, table = inputs[0], inputs[3]
    if table is None or len(table) != 2:
        return [grad, *inputs[1:3], (None, None), *inputs[4:]]
    sizes = Params({"input_dim": table[0], "output_dim": table[1]})
    others, pooled = _infer_shape(sizes, inputs[1:], [grad])
    return [*pooled, *others]


def _slices_storage(params: Params, stypes: Sequence[str]) -> list[str]:
    if {*stypes[:3], *stypes[4:]} != {"default"}:
        raise OpregValueError("_bag_slices: only the table may be sparse")
    return [SUMMED_SLICES]


@array_op(
    count_inputs=lambda count: {"weighted": count == 5},
    infer_shape=lambda params, inputs, outs: shape_of_input(3)(params, _bag_shapes(inputs), outs),
    infer_type=same_type_except(1, 2, floats=True),
    infer_storage=_slices_storage,
    gradient=None,
    on_storage=True,
)
def _bag_slices(
    xp: Any,
    grad: Head,
    data: Ids,
    offsets: Offsets,
    weight: Like,
    sample_weights: SampleWeights,
    *,
    mode: Mode = "sum",
    weighted: Weighted = False,
) -> RowSlices:
    """The gradient of EmbeddingBag's table, as row slices."""
    bags = _bags_of(xp, data, offsets, weight.shape[0], sample_weights, mode)
    return bags.table_gradient(grad, weight.shape)


@functools.cache
def paired_dots_kernel(dtype: DType) -> Kernel:
    """The dot product of each pair of listed rows."""
    row = Operand(dtype, reach=Reach.INDEXED)
    total = row_sum(Tensor(load(0, row)) * Tensor(load(1, row)))
    operands = row, row, Operand(dtype, Level.ROW)
    return Kernel("paired_dots", operands, ((2, total.expression),), widened(dtype))


@array_op(
    infer_shape=lambda params, inputs, outs: shape_of_input(1)(params, _bag_shapes(inputs), outs),
    infer_type=same_type_except(1, 2, floats=True),
    gradient=None,
    on_storage=True,
)
def _bag_factors(
    xp: Any,
    grad: Head,
    data: Ids,
    offsets: Offsets,
    weight: Annotated[Dense, "The table."],
    *,
    mode: Mode = "sum",
    out: Dense,
) -> Dense:
    """The gradient of EmbeddingBag's sample_weights."""
    _bags_of(xp, data, offsets, weight.spec.shape[0], None, mode).factor_gradient(grad, weight, out)
    return out
