"""The nodes that symbols are made of, and questions about whole graphs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from opreg.core.errors import OpregValueError
from opreg.core.graph import Entry, Node, walk
from opreg.core.inference import PartialShape
from opreg.core.params import Params
from opreg.core.record import Op
from opreg.core.registry import hint_about, list_ops
from sym.graph.attributes import partial_shape

Output: TypeAlias = Entry["SymbolNode"]

VARIABLE = "null"
NO_PARAMS = Params({})


class SymbolNode(Node):
    """A variable, a call of an op, or a call from a file that we cannot run. Never changed.

    name     need not be unique; variables with one name are one argument
    op_name  "null" for a variable, else the op's name
    op       None for a variable, and for a call that we cannot run
    problem  why not, if the op exists but refuses these attributes
    attrs    text: the parameters that were given as values, and users' own `__attributes__`.
             A parameter fed by a symbol is FROM_INPUT in params, absent here, and a last input.
    target   for `out=`: what the first output overwrites
    width    the number of outputs, hidden ones included
    unread   for a call that we cannot run: the rest of its JSON, to be saved as it came
    """

    __slots__ = ("attrs", "is_variable", "name", "op_name", "problem", "target", "unread", "width")

    def __init__(
        self,
        name: str,
        attrs: Mapping[str, str],
        op: Op | None = None,
        params: Params = NO_PARAMS,
        inputs: Sequence[Output] = (),
        target: Output | None = None,
        *,
        op_name: str = VARIABLE,
        problem: str = "",
        width: int = 1,
        unread: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(op, params, inputs)
        self.name, self.attrs, self.target, self.problem = name, attrs, target, problem
        self.op_name, self.unread = op.name if op else op_name, unread
        self.is_variable = self.op_name == VARIABLE
        self.width = len(op.outputs_for(params)) if op else width

    @property
    def visible(self) -> int:
        return self.op.visible_count(self.params) if self.op else self.width

    def sources(self) -> Sequence[Output]:
        return (*self.inputs, self.target) if self.target else self.inputs

    def rewired(self, inputs: Sequence[Output], target: Output | None, name: str) -> "SymbolNode":
        """The same call on other inputs."""
        lacking: Any = {"op_name": self.op_name, "problem": self.problem, "unread": self.unread}
        return SymbolNode(
            name, self.attrs, self.op, self.params, inputs, target, width=self.width, **lacking
        )

    def output_name(self, position: int) -> str:
        if self.is_variable:
            return self.name
        if self.op:
            return f"{self.name}_{self.op.outputs_for(self.params)[position]}"
        return f"{self.name}_output{position if self.width > 1 else ''}"

    def open_shape(self) -> PartialShape | None:
        """For the likes of sym.zeros((0, 5)): a shape whose unknown sizes the graph must tell."""
        shape = (
            None if self.inputs or "shape" not in self.params else partial_shape(self.params.shape)
        )
        return shape if shape and None in shape else None

    def mutated(self) -> list[Output]:
        """The inputs that the op writes to."""
        if not (self.op and self.op.mutated_inputs):
            return []
        declared = self.op.inputs_for(self.params)
        return [entry for item, entry in zip(declared, self.inputs, strict=True) if item.mutated]


def lives_in_variable(entry: Output) -> bool:
    """Whether entry is a variable, or a result that was written into one."""
    return entry.node.is_variable or (entry.node.target is not None and entry.position == 0)


def variables_of(nodes: Iterable[SymbolNode]) -> dict[str, dict[str, str]]:
    """Each variable's attributes, by name, in the graph's order."""
    found: dict[str, dict[str, str]] = {}
    for node in nodes:
        if node.is_variable:
            found[node.name] = {**node.attrs, **found.get(node.name, {})}
    return found


def split_variables(nodes: Sequence[SymbolNode]) -> tuple[list[str], list[str]]:
    """The names of the arguments, and of the auxiliary states: those that some op mutates."""
    states = {source.name for node in nodes for source, _ in node.mutated() if source.is_variable}
    names = variables_of(nodes)
    return [name for name in names if name not in states], [n for n in names if n in states]


def runnable(heads: Iterable[Output]) -> list[SymbolNode]:
    """The graph's nodes in order, or one error that lists all that we cannot run."""
    nodes = walk(heads)
    lacking = [node for node in nodes if node.op is None and not node.is_variable]
    if not lacking:
        return nodes
    missing = list(dict.fromkeys(node.op_name for node in lacking if not node.problem))
    refused = {
        node.problem: f"node {node.name!r}: {node.problem}" for node in lacking if node.problem
    }
    reasons = list(refused.values())
    if missing:
        hint = hint_about(missing[0], list_ops(aliases=True)) if len(missing) == 1 else ""
        reasons.insert(0, f"it needs ops that opreg lacks: {', '.join(map(repr, missing))}{hint}")
    raise OpregValueError("the graph cannot run: " + "; ".join(reasons))
