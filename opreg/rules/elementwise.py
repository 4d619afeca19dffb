"""The family of elementwise ops. Their rules are traced, so a graph can fuse chains of them."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from opreg.core.errors import OpregValueError
from opreg.core.gradient import Gradient
from opreg.core.inference import PartialShape, describe, output_shape, same_shape
from opreg.core.params import Params
from opreg.core.parsers import Choice, parsed
from opreg.core.record import COUNT, Op
from opreg.core.registry import register
from opreg.rules.derived import Derivatives
from opreg.rules.elementwise_runners import (
    ElementwiseRule,
    ElementwiseRunner,
    SparseElementwiseRunner,
)
from opreg.rules.schema import is_runtime, schema_of
from opreg.runtime.compute import Compute, on_every_device

F = TypeVar("F", bound=Callable[..., Any])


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


@overload
def elementwise_op(name: F, /) -> F: ...
@overload
def elementwise_op(
    name: str | None = None,
    *,
    gradient: Gradient | Literal["derived"] | None = "derived",
    broadcast: bool = False,
    sparse: Compute = SparseElementwiseRunner,
    replace: bool = False,
    **fields: Any,
) -> Callable[[F], F]: ...
def elementwise_op(
    name: str | F | None = None,
    *,
    gradient: Gradient | Literal["derived"] | None = "derived",
    broadcast: bool = False,
    sparse: Compute = SparseElementwiseRunner,
    replace: bool = False,
    **fields: Any,
) -> F | Callable[[F], F]:
    """Registers a function of one element of each input as an op, which graphs can fuse.

    Positional arguments of the function are the op's inputs, and keyword-only ones its parameters.
    It may use `row_sum`, `row_mean` and `row_max`, whose rows lie along the last axis.

    Args:
        name: The op's name, by default the function's.
        gradient: By default it is derived from the function. Otherwise it is one of your own, such
            as `per_input` makes, or None if the op has none.
        broadcast: Whether the inputs broadcast, as in NumPy. Otherwise they have one shape.
        sparse: The compute function for sparse inputs. The default runs the same kernel.
        replace: Whether to replace an op of the same name, rather than raise an error.
        **fields: Further fields of the `Op`. An `infer_storage` that gives a sparse result promises
            that the function gives zero wherever its sparse inputs all hold zero.

    Example:
        >>> @mx.elementwise_op
        ... def blend(a: mx.Tensor, b: mx.Tensor, *, share: float = 0.5):
        ...     return a + share * (b - a)
        >>> nd.blend(nd.zeros(2), nd.array([4, 8]), share=0.25)
        [1. 2.]
        <NDArray 2 float32 @cpu(0)>
    """

    if callable(name):  # The decorator has been used without parentheses.
        return elementwise_op()(name)
    if isinstance(gradient, str):
        parsed("gradient", Choice("derived"), gradient)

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
            gradient=None if isinstance(gradient, str) else gradient,
            rule=ElementwiseRule(function, numbers),
            **read | fields,
        )
        if isinstance(gradient, str):
            derivatives = Derivatives(op, broadcasts=op.infer_shape is not same_shape)
            register(dataclasses.replace(op, gradient=derivatives.gradient), replace=replace)
            register(derivatives.op, replace=True)
        else:
            register(op, replace=replace)
        return function

    return declare
