"""Graphs of op calls, as symbols and autograd's tape both hold them."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

from opreg.core.params import Params
from opreg.core.record import Op


class Node:
    """One call of an op or, without an op, a source of values."""

    __slots__ = ("inputs", "op", "params")

    def __init__(self, op: Op | None, params: Params, inputs: Sequence["Entry[Any]"]) -> None:
        self.op, self.params = op, params
        self.inputs: Sequence[Entry[Self]] = inputs

    def sources(self) -> Sequence["Entry[Any]"]:
        """All that must exist before this node runs."""
        return self.inputs


N = TypeVar("N", bound=Node, covariant=True)


class Entry(NamedTuple, Generic[N]):
    """One output of a node."""

    node: N
    position: int = 0


def walk(heads: Iterable[Entry[N]]) -> list[N]:
    """Every node behind heads, inputs first and depth first, which is MXNet's order."""
    order: list[N] = []
    seen: set[N] = set()
    stack: list[tuple[N | None, Any]] = [(None, iter(heads))]
    while stack:
        node, pending = stack[-1]
        for source, _ in pending:
            if source not in seen:
                seen.add(source)
                if behind := source.sources():
                    stack.append((source, iter(behind)))
                    break
                order.append(source)
        else:
            stack.pop()
            if node is not None:
                order.append(node)
    return order
