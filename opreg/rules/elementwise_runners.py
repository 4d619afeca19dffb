"""An elementwise rule, and how it runs on dense arrays or on what sparse ones store."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from opreg.core.dtypes import DType
from opreg.core.params import Params
from opreg.core.record import COUNT
from opreg.device.context import activated
from opreg.kernel.backends import executable_for
from opreg.kernel.program import Kernel, Launch, Operand, traced_numbers
from opreg.kernel.tracer import Tensor, Value, as_expression
from opreg.rules.patterns import aligned
from opreg.rules.sweep import Formula, Sweep, kernel_of
from opreg.runtime.compute import Call, Runner, Step
from opreg.storage import Dense, assign


@dataclasses.dataclass(frozen=True)
class ElementwiseRule:
    """A function of one element of each input."""

    function: Callable[..., Value]
    numbers: tuple[str, ...]
    """The parameters that reach the kernel at run time."""

    def apply(self, params: Params, values: Sequence[Tensor], first_scalar: int = 0) -> Tensor:
        """Traces the rule, with its numbers as the kernel's scalars from first_scalar on."""
        keywords = {name: value for name, value in params.items() if name != COUNT}
        keywords |= traced_numbers(params, self.numbers, first_scalar)
        return Tensor(as_expression(self.function(*values, **keywords)))

    def kernel(self, name: str, params: Params, count: int, dtype: DType) -> Kernel:
        """The kernel on count inputs and then the output."""
        return kernel_of(
            name, functools.partial(self.apply, params), [Operand(dtype)] * count, [Operand(dtype)]
        )


class ElementwiseRunner(Runner):
    """Runs the compiled kernel, on inputs that may need broadcasting."""

    compiled = True

    def __init__(self, call: Call, formula: Formula | None = None) -> None:
        super().__init__(call)
        out, shapes = call.outputs[0], [spec.shape for spec in call.inputs]
        self.formula = formula = formula or Formula(
            functools.partial(call.op.rule.apply, call.params), shapes, out.shape
        )
        self.sweep = Sweep(call.op.name, formula, [out.dtype] * len(formula.shapes), [out])
        self.executable = executable_for(self.sweep.kernel, call.ctx)
        self.in_place = [] if formula.summed else [range(len(call.inputs))]
        self.description = f"{self.executable.backend} kernel"

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        return self.sweep.launch(self.executable, (*inputs, outputs[0]), params.scalars)


class SparseElementwiseRunner(Runner):
    """For a sparse result, runs the kernel only where a sparse input stores something."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        out = call.outputs[0]
        self.by_stored = out.stype != "default" and all(
            spec.stype == "default" or spec is out for spec in call.inputs
        )
        # Stored values are lined up first, so they need no broadcasting.
        lined_up = dataclasses.replace(call, inputs=[out] * len(call.inputs))
        self.dense = ElementwiseRunner(lined_up if self.by_stored else call)
        if self.by_stored and self.dense.sweep.along_rows:
            self.by_stored, self.dense = False, ElementwiseRunner(call)
        self.in_place = self.dense.in_place
        self.description = self.dense.description + " on stored values" * self.by_stored

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        out = outputs[0]

        def on_stored() -> None:
            with activated(out.spec.ctx):
                values, result = aligned(inputs, out.spec)
            target = Dense(result.buffer())
            Launch(self.dense.executable, (*values, target), params.scalars, target.spec.size)()
            assign(out, result, take_over=True)

        def on_all() -> None:
            target = out if isinstance(out, Dense) else Dense.empty(out.spec.but(stype="default"))
            self.dense.prepare(params, [Dense(each.to_dense()) for each in inputs], [target])()
            if target is not out:
                assign(out, target)

        return on_stored if self.by_stored else on_all
