"""PyTorch's embedding layers, over a table."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch.nn import functional
from torch.utils.dlpack import from_dlpack

from nd.tables.keyed.files import Options
from nd.tables.pytorch.keyed import KeyedLayer
from nd.tables.pytorch.lookups import gathered, pooled
from nd.tables.pytorch.memory import array_of, as_pytorch_runs, never_compiled
from nd.tables.pytorch.watched import Watched, unwatched, watch_in_place
from operators.layers.embedding_bag import Bags
from opreg import Array
from opreg.core.errors import OpregTypeError, placed
from opreg.core.files import PathLike
from opreg.device.context import array_module
from opreg.storage import Dense, group_rows
from opreg.storage.checks import checked_at_once
from opreg.storage.id_map import Ids

_INTEGERS = (torch.int32, torch.int64)


class _TableLayer(KeyedLayer):
    """Keeps `weight` watched. Where it cannot be, the layer is simply PyTorch's."""

    max_norm: float | None
    norm_type: float
    sparse: bool
    __jit_unused_properties__ = ["update_path", "ids", "_table"]  # noqa: RUF012

    @property
    def update_path(self) -> str | None:
        """How an opreg optimizer last stepped the weight, or None if none has.

        "listed rows" and "catch-up" cost as much as the rows that were looked up. "every row"
        costs as much as the table, and is followed by the reason.
        """
        return self.weight._table.update_path if isinstance(self.weight, Watched) else None

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._watch()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._watch()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch()

    def _watch(self) -> None:
        if (weight := self._parameters.get("weight")) is not None:
            watch_in_place(weight)

    def _made_from(self, source: torch.Tensor | None) -> None:
        if type(source) is torch.Tensor and isinstance(self.weight, Watched):
            plain = [each for each in (source, source._base) if type(each) is torch.Tensor]
            self.weight._table.sources = list(map(weakref.ref, plain))

    def _weight_for(self, *indexes: torch.Tensor) -> Watched | None:
        """None for what is left to PyTorch: unusual tensors, tracing, and mistakes to report."""
        weight = self.weight
        self._check_keyed()
        if (
            isinstance(weight, Watched)
            and weight.dim() == 2
            and weight.is_contiguous()
            and all(_is_plain(each, weight) and each.dtype in _INTEGERS for each in indexes)
            and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
            and not torch._C._are_functorch_transforms_active()
            and not torch._C._len_torch_dispatch_stack()
        ):
            weight._table.bound_to(weight)
            return weight
        if self.num_embeddings is None:
            raise OpregTypeError(
                "a keyed table takes plain tensors of int32 or int64 on its own device, "
                "and cannot be traced or transformed"
            )
        return None

    def _located(self, weight: Watched, ids: torch.Tensor) -> tuple[Array, int | None, bool]:
        """The row of each id, that of the padding, and whether some ids have none, and so -1."""
        table = weight._table
        rows = table.locate(array_of(ids), self.training)
        unknown = self.num_embeddings is None and not self.training and bool((rows < 0).any())
        return rows, None if self.padding_idx is None else table.row_of(self.padding_idx), unknown

    def _renorm(self, weight: Watched, rows: Array) -> None:
        if self.max_norm is not None:
            weight._table.note_changes(rows := rows[rows >= 0])
            listed = from_dlpack(rows)
            torch.embedding_renorm_(unwatched(weight), listed, self.max_norm, self.norm_type)

    def _distinct(
        self, weight: Watched, ids: torch.Tensor, rows: Array, padding: int | None, unknown: bool
    ) -> tuple[torch.Tensor, torch.Tensor, int | None]:
        """The ids, weight and padding_idx of a table that has only the rows in use.

        PyTorch's functions can then serve any rare option, at the cost of those rows.
        """
        distinct = group_rows(rows[rows >= 0] if unknown else rows, len(weight)).rows.array
        small = gathered(weight, distinct, torch.Size([len(distinct)]), padding, self.sparse)
        listed, given = from_dlpack(distinct), from_dlpack(rows).view(ids.shape)
        places = torch.searchsorted(listed, given).to(ids.dtype)
        if unknown:  # They share a last row of zeros with the padding.
            places[(given < 0) | (given == (-1 if padding is None else padding))] = len(listed)
            return places, functional.pad(small, (0, 0, 0, 1)), len(listed)
        if padding is None or padding not in listed:
            return places, small, None
        return places, small, int((listed < padding).sum())


def _is_plain(tensor: object, weight: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.device == weight.device
    )


class Embedding(_TableLayer, torch.nn.Embedding):
    """A `torch.nn.Embedding` whose step costs only as much as the rows that it has read.

    That takes an optimizer from `opreg.torch_optim`. See docs/tables.md, and for the last four
    arguments docs/large-tables.md.

    Args:
        num_embeddings: The number of rows. With None the table is keyed: any int64 id gets a row
            when training first looks it up.
        embedding_dim: The number of values in a row.
        sparse: Whether a row moves only in the steps that look it up. Otherwise the table trains to
            the numbers of a dense gradient.
        padding_idx, max_norm, norm_type, scale_grad_by_freq, _weight, _freeze, device, dtype: As in
            PyTorch.
        path: A folder whose files hold the table and its optimizer's states. It is reopened if it
            has them.
        capacity: The most ids that a keyed table holds. Those unused for longest make way.
        seed: For a table that is keyed or in files. With its id, it decides a row's first values.
        init: In place of a seed, a function from a NumPy array of ids to their first rows.

    Example:
        >>> layer = mx.torch_nn.Embedding(100_000, 16)
        >>> optimizer = mx.torch_optim.AdamW(layer.parameters())
        >>> layer(torch.tensor([3, 17])).sum().backward()
        >>> optimizer.step()
        >>> layer.update_path
        'catch-up'
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: torch.Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        path: PathLike | None = None,
        capacity: int | None = None,
        seed: int | None = None,
        init: Callable[[Ids], ArrayLike] | None = None,
    ) -> None:
        def build(rows: int, padding: int | None) -> None:
            options = padding, max_norm, norm_type, scale_grad_by_freq, sparse, _weight, _freeze
            torch.nn.Embedding.__init__(self, rows, embedding_dim, *options, device, dtype)

        self._build(
            build, num_embeddings, padding_idx, _weight, Options(path, capacity, seed, init)
        )
        self._made_from(_weight)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The row of each id."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._in_pytorch(input)
        else:  # noqa: RET505 - TorchScript leaves out only a branch.
            return self._in_table(input)

    def _in_pytorch(self, input: torch.Tensor) -> torch.Tensor:
        return functional.embedding(
            input,
            self.weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )

    @never_compiled
    def _in_table(self, input: torch.Tensor) -> torch.Tensor:
        if (weight := self._weight_for(input)) is None:
            return self._in_pytorch(input)
        with placed("Embedding"), as_pytorch_runs(weight._table.weight.spec.ctx):
            rows, padding, unknown = self._located(weight, input)
            self._renorm(weight, rows)
            if (by_count := self.scale_grad_by_freq) or unknown:
                ids, small, padding = self._distinct(weight, input, rows, padding, unknown)
                return functional.embedding(ids, small, padding, scale_grad_by_freq=by_count)
            return gathered(weight, rows, input.shape, padding, self.sparse)


class EmbeddingBag(_TableLayer, torch.nn.EmbeddingBag):
    """A `torch.nn.EmbeddingBag` whose step costs only as much as the rows that it has read.

    Args:
        num_embeddings, embedding_dim, sparse, path, capacity, seed, init: As for `Embedding`.
        mode: How the rows of a bag are pooled: "sum", "mean" or "max".
        max_norm, norm_type, scale_grad_by_freq, _weight: As in PyTorch.
        include_last_offset, padding_idx, device, dtype: As in PyTorch.

    Example:
        >>> layer = mx.torch_nn.EmbeddingBag(None, 16, mode="sum")
        >>> layer(torch.tensor([3, 2**60, 3]), offsets=torch.tensor([0, 2])).shape
        torch.Size([2, 16])
        >>> len(layer.ids)
        2
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: torch.Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        path: PathLike | None = None,
        capacity: int | None = None,
        seed: int | None = None,
        init: Callable[[Ids], ArrayLike] | None = None,
    ) -> None:
        def build(rows: int, padding: int | None) -> None:
            options = max_norm, norm_type, scale_grad_by_freq, mode, sparse, _weight
            later = include_last_offset, padding, device, dtype
            torch.nn.EmbeddingBag.__init__(self, rows, embedding_dim, *options, *later)

        self._build(
            build, num_embeddings, padding_idx, _weight, Options(path, capacity, seed, init)
        )
        self._made_from(_weight)

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The sum, mean or maximum of the rows in each bag."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._in_pytorch(input, offsets, per_sample_weights)
        else:  # noqa: RET505
            return self._in_table(input, offsets, per_sample_weights)

    def _in_pytorch(
        self, input: torch.Tensor, offsets: torch.Tensor | None, factors: torch.Tensor | None
    ) -> torch.Tensor:
        return functional.embedding_bag(
            input,
            self.weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            factors,
            self.include_last_offset,
            self.padding_idx,
        )

    @never_compiled
    def _in_table(
        self, input: torch.Tensor, offsets: torch.Tensor | None, factors: torch.Tensor | None
    ) -> torch.Tensor:
        weight = self._weight_for(input) if offsets is None else self._weight_for(input, offsets)
        if weight is None:
            return self._in_pytorch(input, offsets, factors)
        ctx = weight._table.weight.spec.ctx
        with placed("EmbeddingBag"), as_pytorch_runs(ctx):
            starts = self._starts(input, offsets)
            if starts is None or not self._is_common(input, factors):
                rows, padding, unknown = self._located(weight, input)
                self._renorm(weight, rows)
                ids, small, padding = self._distinct(weight, input, rows, padding, unknown)
                return functional.embedding_bag(
                    ids,
                    small,
                    offsets,
                    scale_grad_by_freq=self.scale_grad_by_freq,
                    mode=self.mode,
                    per_sample_weights=factors,
                    include_last_offset=self.include_last_offset,
                    padding_idx=padding,
                )
            own = None if factors is None else Dense.copy_of(array_of(factors).reshape(-1))

            def checked() -> tuple[Bags, int | None, bool]:
                (rows, padding, unknown), xp = self._located(weight, input), array_module(ctx)
                return (
                    Bags.checked(xp, rows, array_of(starts), own, self.mode),
                    padding,
                    unknown,
                )

            bags, padding, unknown = checked_at_once(checked)
            self._renorm(weight, bags.ids)
            if padding is not None:
                bags = bags.only(bags.ids != padding)
            if unknown:
                bags = bags.only(bags.ids >= 0)
            return pooled(weight, bags, self.sparse)

    def _starts(self, ids: torch.Tensor, offsets: torch.Tensor | None) -> torch.Tensor | None:
        """Where each bag starts, if the last one ends where the ids do."""
        if offsets is None:
            even = ids.dim() == 2 and ids.numel()
            return torch.arange(0, ids.numel(), ids.shape[1], device=ids.device) if even else None
        if ids.dim() != 1 or offsets.dim() != 1 or offsets.numel() <= self.include_last_offset:
            return None
        if self.include_last_offset:
            return offsets[:-1] if offsets[-1] == ids.numel() else None
        return offsets

    def _is_common(self, ids: torch.Tensor, factors: torch.Tensor | None) -> bool:
        """Whether our own kernels do the pooling."""
        if factors is None:
            return self.mode in ("sum", "mean") and not self.scale_grad_by_freq
        return (
            self.mode == "sum"
            and not self.scale_grad_by_freq
            and _is_plain(factors, self.weight)
            and (factors.shape, factors.dtype) == (ids.shape, self.weight.dtype)
            and not factors.requires_grad
        )
