"""Builds nodes: variables, calls of ops, and graphs with their variables replaced."""

from collections.abc import Mapping, Sequence
from typing import Any

from opreg.core.binding import Bound
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.graph import Entry, walk
from opreg.core.params import FROM_INPUT
from opreg.core.parsers import as_text
from opreg.core.record import Input, Op
from sym.graph import attributes
from sym.graph.node import Output, SymbolNode, lives_in_variable
from sym.name import next_name


def checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise OpregTypeError(f"a name must be a str, not {type(name).__name__}")
    return name


def call_node(
    op: Op,
    spelling: str,
    bound: Bound,
    name: str | None,
    attrs: Mapping[str, str],
    target: Output | None,
) -> SymbolNode:
    """The node for a call whose inputs are entries. Those left out become variables."""
    for key in attrs:
        if not attributes.is_users(key):
            raise OpregValueError(
                f"{op.name}: on an op, write the attribute {key!r} as '__{key}__'"
            )
    name = next_name(name and checked_name(name), spelling.lower())
    inputs = [
        entry or _variable_for(item, name, attrs)
        for item, entry in zip(bound.declared, bound.inputs, strict=True)
    ]
    given = {key: as_text(value) for key, value in bound.given.items() if value is not FROM_INPUT}
    return _checked(SymbolNode(name, {**given, **attrs}, op, bound.params, inputs, target))


def _variable_for(item: Input, name: str, attrs: Mapping[str, str]) -> Output:
    own = {"__init__": item.init} if item.init else {}
    return Entry(SymbolNode(f"{name}_{item.name}", {**own, **attrs}))


def _checked(node: SymbolNode) -> SymbolNode:
    for entry in [*node.mutated(), *filter(None, [node.target])]:
        if not lives_in_variable(entry):
            raise OpregValueError(
                f"{node.op_name} writes in place, which needs a variable, "
                f"not {entry.node.output_name(entry.position)!r}"
            )
    return node


def substituted(
    heads: Sequence[Output], replacements: Mapping[str, Output], name: str | None
) -> list[Output]:
    """A copy of a graph with variables replaced, and with its head renamed if name is given."""
    copies: dict[SymbolNode, SymbolNode] = {}

    def copy_of(entry: Output) -> Output:
        if entry.node.is_variable:
            return replacements.get(entry.node.name, entry)
        return Entry(copies[entry.node], entry.position)

    for node in walk(heads):
        if not node.is_variable:
            own_name = name if name and node is heads[0].node else node.name
            inputs, target = list(map(copy_of, node.inputs)), node.target and copy_of(node.target)
            copies[node] = _checked(node.rewired(inputs, target, own_name))
    return list(map(copy_of, heads))
