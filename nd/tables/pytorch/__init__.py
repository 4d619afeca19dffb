"""Drop-ins for PyTorch's embedding layers: `from opreg.torch_nn import Embedding`."""

from opreg.core.packages import import_extra as _import_extra

# Before the modules that need PyTorch, so that its absence is explained.
_import_extra("torch", "torch")

from nd.tables.pytorch.layers import Embedding, EmbeddingBag  # noqa: E402

__all__ = ["Embedding", "EmbeddingBag"]
