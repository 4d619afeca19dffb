"""Reductions along axes. As in MXNet, reducing every axis leaves the shape (1,)."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from operators.tensor.common import (
    Data,
    Head,
    IndexType,
    Like,
    axes_in,
    dense_result,
    exact_indices,
    fixed_type,
    shape_of_input,
    wide,
    written,
)
from operators.tensor.sums import SHORT, planned_sums, totals
from opreg import Array, Tensor, array_op, get_op, output_shape, parsers, per_input
from opreg.core.dtypes import FLOAT32, DType, is_float
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward, zero_gradient
from opreg.core.inference import PartialShape, Shape, Shapes, Types, describe, same_float_type
from opreg.core.params import Params
from opreg.kernel import row_max
from opreg.rules.arrays import planned_op
from opreg.rules.sweep import Formula, planned_fill
from opreg.runtime.compute import Call
from opreg.runtime.planned import Preparer, Slot, when_run
from opreg.storage import Dense, Spec

Axes = Annotated[tuple[int, ...] | None, "The axes to reduce; by default all."]
KeepDims = Annotated[bool, "Keep the reduced axes, with size 1."]
Exclude = Annotated[bool, "Reduce the axes that are not listed instead."]

_SHORT_ROW = 512

Reducer = Callable[[Any, Spec, tuple[int, ...], Spec], Preparer]
"""Plans a reduction, given (xp, data, axes, out)."""


def reduced_axes(axis: Sequence[int] | int | None, exclude: bool, rank: int) -> tuple[int, ...]:
    listed = axes_in([axis] if isinstance(axis, int) else axis or (), rank)
    return tuple(at for at in range(rank) if not listed or (at in listed) != exclude)


def reduced(shape: PartialShape, axes: Sequence[int], keepdims: bool) -> PartialShape:
    if keepdims:
        return tuple(1 if at in axes else size for at, size in enumerate(shape))
    return tuple(size for at, size in enumerate(shape) if at not in axes) or (1,)


def result_shape(params: Params, data: PartialShape) -> PartialShape:
    axes = reduced_axes(params.axis, params.get("exclude", False), len(data))
    return reduced(data, axes, params.keepdims)


def _extreme_shape(params: Params, data: PartialShape) -> PartialShape:
    axes = reduced_axes(params.axis, params.get("exclude", False), len(data))
    if any(data[axis] == 0 for axis in axes):
        raise OpregValueError(f"an empty axis of {describe(data)} has no extreme")
    return result_shape(params, data)


def _options(forward: Forward) -> dict[str, Any]:
    params = forward.params
    return {
        "axis": params.axis,
        "keepdims": params.keepdims,
        "exclude": params.get("exclude", False),
    }


def _spread(forward: Forward, value: Any, average: bool = False) -> Any:
    """A value of the output's shape, repeated along the reduced axes."""
    return forward.ops._unreduce(value, forward.data, average=average, **_options(forward))


def _kept(shape: Shape, axis: Sequence[int] | None, exclude: bool) -> Shape:
    axes = reduced_axes(axis, exclude, len(shape))
    return tuple(1 if at in axes else size for at, size in enumerate(shape))


def _share(grad: Tensor, count: Tensor) -> Tensor:
    return grad / count


def _unreduce_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    (_, like), outputs = shape_of_input(1)(params, inputs, outputs)
    return [None if like is None else result_shape(params, like), like], outputs


def _reduce_again(forward: Forward, grad: Any) -> Any:
    return (forward.ops.mean if forward.average else forward.ops.sum)(grad, **_options(forward))


@planned_op(infer_shape=_unreduce_shape, gradient=per_input(_reduce_again))
def _unreduce(
    xp: Any,
    grad: Head,
    like: Like,
    *,
    axis: Axes = None,
    keepdims: KeepDims = False,
    exclude: Exclude = False,
    average: Annotated[bool, "Divide by the number of repeats."] = False,
    out: Slot,
) -> Preparer:
    """The gradient of sum or mean: repeats grad along the axes that were reduced."""
    count = out.spec.size // max(grad.spec.size, 1) if average else 1
    return planned_fill(out, _share, [grad], [count], [_kept(out.spec.shape, axis, exclude)])


def _unreduce_formula(call: Call) -> Formula:
    params, (grad, like) = call.params, call.inputs
    kept, count = _kept(like.shape, params.axis, params.exclude), like.size // max(grad.size, 1)

    def trace(values: Sequence[Tensor], first_scalar: int = 0) -> Tensor:
        return values[0] / count if params.average else values[0]

    return Formula(trace, [kept], like.shape, repeats=True)


def _sum_formula(call: Call) -> Formula | None:
    shape = call.inputs[0].shape
    axes = reduced_axes(call.params.axis, call.params.exclude, len(shape))
    if axes and axes[0] == len(shape) - len(axes) and math.prod(shape[axes[0] :]) <= SHORT:
        return Formula(lambda values, first_scalar=0: values[0], [shape], shape, summed=len(axes))
    return None


def _reduction(
    name: str, doc: str, reducer: Reducer, slope: Callable[[Forward, Any], Any], **fields: Any
) -> None:
    def function(
        xp: Any,
        data: Data,
        *,
        axis: Axes = None,
        keepdims: KeepDims = False,
        exclude: Exclude = False,
        out: Slot,
    ) -> Preparer:
        return reducer(xp, data.spec, reduced_axes(axis, exclude, len(data.spec.shape)), out.spec)

    fields.setdefault("infer_shape", output_shape(result_shape, partial=True))
    planned_op(name, doc=doc, gradient=per_input(slope), **fields)(function)


def _sum(xp: Any, data: Spec, axes: tuple[int, ...], out: Spec) -> Preparer:
    return planned_sums(xp, data, axes, out, 1)


def _mean(xp: Any, data: Spec, axes: tuple[int, ...], out: Spec) -> Preparer:
    return planned_sums(xp, data, axes, out, math.prod(data.shape[axis] for axis in axes))


def _library(name: str) -> Reducer:
    def reducer(xp: Any, data: Spec, axes: tuple[int, ...], out: Spec) -> Preparer:
        def reduce(own: Sequence[Dense]) -> None:
            written(own[1].array, getattr(xp, name)(wide(own[0].array), axis=axes))

        return when_run(reduce, out.ctx)

    return reducer


def _row_min(x: Tensor) -> Tensor:
    return -row_max(-x)


def _extreme_of(name: str) -> Reducer:
    """NumPy is slow along short rows, so those take a kernel."""
    rule, library = row_max if name == "max" else _row_min, _library(name)

    def reducer(xp: Any, data: Spec, axes: tuple[int, ...], out: Spec) -> Preparer:
        rank, rows = len(data.shape), (out.size, math.prod(data.shape[axis] for axis in axes))
        trailing = axes == tuple(range(rank - len(axes), rank))
        if trailing and is_float(data.dtype) and rows[1] <= _SHORT_ROW:
            return planned_fill(Slot(out, 1), rule, [Slot(data, 0)], (), [rows], rows)
        return library(xp, data, axes, out)

    return reducer


def _extreme_gradient(forward: Forward, grad: Any) -> Any:
    return _spread(forward, grad) * (forward.data == _spread(forward, forward.output))


def _product_gradient(forward: Forward, grad: Any, factors: Any = None) -> Any:
    """The product of all other factors, found without dividing by a zero."""
    factors = forward.data if factors is None else factors
    options, is_zero = _options(forward), factors == 0
    nonzero = factors + is_zero
    no_other_zero = _spread(forward, is_zero.sum(**options)) == is_zero
    return _spread(forward, grad * nonzero.prod(**options)) / nonzero * no_other_zero


def _nanprod_gradient(forward: Forward, grad: Any) -> Any:
    data = forward.data
    is_number = data == data
    factors = forward.ops.where(is_number, data, data.ones_like())
    return _product_gradient(forward, grad, factors) * is_number


_reduction("sum", "The sum.", _sum, _spread, aliases=("sum_axis",), infer_storage=dense_result)
_reduction(
    "mean",
    "The mean. That of integers is truncated.",
    _mean,
    lambda forward, grad: _spread(forward, grad, average=True),
    infer_storage=dense_result,
)
_reduction("prod", "The product.", _library("prod"), _product_gradient)
_reduction(
    "nansum",
    "The sum, with NaN counted as 0.",
    _library("nansum"),
    lambda forward, grad: _spread(forward, grad) * (forward.data == forward.data),
)
_reduction("nanprod", "The product, with NaN counted as 1.", _library("nanprod"), _nanprod_gradient)

FORMULAS = {get_op("_unreduce"): _unreduce_formula, get_op("sum"): _sum_formula}
"""How a graph can fuse these ops with elementwise ones."""


def _indices(out: Array, found: Array, data: Array) -> Array:
    return written(out, exact_indices(found, out.dtype, data.size // max(out.size, 1)))


def _extreme(name: str, adjective: str) -> None:
    shapes = output_shape(_extreme_shape, partial=True)
    doc = f"The {adjective} element. Each element that ties gets the whole gradient."
    aliases = (f"{name}_axis",)
    _reduction(name, doc, _extreme_of(name), _extreme_gradient, aliases=aliases, infer_shape=shapes)

    @array_op(
        f"arg{name}",
        doc=f"The index of the first {adjective} element.",
        infer_shape=shapes,
        infer_type=fixed_type(),
        gradient=zero_gradient,
    )
    def index(
        xp: Any,
        data: Data,
        *,
        axis: Annotated[int | None, "The axis; by default the array is flattened."] = None,
        keepdims: KeepDims = False,
        dtype: IndexType = FLOAT32,
        out: Array,
    ) -> Array:
        return _indices(out, getattr(wide(data), f"arg{name}")(axis), data)


_extreme("max", "largest")
_extreme("min", "smallest")


def _channel_shape(params: Params, data: PartialShape) -> PartialShape:
    return _extreme_shape(Params({"axis": 1, "keepdims": False}), data)


@array_op(infer_shape=output_shape(_channel_shape, partial=True), gradient=zero_gradient)
def argmax_channel(xp: Any, data: Data, *, out: Array) -> Array:
    """The index of the first largest element along axis 1, in the dtype of data."""
    return _indices(out, wide(data).argmax(1), data)


def _norm_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    if params.out_dtype is None:
        return same_float_type(params, inputs, outputs)
    return inputs, [params.out_dtype]


def _norm_gradient(forward: Forward, grad: Any) -> Any:
    if forward.ord == 2:
        grad = grad / (forward.output + (forward.output == 0))
    if forward.out_dtype is not None:
        grad = forward.ops._cast_like(grad, forward.data.sum(**_options(forward)))
    return _spread(forward, grad) * (forward.data if forward.ord == 2 else forward.data.sign())


@array_op(
    infer_shape=output_shape(result_shape, partial=True),
    infer_type=_norm_type,
    infer_storage=dense_result,
    gradient=per_input(_norm_gradient),
    on_storage=True,
)
def norm(
    xp: Any,
    data: Data,
    *,
    ord: Annotated[int, parsers.Int(1, 2), "1 sums absolute values; 2 is Euclid's norm."] = 2,
    axis: Axes = None,
    out_dtype: Annotated[DType | None, "The type of the result; by default that of data."] = None,
    keepdims: KeepDims = False,
    out: Dense,
) -> Dense:
    """The norm of the elements along some axes. Where it is 0, so is its gradient."""
    axes = reduced_axes(axis, False, len(data.spec.shape))
    # Squares overflow float32 long before their root does.
    sums = totals(xp, data, axes, lambda x: xp.abs(x) if ord == 1 else xp.square(x, dtype="f8"))
    written(out.array, sums if ord == 1 else xp.sqrt(sums))
    return out
