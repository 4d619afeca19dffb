"""The symbolic front: graphs of ops, bound to arrays once and run many times."""

from operators.syntax import hypot, maximum, minimum, power
from sym import contrib, op, sparse
from sym.attributes import AttrScope
from sym.creation import Group, Variable, arange, eye, full, load, ones, zeros
from sym.creation import _after as _after
from sym.executor import Executor
from sym.gradient import grad
from sym.symbol import Symbol, load_json

var, pow = Variable, power

__all__ = [
    "AttrScope",
    "Executor",
    "Group",
    "Symbol",
    "Variable",
    "arange",
    "contrib",
    "eye",
    "full",
    "grad",
    "hypot",
    "load",
    "load_json",
    "maximum",
    "minimum",
    "ones",
    "op",
    "pow",
    "power",
    "sparse",
    "var",
    "zeros",
]

__getattr__ = op.__getattr__


def __dir__() -> list[str]:
    return sorted({*__all__, *dir(op)})
