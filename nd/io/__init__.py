"""Batches of data, as MXNet's `mx.io` has them."""

from nd.io.base import DataBatch, DataDesc, DataIter
from nd.io.memory import NDArrayIter
from nd.io.text import CSVIter, LibSVMIter
from nd.io.wrappers import PrefetchingIter, ResizeIter

__all__ = [
    "CSVIter",
    "DataBatch",
    "DataDesc",
    "DataIter",
    "LibSVMIter",
    "NDArrayIter",
    "PrefetchingIter",
    "ResizeIter",
]
