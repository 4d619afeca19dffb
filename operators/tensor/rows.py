"""Runs a formula with row reductions along any axis of some arrays, as one kernel."""

from collections.abc import Callable, Sequence

from opreg import Array, Tensor
from opreg.core.dtypes import widened
from opreg.rules.sweep import fill
from opreg.storage import Dense


def along(
    axis: int,
    rule: Callable[..., Tensor | tuple[Tensor, ...]],
    arrays: Sequence[Array],
    numbers: Sequence[float] = (),
    *,
    out: Array | None = None,
    statistics: int = 0,
) -> list[Array]:
    """The results of rule(*arrays, *numbers), whose rows lie along the axis.

    The arrays have one rank, and broadcast to the first. The first result has that shape. It is
    `out`, or else is wide, as are the `statistics` that follow it, which have a value for each row.
    Along an axis that is not the last, the kernel works on transposed copies.
    """
    inputs = [_plain(array.swapaxes(axis, -1)) for array in arrays]
    spec = inputs[0].spec
    spec = spec.but(dtype=widened(spec.dtype) if out is None else out.dtype)
    target = None if out is None else Dense(out.swapaxes(axis, -1))
    results = [target if target and target.plain else Dense.empty(spec)]
    per_row = spec.but(shape=(*spec.shape[:-1], 1), dtype=widened(spec.dtype))
    results += [Dense.empty(per_row) for _ in range(statistics)]
    fill(results[0], rule, inputs, numbers, others=results[1:])
    first, *others = (each.array.swapaxes(axis, -1) for each in results)
    if out is not None and results[0] is not target:
        out[...] = first
    return [first if out is None else out, *others]


def _plain(array: Array) -> Dense:
    storage = Dense(array)
    return storage if storage.plain else Dense.copy_of(array)
