"""Gives each stage of a rule its arrays and its extent, in one call."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from opreg.core.inference import Shape
from opreg.core.params import Params
from opreg.device.context import CPU, Context, activated, array_module
from opreg.kernel.expression import Axes, Expression
from opreg.kernel.folds import fold
from opreg.kernel.program import Executable, Launch
from opreg.kernel.reductions import GLOBAL_SUM
from opreg.kernel.sampling import PHASE
from opreg.rules.stages import ALONG_ROW, Stage, parts_of
from opreg.runtime.compute import Step, Steps
from opreg.runtime.totals import Part, Pause, Shard, zeroed
from opreg.storage import Dense, RowGroups

RUN = 4096  # terms of a flat array that are summed in the kernel's precision; the rest in float64


class Matrix(NamedTuple):
    """The elements that a call visits, as kernels see them."""

    rows: int
    columns: int
    height: int
    """The rows of each matrix in a stack, and otherwise all of them."""

    @classmethod
    def of(cls, shape: Shape, *, stacked: bool) -> "Matrix":
        if stacked and len(shape) > 2:
            return cls(math.prod(shape[:-1]), shape[-1], shape[-2])
        rows = shape[0] if shape else 1
        return cls(rows, math.prod(shape[1:]), rows)


class Operands(NamedTuple):
    """A call's inputs and outputs, and how the row driver reaches their rows."""

    arrays: Sequence[Dense]
    shape: Shape
    """The parameter's shape or, in a lazy update, that of the listed rows."""
    indexes: Sequence[Dense] = ()
    """One index for each array. Only those of indexed operands are used."""
    groups: RowGroups | None = None


class Launches:
    """The steps of one call, in rounds. Through its launches it owns all scratch memory."""

    def __init__(
        self, params: Params, operands: Operands, ctx: Context, stacked: bool, part: Part | None
    ) -> None:
        self.params, self.operands, self.ctx, self.part = params, operands, ctx, part
        self.stacked, self.matrix = stacked, Matrix.of(operands.shape, stacked=stacked)
        self.scratch: dict[Expression, Dense] = {}
        self.rounds, self._round = [Steps()], 0
        self._zeroed = part.totals.zeroed if part else zeroed

    def add(self, stage: Stage, executable: Executable) -> None:
        count, width, depth = self._extent(stage)
        folds = [self._fold(node, stage, count, depth) for node in stage.reduces]
        arrays = [self._array(key, stage) for key in stage.keys]
        indexes = [self.operands.indexes[stage.keys[at].value] for at in stage.kernel.indexed]
        lacking = count * width - math.prod(self.operands.shape) if stage.kernel.ragged else 0
        scalars, groups = self.params.scalars, self.operands.groups
        launch = Launch(executable, arrays, scalars, count, width, indexes, groups, depth, lacking)
        executable.reserve(launch)
        step = self.wrapped(stage, launch)
        if self.part and stage.over is Axes.GLOBAL:
            self.part.totals.finale = self.part.totals.finale or step
            return
        if self.part and stage.round > self._round:
            self._round = stage.round
            self.rounds.append(Steps())
        self.rounds[-1] += [step, *itertools.chain(*folds)]
        if self.part and self.part.shard and stage.over is Axes.ELEMENT:
            self._hear_from(self.part, self.part.shard, stage.reduces)

    def _hear_from(self, part: Part, shard: Shard, reductions: Sequence[Expression]) -> None:
        """Pauses for the other shards. In a stack, they hold other matrices and other columns."""
        results = [
            (node.name, self.scratch[node])
            for node in reductions
            if not (self.stacked and node.name == "column_sum")
        ]
        if not results:
            return
        if not math.prod(self.operands.shape):  # No kernel has replaced the last step's results.
            self.rounds[-1] += [functools.partial(_reset, *each) for each in results]
        pauses = part.totals.pauses.setdefault(part.number, {})
        pauses[len(self.rounds) - 1] = Pause(shard.peers, results)
        self.rounds.append(Steps())

    def wrapped(self, stage: Stage, launch: Launch) -> Step:
        return launch

    def _extent(self, stage: Stage) -> tuple[int, int, int]:
        """The launch's count, width and depth."""
        rows, columns, height = self.matrix
        if stage.over is Axes.COLUMN:
            return self._matrices() * columns, 1, 1
        if stage.over is not Axes.ELEMENT:
            return 1, 1, 1
        if stage.kernel.ragged:
            return -(-rows * columns // RUN), RUN, 1
        if not stage.kernel.by_rows:
            return rows * columns, 1, 1
        if not stage.kernel.in_blocks:
            return rows, columns, 1
        # With as many blocks as rows in each, neither sum is long, and the scratch is small.
        # A GPU needs more blocks than that to be busy.
        depth = max(16, math.isqrt(rows) if self.ctx is CPU else rows // 4096)
        return rows, columns, max(height, 1) if self.stacked else depth

    def _matrices(self) -> int:
        return math.prod(self.operands.shape[:-2]) if self.stacked else 1

    def _fold(self, node: Expression, stage: Stage, count: int, depth: int) -> list[Launch]:
        """Finds memory for a reduction's parts and result. Gives the steps between the two."""
        real, columns, steps = stage.kernel.real, self.matrix.columns, []
        if node.name == GLOBAL_SUM and self.part:
            totals, number, _ = self.part
            parts, total = totals.term_and_total((stage.round, node.value), number, self.ctx)
        elif node.name == GLOBAL_SUM:
            parts = total = self._zeroed((1,), self.ctx)
        elif node.name in ALONG_ROW:
            parts, total = self._zeroed((count,), self.ctx, real), self._zeroed((1,), self.ctx)
            steps = fold(ALONG_ROW[node.name], parts, total)
        elif self.stacked:
            parts = total = self._zeroed((self._matrices(), columns), self.ctx, real)
        else:
            parts, total = (
                self._zeroed((-(-count // depth), columns), self.ctx, real),
                self._zeroed((columns,), self.ctx, real),
            )
            steps = fold(node.name, parts, total)
        self.scratch[parts_of(node)], self.scratch[node] = parts, total
        return steps

    def _array(self, key: Expression, stage: Stage) -> Dense:
        if key.name == "load":
            return self.operands.arrays[int(key.value)]
        if key.name == "size":
            return _constant(self._size(key.value), self.ctx)
        if key.name == PHASE and key not in self.scratch:
            (rows, columns, _), arange = self.matrix, array_module(self.ctx).arange
            with activated(self.ctx):
                places = arange(rows) * -columns if key.axes is Axes.ROW else arange(columns)
                self.scratch[key] = Dense.copy_of(places % key.value, stage.kernel.real)
        if key not in self.scratch:  # the sums along the rows, which this stage keeps
            self.scratch[key] = self._zeroed((self.matrix.rows,), self.ctx, stage.kernel.real)
        return self.scratch[key]

    def _size(self, what: int | str) -> int:
        shape = self.operands.shape
        if self.part and self.part.shard:
            shape = self.part.shard.shape
        if isinstance(what, int):
            return shape[what]
        matrix = Matrix.of(shape, stacked=self.stacked)
        return math.prod(shape) if what == "elements" else int(getattr(matrix, what))


def _reset(reduction: str, result: Dense) -> None:
    with activated(result.spec.ctx):
        result.array.fill(-math.inf if reduction == "tensor_max" else 0)


@functools.lru_cache(maxsize=1024)
def _constant(number: int, ctx: Context) -> Dense:
    storage = zeroed((1,), ctx)
    with activated(ctx):
        storage.array.fill(number)
    return storage
