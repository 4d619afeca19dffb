"""Spreads what is known of shapes, dtypes and storage types over a whole graph."""

import collections
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from opreg.core.errors import OpregError, OpregValueError, did_you_mean, listed
from opreg.core.graph import Entry
from opreg.core.inference import SHAPE, TYPE, Aspect, describe, refine
from opreg.core.record import Op
from sym.graph import attributes
from sym.graph.node import Output, SymbolNode, variables_of

_MAX_ANSWERS = 1024  # per op, so that ever-changing shapes do not leak
_DECLARED: dict[Aspect, Callable[[Mapping[str, str]], Any]] = {
    SHAPE: attributes.declared_shape,
    TYPE: attributes.declared_dtype,
}


def key_of(entry: Output) -> Output | str:
    """What tells values apart. Variables go by name."""
    return entry.node.name if entry.node.is_variable else entry


class Knowledge:
    """One aspect of every value in a graph, refined forwards and backwards until it settles."""

    def __init__(
        self, aspect: Aspect, nodes: Sequence[SymbolNode], given: Mapping[str, Any]
    ) -> None:
        self.aspect = aspect
        self.variables = variables_of(nodes)
        self.values: dict[Any, Any] = _seeded(self.variables, given, _DECLARED[aspect])
        self._calls = [node for node in nodes if node.op]
        self._touching: dict[Any, list[SymbolNode]] = collections.defaultdict(list)
        self._keys: dict[SymbolNode, list[Any]] = {}
        for node in self._calls:
            outputs: list[Any] = [Entry(node, position) for position in range(node.width)]
            if node.target:  # It and the result are one array.
                self._touching[key_of(node.target)].append(node)
            self._keys[node] = [*map(key_of, node.inputs), *outputs]
            for key in self._keys[node]:
                self._touching[key].append(node)
        self._settle(self._calls)

    def __getitem__(self, entry: Output) -> Any:
        return self.values.get(key_of(entry))

    def unknown(self) -> list[str]:
        """The variables that are not fully known."""
        return [name for name in self.variables if not self.aspect.is_known(self.values.get(name))]

    def assume(self, default: Any) -> None:
        """Gives default to each variable that is still unknown after those before it."""
        for name in self.variables:
            if self.values.get(name) is None:
                self.values[name] = default
                self._settle(self._touching[name])

    def _settle(self, nodes: Iterable[SymbolNode]) -> None:
        queue = collections.deque(nodes)
        waiting = set(queue)
        while queue:
            node = queue.popleft()
            waiting.discard(node)
            for key, value in self._deduce(node):
                if self._learn(key, value):
                    queue.extend(n for n in dict.fromkeys(self._touching[key]) if n not in waiting)
                    waiting.update(self._touching[key])

    def _learn(self, key: Any, value: Any) -> bool:
        """Knowledge only grows. A conflict is left for the node's next visit to put into words."""
        old = self.values.get(key)
        if value is None or value is old or (old is not None and _detail(value) <= _detail(old)):
            return False
        self.values[key] = value
        return True

    def _deduce(self, node: SymbolNode) -> list[tuple[Any, Any]]:
        keys, count = self._keys[node], len(node.inputs)
        known = [self.values.get(key) for key in keys]
        if node.target and known[count] is None:
            known[count] = self[node.target]
        if self.aspect is SHAPE and (shape := node.open_shape()):
            return [(keys[0], shape)]
        # Graphs ask the same questions again and again, so each op keeps its answers.
        op, question = typing.cast(Op, node.op), (self.aspect.noun, node.params.static, *known)
        if (answer := op.inferences.get(question)) is None:
            try:
                inputs, outputs = refine(self.aspect, op, node.params, known[:count], known[count:])
            except OpregError as error:
                raise failure(node, error, known[:count], self.unknown()) from None
            if len(op.inferences) >= _MAX_ANSWERS:
                op.inferences.clear()
            answer = op.inferences[question] = inputs + outputs
        found = list(zip(keys, answer, strict=True))
        return [*found, (key_of(node.target), answer[count])] if node.target else found


def _detail(value: Any) -> int:
    return len(value) - value.count(None) if isinstance(value, tuple) else 0


def failure(
    node: SymbolNode, error: OpregError, known: Sequence[Any], unknown: Sequence[str] = ()
) -> OpregError:
    """An op's error, with its node, what feeds that, and which variables are still unknown."""
    sources = [
        f"{source.output_name(position)} {describe(value)}"
        for (source, position), value in zip(node.inputs, known, strict=True)
    ]
    message = f"node {node.name!r}: {error}"
    if sources:
        message += f" (its inputs: {listed(sources)})"
    return type(error)(message + (f"; still unknown: {listed(unknown)}" if unknown else ""))


def check_names(given: Iterable[str], known: Iterable[str]) -> None:
    known = dict.fromkeys(known)
    for name in given:
        if name not in known:
            raise OpregValueError(f"the graph has no argument {name!r}{did_you_mean(name, known)}")


def _seeded(
    variables: Mapping[str, Mapping[str, str]],
    given: Mapping[str, Any],
    declared: Callable[[Mapping[str, str]], Any],
) -> dict[Any, Any]:
    """What the caller says of each variable or, failing that, what its attributes do."""
    check_names(given, variables)
    values = {}
    for name, attrs in variables.items():
        try:
            values[name] = declared(attrs) if given.get(name) is None else given[name]
        except OpregError as error:
            raise error.within(f"variable {name!r}") from None
    return values


def storage_types(nodes: Sequence[SymbolNode], given: Mapping[str, Any]) -> dict[Any, str]:
    """Every value's storage type, by key_of. It flows forwards only, and is dense by default."""
    found: dict[Any, str] = _seeded(variables_of(nodes), given, attributes.declared_stype)
    for node in nodes:
        if node.op:
            stypes = node.op.infer_storage(node.params, [found[key_of(e)] for e in node.inputs])
            for position in range(node.width):
                found[Entry(node, position)] = stypes[position] if stypes else "default"
            if node.target:
                found[Entry(node, 0)] = found[key_of(node.target)]
    return found
