"""Checks what a Module is told of its inputs."""

from collections.abc import Sequence
from typing import Any

from nd.io import DataDesc
from opreg.core.dtypes import as_dtype, is_float
from opreg.core.errors import OpregError, OpregTypeError, OpregValueError, listed
from sym.graph.inference import check_names
from sym.symbol import Symbol


def checked_names(role: str, names: Sequence[str] | None, known: Sequence[str]) -> list[str]:
    if isinstance(names, str):
        raise OpregTypeError(f"{role} must be a list of names, such as [{names!r}]")
    try:
        check_names(list(names or ()), known)
    except OpregError as error:
        raise error.within(role) from None
    return list(names or ())


def descriptions(role: str, given: Sequence[Any], names: Sequence[str]) -> list[DataDesc]:
    if not all(isinstance(each, list | tuple) and len(each) == 2 for each in given):
        raise OpregTypeError(f"{role} must be a list of DataDesc or (name, shape)")
    found = [each if isinstance(each, DataDesc) else DataDesc(*each) for each in given]
    if role == "label_shapes" and not (found and names):
        return []  # The labels of an iterator may serve only a metric.
    if sorted(each.name for each in found) != sorted(names):
        raise OpregValueError(f"{role} names {[each.name for each in found]}, not {list(names)}")
    return found


def names_of(described: Sequence[Any] | None) -> list[str]:
    """The names in a provide_data or a provide_label."""
    return [each[0] for each in described or ()]


def fed(
    role: str, arrays: Sequence[Any], given: Sequence[str], inputs: Sequence[DataDesc]
) -> dict[str, Any]:
    """A batch's arrays by input. They go by position only if `given` names none of the inputs."""
    names = [each.name for each in inputs]
    if len(given) == len(arrays) and set(given).issuperset(names):
        found = {name: a for name, a in zip(given, arrays, strict=True) if name in names}
    else:
        found = dict(zip(names, arrays, strict=True)) if len(arrays) == len(names) else {}
        for at, name in enumerate(given if found else ()):
            if name in names and names.index(name) != at:
                raise OpregValueError(
                    f"the batch's {role} has {listed(given)}, not {listed(names)}"
                )
    if len(found) < len(names) or not all(hasattr(array, "shape") for array in found.values()):
        raise OpregValueError(
            f"the batch's {role} must be a list with an array for {listed(names)}"
        )
    return found


def labels_by_output(symbol: Symbol, label_names: Sequence[str]) -> list[str]:
    """The labels in the order in which a metric pairs them with the outputs.

    If each output reads a label of its own, that decides. Otherwise the given order stands.
    """
    if len(label_names) > 1:
        read = [set(label_names).intersection(output.list_arguments()) for output in symbol]
        order = [name for names in read for name in names]
        if all(len(names) < 2 for names in read) and sorted(order) == sorted(label_names):
            return order
    return list(label_names)


def input_types(
    symbol: Symbol, inputs: Sequence[DataDesc], param_names: Sequence[str]
) -> dict[str, Any]:
    """Integers stay integers, as ids do, unless the graph computes with them."""
    types = {each.name: each.dtype for each in inputs if is_float(as_dtype(each.dtype))}
    arguments = symbol.list_arguments()
    for each in (each for each in inputs if each.name not in types):
        try:
            inferred: Any = symbol.infer_type_partial(**types, **{each.name: each.dtype})
        except OpregError:
            continue
        found = dict(zip(arguments, inferred[0], strict=True))
        if all(found[name] is not each.dtype for name in param_names):
            types[each.name] = each.dtype
    return types
