"""The derivative of each primitive, and from those the gradient of a traced formula."""

import math
from collections.abc import Callable, Sequence

from opreg.kernel.expression import (
    ROW_REDUCTIONS,
    Expression,
    Kind,
    Level,
    expression,
    ordered,
    replaced,
)
from opreg.kernel.functions import (
    cos,
    cosh,
    exp,
    isnan,
    log,
    row_sum,
    sign,
    sin,
    sinh,
    sqrt,
    trunc,
    where,
)
from opreg.kernel.tracer import Tensor, Value, as_expression

_Partials = tuple[Callable[..., Value] | None, ...]
"""For each argument, a function (gradient, result, *arguments) that gives its share; or None."""

_ROUTES: dict[str, _Partials] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "subtract": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "negative": (lambda g, y, x: -g,),
    "where": (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
    "floor": (None,),
    "ceil": (None,),
    "trunc": (None,),
    "row_sum": (lambda g, y, x: g,),
}
"""These only pass the gradient on."""

_SLOPES: dict[str, _Partials] = {
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "power": (
        lambda g, y, a, b: g * where(b == 0, 0, b * a ** (b - 1)),
        lambda g, y, a, b: g * where(y == 0, 0, y * log(a)),
    ),
    "fmod": (lambda g, y, a, b: g, lambda g, y, a, b: -g * trunc(a / b)),
    "abs": (lambda g, y, x: g * sign(x),),
    "sqrt": (lambda g, y, x: g * (0.5 / y),),
    "cbrt": (lambda g, y, x: g / (3 * y * y),),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * exp(x),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "log2": (lambda g, y, x: g / (math.log(2) * x),),
    "log10": (lambda g, y, x: g / (math.log(10) * x),),
    "sin": (lambda g, y, x: g * cos(x),),
    "cos": (lambda g, y, x: -g * sin(x),),
    "tan": (lambda g, y, x: g * (1 + y * y),),
    "arcsin": (lambda g, y, x: g / sqrt(1 - x * x),),
    "arccos": (lambda g, y, x: -g / sqrt(1 - x * x),),
    "arctan": (lambda g, y, x: g / (1 + x * x),),
    "sinh": (lambda g, y, x: g * cosh(x),),
    "cosh": (lambda g, y, x: g * sinh(x),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "arcsinh": (lambda g, y, x: g / sqrt(x * x + 1),),
    "arccosh": (lambda g, y, x: g / sqrt(x * x - 1),),
    "arctanh": (lambda g, y, x: g / (1 - x * x),),
    "erf": (lambda g, y, x: g * exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "row_max": (lambda g, y, x: where(x == y, g / row_sum(x == y), 0),),  # Ties share it.
}
DERIVATIVES = _ROUTES | _SLOPES


def gradient_of(
    formula: Callable[[Sequence[Tensor]], Value], inputs: Sequence[Tensor], by: int, head: Tensor
) -> Tensor:
    """The gradient of one of a formula's inputs, given that of its result.

    There is a value for each element of the result. For an input that is broadcast, sum them.
    """
    # The true inputs may be one node, or be the same throughout a row.
    leaves = [expression("input", level=Level.ELEMENT, value=at) for at in range(len(inputs) + 1)]
    root = as_expression(formula([Tensor(leaf) for leaf in leaves[:-1]]))
    gradient = _backpropagated(root, leaves[by], Tensor(leaves[-1]))
    given = {leaf: x.expression for leaf, x in zip(leaves, [*inputs, head], strict=True)}
    return Tensor(replaced([as_expression(gradient)], given)[0])


def _backpropagated(root: Expression, leaf: Expression, head: Tensor) -> Value:
    """A node with one value for each row gets the total of its row's gradients."""
    nodes, varying = ordered([root]), {leaf}
    for node in nodes:
        if node.kind is Kind.REAL and not varying.isdisjoint(node.arguments):
            varying.add(node)
    totals: dict[Expression, Value] = {root: row_sum(head) if root.level is Level.ROW else head}
    for node in reversed(nodes):
        if node is leaf or node not in totals or node not in varying:
            continue
        per_element = node.level is Level.ELEMENT or node.name in ROW_REDUCTIONS
        for argument, partial in zip(node.arguments, DERIVATIVES[node.name], strict=True):
            if partial and argument in varying:
                share = _share(node, partial, totals[node])
                if per_element and argument.level is Level.ROW:
                    share = row_sum(share)
                totals[argument] = totals[argument] + share if argument in totals else share
    return totals.get(leaf, 0.0)


def _share(node: Expression, partial: Callable[..., Value], gradient: Value) -> Value:
    """A zero gradient stays zero beside a slope that is infinite or NaN.

    Such slopes come from the branch of a `where` that was not chosen, and from an exp that has
    overflowed in a denominator. Only NaNs are replaced, so the result can be differentiated again.
    """
    share = partial(gradient, Tensor(node), *map(Tensor, node.arguments))
    if node.name in _ROUTES:
        return share
    return where(isnan(share) & (gradient == 0), 0, share)
