"""PyTorch's embedding layers, over a table."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch.nn import Embedding as _Embedding
from torch.nn import EmbeddingBag as _EmbeddingBag
from torch.nn import functional

from nd.tables.pytorch import functional as ours
from nd.tables.pytorch.keyed import KeyedLayer
from nd.tables.pytorch.lookups import Request
from nd.tables.pytorch.watched import lend_to_script, make_table
from nd.tables.stored.opening import Options
from nd.torch_bridge import private
from nd.torch_bridge.memory import never_compiled
from opreg.core.errors import OpregTypeError
from opreg.core.files import PathLike
from opreg.storage.id_map import Ids


class _TableLayer(KeyedLayer):
    """Keeps `weight` a table. Where it cannot be one, the layer is simply PyTorch's."""

    __jit_unused_properties__ = ["update_path", "ids", "_table"]  # noqa: RUF012

    @property
    def update_path(self) -> str | None:
        """How an opreg optimizer last stepped the weight, as `update_paths` tells it."""
        return table.update_path if (table := self._table) else None

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._convert()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._convert()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._convert()

    def _convert(self) -> None:
        weight = self._parameters.get("weight")
        if weight is not None and not private.is_sharded_by_fsdp(self):
            make_table(weight)

    def __prepare_scriptable__(self) -> Self:
        lend_to_script(self)
        return self

    @never_compiled
    def _look_up(self, *inputs: torch.Tensor | None) -> torch.Tensor:
        theirs, own, arguments = _call_of(self, inputs)
        self._check_keyed()
        with private.without_torch_function():
            rows: torch.Tensor = own(*arguments, training=self.training)
        if rows is not NotImplemented:
            return rows
        if self.num_embeddings is None:
            raise OpregTypeError(
                "a keyed table takes plain tensors of int32 or int64 on its own device, and cannot "
                "be traced or transformed; what to_torch gives can be"
            )
        return theirs(*arguments)


def _call_of(
    layer: Any, inputs: Sequence[torch.Tensor | None]
) -> tuple[Callable[..., torch.Tensor], Callable[..., Any], tuple[Any, ...]]:
    """PyTorch's function for a layer, ours, and their arguments."""
    scaling = layer.max_norm, layer.norm_type, layer.scale_grad_by_freq
    if isinstance(layer, _Embedding):
        (ids,) = inputs
        arguments = ids, layer.weight, layer.padding_idx, *scaling, layer.sparse
        return functional.embedding, ours.embedding, arguments
    ids, offsets, factors = (*inputs, None, None)[: max(3, len(inputs))]
    later = layer.mode, layer.sparse, factors, layer.include_last_offset, layer.padding_idx
    return (
        functional.embedding_bag,
        ours.embedding_bag,
        (ids, layer.weight, offsets, *scaling, *later),
    )


def has_plain_forward(layer: torch.nn.Module) -> bool:
    """Whether calling it is only a lookup of its arguments."""
    return getattr(layer.forward, "__func__", None) in _FORWARDS and not private.has_hooks(layer)


def request_of(layer: Any, inputs: Sequence[torch.Tensor | None], label: str) -> Request | None:
    """What calling a layer comes to, unless it does more than a lookup that our kernels serve."""
    if not has_plain_forward(layer) or "weight" not in layer._parameters:
        return None
    if isinstance(layer, KeyedLayer):
        layer._check_keyed()
    _, own, (ids, weight, *options) = _call_of(layer, inputs)
    if not ours.serves(weight, ids) or (weight._table.index.grows and layer.num_embeddings):
        return None
    request: Request | None = None
    if own is ours.embedding and not layer.scale_grad_by_freq:
        padding, max_norm, norm_type, _, sparse = options
        request = ours.embedding_request(
            ids, weight, padding, max_norm, norm_type, sparse, training=layer.training
        )
    elif own is ours.embedding_bag and (options[0] is None or ours.serves(weight, options[0])):
        request = ours.bag_request(ids, weight, *options, training=layer.training)
    return request and request._replace(label=label)


class Embedding(_TableLayer, _Embedding):
    """A `torch.nn.Embedding` whose step costs only as much as the rows that it has read.

    That takes an optimizer from `opreg.torch_optim`. See docs/tables.md, and for the last five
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
        read_only: Opens the files at `path` without writing to them, as any number of tables may.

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
        read_only: bool = False,
    ) -> None:
        def build(rows: int, padding: int | None) -> None:
            options = padding, max_norm, norm_type, scale_grad_by_freq, sparse, _weight, _freeze
            _Embedding.__init__(self, rows, embedding_dim, *options, device, dtype)

        self._build(
            build,
            num_embeddings,
            padding_idx,
            _weight,
            Options(path, capacity, seed, init, read_only),
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The row of each id."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return functional.embedding(
                input,
                self.weight,
                self.padding_idx,
                self.max_norm,
                self.norm_type,
                self.scale_grad_by_freq,
                self.sparse,
            )
        else:  # noqa: RET505 - TorchScript leaves out only a branch.
            return self._look_up(input)


class EmbeddingBag(_TableLayer, _EmbeddingBag):
    """A `torch.nn.EmbeddingBag` whose step costs only as much as the rows that it has read.

    Args:
        num_embeddings, embedding_dim, sparse, path, capacity, seed, init: As for `Embedding`.
        read_only: As for `Embedding`.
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
        read_only: bool = False,
    ) -> None:
        def build(rows: int, padding: int | None) -> None:
            options = max_norm, norm_type, scale_grad_by_freq, mode, sparse, _weight
            later = include_last_offset, padding, device, dtype
            _EmbeddingBag.__init__(self, rows, embedding_dim, *options, *later)

        self._build(
            build,
            num_embeddings,
            padding_idx,
            _weight,
            Options(path, capacity, seed, init, read_only),
        )

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The sum, mean or maximum of the rows in each bag."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return functional.embedding_bag(
                input,
                self.weight,
                offsets,
                self.max_norm,
                self.norm_type,
                self.scale_grad_by_freq,
                self.mode,
                self.sparse,
                per_sample_weights,
                self.include_last_offset,
                self.padding_idx,
            )
        else:  # noqa: RET505
            return self._look_up(input, offsets, per_sample_weights)


_FORWARDS = {kind.forward for kind in (_Embedding, _EmbeddingBag, Embedding, EmbeddingBag)}
