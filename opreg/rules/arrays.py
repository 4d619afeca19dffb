"""The family of ops that are written once against the array module, NumPy or CuPy."""

from collections.abc import Callable
from typing import Any, TypeVar

from opreg.core.gradient import Gradient
from opreg.core.record import Op
from opreg.core.registry import is_declaring_built_ins, register
from opreg.rules.schema import schema_of
from opreg.runtime.compute import array_compute, on_every_device
from opreg.runtime.planned import planned_compute

F = TypeVar("F", bound=Callable[..., Any])


def array_op(
    name: str | None = None,
    *,
    gradient: Gradient | None,
    sparse: Callable[..., Any] | None = None,
    on_storage: bool = False,
    replace: bool = False,
    widen: bool | None = None,
    **fields: Any,
) -> Callable[[F], F]:
    """Registers a function on whole arrays as an op for the CPU and the GPU.

    The function first takes `xp`, which is NumPy or CuPy. Its other positional arguments are the
    op's inputs, which you may annotate as `Array`, and its keyword-only ones are parameters.
    `array_compute` explains how it is called.

    Args:
        name: The op's name, by default the function's.
        gradient: The op's gradient, such as `per_input` makes, or None if it has none.
        sparse: A second function, on storage, for the calls that `infer_storage` picks it for.
        on_storage: Whether the function itself takes storage. It then serves those calls by
            default.
        replace: Whether to replace an op of the same name, rather than raise an error.
        widen: Whether arrays of 16-bit floats come as float32. By default they do, except to the
            built-in ops, which widen only what they compute with.
        **fields: Further fields of the `Op`, such as `infer_shape`.

    Example:
        >>> @mx.array_op(gradient=None)
        ... def running_total(xp, data: mx.Array, *, axis: int = 0):
        ...     return xp.cumsum(data, axis)
        >>> nd.running_total(nd.array([1, 2, 3]))
        [1. 3. 6.]
        <NDArray 3 float32 @cpu(0)>
    """

    def declare(function: F) -> F:
        schema = schema_of(function, skip=1, own=("out", "ctx"))
        widens = not is_declaring_built_ins() if widen is None else widen
        dense = array_compute(function, on_storage=on_storage, widen=widens)
        on_sparse = sparse or (function if on_storage else None)
        compute = on_every_device(dense, on_sparse and array_compute(on_sparse, on_storage=True))
        read: dict[str, Any] = {"doc": schema.doc, "inputs": schema.inputs, "params": schema.params}
        read["compute"] = compute
        op = Op(name=name or function.__name__, gradient=gradient, **read | fields)
        register(op, replace=replace)
        return function

    return declare


def planned_op(
    name: str | None = None, *, gradient: Gradient | None, **fields: Any
) -> Callable[[F], F]:
    """As array_op, for a function that `planned_compute` takes. It serves sparse calls too."""

    def declare(function: F) -> F:
        schema, compute = schema_of(function, skip=1, own=("out",)), planned_compute(function)
        read: dict[str, Any] = {"doc": schema.doc, "inputs": schema.inputs, "params": schema.params}
        everywhere = on_every_device(compute, compute)
        register(
            Op(
                name=name or function.__name__,
                compute=everywhere,
                gradient=gradient,
                **read | fields,
            )
        )
        return function

    return declare
