"""Many embedding layers, looked up in one call."""

import typing
from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import nn

from nd.tables.pytorch.functional import serves
from nd.tables.pytorch.layers import has_plain_forward, request_of
from nd.tables.pytorch.lookups import Request, look_up
from nd.tables.pytorch.watched import table_of
from nd.torch_bridge.memory import array_of, never_compiled
from nd.torch_bridge.private import without_torch_function
from opreg.core.errors import OpregTypeError, OpregValueError, did_you_mean, placed

Inputs: TypeAlias = Mapping[str, torch.Tensor | tuple[torch.Tensor | None, ...]]
Outputs: TypeAlias = dict[str, torch.Tensor] | torch.Tensor


class PlainEmbeddingDict(nn.ModuleDict):
    """Calls the layers one by one, so that PyTorch can trace and export it."""

    features: dict[str, str]

    def forward(self, inputs: Inputs, concat: bool = False) -> Outputs:
        rows = {name: self._layer(name)(*_arguments(given)) for name, given in inputs.items()}
        return torch.cat(tuple(rows.values()), -1) if concat else rows

    def _layer(self, feature: str) -> nn.Module:
        if (layer := self._modules.get(self.features.get(feature, feature))) is None:
            hint = did_you_mean(feature, [*self.features, *self])
            raise OpregValueError(f"EmbeddingDict: there is no feature {feature!r:.80}{hint}")
        return layer


def _arguments(
    given: torch.Tensor | tuple[torch.Tensor | None, ...],
) -> tuple[torch.Tensor | None, ...]:
    return tuple(given) if isinstance(given, tuple | list) else (given,)


class EmbeddingDict(PlainEmbeddingDict):
    """A `ModuleDict` of embedding layers that looks them up in one call, and one autograd node.

    The layers may be PyTorch's or opreg's, of any widths, and plain, keyed or pooled.

    Args:
        layers: The layers, by name.
        features: For each feature that does not have its layer's name, that name. So several
            features can share a table.

    Example:
        >>> nn = mx.torch_nn
        >>> layers = {"item": nn.Embedding(1000, 8), "tags": nn.EmbeddingBag(None, 4)}
        >>> tables = nn.EmbeddingDict(layers, features={"seen": "item", "bought": "item"})
        >>> ids, offsets = torch.tensor([3, 17]), torch.tensor([0, 1])
        >>> tables({"seen": ids, "bought": ids, "tags": (ids, offsets)}, concat=True).shape
        torch.Size([2, 20])
    """

    def __init__(
        self, layers: Mapping[str, nn.Module], features: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(layers)
        self.features = dict(features or {})
        for feature, name in self.features.items():
            if name not in self:
                hint = did_you_mean(name, self)
                raise OpregValueError(f"EmbeddingDict: {feature!r} has no layer {name!r}{hint}")
        for name, layer in self.items():
            if not isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                raise OpregTypeError(
                    f"EmbeddingDict: {name!r} is no embedding layer, but a {type(layer).__name__}"
                )
        from nd.tables.pytorch.converting import convert

        convert(self)

    @never_compiled
    def forward(self, inputs: Inputs, concat: bool = False) -> Outputs:
        """Looks up the features that are given. A bad id names its feature, and changes nothing.

        Args:
            inputs: By feature, its ids, or a tuple of the arguments of its layer.
            concat: Whether to put the results side by side in one tensor, in the order of `inputs`,
                rather than in a dict.
        """
        requests: dict[str, Request] = {}
        with without_torch_function():
            for name, given in inputs.items():
                if request := request_of(self._layer(name), _arguments(given), f"feature {name!r}"):
                    requests[name] = request
                else:
                    _check_ids(self._layer(name), _arguments(given), name)
            devices = {request.weight.device for request in requests.values()}
            requests = requests if len(devices) == 1 else {}
            if concat and requests and len(requests) == len(inputs):
                return look_up(list(requests.values()), concat=True)[0]
            rows = dict(
                zip(requests, look_up([*requests.values()]) if requests else (), strict=True)
            )
        for name, given in inputs.items():
            if name not in rows:  # It has hooks, a rare option, or a forward() of its own.
                with placed(f"feature {name!r}"):
                    rows[name] = self._layer(name)(*_arguments(given))
        rows = {name: rows[name] for name in inputs}
        return torch.cat(tuple(rows.values()), -1) if concat else rows


def _check_ids(layer: nn.Module, inputs: tuple[torch.Tensor | None, ...], feature: str) -> None:
    """For a layer that is called by itself, after the others have been looked up."""
    weight, ids = layer._parameters.get("weight"), inputs[0]
    if has_plain_forward(layer) and serves(weight, ids) and (table := table_of(weight)):
        with placed(f"feature {feature!r}"), table.guard.lock, table.views.running():
            table.index.locate(
                array_of(typing.cast(torch.Tensor, ids)), training=False, writing=False
            )
