"""Runs a formula with row reductions along any axis of some arrays."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from opreg.core.annotations import Array
from opreg.core.dtypes import FLOAT32, FLOAT64, widened
from opreg.device.context import array_module, context_of
from opreg.kernel.arrays import evaluate
from opreg.kernel.expression import Expression, Level, expression, ordered
from opreg.kernel.program import scalar
from opreg.kernel.tracer import Tensor
from opreg.rules.sweep import fill
from opreg.storage import Dense

Rule = Callable[..., Tensor | tuple[Tensor, ...]]


def along(
    axis: int,
    rule: Rule,
    arrays: Sequence[Array],
    numbers: Sequence[float] = (),
    *,
    out: Array | None = None,
    statistics: int = 0,
) -> list[Array]:
    """The results of rule(*arrays, *numbers), whose rows lie along the axis.

    The arrays have one rank, and broadcast to the first. The first result has that shape. It is
    `out`, or else is wide, as are the `statistics` that follow it, which have a value for each row.
    """
    shape = arrays[0].shape
    if math.prod(shape[axis + 1 :]) != 1 and math.prod(shape):
        return _across(axis, rule, arrays, numbers, out)
    inputs = [_plain(array.swapaxes(axis, -1)) for array in arrays]
    spec = inputs[0].spec
    first = (
        Dense.empty(spec.but(dtype=widened(spec.dtype)))
        if out is None
        else Dense(out.swapaxes(axis, -1))
    )
    others = [
        Dense.empty(spec.but(shape=(*spec.shape[:-1], 1), dtype=widened(first.spec.dtype)))
        for _ in range(statistics)
    ]
    fill(first, rule, inputs, numbers, others=others)
    results = [each.array.swapaxes(axis, -1) for each in (first, *others)]
    return results if out is None else [out, *results[1:]]


def _plain(array: Array) -> Dense:
    storage = Dense(array)
    return storage if storage.plain else Dense.copy_of(array)


@functools.cache
def _traced(rule: Rule, arrays: int, numbers: int) -> tuple[list[Expression], list[Expression]]:
    """Its results, and all its nodes."""
    inputs = (Tensor(expression("load", level=Level.ELEMENT, value=at)) for at in range(arrays))
    returned = rule(*inputs, *map(scalar, range(numbers)))
    roots = [each.expression for each in (returned if isinstance(returned, tuple) else [returned])]
    return roots, ordered(roots)


def _across(
    axis: int, rule: Rule, arrays: Sequence[Array], numbers: Sequence[float], out: Array | None
) -> list[Array]:
    """Kernels need a row's elements side by side. The array module runs along the later axes."""
    xp, (roots, nodes) = (
        array_module(context_of(arrays[0])),
        _traced(rule, len(arrays), len(numbers)),
    )
    dtypes = [each.dtype for each in (*arrays, out) if each is not None]
    real = FLOAT64 if FLOAT64 in dtypes else FLOAT32

    def leaf(node: Expression, *terms: Array) -> Array:
        if node.name == "load":
            return arrays[node.value].astype(real, copy=False)
        if node.name == "row_width":
            return np.float64(arrays[0].shape[axis])
        whole = xp.broadcast_to(terms[0], arrays[0].shape)
        return (whole.sum if node.name == "row_sum" else whole.max)(axis, keepdims=True)

    values = evaluate(xp, nodes, real, numbers, leaf, wanted=roots)
    first, *others = (values[root] for root in roots)
    if out is not None:
        out[...] = first
    return [first if out is None else out, *others]
