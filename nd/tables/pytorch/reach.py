"""Which of a table's rows an operator reads or writes, where that is only a few."""

from collections.abc import Sequence

import torch

from nd.torch_bridge.memory import array_of
from nd.torch_bridge.private import Operator
from nd.torch_bridge.running import as_pytorch_runs
from opreg import Array
from opreg.core.dtypes import INT64
from opreg.device.context import array_module
from opreg.storage import Dense

aten = torch.ops.aten
FILLS = {
    aten.normal_.default,
    aten.uniform_.default,
    aten.zero_.default,
    aten.fill_.Scalar,
    aten.fill_.Tensor,
}
"""What initialisers are made of."""
_BY_LIST = {aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}
_BY_AXIS = {
    aten.index_select.default,
    aten.index_copy_.default,
    aten.index_add_.default,
    aten.index_fill_.int_Scalar,
    aten.index_fill_.int_Tensor,
}
_BY_IDS = {
    aten.embedding.default,
    aten.embedding_renorm_.default,
    aten._embedding_bag.default,
    aten._embedding_bag_forward_only.default,
}


def rows_reached(
    operator: Operator, args: Sequence[object] | None, view: torch.Tensor, weight: Dense
) -> Array | None:
    """For a view of the weight, which is the first of args if those are given. None means all."""
    (count, width), size = weight.spec.shape, weight.spec.dtype.itemsize
    if not (weight.plain and weight.spec.size):
        return None
    start, ctx = torch.Tensor.data_ptr(view) - weight.address, weight.spec.ctx
    is_whole = not start and view.shape == (count, width) and view.stride() == (width, 1)
    with as_pytorch_runs(ctx):
        if is_whole:
            ids = None if args is None else _ids_of(operator, args)
            if ids is None or ids.device != view.device:
                return None
            return array_of(ids).reshape(-1).astype(INT64) % count  # PyTorch reports bad ones.
        span = sum(
            (length - 1) * step for length, step in zip(view.shape, view.stride(), strict=True)
        )
        first, last = (
            each // (width * size) for each in (start, start + (span + 1) * view.itemsize - 1)
        )
        if first < 0 or last >= count or 4 * (last - first) > count:
            return None
        return array_module(ctx).arange(first, last + 1, dtype=INT64)


def _ids_of(operator: Operator, args: Sequence[object]) -> torch.Tensor | None:
    ids = None
    if operator in _BY_LIST and isinstance(args[1], list | tuple):
        ids = args[1][0]
    elif operator in _BY_AXIS and args[1] in (0, -2):
        ids = args[2]
    elif operator in _BY_IDS:
        ids = args[1]
    return ids if type(ids) is torch.Tensor and ids.dtype in (torch.int32, torch.int64) else None
