"""Random arrays. Each device has one stream, which ops such as Dropout draw from too."""

from typing import Any

from nd.handle import storage_of
from nd.invoke import call
from nd.ndarray import NDArray
from opreg import parsers
from opreg.context import Context, as_context
from opreg.randomness import reseed

__all__ = [
    "exponential",
    "gamma",
    "multinomial",
    "normal",
    "poisson",
    "randint",
    "randn",
    "seed",
    "shuffle",
    "uniform",
]


def seed(seed_state: int, ctx: Context | str = "all") -> None:
    """Restarts the stream of one device, or of all. NumPy's own streams are left alone."""
    reseed(parsers.Int()(seed_state) % 2**64, None if ctx == "all" else as_context(ctx))


def uniform(
    low: float = 0.0,
    high: float = 1.0,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Values spread evenly over [low, high); float32 by default."""
    return _draw("_random_uniform", shape, dtype, ctx, out, low=low, high=high)


def normal(
    loc: float = 0.0,
    scale: float = 1.0,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Normal values with mean loc and standard deviation scale; float32 by default."""
    return _draw("_random_normal", shape, dtype, ctx, out, loc=loc, scale=scale)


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
