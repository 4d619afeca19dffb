"""Reductions that are wider than a row. A rule is cut into kernels at each of them.

As in NumPy, a sum counts each value once: that of a row's state is not taken for each element.
"""

from opreg.core.errors import OpregTypeError
from opreg.kernel.expression import Axes, expression
from opreg.kernel.functions import in_rows, maximum, sqrt, square
from opreg.kernel.matrices import is_matrix, upright
from opreg.kernel.tracer import Tensor, Value, as_expression, current_tracing, measure

ACROSS_ROWS = ("column_sum", "tensor_sum", "tensor_max")
GLOBAL_SUM = "global_sum"


def _reduced(name: str, x: Value, axes: Axes) -> Tensor:
    current_tracing(name)
    return Tensor(expression(name, upright(as_expression(x)), axes=axes))


def _varies(x: Value, along: Axes) -> bool:
    return as_expression(x).axes & along == along


def _divided(total: Tensor, count: str) -> Tensor:
    return total / maximum(measure(count), 1)


def column_sum(x: Value) -> Tensor:
    """The sum of x down the column that each element is in."""
    node = in_rows("column_sum", x)
    if not _varies(x, Axes.ROW):
        return Tensor(node)
    return _reduced("column_sum", x, Axes.COLUMN)


def column_mean(x: Value) -> Tensor:
    """The mean of x down the column that each element is in."""
    return _divided(column_sum(x), "height") if _varies(x, Axes.ROW) else column_sum(x)


def tensor_sum(x: Value) -> Tensor:
    """The sum of x over the whole parameter."""
    if as_expression(x).axes <= Axes.TENSOR:
        return Tensor(as_expression(x))
    total = _reduced("tensor_sum", x, Axes.TENSOR)
    if is_matrix(as_expression(x)):
        return total
    return _divided(total, "columns" if _varies(x, Axes.ROW) else "height")


def tensor_mean(x: Value) -> Tensor:
    """The mean of x over the whole parameter."""
    if (axes := as_expression(x).axes) <= Axes.TENSOR:
        return Tensor(as_expression(x))
    mean = _divided(_reduced("tensor_sum", x, Axes.TENSOR), "elements")
    if axes is Axes.ROW_PAIRS:
        return _divided(mean * measure("columns"), "height")
    return _divided(mean * measure("height"), "columns") if axes is Axes.COLUMN_PAIRS else mean


def tensor_max(x: Value) -> Tensor:
    """The largest x in the whole parameter; NaN if any is."""
    return _reduced("tensor_max", x, Axes.TENSOR)


def norm(x: Value) -> Tensor:
    """The root of the sum of x's squares over the whole parameter."""
    return sqrt(tensor_sum(square(x)))


def global_sum(x: Value) -> Tensor:
    """The sum of x over all parameters of an optimizer's step. A call of an op has only one."""
    tracing = current_tracing(GLOBAL_SUM)
    tracing.global_sums += 1  # Its number pairs it with the same sum of the other parameters.
    part = tensor_sum(x).expression
    return Tensor(expression(GLOBAL_SUM, part, axes=Axes.GLOBAL, value=tracing.global_sums))


def only_if(condition: Tensor) -> None:
    """Makes an update in place store nothing at all, unless a condition on a whole tensor holds."""
    if condition.expression.axes > Axes.TENSOR:
        raise OpregTypeError("the condition must be one for the whole tensor")
    current_tracing("only_if").condition = condition.expression
