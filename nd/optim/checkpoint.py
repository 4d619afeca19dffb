"""An optimizer as one safetensors file: an array for each state, and all else as JSON beside them.

The array "3.exp_avg" is a state of the fourth parameter. Options are stored as the text that their
parsers read, which brings every number back exactly.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from nd.arrays.handle import wrap
from nd.files import safetensors
from nd.files.binary import Block
from nd.ndarray import NDArray
from nd.update.members import STEP
from nd.update.method import Method
from operators.schedules.policies import Schedule
from opreg.core.dtypes import DType
from opreg.core.errors import OpregValueError
from opreg.core.files import PathLike
from opreg.core.inference import Shape
from opreg.core.parsers import Float, as_text, parsed
from opreg.core.text import parse_json
from opreg.device.context import CPU, moved
from opreg.storage import Dense

FORMAT, VERSION = "opreg.optim", "1"


def write(path: PathLike, method: Method, contents: Mapping[str, Any]) -> None:
    """contents is like a state_dict, with storage in place of arrays."""
    keys = [key for group in contents["param_groups"] for key in group["params"]]
    states = [contents["state"].get(key, {}) for key in keys]
    arrays = {
        f"{number}.{name}": moved(value.to_dense(), CPU)
        for number, state in enumerate(states)
        for name, value in state.items()
        if name != STEP
    }
    groups = [_encoded(method, group) for group in contents["param_groups"]]
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "optimizer": method.name,
        "param_groups": json.dumps(groups, default=as_text),
        "steps": json.dumps([state.get(STEP) for state in states]),
    }
    safetensors.write(path, arrays, metadata)


def _encoded(method: Method, group: Mapping[str, Any]) -> dict[str, Any]:
    fields = {**group, **{name: as_text(value) for name, value in method.parse(group).items()}}
    if schedule := group.get("schedule"):
        fields["schedule"] = {"policy": schedule.policy, **schedule.args}
    return fields


@contextlib.contextmanager
def opened(path: PathLike, method: Method) -> Iterator[dict[str, Any]]:
    """Gives the like of a state_dict, with unread blocks in place of arrays."""
    with safetensors.opened(path) as table:
        metadata = table.metadata
        if metadata.get("format") != FORMAT:
            raise OpregValueError("this file was not written by an optimizer's save()")
        if (version := metadata.get("version")) != VERSION:
            raise OpregValueError(f"it has version {version!r:.20}, and this opreg reads {VERSION}")
        if (name := metadata.get("optimizer")) != method.name:
            raise OpregValueError(f"it holds the optimizer {name!r:.80}, not {method.name!r}")
        groups, steps = (parse_json(metadata.get(key, "0")) for key in ("param_groups", "steps"))
        if not (isinstance(groups, list) and isinstance(steps, list)):
            raise OpregValueError("its groups or step counts are missing")
        groups = [_decoded(method, group) for group in groups]
        keys = [key for group in groups for key in group["params"]]
        if not len(steps) == len(keys) == len(set(keys)):
            raise OpregValueError("it must list each parameter once, with a step count")
        states = {str(number): {STEP: step} for number, step in enumerate(steps)}
        for name, block in table.blocks.items():
            number, _, state = name.partition(".")
            if number not in states or state in ("", STEP):
                raise OpregValueError(f"the array {name!r:.80} is no state of any parameter")
            states[number][state] = block
        yield {"state": dict(zip(keys, states.values(), strict=True)), "param_groups": groups}


def _decoded(method: Method, fields: Any) -> dict[str, Any]:
    match fields:
        case {"params": [*keys]} if all(isinstance(key, int | str) for key in keys):
            group = {**fields, **method.parse(fields)}
        case _:
            raise OpregValueError("a group lacks its list of parameters")
    if "initial_lr" in group:
        group["initial_lr"] = parsed("initial_lr", Float(), group["initial_lr"])
    if isinstance(schedule := group.get("schedule"), dict) and "self" not in schedule:
        group["schedule"] = Schedule(schedule.pop("policy", None), **schedule)
    return group


def shape_of(block: Block) -> tuple[Shape, DType]:
    return block.shape, block.dtype


def read_for(block: Block, param: NDArray) -> NDArray:
    return wrap(Dense.adopt(moved(block.read(), param.context)))
