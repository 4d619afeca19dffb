"""The functions that MXNet offers in NumPy's manner, on top of its ops."""

from collections.abc import Sequence
from typing import Any

from nd.arrays.handle import storage_of
from nd.ndarray import NDArray
from nd.runtime.invoke import call
from operators.tensor.common import axes_in
from opreg import parsers
from opreg.core.errors import OpregValueError, placed

_AXES = parsers.Tuple(parsers.Int())


def concatenate(arrays: Sequence[NDArray], axis: int = 0) -> NDArray:
    """Joins arrays along an axis.

    Args:
        arrays: A list of arrays, whose shapes agree on every other axis.
        axis: The axis.

    Example:
        >>> nd.concatenate([nd.zeros(1), nd.ones(2)])
        [0. 1. 1.]
        <NDArray 3 float32 @cpu(0)>
    """
    result: NDArray = call("Concat", *arrays, dim=axis)
    return result


def moveaxis(tensor: NDArray, source: Any, destination: Any) -> NDArray:
    """A copy with one axis, or several, at other places. The rest keep their order.

    Args:
        tensor: The array.
        source: The axis to move, or a sequence of axes.
        destination: The new place of each.

    Example:
        >>> nd.moveaxis(nd.zeros((2, 3, 4)), 0, -1).shape
        (3, 4, 2)
    """
    rank = len(storage_of(tensor).spec.shape)
    with placed("moveaxis"):
        old, new = (axes_in(_AXES(axes), rank) for axes in (source, destination))
        if len(old) != len(new):
            raise OpregValueError(f"{len(old)} axes cannot go to {len(new)} places")
    moving, staying = dict(zip(new, old, strict=True)), (at for at in range(rank) if at not in old)
    order = tuple(moving[at] if at in moving else next(staying) for at in range(rank))
    result: NDArray = call("transpose", tensor, axes=order)
    return result
