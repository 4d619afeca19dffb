"""What back ends compile, and what they are asked to run."""

from __future__ import annotations

import array
import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from opreg.core.dtypes import DType
from opreg.kernel.expression import Expression, Level, expression, ordered
from opreg.kernel.tracer import Tensor

if TYPE_CHECKING:
    from opreg.storage import Dense, RowGroups


class Reach(enum.Enum):
    """Which of an operand's rows the row driver uses at step i."""

    DIRECT = "direct"  # row i
    INDEXED = "indexed"  # row index[i], with an index array for each such operand
    SUMMED = "summed"  # the sum of the rows in group i
    IN_TURN = "in turn"  # each row of group i, with the whole body run again for each


class Operand(NamedTuple):
    """An array that a kernel reads or writes: one value per call, per row or per element."""

    dtype: DType
    level: Level = Level.ELEMENT
    reach: Reach = Reach.DIRECT


def load(number: int, operand: Operand) -> Expression:
    return expression("load", level=operand.level, value=number)


def scalar(number: int) -> Tensor:
    return Tensor(expression("scalar", value=number))


@dataclass(frozen=True)
class Kernel:
    """A traced body and the layout of its operands. At each element, loads precede stores."""

    name: str = field(compare=False)
    operands: tuple[Operand, ...]
    stores: tuple[tuple[int, Expression], ...]
    """Pairs of an operand's number and its new value."""
    real: DType
    """What rows and elements are computed in."""

    @functools.cached_property
    def nodes(self) -> list[Expression]:
        return ordered(value for _, value in self.stores)

    @functools.cached_property
    def indexed(self) -> list[int]:
        """The operands that come with an index array."""
        return [at for at, operand in enumerate(self.operands) if operand.reach is Reach.INDEXED]

    @functools.cached_property
    def by_rows(self) -> bool:
        """Whether it needs the row driver rather than the dense one."""
        shaped = any(o.reach is not Reach.DIRECT or o.level is Level.ROW for o in self.operands)
        return shaped or any(node.name in ("row_sum", "row_width") for node in self.nodes)

    @functools.cached_property
    def in_turn(self) -> bool:
        return any(operand.reach is Reach.IN_TURN for operand in self.operands)


class Executable:
    """A kernel as one back end has compiled it."""

    backend: str

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def run(self, launch: Launch) -> None:
        raise NotImplementedError

    def detached(self, launch: Launch) -> Callable[[], None] | None:
        """The launch as a step that holds addresses but no arrays, if this back end has that.

        Whoever runs it must keep the arrays and the scalars alive.
        """
        return None


@dataclass(slots=True)
class Launch:
    """One checked call of a kernel. It keeps its arrays alive, and may be run many times."""

    executable: Executable
    operands: Sequence[Dense]
    scalars: array.array[float]
    """Read afresh at each run."""
    count: int
    """Elements for the dense driver, rows for the row driver."""
    width: int = 1
    indexes: Sequence[Dense] = ()
    """For each indexed operand, `count` int64 rows. Those that are written do not repeat."""
    groups: RowGroups | None = None

    def __call__(self) -> None:
        self.executable.run(self)
