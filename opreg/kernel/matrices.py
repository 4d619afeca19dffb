"""Transposes and matrix products, as nodes of a rule's trace.

A node's axes say which of the weight's two sides each of its own sides is, so shapes are checked
once for all weights. Nothing is ever transposed in memory: arithmetic on a transpose is done on
the matrix itself, and a product is told which factors to read across.
"""

import functools
from typing import NamedTuple

from opreg.core.errors import OpregValueError
from opreg.kernel.expression import Axes, Expression, expression

STORED, PRODUCT = "stored", "product"
"""A value that is kept in memory, in the dtype that its node's value names; and a product."""
_TRANSPOSE = "transpose"
_SIDES = {
    Axes.ELEMENT: ("rows", "columns"),
    Axes.TRANSPOSED: ("columns", "rows"),
    Axes.ROW_PAIRS: ("rows", "rows"),
    Axes.COLUMN_PAIRS: ("columns", "columns"),
}
_AXES = {sides: axes for axes, sides in _SIDES.items()}


class Product(NamedTuple):
    """The value of a node alpha·left·right + beta·addend, whose arguments are those matrices."""

    dtype: str
    across: tuple[bool, bool]
    """Whether each factor is read transposed."""
    alpha: float
    beta: float


def is_matrix(node: Expression) -> bool:
    return node.axes in _SIDES


def dtype_in_memory(node: Expression) -> str | None:
    """None for a value that kernels compute as they go."""
    dtype: str | None = node.value if node.name == STORED else None
    return node.value.dtype if node.name == PRODUCT else dtype


def upright(node: Expression) -> Expression:
    """The same elements, never with the shape of the weight's transpose."""
    return transposed(node) if node.axes is Axes.TRANSPOSED else node


def transposed(root: Expression) -> Expression:
    @functools.cache
    def flip(node: Expression) -> Expression:
        if node.axes <= Axes.TENSOR:
            return node
        if node.axes is Axes.ELEMENT:
            return expression(_TRANSPOSE, node, kind=node.kind, axes=Axes.TRANSPOSED)
        if not is_matrix(node):
            raise OpregValueError(f".T needs a matrix, not {node.axes.description}")
        if node.name == _TRANSPOSE:
            return node.arguments[0]
        if node.name != PRODUCT:
            return expression(
                node.name, *map(flip, node.arguments), kind=node.kind, value=node.value
            )
        left, right, *addend = node.arguments
        across = not node.value.across[1], not node.value.across[0]
        value = node.value._replace(across=across)
        return expression(PRODUCT, right, left, *map(flip, addend), axes=node.axes, value=value)

    return flip(root)


def stored(node: Expression, dtype: str) -> Expression:
    """The value, rounded to a dtype."""
    if node.axes is Axes.TRANSPOSED:
        return transposed(stored(transposed(node), dtype))
    return node if dtype_in_memory(node) == dtype else expression(STORED, node, value=dtype)


def product(
    left: Expression,
    right: Expression,
    real: str,
    addend: Expression | None = None,
    alpha: float = 1,
    beta: float = 1,
) -> Expression:
    """It is taken in the dtype that all its matrices are stored in, or else in `real`."""
    if not (is_matrix(left) and is_matrix(right)) or _SIDES[left.axes][1] != _SIDES[right.axes][0]:
        raise OpregValueError(
            f"@ cannot multiply {left.axes.description} by {right.axes.description}. A rule must "
            "suit weights of any shape, square or not: write x @ y.T or x.T @ y"
        )
    axes = _AXES[_SIDES[left.axes][0], _SIDES[right.axes][1]]
    if addend and addend.axes is not axes:
        raise OpregValueError(f"addmm cannot add {addend.axes.description} to {axes.description}")
    if axes is Axes.TRANSPOSED:
        factors, addend = (transposed(right), transposed(left)), addend and transposed(addend)
        return transposed(product(factors[0], factors[1], real, addend, alpha, beta))
    matrices = [upright(each) for each in (left, right, addend) if each]
    dtypes = set(map(dtype_in_memory, matrices))
    dtype = (dtypes.pop() if len(dtypes) == 1 else None) or real
    across = left.axes is Axes.TRANSPOSED, right.axes is Axes.TRANSPOSED
    value = Product(dtype, across, float(alpha), float(beta))
    return expression(PRODUCT, *(stored(each, dtype) for each in matrices), axes=axes, value=value)
