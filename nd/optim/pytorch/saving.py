"""State dicts, in the form that torch.optim's class of the same name writes and reads."""

import copy
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch

from nd.optim import saved
from nd.optim.pytorch import tensors
from nd.optim.pytorch.fallback import TorchFallback
from nd.tables.pytorch.sharded.saving import own_states
from nd.tables.pytorch.watched import table_of
from nd.tables.states import TableState
from nd.torch_bridge import memory
from nd.torch_bridge.private import tree_map
from nd.update.members import STEP
from nd.update.method import Method
from nd.update.parameters import Groups
from nd.update.states import State, States
from opreg.core.dtypes import DType
from opreg.core.inference import Shape

_BUFFER = "momentum_buffer"


def export(
    packed: dict[str, Any], groups: Groups, fallback: TorchFallback | None, sparse: Container[Any]
) -> None:
    """Edits what PyTorch has packed. Its tensors stay the live ones, so they can load in place."""
    states = packed["state"]
    for group, keys in zip(groups, packed["param_groups"], strict=True):
        for param, key in zip(group["params"], keys["params"], strict=True):
            if isinstance(states.get(key), TableState) and not states[key]:
                del states[key]
            eager = fallback and fallback.kind is torch.optim.Adagrad
            if eager and key not in states and _has_late_states(param):
                # Its other parameters have states from the start, so no loader would make these.
                first = torch.full_like(param, group["initial_accumulator_value"])
                states[key] = {STEP: tensors.new_count(0), "sum": first}
            if fallback and states.get(key):
                states[key] = _as_theirs(states[key], group, fallback, sparse=param in sparse)
                if not states[key]:
                    del states[key]
    states.update(
        {key: dict(each) for key, each in states.items() if isinstance(each, State | TableState)}
    )


def _has_late_states(param: torch.Tensor) -> bool:
    """A table gets Adagrad's at its first step. One that holds its own also saves them itself."""
    table = table_of(param)
    return bool(table and (table.sharding or not table.states))


def _as_theirs(
    state: Mapping[str, Any], group: Mapping[str, Any], fallback: TorchFallback, *, sparse: bool
) -> dict[str, Any]:
    own = dict(state)
    seeds_noise = group.get("stochastic_rounding") or group.get("state_dtype")
    if not (fallback.counts or seeds_noise):
        own.pop(STEP, None)
    if fallback.sparse_only and STEP in own:
        own[STEP] = int(own[STEP])
    # PyTorch's Nesterov step cannot add a dense buffer to a sparse gradient.
    if sparse and fallback.kind is torch.optim.SGD and own.get(_BUFFER) is not None:
        own[_BUFFER] = own[_BUFFER] if own[_BUFFER].is_sparse else own[_BUFFER].to_sparse(1)
    return own


class Loaded(NamedTuple):
    groups: list[dict[str, Any]]
    """As PyTorch's load_state_dict takes them."""
    states: States
    sparse: list[Any]
    """The parameters whose states were saved sparse."""


def loaded(method: Method, front: tensors.Tensors, groups: Groups, source: Any) -> Loaded:
    """Checks a state dict and copies its states, in their own precision."""
    source = _rejoined(source)
    matched = saved.match(method, groups, source, _described, tolerant=True, adapt=own_states)
    states, sparse = States(copy.deepcopy(matched.others)), []
    for param, state in matched.states:
        states[param] = State(
            (name, tensors.new_count(value) if name == STEP else _copy_for(front, value, param))
            for name, value in state.items()
        )
        if any(getattr(value, "is_sparse", False) for value in state.values()):
            sparse.append(param)
    pairs = zip(matched.options, groups, strict=True)
    packed = [{**options, "params": list(range(len(own["params"])))} for options, own in pairs]
    return Loaded(packed, states, sparse)


def _rejoined(source: Any) -> Any:
    """torch.distributed.checkpoint loads what is no tensor under "0", beside the old 0."""
    if not (isinstance(source, Mapping) and isinstance(source.get("state"), Mapping)):
        return source
    states = dict(source["state"])
    for key in [key for key in states if isinstance(key, int) and str(key) in states]:
        states[key] = {**states[key], **states.pop(str(key))}
    return {**source, "state": states}


def _described(value: Any) -> tuple[Shape, DType]:
    tensor = torch.tensor(value, device="cpu") if isinstance(value, float) else value
    dtype = memory.dtype_of(tensor)
    return memory.shape_of(tensor), dtype


def _copy_for(front: tensors.Tensors, entry: Any, param: torch.Tensor) -> Any:
    """Wrappers keep entries of their own in a state, which may be or hold anything."""

    def copy_of(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return copy.deepcopy(value)
        return front.copy_for(value, param)

    return tree_map(copy_of, entry)
