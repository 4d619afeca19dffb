"""Moves the count of steps to the device, with all the numbers that are worked out from it.

A recipe's numbers are traced, as a rule is. Its kernels then compute them from a state, and from a
rate that may be an array, so a launch that is replayed takes the next step and not the same one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from opreg.core.errors import OpregTypeError
from opreg.core.params import Param
from opreg.core.parsers import Float
from opreg.core.record import Input, Op
from opreg.kernel.expression import Axes, Expression, Kind, expression, ordered, replaced
from opreg.kernel.reductions import only_if
from opreg.kernel.tracer import Tensor, Value, as_expression
from opreg.rules.layouts import COUNT, Layout, Width
from opreg.rules.recipes import Keywords
from opreg.rules.update import op_with
from opreg.rules.update_rule import UpdateRule

_RATE = Layout(Input("rate_array", "The learning rate."), Axes.GLOBAL, Width.ANY)
_VETO = Layout(Input("veto", "Unless it is 0, the step is skipped."), Axes.GLOBAL, Width.ANY)


class Formulas(NamedTuple):
    """The traced numbers of a rule. Their leaves go by name, so their values are no part of it."""

    nodes: tuple[tuple[str, Expression], ...]
    constants: tuple[str, ...]
    takes_rate: bool


def _leaf(name: str) -> Expression:
    return expression("named", value=name)


def traced(
    keywords_of: Callable[[Any, Any], Keywords], takes_rate: bool
) -> tuple[Formulas, dict[str, object]]:
    """The formulas in keywords_of(rate, step), and the plain keywords that go with them.

    Constants become keywords too, so a schedule compiles nothing.
    """
    try:
        keywords = keywords_of(*(Tensor(_leaf(each.name)) for each in (_RATE, COUNT)))
    except OpregTypeError as error:
        raise OpregTypeError(
            f"capturable=True computes the numbers of each step on the device, but {error}"
        ) from None
    nodes = {name: as_expression(x) for name, x in keywords.items() if isinstance(x, Tensor)}
    found = (n for n in ordered(nodes.values()) if n.name == "constant" and n.kind is Kind.REAL)
    constants = {f"constant{at}": node for at, node in enumerate(found)}
    lifted = replaced(nodes.values(), {node: _leaf(name) for name, node in constants.items()})
    plain = {name: value for name, value in keywords.items() if name not in nodes}
    formulas = Formulas(tuple(zip(nodes, lifted, strict=True)), tuple(constants), takes_rate)
    return formulas, plain | {name: node.value for name, node in constants.items()}


@functools.cache
def counting(op: Op, formulas: Formulas, vetoed: bool = False) -> Op:
    """Adds the count, any rate and any veto as inputs. The formulas take parameters' places."""
    rule: UpdateRule = op.rule
    added = [COUNT] + [_RATE] * formulas.takes_rate + [_VETO] * vetoed
    computed = dict(formulas.nodes)

    def counted(*given: Any, **params: Any) -> Value | tuple[Value, ...]:
        own = dict(zip((each.name for each in added), given[-len(added) :], strict=True))
        if vetoed:
            only_if(own.pop(_VETO.name) == 0)
        own[COUNT.name] += 1
        own |= {name: params.pop(name) for name in formulas.constants}
        nodes = replaced(computed.values(), {_leaf(name): x.expression for name, x in own.items()})
        params.update(zip(computed, map(Tensor, nodes), strict=True))
        return rule.function(*given[: -len(added)], **params)

    kept = (param for param in rule.params if param.name not in computed)
    changed = dataclasses.replace(
        rule,
        function=counted,
        inputs=(*rule.inputs, *added),
        params=(*kept, *(Param(name, Float(), runtime=True) for name in formulas.constants)),
        keywords=(*(name for name in rule.keywords if name not in computed), *formulas.constants),
    )
    return op_with(changed, op.name, op.doc)
