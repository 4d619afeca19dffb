"""The family of ops that are written once against the array module, NumPy or CuPy."""

from collections.abc import Callable
from typing import Any, TypeVar

from opreg.core.gradient import Gradient
from opreg.core.record import Op
from opreg.core.registry import register
from opreg.rules.schema import schema_of
from opreg.runtime.compute import array_compute, on_every_device

F = TypeVar("F", bound=Callable[..., Any])


def array_op(
    name: str | None = None,
    *,
    gradient: Gradient | None,
    sparse: Callable[..., Any] | None = None,
    on_storage: bool = False,
    replace: bool = False,
    **fields: Any,
) -> Callable[[F], F]:
    """Registers function(xp, *inputs, *, **params) as an op for the CPU and the GPU.

    The signature is the schema; `array_compute` explains the calling convention. `sparse` is a
    second function, on storage, for the calls that infer_storage picks it for; with on_storage,
    the function itself serves them by default. Other keywords are fields of the Op.
    """

    def declare(function: F) -> F:
        schema = schema_of(function, skip=1, own=("out", "ctx"))
        dense = array_compute(function, on_storage=on_storage)
        on_sparse = sparse or (function if on_storage else None)
        compute = on_every_device(dense, on_sparse and array_compute(on_sparse, on_storage=True))
        read: dict[str, Any] = {"doc": schema.doc, "inputs": schema.inputs, "params": schema.params}
        op = Op(name=name or function.__name__, compute=compute, gradient=gradient, **read | fields)
        register(op, replace=replace)
        return function

    return declare
