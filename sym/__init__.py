"""The symbolic front: graphs of ops, bound to arrays once and run many times."""

from operators.syntax import hypot, maximum, minimum, power, split_v2
from sym import _internal as _internal
from sym import contrib, linalg, op, optim, random, sparse
from sym.execution.executor import Executor
from sym.graph.attributes import AttrScope, is_np_shape, np_shape, set_np_shape
from sym.graph.creation import Group, Variable, arange, eye, full, linspace, load, ones, zeros
from sym.graph.creation import _after as _after
from sym.graph.gradient import grad
from sym.nets.net import Blob, Net
from sym.nets.workspace import Workspace
from sym.symbol import Symbol, load_json

var, pow = Variable, power

__all__ = [
    "AttrScope",
    "Blob",
    "Executor",
    "Group",
    "Net",
    "Symbol",
    "Variable",
    "Workspace",
    "arange",
    "contrib",
    "eye",
    "full",
    "grad",
    "hypot",
    "is_np_shape",
    "linalg",
    "linspace",
    "load",
    "load_json",
    "maximum",
    "minimum",
    "np_shape",
    "ones",
    "op",
    "optim",
    "pow",
    "power",
    "random",
    "set_np_shape",
    "sparse",
    "split_v2",
    "var",
    "zeros",
]

__getattr__ = op.__getattr__


def __dir__() -> list[str]:
    return sorted({*__all__, *dir(op)})
