"""The element types that arrays may hold."""

import functools
import importlib
from typing import Any, TypeAlias

import numpy as np

from opreg.core.errors import OpregTypeError

DType: TypeAlias = np.dtype[Any]

FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
INT64: DType = np.dtype("int64")

FLOAT_NAMES = ("float32", "float64", "float16", "bfloat16")
_NAMES = (*FLOAT_NAMES, "uint8", "int8", "int16", "int32", "int64", "bool")
_SPELLINGS = {"half": "float16", "float": "float64", "double": "float64", "int": "int64"}
_SPELLINGS |= {np.dtype(name).str[1:]: name for name in _NAMES if name != "bfloat16"}  # as "f4"
_NUMPYS_FLOATS = (FLOAT32, FLOAT64, FLOAT16)


def named(name: str) -> DType:
    """The dtype of that name. ml_dtypes can take a second to import, so it waits for its use."""
    if name == "bfloat16" or name.startswith("float8"):
        importlib.import_module("ml_dtypes")  # It tells NumPy of these names.
    return np.dtype(name)


def as_dtype(value: Any) -> DType:
    """The supported dtype, in this machine's byte order, that value names."""
    found = _supported(value) if isinstance(value, (np.dtype, str, type)) else None
    if found is None:
        raise OpregTypeError(f"{value!r:.80} is not a supported dtype; use {', '.join(_NAMES)}")
    return found


@functools.lru_cache(maxsize=128, typed=True)
def _supported(value: Any) -> DType | None:
    name = _SPELLINGS.get(value, value) if isinstance(value, str) else np.dtype(value).name
    return named(name) if name in _NAMES else None


def is_bfloat16(dtype: DType) -> bool:
    return bool(dtype.type.__name__ == "bfloat16")


def is_float(dtype: DType) -> bool:
    """Whether dtype is a float. NumPy's own test leaves bfloat16 out."""
    return dtype in _NUMPYS_FLOATS or is_bfloat16(dtype)


def widened(dtype: DType) -> DType:
    """The type that arithmetic on dtype is done in: float32 for the 16-bit floats."""
    return FLOAT32 if dtype.itemsize == 2 and is_float(dtype) else dtype


def spacing(dtype: DType) -> float:
    """The gap between 1 and the next float."""
    return 2.0**-7 if is_bfloat16(dtype) else float(np.finfo(dtype).eps)
