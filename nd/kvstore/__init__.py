"""Training on many processes, over MPI: MXNet's KVStore, data parallelism and sharded tables."""

from nd.kvstore.checkpoints import load_checkpoint, save_checkpoint
from nd.kvstore.parallel import DataParallel
from nd.kvstore.store import KVStore, create
from nd.kvstore.tables import ShardedTable

__all__ = [
    "DataParallel",
    "KVStore",
    "ShardedTable",
    "create",
    "load_checkpoint",
    "save_checkpoint",
]
