"""Embedding tables for PyTorch: `torch_nn.convert(model)`, and layers with keys or files."""

from opreg.core.packages import import_extra as _import_extra

# Before the modules that need PyTorch, so that its absence is explained.
_import_extra("torch", "torch")

from nd.tables.pytorch.collection import EmbeddingDict  # noqa: E402
from nd.tables.pytorch.converting import convert, to_torch, update_paths  # noqa: E402
from nd.tables.pytorch.layers import Embedding, EmbeddingBag  # noqa: E402
from nd.tables.pytorch.sharded.spreading import shard  # noqa: E402

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingDict",
    "convert",
    "shard",
    "to_torch",
    "update_paths",
]
