"""Runs an update rule on a dense gradient, on a sparse one's rows, or on every row."""

from collections.abc import Sequence
from typing import Any

from opreg.core.params import Params
from opreg.device.context import CPU, activated, array_module
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import Level
from opreg.kernel.program import Launch, Reach
from opreg.rules.update_rule import GRADIENT, LAZY, REACHES, WEIGHT, UpdateRule
from opreg.runtime.compute import Call, Runner, Step
from opreg.storage import Dense, RowSlices, RowSparse, assign

BLOCK = 1 << 20  # elements of a sparse gradient that are made dense at a time


class _UpdateRunner(Runner):
    in_place = ((WEIGHT,),)

    def __init__(self, call: Call, reach: Reach | None = None) -> None:
        super().__init__(call)
        rule: UpdateRule = call.op.rule
        self.kernel = rule.kernel(call.op.name, call.params, [s.dtype for s in call.inputs], reach)
        self.executable = executable_for(self.kernel, call.ctx)
        self.description = f"{self.executable.backend} kernel"


class DenseUpdate(_UpdateRunner):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        weight = call.inputs[WEIGHT]
        self.count, self.width = weight.size, 1
        if self.kernel.by_rows and weight.shape:
            self.count, self.width = weight.shape[0], weight.width

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        return Launch(self.executable, (*inputs, *outputs), params.scalars, self.count, self.width)


class ListedRowsUpdate(_UpdateRunner):
    """Touches only the rows that the gradient lists. Its steps suit that gradient alone."""

    def __init__(self, call: Call) -> None:
        super().__init__(call, REACHES[call.inputs[GRADIENT].stype])
        self.description += ", listed rows"

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        out, gradient = outputs[0], inputs[GRADIENT]
        if out is not inputs[WEIGHT]:
            return _on_a_copy(self, params, inputs, out)
        rows, operands = gradient.rows, [*inputs, out]
        operands[GRADIENT] = gradient.values
        indexes = []
        for at in self.kernel.indexed:
            stored = isinstance(operands[at], RowSparse)
            indexes.append(operands[at].locate(rows) if stored else rows)
            if stored:
                operands[at] = operands[at].values
        groups = gradient.groups if isinstance(gradient, RowSlices) else None
        count, width = rows.spec.size, out.spec.width
        return Launch(self.executable, operands, params.scalars, count, width, indexes, groups)


class EveryRowUpdate(_UpdateRunner):
    """Acts as on the dense gradient, of which it holds one block at a time."""

    def __init__(self, call: Call, warning: str) -> None:
        super().__init__(call)
        self.warning = warning
        self.description += ", every row"

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        if outputs[0] is not inputs[WEIGHT]:
            return _on_a_copy(self, params, inputs, outputs[0])
        return lambda: self._update(params, [*inputs, *outputs])

    def _update(self, params: Params, operands: list[Any]) -> None:
        gradient, ctx = operands[GRADIENT], self.call.ctx
        if isinstance(gradient, RowSlices):
            gradient = gradient.summed()
        operands[GRADIENT] = None
        operands = [each.filled() if isinstance(each, RowSparse) else each for each in operands]
        (total, *rest), width = gradient.spec.shape, gradient.spec.width
        rows, values = gradient.rows.array, gradient.values.array
        # Finding a block's rows would make a GPU wait, so there the table is one block.
        size = max(1, BLOCK // max(1, width) if ctx is CPU else total)
        for start in range(0, total, size):
            count = min(size, total - start)
            listed = (
                slice(*rows.searchsorted([start, start + count])) if size < total else slice(None)
            )
            with activated(ctx):
                dense = array_module(ctx).zeros((count, *rest), values.dtype)
                dense[rows[listed] - start] = values[listed]
            block = [
                Dense(dense)
                if storage is None
                else storage
                if operand.level is Level.UNIFORM
                else storage.view(storage.array[start : start + count])
                for storage, operand in zip(operands, self.kernel.operands, strict=True)
            ]
            extent = (count, width) if self.kernel.by_rows else (count * width, 1)
            Launch(self.executable, block, params.scalars, *extent)()


def _on_a_copy(runner: Runner, params: Params, inputs: Sequence[Any], out: Any) -> Step:
    def step() -> None:
        assign(out, inputs[WEIGHT])
        runner.prepare(params, [out, *inputs[1:]], [out])()

    return step


def sparse_update(call: Call) -> Runner:
    """As in MXNet, an update is lazy only if the weight and its states are stored alike."""
    if not call.params.get(LAZY):
        return EveryRowUpdate(call, "")
    weight = call.inputs[WEIGHT]
    for item, spec in zip(call.declared, call.inputs, strict=True):
        if item.mutated and spec.stype != weight.stype:
            return EveryRowUpdate(
                call,
                f"{call.op.name} updates every row, because {call.declared[WEIGHT].name} has "
                f"{weight.stype} storage and {item.name} has {spec.stype}",
            )
    return ListedRowsUpdate(call)
