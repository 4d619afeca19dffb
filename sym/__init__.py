"""The symbolic front: graphs of ops, bound to arrays once and run many times."""

from operators.syntax import hypot, maximum, minimum, power
from sym import contrib, linalg, op, optim, random, sparse
from sym.attributes import AttrScope
from sym.creation import Group, Variable, arange, eye, full, linspace, load, ones, zeros
from sym.creation import _after as _after
from sym.executor import Executor
from sym.gradient import grad
from sym.net import Blob, Net
from sym.symbol import Symbol, load_json
from sym.workspace import Workspace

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
