"""Shows a graph as a table or as a picture."""

from collections.abc import Mapping, Sequence
from typing import Any

from opreg.core.dtypes import as_dtype
from opreg.core.errors import OpregValueError, printable
from opreg.core.inference import TYPE
from opreg.core.packages import import_extra
from opreg.core.parsers import Float, Int, Tuple
from sym.graph.attributes import is_users
from sym.graph.inference import Knowledge
from sym.graph.node import SymbolNode
from sym.graph.summary import Overview, sizes_text
from sym.symbol import Symbol

__all__ = ["plot_network", "print_summary"]

_TITLES = ("Layer (type)", "Output Shape", "Param #", "Previous Layer")
_MOST_SETTINGS = 4


def print_summary(
    symbol: Symbol,
    shape: Mapping[str, Any] | None = None,
    line_length: int = 120,
    positions: Sequence[float] = (0.44, 0.64, 0.74, 1.0),
) -> None:
    """Prints each layer's output shape without its batch axis, its parameters and its inputs.

    The counts of parameters come from the inferred shapes. They leave out auxiliary states, and
    count a shared weight once.

    Args:
        symbol: The graph.
        shape: The shapes of its inputs, by name.
        line_length: The table's width in characters.
        positions: Where the four columns end, as fractions of that width or in characters.

    Example:
        >>> net = sym.FullyConnected(sym.var("data"), num_hidden=3, name="fc")
        >>> mx.viz.print_summary(net, shape={"data": (1, 4)}, line_length=70)
        ______________________________________________________________________
        Layer (type)                  Output Shape  Param  Previous Layer
        ======================================================================
        data(null)                    4             0
        ______________________________________________________________________
        fc(FullyConnected)            3             15     data
        ======================================================================
        Total params: 15
        ______________________________________________________________________
    """
    length, ends = Int(1)(line_length), Tuple(Float(0, finite=True))(positions)
    if len(ends) != len(_TITLES) or list(ends) != sorted(ends):
        raise OpregValueError(f"positions must be {len(_TITLES)} rising numbers, not {positions}")
    stops = [int(end * length if ends[-1] <= 1 else end) for end in ends]

    def line(*cells: str) -> str:
        text = ""
        for cell, stop in zip(cells, stops, strict=True):
            text = (text + printable(cell))[: max(stop - 1, 0)].ljust(stop)
        return text.rstrip()

    overview = Overview(symbol, shape)
    layers, entries = overview.layers(), []
    for node, sizes, parameters, sources in layers:
        first, *others = [source.name for source in sources] or [""]
        count = "?" if parameters is None else str(parameters)
        top = line(f"{node.name}({node.op_name})", sizes_text(sizes and sizes[1:]), count, first)
        entries.append("\n".join([top, *(line("", "", "", name) for name in others)]))
    thin, thick = "_" * length, "=" * length
    body = f"\n{thin}\n".join(entries)
    print(thin, line(*_TITLES), thick, body, thick, *overview.remarks(layers), thin, sep="\n")


def plot_network(
    symbol: Symbol,
    title: str = "plot",
    save_format: str = "pdf",
    shape: Mapping[str, Any] | None = None,
    dtype: Mapping[str, Any] | None = None,
    node_attrs: Mapping[str, str] | None = None,
    hide_weights: bool = True,
) -> Any:
    """Draws a graph, as a `graphviz.Digraph`. Nodes that cannot run are red.

    It needs the extra `plot`, and the result's `render()` needs the Graphviz programs.

    Args:
        symbol: The graph.
        title, save_format: The picture's name, and the format that it is rendered in.
        shape, dtype: The shapes and dtypes of the inputs, by name. Edges then show what they carry.
        node_attrs: Graphviz's attributes for every node.
        hide_weights: Whether to leave out the layers' weights.

    Example:
        >>> net = sym.FullyConnected(sym.var("data"), num_hidden=3, name="fc")
        >>> mx.viz.plot_network(net, shape={"data": (1, 4)}).save("net.dot")
        'net.dot'
    """
    graphviz = import_extra("graphviz", "plot")

    def label(*lines: str) -> Any:
        """Graphviz gives a meaning to backslashes, to entities and to text in angle brackets."""
        escaped = (graphviz.escape(printable(line).replace("&", "&amp;")) for line in lines)
        return graphviz.nohtml(r"\n".join(escaped))

    overview = Overview(symbol, shape)
    given = {name: as_dtype(value) for name, value in (dtype or {}).items()}
    types = Knowledge(TYPE, overview.nodes, given) if given else None
    try:
        picture = graphviz.Digraph(name=label(title), format=save_format)
    except ValueError as error:
        raise OpregValueError(f"save_format: {error!s:.80}") from None
    shown = [node for node in overview.nodes if not (hide_weights and overview.is_weight(node))]
    ids = {node: f"n{number}" for number, node in enumerate(shown)}  # Names may repeat.
    for node in shown:
        picture.node(
            ids[node], **{"label": label(*_lines(node)), **_style(node), **(node_attrs or {})}
        )
        for entry in node.inputs:
            if entry.node in ids:
                sizes = overview.shapes[entry] if shape else None
                notes = [
                    sizes_text(sizes and sizes[1:]),
                    getattr(types and types[entry], "name", ""),
                ]
                picture.edge(ids[entry.node], ids[node], " ".join(filter(None, notes)) or None)
    return picture


def _lines(node: SymbolNode) -> list[str]:
    if node.is_variable:
        return [node.name]
    settings = [f"{key}={value:.40}" for key, value in node.attrs.items() if not is_users(key)]
    more = ["..."] if len(settings) > _MOST_SETTINGS else []
    return [node.name, node.op_name, *settings[:_MOST_SETTINGS], *more]


def _style(node: SymbolNode) -> dict[str, str]:
    if node.is_variable:
        return {"shape": "oval", "style": "filled", "fillcolor": "#cfe8d5"}
    return {"shape": "box", "style": "filled", "fillcolor": "#dbe7f5" if node.op else "#f5b5b0"}
