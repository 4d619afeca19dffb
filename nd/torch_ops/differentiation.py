"""Runs an op's own gradient on tensors, in reverse mode and, transposed, in forward mode.

The gradient calls PyTorch ops, so it can be traced and repeated.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from nd.torch_bridge import private
from nd.torch_ops.signature import Signature
from operators.syntax import Arithmetic
from opreg.core.binding import Bound, bind
from opreg.core.errors import OpregError, OpregRuntimeError
from opreg.core.gradient import backpropagate
from opreg.core.graph import Entry, Node, walk
from opreg.core.params import MODE, Params
from opreg.core.record import Op
from opreg.core.registry import get_op

Run = Callable[[Op, Bound], Sequence[Any]]
"""Gives the visible outputs of a call."""

# PyTorch has only this level of forward mode, and compiled code enters it without telling Python.
_pack = functools.partial(forward_ad.make_dual, level=0)
_unpack = functools.partial(forward_ad.unpack_dual, level=0)


class _Value(Arithmetic):
    """A tensor, with the operators and methods that a gradient is written in."""

    _broadcasts = True

    def __init__(self, front: _Tensors, entry: Entry[Any], tensor: Any) -> None:
        self.front, self.entry, self.tensor = front, entry, tensor

    def _apply(self, op_name: str, *args: Any, **params: Any) -> Any:
        return getattr(self.front, op_name)(self, *args, **params)

    def _spreads(self, other: Any) -> bool:
        tensors = isinstance(self.tensor, torch.Tensor) and isinstance(other.tensor, torch.Tensor)
        return not tensors or bool(self.tensor.shape != other.tensor.shape)


class _Tensors:
    """What differentiation asks of this front, for one call and those that its gradient makes."""

    def __init__(self, run: Run, op: Op, params: Params, values: Sequence[Any]) -> None:
        """values are the inputs, then all outputs."""
        count = len(op.inputs_for(params))
        self._node = Node(op, params, [Entry(Node(None, params, ())) for _ in range(count)])
        entries = [
            *self._node.inputs,
            *(Entry(self._node, at) for at in range(len(values) - count)),
        ]
        self._run, self._values, self.ops = run, dict(zip(entries, values, strict=True)), self

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def function(*args: Any, **keywords: Any) -> Any:
            op = get_op(name)
            if MODE in op.params_by_name:
                keywords.setdefault(MODE, self._node.params.get(MODE, True))
            call = bind(op, args, keywords, lambda value: isinstance(value, _Value))
            node = Node(op, call.params, [value.entry for value in call.inputs if value])
            call.inputs[:] = [value and value.tensor for value in call.inputs]
            outputs = {Entry(node, at): tensor for at, tensor in enumerate(self._run(op, call))}
            self._values |= outputs
            results = [self.value(entry) for entry in outputs]
            return results[0] if len(results) == 1 else results

        return function

    def value(self, entry: Entry[Any]) -> _Value:
        return _Value(self, entry, self._values[entry])

    def _leaf(self, tensor: Any) -> _Value:
        entry = Entry(Node(None, self._node.params, ()))
        self._values[entry] = tensor
        return self.value(entry)

    def takes_rows(self, entry: Entry[Any]) -> bool:
        return False

    def zeros(self, entry: Entry[Any]) -> Any:
        return self.zeros_like(self.value(entry))

    def _pulled_back(self, heads: Sequence[_Value], needed: Sequence[bool]) -> list[Any]:
        inputs = self._node.inputs
        seeds = [(Entry(self._node, at), head) for at, head in enumerate(heads)]
        found = backpropagate(self, seeds, [e for e, n in zip(inputs, needed, strict=True) if n])
        return [found.get(entry) for entry in inputs]

    def gradients(self, heads: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        """One for each input, or None."""
        found = self._pulled_back([self._leaf(head) for head in heads], needed)
        return [None if value is None else value.tensor for value in found]

    def tangents(self, outputs: Sequence[torch.Tensor], given: Sequence[Any]) -> list[Any]:
        """Those of the outputs, from those of the inputs. Any of either may be None.

        The gradient is linear in its heads, so its own gradient by them is the forward derivative.
        """
        heads = [self._leaf(torch.ones_like(output)) for output in outputs]
        gradients = self._pulled_back(heads, [tangent is not None for tangent in given])
        pairs = zip(gradients, given, strict=True)
        seeds = [
            (value.entry, self._leaf(tangent)) for value, tangent in pairs if value is not None
        ]
        if any({head.entry.node for head in heads}.isdisjoint(walk([seed])) for seed, _ in seeds):
            raise OpregRuntimeError("its gradient is not the derivative of its output")
        found = backpropagate(self, seeds, [head.entry for head in heads])
        return [found[head.entry].tensor if head.entry in found else None for head in heads]


def _read_by_gradient(op: Op, params: Params, count: int, needed: Sequence[bool]) -> set[int]:
    """Rehearses with places for tensors. What is not read need not be kept, nor stay unchanged."""
    read: set[int] = set()

    def note(op: Op, call: Bound) -> list[None]:
        read.update(call.inputs)
        return [None] * op.visible_count(call.params)

    front = _Tensors(note, op, params, range(count))
    returned = front.gradients([None] * op.visible_count(params), needed)
    return read.union(returned)


def register_gradient(custom: Any, signature: Signature, run: Run) -> None:
    """Gives a custom op its gradient. It must be one that returns all of its outputs."""
    op = signature.op

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        call = signature.bind(inputs)
        values = [*call.inputs, *([output] if isinstance(output, torch.Tensor) else output)]
        ctx.params, ctx.needed = call.params, [tensor.requires_grad for tensor in call.inputs]
        read = _read_by_gradient(op, call.params, len(values), ctx.needed)
        ctx.save_for_backward(*(value if at in read else None for at, value in enumerate(values)))

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        heads = (grads[0] if isinstance(grads[0], list) else grads)[: op.visible_count(ctx.params)]
        found = _Tensors(run, op, ctx.params, ctx.saved_tensors).gradients(heads, ctx.needed)
        named = signature.by_input(op.inputs_for(ctx.params), found)
        # PyTorch takes an empty list of numbers for one of tensors, and wants a list back.
        given = zip(signature.names, ctx.needs_input_grad, strict=False)
        return tuple(named.get(name, [] if needs == [] else None) for name, needs in given)

    custom.register_autograd(backward, setup_context=setup_context)


def _has_tangent(value: object) -> bool:
    dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return dense and _unpack(value).tangent is not None


def register_forward_mode(custom: Any, signature: Signature, run: Run) -> None:
    """Gives a custom op's outputs their tangents, which PyTorch would take for zero."""
    op, (overload, library) = signature.op, private.parts_of(custom)

    def with_tangents(args: Sequence[Any], tangents: Sequence[Any]) -> Any:
        primals = private.tree_map_only(torch.Tensor, lambda each: _unpack(each).primal, args)
        call = signature.bind(primals)
        outputs, layout = private.tree_flatten(overload(*primals))
        front = _Tensors(run, op, call.params, [*call.inputs, *outputs])
        try:
            found = front.tangents(outputs[: op.visible_count(call.params)], tangents)
        except OpregError as error:
            raise OpregRuntimeError(
                f"{op.name} has no forward mode, since {error}; use reverse mode"
            ) from None
        for at, tangent in enumerate(found):
            if tangent is not None:
                outputs[at] = _pack(outputs[at], tangent)
        return private.tree_unflatten(outputs, layout)

    def autograd(reverse_mode: Any, keys: Any, *args: Any) -> Any:
        tensors = (each for arg in args for each in (arg if isinstance(arg, list) else [arg]))
        with private.unrecorded():  # Inductor counts the nodes of its traces.
            has_tangents = any(map(_has_tangent, tensors))
        if has_tangents:
            return with_tangents(args, [_unpack(x).tangent for x in signature.bind(args).inputs])
        return reverse_mode.call_boxed(keys, *args)

    for key in ("AutogradCPU", "AutogradCUDA"):
        kernel = functools.partial(autograd, torch.library.get_kernel(overload, key))
        library.impl(overload, kernel, key, with_keyset=True)  # type: ignore[no-untyped-call]
