"""The list of instructions that the passes work on. Each value is written once."""

import collections
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from opreg.core.params import Params
from opreg.core.record import Op
from opreg.device.context import Context
from opreg.runtime.dispatch import Plan, plan_for
from opreg.storage import Spec, Storage

FORWARD, BACKWARD = 0, 1
_storage_of = operator.attrgetter("storage")


@dataclass(eq=False, slots=True)
class Value:
    spec: Spec
    storage: Storage | None = None
    """The bound array that it must live in, or None if any buffer will do."""


@dataclass(eq=False, slots=True)
class Instruction:
    name: str
    plan: Plan
    params: Params
    inputs: list[Value]
    outputs: list[Value]
    phase: int
    target: Value | None = None
    """The value that the first output replaces."""
    request: str = "write"
    waits: list[Value] = field(default_factory=list)
    """Values that must exist first, though it does not read them."""

    @classmethod
    def of(
        cls, name: str, op: Op, params: Params, inputs: list[Value], phase: int, ctx: Context
    ) -> "Instruction":
        plan = plan_for(op, params, [value.spec for value in inputs], ctx)
        return cls(name, plan, params, inputs, [Value(spec) for spec in plan.outputs], phase)

    @property
    def op(self) -> Op:
        return self.plan.call.op

    def overwritten(self) -> list[Value]:
        mutated = [self.inputs[at] for at in self.plan.mutated]
        return [*mutated, self.target] if self.target else mutated

    def has_effects(self) -> bool:
        """Whether running it more or less often would show."""
        if self.plan.call.op.random or self.plan.mutated:
            return True
        return any(map(_storage_of, self.outputs))


@dataclass
class Listing:
    instructions: list[Instruction]
    results: list[Value]
    """What forward() returns."""


def readers_of(instructions: Iterable[Instruction]) -> dict[Value, list[Instruction]]:
    readers = collections.defaultdict(list)
    for instruction in instructions:
        for value in dict.fromkeys((*instruction.inputs, *instruction.waits)):
            readers[value].append(instruction)
    return readers


def replaced(values: Sequence[Value], replacements: dict[Value, Value]) -> list[Value]:
    return [*map(replacements.get, values, values)]
