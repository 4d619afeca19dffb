"""F.embedding, F.embedding_bag and indexing by ids, as a table's weight serves them.

Each gives NotImplemented for what is left to PyTorch: unusual tensors, tracing, and mistakes.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils.dlpack import from_dlpack

from nd.tables.paths import EVERY_ROW
from nd.tables.pytorch.gradient import with_shape
from nd.tables.pytorch.lookups import Request, look_up
from nd.tables.pytorch.watched import Role, Watched
from nd.torch_bridge import memory, private
from nd.torch_bridge.memory import FLOATS, array_of, is_reachable
from opreg.core.errors import OpregValueError
from opreg.device.context import CPU
from opreg.storage.indices import checked_bounds

Tensor = torch.Tensor
_INTEGERS = (torch.int32, torch.int64)
SMALL = 1 << 18
"""With up to so many elements, a table costs less as a dense parameter."""
FEW_IDS = 1 << 12
"""That holds for lookups of about so many ids. With more, PyTorch's backward pass is too slow."""
_IS_SMALL = "the table is small"
_SMALL_PATH = EVERY_ROW + _IS_SMALL


def serves(weight: object, *indexes: object) -> bool:
    if type(weight) is not Watched or weight._role is not Role.WEIGHT or weight._table.sharding:
        return False
    for each in indexes:
        if not (_is_plain(each, weight) and each.dtype in _INTEGERS):  # type: ignore[attr-defined]
            return False
    usable = weight.dim() == 2 and weight.is_contiguous() and weight.dtype in FLOATS
    return usable and weight.numel() > 0 and is_reachable(weight) and not private.is_transformed()


def _is_plain(tensor: object, weight: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.device == weight.device
    )


def embedding_request(
    input: Tensor,
    weight: Watched,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    sparse: bool = False,
    *,
    training: bool = False,
) -> Request:
    renorm = None if max_norm is None else (max_norm, norm_type)
    padding = _padding(weight, padding_idx)
    return Request(weight, input, "Embedding", sparse, padding, training, renorm)


def bag_request(
    input: Tensor,
    weight: Watched,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    *,
    training: bool = False,
) -> Request | None:
    """None unless our own kernels do all of it."""
    starts, factors = _starts(input, offsets, include_last_offset), per_sample_weights
    if starts is None or scale_grad_by_freq or mode not in ("sum", "mean"):
        return None
    if factors is not None:
        fits = _is_plain(factors, weight) and (factors.shape, factors.dtype) == (
            input.shape,
            weight.dtype,
        )
        if mode != "sum" or not fits or factors.requires_grad:
            return None
    renorm = None if max_norm is None else (max_norm, norm_type)
    padding, mean = _padding(weight, padding_idx), mode == "mean"
    return Request(
        weight, input, "EmbeddingBag", sparse, padding, training, renorm, starts, factors, mean
    )


def _padding(weight: Watched, given: int | None) -> int | None:
    if given is None or weight._table.index.grows:
        return given
    if not -len(weight) <= (padding := int(given)) < len(weight):
        raise AssertionError("padding_idx must be within num_embeddings")  # as in PyTorch
    return padding % len(weight)


def _starts(ids: Tensor, offsets: Tensor | None, include_last: bool) -> Tensor | int | None:
    """Where each bag starts, or the size of them all, if the last one ends where the ids do."""
    if offsets is None:
        return ids.shape[1] if ids.dim() == 2 and ids.numel() else None
    if ids.dim() != 1 or offsets.dim() != 1 or offsets.numel() <= include_last:
        return None
    if include_last:  # On CUDA, PyTorch's own last bag ends there whatever the last offset is.
        ends_there = memory.context_of(ids) is not CPU or offsets[-1] == ids.numel()
        return offsets[:-1] if ends_there else None
    return offsets


def embedding(
    input: Tensor,
    weight: Watched,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    training: bool | None = None,
) -> Any:
    """A keyed table's layer tells whether it is training."""
    if not serves(weight, input):
        return NotImplemented
    _check_caller(weight, training)
    options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    if not sparse and max_norm is None and _is_small(weight, input):
        with contextlib.suppress(IndexError):  # Our own lookup names the id.
            return _densely(functional.embedding, input, weight, *options)
    request = embedding_request(input, weight, *options[:3], sparse, training=bool(training))
    if not scale_grad_by_freq:
        return look_up([request])[0]
    ids, small, padding = _distinct(request, pooled=False)
    return functional.embedding(ids, small, padding, scale_grad_by_freq=True)


def embedding_bag(
    input: Tensor,
    weight: Watched,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    *,
    training: bool | None = None,
) -> Any:
    if not (serves(weight, input) if offsets is None else serves(weight, input, offsets)):
        return NotImplemented
    _check_caller(weight, training)
    pooling = scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset
    options = offsets, max_norm, norm_type, *pooling, padding_idx
    if request := bag_request(input, weight, *options, training=bool(training)):
        if not sparse and max_norm is None and _is_small(weight, input):
            with contextlib.suppress(IndexError, RuntimeError):  # As above.
                if isinstance(request.offsets, Tensor):  # PyTorch trusts them to be in order.
                    checked_bounds(array_of(request.offsets), input.numel())
                return _densely(functional.embedding_bag, input, weight, *options)
        return look_up([request])[0]
    rows = padding_idx, max_norm, norm_type, sparse
    request = embedding_request(input, weight, *rows, training=bool(training))
    ids, small, padding = _distinct(request._replace(label="EmbeddingBag"), pooled=True)
    pooling = scale_grad_by_freq, mode, False, per_sample_weights, include_last_offset
    return functional.embedding_bag(ids, small, offsets, None, 2, *pooling, padding)


def _check_caller(weight: Watched, training: bool | None) -> None:
    if training is None and weight._table.index.grows:
        raise OpregValueError(
            "only its own layer can look up ids in a keyed table; call that, or to go by the "
            "places of the rows, index the weight"
        )


def _is_small(weight: Watched, ids: Tensor) -> bool:
    table = weight._table
    if weight.numel() > SMALL or table.states or table.index.rows.ctx is not CPU:
        return False
    # A change of path has its cost, so batches near the limit keep to the last one.
    return ids.numel() <= (FEW_IDS * 3 // 2 if table.update_path == _SMALL_PATH else FEW_IDS)


def _densely(
    function: Callable[..., Tensor], ids: Tensor, weight: Watched, *options: object
) -> Tensor:
    """PyTorch's own lookup, whose dense gradient then needs no Python on its way to the step."""
    table = weight._table
    with table.guard.lock, private.without_dispatch():
        table.settle()
        rows = function(ids, weight, *options)
    table.why_dense = _IS_SMALL
    return rows


def _distinct(request: Request, *, pooled: bool) -> tuple[Tensor, Tensor, int | None]:
    """The ids, weight and padding_idx of a table that has only the rows in use.

    PyTorch's functions can then serve any rare option, at the cost of those rows.
    """
    ids, table = request.ids, request.weight._table
    distinct, places = torch.unique(ids, return_inverse=True)
    left_out = distinct != distinct if request.padding is None else distinct == request.padding
    with table.guard.lock, table.views.running():
        (small,) = look_up([request._replace(ids=distinct)])
        if pooled and table.states and table.index.grows:
            left_out |= from_dlpack(table.states.rows.locate(array_of(distinct), add=False)) < 0
    if not left_out.any():
        return places.to(ids.dtype), small, None
    padding = int(left_out.int().argmax())
    return places.masked_fill(left_out[places], padding).to(ids.dtype), small, padding


def _indexed(weight: Watched, ids: object) -> Any:
    """weight[ids]. The weight of a keyed table goes by place, as do all its operators."""
    if not (isinstance(ids, Tensor) and serves(weight, ids) and ids.dim()) or _is_left_alone(
        weight
    ):
        return NotImplemented
    if ids.numel() and ids.min() < 0:
        ids = ids.where((ids >= 0) | (ids < -len(weight)), ids + len(weight))
    return look_up([Request(weight, ids, "index")])[0]


def _selected(input: Watched, dim: object = None, index: object = None, **others: object) -> Any:
    if others or dim != 0 or not (isinstance(index, Tensor) and serves(input, index)):
        return NotImplemented
    if index.dim() != 1 or _is_left_alone(input):
        return NotImplemented
    return look_up([Request(input, index, "index_select")])[0]


def _is_left_alone(weight: Watched) -> bool:
    return weight._table.index.grows or (weight.numel() <= SMALL and not weight._table.states)


def _set_grad(weight: Watched, value: Tensor | None) -> Any:
    if value is not None and weight._lags():
        value = with_shape(value, weight.shape, weight._table)
    weight.grad = value


def _set_data(weight: Watched, value: Tensor) -> None:
    """After `weight.data += 1` the value is the weight itself, which may have grown."""
    on_weight = type(value) is Watched and value._table is weight._table and value._is_on_weight()
    if on_weight and weight._lags() and value.shape == weight._table.weight.spec.shape:
        return
    weight.data = value


Watched.served.update(
    {
        functional.embedding: embedding,
        functional.embedding_bag: embedding_bag,
        Tensor.__getitem__: _indexed,
        Tensor.index_select: _selected,
        torch.index_select: _selected,
        Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
        Tensor.grad.__set__: _set_grad,  # type: ignore[union-attr]
    }
)
