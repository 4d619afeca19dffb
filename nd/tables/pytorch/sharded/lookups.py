"""Looks up sharded tables, any number of them in the same few exchanges."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.nn import functional
from torch.utils.dlpack import from_dlpack

from nd.distributed.routing import Routes, Shipment, transposed
from nd.distributed.world import World
from nd.tables.core import Locks
from nd.tables.lookup import Lookup, catch_up
from nd.tables.pytorch.sharded.gradient import Part, Unsent, UnsentGradient, one_each
from nd.tables.pytorch.sharded.requests import Request
from nd.tables.pytorch.sharded.share import Distinct, Sharding, row_type
from nd.torch_bridge import private
from nd.torch_bridge.memory import array_of, dense_of, never_compiled, tensor_over
from nd.torch_bridge.running import as_pytorch_runs
from operators.layers.embedding_bag import Bags
from opreg import Array
from opreg.core.errors import OpregRuntimeError, OpregValueError
from opreg.device.context import CPU, Context, array_module, moved
from opreg.kernel.rows import gather_rows, sum_rows
from opreg.storage import Dense
from opreg.storage.id_map import Ids

_ACTION = "a lookup in sharded tables"
Tables: TypeAlias = Sequence[Sequence[Request]]
"""For each table of a call, the requests to it."""


class _Source(NamedTuple):
    rows: Dense
    places: Array
    """Where each distinct id of one table has its row."""


class _Read(NamedTuple):
    """What one request has read, and its backward pass needs. It does not hold the weight."""

    distinct: Distinct
    """Of all the requests to its table."""
    places: Array
    """Of its ids among those."""
    counted: Array | None
    """Which of its ids have a gradient, unless all do."""
    bags: Bags | None
    """If the kernels pool its rows: those that count."""
    sharding: Sharding
    sparse: bool
    weight_shape: torch.Size


def look_up(world: World, ask: Callable[[], Sequence[Request]]) -> list[torch.Tensor]:
    """The result of each request. If `ask` or a lookup fails on any rank, all raise."""
    with world.guard, private.without_torch_function():
        with world.agreed(_ACTION) as facts:
            requests = ask()
            facts += [request.fact for request in requests]
            tables = _by_table(world, requests)
            wanted = [_distinct(own) for own in tables]
        if not requests:
            return []
        ctx = requests[0].weight._table.index.rows.ctx
        with as_pytorch_runs(ctx):
            reads, sources = {}, {}
            fetched = _fetched(world, tables, wanted, ctx)
            for own, distinct, (source, present) in zip(tables, wanted, fetched, strict=True):
                start = 0
                for request in own:
                    places = distinct.places[start : start + len(request.ids)]
                    reads[id(request)] = _read(request, distinct, places, present, ctx)
                    sources[id(request)] = source
                    start += len(places)
            in_order = [reads[id(request)] for request in requests]
            weights = [request.weight for request in requests]
            results = _apply(in_order, [sources[id(request)] for request in requests], *weights)
            return list(map(_finished, requests, in_order, results))


def _fetched(
    world: World, tables: Tables, wanted: Sequence[Distinct], ctx: Context
) -> list[tuple[_Source, Array | None]]:
    """The rows that each table's requests want, and what _presence says of them."""
    sent = np.array([each.counts for each in wanted])
    routes = Routes(world, [each.ids for each in wanted], sent, transposed(world, sent))
    cores = [own[0].weight._table for own in tables]
    # An owner that makes rows may lack the disk for them, or its init= may fail.
    with world.agreed(_ACTION) if any(t.states for t in cores) else contextlib.nullcontext():
        rows = routes.from_owners(list(map(row_type, cores)), ctx)
        found = _serve(tables, routes.ids, rows)
    rows.send()
    return [
        (_Source(Dense(rows.rows[at]), moved(rows.targets[at], ctx)), present)
        for at, present in enumerate(_presence(routes, tables, found))
    ]


def _by_table(world: World, requests: Sequence[Request]) -> list[list[Request]]:
    tables: dict[int, list[Request]] = {}
    for request in requests:
        if (
            request.sharding.world is not world
            or request.weight.device != requests[0].weight.device
        ):
            raise OpregValueError("the tables of one call must have one process group and device")
        request.weight._bind()
        (table := request.weight._table).cost.review(table.weight.spec)
        tables.setdefault(id(request.weight), []).append(request)
    return list(tables.values())


def _distinct(requests: Sequence[Request]) -> Distinct:
    first, *others = requests
    ids = np.concatenate([each.ids for each in requests]) if others else first.ids
    return first.sharding.distinct(ids)


def _serve(tables: Tables, ids: Sequence[Ids], rows: Shipment) -> list[Array]:
    """Puts in the rows that all ranks want of this one. Returns their places, or -1 if absent."""
    weights = [own[0].weight for own in tables]
    with Locks(weight._table for weight in weights):
        lookups = list(map(_located, tables, ids))
        catch_up(lookups)
        for at, (own, lookup) in enumerate(zip(tables, lookups, strict=True)):
            if not len(lookup):
                continue
            for renorm in filter(None, (request.renorm for request in own)):
                lookup.table.index.rows.note_changes(known := lookup.known)
                torch.embedding_renorm_(
                    tensor_over(lookup.table.weight), from_dlpack(known), *renorm
                )
            source, places = lookup.source()
            targets = Dense(moved(rows.sources[at], source.spec.ctx))
            groups = one_each(places)._replace(rows=targets)
            sum_rows(source, groups, Dense(rows.rows[at]), scattered=True)
    return [lookup.places for lookup in lookups]


def _located(requests: Sequence[Request], ids: Ids) -> Lookup:
    weight, sharding = requests[0].weight, requests[0].sharding
    table = weight._table
    recorded = weight.requires_grad and torch.is_grad_enabled()
    writing = recorded or any(request.renorm for request in requests)
    own = moved(ids - sharding.start, table.index.rows.ctx)
    lookup = Lookup(table, own, training=any(r.admits for r in requests), writing=writing)
    if table.states:
        weight._follow()
    return lookup


def _presence(routes: Routes, tables: Tables, found: Sequence[Array]) -> list[Array | None]:
    """For each keyed table that admits no ids, which of the distinct ones it has."""
    closed = [own[0].sharding.total is None and not any(r.admits for r in own) for own in tables]
    if not any(closed):
        return [None] * len(tables)
    flags = routes.from_owners([((), np.dtype(bool))] * len(tables), CPU)
    for at, places in enumerate(found):
        flags.rows[at][flags.sources[at]] = moved(places, CPU) >= 0
    flags.send()
    return [flags.rows[at][flags.targets[at]] if each else None for at, each in enumerate(closed)]


def _read(
    request: Request, distinct: Distinct, places: Ids, present: Array | None, ctx: Context
) -> _Read:
    counted = None if present is None else present[places]
    if request.padding is not None:
        unpadded = request.ids != request.padding
        counted = unpadded if counted is None else counted & unpadded
    counted, places = None if counted is None else moved(counted, ctx), moved(places, ctx)
    bags = None
    if request.in_kernels:
        factors = None if request.factors is None else Dense.copy_of(array_of(request.factors))
        bounds, mean = moved(request.bounds, ctx), request.mode == "mean"
        bags = Bags(array_module(ctx), places, bounds, factors, mean)
        bags = bags if counted is None else bags.only(counted)
    shape = request.weight.shape
    return _Read(distinct, places, counted, bags, request.sharding, request.sparse, shape)


def _finished(request: Request, read: _Read, rows: torch.Tensor) -> torch.Tensor:
    """PyTorch pools the rows where our kernels do not."""
    if request.in_kernels:
        return rows
    if request.bounds is None:
        return rows if request.shape == (len(rows),) else rows.view(*request.shape, rows.shape[1])
    each, factors = Bags(np, np.arange(len(rows)), request.bounds), request.factors
    each = each if read.counted is None else each.only(moved(read.counted, CPU))
    kept, bounds = (torch.from_numpy(array).to(rows.device) for array in (each.ids, each.bounds))
    factors = None if factors is None else factors[kept]
    return functional.embedding_bag(
        kept, rows, bounds[:-1], mode=request.mode, per_sample_weights=factors
    )


class _Fetched(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        reads: Sequence[_Read],
        sources: Sequence[_Source],
        *weights: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        ctx.reads, results = reads, []
        ctx.set_materialize_grads(False)
        for read, (rows, targets), weight in zip(reads, sources, weights, strict=True):
            count = len(read.places) if read.bags is None else len(read.bags.bounds) - 1
            out = torch.empty(count, rows.spec.width, dtype=weight.dtype, device=weight.device)
            if read.bags is None:
                gather_rows(rows, Dense(targets[read.places]), dense_of(out))
            else:
                read.bags._replace(ids=targets[read.bags.ids]).pool(rows, dense_of(out))
            results.append(out)
        pairs = zip(results, weights, strict=True)
        ctx.mark_non_differentiable(*(out for out, weight in pairs if not weight.requires_grad))
        return tuple(results)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled() or private.is_transformed():
            raise OpregRuntimeError(
                "the gradient of a sharded table cannot be differentiated, batched or traced"
            )
        each = zip(ctx.reads, grads, ctx.needs_input_grad[2:], strict=True)
        found = (_gradient(r, g) if needed and g is not None else None for r, g, needed in each)
        return None, None, *found


_apply = private.unchecked_apply(_Fetched)


def _gradient(read: _Read, grad: torch.Tensor) -> UnsentGradient:
    sharding, (ids, counts, _) = read.sharding, read.distinct
    # The mean over the ranks, as DistributedDataParallel takes it. The copy is needed anyway.
    slices = dense_of(torch.div(grad, sharding.world.size, out=grad.new_empty(grad.shape)))
    ctx, bags = slices.spec.ctx, read.bags
    with as_pytorch_runs(ctx):
        if bags is None:
            bags = Bags(array_module(ctx), read.places, one_each(read.places).starts.array)
            bags = bags if read.counted is None else bags.only(read.counted)
        gradient = bags.table_gradient(slices, (len(ids), slices.spec.width))
        if len(listed := moved(gradient.rows.array, CPU)) < len(ids):
            ids, counts = ids[listed], np.diff(listed.searchsorted(counts.cumsum()), prepend=0)
    part = Part(ids, counts, gradient.values, gradient.groups)
    unsent = Unsent(sharding, [part], sparse=read.sparse)
    return UnsentGradient.of(unsent, read.weight_shape, grad)
