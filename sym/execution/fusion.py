"""Fuses connected elementwise instructions, and a sum that ends them, into one traced kernel."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from operators.tensor.reductions import FORMULAS
from opreg.core.dtypes import FLOAT32, FLOAT64
from opreg.core.inference import Shape
from opreg.core.params import Param, Params
from opreg.core.parsers import Float
from opreg.core.record import Input, Op
from opreg.kernel.tracer import Tensor
from opreg.rules.elementwise_runners import ElementwiseRunner
from opreg.rules.sweep import Formula, splits_at
from opreg.runtime.compute import on_every_device
from opreg.runtime.dispatch import Plan
from sym.execution.instructions import Instruction, Listing, Value, readers_of

MAX_MEMBERS = 32  # Longer chains gain nothing more, and take longer to compile.
MIN_WIDTH = 16  # In shorter rows, the members would lose their vectors.


class _Group:
    """Instructions that one loop can compute. Only the root's result is stored."""

    def __init__(self, root: Instruction, formula: Formula) -> None:
        self.root, self.domain = root, formula.domain
        self.members = {root: formula}
        self.shapes = set(formula.padded)
        rank = len(self.domain)
        cuts = [rank - formula.summed] if formula.summed else range(rank + 1)
        self.cuts = [at for at in cuts if not at or math.prod(self.domain[at:]) >= MIN_WIDTH]
        """The axes at which its rows may start."""

    def admit(self, instruction: Instruction, formula: Formula) -> bool:
        """Takes in an instruction whose result some members read, if the loop suits it."""
        shapes = self.shapes.union(formula.padded)
        fits = (
            len(self.members) < MAX_MEMBERS
            and instruction.phase == self.root.phase
            and formula.domain == self.domain
            and not formula.summed
            and not self._has_sum_like(instruction)
            and any(splits_at(at, self.domain, shapes) for at in self.cuts)
        )
        if fits:
            self.members[instruction], self.shapes = formula, shapes
        return fits

    def _has_sum_like(self, instruction: Instruction) -> bool:
        """One kernel for a tree of gradients' sums would need all of its terms in memory."""
        return instruction.op.name == "add_n" and any(
            member.op is instruction.op for member in self.members
        )


def fuse(listing: Listing) -> None:
    """An instruction joins its readers' group. One that only repeats values may join several."""
    readers, results = readers_of(listing.instructions), set(listing.results)
    groups: dict[Instruction, list[_Group]] = {}
    roots: dict[Instruction, _Group] = {}
    for each in reversed(listing.instructions):
        if not (formula := _formula_of(each.plan)):
            continue
        value = each.outputs[0]
        around = list(dict.fromkeys(g for r in readers[value] for g in groups.get(r, [None])))
        stored = bool(value.storage) or value in results or not around
        hopeful = around if formula.repeats or (len(around) == 1 and not stored) else []
        groups[each] = [g for g in hopeful if g and not value.storage and g.admit(each, formula)]
        if stored or len(groups[each]) < len(around):
            roots[each] = _Group(each, formula)
            groups[each].append(roots[each])
    listing.instructions = [
        _fused(roots[each]) if each in roots and len(roots[each].members) > 1 else each
        for each in listing.instructions
        if each in roots or each not in groups
    ]


@functools.lru_cache(maxsize=1024)
def _formula_of(plan: Plan) -> Formula | None:
    """16-bit results stay apart, since fusing would skip their rounding."""
    call, out = plan.call, plan.outputs[0]
    alike = all(spec.dtype == out.dtype and spec.stype == "default" for spec in call.inputs)
    if call.op.random or plan.densified or not alike or out.dtype not in (FLOAT32, FLOAT64):
        return None
    if isinstance(plan.runner, ElementwiseRunner):
        return None if plan.runner.sweep.along_rows else plan.runner.formula
    return FORMULAS[call.op](call) if call.op in FORMULAS else None


class _Member(NamedTuple):
    """One fused call. Its sources count the kernel's inputs, then the members before it."""

    op: Op
    formula: Formula
    sources: tuple[int, ...]
    scalars: int


def _fused(group: _Group) -> Instruction:
    members, root = list(group.members)[::-1], group.root
    # A value is read as some shape, and one graph may broadcast it in two ways.
    reads = [list(zip(each.inputs, group.members[each].padded, strict=False)) for each in members]
    made = [(each.outputs[0], group.domain) for each in members]
    inputs = list(dict.fromkeys(read for own in reads for read in own if read not in made))
    numbers: dict[tuple[Value, Shape], int] = {read: at for at, read in enumerate(inputs + made)}
    calls = tuple(
        _Member(
            each.op,
            group.members[each],
            tuple(numbers[read] for read in own),
            len(each.params.scalars),
        )
        for each, own in zip(members, reads, strict=True)
    )
    op = _fused_op(calls, tuple(shape for _, shape in inputs), root.outputs[0].spec.shape)
    scalars = [number for each in members for number in each.params.scalars]
    params = Params(dict(zip(op.runtime_params, scalars, strict=True)), op.runtime_params)
    name, values = "+".join(each.name for each in members), [value for value, _ in inputs]
    fused = Instruction.of(name, op, params, values, root.phase, root.plan.call.ctx)
    fused.outputs, fused.target = root.outputs, root.target
    return fused


@functools.lru_cache(maxsize=1024)
def _fused_op(members: tuple[_Member, ...], shapes: tuple[Shape, ...], out: Shape) -> Op:
    def trace(inputs: Sequence[Tensor]) -> Tensor:
        values, first = list(inputs), 0
        for _, formula, sources, scalars in members:
            values.append(formula.trace([values[at] for at in sources], first))
            first += scalars
        return values[-1]

    last = members[-1].formula
    whole = Formula(trace, shapes, last.domain, last.summed)
    scalars = sum(member.scalars for member in members)
    return Op(
        name=f"fused({', '.join(member.op.name for member in members)})",
        inputs=tuple(Input(f"input{at}") for at in range(len(shapes))),
        params=tuple(Param(f"scalar{at}", Float(), runtime=True) for at in range(scalars)),
        infer_shape=lambda params, inputs, outputs: (inputs, [out]),
        compute=on_every_device(lambda call: ElementwiseRunner(call, whole)),
        gradient=None,
    )
