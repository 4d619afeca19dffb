"""Lets the states of another library's optimizer follow a keyed table's rows."""

import functools
import weakref
from typing import Any

import torch

from nd.tables.core import TableCore
from nd.tables.index import KeyedIndex
from nd.tables.pytorch.watched import Watched, table_of
from nd.torch_bridge.private import before_other_optimizers_step, without_torch_function
from nd.update.method import HasMethod
from opreg.storage.id_map import Ids

_Seen = dict[int, tuple[object, Ids]]
_seen: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Seen] = weakref.WeakKeyDictionary()
"""For an optimizer, by each table's serial: its states for that table, and whose rows they were."""


@functools.cache
def follow_other_optimizers() -> None:
    before_other_optimizers_step(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if isinstance(optimizer, HasMethod):
        return
    for group in optimizer.param_groups:
        for param in group["params"]:
            if (table := table_of(param)) and isinstance(table.index, KeyedIndex):
                with table.guard, without_torch_function():
                    param._ready()
                    _renew_states(optimizer, group, param, table, table.index)
                    table.index.stepped()


def _renew_states(
    optimizer: torch.optim.Optimizer,
    group: dict[str, Any],
    param: Watched,
    table: TableCore,
    index: KeyedIndex,
) -> None:
    """Lengthens the states that have a row for each of the weight's, and resets new ids' rows."""
    state, ids, seen = optimizer.state[param], index.rows.ids, _seen.setdefault(optimizer, {})
    known, before = seen.get(table.serial, (None, ids))
    before = before[: len(ids)] if known is state else ids
    seen[table.serial], (size, width) = (state, ids.copy()), table.weight.spec.shape
    fresh = torch.arange(size) >= len(before)
    fresh[: len(before)] = torch.from_numpy(before != ids[: len(before)])
    fresh[index.reused.sorted()] = True  # States that were loaded come with no ids to compare.
    # Of PyTorch's states, only Adagrad's and Rprop's do not start at zero.
    rate = group.get("initial_lr", group.get("lr", 0))
    initials = {"sum": group.get("initial_accumulator_value", 0), "step_size": rate}
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and value.dim() == 2 and value.shape[1] in (1, width):
            initial = float(initials.get(name, 0))
            longer = (0, 0, 0, size - len(value))
            state[name] = torch.nn.functional.pad(value.to_dense(), longer, value=initial)
            state[name][fresh] = initial
