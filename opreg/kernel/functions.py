"""Functions on traced values. Those built from `where` behave alike on every back end."""

import math
from collections.abc import Callable

from opreg.core.errors import OpregValueError
from opreg.kernel.expression import INTEGERS, Axes, Expression, Kind, Level, expression
from opreg.kernel.matrices import product
from opreg.kernel.tracer import Tensor, Value, apply, as_expression, primitive, tracing_matrices


def _unary(name: str) -> Callable[[Value], Tensor]:
    def function(x: Value) -> Tensor:
        return apply(name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The {name} of each element."
    return function


abs, sqrt, cbrt, erf = map(_unary, ("abs", "sqrt", "cbrt", "erf"))
floor, ceil, trunc = map(_unary, ("floor", "ceil", "trunc"))
exp, expm1, log, log1p = map(_unary, ("exp", "expm1", "log", "log1p"))
log2, log10 = map(_unary, ("log2", "log10"))
sin, cos, tan = map(_unary, ("sin", "cos", "tan"))
sinh, cosh, tanh = map(_unary, ("sinh", "cosh", "tanh"))
arcsin, arccos, arctan = map(_unary, ("arcsin", "arccos", "arctan"))
arcsinh, arccosh, arctanh = map(_unary, ("arcsinh", "arccosh", "arctanh"))


def where(condition: Value, chosen: Value, otherwise: Value) -> Tensor:
    """chosen where condition holds, and otherwise elsewhere. Both are computed."""
    branches = (chosen, otherwise)
    kinds = [x.expression.kind for x in branches if isinstance(x, Tensor)]
    kind = next((each for each in kinds if each in INTEGERS), Kind.REAL)
    nodes = (as_expression(x, kind) for x in branches)
    return primitive("where", as_expression(condition, Kind.TRUTH), *nodes)


def square(x: Value) -> Tensor:
    """x times itself."""
    return apply("multiply", x, x)


def sign(x: Value) -> Tensor:
    """-1, 0 or 1. As in MXNet, the sign of NaN is 0."""
    return where(x > 0, 1, where(x < 0, -1, 0))


def isnan(x: Value) -> Tensor:
    """Whether x is NaN."""
    return apply("not_equal", x, x)


def isfinite(x: Value) -> Tensor:
    """Whether x is neither infinite nor NaN."""
    return abs(x) < math.inf


def maximum(a: Value, b: Value) -> Tensor:
    """The larger one; NaN if either is."""
    return where(isnan(a) | (a > b), a, b)


def minimum(a: Value, b: Value) -> Tensor:
    """The smaller one; NaN if either is."""
    return where(isnan(a) | (a < b), a, b)


def clip(x: Value, bound: Value) -> Tensor:
    """Limits x to [-bound, bound]. A negative bound means no limit, and NaN stays NaN."""
    limit = where(bound >= 0, bound, math.inf)
    x = where(x > limit, limit, x)
    return where(x < -limit, -limit, x)


def in_rows(function: str, x: Value) -> Expression:
    """The argument of a reduction along one of the weight's sides."""
    if (node := as_expression(x)).axes > Axes.ELEMENT:
        raise OpregValueError(f"{function} needs the weight's shape, not {node.axes.description}")
    return node


def row_sum(x: Value) -> Tensor:
    """The sum of x over the row that each element is in. For update rules only."""
    return Tensor(expression("row_sum", in_rows("row_sum", x), level=Level.ROW))


def row_mean(x: Value) -> Tensor:
    """The mean of x over the row that each element is in. For update rules only."""
    return row_sum(x) / maximum(Tensor(expression("row_width")), 1)


def addmm(addend: Tensor, x: Tensor, y: Tensor, *, beta: Value = 1, alpha: Value = 1) -> Tensor:
    """beta * addend + alpha * (x @ y). With plain numbers it is one product, rounded once."""
    if isinstance(alpha, Tensor) or isinstance(beta, Tensor):
        return beta * addend + alpha * (x @ y)
    left, right, real = as_expression(x), as_expression(y), tracing_matrices("addmm").real.name
    return Tensor(product(left, right, real, as_expression(addend), alpha, beta))
