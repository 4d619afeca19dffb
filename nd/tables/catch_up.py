"""Lets the rows that have no gradient fall behind, and brings them up to date when they matter."""

import array
import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nd.tables.history import MOMENTS, History, Missed
from opreg import Array, Tensor
from opreg.core.dtypes import INT64, DType, widened
from opreg.device.context import CPU, activated, array_module, moved
from opreg.device.memory import allocate
from opreg.kernel import sqrt, where
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import Level
from opreg.kernel.program import Kernel, Launch, Operand, Reach, load
from opreg.kernel.rounding import rounds_to
from opreg.rules.idle import Idle
from opreg.storage import Dense, group_rows
from opreg.storage.id_map import spans

_LARGE = 1e12  # The fraction has reached its limit long before, and stays clear of overflow.


class Trained(NamedTuple):
    """A table's weight, and what an optimizer keeps for it."""

    weight: Dense
    states: Mapping[str, Dense]
    master: Dense | None
    """The float32 copy of a 16-bit weight."""


class Lag:
    """How far behind each row is. It holds all that it needs, and so outlives any optimizer."""

    def __init__(self, trained: Trained, history: History, marks: Array) -> None:
        self.trained, self.history, spec = trained, history, trained.weight.spec
        self.marks = marks
        """For each row, how many of the history's steps it has taken."""
        kernel = catch_up_kernel(history.form, spec.dtype)
        self._executable = executable_for(kernel, spec.ctx)
        states = [trained.states[name] for name in _state_names(history.form)]
        self._arrays = [trained.weight, *states, *filter(None, [trained.master])]
        self._columns: list[Dense] = []

    def can_follow(self, trained: Trained, idle: Idle) -> bool:
        """Whether it has room for such a step of these very arrays."""
        return self.history.can_take(idle) and (
            trained is self.trained or _places(trained) == _places(self.trained)
        )

    def raise_peak(self, idle: Idle, count: int) -> None:
        """Takes a running maximum through the first missed step, after which it stays as it is.

        It is below what it follows only if it is newer than that, or one of them has been edited.
        """
        if self.history.steps or not (idle.peak_of and idle.squares):
            return
        peak, squares = (self.trained.states[name].array for name in (idle.squares, idle.peak_of))
        with activated(ctx := self.trained.weight.spec.ctx):
            for span in spans(count, 1 << 12):
                faded = squares[span] * idle.kept[idle.peak_of]
                # Rows that are never written take no memory.
                array_module(ctx).copyto(peak[span], faded, where=faded > peak[span])

    def advance(self, idle: Idle, rows: Array) -> None:
        """Notes a step that these rows, which were up to date, have taken, and the rest missed."""
        self.history.append(idle)
        self.marks[moved(rows, CPU)] = self.history.steps

    def catch_up(self, rows: Array) -> None:
        """Brings checked rows up to date. They may repeat."""
        rows = moved(rows, CPU)
        behind = rows[self.marks.take(rows) != self.history.steps]
        if len(behind):
            self._make_up(group_rows(behind, len(self.marks)).rows.array)

    def settle(self, count: int) -> None:
        """Brings so many rows, from the first, up to date."""
        for span in spans(count):
            behind = np.flatnonzero(self.marks[span] != self.history.steps)
            if len(behind):
                self._make_up(behind + span.start)

    def _make_up(self, rows: NDArray[np.int64]) -> None:
        spec, marks = self.trained.weight.spec, self.marks.take(rows)
        present = np.zeros(self.history.steps, np.bool_)
        present[marks] = True
        steps = np.flatnonzero(present)
        places = np.empty(len(present), INT64)
        places[steps] = np.arange(len(steps))
        with np.errstate(all="ignore"):
            columns = self._hold(_numbers(self.history.since(steps)))
        self._launch(moved(rows, spec.ctx), moved(places[marks], spec.ctx), columns)
        self.marks[rows] = self.history.steps

    def _launch(self, rows: Array, runs: Array, columns: list[Dense]) -> None:
        """Each row takes the run of steps whose numbers are at that place in the columns."""
        indexes = [Dense(rows)] * len(self._arrays) + [Dense(runs)] * len(columns)
        operands, width = [*self._arrays, *columns], self.trained.weight.spec.width
        Launch(self._executable, operands, array.array("d"), len(rows), width, indexes)()

    def _hold(self, numbers: NDArray[np.float64]) -> list[Dense]:
        """Each row of numbers beside the weight, in storage that the next call uses again."""
        spec, (kinds, count) = self.trained.weight.spec, numbers.shape
        real = widened(spec.dtype)
        with activated(spec.ctx):
            if not self._columns or self._columns[0].spec.size < count:
                self._numbers = allocate((kinds, 2 * count), real, spec.ctx)
                self._columns = list(map(Dense, self._numbers))
            self._numbers[:, :count] = moved(numbers.astype(real), spec.ctx)
        return self._columns


class DeviceLag(Lag):
    """The marks are on the GPU, which is never waited for. So it gets the numbers of every run."""

    _held = 0
    """The step up to which the columns' runs go."""

    def advance(self, idle: Idle, rows: Array) -> None:
        self.history.append(idle)
        with activated(self.trained.weight.spec.ctx):
            self.marks[rows] = self.history.steps

    def catch_up(self, rows: Array) -> None:
        with activated(ctx := self.trained.weight.spec.ctx):
            self._make_up(array_module(ctx).sort(rows))

    def settle(self, count: int) -> None:
        with activated(ctx := self.trained.weight.spec.ctx):
            for span in spans(count):
                self._make_up(array_module(ctx).arange(span.start, span.stop, dtype=INT64))

    def _make_up(self, rows: Array) -> None:
        """The rows ascend, and may repeat or be up to date."""
        steps, xp = self.history.steps, array_module(self.trained.weight.spec.ctx)
        if not (steps and len(rows)):
            return
        if self._held != steps:
            with np.errstate(all="ignore"):
                self._hold(_numbers(self.history.since(np.arange(steps))))
            self._held = steps
        marks = self.marks[rows].astype(INT64)
        behind = marks != steps
        behind[1:] &= rows[1:] != rows[:-1]
        wanted = xp.where(behind, rows, -1)  # A CUDA kernel skips a row that is out of bounds.
        self._launch(wanted, marks, self._columns)
        self.marks[rows] = steps


def _places(trained: Trained) -> list[object]:
    arrays = [trained.weight, *trained.states.values(), *filter(None, [trained.master])]
    return [*trained.states, *((each.address, each.spec) for each in arrays)]


def _state_names(form: tuple[tuple[str, ...], str | None, str | None]) -> list[str]:
    kept, momentum, squares = form
    return list(dict.fromkeys([*kept, *filter(None, [momentum, squares])]))


def _numbers(missed: Missed) -> NDArray[np.float64]:
    """The kernel's numbers for each run, in the order in which it takes them."""
    (scale, push), (pull, kept) = missed.mixing
    whole, fraction = np.rint(scale), missed.fraction
    # A scale near 1 would lose its last digits alike each time, so it goes in two parts.
    numbers = [whole, scale - whole, push, pull, kept, *missed.kept]
    if len(fraction):
        first = np.where(fraction[0] > 0, fraction[0], 1)
        numbers += [first, *np.minimum(fraction[1:] / first, _LARGE)]
    return np.array(numbers)


@functools.cache
def catch_up_kernel(form: tuple[tuple[str, ...], str | None, str | None], dtype: DType) -> Kernel:
    """The kernel on the weight, the states, the master copy if there is one, and the numbers."""
    (fading, moving, squared), names, real = form, _state_names(form), widened(dtype)
    mastered, divides = dtype != real, bool(moving and squared)
    operands = [Operand(dtype, reach=Reach.INDEXED)]
    operands += [Operand(real, reach=Reach.INDEXED)] * (len(names) + mastered)
    arrays = len(operands)
    operands += [Operand(real, Level.ROW, Reach.INDEXED)] * (
        5 + len(fading) + (MOMENTS - 1) * divides
    )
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
    scaled = where(scaled < _LARGE, scaled, _LARGE)
    tail: Tensor | float = 1.0
    for ratio in reversed(ratios):
        tail = 1 + ratio * scaled / tail
    return root + tail * (1 / first)
