"""The steps that rows have missed, composed so that a row makes up any number of them at once.

An idle step is linear in (weight, momentum): a 2x2 matrix, and a run of steps is their product.
Adam's division is not linear. But with x = sqrt(squares) as the row last saw it, a run subtracts

    momentum * sum(c[j] / (x + e[j]))

where c and e are the same for all rows. The moments sum(c[j] / e[j]**p) compose as matrices too,
one for each power p, and give the sum as a short continued fraction in x (Stieltjes's, which is
Gauss's quadrature of it). That is exact for up to four steps, and as x tends to 0 or to infinity.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opreg.core.dtypes import DType
from opreg.rules.idle import Idle

MOMENTS = 8
RECENT = 128  # Each step multiplies up to so many runs; the older ones wait for their product.
Floats = NDArray[np.float64]
_NO_STEPS = np.eye(2)


def why_inexact(idle: Idle) -> str | None:
    """Why the continued fraction would not follow such steps closely, if it would not."""
    if idle.momentum is None or idle.squares is None:
        return None
    momentum, squares = (idle.kept.get(name, 1.0) for name in (idle.momentum, idle.squares))
    if momentum > squares**2 or not squares:
        return "the squares fade too quickly beside the momentum (beta1 > beta2**2)"
    if not idle.epsilon > 1e-30:
        return "eps is 0, or nearly"
    if idle.pull or idle.rate < 0 or idle.scale <= idle.decay:
        return "a step turns the weight's sign"
    return None


class Missed(NamedTuple):
    """What some runs of idle steps come to. The last axis of each field lists the runs.

    weight, momentum = mixing @ (weight, momentum), except that where the form has squares, the
    momentum's part in the weight is divided by x + (1 + f[1]*x/(1 + f[2]*x/(1 + ...)))/f[0].
    """

    mixing: Floats
    kept: Floats
    fraction: Floats


class History:
    """For each step since it began, the product of the matrices from there on."""

    def __init__(self, idle: Idle, real: DType, capacity: int) -> None:
        self.form, self._real, self.capacity = idle.form, real, capacity
        self._powers = np.arange(MOMENTS if idle.momentum and idle.squares else 1)
        self.steps = self.waiting = 0
        """The runs that begin before `waiting` still lack the run that begins there."""
        self.runs = np.empty((len(self._powers) + len(idle.kept), 2, capacity + 1, 2))
        self.runs[:, :, 0] = np.eye(2)

    @staticmethod
    def capacity_for(rows: int) -> int:
        """A full history makes all rows settle, which then comes to about 128 rows a step."""
        return min(max(rows // 128, 1 << 10), 1 << 16)

    def can_take(self, idle: Idle) -> bool:
        """Whether it has room for such a step, and would stay accurate."""
        if self.steps == self.capacity or idle.form != self.form:
            return False
        if len(self._powers) == 1 or not self.steps:
            return True
        # A few moments cannot tell of two distant epsilons. These two give the last one.
        pushed, divided = self.runs[:2, 0, self.steps - 1, 1].tolist()
        root = math.sqrt(idle.kept.get(idle.squares or "", 1.0))
        return not pushed or root / 2 < idle.epsilon * divided / pushed < 2 * root

    def append(self, idle: Idle) -> None:
        self._extend(self._matrices(idle), self.waiting, self.steps + 1)
        self.steps += 1
        self.runs[:, :, self.steps] = _NO_STEPS
        if self.steps - self.waiting == RECENT:
            self._extend(self.runs[:, :, self.waiting], 0, self.waiting)
            self.waiting = self.steps

    def _extend(self, later: Floats, start: int, stop: int) -> None:
        self.runs[:, :, start:stop] = _product(later, self.runs[:, :, start:stop])

    def _matrices(self, idle: Idle) -> Floats:
        """One for each power, and then one that keeps each state's factor."""
        count = len(self._powers)
        root = math.sqrt(idle.kept.get(idle.squares or "", 1.0)) if count > 1 else 1.0
        kept = idle.kept.get(idle.momentum or "", 1.0) / root
        inverse = root / idle.epsilon if count > 1 else 1.0  # why_inexact bounds its powers.
        # A dense step rounds its factor the same way each time, which adds up over thousands.
        scale = float(self._real.type(idle.scale)) - idle.decay - idle.rate * idle.pull
        pushed = -idle.rate * kept
        entries = [(scale, pushed * inverse**p, idle.pull, kept * root**p) for p in range(count)]
        entries += [(0, 0, 0, share) for share in idle.kept.values()]
        return np.array(entries, np.float64).reshape(-1, 2, 2)

    def since(self, steps: NDArray[np.intp]) -> Missed:
        """The runs from some ascending steps until now."""
        runs, old = self.runs.take(steps, axis=2), int(steps.searchsorted(self.waiting))
        if old:
            runs[:, :, :old] = _product(self.runs[:, :, self.waiting], runs[:, :, :old])
        count = len(self._powers)
        mixing = runs[0].transpose(0, 2, 1).copy()
        if count > 1:  # The power 0 has the momentum over the root, and the power 1 has it alone.
            mixing[1, 1] = runs[1, 1, :, 1]
        return Missed(mixing, runs[count:, 1, :, 1], _continued_fraction(runs[:count, 0, :, 1]))


def _product(later: Floats, runs: Floats) -> Floats:
    with np.errstate(all="ignore"):  # Training may diverge, and that is not an error here.
        return (later @ runs.reshape(len(runs), 2, -1)).reshape(runs.shape)


def _continued_fraction(moments: Floats) -> Floats:
    """The coefficients of Stieltjes's fraction, by Rutishauser's quotient-difference scheme."""
    found = np.empty_like(moments[1:])
    with np.errstate(all="ignore"):
        quotients, differences = moments[1:] / moments[:-1], np.zeros_like(found)
        for at in range(0, len(found), 2):
            differences = quotients[1:] - quotients[:-1] + differences[1 : len(quotients)]
            found[at], found[at + 1 : at + 2] = quotients[0], differences[:1]
            quotients = quotients[1:-1] * differences[1:] / differences[:-1]
    # A short run ends its fraction early, and leaves noise beyond, harmless unless it is negative.
    return np.fmax(found, 0)
