"""The step of an optimizer that has sharded tables. All ranks take it, or none."""

import contextlib
import functools
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from nd.distributed.process_group import GroupWorld
from nd.distributed.routing import Routes, transposed
from nd.distributed.world import World, progress
from nd.tables.pytorch.gradient import RowSum, TableGradient
from nd.tables.pytorch.sharded.gradient import UnsentGradient, merged
from nd.tables.pytorch.sharded.share import Sharding, row_type, sharding_of
from nd.tables.pytorch.watched import Watched
from nd.torch_bridge.dtensor import Ranks
from nd.torch_bridge.private import before_other_optimizers_step, without_torch_function
from nd.torch_bridge.running import as_pytorch_runs
from nd.update.engine import Engine
from nd.update.members import STEP
from nd.update.method import HasMethod, Method
from nd.update.parameters import Groups, params_of
from nd.update.reach import mixes_rows
from opreg import Array
from opreg.core.errors import OpregError, OpregValueError
from opreg.device.context import moved
from opreg.kernel.rows import sum_rows
from opreg.runtime.totals import Results
from opreg.storage import SUMMED_SLICES, Dense, RowSlices, group_rows
from opreg.storage.id_map import Ids

_ACTION = "a step of sharded tables"
_NO_GRADIENT, _SPARSE, _DENSE = range(3)
"""A table's gradient is of the highest kind that any rank has."""
Shares = dict[Watched, Sharding]


class _Team:
    """The ranks, as one optimizer's engine knows them."""

    def __init__(self, world: World) -> None:
        self.world, self.preparing = world, contextlib.ExitStack()
        self.has_begun = False
        """Whether all ranks were ready for the present step."""
        self.checked_rules: list[object] = []
        self._failure: OpregError | None = None

    def is_copy(self, param: object) -> bool:
        return self.world.rank > 0 and not sharding_of(param)

    def combining(self, results: Results) -> Callable[[], None]:
        if not isinstance(world := self.world, GroupWorld):
            return lambda: None
        combine = Ranks((world.group,), world.device).combining(results)

        def combine_in_touch() -> None:
            self.has_begun = False  # Until it has the sums, a step writes no row.
            with world.in_touch():
                combine()
            self.has_begun = True

        return combine_in_touch

    def all_ready(self) -> bool:
        try:
            self.preparing.close()
        except OpregError as error:
            self._failure = error
        self.has_begun = self._failure is None
        return self.has_begun

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure


@functools.cache
def expect_sharded_tables() -> None:
    """Until this is called, no optimizer looks for them."""
    before_other_optimizers_step(_refuse_other_optimizer)


def _refuse_other_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if isinstance(optimizer, HasMethod):
        return
    for weight, sharding in _shares(optimizer.param_groups).items():
        if weight.requires_grad:
            raise OpregValueError(
                f"{type(optimizer).__name__} cannot send the gradient of {sharding.name} to the "
                "rows' owners; step sharded tables with an optimizer of opreg.torch_optim"
            )


def _shares(groups: Groups) -> Shares:
    with without_torch_function():
        return {param: each for param in params_of(groups) if (each := sharding_of(param))}


def together(
    engine: Engine[torch.Tensor], method: Method, groups: Groups, states: Mapping[Any, Any]
) -> contextlib.AbstractContextManager[None]:
    """Surrounds a step. Within it, each sharded weight has the gradient of its own rows."""
    shares = _shares(groups) if expect_sharded_tables.cache_info().currsize else {}
    world = next(iter(shares.values())).world if shares else None
    if world is not getattr(engine.team, "world", None):
        engine.reset()
        engine.team = _Team(world) if world else None
    if not isinstance(team := engine.team, _Team):
        return contextlib.nullcontext()
    return _step(team, shares, method, groups, states)


@contextlib.contextmanager
def _step(
    team: _Team, shares: Shares, method: Method, groups: Groups, states: Mapping[Any, Any]
) -> Iterator[None]:
    world, team.has_begun = team.world, False
    with world.guard, without_torch_function():
        with world.agreed(_ACTION) as facts:
            _check(team, shares, method, groups)
            facts += _facts(shares, method, groups, states)
        before = {weight: weight.grad for weight in shares}
        try:
            arrived = _sent(world, shares)
            with team.preparing:
                # The engine ends this, once it has all that it needs. It may lack memory or disk.
                team.preparing.enter_context(world.agreed(_ACTION))
                for weight, make_gradient in arrived.items():
                    weight.grad = make_gradient()
                yield
        except BaseException:
            for sharding in shares.values():
                sharding.torn |= team.has_begun
            raise
        finally:
            for weight, gradient in before.items():
                _put_back(weight, gradient)


def _put_back(weight: Watched, gradient: torch.Tensor | None) -> None:
    """A keyed weight may have grown in the step."""
    if gradient is None:
        weight.grad = None
    elif type(gradient) is UnsentGradient:
        same = gradient.shape == weight.shape
        weight.grad = (
            gradient if same else UnsentGradient.of(gradient._unsent, weight.shape, weight)
        )


def _check(team: _Team, shares: Shares, method: Method, groups: Groups) -> None:
    first = next(iter(shares))
    for weight, sharding in shares.items():
        sharding.check_whole()
        if sharding.world is not team.world or weight.device != first.device:
            raise OpregValueError(
                "the sharded tables of one optimizer must have one process group and device"
            )
    for group in groups:
        if not (own := [param for param in group["params"] if param in shares]):
            continue
        weight, setup = own[0], method.read(group)
        if (rule := (id(group), setup.outline())) in team.checked_rules:
            continue
        spec = weight._table.weight.spec
        if group.get("differentiable") or mixes_rows(setup, spec.but(shape=(2, spec.width))):
            raise OpregValueError(
                f"this update needs all rows of {shares[weight].name} at once, but each rank has "
                "only its own; give the sharded tables another optimizer"
            )
        team.checked_rules.append(rule)


def _facts(shares: Shares, method: Method, groups: Groups, states: Mapping[Any, Any]) -> list[str]:
    """What the ranks must agree on, to make the same exchanges and the same step."""
    facts = []
    for weight, sharding in shares.items():
        given = type(weight.grad) not in (UnsentGradient, type(None))
        facts.append(sharding.name + " with a gradient that was assigned" * given)
        facts.append(progress(int((states.get(weight) or {}).get(STEP, 0))))
    for group in groups:
        options = ((name, group.get(name)) for name in method.params)
        facts += [f"{k}={v}" for k, v in options if isinstance(v, int | float | tuple | None)]
        graded = sum(param.grad is not None for param in group["params"] if param not in shares)
        facts.append(f"gradients for {graded} other parameters")
    return facts


def _sent(world: World, shares: Shares) -> dict[Watched, Callable[[], torch.Tensor]]:
    """Sends the gradients to their rows' owners. Each function makes one of what has come here."""
    parts, kinds = {}, np.zeros((len(shares), world.size), np.int64)
    sent = np.zeros_like(kinds)
    for at, (weight, sharding) in enumerate(shares.items()):
        if type(weight.grad) is UnsentGradient:
            unsent = weight.grad._unsent
            kinds[at] = _SPARSE if unsent.sparse else _DENSE
            if unsent.parts:
                parts[weight] = merged(sharding, unsent.parts)
                sent[at] = parts[weight].counts
    kinds, received = np.split(transposed(world, np.concatenate([kinds, sent])), 2)
    weights = {
        w: kind for w, kind in zip(shares, kinds.max(1), strict=True) if kind != _NO_GRADIENT
    }
    if not weights:
        return {}
    graded = kinds.max(1) != _NO_GRADIENT
    ids = [parts[weight].ids if weight in parts else np.empty(0, np.int64) for weight in weights]
    ctx = next(iter(weights))._table.index.rows.ctx
    with as_pytorch_runs(ctx):
        routes = Routes(world, ids, sent[graded], received[graded])
        sums = routes.to_owners([row_type(weight._table) for weight in weights], ctx)
        for at, weight in enumerate(weights):
            if part := parts.get(weight):
                groups = part.groups._replace(rows=Dense(moved(sums.sources[at], ctx)))
                sum_rows(part.slices, groups, Dense(sums.rows[at]), scattered=True)
        sums.send()
    return {
        weight: functools.partial(
            _received, weight, routes.ids[at], sums.rows[at], sums.targets[at], kind == _SPARSE
        )
        for at, (weight, kind) in enumerate(weights.items())
    }


def _received(weight: Watched, ids: Ids, rows: Array, places: Ids, sparse: bool) -> torch.Tensor:
    """The gradient of this rank's share, of which rows[places[i]] is a term for ids[i]."""
    table = weight._table
    weight._bind()
    ctx, ids = table.index.rows.ctx, ids - typing.cast(Sharding, table.sharding).start
    if not table.weight.spec.size:
        return torch.zeros_like(weight)
    with table.guard.lock, as_pytorch_runs(ctx):
        listed = moved(ids, ctx)
        if table.index.grows:
            listed = table.index.locate(listed, training=False, writing=True)
            if table.index.lacks_some(listed):
                raise OpregValueError("the table was loaded between a lookup and its step")
        shape = table.weight.spec.shape
        groups = group_rows(listed, shape[0])
        groups = groups._replace(order=Dense(moved(places, ctx)[groups.order.array]))
        slices = RowSlices(Dense(rows), groups, shape, SUMMED_SLICES)
    return TableGradient.of(RowSum([slices], bool(sparse), weight, table), weight.shape)
