"""The family of update ops: a weight, its gradient and some states, under one traced rule."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, overload

from opreg.core.errors import OpregTypeError
from opreg.core.params import Param
from opreg.core.parsers import Bool, Float, Int
from opreg.core.record import Input, Op
from opreg.core.registry import register
from opreg.kernel.tracer import RowState, State, Tensor
from opreg.rules.schema import is_number, schema_of
from opreg.rules.update_rule import GRADIENT, LAZY, SCALE, SEED, WEIGHT, UpdateRule
from opreg.rules.update_runners import DenseUpdate, sparse_update
from opreg.runtime.compute import on_every_device

F = TypeVar("F", bound=Callable[..., Any])

_LAZY = Param(LAZY, Bool(), True, "With a row_sparse gradient, update only the rows that it lists.")
_SEED = Param(SEED, Int(0, 2**32 - 1), 0, "Seeds the rounding; vary it each step.", runtime=True)
_SCALE = Param(SCALE, Float(), 1.0, "Multiplies the gradient before all else.", runtime=True)
_MASTER = Input("weight32", "A float32 copy of the weight, which the rule reads.", mutated=True)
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
) -> F | Callable[[F], F]:
    """Registers rule(weight, grad, *states, *, **params), which returns the new weight, as an op.

    The signature is the schema: positional arguments are inputs, those annotated as State or
    RowState are mutated, and keyword-only ones are parameters. With lazy_rows, a row_sparse
    gradient updates only the rows it lists, unless the call says lazy_update=False.
    The rule itself is returned, so that other rules can call it. It also has the op, as `.op`.
    """

    def declare(rule: F) -> F:
        op = _record(rule, name or rule.__name__, aliases, lazy_rows, outputs)
        rule.op = register(op, replace=replace)  # type: ignore[attr-defined]
        return rule

    return declare(function) if function else declare


def _record(
    function: Callable[..., Any],
    name: str,
    aliases: tuple[str, ...],
    lazy_rows: bool,
    outputs: tuple[str, ...],
) -> Op:
    schema = schema_of(function)
    classes = tuple(kind if kind in (State, RowState) else Tensor for kind in schema.classes)
    if not classes or classes[WEIGHT] is not Tensor or any(i.variadic for i in schema.inputs):
        raise OpregTypeError(
            f"{name}: a rule takes fixed inputs, the first being the weight, a Tensor"
        )
    inputs = tuple(
        dataclasses.replace(
            item,
            mutated=kind is not Tensor,
            doc=item.doc or (_DOCS.get(at, "") if kind is Tensor else "A state of the optimizer."),
        )
        for at, (item, kind) in enumerate(zip(schema.inputs, classes, strict=True))
    )
    params = tuple(
        dataclasses.replace(param, runtime=is_number(param), accepts_array=is_number(param))
        for param in schema.params
    )
    rule = UpdateRule(
        function,
        names=tuple(item.name for item in inputs),
        classes=classes,
        keywords=tuple(param.name for param in params),
        numbers=tuple(param.name for param in params if param.runtime),
        outputs=len(outputs),
    )
    return Op(
        name=name,
        doc=schema.doc,
        aliases=aliases,
        inputs=inputs,
        params=(*params, _LAZY) if lazy_rows else params,
        outputs=outputs,
        compute=on_every_device(DenseUpdate, sparse_update),
        gradient=None,
        **_fields_of(rule),
    )


def _fields_of(rule: UpdateRule) -> dict[str, Any]:
    inference = ("infer_shape", "infer_type", "infer_storage")
    return {"rule": rule, **{field: getattr(rule, field) for field in inference}}


def variant_of(
    op: Op,
    name: str,
    *,
    master: bool = False,
    following: bool = False,
    mixed: bool = False,
    stochastic: bool = False,
    scaled: bool = False,
) -> Op:
    """An unregistered op with the rule of an update op, at other precisions.

    master adds the input weight32 and makes the states float32; with following, weight32 counts
    only where it still rounds to the 16-bit weight. mixed lets each state be float32 or 16-bit,
    whatever the weight is. stochastic adds the parameter seed, for 16-bit stores. scaled adds
    gradient_scale, as the last parameter.
    """
    base: UpdateRule = op.rule
    rule = dataclasses.replace(
        base,
        names=base.names + (_MASTER.name,) * master,
        classes=base.classes + (State,) * master,
        numbers=base.numbers + (SEED,) * stochastic + (SCALE,) * scaled,
        master=master,
        mixed=mixed,
        stochastic=stochastic,
        scaled=scaled,
        following=following,
    )
    inputs = op.inputs + (_MASTER,) * master
    params = op.params + (_SEED,) * stochastic + (_SCALE,) * scaled
    return dataclasses.replace(
        op, name=name, aliases=(), inputs=inputs, params=params, **_fields_of(rule)
    )
