"""Gradients as graphs."""

from collections.abc import Sequence

from opreg.core.gradient import Front, RunningSum, backpropagate
from opreg.core.graph import Entry
from sym.graph.inference import key_of
from sym.graph.node import Output, runnable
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
