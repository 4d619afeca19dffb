"""Brings a row that has missed steps up to date, in closed form."""

import array
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from nd.tables.history import LARGE, Form, History, number_count
from nd.tables.index import WEIGHT
from nd.tables.pending import PendingRows
from nd.update.precision import MASTER
from opreg import Array, Tensor
from opreg.core.dtypes import INT64, DType, widened
from opreg.core.interrupts import uninterrupted
from opreg.device.context import activated, array_module
from opreg.kernel import sqrt, where
from opreg.kernel.backends import backend, executable_for
from opreg.kernel.expression import Level
from opreg.kernel.program import Kernel, Launch, Operand, Reach, load
from opreg.kernel.rounding import rounds_to
from opreg.rules.idle import Idle
from opreg.runtime.compute import Step
from opreg.storage import Column, Dense, Rows
from opreg.storage.id_map import spans

_NO_SCALARS = array.array("d")


class CatchUp(PendingRows):
    """It holds all that it needs, and so outlives any optimizer."""

    def __init__(self, rows: Rows, states: Mapping[str, Column], history: History) -> None:
        """The rows have their marks already."""
        super().__init__(rows, states)
        names = [*_state_names(history.form), *({MASTER} & states.keys())]
        self._columns = [rows.columns[WEIGHT], *(states[name] for name in names)]
        spec = self._columns[0].dense.spec
        self._executable = executable_for(catch_up_kernel(history.form, spec.dtype), spec.ctx)
        self.history = history
        self._kept: tuple[Dense, _Marked] | None = None
        history.users.add(self)

    def follow(self, history: History) -> None:
        """Takes another history of the same steps."""
        self.history.users.discard(self)
        self.history, self._kept = history, None
        history.users.add(self)

    def stepped(self) -> None:
        self.marks.initial = self.history.steps

    def catching_up(self, rows: Dense) -> Step:
        if not self._kept or self._kept[0] is not self.marks.dense:  # The table may have grown.
            arrays = [column.dense for column in self._columns]
            self._kept = self.marks.dense, _Marked(self._launch(arrays), self.marks.dense)
        return self._kept[1].on(rows, self.history.steps)

    def current(self, rows: Array) -> Dense:
        with activated(self.rows.ctx):
            *arrays, marks = (Dense(c.dense.array[rows]) for c in (*self._columns, self.marks))
            every = Dense(array_module(self.rows.ctx).arange(len(rows), dtype=INT64))
        _Marked(self._launch(arrays), marks).on(every, self.history.steps)()
        return arrays[0]

    def _launch(self, arrays: Sequence[Dense]) -> Launch:
        operands, spec = [*arrays, *self.history.numbers], arrays[0].spec
        return Launch(self._executable, operands, _NO_SCALARS, spec.shape[0], spec.width)

    def raise_peak(self, idle: Idle) -> None:
        """Takes a running maximum through the first missed step, after which it stays as it is.

        It is below what it follows only if it is newer than that, or one of them has been edited.
        """
        if not (idle.peak_of and idle.squares):
            return
        peak, squares = (self.states[name].dense.array for name in (idle.squares, idle.peak_of))
        with activated(ctx := self.rows.ctx):
            for span in spans(self.rows.count, 1 << 12):
                faded = squares[span] * idle.kept[idle.peak_of]
                # Rows that are never written take no memory.
                array_module(ctx).copyto(peak[span], faded, where=faded > peak[span])


class _Marked:
    """Runs a launch on the rows that are behind. Its operands by row are indexed by their marks."""

    def __init__(self, launch: Launch, marks: Dense) -> None:
        self._launch, self._marks, self._native = launch, marks, None
        if (name := launch.executable.backend) != "numpy":
            self._native = backend(name).StaleRows(launch, marks)

    def on(self, rows: Dense, steps: int) -> Step:
        if self._native:
            native: Step = self._native.on(rows, steps)
            return native
        return functools.partial(self._run, rows.array, steps)

    def _run(self, rows: Array, steps: int) -> None:
        launch = self._launch
        with uninterrupted:
            rows = np.unique(rows)
            marks = self._marks.array[rows].astype(INT64)
            wanted, marks = rows[marks != steps], marks[marks != steps]
            by_level = {Level.ELEMENT: Dense(wanted), Level.ROW: Dense(marks)}
            indexes = [by_level[each.level] for each in launch.executable.kernel.operands]
            dataclasses.replace(launch, count=len(wanted), indexes=indexes)()
            self._marks.array[rows] = steps


def _state_names(form: Form) -> list[str]:
    kept, momentum, squares = form
    return list(dict.fromkeys([*kept, *filter(None, [momentum, squares])]))


@functools.cache
def catch_up_kernel(form: Form, dtype: DType) -> Kernel:
    """The kernel on the weight, the states, the master copy if there is one, and the numbers."""
    (fading, moving, squared), names, real = form, _state_names(form), widened(dtype)
    mastered = dtype != real
    operands = [Operand(dtype, reach=Reach.INDEXED)]
    operands += [Operand(real, reach=Reach.INDEXED)] * (len(names) + mastered)
    arrays = len(operands)
    operands += [Operand(real, Level.ROW, Reach.INDEXED)] * number_count(form)
    values = [Tensor(load(at, operand)) for at, operand in enumerate(operands)]
    weight, states = values[0], dict(zip(names, values[1:], strict=False))
    whole, rest, push, pull, kept, *others = values[arrays:]
    if mastered:  # As in a step, the copy gives way where something else has written the weight.
        weight = where(rounds_to(values[arrays - 1], weight, dtype), values[arrays - 1], weight)

    change = rest * weight
    faded = {name: share * states[name] for name, share in zip(fading, others, strict=False)}
    if moving:
        step = push * states[moving]
        if squared:
            step = step / _denominator(sqrt(states[squared]), *others[len(fading) :])
        change = change + step
        faded[moving] = kept * states[moving] + (0 if squared else pull * weight)
    tiny = float(np.finfo(real).tiny)
    stores = [(1 + names.index(name), where(abs(x) < tiny, 0, x)) for name, x in faded.items()]
    stores += zip({0, (arrays - 1) * mastered}, itertools.repeat(whole * weight + change))
    return Kernel("catch_up", tuple(operands), tuple((at, x.expression) for at, x in stores), real)


def _denominator(root: Tensor, first: Tensor, *ratios: Tensor) -> Tensor:
    scaled = first * root
    scaled = where(scaled < LARGE, scaled, LARGE)
    tail: Tensor | float = 1.0
    for ratio in reversed(ratios):
        tail = 1 + ratio * scaled / tail
    return root + tail * (1 / first)
