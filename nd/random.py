"""Random arrays. Each device has one stream, which ops such as Dropout draw from too."""

from typing import Any

from nd.arrays.creation import checked_shape
from nd.arrays.handle import storage_of
from nd.ndarray import NDArray
from nd.runtime.invoke import call
from opreg.core import parsers
from opreg.core.errors import OpregValueError
from opreg.device.context import Context, as_context
from opreg.device.randomness import reseed

__all__ = [
    "exponential",
    "gamma",
    "multinomial",
    "normal",
    "normal_like",
    "poisson",
    "randint",
    "randn",
    "seed",
    "shuffle",
    "uniform",
    "uniform_like",
]


def seed(seed_state: int, ctx: Context | str = "all") -> None:
    """Restarts the stream of one device, or of all. NumPy's own streams are left alone."""
    reseed(parsers.Int()(seed_state) % 2**64, None if ctx == "all" else as_context(ctx))


def uniform(
    low: float | NDArray = 0.0,
    high: float | NDArray = 1.0,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Values spread evenly over [low, high); float32 by default.

    If the bounds are arrays, each pair of them gets draws of the given shape.
    """
    if isinstance(low, NDArray) and isinstance(high, NDArray):
        return _for_each("_random_uniform", low, high.detach() - low.detach(), shape, dtype, out)
    return _draw("_random_uniform", shape, dtype, ctx, out, low=low, high=high)


def normal(
    loc: float | NDArray = 0.0,
    scale: float | NDArray = 1.0,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Normal values with mean loc and standard deviation scale; float32 by default.

    If these are arrays, each pair of them gets draws of the given shape.
    """
    if isinstance(loc, NDArray) and isinstance(scale, NDArray):
        return _for_each("_random_normal", loc, scale, shape, dtype, out)
    return _draw("_random_normal", shape, dtype, ctx, out, loc=loc, scale=scale)


def uniform_like(data: NDArray, low: float = 0.0, high: float = 1.0) -> NDArray:
    """uniform(), with the shape, dtype and device of data."""
    spec = storage_of(data).spec
    return uniform(low, high, spec.shape, spec.dtype, spec.ctx)


def normal_like(data: NDArray, loc: float = 0.0, scale: float = 1.0) -> NDArray:
    """normal(), with the shape, dtype and device of data."""
    spec = storage_of(data).spec
    return normal(loc, scale, spec.shape, spec.dtype, spec.ctx)


def randn(*shape: int, **options: Any) -> NDArray:
    """normal(), with the sizes as arguments."""
    return normal(shape=shape or None, **options)


def randint(
    low: int,
    high: int,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Integers spread evenly over [low, high); int32 by default."""
    return _draw("_random_randint", shape, dtype, ctx, out, low=low, high=high)


def exponential(
    scale: float = 1.0,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Exponential values with mean scale."""
    rate = 1 / parsers.parsed("scale", parsers.Float(1e-300), scale)
    return _draw("_random_exponential", shape, dtype, ctx, out, lam=rate)


def gamma(
    alpha: float = 1.0,
    beta: float = 1.0,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Gamma values with shape alpha and scale beta."""
    return _draw("_random_gamma", shape, dtype, ctx, out, alpha=alpha, beta=beta)


def poisson(
    lam: float = 1.0,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Poisson counts with mean lam; float32 by default."""
    return _draw("_random_poisson", shape, dtype, ctx, out, lam=lam)


def multinomial(
    data: NDArray, shape: Any = None, get_prob: bool = False, out: Any = None, dtype: Any = None
) -> Any:
    """Classes drawn by the probabilities along the last axis; with get_prob, their logs too."""
    return call("_sample_multinomial", data, shape=shape, get_prob=get_prob, dtype=dtype, out=out)


def shuffle(data: NDArray, out: NDArray | None = None) -> NDArray:
    """A copy with the slices along the first axis in a random order."""
    result: NDArray = call("_shuffle", data, out=out)
    return result


def _draw(name: str, shape: Any, dtype: Any, ctx: Any, out: Any, **params: Any) -> NDArray:
    """What is not given comes from out, or else the shape is (1,)."""
    options = {"shape": shape, "dtype": dtype, "ctx": ctx}
    if out is not None:
        spec = storage_of(out).spec
        options = {key: getattr(spec, key) if v is None else v for key, v in options.items()}
    result: NDArray = call(name, out=out, **options, **params)
    return result


def _for_each(
    name: str, shift: NDArray, scale: NDArray, shape: Any, dtype: Any, out: Any
) -> NDArray:
    """Standard draws, shifted and scaled. As in MXNet, no gradient reaches the parameters."""
    if shift.shape != scale.shape:
        raise OpregValueError(f"the parameters have the shapes {shift.shape} and {scale.shape}")
    each = () if shape is None else checked_shape(shape)
    draws = _draw(
        name, shift.shape + each, shift.dtype if dtype is None else dtype, shift.ctx, None
    )
    shift, scale = (
        part.detach().astype(draws.dtype)[(..., *[None] * len(each))] for part in (shift, scale)
    )
    result: NDArray = call("broadcast_add", draws * scale, shift, out=out)
    return result
