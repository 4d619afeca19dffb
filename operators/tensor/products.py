"""Matrix products."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from operators.tensor.common import Head, Like, shape_of_input, wide
from operators.tensor.matrices import Factor, matmul, planned_product
from opreg import Array, array_op, output_shape, per_input
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import Conflict, PartialShape, describe, merge_shapes, same_float_type
from opreg.core.params import Params
from opreg.rules.arrays import planned_op
from opreg.runtime.planned import Preparer, Slot
from opreg.storage import Storage

Left = Annotated[Array, "The left factor."]
Right = Annotated[Array, "The right factor."]
TransposeA = Annotated[bool, "Transpose lhs first."]
TransposeB = Annotated[bool, "Transpose rhs first."]
ResultStorage = Annotated[
    Literal["default", "row_sparse", "csr"] | None, "The result's storage type, if not the usual."
]


def _agreed(first: PartialShape, second: PartialShape, lhs: PartialShape, rhs: PartialShape) -> Any:
    try:
        return merge_shapes(first, second)
    except Conflict:
        raise OpregValueError(f"cannot multiply {describe(lhs)} by {describe(rhs)}") from None


def _dot_shape(params: Params, lhs: PartialShape, rhs: PartialShape) -> PartialShape:
    if not (lhs and rhs):
        raise OpregValueError("each factor needs at least one axis")
    rows, inner = (lhs[1:], lhs[:1]) if params.transpose_a else (lhs[:-1], lhs[-1:])
    columns, other = (rhs[:-1], rhs[-1:]) if params.transpose_b else (rhs[1:], rhs[:1])
    _agreed(inner, other, lhs, rhs)
    return (*rows, *columns) or (1,)


def _dot_storage(params: Params, stypes: Sequence[str]) -> list[str] | None:
    usual = None
    if stypes[0] == "csr" and stypes[1] != "csr":
        usual = "row_sparse" if params.transpose_a and not params.transpose_b else "default"
    elif tuple(stypes) == ("default", "csr"):
        usual = "default" if params.transpose_a else "csr"
    asked = None if params.forward_stype == "default" and not usual else params.forward_stype
    return [stype] if (stype := asked or usual) else None


def left_factor(lhs: Storage, transposed: bool, flatten: bool = False) -> Factor:
    return Factor(lhs, 1 if transposed or flatten else len(lhs.spec.shape) - 1, transposed)


def right_factor(rhs: Storage, transposed: bool) -> Factor:
    return Factor(rhs, len(rhs.spec.shape) - 1 if transposed else 1, transposed)


def product_gradient(side: str, grad: Any, lhs: Any, rhs: Any, flags: Mapping[str, Any]) -> Any:
    """The gradient of one factor of a product, whose transposes are given as in _dot_backward."""
    own, other = (lhs, rhs) if side == "lhs" else (rhs, lhs)
    return grad._apply("_dot_backward", other, own, side=side, **flags)


def _dot_gradient(forward: Forward, grad: Any) -> list[Any]:
    flags = {"transpose_a": forward.transpose_a, "transpose_b": forward.transpose_b}
    return [
        product_gradient(side, grad, *forward.inputs, flags) if needed else None  # type: ignore[call-arg]
        for side, needed in zip(("lhs", "rhs"), forward.needed, strict=True)
    ]


@planned_op(
    infer_shape=output_shape(_dot_shape, partial=True),
    infer_storage=_dot_storage,
    gradient=_dot_gradient,
)
def dot(
    xp: Any,
    lhs: Left,
    rhs: Right,
    *,
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    forward_stype: ResultStorage = None,
    out: Slot,
) -> Preparer:
    """Contracts the last axis of lhs with the first of rhs; a transpose picks the other end.

    csr times dense or row_sparse is dense, or row_sparse with transpose_a. Dense times csr is csr.
    With a csr lhs, the gradient of rhs is row_sparse.
    """
    return planned_product(xp, left_factor(lhs, transpose_a), right_factor(rhs, transpose_b), out)


def _backward_storage(params: Params, stypes: Sequence[str]) -> list[str] | None:
    if tuple(stypes[:2]) != ("default", "csr"):
        return None
    by_rows = params.side == "rhs" and not (params.transpose_a or params.transpose_b)
    return ["row_sparse" if by_rows else "default"]


def _backward_gradient(forward: Forward, head: Any) -> list[Any]:
    """The product is linear in each factor, so head can stand in for the one that it is like."""
    flags = {name: value for name, value in forward.params.items() if name != "side"}
    lhs, rhs = (head, forward.other) if forward.side == "lhs" else (forward.other, head)
    product = forward.ops.dot(
        lhs.flatten() if forward.flatten else lhs, rhs, forward.transpose_a, forward.transpose_b
    )
    other_side = "rhs" if forward.side == "lhs" else "lhs"
    return [product, product_gradient(other_side, forward.grad, lhs, rhs, flags), None]


@planned_op(
    infer_shape=shape_of_input(2),
    infer_storage=_backward_storage,
    gradient=_backward_gradient,
)
def _dot_backward(
    xp: Any,
    grad: Head,
    other: Annotated[Storage, "The other factor."],
    like: Like,
    *,
    side: Annotated[Literal["lhs", "rhs"], "The factor whose gradient this is."],
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    flatten: Annotated[bool, "Contract all axes of lhs but the first."] = False,
    out: Slot,
) -> Preparer:
    """The gradient of one factor of dot or FullyConnected."""
    lhs, rhs = (out, other) if side == "lhs" else (other, out)
    left, right = left_factor(lhs, transpose_a, flatten), right_factor(rhs, transpose_b)
    shape = (*lhs.spec.shape[:1], lhs.spec.width) if flatten else lhs.spec.shape
    expected = _dot_shape(
        Params({"transpose_a": transpose_a, "transpose_b": transpose_b}), shape, rhs.spec.shape
    )
    if grad.spec.shape != expected:
        raise OpregValueError(f"grad has shape {grad.spec.shape}, but the product has {expected}")
    head = Factor(grad, len(shape) - 1)
    first, second = (head, right.T) if side == "lhs" else (left.T, head)
    if (left if side == "lhs" else right).transposed:
        first, second = second.T, first.T
    return planned_product(xp, first, second, out)


def _batch_shape(params: Params, lhs: PartialShape, rhs: PartialShape) -> PartialShape:
    if min(len(lhs), len(rhs)) < 3:
        raise OpregValueError("each factor needs at least three axes")
    if params.forward_stype not in (None, "default"):
        raise OpregValueError("the result is always dense")
    return _stacked_shape(params, lhs, rhs)


def _stacked_shape(params: Params, lhs: PartialShape, rhs: PartialShape) -> PartialShape:
    if min(len(lhs), len(rhs)) < 2:
        raise OpregValueError("each factor needs at least two axes")
    rows, inner = lhs[:-3:-1] if params.transpose_a else lhs[-2:]
    other, columns = rhs[:-3:-1] if params.transpose_b else rhs[-2:]
    *batch, _ = _agreed((*lhs[:-2], inner), (*rhs[:-2], other), lhs, rhs)
    return (*batch, rows, columns)


def _stacked_product(forward: Forward, *operands: Any) -> Any:
    return forward.ops._linalg_gemm2(*operands, alpha=forward.params.get("alpha", 1.0))


def _stacked_lhs_gradient(forward: Forward, grad: Any) -> Any:
    if forward.transpose_a:
        return _stacked_product(forward, forward.inputs[1], grad, forward.transpose_b, True)
    return _stacked_product(forward, grad, forward.inputs[1], False, not forward.transpose_b)


def _stacked_rhs_gradient(forward: Forward, grad: Any) -> Any:
    if forward.transpose_b:
        return _stacked_product(forward, grad, forward.inputs[0], True, forward.transpose_a)
    return _stacked_product(forward, forward.inputs[0], grad, not forward.transpose_a, False)


_stacked_gradient = per_input(_stacked_lhs_gradient, _stacked_rhs_gradient)


@array_op(infer_shape=output_shape(_batch_shape, partial=True), gradient=_stacked_gradient)
def batch_dot(
    xp: Any,
    lhs: Left,
    rhs: Right,
    *,
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    forward_stype: ResultStorage = None,
    out: Array,
) -> Array:
    """Multiplies the matrices in the last two axes, pair by pair."""
    left = lhs.swapaxes(-1, -2) if transpose_a else lhs
    return matmul(xp, left, rhs.swapaxes(-1, -2) if transpose_b else rhs, out)


@array_op(
    aliases=("linalg_gemm2",),
    infer_shape=output_shape(_stacked_shape, partial=True),
    infer_type=same_float_type,
    gradient=_stacked_gradient,
)
def _linalg_gemm2(
    xp: Any,
    A: Left,
    B: Right,
    *,
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    alpha: Annotated[float, "Multiplies the product."] = 1.0,
    out: Array,
) -> Array:
    """alpha times the product of two matrices, or of each pair in the last two axes."""
    product = batch_dot(xp, A, B, transpose_a=transpose_a, transpose_b=transpose_b, out=out)
    return product if alpha == 1 else alpha * wide(product)
