"""Lists a graph's nodes as instructions, with all inference and dispatch done."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from operators.syntax import EXACT_SCALARS
from operators.tensor.ordering import AFTER, SNAPSHOT
from opreg.core.errors import OpregError, OpregValueError
from opreg.core.graph import Entry, walk
from opreg.core.inference import SHAPE
from opreg.core.params import MODE, Params
from opreg.device.context import Context
from opreg.storage import Outline, Storage
from opreg.storage.exactness import warn_of_rounding
from sym.execution.instructions import BACKWARD, Instruction, Value
from sym.graph.inference import Knowledge, failure, key_of
from sym.graph.node import NO_PARAMS, Output, SymbolNode, lives_in_variable, variables_of


class Lowering:
    def __init__(self, arrays: Mapping[str, Storage], ctx: Context, is_train: bool) -> None:
        self.ctx, self.is_train = ctx, is_train
        self._inferred: Knowledge | None = None
        self.instructions: list[Instruction] = []
        self.values: dict[Any, Value] = {name: Value(s.spec, s) for name, s in arrays.items()}
        self._replaced: dict[Value, str] = {}

    def add(self, heads: Sequence[Output], phase: int) -> list[Value]:
        """Lists what the heads need and is not listed yet, and returns their values."""
        nodes = walk(heads)
        if self._inferred is None and any(node.open_shape() for node in nodes):
            shapes = {name: self.values[name].spec.shape for name in variables_of(nodes)}
            self._inferred = Knowledge(SHAPE, nodes, shapes)
        for node in nodes:
            if node.op and Entry(node, 0) not in self.values:
                inputs = [self.values[key_of(entry)] for entry in node.inputs]
                try:
                    instruction = self._instruction(node, inputs, phase)
                except OpregError as error:
                    raise failure(node, error, [value.spec for value in inputs]) from None
                self.instructions.append(instruction)
                self.values.update((Entry(node, at), v) for at, v in enumerate(instruction.outputs))
        return [self.values[key_of(head)] for head in heads]

    def deliver(
        self, name: str, value: Value, array: Storage, request: str, in_place: bool
    ) -> None:
        """Stores a gradient in its array: in_place, if that holds a variable's values too."""
        copy = Instruction.of(f"{name}_grad", SNAPSHOT, NO_PARAMS, [value], BACKWARD, self.ctx)
        copy.outputs[0], copy.request = Value(array.spec, array), request
        copy.target = Value(array.spec, array) if in_place else None
        self.instructions.append(copy)

    def _instruction(self, node: SymbolNode, inputs: list[Value], phase: int) -> Instruction:
        op: Any = node.op
        params = node.params
        if MODE in params:
            params = Params({**params, MODE: self.is_train}, op.runtime_params)
        if self._inferred and node.open_shape():
            sizes = zip(self._inferred[Entry(node, 0)], params.shape, strict=True)
            shape = tuple(given if size is None else size for size, given in sizes)
            params = Params({**params, "shape": shape}, op.runtime_params)
        instruction = Instruction.of(node.name, op, params, list(inputs), phase, self.ctx)
        written = [*node.mutated(), node.target] if node.target else node.mutated()
        if not all(map(lives_in_variable, written)):
            raise OpregValueError("only a variable can be written in place")
        for at, item in enumerate(instruction.plan.call.declared):
            if item.shape_only:
                instruction.inputs[at] = Value(inputs[at].spec, Outline(inputs[at].spec))
        whole = "scalar" in node.attrs and re.fullmatch(r"-?\d{1,19}", node.attrs["scalar"])
        if whole and not EXACT_SCALARS.isdisjoint([op.name, *op.aliases]):
            warn_of_rounding(int(whole[0]), inputs[0].spec.dtype)  # Only now is that known.
        if op is AFTER:
            instruction.waits = inputs[1:]
        if node.target:
            self._aim(instruction, self.values[key_of(node.target)])
        return instruction

    def _aim(self, instruction: Instruction, target: Value) -> None:
        result = instruction.outputs[0].spec
        if result is not target.spec.but(stype=result.stype):
            raise OpregValueError(f"out is {target.spec}, but the result is {result}")
        if target in self._replaced:
            raise OpregValueError(
                f"node {self._replaced[target]!r} has the same out; "
                "to write twice, pass the first result as the second's out"
            )
        self._replaced[target] = instruction.name
        instruction.target, instruction.outputs[0] = target, Value(target.spec, target.storage)
