"""Sorts the arguments of a front's function into an op's inputs and parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opreg.core.errors import OpregTypeError, did_you_mean, listed
from opreg.core.params import FROM_INPUT, Params
from opreg.core.parsers import Optional
from opreg.core.record import COUNT, Input, Op, WhenGiven


class Bound(NamedTuple):
    """One call, sorted."""

    params: Params
    given: dict[str, Any]
    """The parameters as the caller spelt them."""
    declared: list[Input]
    inputs: list[Any]
    """One for each of declared; None where the caller gave none."""


def bind(
    op: Op, args: Sequence[Any], keywords: Mapping[str, Any], is_array: Callable[[Any], bool]
) -> Bound:
    """As in MXNet, arrays come first, and any further positional arguments are parameters."""
    args, keywords = with_numbers_named(op, args, keywords, is_array)
    variadic = op.list_inputs or any(item.variadic for item in op.inputs)
    count = 0
    while count < len(args) and (variadic or count < len(op.inputs)):
        if args[count] is not None and not is_array(args[count]):
            break
        count += 1
    arrays, rest = list(args[:count]), args[count:]
    if rest and not variadic and count < len(op.inputs) and not op.inputs[count].when:
        raise _not_an_array(op, op.inputs[count].name, rest[0])
    if len(rest) > len(op.params):
        raise OpregTypeError(f"{op.name}: too many positional arguments")

    given = {param.name: value for param, value in zip(op.params, rest, strict=False)}
    if twice := given.keys() & keywords.keys():
        raise OpregTypeError(f"{op.name}: {min(twice)} is given twice")
    given, named = _split(op, {**given, **keywords}, is_array)
    flags = {item.when.flag: item.name for item in op.inputs if isinstance(item.when, WhenGiven)}
    if flags and given.keys().isdisjoint(flags):
        # Each array is in its declared place, so None marks an absent one.
        for item, array in zip(op.inputs, arrays, strict=False):
            if array is not None and named.setdefault(item.name, array) is not array:
                raise OpregTypeError(f"{op.name}: {item.name} is given twice")
        arrays, given = [], given | {flag: name in named for flag, name in flags.items()}
    if op.count_inputs:
        given = {**op.count_inputs(len(arrays) + len(named)), **given}
    elif variadic:
        given.setdefault(COUNT, len(arrays) + len(named))

    params = op.parse(given)
    declared = op.inputs_for(params)
    while arrays and arrays[-1] is None:
        arrays.pop()
    names = [item.name for item in declared]
    if len(arrays) > len(names):
        raise OpregTypeError(
            f"{op.name}: takes {len(names)} arrays ({listed(names)}), not {len(arrays)}"
        )
    arrays += [None] * (len(names) - len(arrays))
    for name, array in named.items():
        if name not in names:
            raise OpregTypeError(
                f"{op.name}: there is no input {name!r}{did_you_mean(name, names)}"
            )
        if arrays[names.index(name)] is not None:
            raise OpregTypeError(f"{op.name}: {name} is given twice")
        arrays[names.index(name)] = array
    return Bound(params, given, declared, arrays)


def with_numbers_named(
    op: Op, args: Sequence[Any], keywords: Mapping[str, Any], is_array: Callable[[Any], bool]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Gives an input that may be a plain number by the keyword that suits what it is."""
    for at, item in enumerate(op.inputs):
        if item.or_number:
            names = item.name, item.or_number
            given = [v for v in (*args[at : at + 1], *map(keywords.get, names)) if v is not None]
            if len(given) > 1:
                raise OpregTypeError(f"{op.name}: {item.name} is given twice")
            args = [*args[:at], None, *args[at + 1 :]] if args[at:] else args
            keywords = {name: value for name, value in keywords.items() if name not in names}
            keywords |= {names[not is_array(value)]: value for value in given}
    return args, keywords


def _split(
    op: Op, keywords: Mapping[str, Any], is_array: Callable[[Any], bool]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separates values from arrays. None means "not given", unless it is a value of its own."""
    given, arrays = {}, {}
    for name, value in keywords.items():
        param = op.params_by_name.get(name)
        if is_array(value) and not (param and not param.accepts_array and _is_host_data(value)):
            arrays[name] = value
            if param:
                given[name] = FROM_INPUT
        elif any(item.name == name for item in op.inputs):
            if value is not None:
                raise _not_an_array(op, name, value)
        elif value is not None or not param or isinstance(param.parser, Optional):
            given[name] = value
    return given, arrays


def _is_host_data(value: Any) -> bool:
    """A NumPy array may spell a shape or a list of axes."""
    return type(value).__module__ == "numpy"


def _not_an_array(op: Op, name: str, value: object) -> OpregTypeError:
    kind = getattr(type(value), "_described", type(value).__name__)
    return OpregTypeError(f"{op.name}: {name} must be an array of this front, not {kind}")
