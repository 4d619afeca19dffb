"""Matches a saved optimizer to the one that loads it, and refuses what does not fit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nd.optim.members import STEP, check_state, count_of
from nd.optim.method import Method
from nd.optim.precision import other_forms
from nd.optim.roster import label_of
from opreg.core.dtypes import DType, is_float
from opreg.core.errors import OpregTypeError, OpregValueError, placed
from opreg.core.inference import Shape

_MEMBERS = ("params", "param_names")


class Matched(NamedTuple):
    """A saved optimizer in the order of the loading one. Its arrays are still the saved ones."""

    options: list[dict[str, Any]]
    """For each group; the loader's own fill in for those that were not saved."""
    states: list[tuple[Any, dict[str, Any]]]
    """Parameters and their states, with step counts as ints."""


def match(
    method: Method,
    groups: Sequence[Mapping[str, Any]],
    saved: Any,
    shape_of: Callable[[Any], tuple[Shape, DType]],
) -> Matched:
    """Checks a whole state_dict. shape_of describes an array, and refuses all else."""
    saved_groups, saved_states = _parts(saved)
    if len(saved_groups) != len(groups):
        raise OpregValueError(f"{len(saved_groups)} groups were saved, but there are {len(groups)}")
    matched = Matched([], [])
    for number, (group, source, keys) in enumerate(_paired(groups, saved_groups)):
        options = {k: v for k, v in {**group, **source}.items() if k not in _MEMBERS}
        # A precision that the loader has asked for stays, and the states are converted to it.
        options["state_dtype"] = group.get("state_dtype") or options.get("state_dtype")
        with placed(f"group {number}"):
            for name in method.positional:
                if name not in source:
                    raise OpregValueError(
                        f"it was saved without {name}, by another kind of optimizer"
                    )
            setup = method.read(options)
            recipe = setup.recipe
        # Options may have changed since a state was made, but some states are there under any.
        basic = method.read({**options, **method.defaults}).recipe
        matched.options.append(options)
        for at, (param, key) in enumerate(zip(group["params"], keys, strict=True)):
            if not (state := {k: v for k, v in saved_states.get(key, {}).items() if v is not None}):
                continue
            with placed(label_of(group, number, at)):
                whole, stacked = tuple(param.shape), recipe.op.rule.stacked
                shapes = {s.name: s.shape_for(whole, stacked=stacked) for s in recipe.states(whole)}
                forms = other_forms(setup, whole)
                coded = {name for name, pair in forms.items() if all(s.name in state for s in pair)}
                codes = {each.name: each for name in coded for each in forms[name]}
                shapes |= {n: each.shape_for(whole, stacked=stacked) for n, each in codes.items()}
                for layout in basic.states(whole):
                    if layout.name not in {*state, *coded} and not (
                        layout.input.when and layout.name not in shapes
                    ):
                        raise OpregValueError(f"its saved state lacks {layout.name}")
                for name, value in state.items():
                    if name != STEP:
                        with placed(name):
                            shape, dtype = shape_of(value)
                            _check_dtype(dtype, codes[name].dtype if name in codes else None)
                        check_state(name, shape, shapes.get(name, whole))
                if STEP in state:
                    state[STEP] = count_of(state[STEP])
            matched.states.append((param, state))
    return matched


def _check_dtype(dtype: DType, wanted: object) -> None:
    if not (is_float(dtype) if wanted is None else dtype == wanted):
        raise OpregTypeError(f"it must hold {'floats' if wanted is None else wanted}, not {dtype}")


def _parts(saved: Any) -> tuple[Sequence[Mapping[str, Any]], Mapping[Any, Mapping[str, Any]]]:
    match saved:
        case {"state": Mapping() as states, "param_groups": [*groups]} if all(
            isinstance(state, Mapping) for state in states.values()
        ) and all(map(_is_group, groups)):
            listed = {key for group in groups for key in group["params"]}
            for key in states.keys() - listed:
                raise OpregValueError(f"there is a state for {key!r:.80}, which no group lists")
            return groups, states
    raise OpregValueError("expected what state_dict() returns: 'state' and 'param_groups'")


def _is_group(group: Any) -> bool:
    match group:
        case {"params": [*keys]} if all(isinstance(key, int | str) for key in keys):
            names = group.get("param_names", [""] * len(keys))
            return isinstance(names, list) and [type(name) for name in names] == [str] * len(keys)
    return False


def _names(group: Mapping[str, Any]) -> list[str]:
    return list(group.get("param_names") or (k for k in group["params"] if isinstance(k, str)))


def _paired(
    groups: Sequence[Mapping[str, Any]], saved: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[Mapping[str, Any], Mapping[str, Any], list[Any]]]:
    """Each group, its saved one, and the saved key of each of its parameters."""
    unused = list(range(len(saved)))
    for number, group in enumerate(groups):
        names = _names(group)
        alike = (at for at in unused if sorted(_names(saved[at])) == sorted(names))
        place = next(alike, unused[0]) if names else unused[0]
        unused.remove(place)
        keys, saved_names = list(saved[place]["params"]), _names(saved[place])
        if names and saved_names:
            for name in set(names) ^ set(saved_names):
                where = "was not saved in" if name in names else "was saved, but is not in"
                raise OpregValueError(f"parameter {name!r:.80} {where} group {number}")
        if len(keys) != len(group["params"]) or len(saved_names) not in (0, len(keys)):
            raise OpregValueError(
                f"group {number} has {len(group['params'])} parameters, but {len(keys)} were saved"
            )
        if names and saved_names and names != saved_names:
            if len(set(names)) < len(names):
                raise OpregValueError(
                    f"names repeat in group {number}, and their order has changed"
                )
            by_name = dict(zip(saved_names, keys, strict=True))
            keys = [by_name[name] for name in names]
        yield group, saved[place], keys
