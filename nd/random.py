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
    """Restarts the stream of one device, or of all. NumPy's own streams are left alone.

    Args:
        seed_state: Any 64-bit integer.
        ctx: A device, or "all".

    Example:
        >>> mx.random.seed(7)
        >>> first = float(nd.random.normal())
        >>> mx.random.seed(7)
        >>> float(nd.random.normal()) == first
        True
    """
    reseed(parsers.Int()(seed_state) % 2**64, None if ctx == "all" else as_context(ctx))


def uniform(
    low: float | NDArray = 0.0,
    high: float | NDArray = 1.0,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Values spread evenly over [low, high).

    Args:
        low, high: The bounds. If they are arrays, each pair of them gets draws of the given shape.
        shape: The shape of the result, by default that of `out`, or else (1,).
        dtype: The element type, by default that of `out`, or else float32.
        ctx: The device, by default that of `out`, or else the current one.
        out: An array to fill and return, in place of a new one.

    Example:
        >>> weight = nd.random.uniform(-0.1, 0.1, shape=(3, 4))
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
    """Values from a normal distribution.

    Args:
        loc, scale: The mean and the standard deviation. If they are arrays, each pair of them gets
            draws of the given shape.
        shape: The shape of the result, by default that of `out`, or else (1,).
        dtype: The element type, by default that of `out`, or else float32.
        ctx: The device, by default that of `out`, or else the current one.
        out: An array to fill and return, in place of a new one.

    Example:
        >>> table = nd.random.normal(scale=0.01, shape=(1000, 8))
    """
    if isinstance(loc, NDArray) and isinstance(scale, NDArray):
        return _for_each("_random_normal", loc, scale, shape, dtype, out)
    return _draw("_random_normal", shape, dtype, ctx, out, loc=loc, scale=scale)


def uniform_like(data: NDArray, low: float = 0.0, high: float = 1.0) -> NDArray:
    """Values spread evenly over [low, high), in an array like another.

    Args:
        data: The array whose shape, dtype and device to take.
        low, high: The bounds.

    Example:
        >>> nd.random.uniform_like(nd.zeros((2, 3))).shape
        (2, 3)
    """
    spec = storage_of(data).spec
    return uniform(low, high, spec.shape, spec.dtype, spec.ctx)


def normal_like(data: NDArray, loc: float = 0.0, scale: float = 1.0) -> NDArray:
    """Values from a normal distribution, in an array like another.

    Args:
        data: The array whose shape, dtype and device to take.
        loc, scale: The mean and the standard deviation.

    Example:
        >>> weight = nd.ones((2, 3))
        >>> weight += nd.random.normal_like(weight, scale=0.01)
    """
    spec = storage_of(data).spec
    return normal(loc, scale, spec.shape, spec.dtype, spec.ctx)


def randn(*shape: int, **options: Any) -> NDArray:
    """Values from a normal distribution, with the shape given as in NumPy's `randn`.

    Args:
        *shape: The size of each axis.
        **options: Other arguments of `normal`.

    Example:
        >>> nd.random.randn(2, 3).shape
        (2, 3)
    """
    return normal(shape=shape or None, **options)


def randint(
    low: int,
    high: int,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Integers spread evenly over [low, high).

    Args:
        low, high: The bounds.
        shape: The shape of the result, by default that of `out`, or else (1,).
        dtype: The element type, by default that of `out`, or else int32.
        ctx: The device, by default that of `out`, or else the current one.
        out: An array to fill and return, in place of a new one.

    Example:
        >>> ids = nd.random.randint(0, 1000, shape=32, dtype="int64")
    """
    return _draw("_random_randint", shape, dtype, ctx, out, low=low, high=high)


def exponential(
    scale: float = 1.0,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Values from an exponential distribution.

    Args:
        scale: The mean.
        shape: The shape of the result, by default that of `out`, or else (1,).
        dtype: The element type, by default that of `out`, or else float32.
        ctx: The device, by default that of `out`, or else the current one.
        out: An array to fill and return, in place of a new one.

    Example:
        >>> waits = nd.random.exponential(2.0, shape=10)
    """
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
    """Values from a gamma distribution.

    Args:
        alpha, beta: The distribution's shape and scale.
        shape: The shape of the result, by default that of `out`, or else (1,).
        dtype: The element type, by default that of `out`, or else float32.
        ctx: The device, by default that of `out`, or else the current one.
        out: An array to fill and return, in place of a new one.

    Example:
        >>> sizes = nd.random.gamma(9, 0.5, shape=10)
    """
    return _draw("_random_gamma", shape, dtype, ctx, out, alpha=alpha, beta=beta)


def poisson(
    lam: float = 1.0,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Counts from a Poisson distribution.

    Args:
        lam: The mean.
        shape: The shape of the result, by default that of `out`, or else (1,).
        dtype: The element type, by default that of `out`, or else float32.
        ctx: The device, by default that of `out`, or else the current one.
        out: An array to fill and return, in place of a new one.

    Example:
        >>> arrivals = nd.random.poisson(4, shape=10)
    """
    return _draw("_random_poisson", shape, dtype, ctx, out, lam=lam)


def multinomial(
    data: NDArray, shape: Any = None, get_prob: bool = False, out: Any = None, dtype: Any = None
) -> Any:
    """Draws class numbers, by their probabilities.

    Args:
        data: The probabilities, along the last axis.
        shape: The shape of the draws from each distribution. By default there is one draw.
        get_prob: Whether to also return the logarithm of each drawn class's probability.
        out: An array to fill and return, in place of a new one.
        dtype: The type of the class numbers, by default int32.

    Example:
        >>> nd.random.multinomial(nd.array([[0, 0, 1], [1, 0, 0]]))
        [2 0]
        <NDArray 2 int32 @cpu(0)>
    """
    return call("_sample_multinomial", data, shape=shape, get_prob=get_prob, dtype=dtype, out=out)


def shuffle(data: NDArray, out: NDArray | None = None) -> NDArray:
    """A copy with the slices along the first axis in a random order.

    Args:
        data: The array.
        out: An array to fill and return, which may be `data` itself.

    Example:
        >>> order = nd.random.shuffle(nd.arange(10))
    """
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
