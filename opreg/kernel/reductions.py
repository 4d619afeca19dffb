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
    """The sum of x down the column that each element is in.

    Args:
        x: A value in an update rule.

    Example:
        >>> @mx.update_op
        ... def column_shares(weight: mx.Tensor, grad: mx.Tensor):
        ...     return weight - grad / mx.kernel.column_sum(grad)
        >>> nd.column_shares(nd.ones((2, 2)), nd.array([[1, 2], [3, 2]]))
        [[0.75 0.5 ]
         [0.25 0.5 ]]
        <NDArray 2x2 float32 @cpu(0)>
    """
    node = in_rows("column_sum", x)
    if not _varies(x, Axes.ROW):
        return Tensor(node)
    return _reduced("column_sum", x, Axes.COLUMN)


def column_mean(x: Value) -> Tensor:
    """The mean of x down the column that each element is in.

    Args:
        x: A value in an update rule.

    Example:
        >>> @mx.update_op
        ... def center_columns(weight: mx.Tensor, grad: mx.Tensor):
        ...     return weight - (grad - mx.kernel.column_mean(grad))
        >>> nd.center_columns(nd.zeros((2, 2)), nd.array([[1, 2], [3, 2]]))
        [[ 1.  0.]
         [-1.  0.]]
        <NDArray 2x2 float32 @cpu(0)>
    """
    return _divided(column_sum(x), "height") if _varies(x, Axes.ROW) else column_sum(x)


def tensor_sum(x: Value) -> Tensor:
    """The sum of x over the whole parameter.

    Args:
        x: A value in an update rule. As in NumPy, each value counts once, so that of a row's state
            is not counted for every element of the row.

    Example:
        >>> @mx.update_op
        ... def shares(weight: mx.Tensor, grad: mx.Tensor):
        ...     return weight - grad / mx.kernel.tensor_sum(abs(grad))
        >>> nd.shares(nd.zeros(2), nd.array([1, -3]))
        [-0.25  0.75]
        <NDArray 2 float32 @cpu(0)>
    """
    if as_expression(x).axes <= Axes.TENSOR:
        return Tensor(as_expression(x))
    total = _reduced("tensor_sum", x, Axes.TENSOR)
    if is_matrix(as_expression(x)):
        return total
    return _divided(total, "columns" if _varies(x, Axes.ROW) else "height")


def tensor_mean(x: Value) -> Tensor:
    """The mean of x over the whole parameter.

    Args:
        x: A value in an update rule.

    Example:
        >>> @mx.update_op
        ... def scaled_sign(weight: mx.Tensor, grad: mx.Tensor):
        ...     return weight - mx.kernel.tensor_mean(abs(grad)) * mx.kernel.sign(grad)
        >>> nd.scaled_sign(nd.zeros(2), nd.array([1, -3]))
        [-2.  2.]
        <NDArray 2 float32 @cpu(0)>
    """
    if (axes := as_expression(x).axes) <= Axes.TENSOR:
        return Tensor(as_expression(x))
    mean = _divided(_reduced("tensor_sum", x, Axes.TENSOR), "elements")
    if axes is Axes.ROW_PAIRS:
        return _divided(mean * measure("columns"), "height")
    return _divided(mean * measure("height"), "columns") if axes is Axes.COLUMN_PAIRS else mean


def tensor_max(x: Value) -> Tensor:
    """The largest x in the whole parameter, or NaN if any is NaN.

    Args:
        x: A value in an update rule.

    Example:
        >>> @mx.update_op
        ... def bounded_step(weight: mx.Tensor, grad: mx.Tensor):
        ...     return weight - grad / mx.kernel.tensor_max(abs(grad))
        >>> nd.bounded_step(nd.zeros(2), nd.array([1, -4]))
        [-0.25  1.  ]
        <NDArray 2 float32 @cpu(0)>
    """
    return _reduced("tensor_max", x, Axes.TENSOR)


def norm(x: Value) -> Tensor:
    """The Euclidean norm of x over the whole parameter: the root of the sum of its squares.

    Args:
        x: A value in an update rule.

    Example:
        >>> @mx.update_op
        ... def unit_step(weight: mx.Tensor, grad: mx.Tensor):
        ...     return weight - grad / mx.kernel.norm(grad)
        >>> nd.unit_step(nd.zeros(2), nd.array([3, 4]))
        [-0.6 -0.8]
        <NDArray 2 float32 @cpu(0)>
    """
    return sqrt(tensor_sum(square(x)))


def global_sum(x: Value) -> Tensor:
    """The sum of x over all parameters of an optimizer's step.

    When the rule is called as an op, there is only one parameter, and this is `tensor_sum`.

    Args:
        x: A value in an update rule.

    Example:
        >>> @mx.update_op
        ... def global_shares(weight: mx.Tensor, grad: mx.Tensor):
        ...     return weight - grad / mx.kernel.global_sum(abs(grad))
        >>> a, b = nd.zeros(1), nd.zeros(1)
        >>> a.grad, b.grad = nd.array([1]), nd.array([3])
        >>> nd.optim.from_rule(global_shares)([a, b]).step()
        >>> nd.concatenate([a, b])
        [-0.25 -0.75]
        <NDArray 2 float32 @cpu(0)>
    """
    tracing = current_tracing(GLOBAL_SUM)
    tracing.global_sums += 1  # Its number pairs it with the same sum of the other parameters.
    part = tensor_sum(x).expression
    return Tensor(expression(GLOBAL_SUM, part, axes=Axes.GLOBAL, value=tracing.global_sums))


def only_if(condition: Tensor) -> None:
    """Makes an update in place store nothing at all, unless a condition on a whole tensor holds."""
    if condition.expression.axes > Axes.TENSOR:
        raise OpregTypeError("the condition must be one for the whole tensor")
    tracing = current_tracing("only_if")
    earlier = tracing.condition
    tracing.condition = (condition if earlier is None else Tensor(earlier) & condition).expression
