"""The family of update ops: a weight, its gradient and some states, under one traced rule."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, overload

from opreg.core.errors import OpregTypeError
from opreg.core.params import Param
from opreg.core.parsers import Bool
from opreg.core.record import Input, Op, WhenGiven
from opreg.core.registry import get_op, register
from opreg.kernel.expression import Axes
from opreg.kernel.tracer import State
from opreg.rules.layouts import Initial, Layout, Width
from opreg.rules.schema import is_number, is_runtime, schema_of, without_none
from opreg.rules.update_rule import GRADIENT, LAZY, WEIGHT, Function, UpdateRule
from opreg.rules.update_runners import DenseUpdate, sparse_update
from opreg.runtime.compute import on_every_device

F = TypeVar("F", bound=Callable[..., Any])

LAZY_PARAM = Param(
    LAZY, Bool(), True, "With a row_sparse gradient, update only the rows that it lists."
)
_DOCS = {
    WEIGHT: "The weight. Pass it as out, too, to update it in place.",
    GRADIENT: "Its gradient.",
}


@overload
def update_op(function: F, /) -> F: ...
@overload
def update_op(
    *,
    name: str | None = None,
    aliases: tuple[str, ...] = (),
    lazy_rows: bool = False,
    outputs: tuple[str, ...] = ("output",),
    replace: bool = False,
    stacked: bool = False,
) -> Callable[[F], F]: ...
def update_op(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    aliases: tuple[str, ...] = (),
    lazy_rows: bool = False,
    outputs: tuple[str, ...] = ("output",),
    replace: bool = False,
    stacked: bool = False,
) -> F | Callable[[F], F]:
    """Registers an optimizer's rule as an op, which becomes one fused kernel.

    The rule takes the weight, its gradient and any states, and returns the new weight. Its
    signature is the op's schema: positional arguments are inputs, those annotated as a kind of
    `State` are written in place, and keyword-only ones are parameters. See
    docs/custom-operators.md.

    Args:
        function: The rule, when the decorator is used without arguments.
        name: The op's name, by default the rule's.
        aliases: Further names for the op.
        lazy_rows: Whether a row_sparse gradient updates only the rows that it lists. A call can
            then turn that off with `lazy_update=False`.
        outputs: The names of the values that the rule returns.
        replace: Whether to replace an op of the same name, rather than raise an error.
        stacked: Whether a row is the last axis of a stack of matrices. Otherwise it is all but the
            first axis.

    Returns:
        The rule itself, so that other rules can call it. Its attribute `op` holds the op.

    Example:
        >>> @mx.update_op(lazy_rows=True)
        ... def heavy_ball(weight: mx.Tensor, grad: mx.Tensor, speed: mx.State, *, lr: mx.Rate):
        ...     speed[...] = 0.9 * speed + grad
        ...     return weight - lr * speed
        >>> weight = nd.ones(2)
        >>> nd.heavy_ball(weight, nd.array([1, 2]), nd.zeros(2), lr=0.25, out=weight)
        [0.75 0.5 ]
        <NDArray 2 float32 @cpu(0)>
    """

    def declare(rule: F) -> F:
        op = record_of(rule, name, lazy_rows=lazy_rows, outputs=outputs, stacked=stacked)
        rule.op = register(dataclasses.replace(op, aliases=aliases), replace=replace)  # type: ignore[attr-defined]
        return rule

    return declare(function) if function else declare


def update_rule(*, lazy_rows: bool = False, stacked: bool = False) -> Callable[[F], F]:
    """As update_op, but the op gets no name in the registry, so no stored graph can rest on it."""

    def declare(rule: F) -> F:
        rule.op = record_of(rule, lazy_rows=lazy_rows, stacked=stacked)  # type: ignore[attr-defined]
        return rule

    return declare


def op_of(rule: object) -> Op:
    """The update op that has this name, or this function as its rule; or the op itself."""
    op = get_op(rule) if isinstance(rule, str) else getattr(rule, "op", rule)
    if not (isinstance(op, Op) and isinstance(op.rule, UpdateRule)):
        raise OpregTypeError(f"expected a rule declared with update_op, not {rule!r:.80}")
    return op


def record_of(
    function: Function,
    name: str | None = None,
    *,
    lazy_rows: bool = False,
    outputs: tuple[str, ...] = ("output",),
    stacked: bool = False,
) -> Op:
    """The op of a rule, not yet registered."""
    schema, name = schema_of(function), name or function.__name__
    *hints, (_, returned) = schema.hints
    inputs = tuple(map(_layout, range(len(hints)), schema.inputs, hints))
    weight = inputs[WEIGHT].input if inputs else None
    if not weight or weight.mutated or weight.when or any(i.variadic for i in schema.inputs):
        raise OpregTypeError(
            f"{name}: a rule takes fixed inputs, the first being the weight, a Tensor"
        )
    own = tuple(
        dataclasses.replace(param, runtime=is_runtime(param), accepts_array=is_number(param))
        for param in schema.params
    )
    flags = tuple(
        Param(when.flag, Bool(), False, f"Whether there is {each.name}. Giving it implies that.")
        for each in inputs
        if isinstance(when := each.input.when, WhenGiven)
    )
    result = next((extra for extra in returned if isinstance(extra, Layout)), Layout())
    params, keywords = own + (LAZY_PARAM,) * lazy_rows + flags, tuple(param.name for param in own)
    rule = UpdateRule(
        function, inputs, tuple(map(result.named, outputs)), params, keywords, stacked
    )
    return op_with(rule, name, schema.doc)


def _layout(position: int, item: Input, hint: tuple[Any, list[Any]]) -> Layout:
    """An input's layout, from its class and from any Layout or Initial among its annotations."""
    (kind, extras), doc, when = hint, item.doc, item.when
    if inner := without_none(kind):
        kind, doc, extras = inner[0], doc or inner[1], extras + inner[2]
        when = when or WhenGiven(f"with_{item.name}")
    is_state = isinstance(kind, type) and issubclass(kind, State)
    axes = kind._axes if is_state else Axes.ELEMENT
    layout = Layout(axes=axes, dtype=Width.ANY if axes <= Axes.TENSOR else Width.SAME)
    for extra in reversed(extras):
        if isinstance(extra, Layout):
            layout = extra
        elif isinstance(extra, Initial):
            layout = dataclasses.replace(layout, initial=extra.value)
    doc = doc or ("A state of the optimizer." if is_state else _DOCS.get(position, ""))
    item = dataclasses.replace(item, mutated=is_state, doc=doc, when=when)
    return dataclasses.replace(layout, input=item)


def op_with(rule: UpdateRule, name: str, doc: str) -> Op:
    """The op that runs a rule."""
    return Op(
        name=name,
        doc=doc,
        inputs=tuple(each.input for each in rule.inputs),
        params=rule.params,
        outputs=tuple(each.name for each in rule.outputs),
        infer_shape=rule.infer_shape,
        infer_type=rule.infer_type,
        infer_storage=rule.infer_storage,
        compute=on_every_device(DenseUpdate, sparse_update),
        gradient=None,
        rule=rule,
    )
