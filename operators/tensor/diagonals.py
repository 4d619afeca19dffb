"""Reads diagonals, and makes matrices from them."""

from typing import Annotated, Any

from operators.tensor.common import Axis, Data, Head, Like, axes_in, shape_of_input
from opreg import Array, array_op, output_shape, per_input
from opreg.core.inference import Shape, Shapes
from opreg.core.params import Params

Offset = Annotated[int, "Which diagonal: 0 is the main one, and positive ones lie above it."]


def _diagonal_shape(params: Params, data: Shape) -> Shape:
    if len(data) == 1:
        return (data[0] + abs(params.k),) * 2
    axes = axes_in((params.axis1, params.axis2), len(data))
    length = min(data[axes[0]] + min(params.k, 0), data[axes[1]] - max(params.k, 0))
    return (*(size for at, size in enumerate(data) if at not in axes), max(length, 0))


def _fill(xp: Any, out: Array, values: Array, k: int, axes: tuple[int, int]) -> Array:
    places = xp.arange(values.shape[-1])
    out[...] = 0
    xp.moveaxis(out, axes, (-2, -1))[..., places - min(k, 0), places + max(k, 0)] = values
    return out


@array_op(
    infer_shape=output_shape(_diagonal_shape),
    gradient=per_input(lambda f, grad: f.ops._diag_backward(grad, f.data, **f.params)),
)
def diag(
    xp: Any, data: Data, *, k: Offset = 0, axis1: Axis = 0, axis2: Axis = 1, out: Array
) -> Array:
    """Puts a vector on a matrix's diagonal, or takes the diagonal of two axes of other data."""
    return _fill(xp, out, data, k, (0, 1)) if data.ndim == 1 else data.diagonal(k, axis1, axis2)


def _backward_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    (_, like), outputs = shape_of_input(1)(params, inputs, outputs)
    _, grad = output_shape(_diagonal_shape)(params, [like], [None])
    return [*grad, like], outputs


@array_op(
    infer_shape=_backward_shape,
    gradient=per_input(lambda forward, grad: grad.diag(**forward.params)),
)
def _diag_backward(
    xp: Any, grad: Head, like: Like, *, k: Offset = 0, axis1: Axis = 0, axis2: Axis = 1, out: Array
) -> Array:
    """The gradient of diag."""
    return grad.diagonal(k) if out.ndim == 1 else _fill(xp, out, grad, k, (axis1, axis2))
