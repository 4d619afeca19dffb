"""Makes dense arrays."""

from typing import Any

import numpy as np

from nd.ndarray import NDArray, wrap
from opreg.context import as_context, moved
from opreg.dtypes import as_dtype
from opreg.storage import Dense


def array(source: Any, ctx: Any = None, dtype: Any = "float32") -> NDArray:
    return wrap(Dense.copy_of(moved(np.asarray(source), as_context(ctx)), as_dtype(dtype)))


def zeros(shape: Any, ctx: Any = None, dtype: Any = "float32") -> NDArray:
    return array(np.zeros(shape, "f4"), ctx, dtype)


def ones(shape: Any, ctx: Any = None, dtype: Any = "float32") -> NDArray:
    return array(np.ones(shape, "f4"), ctx, dtype)
