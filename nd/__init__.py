"""The imperative front: arrays, and a function for every registered op."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from nd import _internal as _internal
from nd import autograd, contrib, linalg, op, random, sparse
from nd.arrays.arranging import concatenate, moveaxis
from nd.arrays.creation import arange, array, empty, eye, full, linspace, ones, reset_arrays, zeros
from nd.interop import from_dlpack, from_numpy, to_dlpack_for_read, to_dlpack_for_write, waitall
from nd.ndarray import NDArray
from nd.runtime.invoke import function_of as _function_of
from nd.sparse import CSRNDArray, RowSparseNDArray
from operators.syntax import (
    add,
    divide,
    equal,
    greater,
    greater_equal,
    hypot,
    lesser,
    lesser_equal,
    logical_and,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    modulo,
    multiply,
    not_equal,
    power,
    split_v2,
    subtract,
    true_divide,
)
from opreg.tools.reference import KeptNamespace as _KeptNamespace

if TYPE_CHECKING:
    from nd import files as files
    from nd import optim as optim
    from nd.files import load, load_frombuffer, save
    from nd.op import *  # noqa: F403 - from its stub
    from nd.tables.table import Table

__all__ = [
    "CSRNDArray",
    "NDArray",
    "RowSparseNDArray",
    "Table",
    "add",
    "arange",
    "array",
    "autograd",
    "concatenate",
    "contrib",
    "divide",
    "empty",
    "equal",
    "eye",
    "from_dlpack",
    "from_numpy",
    "full",
    "greater",
    "greater_equal",
    "hypot",
    "lesser",
    "lesser_equal",
    "linalg",
    "linspace",
    "load",
    "load_frombuffer",
    "logical_and",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "modulo",
    "moveaxis",
    "multiply",
    "not_equal",
    "ones",
    "op",
    "power",
    "random",
    "reset_arrays",
    "save",
    "sparse",
    "split_v2",
    "subtract",
    "to_dlpack_for_read",
    "to_dlpack_for_write",
    "true_divide",
    "waitall",
    "zeros",
]

_namespace = _KeptNamespace(__name__, _function_of)
__dir__ = _namespace.names


def __getattr__(name: str) -> Any:
    if name in ("files", "optim"):  # Neither is needed for a first update.
        return _import_module(f"nd.{name}")
    if name in ("load", "load_frombuffer", "save"):
        return getattr(_import_module("nd.files"), name)
    if name == "Table":
        return _import_module("nd.tables.table").Table
    return _namespace.find(name)
