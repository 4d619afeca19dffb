"""Copies: plain ones, and those with another dtype or storage type."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from operators.tensor.common import (
    Data,
    Element,
    ResultType,
    fixed_type,
    shape_of_input,
    stays_sparse,
    written,
)
from opreg import Array, Input, Tensor, array_op, elementwise_op, per_input
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward, zero_gradient
from opreg.core.inference import Types, first_known, same_type_except
from opreg.core.params import Params
from opreg.storage import Dense, RowSparse, Spec, Storage, assign, checked_indices, sorted_ids

passed_on = per_input(lambda forward, grad: grad)
"""The gradient of an op that changes no value."""


@elementwise_op(aliases=("identity",), gradient=passed_on, infer_storage=stays_sparse)
def _copy(data: Element) -> Tensor:
    """A copy."""
    return data


@elementwise_op(aliases=("stop_gradient",), gradient=zero_gradient, infer_storage=stays_sparse)
def BlockGrad(data: Element) -> Tensor:
    """A copy, through which no gradient passes."""
    return data


_cast_back = per_input(lambda forward, grad: forward.ops._cast_like(grad, forward.data))


@array_op(aliases=("cast",), infer_type=fixed_type(), gradient=_cast_back)
def Cast(xp: Any, data: Data, *, dtype: ResultType, out: Array) -> Array:
    """A dense copy in another dtype. Floats become integers by truncation."""
    return written(out, data)


def _type_of_like(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    dtype = first_known([inputs[1], outputs[0]])
    return [None, dtype], [dtype]


def _assigned(xp: Any, data: Storage, *others: Any, out: Storage) -> Storage:
    assign(out, data)
    return out


@array_op(
    infer_type=_type_of_like,
    infer_storage=lambda params, stypes: stays_sparse(params, stypes[:1]),
    sparse=_assigned,
    gradient=_cast_back,
)
def _cast_like(
    xp: Any,
    data: Data,
    like: Annotated[Spec, Input(shape_only=True), "Gives the result's dtype."],
    *,
    out: Array,
) -> Array:
    """A copy in the dtype of another array of its shape."""
    return written(out, data)


def _cast_storage_rule(params: Params, stypes: Sequence[str]) -> list[str] | None:
    kinds = {stypes[0], params.stype}
    if kinds == {"row_sparse", "csr"}:
        raise OpregValueError(
            f"cast_storage: {stypes[0]} becomes {params.stype} only by way of default"
        )
    return None if kinds == {"default"} else [params.stype]


@array_op(infer_storage=_cast_storage_rule, sparse=_assigned, gradient=passed_on)
def cast_storage(
    xp: Any,
    data: Data,
    *,
    stype: Annotated[Literal["default", "row_sparse", "csr"], "The result's storage type."],
    out: Array,
) -> Array:
    """A copy in another storage type. Zeros, or rows of zeros, are left out of a sparse one."""
    return written(out, data)


def _retain_storage(params: Params, stypes: Sequence[str]) -> list[str]:
    if stypes[0] == "csr" or stypes[1] != "default":
        raise OpregValueError("_sparse_retain: data must be row_sparse or dense, and indices dense")
    return ["row_sparse"]


def _retain_gradient(forward: Forward, grad: Any) -> Any:
    return forward.ops._sparse_retain(grad, forward.indices)


@array_op(
    infer_shape=shape_of_input(0),
    infer_type=same_type_except(1),
    infer_storage=_retain_storage,
    gradient=per_input(_retain_gradient),
    on_storage=True,
)
def _sparse_retain(
    xp: Any, data: Data, indices: Annotated[Dense, "The rows to keep, in any order."]
) -> RowSparse:
    """A row_sparse array of just the listed rows. Those that data lacks are stored as zeros."""
    count = data.spec.shape[0]
    rows = sorted_ids.distinct(checked_indices(indices.array, count, "row"), count)
    if isinstance(data, RowSparse):
        return RowSparse(data.take(rows.array), rows, data.spec.shape)
    return RowSparse(sorted_ids.gather(data, rows.array), rows, data.spec.shape)
