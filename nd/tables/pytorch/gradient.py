"""A table's gradient, which stays as the lookups left it until something needs a real tensor."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch.utils.dlpack import from_dlpack

from nd.tables.core import TableCore
from nd.tables.index import SparseGradient, lengthened
from nd.torch_bridge import private
from nd.torch_bridge.memory import LazyTensor, dense_of, never_compiled
from nd.torch_bridge.private import tree_map_only, without_dispatch, without_torch_function
from nd.torch_bridge.running import as_pytorch_runs
from opreg import Array
from opreg.core.errors import OpregValueError
from opreg.device.context import array_module
from opreg.kernel.rows import sum_rows
from opreg.storage import Dense, RowSlices, RowSparse


class RowSum:
    """The sum of some row slices, until it is made `real`. It grows as its table does."""

    __slots__ = ("ctx", "device", "dtype", "parts", "real", "sparse", "sums", "table")

    def __init__(
        self, parts: list[SparseGradient], sparse: bool, like: torch.Tensor, table: TableCore
    ) -> None:
        self.parts, self.sparse, self.table = parts, sparse, table
        self.dtype, self.device, self.ctx = like.dtype, like.device, table.index.rows.ctx
        self.sums: torch.Tensor | None = None
        """The values of the only part, if it has each row once and nothing else shares it."""
        self.real: torch.Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.table.index.grows:
            return self.table.weight.spec.shape
        return self.parts[0].spec.shape if self.real is None else tuple(self.real.shape)

    def merged(self) -> SparseGradient:
        """All of it as one part."""
        if len(self.parts) > 1:
            sums, rows = self._sums_of_parts()
            with as_pytorch_runs(self.ctx):
                self.parts = [RowSlices.from_parts(dense_of(sums), rows, self.shape)]
        return lengthened(self.parts[0], self.shape[0])

    def summed(self) -> torch.Tensor:
        """A row for each one that is listed. Writes to it change the gradient."""
        if self.sums is None:
            self.merged()
            self.sums, rows = self._sums_of_parts()
            self.parts = [RowSparse(dense_of(self.sums), Dense.adopt(rows), self.shape)]
        return self.sums

    def _sums_of_parts(self) -> tuple[torch.Tensor, Array]:
        """The summed values of each part, end to end, and their rows."""
        with as_pytorch_runs(self.ctx), torch.inference_mode(False):
            bounds = [0, *itertools.accumulate(part.rows.spec.size for part in self.parts)]
            sums = torch.empty((bounds[-1], self.shape[1]), dtype=self.dtype, device=self.device)
            for part, (start, stop) in zip(self.parts, itertools.pairwise(bounds), strict=True):
                own = dense_of(sums[start:stop])
                if isinstance(part, RowSlices):
                    sum_rows(part.values, part.groups, own)
                else:
                    own.array[...] = part.values.array
            rows = array_module(self.ctx).concatenate([part.rows.array for part in self.parts])
        return sums, rows

    def add(self, other: RowSum) -> None:
        self.parts, self.sparse = self.parts + other.parts, self.sparse and other.sparse
        self.sums = other.sums = None
        # Merging whenever the parts have doubled bounds both the memory and the time.
        first, *later = (part.values.spec.shape[0] + 1 for part in self.parts)
        if len(later) > 8 and sum(later) > first:
            self.summed()

    def clear(self) -> None:
        self.parts, self.sums = [RowSparse.empty(self.parts[0].spec.but(stype="row_sparse"))], None

    def realized(self, user: str = "") -> torch.Tensor:
        """The tensor that PyTorch's own layer would have made, which stands for it from now on."""
        if self.real is None:
            if user and not self.sparse:
                self.table.cost.note(
                    f"{user} needs all of its gradient; clip and accumulate with PyTorch's own "
                    "functions, step with opreg.torch_optim, and under DDP use sparse=True"
                )
            with torch.inference_mode(False), as_pytorch_runs(self.ctx):
                sums = self.summed()
                rows = from_dlpack(self.parts[0].rows.array).clone()
                if self.sparse:
                    self.real = torch.sparse_coo_tensor(
                        rows[None], sums, self.shape, is_coalesced=True, check_invariants=False
                    )
                else:
                    self.real = sums.new_zeros(self.shape).index_copy_(0, rows, sums)
            self.parts, self.sums = [], None
        self.real = _padded(self.real, self.shape)
        return self.real


def _padded(gradient: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    if len(gradient) >= shape[0]:
        return gradient
    if gradient.is_sparse:
        return gradient.clone().sparse_resize_(tuple(shape), 1, 1)
    return torch.nn.functional.pad(gradient, (0, 0, 0, shape[0] - len(gradient)))


class TableGradient(LazyTensor):
    """What autograd carries for a RowSum. Python's calls and the dispatcher's are served alike.

    Autograd sees the shape that the weight had for the lookup, and all else the table's.
    """

    _sum: RowSum

    @staticmethod
    def of(total: RowSum, shape: Sequence[int]) -> TableGradient:
        gradient: TableGradient = private.wrapper_of(
            TableGradient, shape, dtype=total.dtype, device=total.device
        )
        gradient._sum = total
        return gradient

    def _plain(self) -> torch.Tensor:
        return self._sum.realized()

    def _slices(self) -> SparseGradient | None:
        """It as its lookups left it, if it still is."""
        return self._sum.merged() if self._sum.real is None else None

    def _take_memory(self) -> None:
        """For native code, which is about to read it without an operator."""
        real = self._sum.realized("an assignment to .data")
        if real.is_sparse or real.shape != self.shape:
            raise OpregValueError("this gradient cannot become another tensor's data; clone() it")
        with without_dispatch(), torch.no_grad():
            self.data = real

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name in _OUTLINE and args and _is_listed(args[0]):
            if name in _SPARSE and args[0]._sum.sparse:
                return _SPARSE[name]
            if name not in _SIZES or not _lags(args[0]):
                with without_torch_function():
                    return func(*args, **(kwargs or {}))
        return _served(name, func, args, kwargs or {})

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is _DETACH:  # Autograd does this to each gradient that it keeps.
            return _alias(func, args[0])
        if func is _IS_NAN and _is_listed(args[0]) and torch.is_anomaly_enabled():
            return args[0]._sum.summed().isnan()  # Anomaly mode only asks whether any is.
        return _served(func.overloadpacket.__name__, func, args, kwargs or {})


def with_shape(gradient: torch.Tensor, shape: Sequence[int], table: TableCore) -> TableGradient:
    """A gradient of a table that has grown, as autograd will take it for a weight of that shape."""
    if type(gradient) is TableGradient:
        return TableGradient.of(gradient._sum, shape)
    total = RowSum([], gradient.is_sparse, gradient, table)
    total.real = gradient
    return TableGradient.of(total, shape)


def as_long_as(gradient: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The gradient for a weight that has taken its table's shape."""
    if _is_listed(gradient):
        return TableGradient.of(gradient._sum, shape)
    return _padded(gradient._plain() if type(gradient) is TableGradient else gradient, shape)


def _shape_of(gradient: TableGradient) -> torch.Size:
    """As autograd sees it."""
    with without_torch_function():
        return gradient.shape


def _lags(gradient: TableGradient) -> bool:
    return gradient._sum.table.index.grows and _shape_of(gradient) != gradient._sum.shape


_DETACH, _IS_NAN = torch.ops.aten.detach.default, torch.ops.aten.isnan.default
_SIZES = {"shape", "size", "numel", "__len__"}
_SPARSE = {"is_sparse": True, "layout": torch.sparse_coo}
_OUTLINE = {*_SPARSE, *_SIZES, "dim", "ndim", "dtype", "device", "is_cpu"}
_OUTLINE |= {"is_cuda", "get_device", "is_floating_point", "is_complex", "element_size"}
_OUTLINE |= {"grad_fn", "requires_grad", "requires_grad_"}


def _is_listed(value: object) -> TypeGuard[TableGradient]:
    return isinstance(value, TableGradient) and value._sum.real is None


def _served(name: str, func: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    shortcut = _SHORTCUTS.get(name) if args and "out" not in keywords else None
    result = shortcut(func, *args, **keywords) if shortcut else NotImplemented
    if result is not NotImplemented:
        return result
    lagging: list[TableGradient] = []

    def real(gradient: TableGradient) -> torch.Tensor:
        lagging.extend([gradient] if _lags(gradient) else [])
        return gradient._sum.realized(name)

    args, keywords = tree_map_only(TableGradient, real, (args, keywords))
    if not lagging:
        return func(*args, **keywords)
    # A gradient of the old shape may meet it, and the result may go back to autograd.
    short, total = _shape_of(lagging[0]), lagging[0]._sum
    if name in ("add", "add_"):
        first = int(name == "add_")  # What is written cannot be replaced.
        longer = (
            _padded(x, total.shape) if getattr(x, "shape", 0) == short else x for x in args[first:]
        )
        args = [*args[:first], *longer]
    result = func(*args, **keywords)
    whole = (
        type(result) is torch.Tensor and result.shape == total.shape and result.dtype is total.dtype
    )
    return with_shape(result, short, total.table) if whole else result


def _real(tree: Any) -> Any:
    return tree_map_only(TableGradient, TableGradient._plain, tree)


# What accumulating, clipping, scaling and clearing do to a gradient needs only its listed rows.
# Each of these gives NotImplemented for a call that would show the zeros, or change them.


def _alias(func: Any, gradient: Any) -> Any:
    if _is_listed(gradient) or _lags(gradient):
        return TableGradient.of(gradient._sum, _shape_of(gradient))
    return func(gradient._plain())


def _zero(func: Any, gradient: Any) -> Any:
    if not _is_listed(gradient):
        return NotImplemented
    gradient._sum.clear()
    return gradient


def _are_alike(first: Any, other: Any) -> bool:
    kind = operator.attrgetter("_sum.shape", "_sum.dtype", "_sum.device")
    return _is_listed(first) and _is_listed(other) and kind(first) == kind(other)


def _add(func: Any, first: Any, other: Any = None, *more: Any, **keywords: Any) -> Any:
    if more or keywords or not _are_alike(first, other):
        return NotImplemented
    total = RowSum(first._sum.parts, first._sum.sparse, first, first._sum.table)
    first._sum.sums = None
    total.add(other._sum)
    return TableGradient.of(total, _shape_of(first))


def _add_in_place(func: Any, first: Any, other: Any = None, *more: Any, **keywords: Any) -> Any:
    if more or keywords:
        return NotImplemented
    if _are_alike(first, other):
        first._sum.add(other._sum)
        return first
    strided = isinstance(other, torch.Tensor) and not other.is_sparse
    if isinstance(first, TableGradient) and first._plain().is_sparse and strided:
        total = first._sum
        total.real = _padded(_real(other), total.shape) + _real(first)  # as autograd would
        total.sparse = False
        return first
    return NotImplemented


def _on_sums(keeps_zeros: Callable[..., bool], writes: bool = True) -> Callable[..., Any]:
    """For a function of one gradient, or of a list of them."""

    def listed(each: TableGradient) -> torch.Tensor:
        if not _is_listed(each):
            return each._plain()
        sums = each._sum.summed()
        return sums if writes or len(sums) else sums.new_zeros(1)

    def shortcut(func: Any, first: Any, /, *args: Any, **keywords: Any) -> Any:
        if not keeps_zeros(*args, **keywords):
            return NotImplemented
        result = func(tree_map_only(TableGradient, listed, first), *args, **keywords)
        return first if writes and result is not None else result

    return shortcut


def _number(value: Any) -> float:
    """NaN for what is not one number."""
    single = type(value) is torch.Tensor and value.numel() == 1 and not value.requires_grad
    return float(value) if single or isinstance(value, int | float) else math.nan


def _is_factor(other: object = None, *more: object, **keywords: object) -> bool:
    return not more and not keywords and math.isfinite(_number(other))


def _is_divisor(other: object = None, *more: object, **keywords: object) -> bool:
    return _is_factor(other, *more, **keywords) and _number(other) != 0


def _is_whole_norm(order: object = 2, dim: object = None, *more: object, **named: object) -> bool:
    order, keeps = named.get("ord", named.get("p", order)), any(more[:1]) or named.get("keepdim")
    return dim is None and not keeps and (order == "fro" or _number(order) >= 0)


def _spans_zero(min: object = -math.inf, max: object = math.inf) -> bool:
    return _number(min) <= 0 <= _number(max)


_SHORTCUTS: dict[str, Callable[..., Any]] = {
    "detach": _alias,
    "data": _alias,
    "zero_": _zero,
    "add": _add,
    "add_": _add_in_place,
    **dict.fromkeys(("mul_", "_foreach_mul_"), _on_sums(_is_factor)),
    **dict.fromkeys(("div_", "__idiv__", "_foreach_div_"), _on_sums(_is_divisor)),
    **dict.fromkeys(
        ("norm", "linalg_vector_norm", "_foreach_norm"), _on_sums(_is_whole_norm, writes=False)
    ),
    "clamp_": _on_sums(_spans_zero),
    "_amp_foreach_non_finite_check_and_unscale_": _on_sums(lambda *_: True),
}
