"""How shares appear in state dicts, so that torch.distributed.checkpoint loads them on any ranks.

The weight of a table with so many rows is a DTensor, and so is each state that has rows. Those of a
keyed table are dicts instead, since no loader can know their length: under the number of each of
this rank's buckets are its ids and their rows. The weight's dict also tells how new rows start.
"""

import typing
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from nd.distributed.process_group import GroupWorld
from nd.distributed.routing import by_owner, from_all_owners
from nd.tables.index import WEIGHT
from nd.tables.lookup import Lookup
from nd.tables.pytorch.sharded.share import BUCKETS, Sharding, buckets_of, sharding_of
from nd.tables.pytorch.watched import Watched, table_of
from nd.tables.stored.describing import stored_part
from nd.tables.stored.entries import NEW_ROWS, entries_of
from nd.torch_bridge import dtensor
from nd.torch_bridge.memory import array_of, tensor_over
from nd.torch_bridge.private import without_torch_function
from nd.update.members import STEP
from nd.update.parameters import Groups
from opreg.core.errors import OpregError, OpregValueError, placed
from opreg.device.context import CPU, moved
from opreg.storage import Dense
from opreg.storage.keyed import IDS

Tensor = torch.Tensor


def _spread(weight: Watched, sharding: Sharding, rows: Tensor) -> object:
    """What a state dict has for a tensor with a row for each of the weight's."""
    sharding.check_whole()
    rows = rows.to_dense() if rows.is_sparse else rows
    if sharding.total is None:
        ids = stored_part(weight._table).rows.ids
        order, counts = by_owner(buckets_of(ids), BUCKETS)
        places = np.split(order, counts.cumsum()[:-1])
        return {
            str(at): (torch.from_numpy(ids[places[at]]), rows[torch.from_numpy(places[at])].cpu())
            for at in sharding.buckets
        }
    if not isinstance(sharding.world, GroupWorld) or sharding.world.size == 1:
        return rows
    return dtensor.in_runs(rows, sharding.total, sharding.world.group)


def _own_rows(sharding: Sharding, saved: object) -> Tensor:
    """This rank's part of a DTensor, or of a whole tensor."""
    if not isinstance(saved, Tensor) or saved.shape[:1] != (sharding.total,):
        found = tuple(saved.shape) if isinstance(saved, Tensor) else type(saved).__name__
        raise OpregValueError(f"expected a tensor of {sharding.total} rows, not {found}")
    if not dtensor.is_split(saved):
        return (saved.to_dense() if saved.is_sparse else saved)[sharding.start : sharding.stop]
    if not dtensor.is_run(saved, sharding.world.rank, sharding.world.size):
        raise _another_ranks()
    own: Tensor = dtensor.local(saved)
    return own


def _own_buckets(sharding: Sharding, saved: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """This rank's ids, and their rows."""
    if not all(str(at) in saved for at in sharding.buckets):
        raise _another_ranks()
    ids, rows = zip(*(saved[str(at)] for at in sharding.buckets), strict=True)
    return torch.cat(ids), torch.cat(rows)


def _another_ranks() -> OpregError:
    return OpregValueError(
        "these are another rank's rows; save and load with torch.distributed.checkpoint"
    )


def save_layer(layer: nn.Module, saved: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    weight = typing.cast(Watched, layer.weight)
    if keep_vars or not (sharding := sharding_of(weight)):
        type(layer)._save_to_state_dict(layer, saved, prefix, keep_vars)
        return
    with weight._table.guard:
        nn.Module._save_to_state_dict(layer, saved, prefix, False)
        saved[prefix + WEIGHT] = _spread(weight, sharding, saved[prefix + WEIGHT])
        if sharding.total is None:
            saved[prefix + WEIGHT][NEW_ROWS] = entries_of(weight._table)[NEW_ROWS].tobytes()


def load_layer(
    layer: nn.Module, saved: dict[str, Any], prefix: str, metadata: dict[str, Any], *more: Any
) -> None:
    """It takes what a layer that is not sharded has saved, too."""
    key, errors = prefix + WEIGHT, more[-1]
    sharding, known = sharding_of(layer.weight), len(errors)
    if sharding and key in saved:
        try:
            if sharding.total is None:
                _unpack(sharding, saved, prefix)
                # Loaded states already lie with their ids, whichever load comes first.
                stored_part(table_of(layer.weight)).ahead_of_rows = False
            else:
                saved[key] = _own_rows(sharding, saved[key])
        except OpregError as error:
            errors.append(f"{key}: {error}")
            return
    is_given, metadata = key in saved, {**metadata, "assign_to_params_buffers": False}
    type(layer)._load_from_state_dict(layer, saved, prefix, metadata, *more)
    if sharding and is_given and len(errors) == known:
        sharding.torn = False


def _unpack(sharding: Sharding, saved: dict[str, Any], prefix: str) -> None:
    """Puts in the entries of an ordinary keyed table that has this rank's ids."""
    if isinstance(given := saved[prefix + WEIGHT], Mapping):
        saved[prefix + IDS], saved[prefix + WEIGHT] = _own_buckets(sharding, given)
        saved[prefix + NEW_ROWS] = torch.frombuffer(bytearray(given[NEW_ROWS]), dtype=torch.uint8)
    elif (ids := saved.get(prefix + IDS)) is not None and ids.shape == given.shape[:1]:
        owners = torch.from_numpy(buckets_of(ids.cpu().numpy())) % sharding.world.size
        own = owners == sharding.world.rank
        saved[prefix + IDS], saved[prefix + WEIGHT] = ids[own], given[own]


def _has_rows(name: str, value: object) -> bool:
    return name != STEP and (isinstance(value, Mapping) or getattr(value, "ndim", 0) > 0)


def spread_states(packed: dict[str, Any], groups: Groups) -> None:
    """Edits an optimizer's state dict."""
    for group, keys in zip(groups, packed["param_groups"], strict=True):
        for param, key in zip(group["params"], keys["params"], strict=True):
            if (sharding := sharding_of(param)) and (state := packed["state"].get(key)):
                packed["state"][key] = {
                    name: _spread(param, sharding, each) if _has_rows(name, each) else each
                    for name, each in state.items()
                }


def own_states(param: Watched, state: dict[str, Any]) -> None:
    """The reverse, for one parameter's state."""
    if not (sharding := sharding_of(param)):
        return
    for name in [name for name, each in state.items() if _has_rows(name, each)]:
        with placed(name):
            if sharding.total is not None:
                state[name] = _own_rows(sharding, state[name])
            elif isinstance(state[name], Mapping):
                state[name] = _by_place(param, name, *_own_buckets(sharding, state[name]))
            else:
                raise OpregValueError("the states of a keyed table that was not sharded lack ids")


def _by_place(weight: Watched, name: str, ids: Tensor, rows: Tensor) -> Tensor:
    """A keyed table's column. It gains the ids that it lacks, as the model may be loaded later."""
    table = weight._table
    with table.guard, table.views.running(), without_torch_function():
        places = Lookup(table, ids.numpy(), training=True, writing=False).places
        places = torch.from_numpy(moved(places, CPU))
        weight.grad = None
        weight._take_shape()
        states = stored_part(table)
        column = rows.new_zeros(states.rows.size, *rows.shape[1:])
        if name in states.columns:
            first = np.array(states.columns[name].first_rows(states.rows.ids), np.float64)
            column[: states.rows.count] = torch.from_numpy(first)
    column[places] = rows
    return column


def gathered(weight: Tensor) -> dict[str, Tensor]:
    """The whole weight, and a keyed table's ids."""
    sharding = typing.cast(Sharding, sharding_of(weight))
    world, table = sharding.world, typing.cast(Watched, weight)._table
    with world.guard, table.views.running():
        with world.agreed("to_torch") as facts:
            facts.append(sharding.name)
            sharding.check_whole()
            keyed = sharding.total is None
            ids = stored_part(table).rows.ids if keyed else np.empty(0, np.int64)
            own = array_of((weight.detach()[: len(ids)] if keyed else weight.detach()).clone())
        if keyed:
            rows, ids = from_all_owners(world, own, ids)
        else:
            rows = world.gather(own, np.diff(sharding.bounds))
        whole = tensor_over(Dense(rows)).clone() if rows.size else weight.new_empty(rows.shape)
    return {WEIGHT: whole, IDS: torch.from_numpy(ids.copy())}
