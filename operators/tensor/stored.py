"""Ops that look at what a sparse array stores, not only at its values."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from operators.tensor.arithmetic import IsInt, Left, Right, Scalar
from operators.tensor.casting import passed_on
from operators.tensor.common import (
    Data,
    Element,
    Head,
    Like,
    fixed_type,
    shape_of_input,
    stays_sparse,
    written,
)
from operators.tensor.reductions import Axes, Exclude, KeepDims, reduced, reduced_axes, result_shape
from operators.tensor.sums import totals
from opreg import Array, Tensor, array_op, elementwise_op, output_shape, per_input
from opreg.core.dtypes import INT64
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward, zero_gradient
from opreg.core.inference import PartialShape
from opreg.core.params import Params
from opreg.storage import Csr, Dense, RowSparse, Storage, assign


def _by_row(params: Params) -> bool:
    return params.axis == (1,) and params.keepdims and not params.exclude


def _square_sum_storage(params: Params, stypes: Sequence[str]) -> list[str] | None:
    if stypes[0] == "default":
        return None
    return ["row_sparse" if stypes[0] == "row_sparse" and _by_row(params) else "default"]


def _square_sum_gradient(forward: Forward, grad: Any) -> Any:
    return forward.ops._square_sum_backward(grad, forward.data, **forward.params)


@array_op(
    infer_shape=output_shape(result_shape, partial=True),
    infer_storage=_square_sum_storage,
    gradient=per_input(_square_sum_gradient),
    on_storage=True,
)
def _square_sum(
    xp: Any,
    data: Data,
    *,
    axis: Axes = None,
    keepdims: KeepDims = False,
    exclude: Exclude = False,
    out: Storage,
) -> Storage:
    """The sum of squares. With axis=1 and keepdims, row_sparse stays so, as its gradient does."""
    axes = reduced_axes(axis, exclude, len(data.spec.shape))
    if not isinstance(out, RowSparse):
        written(out.buffer(), totals(xp, data, axes, xp.square))
        return out
    sums = Dense.empty(data.values.spec.but(shape=(data.rows.spec.size, *out.spec.shape[1:])))
    written(sums.array, totals(xp, data.values, axes, xp.square))
    assign(out, RowSparse(sums, data.rows, out.spec.shape), take_over=True)
    return out


def _backward_shape(params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    (_, data), outputs = shape_of_input(1)(params, inputs, outputs)
    return [None if data is None else result_shape(params, data), data], outputs


def _backward_storage(params: Params, stypes: Sequence[str]) -> list[str] | None:
    return ["row_sparse"] if stypes[1] == "row_sparse" else None


@array_op(
    infer_shape=_backward_shape, infer_storage=_backward_storage, gradient=None, on_storage=True
)
def _square_sum_backward(
    xp: Any,
    grad: Head,
    data: Data,
    *,
    axis: Axes = None,
    keepdims: KeepDims = False,
    exclude: Exclude = False,
) -> Storage:
    """The gradient of _square_sum, in the rows that both data and grad store."""
    axes = reduced_axes(axis, exclude, len(data.spec.shape))
    kept = reduced(data.spec.shape, axes, keepdims=True)
    if not isinstance(data, RowSparse):
        return Dense.adopt(2 * data.buffer() * grad.buffer().reshape(kept))
    if isinstance(grad, RowSparse) and 0 not in axes:
        held, places = data.find(grad.rows.array)
        found = places >= 0
        rows, values = grad.rows.array[found], held.array[places[found]]
        factors = grad.values.array[found].reshape(len(rows), *kept[1:])
    else:
        rows, values = data.rows.array, data.values.array
        factors = grad.to_dense().reshape(kept)[slice(None) if 0 in axes else rows]
    return RowSparse(Dense.adopt(2 * values * factors), Dense.adopt(rows), data.spec.shape)


def _count_shape(params: Params, data: PartialShape) -> PartialShape:
    if len(data) != 2:
        raise OpregValueError("data must be a matrix")
    return reduced(data, reduced_axes(params.axis, False, 2), keepdims=False)


@array_op(
    infer_shape=output_shape(_count_shape, partial=True),
    infer_type=fixed_type(INT64),
    infer_storage=lambda params, stypes: ["default"] if stypes[0] == "csr" else None,
    gradient=zero_gradient,
    on_storage=True,
)
def _contrib_getnnz(
    xp: Any,
    data: Data,
    *,
    axis: Annotated[int | None, "1 counts in each row, and 0 in each column."] = None,
    out: Dense,
) -> Dense:
    """How many elements a csr matrix stores; of any other matrix, how many are not zero."""

    def counted(values: Array) -> Array:
        return (
            xp.ones(values.shape, INT64) if isinstance(data, Csr) else (values != 0).astype(INT64)
        )

    written(out.array, totals(xp, data, reduced_axes(axis, False, 2), counted))
    return out


def _on_stored(name: str, sign: str, rule: Callable[[Tensor, Any], Tensor]) -> None:
    @elementwise_op(
        name,
        doc=f"data {sign} scalar, but only where data stores a value.",
        gradient=passed_on,
        infer_storage=stays_sparse,
    )
    def function(data: Element, *, scalar: Scalar = 1.0, is_int: IsInt = True) -> Tensor:
        return rule(data, scalar)


_on_stored("_scatter_plus_scalar", "+", lambda data, scalar: data + scalar)
_on_stored("_scatter_minus_scalar", "-", lambda data, scalar: data - scalar)


def _stored_quotient(xp: Any, lhs: RowSparse, rhs: Storage) -> Storage:
    rows = lhs.rows.array
    values = lhs.values.array / (
        rhs.take(rows).array if isinstance(rhs, RowSparse) else rhs.to_dense()[rows]
    )
    return RowSparse(Dense.copy_of(values, lhs.spec.dtype), lhs.rows, lhs.spec.shape)


@array_op(
    infer_storage=lambda params, stypes: ["row_sparse"] if stypes[0] == "row_sparse" else None,
    sparse=_stored_quotient,
    gradient=per_input(
        lambda forward, grad: grad / forward.rhs,
        lambda forward, grad: -grad * (forward.output / forward.rhs),
    ),
)
def _scatter_elemwise_div(xp: Any, lhs: Left, rhs: Right, *, out: Array) -> Array:
    """lhs / rhs; for a row_sparse lhs, only in the rows that it stores."""
    return written(out, xp.true_divide(lhs, rhs))


@array_op(
    infer_storage=lambda params, stypes: None if set(stypes) == {"default"} else [stypes[1]],
    gradient=passed_on,
    on_storage=True,
)
def _identity_with_attr_like_rhs(xp: Any, lhs: Data, rhs: Like, *, out: Storage) -> Storage:
    """A copy of lhs in the storage type of rhs, whose shape and dtype it must have."""
    assign(out, lhs)
    return out
