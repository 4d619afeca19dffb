"""The ways to treat the repeated ids of a GradientSlice."""

from nd.ndarray import NDArray, storage_of, wrap
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.device.context import activated, array_module
from opreg.storage import Dense, RowSparse, checked_indices
from sym.nets.net import Blob, GradientSlice, Net, Temporary, private_name

_ANY_ROW = 2**63 - 1


def _shared_out(
    net: Net, aggregator: str | None, grad: GradientSlice, kind: type[Blob]
) -> GradientSlice:
    """A slice whose repeated rows only need summing."""
    if aggregator not in (None, "sum", "mean"):
        raise OpregValueError(f"the aggregator must be 'sum', 'mean' or None, not {aggregator!r}")
    if aggregator != "mean":
        return grad
    return grad._replace(values=net._share_slices(grad[::-1], kind(private_name("shares"))))


def for_update(net: Net, aggregator: str | None, grad: GradientSlice, table: str) -> Blob:
    """The gradient as an update's input. The update sums repeats as it reads them."""
    return net._slices(
        _shared_out(net, aggregator, grad, Temporary), table, in_turn=aggregator is None
    )


def merge(net: Net, aggregator: str | None, grad: GradientSlice) -> GradientSlice:
    """Stores the merged slice in two blobs, whose length is known only once the net has run."""
    if not isinstance(grad, GradientSlice):
        raise OpregTypeError(f"only a GradientSlice has ids to merge, not {grad!r}")
    if aggregator is None:
        return grad
    merged = GradientSlice(Blob(private_name("unique_ids")), Blob(private_name("merged_rows")))
    net._call(_sum_repeats, _shared_out(net, aggregator, grad, Blob), *merged)
    return merged


def _sum_repeats(indices: NDArray, values: NDArray) -> list[NDArray]:
    rank, ctx = len(indices.shape), values.context
    if values.shape[:rank] != indices.shape or indices.context != ctx:
        raise OpregValueError(
            f"values {values.shape} on {ctx} do not have a row for each of the ids "
            f"{indices.shape} on {indices.context}"
        )
    given, row = storage_of(indices).to_dense(), values.shape[rank:]
    with activated(ctx):
        ids = checked_indices(given, _ANY_ROW, "row")
        unique, places = array_module(ctx).unique(ids, return_inverse=True)
        rows = storage_of(values).to_dense().reshape(len(ids), *row)
        sums = RowSparse.from_parts(rows, places, (len(unique), *row)).values
        return [wrap(Dense.adopt(unique.astype(given.dtype))), wrap(sums)]
