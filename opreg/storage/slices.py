"""The gradients of a GPU's lookups as row slices, in a few launches however many there are."""

from collections.abc import Sequence
from typing import NamedTuple

from opreg.core.annotations import Array
from opreg.core.inference import Shape
from opreg.device.context import context_of
from opreg.kernel.backends import backend
from opreg.storage.base import Dense, spec_of
from opreg.storage.indices import grouped_on_gpu
from opreg.storage.row_sparse import SUMMED_SLICES, RowSlices


class LookupGradient(NamedTuple):
    """The gradient of one lookup's result, and how that was made."""

    grad: Array
    """A matrix of any strides, with a row for each bag, or for each id if there are no bounds."""
    ids: Array
    """Negative ones are left out."""
    bounds: Array | None = None
    sizes: Array | None = None
    """What each bag's sum was divided by."""
    factors: Array | None = None


def slices_on_gpu(tables: Sequence[tuple[Shape, Sequence[LookupGradient]]]) -> list[RowSlices]:
    """For each table, given by its shape, the sum over its lookups. The values are copies."""
    routines, named, values, tasks = backend("cuda").routines, [], [], []
    for shape, lookups in tables:
        # Without factors every id of a bag has the same slice, so the groups name bags.
        parts = [(each.ids, each.bounds if each.factors is None else None) for each in lookups]
        named.append(own := routines.TableIds(shape[0], parts))
        like, start = lookups[0].grad, 0
        spec = spec_of((sum(own.slices), *shape[1:]), like.dtype, "default", context_of(like))
        values.append(matrix := Dense.empty(spec))
        for each, count in zip(lookups, own.slices, strict=True):
            out = matrix.array[start : start + count]
            tasks.append(routines.copying(each.grad, out, each.sizes, each.factors, each.bounds))
            start += count
    routines.run(tasks)
    found = zip(values, grouped_on_gpu(named), tables, strict=True)
    return [RowSlices(own, groups, shape, SUMMED_SLICES) for own, groups, (shape, _) in found]
