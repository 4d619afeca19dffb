"""Where CuPy's functions differ from NumPy's, by the source of CuPy 14.2."""

import functools
import inspect
import re


def _names(text):
    return set(text.split())


WAITING = _names("""
    argwhere bincount compress delete extract flatnonzero histogram intersect1d nonzero
    setdiff1d union1d unique unique_all unique_counts unique_inverse unique_values
""")
"""These learn the size of their result from the device."""
VIEWING = _names("""
    atleast_1d atleast_2d broadcast_arrays broadcast_to diagonal expand_dims flip moveaxis ravel
    reshape split squeeze swapaxes transpose view
""")
"""These launch nothing unless they must copy, so any device may be current."""
HOST_ONLY = _names("can_cast may_share_memory ndim result_type shape size")
"""These never reach the device."""
WITHOUT_BFLOAT16 = _names("""
    argsort cumprod cumsum dot einsum inner lexsort matmul outer sort tensordot unique vdot
""")
"""These go to Thrust, cuBLAS or a scan, for which CuPy's source has no bfloat16."""
WIDENING_BFLOAT16 = _names("clip where")
"""These have no loop for bfloat16, and take float32's."""
UNLIKE_NUMPY = _names("argpartition partition")
"""On long rows these compare with a plain <, so a NaN leaves the others out of order."""


@functools.cache
def keywords_of(original):
    """What one of CuPy's callables takes by name. Compiled ones tell it in their docstring."""
    try:
        signature = str(inspect.signature(original))
    except (TypeError, ValueError):
        signature = (original.__doc__ or "").partition("\n")[0]
    return set(re.findall(r"(\*\*|\w+)(?=kw|[,=:)])", signature))


def check_keywords(name, original, keywords):
    unknown = set(keywords) - keywords_of(original)
    if unknown and "**" not in keywords_of(original):
        raise TypeError(f"CuPy's {name} takes no {unknown}")
