"""Functions on traced values. Those built from `where` behave alike on every back end."""

import math
from collections.abc import Callable

from opreg.core.errors import OpregValueError
from opreg.kernel.expression import INTEGERS, Axes, Expression, Kind, Level, expression
from opreg.kernel.matrices import product
from opreg.kernel.tracer import Tensor, Value, apply, as_expression, primitive, tracing_matrices

_UNARY_DOC = """{meaning}.

Args:
    x: A value in a rule.

Example:
    >>> @mx.elementwise_op
    ... def half_{name}(x: mx.Tensor):
    ...     return mx.kernel.{name}(x) / 2
    >>> y = nd.half_{name}(nd.ones(3))
"""


def _unary(name: str, meaning: str) -> Callable[[Value], Tensor]:
    def function(x: Value) -> Tensor:
        return apply(name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = _UNARY_DOC.format(name=name, meaning=meaning)
    return function


abs = _unary("abs", "The absolute value of x")
sqrt = _unary("sqrt", "The square root of x")
cbrt = _unary("cbrt", "The cube root of x")
erf = _unary("erf", "The error function of x")
floor = _unary("floor", "x rounded down")
ceil = _unary("ceil", "x rounded up")
trunc = _unary("trunc", "x rounded towards zero")
exp = _unary("exp", "e to the power x")
expm1 = _unary("expm1", "exp(x) - 1, which is accurate for small x too")
log = _unary("log", "The natural logarithm of x")
log1p = _unary("log1p", "log(1 + x), which is accurate for small x too")
log2 = _unary("log2", "The logarithm of x to base 2")
log10 = _unary("log10", "The logarithm of x to base 10")
sin = _unary("sin", "The sine of x, which is in radians")
cos = _unary("cos", "The cosine of x, which is in radians")
tan = _unary("tan", "The tangent of x, which is in radians")
sinh = _unary("sinh", "The hyperbolic sine of x")
cosh = _unary("cosh", "The hyperbolic cosine of x")
tanh = _unary("tanh", "The hyperbolic tangent of x")
arcsin = _unary("arcsin", "The inverse sine of x, in radians")
arccos = _unary("arccos", "The inverse cosine of x, in radians")
arctan = _unary("arctan", "The inverse tangent of x, in radians")
arcsinh = _unary("arcsinh", "The inverse hyperbolic sine of x")
arccosh = _unary("arccosh", "The inverse hyperbolic cosine of x")
arctanh = _unary("arctanh", "The inverse hyperbolic tangent of x")


def where(condition: Value, chosen: Value, otherwise: Value) -> Tensor:
    """Chooses between two values, for each element. Both are computed.

    Args:
        condition: A comparison, or a value that counts as true unless it is 0.
        chosen, otherwise: The results where the condition holds, and where it does not.

    Example:
        >>> @mx.elementwise_op
        ... def leaky(x: mx.Tensor):
        ...     return mx.kernel.where(x > 0, x, x / 2)
        >>> nd.leaky(nd.array([-1, 3]))
        [-0.5  3. ]
        <NDArray 2 float32 @cpu(0)>
    """
    branches = (chosen, otherwise)
    kinds = [x.expression.kind for x in branches if isinstance(x, Tensor)]
    kind = next((each for each in kinds if each in INTEGERS), Kind.REAL)
    nodes = (as_expression(x, kind) for x in branches)
    return primitive("where", as_expression(condition, Kind.TRUTH), *nodes)


def square(x: Value) -> Tensor:
    """x times itself.

    Args:
        x: A value in a rule.

    Example:
        >>> @mx.elementwise_op
        ... def squared_error(a: mx.Tensor, b: mx.Tensor):
        ...     return mx.kernel.square(a - b)
        >>> nd.squared_error(nd.array([1, 4]), nd.ones(2))
        [0. 9.]
        <NDArray 2 float32 @cpu(0)>
    """
    return apply("multiply", x, x)


def sign(x: Value) -> Tensor:
    """-1, 0 or 1. As in MXNet, the sign of NaN is 0.

    Args:
        x: A value in a rule.

    Example:
        >>> @mx.update_op
        ... def sign_step(weight: mx.Tensor, grad: mx.Tensor, *, lr: mx.Rate):
        ...     return weight - lr * mx.kernel.sign(grad)
        >>> nd.sign_step(nd.zeros(3), nd.array([-5, 0, 2]), lr=0.5)
        [ 0.5  0.  -0.5]
        <NDArray 3 float32 @cpu(0)>
    """
    return where(x > 0, 1, where(x < 0, -1, 0))


def isnan(x: Value) -> Tensor:
    """Whether x is NaN.

    Args:
        x: A value in a rule.

    Example:
        >>> @mx.elementwise_op
        ... def fill_gaps(x: mx.Tensor):
        ...     return mx.kernel.where(mx.kernel.isnan(x), 0, x)
        >>> nd.fill_gaps(nd.array([1, np.nan]))
        [1. 0.]
        <NDArray 2 float32 @cpu(0)>
    """
    return apply("not_equal", x, x)


def isfinite(x: Value) -> Tensor:
    """Whether x is neither infinite nor NaN.

    Args:
        x: A value in a rule.

    Example:
        >>> @mx.update_op
        ... def careful_step(weight: mx.Tensor, grad: mx.Tensor):
        ...     return mx.kernel.where(mx.kernel.isfinite(grad), weight - grad, weight)
        >>> nd.careful_step(nd.zeros(2), nd.array([1, np.inf]))
        [-1.  0.]
        <NDArray 2 float32 @cpu(0)>
    """
    return abs(x) < math.inf


def maximum(a: Value, b: Value) -> Tensor:
    """The larger of two values, or NaN if either is NaN.

    Args:
        a, b: Values in a rule, or numbers.

    Example:
        >>> @mx.elementwise_op
        ... def hinge(x: mx.Tensor):
        ...     return mx.kernel.maximum(1 - x, 0)
        >>> nd.hinge(nd.array([-1, 3]))
        [2. 0.]
        <NDArray 2 float32 @cpu(0)>
    """
    return where(isnan(a) | (a > b), a, b)


def minimum(a: Value, b: Value) -> Tensor:
    """The smaller of two values, or NaN if either is NaN.

    Args:
        a, b: Values in a rule, or numbers.

    Example:
        >>> @mx.elementwise_op
        ... def capped(x: mx.Tensor, *, cap: float):
        ...     return mx.kernel.minimum(x, cap)
        >>> nd.capped(nd.array([1, 9]), cap=6)
        [1. 6.]
        <NDArray 2 float32 @cpu(0)>
    """
    return where(isnan(a) | (a < b), a, b)


def clip(x: Value, bound: Value) -> Tensor:
    """Limits x to [-bound, bound]. NaN stays NaN.

    Args:
        x: A value in a rule.
        bound: The limit. A negative one means no limit.

    Example:
        >>> @mx.update_op
        ... def clipped_step(weight: mx.Tensor, grad: mx.Tensor, *, bound: mx.Bound = -1):
        ...     return weight - mx.clip(grad, bound)
        >>> nd.clipped_step(nd.zeros(2), nd.array([1, -9]), bound=2)
        [-1.  2.]
        <NDArray 2 float32 @cpu(0)>
    """
    limit = where(bound >= 0, bound, math.inf)
    x = where(x > limit, limit, x)
    return where(x < -limit, -limit, x)


def in_rows(function: str, x: Value) -> Expression:
    """The argument of a reduction along one of the weight's sides."""
    if (node := as_expression(x)).axes > Axes.ELEMENT:
        raise OpregValueError(f"{function} needs the weight's shape, not {node.axes.description}")
    return node


def row_sum(x: Value) -> Tensor:
    """The sum of x over the row that each element is in.

    A row lies along the last axis in an elementwise op, and all but the first in an update rule.

    Args:
        x: A value in a rule.

    Example:
        >>> @mx.update_op
        ... def row_shares(weight: mx.Tensor, grad: mx.Tensor):
        ...     return weight - grad / mx.kernel.row_sum(grad)
        >>> nd.row_shares(nd.ones((2, 2)), nd.array([[1, 3], [2, 2]]))
        [[0.75 0.25]
         [0.5  0.5 ]]
        <NDArray 2x2 float32 @cpu(0)>
    """
    return Tensor(expression("row_sum", in_rows("row_sum", x), level=Level.ROW))


def row_mean(x: Value) -> Tensor:
    """The mean of x over the row that each element is in, as for `row_sum`.

    Args:
        x: A value in a rule.

    Example:
        >>> @mx.update_op
        ... def center_rows(weight: mx.Tensor, grad: mx.Tensor):
        ...     return weight - (grad - mx.kernel.row_mean(grad))
        >>> nd.center_rows(nd.zeros((2, 2)), nd.array([[1, 3], [2, 2]]))
        [[ 1. -1.]
         [ 0.  0.]]
        <NDArray 2x2 float32 @cpu(0)>
    """
    return row_sum(x) / maximum(Tensor(expression("row_width")), 1)


def row_max(x: Value) -> Tensor:
    """The largest x in the row that each element is in, as for `row_sum`; or NaN if any is NaN.

    Args:
        x: A value in a rule.

    Example:
        >>> @mx.elementwise_op
        ... def below_peak(x: mx.Tensor):
        ...     return mx.kernel.row_max(x) - x
        >>> nd.below_peak(nd.array([[1, 3], [5, 4]]))
        [[2. 0.]
         [0. 1.]]
        <NDArray 2x2 float32 @cpu(0)>
    """
    return Tensor(expression("row_max", in_rows("row_max", x), level=Level.ROW))


def addmm(addend: Tensor, x: Tensor, y: Tensor, *, beta: Value = 1, alpha: Value = 1) -> Tensor:
    """`beta * addend + alpha * (x @ y)`, for update rules on matrices.

    Args:
        addend: A matrix with the product's shape.
        x, y: The matrices to multiply.
        beta, alpha: The factors. If both are plain numbers, this is one product, rounded once.

    Example:
        >>> @mx.update_op
        ... def cubed_step(weight: mx.Tensor, grad: mx.Tensor):
        ...     return mx.kernel.addmm(weight, grad @ grad.T, grad, alpha=-1)
        >>> nd.cubed_step(nd.zeros((2, 2)), 2 * nd.eye(2))
        [[-8.  0.]
         [ 0. -8.]]
        <NDArray 2x2 float32 @cpu(0)>
    """
    if isinstance(alpha, Tensor) or isinstance(beta, Tensor):
        return beta * addend + alpha * (x @ y)
    left, right, real = as_expression(x), as_expression(y), tracing_matrices("addmm").real.name
    return Tensor(product(left, right, real, as_expression(addend), alpha, beta))
