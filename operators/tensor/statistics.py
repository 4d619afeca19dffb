"""Running sums and moments."""

import math
from typing import Annotated, Any

from operators.tensor.common import Data, axis_in, fixed_type, wide, written
from operators.tensor.reductions import Axes, KeepDims, reduced, reduced_axes
from opreg import Array, array_op, output_shape, per_input
from opreg.core.dtypes import FLOAT64, DType, widened
from opreg.core.gradient import Forward
from opreg.core.inference import (
    PartialShape,
    Shapes,
    Types,
    same_float_type,
    same_shape,
    same_type,
    size_of,
)
from opreg.core.params import Params


def _cumsum_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    if params.axis is None:
        return inputs, [(None if inputs[0] is None else size_of(inputs[0]),)]
    if inputs[0] is not None:
        axis_in(params.axis, len(inputs[0]))
    return same_shape(params, inputs, outputs)


def _cumsum_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    return (same_type if params.dtype is None else fixed_type())(params, inputs, outputs)


def _cumsum_gradient(forward: Forward, grad: Any) -> Any:
    axis, ops = forward.axis or 0, forward.ops
    sums = ops.cumsum(grad.flip(axis=axis), axis=axis).flip(axis=axis)
    return ops._cast_like(sums.reshape_like(forward.a), forward.a)


@array_op(
    aliases=("_np_cumsum",),
    infer_shape=_cumsum_shape,
    infer_type=_cumsum_type,
    gradient=per_input(_cumsum_gradient),
)
def cumsum(
    xp: Any,
    a: Data,
    *,
    axis: Annotated[int | None, "The axis; by default the array is flattened."] = None,
    dtype: Annotated[DType | None, "The type of the result; by default that of a."] = None,
    out: Array,
) -> Array:
    """The running sums along an axis."""
    return written(out, xp.cumsum(wide(a), axis, widened(out.dtype)))


def _moments_shape(params: Params, data: PartialShape) -> PartialShape:
    return reduced(data, reduced_axes(params.axes, False, len(data)), params.keepdims)


def _moments_gradient(forward: Forward, of_mean: Any, of_variance: Any) -> Any:
    def spread(value: Any, average: bool) -> Any:
        options = {"axis": forward.axes, "keepdims": forward.keepdims, "average": average}
        return forward.ops._unreduce(value, forward.data, **options)

    centered = forward.data - spread(forward.output, False)
    return spread(of_mean, True) + 2 * centered * spread(of_variance, True)


@array_op(
    outputs=("output0", "output1"),
    infer_shape=output_shape(_moments_shape, partial=True),
    infer_type=same_float_type,
    gradient=per_input(_moments_gradient),
)
def moments(xp: Any, data: Data, *, axes: Axes = None, keepdims: KeepDims = False) -> list[Array]:
    """The mean and the variance along some axes. The variance divides by n, not n - 1."""
    over = reduced_axes(axes, False, data.ndim)
    count, shape = math.prod(data.shape[axis] for axis in over), reduced(data.shape, over, keepdims)
    mean = wide(data).sum(over, FLOAT64, keepdims=True) / count
    variance = xp.square(wide(data) - mean).sum(over) / count
    return [mean.reshape(shape), variance.reshape(shape)]
