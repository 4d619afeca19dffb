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
from opreg.core.inference import Shapes, Types, common_shape, first_known, same_type_except
from opreg.core.params import Params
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
    empty,
    group_rows,
)

Ids = Annotated[Dense, "The row numbers of all bags, end to end."]
Offsets = Annotated[Dense, "Where each bag starts in data: from 0, never falling."]
Table = Annotated[Storage, "The table."]
SampleWeights = Annotated[
    Dense | None, Input(when=lambda params: params.weighted), "A factor for each id's row."
]
Mode = Annotated[Literal["sum", "mean"], "mean divides each sum by its bag's number of ids."]
Weighted = Annotated[bool, "Whether there are sample_weights. A fourth array implies it."]


class _Bags(NamedTuple):
    """Bag i holds ids[bounds[i] : bounds[i + 1]]."""

    xp: Any
    ids: Array
    bounds: Array

    @classmethod
    def checked(cls, xp: Any, data: Dense, offsets: Dense, rows: int) -> "_Bags":
        ids = checked_indices(data.array, rows, "id")
        starts = checked_indices(offsets.array, len(ids) + 1, "offset")
        bounds = xp.concatenate([starts, xp.full(1, len(ids), INT64)])
        if bounds[0] != 0 or (xp.diff(bounds) < 0).any():
            raise OpregValueError("offsets must start at 0 and never fall")
        return cls(xp, ids, bounds)

    def bag_of_each(self) -> Array:
        starting_here = self.xp.bincount(self.bounds, minlength=len(self.ids) + 1)
        return starting_here[:-1].cumsum() - 1

    def averaged(self, pooled: Array) -> Array:
        """A row for each bag, divided by the bag's size."""
        sizes = self.xp.maximum(self.xp.diff(self.bounds), 1).astype(widened(pooled.dtype))
        return (wide(pooled) / sizes[:, None]).astype(pooled.dtype, copy=False)

    def matrix(self, sample_weights: Dense | None, rows: int) -> Factor:
        """The matrix whose product with the table is the sums."""
        factors = sample_weights.array if sample_weights else self.xp.ones(len(self.ids), FLOAT32)
        return Factor(Csr(factors.copy(), self.ids, self.bounds, (len(self.bounds) - 1, rows)), 1)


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
    bags = _Bags.checked(xp, data, offsets, input_dim)
    if isinstance(weight, Dense) and not weighted and xp.diff(bags.bounds).all():
        parts = xp.arange(offsets.spec.size), bags.ids, bags.bounds
        sum_rows(weight, RowGroups(*map(Dense.adopt, parts)), out)
    else:
        multiply(xp, bags.matrix(sample_weights, input_dim), Factor(weight, 1), out)
    if mode == "mean":
        written(out.array, bags.averaged(out.array))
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
    rows = weight.shape[0]
    bags = _Bags.checked(xp, data, offsets, rows)
    shares = Dense.adopt(bags.averaged(grad.array)) if mode == "mean" else grad
    if weighted:
        sums: Any = empty(weight.but(stype="row_sparse"))
        multiply(xp, bags.matrix(sample_weights, rows).T, Factor(shares, 1), sums)
        return RowSlices.from_parts(sums.values, sums.rows.array, weight.shape)
    # Every id of a bag has the same slice, so the groups name bags rather than ids.
    groups = group_rows(bags.ids, rows)
    members = Dense.adopt(bags.bag_of_each()[groups.order.array])
    return RowSlices(shares, groups._replace(order=members), weight.shape, SUMMED_SLICES)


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
    rows, width = weight.spec.shape
    bags = _Bags.checked(xp, data, offsets, rows)
    shares = Dense.adopt(bags.averaged(grad.array)) if mode == "mean" else grad
    executable = executable_for(paired_dots_kernel(out.spec.dtype), out.spec.ctx)
    indexes = [Dense.adopt(bags.bag_of_each()), Dense.adopt(bags.ids)]
    Launch(executable, (shares, weight, out), array.array("d"), out.spec.size, width, indexes)()
    return out
