"""Writes a graph in the JSON of MXNet 1.9.1, one node a line."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from opreg.core.graph import walk
from opreg.core.params import FROM_INPUT
from sym.graph.node import Output, SymbolNode, variables_of
from sym.serialization.document import FED, FORMAT, FORMAT_VERSION, OUT

_MXNET_VERSION = 10901
_encode = json.JSONEncoder(ensure_ascii=False).encode  # MXNet cannot read \u escapes.


def to_json(heads: Sequence[Output]) -> str:
    writer = _Writer(heads)
    lines = ",\n".join(f"    {_encode(writer.item(node))}" for node in writer.nodes)
    rest = {
        "arg_nodes": [number for number, node in enumerate(writer.nodes) if node.is_variable],
        "node_row_ptr": [0, *itertools.accumulate(node.width for node in writer.nodes)],
        "heads": [writer.link(head) for head in heads],
        "attrs": {"mxnet_version": ["int", _MXNET_VERSION]},
    }
    fields = [f'"nodes": [\n{lines}\n  ]', *(f'"{k}": {_encode(v)}' for k, v in rest.items())]
    text = "{\n  " + ",\n  ".join(fields) + "\n}\n"
    return text.encode(errors="backslashreplace").decode()  # For lone surrogates.


class _Writer:
    def __init__(self, heads: Sequence[Output]) -> None:
        everything = walk(heads)
        self.variables = variables_of(everything)
        self.nodes: list[SymbolNode] = []
        self.numbers: dict[SymbolNode, int] = {}
        self.writes = [0] * len(everything)
        """How often each variable has been mutated so far: its version."""
        by_name: dict[str, int] = {}  # Variables of one name are one argument, so one node.
        for node in everything:
            count = len(self.nodes)
            self.numbers[node] = by_name.setdefault(node.name, count) if node.is_variable else count
            if self.numbers[node] == count:
                self.nodes.append(node)

    def link(self, entry: Output) -> list[int]:
        return [self.numbers[entry.node], entry.position, 0]

    def item(self, node: SymbolNode) -> dict[str, Any]:
        attrs = self.variables[node.name] if node.is_variable else {**node.attrs, **self._own(node)}
        item: dict[str, Any] = {"op": node.op_name, "name": node.name}
        if attrs:
            item["attrs"] = dict(sorted(attrs.items()))
        links = item["inputs"] = list(map(self.link, node.inputs))
        if node.unread:
            versions = node.unread["versions"]
            item["inputs"] = [[*link[:2], v] for link, v in zip(links, versions, strict=False)]
            if controls := links[len(versions) :]:
                item["control_deps"] = [link[0] for link in controls]
            if node.unread["subgraphs"]:
                item["subgraphs"] = node.unread["subgraphs"]
        else:
            for source, _ in node.mutated():
                self.writes[self.numbers[source]] += source.is_variable
            for link in links:
                link[2] = self.writes[link[0]]
        return item

    def _own(self, node: SymbolNode) -> dict[str, str]:
        """The attributes for what MXNet has no way to say."""
        own = {}
        if fed := [name for name, value in node.params.items() if value is FROM_INPUT]:
            own[FED] = ",".join(fed)
        if node.target:
            aim, links = self.link(node.target), list(map(self.link, node.inputs))
            elsewhere = f"node:{aim[0]}:{aim[1]}:{node.target.node.name}"
            own[OUT] = f"input:{links.index(aim)}" if aim in links else elsewhere
        return {FORMAT: FORMAT_VERSION, **own} if own else own
