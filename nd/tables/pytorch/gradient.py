"""A table's gradient, which stays as the lookups left it until something needs a real tensor."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.dlpack import from_dlpack

from nd.tables.pytorch.memory import as_pytorch_runs, dense_of, never_compiled
from nd.torch_bridge.memory import TableTensor
from opreg import Array
from opreg.device.context import activated, array_module
from opreg.kernel.rows import sum_rows
from opreg.storage import Dense, RowSlices, RowSparse

Part = RowSlices | RowSparse


def own_part(slices: RowSlices, borrowed: Dense | None) -> Part:
    """The slices in memory of their own, since whoever made `borrowed` may write to it later."""
    groups = slices.padded
    if not groups.listed and 2 * groups.rows.spec.size <= slices.values.spec.shape[0]:
        return slices.summed()  # That is much smaller. A GPU would have to wait to learn so.
    if slices.values is borrowed:
        slices.values = Dense.copy_of(slices.values.array)
    return slices


class Pending:
    """The sum of some row slices, until it is made `real`."""

    def __init__(self, parts: list[Part], sparse: bool, like: torch.Tensor) -> None:
        self.parts, self.sparse = parts, sparse
        self.shape, self.ctx = parts[0].spec.shape, parts[0].spec.ctx
        self.dtype, self.device = like.dtype, like.device
        self.sums: torch.Tensor | None = None
        """The values of the only part, if it has each row once and nothing else shares it."""
        self.real: torch.Tensor | None = None

    def merged(self) -> Part:
        """All of it as one part."""
        if len(self.parts) > 1:
            sums, rows = self._sums_of_parts()
            with as_pytorch_runs(self.ctx):
                self.parts = [RowSlices.from_parts(dense_of(sums), rows, self.shape)]
        return self.parts[0]

    def summed(self) -> torch.Tensor:
        """A row for each one that is listed. Writes to it change the gradient."""
        if self.sums is None:
            self.merged()
            self.sums, rows = self._sums_of_parts()
            self.parts = [RowSparse(dense_of(self.sums), Dense.adopt(rows), self.shape)]
        return self.sums

    def _sums_of_parts(self) -> tuple[torch.Tensor, Array]:
        """The summed values of each part, end to end, and their rows."""
        bounds = [0, *itertools.accumulate(part.rows.spec.size for part in self.parts)]
        with torch.inference_mode(False):
            sums = torch.empty((bounds[-1], self.shape[1]), dtype=self.dtype, device=self.device)
        with as_pytorch_runs(self.ctx), activated(self.ctx):
            for part, (start, stop) in zip(self.parts, itertools.pairwise(bounds), strict=True):
                own = dense_of(sums[start:stop])
                if isinstance(part, RowSlices):
                    sum_rows(part.values, part.groups, own)
                else:
                    own.array[...] = part.values.array
            rows = array_module(self.ctx).concatenate([part.rows.array for part in self.parts])
        return sums, rows

    def add(self, other: Pending) -> None:
        self.parts, self.sparse = self.parts + other.parts, self.sparse and other.sparse
        self.sums = other.sums = None
        # Merging whenever the parts have doubled bounds both the memory and the time.
        first, *later = (part.values.spec.shape[0] + 1 for part in self.parts)
        if len(later) > 8 and sum(later) > first:
            self.summed()

    def clear(self) -> None:
        self.parts, self.sums = [RowSparse.empty(self.parts[0].spec.but(stype="row_sparse"))], None

    def realized(self) -> torch.Tensor:
        """The tensor that PyTorch's own layer would have made, which stands for it from now on."""
        if self.real is None:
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
        return self.real


class TableGradient(TableTensor):
    """What autograd carries for a Pending. Python's calls and the dispatcher's are served alike."""

    _pending: Pending

    @staticmethod
    def of(pending: Pending) -> TableGradient:
        gradient: TableGradient = torch.Tensor._make_wrapper_subclass(
            TableGradient, pending.shape, dtype=pending.dtype, device=pending.device
        )
        gradient._pending = pending
        return gradient

    def _plain(self) -> torch.Tensor:
        return self._pending.realized()

    def _slices(self) -> Part | None:
        return self._pending.merged() if self._pending.real is None else None

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name in _OUTLINE and args and _is_pending(args[0]):
            if name in _SPARSE and args[0]._pending.sparse:
                return _SPARSE[name]
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return _served(name, func, args, kwargs or {})

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _served(func.overloadpacket.__name__, func, args, kwargs or {})


_SPARSE = {"is_sparse": True, "layout": torch.sparse_coo}
_OUTLINE = {*_SPARSE, "shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_cpu"}
_OUTLINE |= {"is_cuda", "get_device", "is_floating_point", "is_complex", "element_size"}
_OUTLINE |= {"grad_fn", "requires_grad", "requires_grad_", "__len__"}


def _is_pending(value: object) -> bool:
    return isinstance(value, TableGradient) and value._pending.real is None


def _served(name: str, func: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    shortcut = _SHORTCUTS.get(name) if args and "out" not in keywords else None
    result = shortcut(func, *args, **keywords) if shortcut else NotImplemented
    if result is NotImplemented:
        args, keywords = _real((args, keywords))
        return func(*args, **keywords)
    return result


def _real(tree: Any) -> Any:
    return tree_map_only(TableGradient, TableGradient._plain, tree)


# What accumulating, clipping, scaling and clearing do to a gradient needs only its listed rows.
# Each of these gives NotImplemented for a call that would show the zeros, or change them.


def _alias(func: Any, gradient: Any) -> Any:
    return TableGradient.of(gradient._pending) if _is_pending(gradient) else NotImplemented


def _zero(func: Any, gradient: Any) -> Any:
    if not _is_pending(gradient):
        return NotImplemented
    gradient._pending.clear()
    return gradient


def _are_alike(first: Any, other: Any) -> bool:
    kind = operator.attrgetter("_pending.shape", "_pending.dtype", "_pending.device")
    return _is_pending(first) and _is_pending(other) and kind(first) == kind(other)


def _add(func: Any, first: Any, other: Any = None, *more: Any, **keywords: Any) -> Any:
    if more or keywords or not _are_alike(first, other):
        return NotImplemented
    total = Pending(first._pending.parts, first._pending.sparse, first)
    first._pending.sums = None
    total.add(other._pending)
    return TableGradient.of(total)


def _add_in_place(func: Any, first: Any, other: Any = None, *more: Any, **keywords: Any) -> Any:
    if more or keywords:
        return NotImplemented
    if _are_alike(first, other):
        first._pending.add(other._pending)
        return first
    strided = isinstance(other, torch.Tensor) and not other.is_sparse
    if isinstance(first, TableGradient) and first._plain().is_sparse and strided:
        first._pending.real = _real(other) + _real(first)  # as autograd would, had it known
        return first
    return NotImplemented


def _on_sums(keeps_zeros: Callable[..., bool], writes: bool = True) -> Callable[..., Any]:
    """For a function of one gradient, or of a list of them."""

    def listed(each: TableGradient) -> torch.Tensor:
        if not _is_pending(each):
            return each._plain()
        sums = each._pending.summed()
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
