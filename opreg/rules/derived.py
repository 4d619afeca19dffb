"""Derives the gradient of an elementwise op from its formula.

The op NAME gets a partner, _gradient_NAME. That takes NAME's inputs and parameters, the gradient of
its output, and in `derive_by` the number of an input, whose gradient it gives. It is an elementwise
op too, and so is its own gradient: each further derivative adds one number and one head.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg.core.dtypes import FLOAT64, widened
from opreg.core.errors import OpregRuntimeError, OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import Shapes, common_shape
from opreg.core.params import Param, Params
from opreg.core.parsers import Int, Tuple
from opreg.core.record import Input, Op
from opreg.core.registry import get_op
from opreg.device.context import activated
from opreg.kernel.backends import executable_for
from opreg.kernel.derivatives import gradient_of
from opreg.kernel.tracer import Tensor
from opreg.rules.elementwise_runners import (
    ElementwiseRule,
    ElementwiseRunner,
    SparseElementwiseRunner,
)
from opreg.rules.sweep import Formula, Sweep
from opreg.runtime.compute import Call, Runner, Step, on_every_device
from opreg.storage import Dense

PREFIX, BY = "_gradient_", "derive_by"
_Formula = Callable[[Sequence[Tensor]], Tensor]


class Derivatives:
    """The fields of an op's partner."""

    def __init__(self, forward: Op, *, broadcasts: bool) -> None:
        self._forward, self._broadcasts = forward, broadcasts
        self.op = Op(
            name=PREFIX + forward.name,
            doc=f"A derivative of {forward.name}.",
            inputs=(Input("data", "Its inputs, and then one head for each derivative."),),
            params=(
                *forward.params,
                Param(BY, Tuple(Int(0)), (0,), "By which input each is taken."),
            ),
            list_inputs=self._inputs,
            count_inputs=lambda count: {},
            infer_shape=self._shapes,
            infer_storage=self._stypes,
            compute=on_every_device(_runner, SparseElementwiseRunner),
            gradient=self.gradient,
            rule=_DerivedRule(forward.rule.function, forward.rule.numbers),
        )

    def gradient(self, forward: Forward, head: Any) -> list[Any]:
        """That of the op, and of its partner."""
        if get_op(self.op.name) is not self.op:
            raise OpregRuntimeError(f"{self._forward.name} has been replaced since; call it again")
        function, taken = getattr(forward.ops, self.op.name), forward.params.get(BY, ())
        return [
            function(*forward.inputs, head, **{**forward.params, BY: (*taken, at)})
            if needed
            else None
            for at, needed in enumerate(forward.needed)
        ]

    def _inputs(self, params: Params) -> list[Input]:
        inputs = [Input(item.name, item.doc) for item in self._forward.inputs_for(params)]
        if not params[BY] or any(by >= len(inputs) + at for at, by in enumerate(params[BY])):
            raise OpregValueError(f"{self.op.name}: {BY}={params[BY]} does not number its inputs")
        return [*inputs, *(Input(f"_head{at}") for at in range(len(params[BY])))]

    def _shapes(self, params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
        """Each head but the first, and the output, has the shape of an earlier input."""
        count = len(inputs) - len(params[BY])
        own, first = self._forward.infer_shape(params, inputs[:count], [inputs[count]])
        shapes = [*own, *first, *inputs[count + 1 :], *outputs]
        for at, by in enumerate(params[BY], count + 1):
            shapes[at] = shapes[by] = common_shape([shapes[at], shapes[by]])
        return shapes[:-1], shapes[-1:]

    def _stypes(self, params: Params, stypes: Sequence[str]) -> list[str] | None:
        """The result is zero wherever the last head is, and a dense one makes the work dense."""
        head, sparse = stypes[-1], set(stypes) - {"default"}
        if self._broadcasts or not sparse:
            return None
        return [head] if head == "default" or sparse == {head} else None


class _DerivedRule(ElementwiseRule):
    def apply(self, params: Params, values: Sequence[Tensor], first_scalar: int = 0) -> Tensor:
        own = Params({name: params[name] for name in params if name != BY}, self.numbers)
        formula: _Formula = functools.partial(super().apply, own, first_scalar=first_scalar)
        for by in params[BY]:
            formula = _derivative(formula, by)
        return formula(values)


def _derivative(formula: _Formula, by: int) -> _Formula:
    return lambda values: gradient_of(formula, values[:-1], by, values[-1])


def _runner(call: Call) -> Runner:
    shapes = [spec.shape for spec in call.inputs]
    domain = shapes[-len(call.params[BY])]
    formula = Formula(functools.partial(call.op.rule.apply, call.params), shapes, domain)
    if math.prod(domain) == call.outputs[0].size:
        return ElementwiseRunner(call, formula)
    return _Summing(call, formula)


class _Summing(Runner):
    """The gradient of an input that was broadcast: a term for each use, and then their sums."""

    def __init__(self, call: Call, formula: Formula) -> None:
        super().__init__(call)
        out, domain = call.outputs[0], formula.domain
        self.terms = out.but(shape=domain, dtype=widened(out.dtype))
        self.sweep = Sweep(
            call.op.name, formula, [each.dtype for each in call.inputs], [self.terms]
        )
        self.executable = executable_for(self.sweep.kernel, call.ctx)
        self.description = f"{self.executable.backend} kernel, and a sum"
        padded = (1,) * (len(domain) - len(out.shape)) + out.shape
        self.axes = tuple(at for at, size in enumerate(padded) if size != domain[at])

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        def step() -> None:
            terms, out = Dense.empty(self.terms), outputs[0].array
            self.sweep.launch(self.executable, (*inputs, terms), params.scalars)()
            with activated(self.call.ctx), np.errstate(all="ignore"):
                # In float64, since NumPy adds down a column one term at a time.
                out[...] = terms.array.sum(self.axes, FLOAT64).reshape(out.shape)

        return step
