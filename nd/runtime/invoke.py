"""Calls an op on arrays."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from nd.arrays.handle import Handle, wrap
from nd.runtime import tape
from nd.runtime.calls import Resolver, borrowed, is_foreign
from nd.runtime.repeats import note_call, serial_of
from nd.runtime.tape import mode
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.params import MODE
from opreg.core.record import Op
from opreg.core.registry import get_op
from opreg.device.memory import note_writes
from opreg.kernel.program import Launch
from opreg.runtime.compute import Steps
from opreg.runtime.dispatch import Plan
from opreg.storage import empty
from opreg.tools.reference import dress, signature_of

EXTRAS = ("out", "req", "ctx")
"""The keywords that this front adds to every op."""

_storage_of = operator.attrgetter("_storage")


@functools.cache
def function_of(op: Op) -> Callable[..., Any]:
    """The op as a function on arrays."""
    resolver, takes_mode = Resolver(op), MODE in op.params_by_name

    def function(*args: Any, out: Any = None, **keywords: Any) -> Any:
        if takes_mode:
            keywords.setdefault(MODE, mode.training)
        if out is None:
            return _produce(resolver, args, keywords)
        # The path of a small update is written out here, because each further call would show.
        try:
            last = out._repeat
            same = last and last.op is op and last.out is out._storage
            same = same and last.serials == [*map(serial_of, args)]
        except AttributeError:
            same = False
        if same and len(keywords) == len(known := last.keywords) and not mode.recording:
            for name, value in keywords.items():
                if value is not known.get(name, known) and not last.numbers.take(name, value):
                    break
            else:
                last.run()
                return out
        _write(resolver, args, keywords, out)
        return out

    return dress(function, op, "nd.op", signature_of(op, EXTRAS, inputs_required=True))


def call(name: str, /, *args: Any, **keywords: Any) -> Any:
    """Calls the op with this name."""
    return function_of(get_op(name))(*args, **keywords)


def _produce(resolver: Resolver, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if keywords.pop("req", None) not in (None, "write"):
        raise OpregValueError(f"{resolver.op.name}: a req other than 'write' needs out")
    params, plan, arrays = resolver.resolve(args, keywords)
    entries = _taped(plan, arrays) if mode.recording or mode.differentiating else None
    results = [*map(wrap, plan.run(params, [*map(_storage_of, arrays)]))]
    if entries:
        tape.record_call(resolver.op, params, entries, results)
    return results[0] if plan.visible == 1 else results[: plan.visible]


def _write(resolver: Resolver, args: Sequence[Any], keywords: dict[str, Any], out: Any) -> None:
    outs = out if isinstance(out, list | tuple) and out else [out]
    last = getattr(outs[0], "_repeat", None)
    if last and last.op is resolver.op and not mode.recording and last.ran(args, keywords, outs):
        return
    request = keywords.pop("req", None)
    params, plan, arrays = resolver.resolve(args, keywords)
    alone = isinstance(out, Handle) and len(plan.outputs) == 1
    targets = [out] if alone else _targets(plan, out)
    request, entries = "write" if request is None else request, None
    if mode.recording or mode.differentiating:
        tape.require_untracked(resolver.op.name, *targets, *(() if request == "write" else arrays))
        entries = _taped(plan, arrays)

    inputs, outputs = [array._storage for array in arrays], [each._storage for each in targets]
    step = plan.prepare(params, inputs, outputs, request)
    step()
    note_writes(
        [each.memory for each in plan.written(inputs, () if request == "null" else outputs)]
    )
    if entries:
        tape.record_call(resolver.op, params, entries, targets)
    elif plan.runner.compiled and isinstance(step, Launch | Steps) and not plan.warning:
        note_call(plan, params, args, keywords, targets)


def _targets(plan: Plan, out: Any) -> list[Handle]:
    """An array for each output: those given, then new ones for the hidden outputs."""
    op, targets = plan.call.op, []
    for item in out if isinstance(out, list | tuple) else [out]:
        if not (isinstance(item, Handle) or is_foreign(item)):
            kind = type(item).__name__
            raise OpregTypeError(f"{op.name}: out must be an array or a list of them, not {kind}")
        targets.append(item if isinstance(item, Handle) else borrowed(op, item))
    if len(targets) != plan.visible:
        raise OpregValueError(
            f"{op.name}: there are {plan.visible} output(s), but out has {len(targets)} array(s)"
        )
    return targets + [wrap(empty(spec)) for spec in plan.outputs[plan.visible :]]


def _taped(plan: Plan, arrays: Sequence[Handle]) -> list[Any] | None:
    """Checks the saved values that a call reads. If it is to be recorded, gives its entries."""
    if mode.differentiating:
        for at in plan.read:
            if arrays[at]._entry is not None:
                tape.require_intact(arrays[at])
    if mode.recording and any(map(tape.is_tracked, arrays)):
        return tape.inputs_of(plan.call.op, plan.call.declared, arrays)
    return None
