"""Finds the integers that another dtype would change."""

from typing import Any

import numpy as np

from opreg.core.dtypes import FLOAT64, DType, is_float, spacing
from opreg.core.errors import OpregValueError, warn
from opreg.device.context import activated, context_of

WIDEN = "give the array a wider integer type, such as int64"


def exact_range(dtype: DType) -> tuple[int, int]:
    """The dtype holds every integer from the first of these to the second."""
    if is_float(dtype):
        return -round(2 / spacing(dtype)), round(2 / spacing(dtype))
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def changed_integer(values: Any, dtype: DType) -> int | None:
    """An integer of a NumPy or CuPy array that dtype does not hold, if there is one.

    Floats count only if they could be ids: there is an axis, and all of them are exact integers.
    """
    if values.dtype == dtype or "b" in (dtype.kind, values.dtype.kind) or not values.size:
        return None
    (low, high), (own_low, own_high) = exact_range(dtype), exact_range(values.dtype)
    if (low <= own_low and own_high <= high) or (is_float(values.dtype) and not values.ndim):
        return None
    with activated(context_of(values)), np.errstate(all="ignore"):
        flat = values.reshape(-1)
        least, most = flat.min().item(), flat.max().item()
        if (low <= least and most <= high) or not own_low <= least <= most <= own_high:
            return None
        if is_float(flat.dtype) and (flat % 1).any():
            return None
        if not is_float(dtype):
            return int(most if most > high else least)
        changed = flat[flat.astype(dtype).astype(FLOAT64).astype(flat.dtype) != flat]
        return int(changed[0]) if len(changed) else None


def warn_of_rounding(operand: int, dtype: DType) -> None:
    """Warns if a float dtype rounds an integer operand, unless it is too large to be an id."""
    if is_float(dtype) and exact_range(dtype)[1] < abs(operand) < 2**63:
        report_changes(np.array(operand), dtype, f"{WIDEN}, or write it as a float")


def refuse_changes(values: Any, dtype: DType, advice: str = "pass dtype='int64'") -> None:
    if (changed := changed_integer(values, dtype)) is not None:
        raise OpregValueError(f"{dtype} cannot hold the integer {changed} exactly; {advice}")


def report_changes(values: Any, dtype: DType, advice: str = "pass dtype='int64'") -> None:
    """An integer type would wrap around, which is refused. Rounding may suit a large feature."""
    if not is_float(dtype):
        refuse_changes(values, dtype, advice)
    elif (changed := changed_integer(values, dtype)) is not None:
        warn(f"{dtype} cannot hold the integer {changed}; {advice}")
