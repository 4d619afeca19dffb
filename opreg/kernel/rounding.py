"""Stochastic rounding to 16 bits. It is traced like a rule, so every back end rounds alike."""

from opreg.core.dtypes import DType, is_bfloat16
from opreg.kernel.expression import Kind, Level, expression
from opreg.kernel.functions import floor, isfinite, isnan, maximum, where
from opreg.kernel.tracer import Tensor, Value, apply

UPPER_HALF = 0xFFFF0000


def to_bits(x: Value) -> Tensor:
    return apply("to_bits", x)


def from_bits(bits: Tensor) -> Tensor:
    return apply("from_bits", bits)


def random_word(seed: Value, number: int) -> Tensor:
    """32 random bits for each element. They depend on its position alone, not on any thread."""
    key = apply("to_unsigned", seed) + (number * 0x632BE5AB & 0xFFFFFFFF)
    for _ in range(3):  # Once a call, so it can be thorough: seeds often just count up.
        key = (key ^ (key >> 16)) * 0x2C1B3C6D + 0x297A2D39
    position = Tensor(expression("position", kind=Kind.BITS, level=Level.ELEMENT))
    return (position ^ key) * 0x9E3779B1


def noise(seed: Value, stream: int) -> Tensor:
    """16 of them."""
    mixed = random_word(seed, stream // 2)
    return (mixed ^ (mixed >> 15)) & 0xFFFF if stream % 2 else mixed >> 16


def rounds_to(x: Tensor, narrow: Tensor, dtype: DType) -> Tensor:
    """Whether x is within half a step of narrow, a value of the 16-bit dtype."""
    least, half_step = (2.0**-126, 2.0**-8) if is_bfloat16(dtype) else (2.0**-14, 2.0**-11)
    binade = maximum(from_bits(to_bits(narrow) & 0x7F800000), least)
    # Scaling up rather than down keeps zero weights clear of subnormals, which are slow.
    return abs(x - narrow) * (1 / half_step) <= binade


def round_stochastically(x: Tensor, dtype: DType, random: Tensor) -> Tensor:
    """One of the two neighbours of x in dtype, chosen so that the expected value is x."""
    if x.expression.level is not Level.ELEMENT:
        return x
    if is_bfloat16(dtype):
        # Noise added to the payload of a NaN could carry into the sign.
        bits = where(isnan(x), 0x7FC00000, to_bits(x) + random)
        return from_bits(bits & UPPER_HALF)
    step = maximum(from_bits(to_bits(x) & 0x7F800000), 2.0**-14) * 2.0**-10
    # Twelve bits of fraction still add exactly to a number of steps below 2048.
    fraction = from_bits((random >> 4 << 11) | 0x3F800000) - 1
    return where(isfinite(x), floor(x / step + fraction) * step, x)
