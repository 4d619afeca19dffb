"""Runs an op's own gradient on tensors. It calls PyTorch ops, so it can be traced and repeated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nd.torch_ops.signature import Signature
from operators.syntax import Arithmetic
from opreg.core.binding import Bound, bind
from opreg.core.gradient import backpropagate
from opreg.core.graph import Entry, Node
from opreg.core.params import MODE, Params
from opreg.core.record import Op
from opreg.core.registry import get_op

Run = Callable[[Op, Bound], Sequence[Any]]
"""Gives the visible outputs of a call."""


class _Value(Arithmetic):
    """A tensor, with the operators and methods that a gradient is written in."""

    _broadcasts = True

    def __init__(self, front: _Tensors, tensor: Any) -> None:
        self.front, self.tensor = front, tensor

    def _apply(self, op_name: str, *args: Any, **params: Any) -> Any:
        return getattr(self.front, op_name)(self, *args, **params)

    def _spreads(self, other: Any) -> bool:
        tensors = isinstance(self.tensor, torch.Tensor) and isinstance(other.tensor, torch.Tensor)
        return not tensors or bool(self.tensor.shape != other.tensor.shape)


class _Tensors:
    """What differentiation asks of this front, for a graph of one call."""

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
            call.inputs[:] = [value and value.tensor for value in call.inputs]
            results = [_Value(self, tensor) for tensor in self._run(op, call)]
            return results[0] if len(results) == 1 else results

        return function

    def value(self, entry: Entry[Any]) -> _Value:
        return _Value(self, self._values[entry])

    def total(self, parts: Sequence[Any]) -> Any:
        return self.add_n(*parts)

    def zeros(self, entry: Entry[Any]) -> Any:
        return self.zeros_like(self.value(entry))

    def gradients(self, heads: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        """One for each input, or None."""
        inputs = self._node.inputs
        seeds = [(Entry(self._node, at), _Value(self, head)) for at, head in enumerate(heads)]
        found = backpropagate(self, seeds, [e for e, n in zip(inputs, needed, strict=True) if n])
        return [found[entry].tensor if entry in found else None for entry in inputs]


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
