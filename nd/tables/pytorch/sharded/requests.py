"""The arguments of F.embedding and F.embedding_bag on a sharded table, checked.

All mistakes must show here, before any exchange, where every rank learns of them.
"""

import typing
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from nd.tables.pytorch.sharded.share import Sharding
from nd.tables.pytorch.watched import Watched
from nd.torch_bridge import private
from opreg.core.errors import OpregIndexError, OpregTypeError, OpregValueError
from opreg.storage.id_map import Ids
from opreg.storage.indices import checked_bounds

Tensor = torch.Tensor


class Request(NamedTuple):
    weight: Watched
    sharding: Sharding
    ids: Ids
    """Flat, and on the host."""
    shape: torch.Size
    """The one that they came in."""
    padding: int | None
    renorm: tuple[float, float] | None
    """max_norm and norm_type."""
    sparse: bool
    admits: bool
    """Whether the table is keyed, and gives new ids rows."""
    bounds: Ids | None = None
    """Those of its bags, if it has any."""
    mode: str = "sum"
    factors: Tensor | None = None

    @property
    def in_kernels(self) -> bool:
        """Whether our kernels pool its rows."""
        learnt = self.factors is not None and self.factors.requires_grad
        return self.bounds is not None and self.mode != "max" and not learnt

    @property
    def fact(self) -> str:
        """What the ranks must agree on."""
        training = " in training" if self.admits else ""
        renorm = f" with max_norm={self.renorm[0]}" if self.renorm else ""
        return f"{self.sharding.name} of {self.weight.dtype}{training}{renorm}"


def rows_request(
    input: Tensor,
    weight: Watched,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    training: bool | None = None,
) -> Request:
    """A keyed table's layer tells whether it is training."""
    sharding = typing.cast(Sharding, weight._table.sharding)
    if private.is_transformed():
        raise OpregValueError(
            "a sharded table cannot be traced or transformed; what to_torch gives can be"
        )
    if scale_grad_by_freq:
        raise OpregValueError("scale_grad_by_freq would count one rank's ids alone; leave it out")
    if sharding.total is None and training is None:
        raise OpregValueError("only its own layer can look up ids in a keyed table")
    if padding_idx is not None and sharding.total is not None:
        if not -sharding.total <= padding_idx < sharding.total:
            raise OpregIndexError(f"padding_idx {padding_idx} is outside the {sharding.total} rows")
        padding_idx %= sharding.total
    ids = sharding.checked(_integers("ids", input))
    renorm = None if max_norm is None else (max_norm, norm_type)
    admits = sharding.total is None and bool(training) and weight.requires_grad
    return Request(weight, sharding, ids, input.shape, padding_idx, renorm, sparse, admits)


def bags_request(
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
) -> Request:
    options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    request, factors = rows_request(input, weight, *options, training=training), per_sample_weights
    if mode not in ("sum", "mean", "max"):
        raise OpregValueError(f"the mode must be sum, mean or max, not {mode!r:.80}")
    if factors is not None:
        wanted = input.shape, weight.dtype, weight.device
        if mode != "sum" or (factors.shape, factors.dtype, factors.device) != wanted:
            raise OpregValueError(
                "per_sample_weights need the mode sum, the shape of the ids, and the weight's "
                "dtype and device"
            )
        factors = factors.reshape(-1)
    bounds = _bounds(input, offsets, include_last_offset)
    return request._replace(bounds=bounds, mode=mode, factors=factors)


def _bounds(ids: Tensor, offsets: Tensor | None, include_last: bool) -> Ids:
    if ids.dim() == 2 and offsets is None:
        return np.arange(len(ids) + 1) * ids.shape[1]
    if ids.dim() != 1 or offsets is None or (starts := _integers("offsets", offsets)).ndim != 1:
        raise OpregValueError("bags take a matrix of ids, or a vector of ids and one of offsets")
    if include_last and not (len(starts) and starts[-1] == len(ids)):
        raise OpregValueError("with include_last_offset, the last offset is the number of ids")
    bounds: Ids = checked_bounds(starts[:-1] if include_last else starts, len(ids))
    return bounds


def _integers(name: str, tensor: object) -> Ids:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        kind = getattr(tensor, "dtype", type(tensor).__name__)
        raise OpregTypeError(f"the {name} must be a tensor of int32 or int64, not {kind}")
    values: Ids = tensor.contiguous().numpy(force=True)
    return values


REQUESTS: dict[object, Callable[..., Request]] = {
    functional.embedding: rows_request,
    functional.embedding_bag: bags_request,
}
