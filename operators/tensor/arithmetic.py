"""Elementwise arithmetic."""

from opreg import Tensor, elementwise_op, per_input


@elementwise_op(gradient=per_input(lambda f, grad: grad, lambda f, grad: grad))
def elemwise_add(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Adds two arrays of one shape."""
    return lhs + rhs
