"""Training on many processes, over MPI: MXNet's KVStore, data parallelism and sharded tables."""

import importlib
from types import ModuleType

from nd.kvstore.checkpoints import load_checkpoint, save_checkpoint
from nd.kvstore.parallel import DataParallel
from nd.kvstore.store import KVStore, create
from nd.kvstore.tables import ShardedTable
from opreg.core.errors import OpregAttributeError, did_you_mean

__all__ = [
    "DataParallel",
    "KVStore",
    "ShardedTable",
    "create",
    "load_checkpoint",
    "save_checkpoint",
]


def __getattr__(name: str) -> ModuleType:
    if name != "ddp":  # It needs PyTorch, so it waits until it is asked for.
        raise OpregAttributeError(f"{__name__} has no {name!r}{did_you_mean(name, __all__)}")
    return importlib.import_module(f"{__name__}.ddp")
