"""The one path from an op and its operands to a compute function. Both fronts use it."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from opreg.core.dtypes import FLOAT32
from opreg.core.errors import (
    OpregError,
    OpregRuntimeError,
    OpregTypeError,
    OpregValueError,
    StorageFallbackWarning,
    listed,
    placed,
    warn,
)
from opreg.core.inference import SHAPE, TYPE, is_known, refine
from opreg.core.params import Params
from opreg.core.record import Input, Op
from opreg.device.context import CPU, Context, current_context
from opreg.device.memory import note_writes
from opreg.kernel.backends import overriding_backend
from opreg.runtime.compute import Call, Runner, Step
from opreg.runtime.staging import REQUESTS, is_direct, staged
from opreg.runtime.totals import Part
from opreg.storage import Spec, Storage, empty, spec_of

MAX_PLANS = 1024  # per op, so that ever-changing shapes do not leak
_owner_of = operator.attrgetter("owner")


class Plan:
    """The result of inference and dispatch for one kind of call, ready to run many times."""

    def __init__(self, call: Call, runner: Runner, densified: Sequence[int]) -> None:
        self.call, self.runner, self.densified = call, runner, densified
        self.outputs = list(call.outputs)
        self.visible = call.op.visible_count(call.params)
        self.mutated = [at for at, item in enumerate(call.declared) if item.mutated]
        self.read = [at for at, item in enumerate(call.declared) if not item.shape_only]
        self.warning = runner.warning
        if densified:
            sparse = ", ".join(call.declared[at].name for at in densified)
            self.warning = f"{call.op.name} has no sparse kernel for this call: {sparse} made dense"

    def prepare(
        self,
        params: Params,
        inputs: Sequence[Storage],
        outputs: Sequence[Storage],
        request: str = "write",
    ) -> Step:
        """Makes every remaining check, and returns the step that does the work."""
        if self.warning:
            warn(self.warning, StorageFallbackWarning)
        if request == "write" and is_direct(self, inputs, outputs):
            return self.runner.prepare(params, inputs, outputs)

        def rounds_of(sources: Sequence[Storage], targets: Sequence[Storage]) -> list[Step]:
            return [self.runner.prepare(params, sources, targets)]

        with placed(self.call.op.name):
            self._check_outputs(outputs, request)
            return staged(self, inputs, outputs, request, rounds_of, early=False)[0]

    def rounds(
        self, params: Params, inputs: Sequence[Storage], outputs: Sequence[Storage], part: Part
    ) -> Sequence[Step]:
        """As prepare, for an update that is part of a joint step."""
        if self.warning:
            warn(self.warning, StorageFallbackWarning)
        rounds_of = functools.partial(self.runner.rounds, params, part=part)
        if is_direct(self, inputs, outputs):
            return rounds_of(inputs, outputs)
        with placed(self.call.op.name):
            return staged(
                self, inputs, outputs, "write", rounds_of, early=True, scratch=part.totals.scratch
            )

    def run(
        self,
        params: Params,
        inputs: Sequence[Storage],
        outputs: Sequence[Storage] | None = None,
        request: str = "write",
    ) -> Sequence[Storage]:
        """Runs one call, into outputs or into fresh storage."""
        if outputs is not None:
            self.prepare(params, inputs, outputs, request)()
            note_writes(
                [each.memory for each in self.written(inputs, () if request == "null" else outputs)]
            )
        elif self.warning or self.mutated or None in map(_owner_of, inputs):
            outputs = [empty(spec) for spec in self.outputs]
            self.prepare(params, inputs, outputs)()
            note_writes([inputs[at].memory for at in self.mutated])
        else:
            outputs = self.runner.produce(params, inputs)
        return outputs

    def written(self, inputs: Sequence[Storage], outputs: Sequence[Storage]) -> list[Storage]:
        """These outputs, and the call's states."""
        return [*outputs, *[inputs[at] for at in self.mutated]]

    def _check_outputs(self, outputs: Sequence[Storage], request: str) -> None:
        if request not in REQUESTS:
            raise OpregValueError(f"req must be one of {', '.join(REQUESTS)}, not {request!r}")
        if len(outputs) != len(self.outputs):
            raise OpregValueError(f"there are {self.visible} outputs, and out must match them")
        for storage, spec in zip(outputs, self.outputs, strict=True):
            for field, noun in (("shape", "shape"), ("dtype", "dtype"), ("ctx", "device")):
                given, wanted = getattr(storage.spec, field), getattr(spec, field)
                if given != wanted:
                    error = OpregTypeError if field == "dtype" else OpregValueError
                    raise error(f"out has {noun} {given}, but the result has {wanted}")


def plan_for(op: Op, params: Params, inputs: Sequence[Spec], ctx: Context | None = None) -> Plan:
    """The plan for op on such inputs. ctx places an op whose inputs do not."""
    key: tuple[object, ...] = (
        params.static,
        ctx or current_context(),
        overriding_backend(),
        *inputs,
    )
    if op.storage_by_value:
        key += (op.infer_storage(params, [spec.stype for spec in inputs]) is None,)
    plan: Plan | None = op.plans.get(key)
    if plan is None:
        if len(op.plans) >= MAX_PLANS:
            op.plans.clear()
        plan = op.plans[key] = _make_plan(op, params, inputs, ctx or current_context())
    return plan


def _make_plan(op: Op, params: Params, inputs: Sequence[Spec], default: Context) -> Plan:
    declared = op.inputs_for(params)
    if len(inputs) != len(declared):
        names = listed([item.name for item in declared])
        raise OpregTypeError(
            f"{op.name}: takes {len(declared)} arrays ({names}), not {len(inputs)}"
        )
    ctx = place(op, declared, [spec.ctx for spec in inputs], default)
    unknown: list[Any] = [None] * len(op.outputs_for(params))
    _, shapes = refine(SHAPE, op, params, [spec.shape for spec in inputs], unknown)
    _, dtypes = refine(TYPE, op, params, [spec.dtype for spec in inputs], unknown)
    if not all(map(is_known, shapes)):
        raise OpregValueError(f"{op.name}: the shape of the output cannot be inferred")

    stypes = op.infer_storage(params, [spec.stype for spec in inputs])
    if any(s == "csr" and len(shape) != 2 for s, shape in zip(stypes or (), shapes, strict=False)):
        stypes = None  # The rule sees no shapes, and only a matrix can be csr.
    storage = "dense" if stypes is None else "sparse"
    densified = [
        at
        for at, spec in enumerate(inputs)
        if stypes is None and spec.stype != "default" and not declared[at].shape_only
    ]
    compute = op.compute.get((ctx.device_type, storage))
    if compute is None:
        raise OpregRuntimeError(f"{op.name}: there is no {storage} compute function for {ctx}")
    try:
        seen = [s.but(stype="default") if at in densified else s for at, s in enumerate(inputs)]
        outputs = [
            spec_of(
                shape, FLOAT32 if dtype is None else dtype, stypes[at] if stypes else "default", ctx
            )
            for at, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
        ]
        call = Call(op, params, declared, seen, outputs, ctx)
        return Plan(call, compute(call), densified)
    except OpregError as error:
        raise error.within(op.name) from None


def place(
    op: Op, declared: Sequence[Input], devices: Sequence[Context], default: Context
) -> Context:
    """The device that a call runs on: that of its inputs, apart from those kept on the CPU."""
    first: tuple[str, Context] | None = None
    for item, ctx in zip(declared, devices, strict=True):
        if item.on_cpu:
            if ctx is not CPU:
                raise OpregValueError(f"{op.name}: {item.name} must be on {CPU}, not {ctx}")
        elif first is None:
            first = item.name, ctx
        elif ctx != first[1]:
            raise OpregValueError(
                f"{op.name}: {item.name} is on {ctx}, but {first[0]} is on {first[1]}"
            )
    return first[1] if first else default
