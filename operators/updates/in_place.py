"""Ops that change little or nothing of their first input, and so must not copy it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from opreg import Op, on_every_device, register
from opreg.core.errors import OpregError
from opreg.core.params import Params
from opreg.device.context import activated, array_module
from opreg.rules.schema import schema_of
from opreg.runtime.compute import Call, Runner, Step
from opreg.storage import assign, converted

F = TypeVar("F", bound=Callable[..., None])


def in_place_op(**fields: Any) -> Callable[[F], F]:
    """Registers function(xp, target, *others, **params), which gets Dense storage and edits target.

    The edited target is the op's result. It is a copy unless the call names target as `out`.
    """

    def declare(function: F) -> F:
        schema = schema_of(function, skip=1)
        op = Op(
            name=function.__name__,
            doc=schema.doc,
            inputs=schema.inputs,
            params=schema.params,
            compute=on_every_device(lambda call: _InPlaceRunner(call, function)),
            gradient=None,
            **fields,
        )
        register(op)
        return function

    return declare


class _InPlaceRunner(Runner):
    in_place = ((0,),)

    def __init__(self, call: Call, function: Callable[..., None]) -> None:
        super().__init__(call)
        self.function = function

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        (source, *others), (target,) = inputs, outputs
        ctx, keywords = self.call.ctx, dict(params)

        def step() -> None:
            # The function may refuse an index, so a separate out is written only afterwards.
            edited = target if target is source else converted(source, source.spec)
            try:
                with activated(ctx), np.errstate(all="ignore"):
                    self.function(array_module(ctx), edited, *others, **keywords)
            except OpregError as error:
                raise error.within(self.call.op.name) from None
            if edited is not target:
                assign(target, edited)

        return step
