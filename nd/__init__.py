"""The imperative front: arrays, and a function for every registered op."""

from nd import op, sparse
from nd.creation import array, ones, zeros
from nd.files import load, save
from nd.ndarray import NDArray

__all__ = ["NDArray", "array", "load", "ones", "op", "save", "sparse", "zeros"]

__getattr__ = op.__getattr__
