"""Lets a table's rows fall behind under any rule that treats them independently.

A step visits only the rows that its gradient lists, and a `History` keeps the step's numbers. When
another row is needed, a `Replay` runs the rule's own trace on it with a zero gradient, once for
each step that it has missed. That gives the bits of steps on every row, at a fraction of their
traffic to memory. One step goes like this:

    replay.catch_up(rows)            the rows that the gradient lists
    history.note(idle, params, inputs)
    ...                              the update of those rows alone, which may yet be skipped
    replay.stepped(rows, count)      if it was not
"""

from __future__ import annotations

import array
import functools
import typing
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opreg.core.dtypes import FLOAT64, INT64, DType
from opreg.core.errors import OpregValueError
from opreg.core.params import Params
from opreg.device.context import Context, activated, array_module
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import Axes, Expression, Kind, Level, expression, ordered, replaced
from opreg.kernel.functions import where
from opreg.kernel.matrices import PRODUCT, STORED
from opreg.kernel.program import TILE, Executable, Kernel, Launch, Operand, load, scalar
from opreg.kernel.reductions import ACROSS_ROWS, GLOBAL_SUM
from opreg.kernel.replaying import Previewed, Replayed
from opreg.kernel.sampling import PHASE
from opreg.kernel.tracer import Tensor, constant
from opreg.rules.stages import GRADIENT, Trace, stages_of
from opreg.rules.update_rule import WEIGHT
from opreg.runtime.dispatch import Plan
from opreg.runtime.totals import zeroed
from opreg.storage import Dense, RowGroups, Spec, Storage
from opreg.storage.indices import mark_rows

CAPACITY = 128
"""The steps that a history keeps. Each row is brought up to date once in half as many."""

_ZERO = expression("constant", level=Level.ELEMENT, value=0.0)
"""Unlike a uniform zero, it leaves all that is computed from it in the kernel's precision."""
_BY_ROW = (Axes.ROW, Axes.ELEMENT)
_WIDE = (*ACROSS_ROWS, GLOBAL_SUM)


class IdleStep(NamedTuple):
    """What one step of a plan does to a row whose gradient is zero."""

    kernel: Replayed
    """Its scalars are the values that are the same for all rows."""
    columns: tuple[int, ...]
    """Which of the call's inputs its operands are."""
    recorder: Executable
    """Computes those scalars, as the step's own back end does."""
    shared: tuple[int, ...]
    """Which inputs the recorder reads, such as a rate that is an array."""
    numbers: int
    """How many scalars there are."""


@functools.lru_cache(maxsize=256)
def idle_step_of(plan: Plan) -> IdleStep | str:
    """For an update's plan, with any kind of gradient; or why its rows cannot be replayed."""
    call, weight = plan.call, plan.call.inputs[WEIGHT]
    if not weight.shape or not weight.width:
        return "the weight's rows hold nothing"
    if call.op.rule.stacked and len(weight.shape) > 2:
        return "the rule treats the weight as a stack of matrices"
    dtypes = [spec.dtype for spec in call.inputs]
    trace = call.op.rule.trace(call.op.name, call.params, dtypes, weight.shape)
    if reason := _why_rows_depend(trace, weight):
        return reason

    arrays = [node for node, _ in trace.arrays]
    in_place = {arrays[len(dtypes)]: arrays[WEIGHT]}
    stores = {in_place.get(key, key): value for key, value in trace.stores if key.axes in _BY_ROW}
    values = _without_gradient(list(stores.values()), arrays[GRADIENT], weight)
    if any(node.name in _WIDE for node in ordered(values)):
        return "each row's step depends on a sum over all rows"
    uniforms = _outermost_uniforms(values) or [constant(0)]
    values = replaced(values, {node: scalar(at).expression for at, node in enumerate(uniforms)})

    inputs = [
        (node, dtype) for node, dtype in trace.arrays[: len(dtypes)] if node.value != GRADIENT
    ]
    idle = trace._replace(
        arrays=tuple(each for each in inputs if each[0].axes in _BY_ROW),
        stores=tuple(zip(stores, values, strict=True)),
        condition=None,
    )
    (stage,) = stages_of(idle, None, False, weight.width % TILE > 0)
    shared = [each for each in inputs if each[0].axes not in _BY_ROW]
    return IdleStep(
        Replayed.of(stage.kernel, weight.width),
        tuple(key.value for key in stage.keys),
        executable_for(_recorder(uniforms, shared), call.ctx),
        tuple(node.value for node, _ in shared),
        len(uniforms),
    )


def _why_rows_depend(trace: Trace, weight: Spec) -> str | None:
    """Why a step on some rows would not do to them, or to a shared state, what one on all does."""
    nodes = ordered(
        [*(node for store in trace.stores for node in store), *filter(None, [trace.condition])]
    )
    if trace.scales and len(weight.shape) < 2:
        return "neighbouring rows share the scale of an 8-bit state"
    vanishing = {trace.arrays[GRADIENT][0]}
    for node in nodes:
        if _vanishes(node, vanishing):
            vanishing.add(node)
        if node.name in (PRODUCT, STORED):
            return "the rule multiplies matrices"
        if node.axes is Axes.COLUMN or node.name == PHASE:
            return "the rule has a value for each column"
        if node.name == "size" and _size(node, weight) is None:
            return "the step depends on the number of rows"
        if node.name in ACROSS_ROWS and (node.name == "tensor_max" or node not in vanishing):
            return "the step depends on a reduction over all rows"
    return None


def _vanishes(node: Expression, vanishing: set[Expression]) -> bool:
    """Whether it is zero where the gradient is, given those of its arguments that are."""
    known = [argument in vanishing for argument in node.arguments]
    if node.name == "multiply":
        return any(known)
    return node.name in ("add", "subtract", "negative", "abs", "tensor_sum") and all(known)


def _size(node: Expression, weight: Spec) -> int | None:
    """The value of a size that does not count the rows."""
    if isinstance(node.value, int) and node.value > 0:
        return weight.shape[node.value]
    return weight.width if node.value == "columns" else None


def _without_gradient(roots: list[Expression], grad: Expression, weight: Spec) -> list[Expression]:
    """A factor that rests on a wide sum, as that of clipping does, leaves a zero gradient zero."""
    new, wide = {grad: _ZERO}, set[Expression]()
    for node in ordered(roots):
        if node.name in _WIDE or not wide.isdisjoint(node.arguments):
            wide.add(node)
        if node.name == "size":
            new[node] = constant(_size(node, weight) or 0)
        elif node.name == "row_width":
            new[node] = constant(weight.width)
        elif node.name == "multiply" and node in wide and grad in node.arguments:
            new[node] = _ZERO
    return replaced(roots, new)


def _outermost_uniforms(roots: list[Expression]) -> list[Expression]:
    """The reals that are the same for all rows, and that the rest of the formulas read."""
    nodes = ordered(roots)
    uniform = {node for node in nodes if node.level is Level.UNIFORM and node.kind is Kind.REAL}
    read = ordered(roots, known=uniform)
    return [node for node in read if node in uniform and node.name != "constant"]


def _recorder(uniforms: list[Expression], shared: Sequence[tuple[Expression, DType]]) -> Kernel:
    """The kernel on a row of the ring, the numbers of its places, and the shared inputs."""
    operands = [Operand(FLOAT64)] * 2 + [Operand(dtype, Level.UNIFORM) for _, dtype in shared]
    loads = {node: load(at, operands[at]) for at, (node, _) in enumerate(shared, 2)}
    place, chosen = Tensor(load(1, operands[1])), Tensor(constant(0))
    for at, node in enumerate(replaced(uniforms, loads)):
        chosen = where(place == at, Tensor(node), chosen)
    return Kernel("record", tuple(operands), ((0, chosen.expression),), FLOAT64)


class History:
    """The numbers of the last steps that one kernel took, on the table's device."""

    def __init__(self, idle: IdleStep, ctx: Context, capacity: int = CAPACITY) -> None:
        if capacity < 2:
            raise OpregValueError(f"a history must hold 2 steps or more, not {capacity}")
        self.idle, self.capacity = idle, capacity
        self.ring = zeroed((capacity, idle.numbers), ctx)
        self.clock = array.array("d", (0, 0))
        """The scalars of a launch on listed rows. The first is the count."""
        self.swept = 0
        """The rows that this round of steps has brought up to date so far."""
        self._slots: dict[int, Dense] = {}
        with activated(ctx):
            self._places = Dense.adopt(array_module(ctx).arange(idle.numbers, dtype=FLOAT64))

    @property
    def count(self) -> int:
        """The steps so far, which is the mark of a row that is up to date."""
        return int(self.clock[0])

    def accepts(self, idle: IdleStep) -> bool:
        """Whether a step can join it. If not, bring every row up to date and start another."""
        own = self.idle
        return idle is own or (idle.kernel, idle.columns) == (own.kernel, own.columns)

    def note(self, idle: IdleStep, params: Params, inputs: Sequence[Storage]) -> None:
        """Keeps the numbers of the coming step, which counts only once `Replay.stepped` is called.

        Call it before the step, which may change a state that the numbers come from.
        """
        self.noting(idle, params, inputs)()

    def noting(self, idle: IdleStep, params: Params, inputs: Sequence[Storage]) -> Launch:
        """What `note` runs, to pack with other tables' launches."""
        if not self.accepts(idle):
            raise OpregValueError("this step has another kernel than those of the history")
        if (slot := self.count % self.capacity) not in self._slots:
            self._slots[slot] = self.ring.view(self.ring.array[slot])
        shared = (typing.cast(Dense, inputs[at]) for at in idle.shared)
        operands = self._slots[slot], self._places, *shared
        return Launch(idle.recorder, operands, params.scalars, idle.numbers)


class Replay:
    """Brings the rows of some arrays up to date with a history.

    Rows are given as plain int64 storage from `checked_indices`, as the groups of a gradient, or
    as a range. A row's mark is the history's count when the row was last up to date.
    """

    def __init__(self, history: History, inputs: Sequence[Storage], marks: Dense) -> None:
        """inputs are those of the step. Make another Replay when one of them moves or grows."""
        idle, ctx = history.idle, history.ring.spec.ctx
        columns = [typing.cast(Dense, inputs[at]) for at in idle.columns]
        self._rows, self._width = columns[0].spec.shape[0], columns[0].spec.width
        if self._width != idle.kernel.width:
            raise OpregValueError(f"the history is for rows of {idle.kernel.width} elements")
        dtypes = [*(operand.dtype for operand in idle.kernel.operands), np.int32]
        for each, dtype in zip([*columns, marks], dtypes, strict=True):
            fits = each.spec.dtype == dtype and each.spec.shape[:1] == (self._rows,)
            if not (fits and isinstance(each, Dense) and each.plain and each.spec.ctx == ctx):
                raise OpregValueError(
                    f"replay needs plain arrays of {self._rows} rows, not {each.spec}"
                )
        self.history, self.marks = history, marks
        self._operands = (*columns, marks, history.ring)
        self._replaying = executable_for(idle.kernel, ctx)
        self.takes_repeats = self._replaying.backend == "cuda"
        """Whether the rows that catch up need not be distinct."""
        self._previewing = executable_for(Previewed.of(idle.kernel, self._width), ctx)

    def launch(self, rows: Dense | RowGroups | range | None = None) -> Launch:
        """What catch_up runs, to pack with other tables' launches. It lasts until the next step."""
        clock, width = self.history.clock, self._width
        if rows is None or isinstance(rows, range):
            rows = range(self._rows) if rows is None else rows
            if rows.step != 1 or not 0 <= rows.start <= rows.stop <= self._rows:
                raise OpregValueError(f"{rows} is no stretch of {self._rows} rows")
            scalars = array.array("d", (clock[0], rows.start))
            return Launch(self._replaying, self._operands, scalars, len(rows), width)
        groups, listed = (rows, rows.rows) if isinstance(rows, RowGroups) else (None, rows)
        count = _counted(listed)
        return Launch(self._replaying, self._operands, clock, count, width, [listed], groups)

    def catch_up(self, rows: Dense | RowGroups | range | None = None) -> None:
        """Brings distinct rows, or all, up to date in place."""
        self.launch(rows)()

    def reading(self, rows: Dense, out: Dense) -> Launch:
        """Fills out with the weight's rows as they would be if up to date, and writes nothing else.

        The rows may repeat.
        """
        count, weight = _counted(rows), self._operands[0].spec
        if not out.plain or (out.spec.size, out.spec.dtype) != (count * self._width, weight.dtype):
            raise OpregValueError(f"{out.spec} cannot hold {count} rows of {weight}")
        operands = (*self._operands, out)
        return Launch(self._previewing, operands, self.history.clock, count, self._width, [rows])

    def stepped(self, rows: Dense, count: int | None = None) -> None:
        """Counts the step that was noted, which these rows have taken.

        It also brings the next stretch of the first `count` rows up to date. Each round of half the
        history's capacity covers them all, so no row falls further behind than the history reaches.
        """
        sweep = self.counted(count)
        mark_rows([(self.marks, rows, self.history.count)])
        sweep()

    def counted(self, count: int | None = None) -> Launch:
        """Only counts it. The caller marks the rows, and then runs this launch on that stretch."""
        history, count = self.history, self._rows if count is None else count
        period = history.capacity // 2
        left = period - history.count % period
        start = 0 if left == period else min(history.swept, count)
        history.swept = start - (start - count) // left
        history.clock[0] += 1
        return self.launch(range(start, history.swept))


def _counted(rows: Dense) -> int:
    if not rows.plain or rows.spec.dtype != INT64 or len(rows.spec.shape) != 1:
        raise OpregValueError(f"rows must be a plain vector of int64, not {rows.spec}")
    return rows.spec.size
