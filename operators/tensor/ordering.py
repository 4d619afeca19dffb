"""Ops that keep a value as it is, by which a graph orders its in-place writes."""

from collections.abc import Sequence
from typing import Any

from opreg import Input, Op, on_every_device, per_input, register
from opreg.core.params import Params
from opreg.runtime.compute import Runner, Step, Steps
from opreg.storage import assign


class _CopyRunner(Runner):
    in_place = ((0,),)
    description = "copy"

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        return Steps() if outputs[0] is inputs[0] else lambda: assign(outputs[0], inputs[0])


def _like_the_first(params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    return inputs, inputs[:1]


def _copy_op(name: str, doc: str, *others: Input) -> Op:
    op = Op(
        name=name,
        doc=doc,
        inputs=(Input("data", "The value to keep."), *others),
        infer_shape=_like_the_first,
        infer_type=_like_the_first,
        infer_storage=lambda params, stypes: stypes[:1],
        compute=on_every_device(_CopyRunner, _CopyRunner),
        gradient=per_input(lambda forward, grad: grad),
    )
    return register(op)


SNAPSHOT = _copy_op("_snapshot", "A copy in the same storage type.")
AFTER = _copy_op(
    "_after",
    "data as it is once event has been computed.",
    Input("event", "The result of an op that mutates data.", shape_only=True),
)
