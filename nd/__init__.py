"""The imperative front: arrays, and a function for every registered op."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from nd import autograd, contrib, op, sparse
from nd.creation import array, empty, full, ones, zeros
from nd.files import load, save
from nd.interop import from_dlpack, from_numpy, to_dlpack_for_read, to_dlpack_for_write, waitall
from nd.ndarray import NDArray
from nd.sparse import CSRNDArray, RowSparseNDArray

if TYPE_CHECKING:
    from nd import optim as optim

__all__ = [
    "CSRNDArray",
    "NDArray",
    "RowSparseNDArray",
    "array",
    "autograd",
    "contrib",
    "empty",
    "from_dlpack",
    "from_numpy",
    "full",
    "load",
    "ones",
    "op",
    "save",
    "sparse",
    "to_dlpack_for_read",
    "to_dlpack_for_write",
    "waitall",
    "zeros",
]


def __getattr__(name: str) -> Any:
    return _import_module("nd.optim") if name == "optim" else op.__getattr__(name)
