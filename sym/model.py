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
    """What a callback gets after each batch.

    Args:
        epoch, nbatch: The numbers of the epoch and of the batch, from 0.
        eval_metric: The metric so far.
        locals: The local variables of the loop.

    Example:
        >>> def report(param: mx.model.BatchEndParam):
        ...     print(param.epoch, param.nbatch)
        >>> scores = sym.FullyConnected(sym.var("data"), num_hidden=2)
        >>> net = sym.SoftmaxOutput(scores, name="softmax")
        >>> batches = mx.io.NDArrayIter(np.eye(2), np.array([0, 1]), batch_size=2)
        >>> mx.mod.Module(net).fit(batches, num_epoch=1, batch_end_callback=report)
        0 0
    """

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
    """Writes a checkpoint that MXNet reads too. Each file is written whole or not at all.

    Args:
        prefix, epoch: They name the files, as in `net-symbol.json` and `net-0003.params`.
        symbol: The graph, or None to write only the parameters.
        arg_params, aux_params: The arguments and the auxiliary states, by name.

    Example:
        >>> net = sym.FullyConnected(sym.var("data"), num_hidden=1, no_bias=True, name="fc")
        >>> mx.model.save_checkpoint("net", 3, net, {"fc_weight": nd.ones((1, 2))}, {})
    """
    if not isinstance(symbol, Symbol | None):
        raise OpregTypeError(f"symbol must be a Symbol or None, not {type(symbol).__name__}")
    write_params(epoch_path(prefix, epoch), arg_params, aux_params)
    if symbol is not None:
        symbol.save(f"{_text(prefix)}-symbol.json")


def load_params(prefix: PathLike, epoch: int) -> tuple[Arrays, Arrays]:
    """The arguments and the auxiliary states of a checkpoint, by name.

    Args:
        prefix, epoch: They name the file, as in `net-0003.params`.

    Example:
        >>> net = sym.FullyConnected(sym.var("data"), num_hidden=1, no_bias=True, name="fc")
        >>> mx.model.save_checkpoint("net", 3, net, {"fc_weight": nd.ones((1, 2))}, {})
        >>> args, aux = mx.model.load_params("net", 3)
        >>> list(args)
        ['fc_weight']
    """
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
    """The symbol of a checkpoint, and its arguments and auxiliary states by name.

    Args:
        prefix, epoch: They name the files, as in `net-symbol.json` and `net-0003.params`.

    Example:
        >>> net = sym.FullyConnected(sym.var("data"), num_hidden=1, no_bias=True, name="fc")
        >>> mx.model.save_checkpoint("net", 3, net, {"fc_weight": nd.ones((1, 2))}, {})
        >>> symbol, args, aux = mx.model.load_checkpoint("net", 3)
        >>> symbol.eval(data=nd.array([[1, 2]]), **args)[0]
        [[3.]]
        <NDArray 1x1 float32 @cpu(0)>
    """
    return load(f"{_text(prefix)}-symbol.json"), *load_params(prefix, epoch)
