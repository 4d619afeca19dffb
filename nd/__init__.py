"""The imperative front: arrays, and a function for every registered op."""

from nd import autograd, contrib, op, sparse
from nd.creation import array, empty, full, ones, zeros
from nd.files import load, save
from nd.interop import from_dlpack, from_numpy, to_dlpack_for_read, to_dlpack_for_write, waitall
from nd.ndarray import NDArray
from nd.sparse import CSRNDArray, RowSparseNDArray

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

__getattr__ = op.__getattr__
