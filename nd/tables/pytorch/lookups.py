"""Lookups that autograd can differentiate, to a gradient of only the rows that they read."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from nd.tables.keyed.core import KeyedTable
from nd.tables.pytorch.gradient import Pending, TableGradient, own_part
from nd.tables.pytorch.memory import array_of, as_pytorch_runs, dense_of, never_compiled
from nd.tables.pytorch.watched import Watched
from operators.layers.embedding_bag import Bags
from opreg import Array
from opreg.core.errors import OpregRuntimeError
from opreg.device.context import array_module
from opreg.kernel.rows import gather_rows
from opreg.storage import Dense


def gathered(
    weight: Watched, rows: Array, shape: torch.Size, padding: int | None, sparse: bool
) -> torch.Tensor:
    """The located rows, laid out as `shape`. The padding row is read, but has no gradient."""
    table = weight._table.weight
    xp = array_module(table.spec.ctx)

    def bags() -> Bags:
        singles = Bags(xp, rows, xp.arange(len(rows) + 1))
        return singles if padding is None else singles.only(rows != padding)

    def fill(out: Dense) -> None:
        gather_rows(table, Dense(rows), out)

    return _looked_up(weight, shape, fill, bags, weight._table.gradient_rows(rows), sparse)


def pooled(weight: Watched, bags: Bags, sparse: bool) -> torch.Tensor:
    """A row for each bag of located rows."""
    table, shape = weight._table.weight, torch.Size([len(bags.bounds) - 1])
    listed = weight._table.gradient_rows(bags.ids)
    return _looked_up(
        weight, shape, lambda out: bags.pool(table, out), lambda: bags, listed, sparse
    )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Watched,
        shape: torch.Size,
        fill: Callable[[Dense], None],
        bags: Callable[[], Bags],
        listed: Callable[[Array], Array],
        sparse: bool,
    ) -> torch.Tensor:
        ctx.bags, ctx.sparse, ctx.spec = bags, sparse, weight._table.weight.spec
        ctx.listed, ctx.table = listed, weight._table
        out = torch.empty((*shape, ctx.spec.width), dtype=weight.dtype, device=weight.device)
        fill(Dense(array_of(out).reshape(shape.numel(), ctx.spec.width)))
        return out

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        shape = ctx.spec.shape
        if not isinstance(ctx.table, KeyedTable) or ctx.table.weight.spec.shape == shape:
            return _gradient(ctx, grad, shape), *(None,) * 5
        # The table has grown since, and autograd would take only a gradient of the old shape.
        if not torch.autograd._is_checkpoint_valid():  # type: ignore[no-untyped-call]
            raise OpregRuntimeError(
                "the table has grown since this lookup, so use plain backward()"
            )
        gradient = _gradient(ctx, grad, ctx.table.weight.spec.shape)
        torch.autograd.backward(ctx.table.param, gradient, create_graph=torch.is_grad_enabled())
        return (None,) * 6


def _gradient(ctx: Any, grad: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    with as_pytorch_runs(ctx.spec.ctx):
        bags = ctx.bags()
        if (ids := ctx.listed(bags.ids)) is not bags.ids:
            bags = bags._replace(ids=ids)
        rows = len(bags.bounds) - 1, shape[1]
        if torch.is_grad_enabled():
            return _differentiable(bags, grad.reshape(rows), shape, ctx.sparse)
        given = Dense(array_of(grad).reshape(rows))
        slices = bags.table_gradient(given, shape)
        borrowed = given if grad.is_contiguous() else None  # or else it is a copy already
        pending = Pending([own_part(slices, borrowed)], ctx.sparse, grad)
    # DistributedDataParallel asks in native code whether a gradient is sparse.
    real = ctx.sparse and torch.distributed.is_available() and torch.distributed.is_initialized()
    return pending.realized() if real else TableGradient.of(pending)


# Function's own apply() adds only what torch.func needs, and under that no lookup comes here.
_looked_up: Callable[..., torch.Tensor] = super(torch.autograd.Function, _Lookup).apply


def _differentiable(
    bags: Bags, grad: torch.Tensor, shape: tuple[int, ...], sparse: bool
) -> torch.Tensor:
    """The gradient from PyTorch's own operators, for create_graph=True."""
    rows, members, sizes = map(from_dlpack, (bags.ids, bags.bag_of_each(), bags.sizes()))
    slices = (grad / sizes.clamp(min=1)[:, None] if bags.mean else grad)[members]
    if bags.factors:
        factors = torch.empty(len(rows), dtype=grad.dtype, device=grad.device)
        dense_of(factors).array[...] = bags.factors.array
        slices = slices * factors[:, None]
    gradient: torch.Tensor = torch.ops.aten.embedding_backward(
        slices, rows, shape[0], -1, False, sparse
    )
    return gradient
