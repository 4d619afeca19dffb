"""Checks the structure of a JSON graph, and evens out the dialects. It knows no op."""

import graphlib
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from opreg.core.errors import OpregError, OpregTypeError, OpregValueError
from opreg.core.parsers import Int, as_text
from opreg.core.text import parse_json
from sym.graph.attributes import SHORT_KEYS, is_users, stored_key
from sym.graph.node import VARIABLE

MAX_NODES = 2_000_000
UNVERSIONED = 800
"""MXNet began to write its version with 0.9."""

FORMAT, OUT, FED = "__opreg_version__", "__opreg_out__", "__opreg_fed__"
FORMAT_VERSION = "1"

_count = Int(0)


class Link(NamedTuple):
    """A reference to an output of a node."""

    node: int
    position: int
    version: int = 0


@dataclass(slots=True)
class Record:
    """One node as the file describes it."""

    number: int
    op_name: str
    name: str
    attrs: dict[str, str]
    inputs: list[Link]
    controls: list[Link]
    """Nodes that must run first."""
    subgraphs: Any
    target: Link | None = None
    width: int = 1
    """How many outputs the file declares or uses."""

    @property
    def place(self) -> str:
        return f"node {self.number} ({self.name!r:.80})"

    def sources(self) -> list[Link]:
        return [*self.inputs, *self.controls, *([self.target] if self.target else [])]


class Document(NamedTuple):
    records: list[Record]
    """Each comes after its sources."""
    heads: list[Link]
    version: int


def parse_document(source: str | bytes) -> Document:
    if not isinstance(source, str | bytes):
        raise OpregTypeError(f"JSON must be a str or bytes, not {type(source).__name__}")
    # MXNet leaves most control characters unescaped.
    top = parse_json(source, strict=False)
    if not isinstance(top, dict) or "nodes" not in top or "heads" not in top:
        raise OpregValueError("this JSON is not a symbol, which has 'nodes' and 'heads'")
    nodes = _field(top, "nodes", list)
    if len(nodes) > MAX_NODES:
        raise OpregValueError(f"a graph may have {MAX_NODES} nodes at most, not {len(nodes)}")
    records = [_record(number, nodes) for number in range(len(nodes))]
    heads = _links(top, "heads", len(nodes))
    if not heads:
        raise OpregValueError("heads: the graph has no outputs")
    for link in _links(top, "arg_nodes", len(nodes)):
        if records[link.node].op_name != VARIABLE:
            raise OpregValueError(f"arg_nodes: {records[link.node].place} is not a variable")
    _note_widths(top, records, heads)
    return Document(_inputs_first(records), heads, _version(top))


def _field(holder: dict[str, Any], key: str, kind: type) -> Any:
    value = holder.get(key)
    if value is not None and not isinstance(value, kind):
        noun = "a list" if kind is list else "an object"
        raise OpregValueError(f"{key} must be {noun}, not {value!r:.80}")
    return kind() if value is None else value


def _text(value: Any) -> str:
    """What MXNet would have written, where another tool wrote a number or the like."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and not any(isinstance(item, str | list | dict) for item in value):
        return as_text(tuple(value))
    return json.dumps(value) if isinstance(value, list | dict) else as_text(value)


def _links(holder: dict[str, Any], key: str, nodes: int) -> list[Link]:
    """Triples, the pairs that MXNet 0.8 wrote, or bare numbers of nodes."""
    links = []
    for entry in _field(holder, key, list):
        numbers = entry if isinstance(entry, list) else (entry, 0)
        try:
            link = Link(*[n if type(n) is int and 0 <= n < 2**32 else _count(n) for n in numbers])
        except (TypeError, OpregError):
            raise OpregValueError(f"{key}: {entry!r:.80} does not refer to an output") from None
        if link.node >= nodes:
            raise OpregValueError(f"{key}: there is no node {link.node} among {nodes}")
        links.append(link)
    return links


def _record(number: int, nodes: list[Any]) -> Record:
    item = nodes[number]
    match item:
        case {"op": str(op_name), "name": str() | int() | float()} if op_name:
            record = Record(number, op_name, _text(item["name"]), {}, [], [], item.get("subgraphs"))
        case _:
            raise OpregValueError(f"node {number} must have an op and a name: {item!r:.80}")
    try:
        record.attrs = _attributes(item)
        record.inputs = _links(item, "inputs", len(nodes))
        record.controls = _links(item, "control_deps", len(nodes))
        if OUT in record.attrs and record.attrs.get(FORMAT) == FORMAT_VERSION:
            record.target = _target(record.attrs.pop(OUT), record.inputs, nodes)
        if op_name == VARIABLE and record.sources():
            raise OpregValueError("a variable cannot have inputs")
    except OpregError as error:
        raise error.within(record.place) from None
    return record


def _attributes(item: dict[str, Any]) -> dict[str, str]:
    attrs = {}
    for section in ("attr", "attrs", "param"):
        # Beside `param`, MXNet 0.8 let users' attributes have any name.
        users = section == "attr" and "param" in item and item["op"] != VARIABLE
        for key, value in _field(item, section, dict).items():
            bare = users and not is_users(key) and not moved_attribute(key)
            attrs[f"__{key}__" if bare else stored_key(key)] = _text(value)
    return attrs


def moved_attribute(key: str) -> tuple[str, str] | None:
    """For a key such as weight_lr_mult: the input that it is meant for, and its key there."""
    for short in SHORT_KEYS:
        if key.endswith("_" + short):
            return key.removesuffix("_" + short), stored_key(short)
    return None


def _target(text: str, inputs: list[Link], nodes: list[Any]) -> Link:
    """The name beside a node's number shows if another tool has renumbered the graph."""
    match text.split(":", 3):
        case ["input", number] if _count(number) < len(inputs):
            return inputs[_count(number)]
        case ["node", number, position, name] if _count(number) < len(nodes):
            item = nodes[_count(number)]
            if isinstance(item, dict) and item.get("name") == name:
                return Link(_count(number), _count(position))
    raise OpregValueError(f"{OUT}: the graph has nothing at {text!r:.80}")


def _note_widths(top: dict[str, Any], records: list[Record], heads: list[Link]) -> None:
    """For ops that we lack, only the file tells the number of outputs."""
    ends = _field(top, "node_row_ptr", list)
    if len(ends) == len(records) + 1:  # MXNet never reads it, so edited files leave it stale.
        try:
            ends = [_count(end) for end in ends]
        except OpregError as error:
            raise error.within("node_row_ptr") from None
        for record, start, end in zip(records, ends, ends[1:], strict=False):
            record.width = max(end - start, 1)
    for links in (heads, *map(Record.sources, records)):
        for number, position, _ in links:
            if position >= records[number].width:
                records[number].width = position + 1


def _inputs_first(records: list[Record]) -> list[Record]:
    if all(link.node < record.number for record in records for link in record.sources()):
        return records
    sources = {record.number: [link.node for link in record.sources()] for record in records}
    try:
        return [records[number] for number in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        first, *cycle = error.args[1]
        raise OpregValueError(
            f"{records[first].place} depends on itself, in a cycle of length {len(cycle)}"
        ) from None


def _version(top: dict[str, Any]) -> int:
    version = _field(top, "attrs", dict).get("mxnet_version", UNVERSIONED)
    try:
        return _count(version[-1] if isinstance(version, list) and version else version)
    except OpregError as error:
        raise error.within("mxnet_version") from None
