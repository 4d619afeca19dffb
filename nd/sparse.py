"""Sparse arrays."""

from typing import Any

import numpy as np

from nd.invoke import function_of
from nd.ndarray import NDArray, wrap
from opreg.context import as_context
from opreg.dtypes import as_dtype
from opreg.reference import Namespace
from opreg.storage import RowSparse, empty, spec_of

__getattr__ = Namespace(__name__, function_of, ("_sparse_", "")).find


def row_sparse_array(parts: Any, shape: Any, dtype: Any = None) -> NDArray:
    return wrap(RowSparse.from_parts(np.asarray(parts[0], dtype), np.asarray(parts[1]), shape))


def zeros(stype: str, shape: Any, ctx: Any = None, dtype: Any = "float32") -> NDArray:
    return wrap(empty(spec_of(shape, as_dtype(dtype), stype, as_context(ctx))))
