"""The op that turns an iteration counter into a learning rate."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from operators.schedules.policies import ARGUMENTS, LENGTHS, NUMBERED, PIECE, POLICY, Schedule
from operators.schedules.rates import one_element
from opreg import Input, Op, Param, on_every_device, parsers, register
from opreg.core.dtypes import FLOAT32, INT64
from opreg.core.errors import OpregError, OpregValueError
from opreg.core.inference import Shapes, common_shape
from opreg.core.params import REQUIRED, Params
from opreg.device.context import activated
from opreg.device.gpus import refuse_capture
from opreg.runtime.compute import Call, Runner, Step

_LARGEST = float(np.finfo(FLOAT32).max)


def _arguments() -> dict[str, Param]:
    """Each policy has its own ranges and defaults, so here an argument only has a type."""
    uses: dict[str, list[tuple[str, Param]]] = {}
    for policy, params in {**ARGUMENTS, "composite": (LENGTHS,)}.items():
        for param in params:
            uses.setdefault(param.name, []).append((policy, param))
    found = {}
    for name, users in uses.items():
        first = users[0][1]
        parser = parsers.Float() if isinstance(first.parser, parsers.Float) else first.parser
        parser = parsers.Int() if isinstance(parser, parsers.Int) else parser
        terms = ", ".join(
            f"{policy} ({'required' if param.default is REQUIRED else param.default})"
            for policy, param in users
        )
        found[name] = Param(name, parsers.Optional(parser), None, f"{first.doc} For {terms}.")
    return found


_ARGUMENTS = _arguments()
_ITERATIONS = Param(
    "iterations",
    parsers.Optional(parsers.Int(0)),
    None,
    "The counter, as an integer.",
    runtime=True,
)
_NUMBERED = {param.name: param for param in PIECE} | _ARGUMENTS


def _find_param(name: str) -> Param | None:
    match = NUMBERED.fullmatch(name)
    return replace(_NUMBERED[match[2]], name=name) if match and match[2] in _NUMBERED else None


def _schedule(params: Params) -> Schedule:
    own = "base_lr", "iterations"
    schedule = Schedule(**{name: value for name, value in params.items() if name not in own})
    schedule(0, params.base_lr)  # refuses a base that the policy cannot use
    return schedule


def _check(params: Params) -> None:
    _schedule(params)


def _infer_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    shape = one_element(common_shape([*inputs, *outputs]))
    return [shape] * len(inputs), [shape]


class _Rate(Runner):
    description = "computed on the host"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.schedule = _schedule(call.params)

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        counter = inputs[0].array if inputs else np.array(params.iterations)
        out, base_lr = outputs[0].array, params.base_lr

        def step() -> None:
            try:
                refuse_capture("the rate is computed on the host, and would stay as it is now")
                rate = self.schedule(counter.item(), base_lr)
                if abs(rate) > _LARGEST:
                    raise OpregValueError(f"the rate {rate:g} is too large for float32")
            except OpregError as error:
                raise error.within(self.call.op.name) from None
            # fill passes the number as a kernel argument. A copy would make the host wait.
            with activated(self.call.ctx):
                out.fill(rate)

        return step


register(
    Op(
        name="learning_rate",
        aliases=("LearningRate",),
        doc="""The rate base_lr*f(iteration), as one float32 that any update op takes as its lr.

The policy chooses f, and refuses the arguments of other policies. Piece i of a composite takes
sub_policy_{i}_policy, sub_policy_{i}_lr_scale and its own arguments behind the same prefix.""",
        inputs=(
            Input(
                "iteration",
                "One int64, from 0. It stays on the CPU.",
                on_cpu=True,
                when=lambda params: params.iterations is None,
                or_number="iterations",
            ),
        ),
        params=(
            Param("base_lr", parsers.Float(finite=True), doc="The base rate, of either sign."),
            POLICY,
            *_ARGUMENTS.values(),
            _ITERATIONS,
        ),
        find_param=_find_param,
        check=_check,
        infer_shape=_infer_shape,
        infer_type=lambda params, inputs, outputs: ([INT64] * len(inputs), [FLOAT32]),
        compute=on_every_device(_Rate),
        gradient=None,
    )
)
