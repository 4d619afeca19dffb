"""The family of elementwise ops. Their rules are traced, so a graph can fuse chains of them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from opreg.core.dtypes import DType
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Gradient
from opreg.core.inference import PartialShape, describe, output_shape, same_shape
from opreg.core.params import Params
from opreg.core.record import COUNT, Op
from opreg.core.registry import register
from opreg.device.context import activated
from opreg.kernel.backends import executable_for
from opreg.kernel.program import Kernel, Launch, Operand, traced_numbers
from opreg.kernel.tracer import Tensor, Value, as_expression
from opreg.rules.patterns import aligned
from opreg.rules.schema import is_runtime, schema_of
from opreg.rules.sweep import Formula, Sweep, kernel_of
from opreg.runtime.compute import Call, Compute, Runner, Step, on_every_device
from opreg.storage import Dense, assign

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
        keywords |= traced_numbers(params, self.numbers, first_scalar)
        return Tensor(as_expression(self.function(*values, **keywords)))

    def kernel(self, name: str, params: Params, count: int, dtype: DType) -> Kernel:
        """The kernel on count inputs and then the output."""
        return kernel_of(name, functools.partial(self.apply, params), [Operand(dtype)] * count)


class ElementwiseRunner(Runner):
    """Runs the compiled kernel, on inputs that may need broadcasting."""

    compiled = True

    def __init__(self, call: Call, formula: Formula | None = None) -> None:
        super().__init__(call)
        out, shapes = call.outputs[0], [spec.shape for spec in call.inputs]
        self.formula = formula = formula or Formula(
            functools.partial(call.op.rule.apply, call.params), shapes, out.shape
        )
        self.sweep = Sweep(call.op.name, formula, out.dtype, call.ctx)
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


def broadcast_shapes(params: Params, *shapes: PartialShape) -> PartialShape:
    """NumPy's broadcasting, on shapes that may have unknown sizes."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        fixed = [
            size for size in sizes if size is not None and size != 1
        ]  # PyTorch's have no hash.
        if any(size != fixed[0] for size in fixed[1:]):
            raise OpregValueError(f"shapes {' and '.join(map(describe, shapes))} do not broadcast")
        result.append(fixed.pop() if fixed else None if None in sizes else 1)
    return tuple(reversed(result))


def elementwise_op(
    name: str | None = None,
    *,
    gradient: Gradient | None,
    broadcast: bool = False,
    sparse: Compute = SparseElementwiseRunner,
    replace: bool = False,
    **fields: Any,
) -> Callable[[F], F]:
    """Registers a function of one element of each input as an op, which graphs can fuse.

    Positional arguments of the function are the op's inputs, and keyword-only ones its parameters.

    Args:
        name: The op's name, by default the function's.
        gradient: The op's gradient, such as `per_input` makes, or None if it has none.
        broadcast: Whether the inputs broadcast, as in NumPy. Otherwise they have one shape.
        sparse: The compute function for sparse inputs. The default runs the same kernel.
        replace: Whether to replace an op of the same name, rather than raise an error.
        **fields: Further fields of the `Op`. An `infer_storage` that gives a sparse result promises
            that the function gives zero wherever its sparse inputs all hold zero.

    Example:
        >>> @mx.elementwise_op(gradient=None)
        ... def blend(a: mx.Tensor, b: mx.Tensor, *, share: float = 0.5):
        ...     return a + share * (b - a)
        >>> nd.blend(nd.zeros(2), nd.array([4, 8]), share=0.25)
        [1. 2.]
        <NDArray 2 float32 @cpu(0)>
    """

    def declare(function: F) -> F:
        schema = schema_of(function)
        numbers = tuple(p.name for p in schema.params if is_runtime(p) and p.name != COUNT)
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
