"""Gradients as graphs."""

from collections.abc import Sequence
from typing import NamedTuple

from opreg.core.errors import OpregError
from opreg.core.gradient import Front, RunningSum, backpropagate
from opreg.core.graph import Entry
from sym.graph.inference import key_of
from sym.graph.node import Output, SymbolNode, runnable
from sym.name import Prefix


def gradients(
    front: Front, heads: Sequence[Output], seeds: Sequence[Output | None], wanted: Sequence[Output]
) -> list[Output]:
    """The gradient of each wanted value, given those of the heads. A seed of None means ones."""
    twins = {key_of(entry): [entry] for entry in wanted}
    for node in runnable(heads):
        if node.is_variable and node.name in twins and node is not twins[node.name][0].node:
            twins[node.name].append(Entry(node))
    with Prefix("_backward_"):
        given = [
            (head, front.value(seed) if seed else front.ops.ones_like(front.value(head)))
            for head, seed in zip(heads, seeds, strict=True)
        ]
        found = backpropagate(front, given, [entry for group in twins.values() for entry in group])
        totals = []
        for entry in wanted:
            parts = [found[twin] for twin in twins[key_of(entry)] if twin in found]
            summed = RunningSum()
            for part in reversed(parts or [front.zeros(entry)]):
                summed.add(front, part)
            totals.append(summed.total(front)._heads[0])
    return totals


class BackwardGraph(NamedTuple):
    """What an executor's backward pass computes. It holds no shapes, so it serves any binding."""

    names: tuple[str, ...]
    seeds: list[Output]
    """A variable for each output's gradient, with a name that no user can have given."""
    gradients: list[Output]
    problem: str
    """Why there are no gradients, as for an update, of which simple_bind asks them by default."""


def backward_graph(front: Front, heads: Sequence[Output], names: tuple[str, ...]) -> BackwardGraph:
    """The gradients of the variables with some names."""
    seeds: list[Output] = [Entry(SymbolNode(f"\0head{at}", {})) for at in range(len(heads))]
    if not names:
        return BackwardGraph(names, seeds, [], "")
    variables = {node.name: Entry(node) for node in runnable(heads) if node.is_variable}
    try:
        found = gradients(front, heads, seeds, [variables[name] for name in names])
    except OpregError as error:
        return BackwardGraph(names, seeds, [], str(error))
    return BackwardGraph(names, seeds, found, "")
