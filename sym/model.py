"""MXNet's checkpoints: PREFIX-symbol.json, and PREFIX-EPOCH.params for each epoch."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import nd
from nd import NDArray
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.files import PathLike, naming
from opreg.core.parsers import Int
from sym.graph.creation import load
from sym.symbol import Symbol

__all__ = ["BatchEndParam", "load_checkpoint", "load_params", "save_checkpoint"]

Arrays = dict[str, NDArray]


class BatchEndParam(NamedTuple):
    """What a callback gets after each batch."""

    epoch: int
    nbatch: int
    eval_metric: Any
    locals: Mapping[str, Any] | None


def epoch_path(prefix: PathLike, epoch: int, suffix: str = "params") -> str:
    try:
        return f"{_text(prefix)}-{Int(0)(epoch):04d}.{suffix}"
    except OpregValueError as error:
        raise error.within("epoch") from None


def _text(prefix: PathLike) -> str:
    with naming(prefix):
        return os.fspath(prefix)


def save_checkpoint(
    prefix: PathLike,
    epoch: int,
    symbol: Symbol | None,
    arg_params: Mapping[str, NDArray],
    aux_params: Mapping[str, NDArray],
) -> None:
    """Writes the files that MXNet's load_checkpoint reads. Each is written whole or not at all."""
    if not isinstance(symbol, Symbol | None):
        raise OpregTypeError(f"symbol must be a Symbol or None, not {type(symbol).__name__}")
    write_params(epoch_path(prefix, epoch), arg_params, aux_params)
    if symbol is not None:
        symbol.save(f"{_text(prefix)}-symbol.json")


def load_params(prefix: PathLike, epoch: int) -> tuple[Arrays, Arrays]:
    """The arguments and the auxiliary states of a checkpoint, by name."""
    return read_params(epoch_path(prefix, epoch))


def write_params(path: PathLike, args: Mapping[str, NDArray], aux: Mapping[str, NDArray]) -> None:
    groups = {"arg": args, "aux": aux}
    nd.save(
        path, {f"{kind}:{name}": a for kind, each in groups.items() for name, a in each.items()}
    )


def read_params(path: PathLike) -> tuple[Arrays, Arrays]:
    loaded: Any = nd.load(path) or {}
    groups: dict[str, Arrays] = {"arg": {}, "aux": {}}
    with naming(path):
        if not isinstance(loaded, dict):
            raise OpregValueError("its arrays have no names, so it is no checkpoint; use nd.load")
        for key, array in loaded.items():
            kind, colon, name = key.partition(":")
            if not colon or kind not in groups:
                raise OpregValueError(
                    f"{key!r} starts with neither 'arg:' nor 'aux:', as a checkpoint's names do. "
                    "Gluon's save_parameters writes such files; read them with nd.load"
                )
            groups[kind][name] = array
    return groups["arg"], groups["aux"]


def load_checkpoint(prefix: PathLike, epoch: int) -> tuple[Symbol, Arrays, Arrays]:
    """The symbol, its arguments and its auxiliary states."""
    return load(f"{_text(prefix)}-symbol.json"), *load_params(prefix, epoch)
