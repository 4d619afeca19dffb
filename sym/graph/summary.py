"""A graph as a list of layers, for people to read. Ops that we lack are layers like the rest."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opreg.core.errors import OpregTypeError, printable
from opreg.core.graph import Entry, walk
from opreg.core.inference import SHAPE, PartialShape, is_known
from opreg.core.text import table
from sym.graph.attributes import partial_shape
from sym.graph.inference import Knowledge
from sym.graph.node import SymbolNode, split_variables
from sym.symbol import Symbol

_LEARNT = ("weight", "bias", "gamma", "beta")
_STATES = ("moving_mean", "moving_var", "running_mean", "running_var")


class Layer(NamedTuple):
    node: SymbolNode
    shape: PartialShape | None
    """The shape of its first output."""
    parameters: int | None
    """The learnt numbers that no earlier layer uses; None if their shapes are unknown."""
    sources: list[SymbolNode]
    """The layers that feed it."""


class Overview:
    """A graph, with as much of its shapes as can be inferred."""

    def __init__(self, symbol: Symbol, shapes: Mapping[str, Any] | None) -> None:
        if not isinstance(symbol, Symbol):
            raise OpregTypeError(f"symbol must be a Symbol, not {type(symbol).__name__}")
        if not isinstance(shapes, Mapping | None):
            raise OpregTypeError(f"shape must be a dict of inputs' shapes, not {shapes!r:.80}")
        self.nodes = walk(symbol._heads)
        given = {name: partial_shape(shape) for name, shape in (shapes or {}).items()}
        self.shapes = Knowledge(SHAPE, self.nodes, given)
        arguments, states = split_variables(self.nodes)
        # An op that we lack does not say what its inputs are for, so names count as well.
        self._states = {*states, *(name for name in arguments if name.endswith(_STATES))}
        self._learnt = {name for name in arguments if name.endswith(_LEARNT)} | {
            source.name
            for node in self.nodes
            if node.op
            for item, (source, _) in zip(node.op.inputs_for(node.params), node.inputs, strict=True)
            if source.is_variable and item.name in _LEARNT and source.name not in self._states
        }
        self._heads = {node for node, _ in symbol._heads}

    def is_weight(self, node: SymbolNode) -> bool:
        """Whether node is a variable that belongs to a layer, and is not data or an output."""
        belongs = node.name in self._learnt or node.name in self._states
        return node.is_variable and belongs and node not in self._heads

    def layers(self) -> list[Layer]:
        layers, uncounted = [], set(self._learnt)
        for node in self.nodes:
            if not self.is_weight(node):
                own = {s.name for s, _ in node.inputs if s.is_variable and s.name in uncounted}
                uncounted -= own
                shapes = [self.shapes.values[name] for name in own]
                count = sum(map(math.prod, shapes)) if all(map(is_known, shapes)) else None
                sources = [source for source, _ in node.inputs if not self.is_weight(source)]
                layers.append(Layer(node, self.shapes[Entry(node)], count, sources))
        return layers

    def remarks(self, layers: Sequence[Layer]) -> list[str]:
        """The total, and all that keeps the graph from running."""
        counts = [layer.parameters for layer in layers]
        total = sum(count or 0 for count in counts)
        more = " and more, of unknown shape" if None in counts else ""
        lines = [f"Total params: {total}{more}"]
        lacking = [node for node in self.nodes if not (node.op or node.is_variable)]
        if missing := dict.fromkeys(node.op_name for node in lacking if not node.problem):
            lines.append(f"Missing ops: {', '.join(missing)}")
        lines += [f"Cannot run {node.name}: {node.problem}" for node in lacking if node.problem]
        return list(map(printable, lines))


def sizes_text(sizes: Sequence[int | None] | None) -> str:
    return "x".join("?" if size is None else str(size) for size in sizes or ())


def _op_text(node: SymbolNode) -> str:
    if node.is_variable:
        return "input"
    return f"{node.op_name} (cannot run)" if node.op is None else node.op_name


def summary(symbol: Symbol, shapes: Mapping[str, Any]) -> str:
    """The table that `opreg inspect` shows."""
    overview = Overview(symbol, shapes)
    layers = overview.layers()
    rows: list[list[str | int]] = [
        [
            node.name,
            _op_text(node),
            "?" if shape is None else sizes_text(shape) or "scalar",
            "?" if parameters is None else parameters,
            ", ".join(source.name for source in sources),
        ]
        for node, shape, parameters, sources in layers
    ]
    titles = ["Layer", "Op", "Output shape", "Parameters", "Inputs"]
    return "\n".join([table(titles, rows), "", *overview.remarks(layers)])
