"""The symbolic front: graphs of ops, bound to arrays once and run many times."""

from operators.syntax import hypot, maximum, minimum, power
from sym import contrib, linalg, op, optim, random, sparse
from sym.execution.executor import Executor
from sym.graph.attributes import AttrScope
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
    "linalg",
    "linspace",
    "load",
    "load_json",
    "maximum",
    "minimum",
    "ones",
    "op",
    "optim",
    "pow",
    "power",
    "random",
    "sparse",
    "var",
    "zeros",
]

__getattr__ = op.__getattr__


def __dir__() -> list[str]:
    return sorted({*__all__, *dir(op)})
