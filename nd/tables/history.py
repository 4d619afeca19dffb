"""The steps that rows have missed, composed so that a row makes up any number of them at once.

An idle step is linear in (weight, momentum): a 2x2 matrix, and a run of steps is their product.
Adam's division is not linear. But with x = sqrt(squares) as the row last saw it, a run subtracts

    momentum * sum(c[j] / (x + e[j]))

where c and e are the same for all rows. The moments sum(c[j] / e[j]**p) compose as matrices too,
one for each power p, and give the sum as a short continued fraction in x (Stieltjes's, which is
Gauss's quadrature of it). That is exact for up to four steps, and as x tends to 0 or to infinity.
"""

import array
import functools
import itertools
import math
import weakref
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from opreg import Tensor
from opreg.core.dtypes import FLOAT64, DType
from opreg.device.context import CPU, Context, activated, moved
from opreg.device.memory import allocate
from opreg.kernel import where
from opreg.kernel.backends import executable_for
from opreg.kernel.program import Kernel, Launch, Operand, load, scalar
from opreg.rules.idle import Idle
from opreg.storage import Dense

MOMENTS = 8
LARGE = 1e12  # The fraction has reached its limit long before, and stays clear of overflow.
Form: TypeAlias = tuple[tuple[str, ...], str | None, str | None]
"""The states that fade, the momentum and the squares, as Idle.form gives them."""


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


def divides(form: Form) -> bool:
    return bool(form[1] and form[2])


def number_count(form: Form) -> int:
    """How many numbers a run comes to. _numbers() says which."""
    return 5 + len(form[0]) + (MOMENTS - 1) * divides(form)


class History:
    """For each step since it began, the run from there until now.

    Tables that step together share one, so its cost does not grow with their number.
    """

    def __init__(self, form: Form, real: DType, ctx: Context, capacity: int) -> None:
        self.form, self.real, self.ctx, self.capacity = form, real, ctx, capacity
        self.steps = 0
        self.users = weakref.WeakSet[object]()
        self._inverse = 0.0
        """The last step's root of beta2 over its eps, if that step divided and moved weights."""
        self._entries = _entries(form)
        empty = np.array([float(row == column) for _, row, column in self._entries])
        self._runs = allocate((len(empty), capacity + 1), FLOAT64, ctx)
        self._numbers = allocate((number_count(form), capacity + 1), real, ctx)
        with activated(ctx):
            self._runs[...] = moved(empty, ctx)[:, None]  # Each run begins as no step at all.
            self.numbers = list(map(Dense, self._numbers))
            """What catching up takes, for a row that has taken so many of the steps."""
            operands = [*map(Dense, self._runs), *self.numbers]
        executable = executable_for(history_kernel(form, real), ctx)
        self._launch = Launch(executable, operands, array.array("d"), 0)

    @staticmethod
    def capacity_for(rows: int) -> int:
        """A full history makes all rows catch up, which then comes to about 128 rows a step."""
        return min(max(rows // 128, 1 << 10), 1 << 16)

    def can_take(self, idle: Idle) -> bool:
        """Whether it has room for such a step, and would stay accurate."""
        if self.steps == self.capacity or idle.form != self.form:
            return False
        if not self._inverse:
            return True
        # A few moments cannot tell of two distant epsilons.
        root = math.sqrt(idle.kept.get(idle.squares or "", 1.0))
        return root / 2 < idle.epsilon * self._inverse < 2 * root

    def append(self, idle: Idle) -> None:
        root, inverse = 1.0, 0.0
        if divides(self.form):
            root = math.sqrt(idle.kept.get(idle.squares or "", 1.0))
            inverse = root / idle.epsilon  # why_inexact bounds its powers.
        kept = idle.kept.get(idle.momentum or "", 1.0) / root
        # A dense step rounds its factor the same way each time, which adds up over thousands.
        scale = float(self.real.type(idle.scale)) - idle.decay - idle.rate * idle.pull
        pushed = -idle.rate * kept
        self.steps, self._inverse = self.steps + 1, inverse if pushed else 0.0
        self._extend([scale, pushed, idle.pull, kept, root, inverse, *idle.kept.values()])

    def _extend(self, numbers: list[float]) -> None:
        """Takes every run through one more step."""
        self._launch.scalars, self._launch.count = array.array("d", numbers), self.steps
        self._launch()

    def copy(self, capacity: int) -> "History":
        other = History(self.form, self.real, self.ctx, capacity)
        other.steps, other._inverse, used = self.steps, self._inverse, slice(self.steps + 1)
        with activated(self.ctx):
            other._runs[:, used] = self._runs[:, used]
            other._numbers[:, used] = self._numbers[:, used]
        return other

    def matrices(self) -> NDArray[np.float64]:
        """The runs as they are stored, by matrix, row, step and column.

        There is a matrix for each power, and then one that ends in each fading state's factor.
        """
        powers = MOMENTS if divides(self.form) else 1
        stored = np.zeros((powers + len(self.form[0]), 2, self.steps + 1, 2))
        with activated(self.ctx):
            runs = moved(self._runs[:, : self.steps + 1], CPU)
        for (matrix, row, column), values in zip(self._entries, runs, strict=True):
            stored[matrix, row, :, column] = values
        stored[:powers, 0, :, 0] = runs[0]
        return stored

    def restore(self, stored: NDArray[np.float64], waiting: int) -> None:
        """Takes what matrices() gave. The runs before `waiting` still lack the one from there."""
        stored, self.steps = stored.copy(), stored.shape[2] - 1
        with np.errstate(all="ignore"):  # Training may have diverged, which is no error here.
            earlier = stored[:, :, :waiting]
            earlier[...] = np.einsum("mij,mjsk->misk", stored[:, :, waiting], earlier)
            if divides(self.form) and (pushed := stored[0, 0, self.steps - 1, 1]):
                self._inverse = float(stored[1, 0, self.steps - 1, 1] / pushed)
        runs = np.array([stored[matrix, row, :, column] for matrix, row, column in self._entries])
        with activated(self.ctx):
            self._runs[:, : self.steps] = moved(runs[:, :-1], self.ctx)
        self._extend([1, 0, 0, 1, 1, 0, *[1] * len(self.form[0])])  # This gives their numbers.


def _entries(form: Form) -> list[tuple[int, int, int]]:
    """The matrix, row and column of each entry that is neither always zero nor a repeat."""
    powers = MOMENTS if divides(form) else 1
    entries = [(0, 0, 0), *((power, row, 1) for power in range(powers) for row in (0, 1))]
    if not divides(form):
        entries.append((0, 1, 0))
    return entries + [(powers + at, 1, 1) for at in range(len(form[0]))]


@functools.cache
def history_kernel(form: Form, real: DType) -> Kernel:
    """The kernel on the entries of the runs and on their numbers, for the scalars of one step."""
    entries, powers = _entries(form), MOMENTS if divides(form) else 1
    operands = [Operand(FLOAT64)] * len(entries) + [Operand(real)] * number_count(form)
    old = {entry: Tensor(load(at, operands[at])) for at, entry in enumerate(entries)}
    scale, pushed, pull, kept, root, inverse, *shares = map(scalar, range(6 + len(form[0])))

    new = {(0, 0, 0): scale * old[0, 0, 0]}
    for power in range(powers):
        new[power, 0, 1] = scale * old[power, 0, 1] + pushed * old[power, 1, 1]
        new[power, 1, 1] = kept * old[power, 1, 1]
        if divides(form):
            pushed, kept = pushed * inverse, kept * root
    if not divides(form):
        new[0, 0, 0] = new[0, 0, 0] + pushed * old[0, 1, 0]
        new[0, 1, 0] = pull * old[0, 0, 0] + kept * old[0, 1, 0]
        new[0, 1, 1] = new[0, 1, 1] + pull * old[0, 0, 1]
    for matrix, share in enumerate(shares, powers):
        new[matrix, 1, 1] = share * old[matrix, 1, 1]

    values = [*(new[entry] for entry in entries), *_numbers(new, form)]
    stores = tuple(enumerate(value.expression for value in values))
    return Kernel("history", tuple(operands), stores, FLOAT64)


def _numbers(run: dict[tuple[int, int, int], Tensor], form: Form) -> list[Tensor]:
    """What a run comes to: whole, rest, push, pull, kept, each fading state's factor, and any f.

        weight, momentum = (whole + rest)*weight + push*momentum, pull*weight + kept*momentum

    Where the form divides, the push is over x + (1 + f[1]*y/(1 + f[2]*y/(1 + ...)))/f[0], in which
    y = f[0]*x.
    """
    scale, powers = run[0, 0, 0], MOMENTS if divides(form) else 1
    whole = where(scale > 0.5, 1.0, 0.0)  # A scale near 1 would lose its last digits each time.
    shares = [run[powers + at, 1, 1] for at in range(len(form[0]))]
    if not divides(form):
        return [whole, scale - whole, run[0, 0, 1], run[0, 1, 0], run[0, 1, 1], *shares]
    first, *later = _continued_fraction([run[power, 0, 1] for power in range(powers)])
    first = where(first > 0, first, 1)
    inverse = 1 / first
    ratios = [where(each * inverse < LARGE, each * inverse, LARGE) for each in later]
    # The power 0 has the momentum over the root, and the power 1 has it alone.
    return [whole, scale - whole, run[0, 0, 1], 0 * whole, run[1, 1, 1], *shares, first, *ratios]


def _continued_fraction(moments: list[Tensor]) -> list[Tensor]:
    """The coefficients of Stieltjes's fraction, by Rutishauser's quotient-difference scheme."""
    quotients = [later / earlier for earlier, later in itertools.pairwise(moments)]
    differences: list[Tensor] | list[int] = [0] * len(quotients)
    found = [quotients[0]]
    while len(quotients) > 1:
        places = range(len(quotients) - 1)
        steps = [quotients[at + 1] - quotients[at] + differences[at + 1] for at in places]
        quotients = [quotients[at + 1] * steps[at + 1] / steps[at] for at in places[:-1]]
        found, differences = [*found, steps[0], *quotients[:1]], steps
    # A short run ends its fraction early, and leaves noise beyond, harmless unless it is negative.
    return [where(each > 0, each, 0) for each in found]
