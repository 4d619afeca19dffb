"""Looks rows up in a table."""

from typing import Annotated, Any

from opreg import Array, array_op, parsers, per_input
from opreg.core.dtypes import FLOAT32, DType
from opreg.core.gradient import Forward
from opreg.core.inference import Shapes, Types, first_known
from opreg.core.params import Params
from opreg.kernel.rows import gather_rows
from opreg.storage import Dense, RowSparse, checked_indices


def _infer_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    ids, out = inputs[0], outputs[0]
    weight = (params.input_dim, params.output_dim)
    return [out[:-1] if out else None, weight], [None if ids is None else (*ids, params.output_dim)]


def _infer_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    dtype = first_known([inputs[1], outputs[0], params.dtype])
    return [None, dtype], [dtype]


def _weight_gradient(forward: Forward, grad: Any) -> Any:
    ops = forward.ops
    rows = ops._sum_slices(ops._row_slices(forward.data, grad, forward.weight))
    sparse = forward.sparse_grad or forward.takes_rows(1)
    return rows if sparse else ops.cast_storage(rows, stype="default")


def _from_stored_rows(xp: Any, data: Dense, weight: RowSparse) -> Array:
    found = weight.take(checked_indices(data.array, weight.spec.shape[0], "id"))
    return found.array.reshape(*data.spec.shape, weight.spec.width)


@array_op(
    infer_shape=_infer_shape,
    infer_type=_infer_type,
    infer_storage=lambda _, s: ["default"] if tuple(s) == ("default", "row_sparse") else None,
    sparse=_from_stored_rows,
    gradient=per_input(None, _weight_gradient),
    on_storage=True,
)
def Embedding(
    xp: Any,
    data: Annotated[Dense, "Row numbers. float32 holds them exactly only up to 2**24."],
    weight: Annotated[Dense, "The table."],
    *,
    input_dim: Annotated[int, parsers.Int(1), "The number of rows."],
    output_dim: Annotated[int, parsers.Int(1), "The length of a row."],
    dtype: Annotated[DType, "The table's type, where nothing else tells it."] = FLOAT32,
    sparse_grad: Annotated[bool, "Make the table's gradient row_sparse."] = False,
    out: Dense,
) -> Dense:
    """The table's row for each id. An id out of range is an error, where MXNet clips it."""
    gather_rows(weight, Dense.adopt(checked_indices(data.array, input_dim, "id")), out)
    return out
