"""What a resumed optimizer takes from saved states: attributes, a schedule, and master weights."""

import copy
import inspect
import numbers
from collections.abc import Mapping
from typing import Any

from nd import lr_scheduler
from nd.ndarray import NDArray
from nd.optimizer.base import Optimizer, is_narrow
from nd.optimizer.saving import Saved, is_data, mapped
from opreg.core.dtypes import FLOAT32
from opreg.core.errors import OpregValueError

SCHEDULE = "lr_scheduler"
# These are saved in another form, or belong to the program and not to the run.
_UNSAVED = {SCHEDULE, "idx2name", "param_dict", "sym_info", "_index_update_count", "_options"}
_RATES = ("lr_mult", "wd_mult", "_last_rates")
_BY_INDEX = (*_RATES, "_summed_rows")
_WARMUP = ("warmup_steps", "warmup_begin_lr", "warmup_mode")


def options_of(optimizer: Optimizer, *, whole: bool) -> dict[str, Any]:
    """The attributes that mark its progress or, if whole, all that are data."""
    options = {name: getattr(optimizer, name) for name in optimizer._progress}
    if not whole:
        return options
    options |= {k: v for k, v in _data_of(optimizer).items() if k not in _UNSAVED}
    options.pop("_unmatched", None)
    if (scheduler := optimizer.lr_scheduler) is None:
        return options | {SCHEDULE: None}
    rate = float(optimizer.learning_rate)
    return options | {SCHEDULE: (_name_of(type(scheduler)), _data_of(scheduler), rate)}


def _data_of(owner: object) -> dict[str, Any]:
    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if is_data(value)}


def _name_of(kind: type) -> str:
    return kind.__name__ if kind.__module__ == lr_scheduler.__name__ else f"class {kind.__name__}"


def renumbered(saved: Saved, names: Mapping[Any, str]) -> Saved:
    """The same states, under the indices that their weights' names have now."""
    indices, moves = {name: index for index, name in names.items()}, {}
    for index, name in saved.names.items():
        if name in indices:
            moves[index] = index if names.get(index) == name else indices[name]
        elif names and index in saved.states:
            raise OpregValueError(f"the states are also those of {name!r}, which is no parameter")

    def moved(entries: dict[Any, Any]) -> dict[Any, Any]:
        return {moves.get(index, index): value for index, value in entries.items()}

    options = {
        name: moved(value) if name in _BY_INDEX and isinstance(value, dict) else value
        for name, value in saved.options.items()
    }
    return saved._replace(states=moved(saved.states), counts=moved(saved.counts), options=options)


def attributes_from(saved: Saved, optimizer: Optimizer) -> dict[str, Any]:
    """The checked attributes with which the optimizer goes on. It is not changed."""
    options, known = dict(saved.options), options_of(optimizer, whole=False)
    dumped = "lr" in options
    schedule = options.pop(SCHEDULE, ())
    known |= {name: value for name, value in vars(optimizer).items() if name not in _UNSAVED}
    built_in = type(optimizer).__module__ == "nd.optimizer"
    for name, value in options.items():
        # A class of the user's may make attributes as it goes.
        if name not in known and (built_in or hasattr(optimizer, name)):
            raise OpregValueError(f"the states set {name!r}, which is no option of {saved.kind}")
        if not _may_replace(known.get(name), value, name):
            raise OpregValueError(f"the states cannot set {name} to {value!r:.80}")
    if saved.version == 1:
        first = options.get("begin_num_update", optimizer.begin_num_update)
        options["num_update"] = max(saved.counts.values(), default=first)
    if dumped:
        count = options.get("num_update", optimizer.num_update)
        options[SCHEDULE] = _scheduler(schedule, optimizer.lr_scheduler, count)
        options["idx2name"] = optimizer.idx2name or saved.names
    trial = copy.copy(optimizer)
    vars(trial).update(options)
    trial._check_options()
    return options | {"_index_update_count": saved.counts}


def _may_replace(old: object, new: object, name: str) -> bool:
    if name in ("num_update", "begin_num_update"):
        return isinstance(new, int) and new >= 0
    if name in ("lr", "wd", "rescale_grad"):
        return isinstance(new, numbers.Real | NDArray)
    if name in _RATES:
        return isinstance(new, dict) and all(isinstance(x, numbers.Real) for x in new.values())
    return isinstance(new, dict) or not isinstance(old, dict)


def _scheduler(saved: Any, present: Any, count: int) -> Any:
    """A file holds no code, so any scheduler but ours must be there already."""
    if saved is None:
        return None
    if saved == () and present is not None:  # Version 1 left it out.
        return present
    match saved:
        case str(kind), dict(fields), float(rate):
            if kind in lr_scheduler.__all__:
                present = _built_in(getattr(lr_scheduler, kind), fields)
            elif _name_of(type(present)) == kind and fields:
                present = copy.copy(present)
                vars(present).update(fields)
            if present is not None and present(count) == rate:
                return present
    raise OpregValueError(
        "the states were saved with an lr_scheduler that they cannot hold; "
        "make the optimizer with that same one first"
    )


def _built_in(kind: type[lr_scheduler.LRScheduler], fields: dict[str, Any]) -> Any:
    """Its constructor checks the numbers."""
    given = {"pwr": fields.get("power"), **fields}
    names = [*inspect.signature(kind).parameters, *_WARMUP]
    try:
        scheduler = kind(**{name: given[name] for name in names if name in given})
        for name in ("base_lr", "warmup_final_lr", "base_lr_orig"):
            setattr(scheduler, name, float(fields.get(name, fields["_base_lr"])))
    except (KeyError, TypeError, ValueError) as error:
        raise OpregValueError(f"the states' lr_scheduler is invalid: {error}") from None
    return scheduler


def in_todays_order(saved: Saved, optimizer: Optimizer) -> dict[Any, Any]:
    """Version 1 put the master weight first for every class."""
    own_states = type(optimizer).create_state.__module__ != "nd.optimizer.fused"
    asked = saved.options.get("multi_precision", vars(optimizer).get("multi_precision"))
    if saved.version > 1 or (own_states and not asked):
        return saved.states
    return {
        index: optimizer._paired(*state) if _is_pair(state) else state
        for index, state in saved.states.items()
    }


def _is_pair(state: object) -> bool:
    return isinstance(state, tuple) and len(state) == 2


def fitted(optimizer: Optimizer, index: Any, weight: NDArray, state: Any) -> Any:
    """A loaded state on its weight's device, with a master weight if it should have one."""
    state = mapped(state, lambda array: array.as_in_context(weight.context))
    if not is_narrow(weight):
        return state
    fresh = optimizer.create_state_multi_precision(index, weight)
    if _outline(state) == _outline(fresh):
        return state
    if optimizer._has_master(weight) and _is_pair(fresh):
        master, own = optimizer._paired(*fresh)
        wide = mapped(state, lambda array: array.astype(FLOAT32) if is_narrow(array) else array)
        return optimizer._paired(master, wide) if _outline(wide) == _outline(own) else state
    if _is_pair(state) and _outline(optimizer._paired(*state)[0]) == (weight.shape, "float32"):
        raise OpregValueError(
            f"index {index!r}: its state has a master weight; leave out multi_precision=False"
        )
    return state


def _outline(state: Any) -> object:
    """The shapes and dtypes of a state's arrays, in its own nesting."""
    if isinstance(state, NDArray):
        return state.shape, state.dtype.__name__
    if isinstance(state, dict):
        return {key: _outline(part) for key, part in state.items()}
    return list(map(_outline, state)) if isinstance(state, tuple | list) else None
