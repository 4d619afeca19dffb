"""The imperative front: arrays, and a function for every registered op."""

from nd import op, sparse
from nd.creation import array, ones, zeros
from nd.ndarray import NDArray

__all__ = ["NDArray", "array", "ones", "op", "sparse", "zeros"]

__getattr__ = op.__getattr__
