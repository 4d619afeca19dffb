"""Tensors that bring their table's rows up to date before anything reads or writes them.

A table's weight is one, and so are its views and an optimizer's states for it. Their
__torch_function__ takes lookups, and their __torch_dispatch__ sees every other operator.
"""

from __future__ import annotations

import copy
import enum
import functools
import pickle
import typing
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar

import numpy as np
import torch

from nd.tables.core import Locks, TableCore, plain_index
from nd.tables.index import WEIGHT, Index
from nd.tables.pytorch.gradient import TableGradient, as_long_as, with_shape
from nd.tables.pytorch.reach import FILLS, rows_reached
from nd.tables.pytorch.views import Buffer, Claim, TensorViews
from nd.torch_bridge import memory, private
from nd.torch_bridge.memory import FLOATS, LazyTensor, dtype_of, never_compiled, shared
from nd.torch_bridge.private import Operator, without_dispatch, without_torch_function
from opreg.core.errors import OpregValueError
from opreg.device.memory import prefer_huge_pages
from opreg.storage import Column, Dense, Rows

Tensor = torch.Tensor
_OWN = ("_table", "_views", "_claim", "_role", private.IS_PARAMETER)
"""The attributes that a copy of a tensor does not take."""
_COMPARISONS = torch.ops.aten.equal.default, torch.ops.aten.allclose.default
_GETTERS = "dtype", "device", "layout", "ndim", "is_cpu", "is_cuda", "is_sparse", "is_leaf"
_GETTERS += "grad", "grad_fn", "requires_grad"  # type: ignore[assignment]
_OF_THE_OBJECT = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in _GETTERS),
        Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
        Tensor.requires_grad_,
        Tensor.register_hook,
        Tensor.register_post_accumulate_grad_hook,
        Tensor.__hash__,
        Tensor.backward,
        torch.autograd.backward,
        torch.autograd.grad,
    ]
)
"""These concern the very tensor, and not its rows."""


class Role(enum.Enum):
    WEIGHT = enum.auto()
    STATE = enum.auto()
    VIEW = enum.auto()


def _on_plain(name: str) -> Callable[..., Any]:
    """A method that reaches memory without an operator, so that the dispatcher would not tell."""

    @functools.wraps(getattr(Tensor, name))
    def method(self: Watched, *args: Any, **keywords: Any) -> Any:
        with self._table.guard:
            return getattr(self._plain(), name)(*args, **keywords)

    return never_compiled(method)


class Watched(LazyTensor):
    _table: TableCore
    _views: TensorViews
    _claim: Claim
    _role: Role
    served: ClassVar[dict[object, Callable[..., Any]]] = {}
    """By PyTorch's function, our own for it. One may give NotImplemented."""
    on_share: ClassVar[Callable[[TableCore, Any], Callable[..., Any]]]
    """Gives what stands for a function on a sharded table's weight, or refuses it."""

    def __new__(cls, data: Tensor, requires_grad: bool = True, **_: object) -> Any:
        """Loaders make a new weight from the type of the old, with the old one's attributes."""
        return torch.nn.Parameter(data, requires_grad)

    @staticmethod
    def of(table: TableCore, tensor: Tensor, role: Role, requires_grad: bool = False) -> Watched:
        watched = private.subclass_of(Watched, tensor, requires_grad)
        watched._table, watched._role = table, role
        watched._views = views = typing.cast(TensorViews, table.views)
        watched._claim = Claim(views.buffer_for(tensor.untyped_storage()))
        return watched

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _OF_THE_OBJECT:
            with without_torch_function():
                return func(*args, **kwargs)
        if not _USUAL.issuperset(
            types
        ):  # Another subclass would refuse a type that it does not know.
            args, kwargs = private.tree_map_only(Watched, Watched._linked, (args, kwargs))
            return func(*args, **kwargs)
        with without_torch_function():
            if (own := cls.served.get(func)) and (
                result := own(*args, **kwargs)
            ) is not NotImplemented:
                return result
            weights = [each for _, each in _watched_in(args, kwargs) if each._role is Role.WEIGHT]
            if sharded := next((each._table for each in weights if each._table.sharding), None):
                func = cls.on_share(sharded, func)
            if any(each._lags() for each in weights):
                args, kwargs = private.tree_map_only(Watched, Watched._whole, (args, kwargs))
            for each in weights if private.is_tracing() else ():
                each._lend_to_script()
            result = func(*args, **kwargs)
            if type(result) is Tensor and result.requires_grad and sharded is None:
                for each in weights:
                    each._table.cost.note(_whole_use(func), root=True)
            return result

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        found = list(_watched_in(args, kwargs))
        with without_torch_function(), Locks(each._table for _, each in found):
            with without_dispatch():
                for _, each in found:
                    each._follow()
                if func.is_view and len(types) == 1 and (views := _views(func, args, kwargs)):
                    return views[0]
                _check_rows_match(func, args)
                written = private.written_arguments(func)
                for key, each in found:
                    each._expose_for(func, key, args, writing=key in written)
                if len(types) == 1:
                    return func(*args, **kwargs)
            return NotImplemented  # The other subclass goes first, and comes back here.

    def _expose_for(self, func: Operator, key: int | str, args: Any, *, writing: bool) -> None:
        table, rows = self._table, None
        if writing:
            table.check(writing=True)
        if not (table.pending or table.states):
            return
        on_weight = self._is_on_weight()
        if writing and on_weight:
            table.check_write(initialises=func in FILLS and self.numel() == table.weight.spec.size)
        if on_weight and table.index.is_arranged:
            rows = rows_reached(func, args if key == 0 else None, self, table.weight)
        if rows is not None:
            table.expose_rows(rows, writing=writing)
            return
        if table.pending:
            table.cost.note(
                f"{func.__name__} uses all of the weight or of a state; do that less often"
            )
        table.expose(writing=writing)

    def _is_on_weight(self) -> bool:
        start = self._claim.buffer.owner[0].data_ptr()
        return start <= self._table.weight.address < start + self._claim.buffer.owner[0].nbytes()

    def _follow(self) -> None:
        """Moves to its column's present memory, if the table has grown. Its shape stays."""
        buffer = self._claim.buffer
        if buffer.column and buffer.column.dense is not buffer.dense:
            buffer = self._views.buffer_of(buffer.column)
            self._put_on(buffer, int(self.storage_offset()), self.shape, self.stride())

    def _put_on(
        self, buffer: Buffer, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        with without_dispatch(), torch.inference_mode(False), torch.no_grad():
            empty = torch.empty(0, dtype=self.dtype, device=self.device)
            self.data = empty.set_(buffer.owner[0], offset, shape, strides)
        self._claim = Claim(buffer)

    def _lags(self) -> bool:
        """Whether it is the weight, and the table has outgrown the shape that autograd knows."""
        table = self._table
        return (
            table.index.grows and self._role is Role.WEIGHT and len(self) != table.index.rows.size
        )

    def _whole(self) -> Watched:
        with self._table.guard.lock:  # Another thread's lookup may be making it grow.
            whole: Watched = _Lengthened.apply(self) if self._lags() else self  # type: ignore[no-untyped-call]
        return whole

    def _take_shape(self) -> None:
        """Gives the weight the column that its table now has. No graph may be in flight."""
        column = self._table.index.rows.columns[WEIGHT]
        with without_torch_function():
            new, gradient, self.grad = on_column(self._table, column, Role.VIEW), self.grad, None
            with without_dispatch(), torch.inference_mode(False), torch.no_grad():
                # Only another dtype makes autograd forget the shape that it expects of a gradient.
                other = torch.float64 if self.dtype != torch.float64 else torch.float32
                self.data = torch.empty(1, 1, dtype=other, device=self.device)
                self.data = new
            self._claim = Claim(new._claim.buffer)
            self.grad = None if gradient is None else as_long_as(gradient, self.shape)

    def _bind(self) -> None:
        """Follows a plain table's weight to wherever `.to()` or `.data =` has put it."""
        table, views = self._table, self._views
        layout = Tensor.data_ptr(self), self.shape, self.stride(), self.dtype
        # Where kernels cannot follow, PyTorch's own code looks it up and steps it.
        if layout != views.layout and not table.states and memory.is_reachable(self):
            table.settle()
            table.index, views.layout = plain_index(self._memory()), layout
            views.ctx = table.index.rows.ctx

    def _memory(self) -> Dense:
        """Its own, whose rows may be behind."""
        if column := self._claim.buffer.column:
            return column.dense
        with without_dispatch():
            plain = Tensor.detach(self)
        self._claim = Claim(self._views.buffer_for(plain.untyped_storage()))
        return shared(plain, dtype_of(plain), self._claim.buffer.owner)

    def _ready(self) -> None:
        """Called on the weight before a step."""
        if self._lags():
            self._take_shape()
        self._bind()
        if self._views.in_script:
            self._views.in_script = private.is_held_natively(self)
        grad = self.grad
        self._table.sparse = grad is not None and (
            grad._sum.sparse if type(grad) is TableGradient else grad.is_sparse
        )

    def _lend_to_script(self) -> None:
        with self._table.guard:
            self._table.expose(writing=not self._table.unwritable)
            self._views.in_script = True

    def _plain(self) -> Tensor:
        with self._table.guard, without_torch_function():
            self._table.expose(writing=not self._table.unwritable)
            with without_dispatch(), torch.no_grad():
                self._follow()
                plain = Tensor.detach(self._whole())
            if isinstance(self, torch.nn.Parameter):
                plain = torch.nn.Parameter(plain, self.requires_grad)
            elif self.requires_grad:
                plain.requires_grad_()
        vars(plain).update({k: v for k, v in vars(self).items() if k not in _OWN})
        return plain

    def _linked(self) -> Tensor:
        """An ordinary tensor on the same memory, through which gradients reach this one."""
        if self._role is Role.WEIGHT and self._table.sharding:
            raise OpregValueError("a sharded table takes plain tensors, and none of a subclass")
        with self._table.guard, without_torch_function():
            self._table.expose(writing=not self._table.unwritable)
            with without_dispatch():
                self._follow()
                return (whole := self._whole()).view_as(whole)

    data_ptr, untyped_storage = _on_plain("data_ptr"), _on_plain("untyped_storage")
    __dlpack__ = _on_plain("__dlpack__")
    if hasattr(Tensor, "const_data_ptr"):  # PyTorch 2.11, as in many GPU images, lacks it.
        const_data_ptr = _on_plain("const_data_ptr")
    numpy, tolist, apply_ = _on_plain("numpy"), _on_plain("tolist"), _on_plain("apply_")
    __reduce_ex__, __repr__ = _on_plain("__reduce_ex__"), _on_plain("__repr__")  # type: ignore[assignment]

    @property
    def __cuda_array_interface__(self) -> Any:
        interface = self._plain().__cuda_array_interface__
        self._claim.buffer.is_foreign = True  # Nothing tells when its reader is done.
        return interface

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with self._table.guard:
            twin: Tensor = copy.deepcopy(self._plain(), memo)
        if self._role is Role.WEIGHT:
            make_table(twin)
        return twin


_USUAL = frozenset([Tensor, Watched])


class _Lengthened(torch.autograd.Function):
    """The whole of a weight that has outgrown its shape."""

    @staticmethod
    def forward(ctx: Any, weight: Watched) -> Watched:
        ctx.table, ctx.shape = weight._table, weight.shape
        return on_column(weight._table, weight._table.index.rows.columns[WEIGHT], Role.VIEW)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return with_shape(grad, ctx.shape, ctx.table)


def on_column(table: TableCore, column: Column, role: Role) -> Watched:
    buffer, spec = typing.cast(TensorViews, table.views).buffer_of(column), column.dense.spec
    with torch.inference_mode(False), without_dispatch():
        storage = buffer.owner[0]
        empty = torch.empty(0, dtype=getattr(torch, spec.dtype.name), device=storage.device)
        return Watched.of(table, empty.set_(storage, 0, spec.shape), role)  # type: ignore[call-overload]


def _watched_in(
    args: Sequence[object], kwargs: Mapping[str, object]
) -> Iterator[tuple[int | str, Watched]]:
    """Each with the position or the name of its argument, which may be a list."""
    pairs: list[tuple[int | str, object]] = [*enumerate(args), *kwargs.items()]
    for key, value in pairs:
        if type(value) is Watched:
            yield key, value
        elif isinstance(value, list | tuple):
            yield from ((key, each) for each in value if type(each) is Watched)


def _views(func: Operator, args: Any, kwargs: Any) -> list[object]:
    """A list of its result, if that is only views of the first argument. They need no row yet."""
    if type(base := args[0]) is not Watched:
        return []
    result, handle = func(*args, **kwargs), base._claim.buffer.handle
    parts = result if isinstance(result, list | tuple) else [result]
    if any(private.storage_handle(Tensor.untyped_storage(each)) != handle for each in parts):
        return []
    views = [p if type(p) is Watched else Watched.of(base._table, p, Role.VIEW) for p in parts]
    return [type(result)(views) if isinstance(result, list | tuple) else views[0]]


def _check_rows_match(func: Operator, args: Sequence[object]) -> None:
    """Refuses to pair the rows of keyed tables whose ids differ. A foreach op pairs two lists."""
    if len(args) < 2 or func in _COMPARISONS:
        return
    lists = (each if isinstance(each, list | tuple) else [each] for each in args[:2])
    for pair in zip(*lists, strict=False):
        tables = {each._table for each in pair if type(each) is Watched}
        ids = [table.states.rows.ids for table in tables if table.states and table.index.grows]
        if len(ids) == 2 and not np.array_equal(ids[0], ids[1]):
            raise OpregValueError(
                "the rows of these keyed tables belong to different ids, so they cannot be "
                "combined; to copy one, use load_state_dict()"
            )


def _whole_use(func: object) -> str:
    return (
        f"{getattr(func, '__name__', func)} gives all of the weight a gradient. If that is an L2 "
        "term in the loss, use the optimizer's weight_decay instead; otherwise look up only the "
        "rows that you need"
    )


def _before_assignment(first: Tensor, second: Tensor) -> None:
    """`first.data = second` gives the one the other's memory."""
    if type(first) is Watched and first._claim.buffer.column and first is not second:
        if Tensor.data_ptr(first) != Tensor.data_ptr(second) or first.shape != second.shape:
            raise OpregValueError(
                "the weight or a state of a keyed table, or of one in files, cannot be given "
                "other memory; copy_() into it"
            )
        return
    if type(first) is Watched:
        first._table.settle()
    if type(second) is Watched and second is not first:
        second._table.expose(writing=not second._table.unwritable)
    elif type(second) is TableGradient:
        second._take_memory()


def _for_another_process(tensor: Watched) -> Any:
    """PyTorch would move the storage to shared memory, where a table's own column cannot follow."""
    if tensor._table.states:
        return pickle.loads, (pickle.dumps(tensor),)
    return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


ForkingPickler.register(Watched, _for_another_process)
_HOOK = private.before_data_is_assigned(_before_assignment)


def watch(tensor: Tensor, table: TableCore, role: Role) -> bool:
    """Turns this very object into a Watched, unless it is unusual or native code holds it."""
    if not can_watch(tensor):
        return False
    with torch.inference_mode(False):
        watched = Watched.of(table, tensor, role, tensor.requires_grad)
    vars(watched).update({k: v for k, v in vars(tensor).items() if k not in _OWN})
    setattr(watched, private.IS_PARAMETER, isinstance(tensor, torch.nn.Parameter))
    with without_torch_function():
        watched.grad = tensor.grad
        private.copy_hooks(tensor, watched)
        torch.utils.swap_tensors(tensor, watched)  # type: ignore[no-untyped-call]
    return True


def can_watch(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and is_served(tensor)
        and not (weakref.getweakrefs(tensor) or private.is_held_natively(tensor))
    )


def is_served(tensor: Tensor) -> bool:
    """Whether kernels can work on it. Otherwise a layer is simply PyTorch's."""
    return (
        memory.is_reachable(tensor)
        and tensor.layout is torch.strided
        and tensor.is_leaf
        and not (tensor.is_inference() or private.is_transformed())
    )


def table_of(param: object) -> TableCore | None:
    """The table whose weight it is, if any."""
    return param._table if type(param) is Watched and param._role is Role.WEIGHT else None


def make_table(weight: Tensor) -> bool:
    """Makes a plain table of a matrix, in place, if it can. Returns whether it is one now."""
    if type(weight) is Watched:
        return weight._role is Role.WEIGHT
    if not (can_watch(weight) and weight.dim() == 2 and weight.dtype in FLOATS):
        return False
    if weight.is_cpu:  # A new layer's weight has yet to be written, and so gets them at once.
        prefer_huge_pages(weight.untyped_storage().data_ptr(), weight.untyped_storage().nbytes())
    table = TableCore(Index(Rows(0)), TensorViews(memory.context_of(weight)))
    watch(weight, table, Role.WEIGHT)
    with without_torch_function():
        typing.cast(Watched, weight)._bind()
    return True


def take_own_memory(weight: Tensor) -> None:
    """Copies a weight out of another library's memory, unless another tensor lies there too."""
    with without_torch_function(), torch.no_grad():
        storage = Tensor.untyped_storage(weight)
        foreign = (
            weight._claim.buffer.is_foreign if type(weight) is Watched else not storage.resizable()
        )
        if foreign and private.tensors_on(private.storage_handle(storage)) == 1:
            weight.data = weight.clone()


def lend_to_script(layer: torch.nn.Module) -> None:
    for param in layer.parameters(recurse=False):
        if type(param) is Watched:
            if param._table.index.grows:
                raise OpregValueError(
                    "a keyed table cannot be scripted; script what to_torch gives"
                )
            param._lend_to_script()
