"""How far an optimizer's rule looks beyond the row that it updates."""

from nd.update.method import Setup
from opreg.core.dtypes import FLOAT32, widened
from opreg.device.context import CPU
from opreg.kernel.expression import Axes, Expression, ordered
from opreg.kernel.matrices import PRODUCT
from opreg.storage import Spec, spec_of


def counts_rows(setup: Setup, weight: Spec) -> bool:
    """Whether the step depends on how many rows the weight has, as a mean over them does."""
    return any(
        node.name == "size" and node.value not in (1, "columns") for node in _nodes(setup, weight)
    )


def mixes_rows(setup: Setup, weight: Spec) -> bool:
    """Whether one row's step depends on other rows, as it does on the weight's norm."""
    return counts_rows(setup, weight) or any(
        not _by_row(node) and any(map(_by_row, node.arguments)) for node in _nodes(setup, weight)
    )


def is_elementwise(setup: Setup) -> bool:
    """Whether it would give the same on a flat piece of a weight."""
    weight = spec_of((2, 2), FLOAT32, "default", CPU)
    return not any(
        node.name in ("size", "row_width", PRODUCT)
        or any(
            each.axes is Axes.ELEMENT and node.axes is not Axes.ELEMENT for each in node.arguments
        )
        for node in _nodes(setup, weight)
    )


def _by_row(node: Expression) -> bool:
    return node.axes in (Axes.ROW, Axes.ELEMENT)


def _nodes(setup: Setup, weight: Spec) -> list[Expression]:
    op, recipe = setup.recipe.op, setup.recipe
    params = op.parse(recipe.keywords(1) | recipe.flags(weight.shape))
    dtypes = [widened(weight.dtype)] * len(op.rule.present(params))
    return ordered(
        value for _, value in op.rule.trace(op.name, params, dtypes, weight.shape).stores
    )
