"""Registers ops with PyTorch's dispatcher.

A custom op there has a fixed number of outputs, all visible, and no gradient if it writes an
input. Any other op is a composite, over a hidden one that returns all outputs and the new states.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nd.torch_bridge import private
from nd.torch_ops.differentiation import register_forward_mode, register_gradient
from nd.torch_ops.kernels import computed, inferred
from nd.torch_ops.signature import Signature
from opreg.core.binding import Bound
from opreg.core.forking import forkable_lock
from opreg.core.record import Op
from opreg.core.registry import get_op, watchers
from opreg.tools.reference import Function, KeptNamespace

NAMESPACE = "opreg"
Kernel = Callable[[Op, Bound], list[torch.Tensor]]


class _Registration:
    def __init__(self, op: Op, name: str) -> None:
        self.op, self.signature = op, Signature(op)
        self.libraries: list[Any] = []
        varies = callable(op.outputs) or op.visible_outputs
        if varies or (self.signature.mutated and op.gradient):
            self._define(f"_all_{name}", "Tensor[]", self._functional, mutating=False)
            self._hidden = _found(f"_all_{name}")
            schema = self.signature.schema("Any", mutating=True)
            self.libraries.append(define_composite(name, schema, self._composite))
        else:
            returns = f"({', '.join(['Tensor'] * len(op.outputs))})"  # type: ignore[arg-type]
            self._define(name, returns, self._direct, mutating=True)
        self.function = _found(name)

    def _define(self, name: str, returns: str, run: Callable[..., Any], *, mutating: bool) -> None:
        custom = torch.library.custom_op(
            f"{NAMESPACE}::{name}",
            functools.partial(run, computed),
            mutates_args=self.signature.mutated if mutating else (),
            schema=self.signature.schema(returns, mutating=mutating),
            tags=[torch.Tag.nondeterministic_seeded] * self.op.random,
        )
        self.libraries.append(private.parts_of(custom)[1])
        custom.register_fake(functools.partial(run, inferred))
        if self.signature.listed and not (mutating and self.signature.mutated):
            custom.register_vmap(functools.partial(_one_by_one, custom))
        if self.op.gradient:
            register_gradient(custom, self.signature, _run)
        register_forward_mode(custom, self.signature, _run)

    def _direct(self, kernel: Kernel, *args: Any) -> Any:
        results = kernel(self.op, self.signature.bind(args))
        return results[0] if len(results) == 1 else tuple(results)

    def _functional(self, kernel: Kernel, *args: Any) -> list[torch.Tensor]:
        call = self.signature.bind(args)
        states = _cloned_states(call)
        return [*kernel(self.op, call), *(call.inputs[at] for at in states)]

    def _composite(self, *args: Any) -> Any:
        call = self.signature.bind(args)
        given = list(call.inputs)
        # The gradient may read a state as it was before the call.
        states = _cloned_states(call) if self.op.gradient else _states(call)
        results = self._hidden(**self.signature.keywords(call))
        for at, state in zip(states, results[len(results) - len(states) :], strict=True):
            given[at].copy_(state.detach())
        visible = results[: self.op.visible_count(call.params)]
        return visible[0] if len(visible) == 1 else tuple(visible)


def _one_by_one(function: Function, info: Any, axes: Any, *args: Any) -> tuple[Any, Any]:
    """Runs vmap as a loop. PyTorch's own refuses the tensor lists that derived gradients take."""

    def item(at: int, value: Any, axis: Any) -> Any:
        if isinstance(axis, list | tuple):
            return [item(at, *pair) for pair in zip(value, axis, strict=True)]
        return value if axis is None else value.select(axis, at)

    results = [function(*item(at, args, axes)) for at in range(info.batch_size)]
    stacked = private.tree_map(lambda *parts: torch.stack(parts), *results)
    return stacked, private.tree_map(lambda _: 0, stacked)


def _states(call: Bound) -> list[int]:
    return [at for at, item in enumerate(call.declared) if item.mutated]


def _cloned_states(call: Bound) -> list[int]:
    for at in (states := _states(call)):
        call.inputs[at] = call.inputs[at].clone(memory_format=torch.contiguous_format)
    return states


def define_composite(name: str, schema: str, function: Function) -> object:
    """An op that PyTorch takes apart into the ops that function calls. Keep the result alive."""
    library: Any = torch.library.Library(NAMESPACE, "FRAGMENT")  # type: ignore[no-untyped-call]
    library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, function, "CompositeImplicitAutograd")
    return library


def _found(name: str) -> Function:
    function: Function = getattr(getattr(torch.ops, NAMESPACE), name)
    return function


_registered: dict[str, _Registration] = {}
_lock = forkable_lock()


def registered(op: Op, name: str = "") -> _Registration:
    """The op under one of its names, which PyTorch knows from now on."""
    name = name or op.name
    with _lock:
        if name in _registered and _registered[name].op is not op:
            for library in _registered.pop(name).libraries:
                private.destroy(library)
        if name not in _registered:
            _registered[name] = _Registration(op, name)
        return _registered[name]


def _follow_replacements() -> None:
    for name in list(_registered):
        registered(get_op(name), name)


watchers.append(_follow_replacements)


def _run(op: Op, call: Bound) -> Sequence[torch.Tensor]:
    registration = registered(op)
    results = registration.function(**registration.signature.keywords(call))
    return [results] if isinstance(results, torch.Tensor) else list(results)


class TorchNamespace(KeptNamespace):
    def __init__(self, module: str) -> None:
        super().__init__(module, lambda op: registered(op).function)

    def function(self, op: Op, spelling: str) -> Function:
        return registered(op, spelling).function
