"""The element types that arrays may hold."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from opreg.errors import OpregTypeError

DType: TypeAlias = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
INT64: DType = np.dtype("int64")

FLOATS = (FLOAT32, FLOAT64, FLOAT16, BFLOAT16)
_OTHERS = ("uint8", "int8", "int16", "int32", "int64", "bool")
_BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in (*FLOATS, *map(np.dtype, _OTHERS))}
_NATIVE: dict[Any, DType] = {dtype: dtype for dtype in _BY_NAME.values()}


def as_dtype(value: Any) -> DType:
    """The supported dtype, in this machine's byte order, that value names."""
    found = None
    if isinstance(value, str):
        found = _BY_NAME.get(value)
    elif isinstance(value, np.dtype):
        found = _NATIVE.get(value) or _BY_NAME.get(value.name)
    elif isinstance(value, type):
        found = _NATIVE.get(np.dtype(value))
    if found is None:
        raise OpregTypeError(f"{value!r:.80} is not a supported dtype; use {', '.join(_BY_NAME)}")
    return found


def is_float(dtype: DType) -> bool:
    """Whether dtype is a float. NumPy's own test leaves bfloat16 out."""
    return dtype in FLOATS


def spacing(dtype: DType) -> float:
    """The distance from 1 to the next value of a float type."""
    return 2.0**-7 if dtype == BFLOAT16 else float(np.finfo(dtype).eps)


def widened(dtype: DType) -> DType:
    """The type that arithmetic on dtype is done in: float32 for the 16-bit floats."""
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype
