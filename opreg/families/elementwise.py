"""The family of elementwise ops. Their rules are traced, so a graph can fuse chains of them."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from opreg.compute import Call, Compute, Runner, Step, on_every_device
from opreg.context import activated, array_module
from opreg.dtypes import DType, widened
from opreg.errors import OpregTypeError, OpregValueError
from opreg.families.schema import is_number, schema_of
from opreg.gradient import Gradient
from opreg.inference import PartialShape, describe, output_shape, same_shape
from opreg.kernel.arrays import evaluate, narrowed
from opreg.kernel.backends import executable_for
from opreg.kernel.program import Kernel, Launch, Operand, load, scalar
from opreg.kernel.tracer import Tensor, Value, as_expression
from opreg.params import Params
from opreg.record import COUNT, Op
from opreg.registry import register

F = TypeVar("F", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class ElementwiseRule:
    """A function of one element of each input."""

    function: Callable[..., Value]
    numbers: tuple[str, ...]
    """The parameters that reach the kernel at run time."""

    def apply(self, params: Params, values: Sequence[Tensor], first_scalar: int = 0) -> Tensor:
        """Traces the rule, with its numbers as the kernel's scalars from first_scalar on."""
        keywords = {name: value for name, value in params.items() if name != COUNT}
        for number, name in enumerate(self.numbers, first_scalar):
            if params[name] is not None:
                keywords[name] = scalar(number)
        return Tensor(as_expression(self.function(*values, **keywords)))

    def kernel(self, name: str, params: Params, count: int, dtype: DType) -> Kernel:
        """The kernel on count inputs and then the output."""
        operand = Operand(dtype)
        result = self.apply(params, [Tensor(load(number, operand)) for number in range(count)])
        real = np.dtype("int8") if dtype.kind == "b" else widened(dtype)
        kernel = Kernel(name, (operand,) * (count + 1), ((count, result.expression),), real)
        if kernel.by_rows:
            raise OpregTypeError("row_sum and row_mean are for update rules")
        return kernel


class ElementwiseRunner(Runner):
    """Runs the compiled kernel or, where inputs need broadcasting, the array module."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        out = call.outputs[0]
        self.kernel = call.op.rule.kernel(call.op.name, call.params, len(call.inputs), out.dtype)
        self.in_place = [range(len(call.inputs))]
        self.executable = None
        if all(spec.size == out.size for spec in call.inputs):
            self.executable = executable_for(self.kernel, call.ctx)
            self.description = f"{self.executable.backend} kernel"

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        out, kernel = outputs[0], self.kernel
        if self.executable:
            return Launch(self.executable, (*inputs, out), params.scalars, out.spec.size)

        def leaf(node: Any) -> Any:
            return narrowed(inputs[node.value].array, kernel.real)

        def broadcast() -> None:
            xp = array_module(out.spec.ctx)
            with activated(out.spec.ctx), np.errstate(all="ignore"):
                values = evaluate(xp, kernel.nodes, kernel.real, params.scalars, leaf)
                out.array[...] = values[kernel.stores[0][1]]

        return broadcast


def broadcast_shapes(params: Params, *shapes: PartialShape) -> PartialShape:
    """NumPy's broadcasting, on shapes that may have unknown sizes."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        fixed = set(sizes) - {1, None}
        if len(fixed) > 1:
            raise OpregValueError(f"shapes {' and '.join(map(describe, shapes))} do not broadcast")
        result.append(fixed.pop() if fixed else None if None in sizes else 1)
    return tuple(reversed(result))


def elementwise_op(
    name: str | None = None,
    *,
    gradient: Gradient | None,
    broadcast: bool = False,
    sparse: Compute | None = None,
    replace: bool = False,
    **fields: Any,
) -> Callable[[F], F]:
    """Registers a rule on traced values as an op. The signature is the schema.

    `sparse` serves the calls that infer_storage picks it for. Other keywords are fields of the Op.
    """

    def declare(function: F) -> F:
        schema = schema_of(function)
        numbers = tuple(p.name for p in schema.params if is_number(p) and p.name != COUNT)
        read: dict[str, Any] = {
            "doc": schema.doc,
            "inputs": schema.inputs,
            "params": tuple(
                dataclasses.replace(p, runtime=p.name in numbers) for p in schema.params
            ),
            "infer_shape": output_shape(broadcast_shapes, partial=True)
            if broadcast
            else same_shape,
        }
        op = Op(
            name=name or function.__name__,
            compute=on_every_device(ElementwiseRunner, sparse),
            gradient=gradient,
            rule=ElementwiseRule(function, numbers),
            **read | fields,
        )
        register(op, replace=replace)
        return function

    return declare
