"""Makes tables of the weights of a model that others wrote, and makes such a model plain again."""

import copy
import weakref
from typing import Any, TypeGuard, TypeVar

import torch
from torch import fx, nn
from torch.nn import functional

from nd.tables.pytorch.collection import EmbeddingDict, PlainEmbeddingDict
from nd.tables.pytorch.layers import Embedding, EmbeddingBag
from nd.tables.pytorch.sharded.overrides import drop_overrides, overrides_in
from nd.tables.pytorch.sharded.saving import gathered
from nd.tables.pytorch.watched import (
    Watched,
    can_watch,
    is_served,
    lend_to_script,
    make_table,
    table_of,
    take_own_memory,
)
from nd.torch_bridge.memory import FLOATS
from opreg.core.errors import OpregRuntimeError, OpregTypeError

M = TypeVar("M", bound=nn.Module)
_SCRIPTING = "__prepare_scriptable__"


def convert(module: M) -> M:
    """Makes tables of the weights of a model's embedding layers, in place, and returns the model.

    Its classes, Parameter objects, ties and hooks stay as they are, so its optimizer may be made
    before or after. A weight on a device that opreg does not serve is left alone.

    Args:
        module: Any model. Its layers may be subclasses of `torch.nn.Embedding` or `EmbeddingBag`.

    Example:
        >>> model = mx.torch_nn.convert(torch.nn.Sequential(torch.nn.Embedding(100_000, 16)))
        >>> optimizer = mx.torch_optim.AdamW(model.parameters())
        >>> model(torch.tensor([3, 17])).sum().backward()
        >>> optimizer.step()
        >>> mx.torch_nn.update_paths(model)
        {'0.weight': 'catch-up'}
    """
    _check_module(module)
    weights = {}
    for name, layer in module.named_modules():
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and _can_be_table(weight):
            if not (type(weight) is Watched or can_watch(weight)):
                raise OpregRuntimeError(
                    f"convert: something else holds on to the weight of {name or 'the layer'}; "
                    "convert a model before it is compiled, scripted or wrapped for many processes"
                )
            weights[id(weight)] = weight
    for weight in weights.values():
        take_own_memory(weight)
        make_table(weight)
    for layer in module.modules():
        holds = any(id(each) in weights for each in layer.parameters(recurse=False))
        if holds and not isinstance(layer, Embedding | EmbeddingBag):
            vars(layer).setdefault(_SCRIPTING, _BeforeScripting(layer))
    return module


def _can_be_table(weight: nn.Parameter | None) -> TypeGuard[nn.Parameter]:
    if type(weight) is Watched:
        return True
    if type(weight) is not nn.Parameter:
        return False
    return weight.dim() == 2 and weight.dtype in FLOATS and is_served(weight)


def _check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise OpregTypeError(f"expected a torch.nn.Module, not {type(module).__name__}")


class _BeforeScripting:
    """torch.jit.save reads a weight's memory without any operator, so the table must be told."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = weakref.ref(layer)

    def __reduce__(self) -> tuple[Any, ...]:
        return _BeforeScripting, (self._layer(),)

    def __call__(self) -> nn.Module | None:
        if (layer := self._layer()) is None:
            return None
        lend_to_script(layer)
        own = getattr(type(layer), _SCRIPTING, None)
        return own(layer) if own else layer


def update_paths(module: nn.Module) -> dict[str, str | None]:
    """How each table of a model was last stepped, by the name of its weight.

    "listed rows", "catch-up" and "replay" cost far less than "every row", which is followed by the
    reason. A table that no optimizer of opreg's has stepped has None.

    Args:
        module: A model with opreg's layers, or one that has been converted.

    Example:
        >>> mx.torch_nn.update_paths(mx.torch_nn.Embedding(10, 4))
        {'weight': None}
    """
    _check_module(module)
    tables = ((name, table_of(param)) for name, param in module.named_parameters())
    return {name: table.update_path for name, table in tables if table}


def to_torch(module: nn.Module) -> nn.Module:
    """A copy of a model that is plain PyTorch, to export or to run where there is no opreg.

    A keyed layer becomes a module that searches its sorted `ids`. It gains no rows, and an id that
    it lacks reads as in evaluation. Sharded tables are gathered, so all their ranks must call this.

    Args:
        module: Any model.

    Example:
        >>> layer, ids = mx.torch_nn.Embedding(None, 4), torch.tensor([2**60, 7])
        >>> torch.equal(layer(ids), mx.torch_nn.to_torch(layer)(ids))
        True
    """
    _check_module(module)
    memo: dict[int, Any] = {id(each): each for each in overrides_in(module)}
    layers = [each for each in module.modules() if isinstance(each, Embedding | EmbeddingBag)]
    for layer in layers:
        if layer.num_embeddings is None:
            memo[id(layer)] = _searching(layer, memo)
    for param in module.parameters():
        if type(param) is Watched and id(param) not in memo:
            memo[id(param)] = nn.Parameter(
                gathered(param)["weight"] if param._table.sharding else param.detach().clone(),
                param.requires_grad,
            )
    plain = {
        Embedding: nn.Embedding,
        EmbeddingBag: nn.EmbeddingBag,
        EmbeddingDict: PlainEmbeddingDict,
    }
    ours = [each for each in module.modules() if type(each) in plain and id(each) not in memo]
    for each in ours:
        memo[id(each)] = object.__new__(plain[type(each)])
    for each in ours:
        fields = {name: value for name, value in vars(each).items() if name != "_is_stored"}
        vars(memo[id(each)]).update(copy.deepcopy(fields, memo))
    twin = copy.deepcopy(module, memo)
    for each in twin.modules():
        drop_overrides(each)
        if isinstance(vars(each).get(_SCRIPTING), _BeforeScripting):
            del vars(each)[_SCRIPTING]
    return twin


def _searching(layer: Embedding | EmbeddingBag, memo: dict[int, Any]) -> nn.Module:
    """As a GraphModule, whose pickle needs none of our classes."""
    if type(layer).forward not in (Embedding.forward, EmbeddingBag.forward):
        raise OpregTypeError(
            f"to_torch: {type(layer).__name__} is keyed, and has a forward of its own"
        )
    is_sharded = layer._table and layer._table.sharding
    entries = gathered(layer.weight) if is_sharded else layer.state_dict()
    ids, order = entries["ids"].to(layer.weight.device).sort()
    rows = functional.pad(entries["weight"][order], (0, 0, 0, 1))
    weight = memo.setdefault(
        ("rows", id(layer.weight)), nn.Parameter(rows, layer.weight.requires_grad)
    )  # type: ignore[call-overload]
    kind = _SearchingBag if isinstance(layer, EmbeddingBag) else _Searching
    traced: nn.Module = fx.symbolic_trace(kind(layer, ids, weight))
    return traced.train(layer.training)


class _Searching(nn.Module):
    """The weight has a last row of zeros, for the ids that are absent."""

    ids: torch.Tensor

    def __init__(
        self, layer: Embedding | EmbeddingBag, ids: torch.Tensor, weight: nn.Parameter
    ) -> None:
        super().__init__()
        self.weight, self.absent, self.options = weight, len(ids), vars(layer)
        # With the largest id at the end, every search ends inside.
        self.register_buffer("ids", functional.pad(ids, (0, 1)))
        self.ids[-1] = 2**63 - 1

    def places(self, ids: torch.Tensor) -> torch.Tensor:
        ids = ids.long().contiguous()
        places = torch.searchsorted(self.ids, ids)
        return torch.where(self.ids[places] == ids, places, self.absent)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        renorm = self.options["max_norm"], self.options["norm_type"]
        return functional.embedding(self.places(input), self.weight, self.absent, *renorm)


class _SearchingBag(_Searching):
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        options, places = self.options, self.places(input)
        if options["padding_idx"] is not None:
            places = torch.where(input == options["padding_idx"], self.absent, places)
        names = "max_norm", "norm_type", "mode", "include_last_offset"
        return functional.embedding_bag(
            places,
            self.weight,
            offsets,
            per_sample_weights=per_sample_weights,
            padding_idx=self.absent,
            **{name: options[name] for name in names},
        )
