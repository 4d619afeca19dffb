"""Tensors that bring their table's rows up to date before anything reads or writes them."""

from __future__ import annotations

import collections
import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from nd.optim.pytorch import tensors
from nd.tables.core import TableCore
from nd.tables.pytorch.memory import as_pytorch_runs, never_compiled
from nd.torch_bridge.memory import TableTensor
from nd.update.method import Setup
from opreg.device.context import CPU
from opreg.device.memory import prefer_huge_pages
from opreg.storage import Dense

_OWN = ("_table", "_ticket", "_is_param")  # the attributes that a copy of a tensor does not take
_COMPARISONS = torch.ops.aten.equal.default, torch.ops.aten.allclose.default
_storage_of = torch.Tensor.untyped_storage


@dataclass(eq=False)
class _Ticket:
    """Lives as long as one watched tensor. A weak reference to that would stop swap_tensors."""

    storage: int


def layout_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return torch.Tensor.data_ptr(tensor), tensor.shape, tensor.stride(), tensor.dtype


class TensorTable(TableCore):
    """The table behind a layer's weight, its views, and an optimizer's states for it."""

    def __init__(self) -> None:
        super().__init__()
        self._layout: tuple[object, ...] | None = None
        self.tickets: weakref.WeakSet[_Ticket] = weakref.WeakSet()
        self.sources: list[weakref.ref[torch.Tensor]] = []
        """The tensor that the layer was made from, and its base. Users tend to keep them."""

    def bound_to(self, weight: Watched) -> TensorTable:
        """Follows the weight to wherever `.to()` or `.data =` has put it."""
        if (layout := layout_of(weight)) != self._layout:
            self.settle()
            self.weight, self._layout = tensors.Tensors().storage(unwatched(weight)), layout
        self._storage = _storage_of(weight)
        weight._ticket.storage = self._storage._cdata
        return self

    def make_states(self, setup: Setup) -> None:
        """It makes none, but learns that training begins, which repays a move to huge pages."""
        if self.weight.spec.ctx is CPU and self.weight.plain:
            prefer_huge_pages(self.weight.address, self.weight.spec.nbytes, now=True)

    def check_rows_match(self, other: TensorTable) -> None:
        """Refuses to take rows from a table in which they mean something else."""

    def end_lag(self) -> None:
        if self.lag:
            with as_pytorch_runs(self.lag.trained.weight.spec.ctx):
                super().end_lag()

    def watch(self, states: Sequence[Any]) -> bool:
        if not all(watch_in_place(state, self) and state._table is self for state in states):
            return False
        known = collections.Counter(ticket.storage for ticket in self.tickets)
        sources = (source() for source in self.sources)
        known.update(_storage_of(source)._cdata for source in sources if source is not None)
        # Beside the tensors, a storage's own Python object counts as a user.
        return not any(
            torch._C._storage_Use_Count(each._cdata) > known[each._cdata] + 1
            or (each.device.type == "cpu" and each.is_shared())  # with other processes
            for each in (self._storage, *map(_storage_of, states))
        )


def unwatched(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor on the same memory, whose rows may be behind."""
    with torch._C._DisableTorchDispatch():
        return torch.Tensor.detach(tensor)


def _on_plain(name: str) -> Callable[..., Any]:
    """A method that reaches memory without an operator, so that the dispatcher would not tell."""

    @functools.wraps(getattr(torch.Tensor, name))
    def method(self: Watched, *args: Any, **keywords: Any) -> Any:
        return getattr(self._plain(), name)(*args, **keywords)

    return never_compiled(method)


class Watched(TableTensor):
    """A tensor with memory of its own, which sees every operator that is applied to it."""

    _table: TensorTable
    _ticket: _Ticket
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(table: TensorTable, tensor: torch.Tensor, requires_grad: bool = False) -> Watched:
        watched: Watched = torch.Tensor._make_subclass(Watched, tensor, requires_grad)
        watched._table, watched._ticket = table, _Ticket(_storage_of(watched)._cdata)
        table.tickets.add(watched._ticket)
        return watched

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, Watched):
                each._table.settle()
        if len(args) > 1 and func not in _COMPARISONS:  # A foreach op pairs two lists.
            for first, second in zip(tree_leaves(args[0]), tree_leaves(args[1]), strict=False):
                if isinstance(first, Watched) and isinstance(second, Watched):
                    first._table.check_rows_match(second._table)
        if any(kind is not Watched for kind in types):
            return NotImplemented  # The other subclass goes first, and comes back here.
        with torch._C._DisableTorchDispatch():
            result = func(*args, **(kwargs or {}))
            if func.is_view and isinstance(args[0], Watched):
                watched = functools.partial(cls.of, args[0]._table)
                return tree_map_only(torch.Tensor, watched, result)
        return result

    def _table_to_step(self) -> TensorTable:
        self._table.sparse = (grad := self.grad) is not None and grad.is_sparse
        return self._table.bound_to(self)

    def _column(self) -> Dense | None:
        return self._table.column_of(self)

    def _plain(self) -> torch.Tensor:
        self._table.settle()
        plain = unwatched(self)
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        elif self.requires_grad:
            plain.requires_grad_()
        vars(plain).update({k: v for k, v in vars(self).items() if k not in _OWN})
        return plain

    data_ptr, untyped_storage = _on_plain("data_ptr"), _on_plain("untyped_storage")
    __dlpack__ = _on_plain("__dlpack__")
    if hasattr(torch.Tensor, "const_data_ptr"):  # PyTorch 2.11, as in many GPU images, lacks it.
        const_data_ptr = _on_plain("const_data_ptr")
    numpy, tolist, apply_ = _on_plain("numpy"), _on_plain("tolist"), _on_plain("apply_")
    __reduce_ex__, __repr__ = _on_plain("__reduce_ex__"), _on_plain("__repr__")  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._plain(), memo)


def watch_in_place(tensor: torch.Tensor, table: TensorTable | None = None) -> bool:
    """Turns this very object into a Watched, if it is plain and nothing else is tied to it."""
    if isinstance(tensor, Watched):
        return True
    if (
        type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or tensor.layout is not torch.strided
        or not (tensor.is_cpu or tensor.is_cuda)
        or not tensor.is_floating_point()
        or tensor.is_inference()
        or not tensor.is_leaf
        or tensor._backward_hooks
        or tensor._post_accumulate_grad_hooks
        or tensor._use_count() > 1  # type: ignore[attr-defined]
        or weakref.getweakrefs(tensor)
    ):
        return False
    if tensor.is_cpu:  # A new layer's weight has yet to be written, and so gets them at once.
        prefer_huge_pages(_storage_of(tensor).data_ptr(), _storage_of(tensor).nbytes())
    watched = Watched.of(table or TensorTable(), tensor, tensor.requires_grad)
    vars(watched).update(vars(tensor), _is_param=isinstance(tensor, torch.nn.Parameter))
    watched.grad = tensor.grad
    torch.utils.swap_tensors(tensor, watched)  # type: ignore[no-untyped-call]
    return True
