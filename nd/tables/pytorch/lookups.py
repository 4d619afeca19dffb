"""Lookups that autograd can differentiate, to a gradient of only the rows that they read."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.dlpack import from_dlpack

from nd.tables.core import Locks
from nd.tables.index import SparseGradient
from nd.tables.lookup import Lookup, catch_up, gradients, gradients_on_gpu, read_rows
from nd.tables.pytorch.gradient import RowSum, TableGradient, with_shape
from nd.tables.pytorch.watched import Watched
from nd.torch_bridge import private
from nd.torch_bridge.memory import array_of, never_compiled, strided_array_of, tensor_over
from nd.torch_bridge.private import without_torch_function
from opreg import Array
from opreg.core.errors import OpregError, placed
from opreg.device.context import CPU, context_of
from opreg.device.gpus import refuse_capture
from opreg.device.memory import address_of
from opreg.storage import Dense
from opreg.storage.checks import checked_at_once
from opreg.storage.indices import checked_bounds


class Request(NamedTuple):
    """A lookup that our own kernels serve, as its caller asks for it."""

    weight: Watched
    ids: torch.Tensor
    label: str
    """How errors name it."""
    sparse: bool = False
    padding: int | None = None
    training: bool = False
    renorm: tuple[float, float] | None = None
    """max_norm and norm_type."""
    offsets: torch.Tensor | int | None = None
    """Or the size of every bag."""
    factors: torch.Tensor | None = None
    mean: bool = False


class _Read(NamedTuple):
    """What a lookup's backward pass needs. It does not hold the weight."""

    lookup: Lookup
    shape: torch.Size
    """Of the result."""
    weight_shape: torch.Size
    sparse: bool


def look_up(requests: Sequence[Request], *, concat: bool = False) -> Sequence[torch.Tensor]:
    """The result of each, or one of them all side by side. They are on one device.

    Call it where no __torch_function__ is.
    """
    weights = [request.weight for request in requests]
    tables = [weight._table for weight in weights]
    with Locks(tables), tables[0].views.running():
        refuse_capture("a table's lookup needs the host; look the ids up outside the capture")
        reads = checked_at_once(lambda: _all_located(requests), together=True)
        catch_up([read.lookup for read in reads])
        for request, read in zip(requests, reads, strict=True):
            if request.renorm:
                _renorm(read.lookup, *request.renorm)
        if len(reads) > 1:
            for read in reads:
                read.lookup.check_not_evicted()
        together = concat and _lie_in_one(reads, weights)
        results: Sequence[torch.Tensor] = _apply(reads, together, *weights)
    return [torch.cat(tuple(results), -1)] if concat and not together else results


def _all_located(requests: Sequence[Request]) -> list[_Read]:
    """Keyed tables come last, so that none admits an id if anything else is bad."""
    reads = [None if each.weight._table.index.grows else _located(each) for each in requests]
    for request, read in zip(requests, reads, strict=True):
        if read is None and isinstance(request.offsets, torch.Tensor) and len(requests) > 1:
            with placed(request.label):
                checked_bounds(array_of(request.offsets), request.ids.numel())
    return [read or _located(request) for request, read in zip(requests, reads, strict=True)]


def _located(request: Request) -> _Read:
    weight, ids, label, sparse, padding, training, renorm, offsets, factors, mean = request
    table = weight._table
    weight._bind()
    trainable = weight.requires_grad and not table.unwritable
    if recorded := weight.requires_grad and torch.is_grad_enabled():
        table.cost.review(table.weight.spec)
        if table.states and weight.grad is None:
            table.index.forget_gradients()
    integers = array_of if table.index.rows.ctx is CPU else _integers_on_gpu
    try:
        lookup = Lookup(
            table,
            integers(ids),
            training=training and trainable,
            writing=recorded or renorm is not None,
            offsets=offsets if offsets is None or isinstance(offsets, int) else integers(offsets),
            factors=None if factors is None else Dense(array_of(factors).reshape(-1)),
            mean=mean,
            padding=padding,
        )
    except OpregError as error:
        raise error.within(label) from None
    if table.states:
        weight._follow()
        if recorded and type(weight.grad) is torch.Tensor and weight._lags():
            weight.grad = with_shape(weight.grad, weight.shape, table)
    leading = ids.shape if offsets is None else (len(lookup),)
    return _Read(lookup, torch.Size((*leading, table.weight.spec.width)), weight.shape, sparse)


def _integers_on_gpu(tensor: torch.Tensor) -> Array:
    """The kernel that checks them reads a column of a batch where it lies, which saves a launch."""
    return strided_array_of(tensor) if tensor.dim() == 1 else array_of(tensor)


def _renorm(lookup: Lookup, max_norm: float, norm_type: float) -> None:
    lookup.table.index.rows.note_changes(known := lookup.known)
    torch.embedding_renorm_(
        tensor_over(lookup.table.weight), from_dlpack(known), max_norm, norm_type
    )


def _lie_in_one(reads: Sequence[_Read], weights: Sequence[Watched]) -> bool:
    """Whether each result's rows can be every so many of one matrix's."""
    total, leading, dtype = (
        sum(read.shape[-1] for read in reads),
        reads[0].shape[:-1],
        weights[0].dtype,
    )
    return len(reads[0].lookup) > 0 and all(
        read.shape[:-1] == leading and weight.dtype is dtype and not total % read.shape[-1]
        for read, weight in zip(reads, weights, strict=True)
    )


def _parts(whole: torch.Tensor, reads: Sequence[_Read]) -> list[tuple[Dense, int]]:
    """For results that lie side by side: each as the rows of a matrix, and their pitch there."""
    flat, total, start, parts = array_of(whole).reshape(-1), whole.shape[-1], 0, []
    address, ctx = address_of(flat), context_of(flat)
    for read in reads:
        width = read.shape[-1]
        rows = flat[start : len(flat) - total + start + width].reshape(-1, width)
        parts.append((Dense.at(rows, address + start * flat.itemsize, ctx), total // width))
        start += width
    return parts


def _matrix(tensor: torch.Tensor, read: _Read) -> tuple[Dense, int]:
    return Dense(array_of(tensor).reshape(len(read.lookup), read.shape[-1])), 1


class _Lookups(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, reads: Sequence[_Read], together: bool, *weights: Watched
    ) -> tuple[torch.Tensor, ...]:
        ctx.reads, ctx.together = reads, together
        ctx.set_materialize_grads(False)
        device = weights[0].device
        if together:
            shape = (*reads[0].shape[:-1], sum(read.shape[-1] for read in reads))
            results = [torch.empty(shape, dtype=weights[0].dtype, device=device)]
            parts = _parts(results[0], reads)
        else:
            pairs = list(zip(reads, weights, strict=True))
            results = [torch.empty(r.shape, dtype=w.dtype, device=device) for r, w in pairs]
            parts = list(map(_matrix, results, reads))
            if len(reads) > 1:
                frozen = (
                    out for out, w in zip(results, weights, strict=True) if not w.requires_grad
                )
                ctx.mark_non_differentiable(*frozen)
        read_rows([each.lookup for each in reads], parts)
        return tuple(results)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        reads: Sequence[_Read] = ctx.reads
        found: list[torch.Tensor | None] = [None] * len(reads)
        own = grads * len(reads) if ctx.together else grads
        pairs = enumerate(zip(own, ctx.needs_input_grad[2:], strict=True))
        given = {at: grad for at, (grad, needed) in pairs if needed and grad is not None}
        plain = all(
            type(g) is torch.Tensor and private.has_storage(g) for g in grads if g is not None
        )
        with reads[0].lookup.table.views.running(), without_torch_function():
            if not plain or torch.is_grad_enabled() or private.is_transformed():
                for at, grad in _each_own(reads, given, ctx.together).items():
                    found[at] = _by_operators(reads[at], grad)
            elif given and reads[0].lookup.table.index.rows.ctx is not CPU:
                for at, gradient in _on_gpu(reads, _each_own(reads, given, ctx.together)).items():
                    found[at] = gradient
            elif given:
                if ctx.together:
                    every = _parts(_copy_of(next(iter(given.values()))), reads)
                    parts = [every[at] for at in given]
                else:
                    parts = [_matrix(_copy_of(grad), reads[at]) for at, grad in given.items()]
                slices = gradients([reads[at].lookup for at in given], parts)
                for (at, grad), own_slices in zip(given.items(), slices, strict=True):
                    found[at] = _carried(reads[at], own_slices, grad)
        return None, None, *found


# Under torch.func, no lookup comes here.
_apply = private.unchecked_apply(_Lookups)


def _each_own(
    reads: Sequence[_Read], given: dict[int, torch.Tensor], together: bool
) -> dict[int, torch.Tensor]:
    """Of results that lie side by side, each has been given the gradient of them all."""
    if not together:
        return given
    starts = [0, *itertools.accumulate(read.shape[-1] for read in reads)]
    return {at: grad.narrow(-1, starts[at], reads[at].shape[-1]) for at, grad in given.items()}


def _on_gpu(reads: Sequence[_Read], given: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """A table's whole gradient goes to one of its lookups: a dense one, if it has any."""
    own = [reads[at] for at in given]
    matrices = [
        strided_array_of(grad.reshape(len(read.lookup), read.shape[-1]))
        for read, grad in zip(own, given.values(), strict=True)
    ]
    slices = gradients_on_gpu([read.lookup for read in own], matrices)
    dense_last = sorted(given, key=lambda at: not reads[at].sparse)
    carriers = {reads[at].lookup.table: at for at in dense_last}
    return {at: _carried(reads[at], slices[table], given[at]) for table, at in carriers.items()}


def _copy_of(grad: torch.Tensor) -> torch.Tensor:
    """Whoever made it may write to it before the step."""
    return grad.clone(memory_format=torch.contiguous_format)


def _carried(read: _Read, slices: SparseGradient, like: torch.Tensor) -> torch.Tensor:
    total = RowSum([slices], read.sparse, like, read.lookup.table)
    # DistributedDataParallel asks in native code whether a gradient is sparse.
    distributed = (
        read.sparse and torch.distributed.is_available() and torch.distributed.is_initialized()
    )
    if distributed and not read.lookup.table.index.grows:
        return total.realized()
    return TableGradient.of(total, read.weight_shape)


def _by_operators(read: _Read, grad: torch.Tensor) -> torch.Tensor:
    """For a backward pass that is itself differentiated, batched or traced."""
    bags, table = read.lookup.gradient_bags(), read.lookup.table
    rows, members, sizes = map(from_dlpack, (bags.ids, bags.bag_of_each(), bags.sizes()))
    grad = grad.reshape(len(sizes), read.shape[-1])
    slices = (grad / sizes.clamp(min=1)[:, None] if bags.mean else grad).index_select(0, members)
    if bags.factors:
        slices = slices * tensor_over(bags.factors)[:, None]
    count = table.weight.spec.shape[0]
    gradient: torch.Tensor = torch.ops.aten.embedding_backward(
        slices, rows, count, -1, False, read.sparse
    )
    return (
        gradient
        if count == read.weight_shape[0]
        else with_shape(gradient, read.weight_shape, table)
    )
