"""What PyTorch's functions and layers do with a sharded weight.

It holds this rank's rows alone, so whatever would take those for the table is refused.
"""

import functools
import re
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from nd.distributed.world import World
from nd.tables.core import TableCore
from nd.tables.pytorch.collection import EmbeddingDict, Inputs, Outputs, _arguments
from nd.tables.pytorch.keyed import drawn_seed
from nd.tables.pytorch.layers import _FORWARDS, _call_of
from nd.tables.pytorch.sharded.lookups import look_up
from nd.tables.pytorch.sharded.requests import REQUESTS, Request
from nd.tables.pytorch.sharded.share import Sharding, sharding_of
from nd.tables.pytorch.watched import Watched
from nd.torch_bridge import private
from opreg.core.errors import OpregValueError, placed

_DESCRIBING = r"_?is_\w+|__[gs]et__|__len__|size|dim|n?dimension|numel|nelement|stride|get_device"
_DESCRIBING += r"|element_size|storage_offset|_?has_\w+|new_\w+|\w+_like|__format__|__dir__|detach"
_WRITING = r"(?!index|scatter|put|_)\w+_|__i(add|sub|mul|div|truediv)__"
_ON_THE_SHARE = re.compile("|".join([_DESCRIBING, _WRITING]))
_TRANSPOSES = "T", "mT", "H", "mH"
_RANDOM = "normal_", "uniform_", "kaiming_uniform_"
_WITHOUT_GRAD = re.compile(r"to|type|cpu|cuda|float|double|half|bfloat16|lt|gt|where")
"""What Module.to() and trunc_normal_ need. In a forward pass they would hide the sharding."""


def _on_share(table: TableCore, func: Any) -> Callable[..., Any]:
    sharding, name = typing.cast(Sharding, table.sharding), getattr(func, "__name__", "")
    if request := REQUESTS.get(func):
        return lambda *a, **k: look_up(sharding.world, lambda: [request(*a, **k)])[0]
    if name == "__get__" and func.__self__.__name__ in _TRANSPOSES:
        name = func.__self__.__name__
    prepares = not torch.is_grad_enabled() and _WITHOUT_GRAD.fullmatch(name)
    if not (prepares or _ON_THE_SHARE.fullmatch(name)):
        raise OpregValueError(
            f"{name} would take this rank's rows for all of {sharding.name}. Only lookups reach "
            "the other ranks', so a sharded table can be no output layer and no term of the loss. "
            "weight.detach() gives this rank's rows, and to_torch() gathers all"
        )
    return functools.partial(_drawn_apart, sharding.world, func) if name in _RANDOM else func


def _drawn_apart(world: World, fill: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Ranks with one seed would fill their shares alike, or leave with different generators."""
    if keywords.get("generator") is None:
        device = (args[0] if args else keywords["tensor"]).device
        keywords["generator"] = torch.Generator(device).manual_seed(drawn_seed() + world.rank)
    return fill(*args, **keywords)


Watched.on_share = staticmethod(_on_share)


def zero_padding(layer: nn.Embedding | nn.EmbeddingBag) -> None:
    sharding, padding = sharding_of(layer.weight), layer.padding_idx
    if sharding and padding is not None and sharding.start <= padding < sharding.stop:
        layer.weight.detach()[padding - sharding.start] = 0


def _request_of(layer: nn.Module, inputs: tuple[torch.Tensor | None, ...]) -> Request:
    function, _, arguments = _call_of(layer, inputs)
    if not sharding_of(layer.weight):
        raise OpregValueError("the layer's weight was replaced after shard(); call that again")
    return REQUESTS[function](*arguments, training=layer.training)


def look_up_layer(world: World, layer: nn.Module, *inputs: torch.Tensor | None) -> torch.Tensor:
    return look_up(world, lambda: [_request_of(layer, inputs)])[0]


def look_up_dict(
    world: World, tables: EmbeddingDict, inputs: Inputs, concat: bool = False
) -> Outputs:
    """Which features go together depends on their layers alone, and so is alike on all ranks."""
    names: list[str] = []

    def ask() -> list[Request]:
        requests = []
        for name, given in inputs.items():
            layer = tables._layer(name)
            usual = getattr(layer.forward, "__func__", None) in _FORWARDS
            if usual and sharding_of(layer.weight) and not private.has_hooks(layer):
                names.append(name)
                with placed(f"feature {name!r}"):
                    requests.append(_request_of(layer, _arguments(given)))
        return requests

    results = look_up(world, ask)
    rows = dict(zip(names, results, strict=True))
    for name, given in inputs.items():
        if name not in rows:
            with placed(f"feature {name!r}"):
                rows[name] = tables._layer(name)(*_arguments(given))
    rows = {name: rows[name] for name in inputs}
    return torch.cat(tuple(rows.values()), -1) if concat else rows
