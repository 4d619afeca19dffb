"""Values as 8-bit codes, with a scale for each tile. It is traced, so all back ends agree.

A code tells how far a value lies below its tile's scale, on the logarithmic axis that a float's
own bits are. The steps are finer near the top:

    octaves below the scale, with signs   0 to 1   1 to 4   4 to 15
    the same, if none is negative         0 to 2   2 to 8   8 to 31
    bits of mantissa that are kept        5        4        2

So each code stands for a float with few bits, and rounding at random is unbiased. It all takes only
16-bit integers, and no division or root. A tile without negative values, such as one of squares,
spends the sign's bit on range, and never rounds a value to zero: an optimizer would divide by it.

The scale is the largest size, rounded up to 2 bits of mantissa so that the grid stays the same
when it changes. It has the bits of a bfloat16, whose sign says whether the codes have signs.
Code 0 is zero, and the top code is the scale.
"""

import numpy as np

from opreg.kernel.expression import Axes, Kind, expression
from opreg.kernel.functions import where
from opreg.kernel.rounding import from_bits, random_word, to_bits
from opreg.kernel.tracer import Tensor, Value, apply

_OCTAVE, _STEP = 128, 32  # in the bits of a bfloat16; the second is also one code


def _least(a: Tensor, b: Tensor) -> Tensor:
    return where(a < b, a, b)


def _most(a: Tensor, b: Tensor) -> Tensor:
    return where(a < b, b, a)


def _tile_max(shorts: Tensor) -> Tensor:
    return Tensor(expression("tile_max", shorts.expression, kind=Kind.SHORT))


class _Tile:
    """What follows from a scale.

    A distance d is companded as min(8d, 4d + middle, d + far), in which a code is one _STEP.
    """

    def __init__(self, scale: Tensor) -> None:
        self.signed, self.top = scale >> 15, scale & 0x7FFF
        self.mask = 0xFF - self.signed * 0x80
        self.middle = (2 - self.signed) * 4 * _OCTAVE
        self.far = self.middle * 4
        self.zero = self.mask * _STEP
        """The companded distance of code 0."""


def decoded(codes: Tensor, scale: Tensor) -> Tensor:
    tile = _Tile(scale)
    size = codes & tile.mask
    companded = tile.zero - (size << 5)
    # This is the distance plus `far`, which keeps every term from falling below zero.
    near = _most((companded >> 3) + tile.far, (companded >> 2) + (tile.far - (tile.middle >> 2)))
    shorts = (tile.top + tile.far - _most(near, companded)) | (codes ^ size) << 8
    return from_bits(apply("from_short", where(size < 1, 0, shorts)))


def encoded(x: Tensor, seed: Value, stream: int) -> tuple[Tensor, Tensor]:
    """The codes and the scale of x. States that are rounded together have different streams."""
    word = random_word(seed, stream // 2)
    if x.expression.axes is not Axes.ELEMENT:  # It must be a float32 in each lane.
        x = where(word < 1, x, x)
    shorts = apply("to_short", to_bits(x) + (word & 0xFFFF))
    size = shorts & 0x7FFF
    top = _tile_max(size) + (_STEP - 1) & 0x8000 - _STEP
    # Beside an infinity or a NaN the least code is vast. With signs, its neighbours become zero.
    scale = top | (_tile_max(shorts) | top + _OCTAVE) & 0x8000
    tile = _Tile(scale)
    distance = _least(tile.top - size, tile.zero - tile.far - (1 - tile.signed) * _STEP)
    companded = _least(_least(distance << 3, (distance << 2) + tile.middle), distance + tile.far)
    random = apply("to_short", word)
    codes = tile.zero - companded + (random & 31 if stream % 2 else random >> 11) >> 5
    return where(size < _OCTAVE, 0, codes | shorts >> 15 << 7), scale  # Subnormals are slow.


def constant_tile(value: float) -> tuple[int, int]:
    """The nearest code, and the scale, of a tile that holds one value; as signed integers."""
    shorts = int(np.float32(value).view(np.uint32)) + 0x8000 >> 16
    signed, size = shorts >> 15, shorts & 0x7FFF
    if size < _OCTAVE:
        return 0, 0
    distance = -size % _STEP
    code = 0xFF - signed * 0x80 - round(8 * distance / _STEP) | signed << 7
    return code - 0x100, size + distance - signed * 0x8000
