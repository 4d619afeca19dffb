"""What LLVM cannot do well on vectors, spelt out in simpler primitives on float32.

Its own 16-bit conversions call helpers that may be missing, and its exp, log and tanh go one
lane at a time.
"""

import functools
import math
from collections.abc import Callable, Sequence

from opreg.core.dtypes import DType, is_bfloat16
from opreg.kernel.expression import Expression, ordered
from opreg.kernel.functions import abs, isfinite, isnan, where
from opreg.kernel.rounding import UPPER_HALF, from_bits, to_bits
from opreg.kernel.tracer import Tensor

SIGN, EXPONENT, FRACTION = 0x80000000, 0x7F800000, 0x007FFFFF
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH


@functools.cache
def traced(function: Callable[[Tensor], Tensor], argument: Expression) -> list[Expression]:
    return ordered([function(Tensor(argument)).expression])


def widen_bfloat16(bits: Tensor) -> Tensor:
    return from_bits(bits << 16)


def widen_float16(bits: Tensor) -> Tensor:
    # Multiplying moves the exponent's bias from 15 to 127, and normalises subnormals.
    size = from_bits((bits & 0x7FFF) << 13) * 2.0**112
    return from_bits(
        where(size < 65536, to_bits(size), to_bits(size) | EXPONENT) | (bits >> 15 << 31)
    )


def narrowing(dtype: DType, node: Expression) -> Callable[[Tensor], Tensor]:
    """The function that gives the 16 bits of a float32."""
    if not is_bfloat16(dtype):
        return _narrow_float16
    masked = node.name == "from_bits" and node.arguments[0].name == "bits_and"
    exact = masked and node.arguments[0].arguments[1].value == UPPER_HALF
    return _upper_half if exact else _narrow_bfloat16


def _upper_half(x: Tensor) -> Tensor:
    return to_bits(x) >> 16


def _narrow_bfloat16(x: Tensor) -> Tensor:
    bits = to_bits(x)
    return where(isnan(x), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def _narrow_float16(x: Tensor) -> Tensor:
    size = abs(x)
    bits = to_bits(size)
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    # Beside 0.5, float32's spacing is that of float16's subnormals, so the addition rounds.
    subnormal = to_bits(size + 0.5) - 0x3F000000
    finite = where(size < 65520, where(size < 2.0**-14, subnormal, normal), 0x7C00)
    return where(isnan(x), 0x7E00, finite) | (to_bits(x) >> 31 << 15)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Horner's rule, from the constant term upwards."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _exp(x: Tensor) -> Tensor:
    """2**n * e**rest, with a rest small enough for Taylor's series."""
    x = where(x > 89, 89, x)
    x = where(x < -104, -104, x)
    shifted = x * (1 / math.log(2)) + 1.5 * 2**23  # This leaves n, rounded, in the lowest bits.
    n = shifted - 1.5 * 2**23
    rest = x - n * LN2_HIGH - n * LN2_LOW
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(8)])
    # Two factors, since 2**n itself may be out of range when the product is not.
    biased = to_bits(shifted) - (0x4B400000 - 2 * 127)
    half = biased >> 1
    return series * from_bits(half << 23) * from_bits((biased - half) << 23)


def _log(x: Tensor) -> Tensor:
    """n ln 2 + 2 artanh((m - 1) / (m + 1)), with m between the square roots of a half and two."""
    tiny, root_half = x < 2.0**-126, 0x3F3504F3
    bits = to_bits(where(tiny, x * 2.0**24, x)) + (0x3F800000 - root_half)
    n = from_bits((bits >> 23) | 0x4B000000) - where(tiny, 2**23 + 151, 2**23 + 127)
    m = from_bits((bits & FRACTION) + root_half)
    ratio = (m - 1) / (m + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(5)])
    value = where(isfinite(x), series + n * LN2_LOW + n * LN2_HIGH, x)
    return where(x < 0, math.nan, where(x == 0, -math.inf, value))


def _tanh(x: Tensor) -> Tensor:
    """Near zero the exponential form cancels, so Taylor's series takes over."""
    terms = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925]
    size = 1 - 2 / (_exp(2 * abs(x)) + 1)
    far = from_bits(to_bits(size) | (to_bits(x) & SIGN))
    return where(abs(x) < 0.4, x * _polynomial(x * x, terms), far)


FLOAT32_FUNCTIONS = {"exp": _exp, "log": _log, "tanh": _tanh}
