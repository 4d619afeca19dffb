"""Draws from an array: its rows in a random order, or classes by their probabilities."""

import math
from typing import Annotated, Any

from operators.tensor.common import Data, Head, summed_at, wide
from operators.tensor.random import INT32, Kind, Size
from opreg import Array, Context, array_op, output_shape, per_input
from opreg.core.dtypes import FLOAT64, INT64, DType
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import (
    PartialShape,
    Shape,
    Shapes,
    Types,
    same_float_type,
    same_type_except,
)
from opreg.core.params import Params
from opreg.device.randomness import generator
from opreg.storage import checked_indices
from opreg.storage.exactness import exact_range

Probabilities = Annotated[Array, "Along the last axis, the probability of each class."]


@array_op(aliases=("shuffle",), gradient=None, random=True)
def _shuffle(xp: Any, data: Data, *, ctx: Context) -> Array:
    """The slices along the first axis, in a random order."""
    return data[xp.argsort(generator(ctx).random(len(data)))] if data.ndim else data


def _drawn_shape(params: Params, data: PartialShape) -> PartialShape:
    if not data or data[-1] == 0:
        raise OpregValueError("there are no classes to draw from")
    if (data[-1] or 1) - 1 > _highest_integer(params.dtype):
        raise OpregValueError(f"{params.dtype} cannot number {data[-1]} classes")
    return (*data[:-1], *params.shape) or (1,)


def _highest_integer(dtype: DType) -> float:
    if dtype.kind == "b":
        raise OpregTypeError("dtype must be a type of numbers, not bool")
    return exact_range(dtype)[1]


def _drawn_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    inputs, logarithms = same_float_type(params, inputs, outputs[1:])
    return inputs, [params.dtype, *logarithms]


def _likelihood_gradient(forward: Forward, of_classes: Any, of_logarithms: Any = None) -> Any:
    if forward.get_prob:
        return forward.ops._multinomial_backward(of_logarithms, forward.output, forward.data)
    return None


@array_op(
    aliases=("sample_multinomial",),
    outputs=lambda params: ("output0", "output1") if params.get_prob else ("output",),
    infer_shape=output_shape(_drawn_shape, partial=True),
    infer_type=_drawn_type,
    gradient=per_input(_likelihood_gradient),
    random=True,
)
def _sample_multinomial(
    xp: Any,
    data: Probabilities,
    *,
    shape: Annotated[Size, "The shape of the draws from each distribution."] = (),
    get_prob: Annotated[bool, "Also give the logarithm of each draw's probability."] = False,
    dtype: Kind = INT32,
    ctx: Context,
) -> list[Array]:
    """Classes, drawn in proportion to data. Only the logarithms have a gradient."""
    table = wide(data).reshape(-1, data.shape[-1])
    bounds, rows = table.cumsum(1, FLOAT64), xp.arange(len(table))[:, None]
    if not ((table >= 0).all() and ((bounds[:, -1] > 0) & xp.isfinite(bounds[:, -1])).all()):
        raise OpregValueError("probabilities must be finite and not negative, nor all zero")
    draws = generator(ctx).random((len(table), math.prod(shape))) * bounds[:, -1:]
    # Bisects all rows at once, for the first bound above each draw.
    low, high = xp.zeros(draws.shape, INT64), xp.full(draws.shape, table.shape[1] - 1)
    for _ in range(table.shape[1].bit_length()):
        middle = (low + high) // 2
        above = bounds[rows, middle] > draws
        low, high = xp.where(above, low, middle + 1), xp.where(above, middle, high)
    results = [high, xp.log(table[rows, high])] if get_prob else [high]
    return [each.reshape((*data.shape[:-1], *shape) or (1,)) for each in results]


def _backward_shape(params: Params, grad: Shape, classes: Shape, data: Shape) -> Shapes:
    if grad != classes or not data or grad[: len(data) - 1] != data[:-1]:
        raise OpregValueError(f"grad {grad} and classes {classes} are not draws from {data}")
    return [data]


@array_op(
    infer_shape=output_shape(_backward_shape),
    infer_type=same_type_except(1, floats=True),
    gradient=None,
)
def _multinomial_backward(
    xp: Any, grad: Head, classes: Annotated[Array, "What was drawn."], data: Probabilities
) -> Array:
    """The gradient of the logarithms that sample_multinomial gives."""
    rows, draws = math.prod(data.shape[:-1]), math.prod(classes.shape[data.ndim - 1 :])
    starts = xp.arange(rows).repeat(draws) * data.shape[-1]
    cells = starts + checked_indices(classes, data.shape[-1], "class")
    slopes = wide(grad).reshape(-1) / wide(data).reshape(-1)[cells]
    return summed_at(slopes, cells, data.size).reshape(data.shape)
