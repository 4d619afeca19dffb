"""Fuses connected elementwise instructions into one traced kernel."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from opreg.compute import on_every_device
from opreg.dtypes import FLOAT32, FLOAT64
from opreg.families.elementwise import ElementwiseRule, ElementwiseRunner
from opreg.kernel.tracer import Tensor
from opreg.params import RUNTIME, Param, Params
from opreg.parsers import Float
from opreg.record import Input, Op
from sym.execution.instructions import Instruction, Listing, Value, readers_of

MAX_MEMBERS = 32  # Longer chains gain nothing more, and take longer to compile.


class _Member(NamedTuple):
    """One fused call. Its sources count the kernel's inputs, then the members before it."""

    op: Op
    static: tuple[tuple[str, object], ...]
    sources: tuple[int, ...]


def fuse(listing: Listing) -> None:
    """An instruction joins a group if nothing outside that group reads its result."""
    readers, results = readers_of(listing.instructions), set(listing.results)
    groups: dict[Instruction, list[Instruction]] = {}
    for instruction in filter(_is_fusible, reversed(listing.instructions)):
        value = instruction.outputs[0]
        group = groups.get(readers[value][0]) if readers[value] else None
        if (
            group is None
            or len(group) >= MAX_MEMBERS
            or group[0].phase != instruction.phase
            or value.home
            or value in results
            or any(groups.get(reader) is not group for reader in readers[value])
        ):
            group = []
        group.append(instruction)
        groups[instruction] = group
    listing.instructions = [
        each if len(group) == 1 else _fused(group[::-1])
        for each in listing.instructions
        if (group := groups.get(each, [each]))[0] is each
    ]


def _is_fusible(instruction: Instruction) -> bool:
    """16-bit results stay apart, since fusing would skip their rounding."""
    spec = instruction.plan.outputs[0]
    return (
        isinstance(instruction.plan.runner, ElementwiseRunner)
        and spec.dtype in (FLOAT32, FLOAT64)
        and not instruction.op.random
        and all(value.spec is spec for value in instruction.inputs)
    )


def _fused(group: Sequence[Instruction]) -> Instruction:
    made = [each.outputs[0] for each in group]
    inputs = list(dict.fromkeys(v for each in group for v in each.inputs if v not in made))
    numbers: dict[Value, int] = {value: at for at, value in enumerate(inputs + made)}
    members = tuple(
        _Member(each.op, each.params.static, tuple(numbers[value] for value in each.inputs))
        for each in group
    )
    op, last = _fused_op(members, len(inputs)), group[-1]
    scalars = [number for each in group for number in each.params.scalars]
    params = Params(dict(zip(op.runtime_params, scalars, strict=True)), op.runtime_params)
    name = "+".join(each.name for each in group)
    fused = Instruction.of(name, op, params, inputs, last.phase, last.plan.call.ctx)
    fused.outputs, fused.target = last.outputs, last.target
    return fused


@functools.lru_cache(maxsize=1024)
def _fused_op(members: tuple[_Member, ...], count: int) -> Op:
    def rule(*inputs: Tensor, **scalars: Tensor) -> Tensor:
        values, first = list(inputs), 0
        for op, static, sources in members:
            params = Params({key: 0.0 if value is RUNTIME else value for key, value in static})
            values.append(op.rule.apply(params, [values[at] for at in sources], first))
            first += len(op.runtime_params)
        return values[-1]

    total = sum(len(member.op.runtime_params) for member in members)
    numbers = tuple(f"scalar{at}" for at in range(total))
    return Op(
        name=f"fused({', '.join(member.op.name for member in members)})",
        inputs=tuple(Input(f"input{at}") for at in range(count)),
        params=tuple(Param(name, Float(), runtime=True) for name in numbers),
        compute=on_every_device(ElementwiseRunner),
        gradient=None,
        rule=ElementwiseRule(rule, numbers),
    )
