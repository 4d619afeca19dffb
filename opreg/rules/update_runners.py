"""Runs an update rule on a dense gradient, on a sparse one's rows, or on every row."""

import functools
from collections.abc import Sequence
from typing import Any

from opreg.core.annotations import Array
from opreg.core.params import Params
from opreg.device.context import CPU, activated, array_module
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import Axes
from opreg.kernel.program import TILE, Launch, Reach
from opreg.rules.launches import Matrix, Operands
from opreg.rules.products import MatrixLaunches
from opreg.rules.stages import Stage, stages_of
from opreg.rules.update_rule import GRADIENT, LAZY, REACHES, WEIGHT, UpdateRule
from opreg.runtime.compute import Call, Runner, Step
from opreg.runtime.totals import Part
from opreg.storage import Dense, RowSlices, RowSparse, assign

# What stages can hold without knowing the number of rows: those that are not there add zeros.
_SUMS = {"load", "parts", "row_sum", "column_sum", "tensor_sum", "global_sum"}


class DenseUpdate(Runner):
    in_place = ((WEIGHT,),)
    compiled = True

    def __init__(self, call: Call, reach: Reach | None = None) -> None:
        super().__init__(call)
        rule: UpdateRule = call.op.rule
        weight, dtypes = call.inputs[WEIGHT], [spec.dtype for spec in call.inputs]
        self.stacked = rule.stacked and len(weight.shape) > 2
        sparse = any(spec.stype != "default" for spec in call.inputs)
        trace = rule.trace(call.op.name, call.params, dtypes, weight.shape)
        columns = Matrix.of(weight.shape, stacked=self.stacked).columns
        short_tiles = bool(trace.scales) and len(weight.shape) > 1 and columns % TILE > 0
        self.stages = stages_of(trace, reach, self.stacked, sparse or short_tiles)
        self.executables = [executable_for(stage.kernel, call.ctx) for stage in self.stages]
        self.description = f"{self.executables[0].backend} kernel"
        if len(self.stages) > 1:
            self.description = f"{len(self.stages)} {self.description}s"
        self.plain = len(self.stages) == 1 and all(k.name == "load" for k in self.stages[0].keys)
        """It is one kernel on the call's own arrays, as most rules are."""
        self.plain &= self.stages[0].over is Axes.ELEMENT and not self.stacked
        keys = [key for stage in self.stages for key in stage.keys]
        self.fixed_axes = int(any(s.kernel.by_rows and not s.kernel.ragged for s in self.stages))
        """The rule would give the same with all but so many leading axes in another order."""
        if (
            rule.stacked
            or any(stage.products for stage in self.stages)
            or (trace.scales and len(weight.shape) > 1)
            or any(
                k.axes is Axes.COLUMN or (k.name == "size" and k.value != "elements") for k in keys
            )
        ):
            self.fixed_axes = len(weight.shape)

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        return self.rounds(params, inputs, outputs, None)[0]

    def rounds(
        self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any], part: Part | None
    ) -> Sequence[Step]:
        return self._rounds(params, Operands((*inputs, *outputs), inputs[WEIGHT].spec.shape), part)

    def _rounds(self, params: Params, operands: Operands, part: Part | None) -> Sequence[Step]:
        if self.plain:  # This gives what Launches would, at a third of the cost.
            (executable,), (arrays, shape, indexes, groups) = self.executables, operands
            kernel, spec = executable.kernel, arrays[WEIGHT].spec
            extent = (shape[0], spec.width) if kernel.by_rows and shape else (spec.size, 1)
            own = [indexes[at] for at in kernel.indexed]
            launch = Launch(executable, arrays, params.scalars, *extent, own, groups)
            executable.reserve(launch)
            return [launch]
        launches = MatrixLaunches(params, operands, self.call.ctx, self.stacked, part)
        return launches.of(self.stages, self.executables)


class _SparseUpdate(DenseUpdate):
    """Its steps suit one gradient alone, and update the weight in place."""

    compiled = False

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        (out,) = outputs
        if out is inputs[WEIGHT]:
            return self.rounds(params, inputs, outputs, None)[0]

        def on_a_copy() -> None:
            assign(out, inputs[WEIGHT])
            self.prepare(params, [out, *inputs[1:]], outputs)()

        return on_a_copy

    def _begin(self, inputs: Sequence[Any], listed: Dense | None) -> None:
        """Gives row_sparse states the first values of the rows that they lack, or of all such."""
        weight, ctx = inputs[WEIGHT], self.call.ctx
        for at, initial in self._beginning:
            with activated(ctx):
                rows = listed.array if listed else array_module(ctx).arange(weight.spec.shape[0])
                if len(rows := rows[inputs[at].find(rows)[1] < 0]):
                    values, places = inputs[at].placed(Dense.adopt(rows))
                    values.array[places.array] = (
                        _rows_of(weight, rows) if initial == "weight" else initial
                    )

    @functools.cached_property
    def _beginning(self) -> list[tuple[int, float | str]]:
        """The places of those states, and their first values."""
        layouts = enumerate(self.call.op.rule.present(self.call.params))
        sparse = [spec.stype == "row_sparse" for spec in self.call.inputs]
        return [(at, each.initial) for at, each in layouts if each.initial and sparse[at]]


def _rows_of(weight: Dense | RowSparse, rows: Array) -> Array:
    return weight.take(rows).array if isinstance(weight, RowSparse) else weight.array[rows]


class ListedRowsUpdate(_SparseUpdate):
    """Acts as if the rows that the gradient lists were the whole parameter."""

    def __init__(self, call: Call) -> None:
        super().__init__(call, REACHES[call.inputs[GRADIENT].stype])
        self.description += ", listed rows"
        names = {key.name for stage in self.stages for key in stage.keys}
        self._takes_padding = names <= _SUMS and all(s.stype != "row_sparse" for s in call.inputs)

    def rounds(
        self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any], part: Part | None
    ) -> Sequence[Step]:
        gradient, arrays = inputs[GRADIENT], [*inputs, *outputs]
        groups = None
        if isinstance(gradient, RowSlices):
            groups = gradient.padded if self._takes_padding else gradient.groups
        rows, arrays[GRADIENT] = (groups or gradient).rows, gradient.values
        indexes = [rows] * len(arrays)
        self._begin(inputs, rows)
        for at, each in enumerate(arrays):
            if isinstance(each, RowSparse):
                arrays[at], indexes[at] = each.placed(rows)
        shape = (rows.spec.size, *gradient.spec.shape[1:])
        return self._rounds(params, Operands(arrays, shape, indexes, groups), part)


class EveryRowUpdate(_SparseUpdate):
    """Acts as on the dense gradient, which the CPU's kernels make a small piece at a time."""

    def __init__(self, call: Call, warning: str) -> None:
        super().__init__(call)
        self.warning = warning
        self.description += ", every row"

    def rounds(
        self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any], part: Part | None
    ) -> Sequence[Step]:
        gradient, arrays = inputs[GRADIENT], [*inputs, *outputs]
        on_cpu = self.call.ctx is CPU
        if isinstance(gradient, RowSlices) and on_cpu:
            gradient = gradient.summed()
        # A GPU makes it dense now, so that the step cannot run out of memory halfway.
        arrays[GRADIENT] = gradient.values if on_cpu else Dense.adopt(gradient.to_dense())
        self._begin(inputs, None)
        arrays = [each.filled() if isinstance(each, RowSparse) else each for each in arrays]
        operands = Operands(arrays, gradient.spec.shape)
        if not on_cpu:
            return self._rounds(params, operands, part)
        launches = _OnSparse(params, operands, self.call.ctx, self.stacked, part)
        launches.gradient = gradient
        return launches.of(self.stages, self.executables)


class _OnSparse(MatrixLaunches):
    gradient: RowSparse | RowSlices

    def wrapped(self, stage: Stage, launch: Launch) -> Step:
        keys = [(key.name, key.value) for key in stage.keys]
        if ("load", GRADIENT) not in keys:
            return launch
        at = keys.index(("load", GRADIENT))
        return functools.partial(launch.executable.run_on_sparse, launch, at, self.gradient)


def sparse_update(call: Call) -> Runner:
    """As in MXNet, an update is lazy only if the weight and its states are stored alike."""
    rule, weight = call.op.rule, call.inputs[WEIGHT]
    if not call.params.get(LAZY) or (rule.stacked and len(weight.shape) > 2):
        return EveryRowUpdate(call, "")
    for layout, spec in zip(rule.present(call.params), call.inputs, strict=False):
        in_rows = layout.input.mutated and layout.axes in (Axes.ROW, Axes.ELEMENT)
        if in_rows and spec.stype != weight.stype:
            return EveryRowUpdate(
                call,
                f"{call.op.name} updates every row, because {call.declared[WEIGHT].name} has "
                f"{weight.stype} storage and {layout.name} has {spec.stype}",
            )
    return ListedRowsUpdate(call)
