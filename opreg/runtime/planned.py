"""Compute functions that decide what they can from specs alone, once for all calls of a kind."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from opreg.core.params import Params
from opreg.device.context import Context, activated, array_module
from opreg.runtime.compute import Call, Compute, Runner, Step, quietly
from opreg.storage import Outline, Spec, Storage, empty

Preparer: TypeAlias = Callable[[Sequence[Any]], Step]
"""Gives the step on a call's operands: its inputs, and then its one output."""


class Slot(Outline):
    """An operand while a call is planned."""

    __slots__ = ("at",)

    def __init__(self, spec: Spec, at: int) -> None:
        super().__init__(spec)
        self.at = at
        """Its place among the operands."""


def planned_compute(function: Callable[..., Preparer]) -> Compute:
    """function(xp, *inputs, **params, out=...) gets a Slot for each array, and gives a Preparer."""
    return lambda call: _PlannedRunner(call, function)


def when_run(function: Callable[[Sequence[Any]], object], ctx: Context) -> Preparer:
    """Defers work to each run. Work on a sparse operand's parts cannot be prepared ahead."""

    @quietly
    def run(operands: Sequence[Any]) -> None:
        with activated(ctx):
            function(operands)

    return lambda operands: lambda: run(operands)


class _PlannedRunner(Runner):
    lasting = True

    def __init__(self, call: Call, function: Callable[..., Preparer]) -> None:
        super().__init__(call)
        (self._out,) = call.outputs
        slots: list[Slot | None] = [Slot(spec, at) for at, spec in enumerate(call.inputs)]
        for at, item in enumerate(call.op.inputs):
            if item.when and not item.when(call.params):
                slots.insert(at, None)
        out = Slot(self._out, len(call.inputs))
        self._preparer = function(array_module(call.ctx), *slots, **call.params, out=out)

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        return self._preparer([*inputs, *outputs])

    def produce(self, params: Params, inputs: Sequence[Storage]) -> Sequence[Storage]:
        out = empty(self._out)
        self._preparer([*inputs, out])()
        return [out]
