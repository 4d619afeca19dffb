"""Draws arrays from the device's stream of random numbers."""

from typing import Annotated, Any

import numpy as np

from operators.tensor.common import Declaration
from opreg import Array, Context, array_op, output_shape, parsers
from opreg.core.dtypes import FLOAT32, INT64, DType, is_float, widened
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.inference import Shape
from opreg.core.params import Params
from opreg.device.randomness import generator

Real = Annotated[float, parsers.Float(finite=True)]
Size = Annotated[Shape, parsers.Tuple(parsers.Int(0)), "The shape of the result."]
Kind = Annotated[DType, "The type of the result."]
INT32 = np.dtype("int32")


def _sampler(check: Any, *aliases: str) -> Declaration:
    return array_op(
        aliases=aliases,
        check=check,
        infer_shape=output_shape(lambda params: params.shape),
        infer_type=lambda params, inputs, outputs: ([], [params.dtype]),
        gradient=None,
        random=True,
    )


def _check_floats(params: Params) -> None:
    if not is_float(params.dtype):
        raise OpregTypeError(f"dtype must be a float, not {params.dtype}; see randint")
    if params.get("low", 0) > params.get("high", 0):
        raise OpregValueError(f"low is {params.low}, which is above high, {params.high}")


def _check_integers(params: Params) -> None:
    if params.dtype.kind not in "iu":
        raise OpregTypeError(f"dtype must be an integer type, not {params.dtype}")
    limits = np.iinfo(params.dtype)
    if not limits.min <= params.low < params.high <= limits.max + 1:
        raise OpregValueError(f"[{params.low}, {params.high}) is no range of {params.dtype}")


@_sampler(_check_floats, "uniform", "random_uniform")
def _random_uniform(
    xp: Any,
    *,
    low: Annotated[Real, "The lowest value."] = 0.0,
    high: Annotated[Real, "The bound that values stay below."] = 1.0,
    shape: Size = (1,),
    dtype: Kind = FLOAT32,
    ctx: Context,
) -> Array:
    """Values spread evenly over [low, high)."""
    shares = generator(ctx).random(shape, dtype=widened(dtype))
    values = xp.asarray(shares * (high - low) + low).astype(dtype, copy=False)
    # Rounding can reach high itself, as one float16 in 4,096 would.
    return xp.minimum(values, np.nextafter(dtype.type(high), dtype.type(low)))


@_sampler(_check_floats, "normal", "random_normal")
def _random_normal(
    xp: Any,
    *,
    loc: Annotated[Real, "The mean."] = 0.0,
    scale: Annotated[float, parsers.Float(0, finite=True), "The standard deviation."] = 1.0,
    shape: Size = (1,),
    dtype: Kind = FLOAT32,
    ctx: Context,
) -> Array:
    """Values from a normal distribution."""
    values = xp.asarray(generator(ctx).standard_normal(shape, dtype=widened(dtype)))
    values *= scale
    values += loc
    return values


@_sampler(_check_integers, "random_randint")
def _random_randint(
    xp: Any,
    *,
    low: Annotated[int, "The lowest value."],
    high: Annotated[int, "One more than the highest value."],
    shape: Size = (1,),
    dtype: Kind = INT32,
    ctx: Context,
) -> Array:
    """Integers spread evenly over [low, high)."""
    return xp.asarray(generator(ctx).integers(low, high, shape, dtype=INT64))


Positive = Annotated[float, parsers.Float(1e-300, finite=True)]


@_sampler(_check_floats, "random_exponential")
def _random_exponential(
    xp: Any,
    *,
    lam: Annotated[Positive, "The rate, which is 1 over the mean."] = 1.0,
    shape: Size = (1,),
    dtype: Kind = FLOAT32,
    ctx: Context,
) -> Array:
    """Values from an exponential distribution."""
    return xp.asarray(generator(ctx).exponential(1 / lam, shape))


@_sampler(_check_floats, "random_gamma")
def _random_gamma(
    xp: Any,
    *,
    alpha: Annotated[Positive, "The distribution's shape."] = 1.0,
    beta: Annotated[Positive, "Its scale: the mean is alpha * beta."] = 1.0,
    shape: Size = (1,),
    dtype: Kind = FLOAT32,
    ctx: Context,
) -> Array:
    """Values from a gamma distribution."""
    return xp.asarray(generator(ctx).gamma(alpha, beta, shape))


@_sampler(_check_floats, "random_poisson")
def _random_poisson(
    xp: Any,
    *,
    lam: Annotated[float, parsers.Float(0, 1e18), "The mean."] = 1.0,
    shape: Size = (1,),
    dtype: Kind = FLOAT32,
    ctx: Context,
) -> Array:
    """Counts from a Poisson distribution, as floats."""
    return xp.asarray(generator(ctx).poisson(lam, shape))
