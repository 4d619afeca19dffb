"""What back ends compile, and what they are asked to run."""

from __future__ import annotations

import array
import enum
import functools
import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opreg.core.dtypes import DType
from opreg.core.params import Params
from opreg.kernel.expression import ALONG_ROWS, Expression, Kind, Level, expression, ordered
from opreg.kernel.tracer import Tensor

if TYPE_CHECKING:
    from opreg.storage import Dense, RowGroups, RowSlices, RowSparse

TILE = 32
"""The elements of a row that share a scale, and that tile_max covers. The last may be short."""


def tiles_in(width: int) -> int:
    return -(-width // TILE)


class Reach(enum.Enum):
    """Which of an operand's rows the row driver uses at step i."""

    DIRECT = "direct"  # row i
    INDEXED = "indexed"  # row index[i], with an index array for each such operand
    SUMMED = "summed"  # the sum of the rows in group i, which is 0 if there are none
    FACTOR = "factor"  # not loaded: its row k multiplies the summed row that stands at order[k]
    IN_TURN = "in turn"  # each row of group i, with the whole body run again for each
    BLOCK = "block"  # row i // depth. The steps of a block run in order, so they can add up there.
    FIRST = "first"  # row 0


class Operand(NamedTuple):
    """An array that a kernel reads or writes: one value per call, per row or per element."""

    dtype: DType
    level: Level = Level.ELEMENT
    reach: Reach = Reach.DIRECT
    kind: Kind = Kind.REAL
    """Shorts are read and written as they are, without a sign."""
    per_tile: bool = False
    """It has one value for each TILE elements of a row."""


def load(number: int, operand: Operand) -> Expression:
    return expression("load", kind=operand.kind, level=operand.level, value=number)


def scalar(number: int) -> Tensor:
    return Tensor(expression("scalar", value=number))


def traced_numbers(
    params: Params, runtime: tuple[str, ...], first: int = 0
) -> dict[str, Tensor | tuple[Tensor, ...]]:
    """The run-time numbers of a call, as the kernel's scalars from `first` on."""
    numbers: dict[str, Tensor | tuple[Tensor, ...]] = {}
    for name in runtime:
        value, place = params[name], first + params.place_of(name, runtime)
        if type(value) is tuple:
            numbers[name] = tuple(scalar(place + at) for at in range(len(value)))
        elif value is not None:
            numbers[name] = scalar(place)
    return numbers


@dataclass(frozen=True)
class Kernel:
    """A traced body and the layout of its operands. At each element, loads precede stores."""

    name: str = field(compare=False)
    operands: tuple[Operand, ...]
    stores: tuple[tuple[int, Expression], ...]
    """Pairs of an operand's number and its new value."""
    real: DType
    """What rows and elements are computed in."""
    when: Expression | None = None
    """A uniform truth, without which nothing is stored."""
    ragged: bool = False
    """Its last row may be short, as it is when a flat array is cut into rows to be summed."""
    keeps_rows: bool = False
    """Its tiles must start anew in each row, so it cannot treat its operands as flat."""

    def __hash__(self) -> int:
        return hash(self.stores)  # Each lookup finds its executable by this, and enums hash slowly.

    @functools.cached_property
    def nodes(self) -> list[Expression]:
        return ordered([*(value for _, value in self.stores), *filter(None, [self.when])])

    @functools.cached_property
    def written(self) -> frozenset[int]:
        return frozenset(number for number, _ in self.stores)

    @functools.cached_property
    def indexed(self) -> list[int]:
        """The operands that come with an index array."""
        return [at for at, operand in enumerate(self.operands) if operand.reach is Reach.INDEXED]

    @functools.cached_property
    def factor(self) -> int | None:
        """The operand that weights the terms of sums, if any does."""
        reaches = [operand.reach for operand in self.operands]
        return reaches.index(Reach.FACTOR) if Reach.FACTOR in reaches else None

    @functools.cached_property
    def by_rows(self) -> bool:
        """Whether it needs the row driver rather than the dense one."""
        shaped = any(o.reach is not Reach.DIRECT or o.level is Level.ROW for o in self.operands)
        return shaped or self.keeps_rows or any(node.name in ALONG_ROWS for node in self.nodes)

    @functools.cached_property
    def tile_maxima(self) -> list[Expression]:
        return [node for node in self.nodes if node.name == "tile_max"]

    @functools.cached_property
    def in_blocks(self) -> bool:
        return any(operand.reach is Reach.BLOCK for operand in self.operands)

    @functools.cached_property
    def in_turn(self) -> bool:
        return any(operand.reach is Reach.IN_TURN for operand in self.operands)


@dataclass(slots=True)
class Launch:
    """One checked call of a kernel. It keeps its arrays alive, and may be run many times."""

    executable: Executable
    operands: Sequence[Dense]
    scalars: array.array[float] | NDArray[np.float64]
    """Read afresh at each run."""
    count: int
    """Elements for the dense driver, rows for the row driver."""
    width: int = 1
    indexes: Sequence[Dense] = ()
    """For each indexed operand, `count` int64 rows. Those that are written do not repeat."""
    groups: RowGroups | None = None
    depth: int = 1
    """The rows in a block."""
    lacking: int = 0
    """For a ragged kernel, the elements by which the last row is short."""
    before: Sequence[Launch] | None = field(default=None, init=False)
    """Those that its back end runs first, once it has reserved their memory."""

    def __call__(self) -> None:
        self.executable.run(self)

    def trimmed(self) -> Launch:
        """The same without the padding of its groups, for a back end that cannot pass over it."""
        if not ((padded := self.groups) and padded.padded):
            return self
        groups = padded.trimmed()
        indexes = [groups.rows if each is padded.rows else each for each in self.indexes]
        return replace(self, count=groups.rows.spec.size, indexes=indexes, groups=groups)


def run_each(steps: Sequence[Callable[[], None]]) -> None:
    for step in steps:
        step()


class Batch:
    """Launches that do not depend on each other, packed once by their back end to run as one.

    It keeps them, and so their arrays, alive. The `moving` operands may take other addresses,
    which count from the next call of `point`. This base class packs nothing.
    """

    def __init__(self, launches: Sequence[Launch], moving: Container[Dense] = ()) -> None:
        self.launches = launches
        self.run: Callable[[], None] = functools.partial(run_each, launches)
        self._moving: list[tuple[memoryview, int, Dense]] = []

    @classmethod
    def run_once(cls, launches: Sequence[Launch]) -> None:
        """Runs them as a batch would, without the cost of one that can run again."""
        run_each(launches)

    def _track(
        self, words: memoryview, first: int, launch: Launch, moving: Container[Dense]
    ) -> None:
        """Notes that a launch's operands are packed in words, from the first on."""
        numbered = enumerate(launch.operands, first)
        self._moving += [(words, at, operand) for at, operand in numbered if operand in moving]

    def only(self, running: Sequence[bool], moving: Container[Dense]) -> Batch:
        """A batch of one or more of its launches. It may be this one, which then runs no other."""
        return type(self)(list(itertools.compress(self.launches, running)), moving)

    def point(self) -> None:
        for words, at, operand in self._moving:
            words[at] = operand.address


class Executable:
    """A kernel as one back end has compiled it."""

    backend: str
    batch: type[Batch] = Batch

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def run(self, launch: Launch) -> None:
        raise NotImplementedError

    def reserve(self, launch: Launch) -> None:
        """Takes any scratch memory now, so that a step cannot run out of it halfway."""

    def run_on_sparse(self, launch: Launch, number: int, sparse: RowSparse | RowSlices) -> None:
        """Runs as if the operand of that number, which holds the sparse values, were dense."""
        operands = list(launch.operands)
        operands[number] = operands[number].adopt(sparse.to_dense())
        self.run(replace(launch, operands=operands))
