"""The float types, with bfloat16 loaded."""

from opreg.core.dtypes import FLOAT_NAMES, named

FLOATS = tuple(map(named, FLOAT_NAMES))
BFLOAT16 = named("bfloat16")
