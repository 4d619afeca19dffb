"""Makes nodes from a JSON graph, upgrading what older versions of MXNet wrote."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opreg.core.errors import OpregError, OpregValueError
from opreg.core.graph import Entry
from opreg.core.params import FROM_INPUT, Params
from opreg.core.record import COUNT, Input, Op
from opreg.core.registry import find_op
from sym.graph.attributes import is_users
from sym.graph.node import VARIABLE, Output, SymbolNode
from sym.serialization.document import (
    FED,
    FORMAT,
    FORMAT_VERSION,
    Link,
    Record,
    moved_attribute,
    parse_document,
)

MAX_OUTPUTS = 4_000_000
"""The limit on the outputs of all nodes together, since a small file can claim any number."""

_STORES_STATES, _NEGATIVE_AXES = 900, 905
_TUNING = frozenset({"workspace", "cudnn_tune", "cudnn_off", "ctx"})
"""They tell MXNet how or where to compute, and change no result."""


class _Call(NamedTuple):
    op: Op
    params: Params
    declared: Sequence[Input]


def from_json(source: str | bytes) -> list[Output]:
    """The outputs of a graph. A node that we cannot run is kept as it is, and refused by bind."""
    records, heads, version = parse_document(source)
    builder = _Builder(version)
    for record in records:
        try:
            builder.add(record)
        except OpregError as error:
            raise error.within(record.place) from None
    try:
        return list(map(builder.output, heads))
    except OpregError as error:
        raise error.within("heads") from None


class _Builder:
    def __init__(self, version: int) -> None:
        self.version, self.outputs = version, 0
        self.nodes: dict[int, SymbolNode] = {}
        self.variable_attrs: dict[SymbolNode, dict[str, str]] = {}
        self.calls: dict[Any, _Call | None] = {}  # Large graphs repeat the same few calls.

    def output(self, link: Link) -> Output:
        node = self.nodes[link.node]
        if link.position >= node.width:
            raise OpregValueError(
                f"node {link.node} ({node.name!r:.80}) has no output {link.position}, "
                f"only {node.width}"
            )
        return Entry(node, link.position)

    def add(self, record: Record) -> None:
        if record.op_name == VARIABLE:
            node = self._variable(record.name, record.attrs)
        else:
            node = self._node(record)
        self.nodes[record.number] = node
        self.outputs += node.width
        if self.outputs > MAX_OUTPUTS:
            raise OpregValueError(f"a graph's nodes may have {MAX_OUTPUTS} outputs in all")

    def _variable(self, name: str, attrs: dict[str, str]) -> SymbolNode:
        node = SymbolNode(name, attrs)
        self.variable_attrs[node] = attrs
        return node

    def _node(self, record: Record) -> SymbolNode:
        attrs, inputs = record.attrs, list(map(self.output, record.inputs))
        target = record.target and self.output(record.target)
        reduces = record.op_name in ("argmax", "argmin")
        if self.version < _NEGATIVE_AXES and reduces and attrs.get("axis") == "-1":
            del attrs["axis"]  # It meant all axes then.
        try:
            call, problem = self._call(record), ""
        except OpregError as error:
            call, problem = None, str(error)
        if call is None:
            versions = [link.version for link in record.inputs]
            return SymbolNode(
                record.name,
                attrs,
                inputs=[*inputs, *map(self.output, record.controls)],
                target=target,
                op_name=record.op_name,
                problem=problem,
                width=record.width,
                unread={"versions": versions, "subgraphs": record.subgraphs},
            )
        attrs.pop(FORMAT, None)
        attrs.pop(FED, None)
        for item in call.declared[len(inputs) :]:
            inherited = {key: value for key, value in attrs.items() if is_users(key)}
            inputs.append(Entry(self._variable(f"{record.name}_{item.name}", inherited)))
        self._move_attributes(attrs, call, inputs)
        return SymbolNode(record.name, attrs, call.op, call.params, inputs, target)

    def _call(self, record: Record) -> _Call | None:
        """None for an op that we lack. Raises if we have the op, but not this use of it."""
        count = len(record.inputs)
        key = (record.op_name, count, *record.attrs.items())
        if key not in self.calls:
            op = find_op(record.op_name)
            self.calls[key] = _parsed(op, record.attrs, count) if op else None
        call = self.calls[key]
        if call is None:
            return None
        if record.controls or record.subgraphs:
            raise OpregValueError(f"{call.op.name}: control_deps and subgraphs are not supported")
        absent = call.declared[count:]
        implied = self.version < _STORES_STATES and len(absent) <= len(call.op.inputs)
        if count > len(call.declared) or (absent and not implied):
            raise OpregValueError(
                f"{call.op.name} takes {len(call.declared)} inputs, but the file gives {count}"
            )
        return call

    def _move_attributes(self, attrs: dict[str, str], call: _Call, inputs: list[Output]) -> None:
        """Hands the likes of weight_lr_mult to the variable that they speak of."""
        for key in list(attrs):
            if moved := moved_attribute(key):
                for item, (source, _) in zip(call.declared, inputs, strict=True):
                    if item.name == moved[0] and source.is_variable:
                        self.variable_attrs[source][moved[1]] = attrs.pop(key)
                        break


def _parsed(op: Op, attrs: dict[str, str], count: int) -> _Call:
    if attrs.get(FORMAT, FORMAT_VERSION) != FORMAT_VERSION or (
        FED in attrs and FORMAT not in attrs
    ):
        raise OpregValueError(f"{FORMAT} is {attrs.get(FORMAT)!r:.20}; this needs a newer opreg")
    given: dict[str, Any] = {
        key: value
        for key, value in attrs.items()
        if key in op.params_by_name or (op.params and _is_parameter(key))
    }
    given |= dict.fromkeys(filter(None, attrs.get(FED, "").split(",")), FROM_INPUT)
    if op.count_inputs:
        given = {**op.count_inputs(count), **given}
    elif any(item.variadic for item in op.inputs):
        given.setdefault(COUNT, count)
    params = op.parse(given)
    if (params.get(COUNT) or 0) > count + len(op.inputs):
        raise OpregValueError(f"{op.name}: {COUNT} is {params[COUNT]}, for {count} inputs")
    return _Call(op, params, op.inputs_for(params))


def _is_parameter(key: str) -> bool:
    """As in MXNet, an op that has no parameters does not ask, and takes any attribute."""
    return not (is_users(key) or key in _TUNING or moved_attribute(key))
