"""Matches a saved optimizer to the one that loads it, and refuses what does not fit."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nd.update.members import STEP, check_state, count_of
from nd.update.method import Method, Setup
from nd.update.parameters import Groups, label_of
from nd.update.precision import MASTER, other_forms
from opreg.core.dtypes import DType, is_float
from opreg.core.errors import OpregTypeError, OpregValueError, placed
from opreg.core.inference import Shape
from opreg.rules.recipes import Recipe

_MEMBERS = ("params", "param_names")
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


class Matched(NamedTuple):
    """A saved optimizer in the order of the loading one. Its arrays are still the saved ones."""

    options: list[dict[str, Any]]
    """For each group; the loader's own fill in for those that were not saved."""
    states: list[tuple[Any, dict[str, Any]]]
    """Parameters and their states, with step counts as ints."""
    others: dict[Any, Any]
    """What was saved under a key that is no parameter's."""


def match(
    method: Method,
    groups: Sequence[Mapping[str, Any]],
    saved: Any,
    shape_of: Callable[[Any], tuple[Shape, DType]],
    *,
    tolerant: bool = False,
    adapt: Callable[[Any, dict[str, Any]], None] | None = None,
) -> Matched:
    """Checks a whole state_dict. shape_of describes an array, and refuses all else.

    As PyTorch does, `tolerant` lets entries of any other kind pass, and goes by position where the
    names have changed. adapt(param, state) may edit each state before it is checked.
    """
    saved_groups, saved_states, others = _parts(saved)
    if others and not tolerant:
        raise OpregValueError(
            f"there is a state for {next(iter(others))!r:.80}, which no group lists"
        )
    if len(saved_groups) != len(groups):
        raise OpregValueError(f"{len(saved_groups)} groups were saved, but there are {len(groups)}")
    matched = Matched([], [], others)
    for number, (group, source, keys) in enumerate(_paired(groups, saved_groups, tolerant)):
        options = {k: v for k, v in {**group, **source}.items() if k not in _MEMBERS}
        # A precision that the loader has asked for stays, and the states are converted to it.
        options["state_dtype"] = group.get("state_dtype") or options.get("state_dtype")
        with placed(f"group {number}"):
            for name in method.positional:
                flag = isinstance(method.defaults.get(name), bool | None)  # These come and go.
                if name not in source and not (tolerant and flag):
                    raise OpregValueError(
                        f"it was saved without {name}, by another kind of optimizer"
                    )
            setup = method.read(options)
        # Options may have changed since a state was made, but some states are there under any.
        basic = method.read({**options, **method.defaults}).recipe
        matched.options.append(options)
        for at, (param, key) in enumerate(zip(group["params"], keys, strict=True)):
            if state := dict(saved_states.get(key, {})):
                with placed(label_of(group, number, at)):
                    if adapt:
                        adapt(param, state)
                    whole = shape_of(param)[0] if tolerant else tuple(param.shape)
                    _check_arrays(state, whole, setup, basic, shape_of, tolerant)
                matched.states.append((param, state))
    return matched


def _check_arrays(
    state: dict[str, Any],
    whole: Shape,
    setup: Setup,
    basic: Recipe,
    shape_of: Callable[[Any], tuple[Shape, DType]],
    tolerant: bool,
) -> None:
    """Also drops the absent ones, and makes the count an int."""
    stacked, forms = setup.recipe.op.rule.stacked, other_forms(setup, whole)
    layouts = {each.name: each for each in (*basic.states(whole), *setup.recipe.states(whole))}
    present = {each.name for each in setup.recipe.states(whole)}
    known = {STEP, MASTER, *layouts, *(each.name for pair in forms.values() for each in pair)}
    # torch.distributed.checkpoint puts an empty dict for what it does not find.
    for name in known & state.keys() if tolerant else list(state):
        if state[name] is None or (isinstance(state[name], dict) and not state[name]):
            del state[name]
    arrays = {k: v for k, v in state.items() if k != STEP and (k in known or not tolerant)}
    coded = {name for name, pair in forms.items() if all(each.name in state for each in pair)}
    codes = {each.name: each for name in coded for each in forms[name]}
    given = {name for name, each in layouts.items() if not each.input.mutated}
    for layout in basic.states(whole) if arrays.keys() - given or STEP in state else ():
        optional = layout.input.when and layout.name not in present
        reported = layout.name in basic.shown and not layout.initial  # Each step writes it anew.
        if layout.name not in {*state, *coded} and not (optional or reported):
            raise OpregValueError(f"its saved state lacks {layout.name}")
    for name, value in arrays.items():
        with placed(name):
            shape, dtype = shape_of(value)
            _check_dtype(dtype, codes[name].dtype if name in codes else None)
        found = codes.get(name) or layouts.get(name)
        check_state(name, shape, found.shape_for(whole, stacked=stacked) if found else whole)
    if STEP in state:
        state[STEP] = count_of(state[STEP])


def _check_dtype(dtype: DType, wanted: object) -> None:
    if not (is_float(dtype) if wanted is None else dtype == wanted):
        raise OpregTypeError(f"it must hold {'floats' if wanted is None else wanted}, not {dtype}")


def _parts(saved: Any) -> tuple[Groups, Mapping[Any, Mapping[str, Any]], dict[Any, Any]]:
    """The groups, the states of the parameters that they list, and all other states."""
    match saved:
        case {"state": Mapping() as states, "param_groups": [*groups]} if all(
            map(_is_group, groups)
        ):
            listed = {key for group in groups for key in group["params"]}
            own = {key: states[key] or {} for key in states if key in listed}
            if all(isinstance(state, Mapping) for state in own.values()):
                return groups, own, {key: states[key] for key in states if key not in listed}
    raise OpregValueError("expected what state_dict() returns: 'state' and 'param_groups'")


def _is_group(group: Any) -> bool:
    match group:
        case {"params": [*keys]} if all(isinstance(key, int | str) for key in keys):
            names = group.get("param_names", [""] * len(keys))
            return isinstance(names, list) and [type(name) for name in names] == [str] * len(keys)
    return False


def _names(group: Mapping[str, Any]) -> list[str]:
    return list(group.get("param_names") or (k for k in group["params"] if isinstance(k, str)))


def _unwrapped(groups: Groups) -> list[list[str]]:
    """Each group's names, without the parts that a wrapper of the model or of its layers adds."""
    parts = [[name.split(".") for name in _names(group)] for group in groups]
    parts = [[[p for p in name if p not in _WRAPPERS] for name in names] for names in parts]
    levels = zip(*(name[:-1] for names in parts for name in names), strict=False)
    common = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    return [[".".join(name[common:]) for name in names] for names in parts]


def _paired(
    groups: Groups, saved: Groups, tolerant: bool
) -> Iterator[tuple[Mapping[str, Any], Mapping[str, Any], list[Any]]]:
    """Each group, its saved one, and the saved key of each of its parameters."""
    if tolerant:  # torch.distributed.checkpoint reorders its keys, and not param_names.
        saved = [
            {**each, "param_names": ()} if any(isinstance(k, str) for k in each["params"]) else each
            for each in saved
        ]
    ours, theirs = list(map(_names, groups)), list(map(_names, saved))
    if tolerant and sorted(map(sorted, ours)) != sorted(map(sorted, theirs)):
        ours, theirs = _unwrapped(groups), _unwrapped(saved)
    unused = list(range(len(saved)))
    for number, (group, names) in enumerate(zip(groups, ours, strict=True)):
        alike = (at for at in unused if sorted(theirs[at]) == sorted(names))
        place = next(alike, unused[0]) if names else unused[0]
        unused.remove(place)
        keys, saved_names = list(saved[place]["params"]), theirs[place]
        changed = set(names) ^ set(saved_names) if names and saved_names else set()
        if changed and not (tolerant and len(keys) == len(names)):
            name = min(changed)
            where = "was not saved in" if name in names else "was saved, but is not in"
            raise OpregValueError(f"parameter {name!r:.80} {where} group {number}")
        if len(keys) != len(group["params"]) or len(saved_names) not in (0, len(keys)):
            raise OpregValueError(
                f"group {number} has {len(group['params'])} parameters, but {len(keys)} were saved"
            )
        if names and saved_names and not changed and names != saved_names:
            if len(set(names)) < len(names):
                raise OpregValueError(
                    f"names repeat in group {number}, and their order has changed"
                )
            by_name = dict(zip(saved_names, keys, strict=True))
            keys = [by_name[name] for name in names]
        yield group, saved[place], keys
