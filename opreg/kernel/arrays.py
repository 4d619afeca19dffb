"""The reference back end: evaluates a traced body with the array module."""

import dataclasses
import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from opreg.core.dtypes import FLOAT64, DType
from opreg.device.context import activated, array_module
from opreg.kernel.expression import ROW_REDUCTIONS, Expression, Kind, Level
from opreg.kernel.primitives import PRIMITIVES
from opreg.kernel.program import TILE, Executable, Kernel, Launch, Reach, tiles_in
from opreg.kernel.replaying import Replayed, Replayer

if TYPE_CHECKING:
    from opreg.storage import RowGroups

BLOCK = 1 << 16  # elements at a time, which bounds the temporaries
GPU_BLOCK = 1 << 25  # There, each primitive of each block costs a launch.
_TYPES = {Kind.REAL: np.float64, Kind.TRUTH: np.bool_, Kind.BITS: np.uint32, Kind.SHORT: np.uint16}


def evaluate(
    xp: Any,
    nodes: Sequence[Expression],
    real: DType,
    scalars: Sequence[float] | NDArray[np.float64],
    leaf: Callable[..., Any],
    wanted: Container[Expression],
) -> dict[Expression, Any]:
    """The values of the wanted nodes. leaf(node, *arguments) gives those that drivers supply."""
    values: dict[Expression, Any] = {}
    last_reader = {argument: node for node in nodes for argument in node.arguments}

    def argument(node: Expression, level: Level) -> Any:
        if node.kind is not Kind.REAL:
            return values[node]
        return narrowed(values[node], real if level else FLOAT64)

    for node in nodes:
        arguments = [argument(each, node.level) for each in node.arguments]
        if node.name == "constant":
            value = _TYPES[node.kind](node.value)
        elif node.name == "scalar":
            value = np.float64(scalars[node.value])
        elif node.name in PRIMITIVES:
            module, spelling = xp if node.level else np, PRIMITIVES[node.name].numpy
            if isinstance(spelling, str):
                value = getattr(module, spelling)(*arguments)
            else:
                value = spelling(module, *arguments)
        else:
            value = leaf(node, *arguments)
        # CuPy takes NumPy's scalars, but not its arrays of rank 0.
        values[node] = value[()] if isinstance(value, np.ndarray) else value
        for each in node.arguments:  # The next node can then take its memory, which is cached.
            if last_reader[each] is node and each not in wanted:
                values.pop(each, None)
    return values


def narrowed(value: Any, dtype: DType) -> Any:
    """value in dtype, without a copy if it is there already."""
    if dtype.kind in "iu" and isinstance(value, np.floating):
        return _as_integer(float(value), dtype)
    return value if value.dtype == dtype else value.astype(dtype)


def _as_integer(number: float, dtype: DType) -> Any:
    """A number outside the dtype's range stays outside, so that it still compares as it should."""
    whole = 0 if math.isnan(number) else int(min(max(number, -(2**63)), 2**63 - 1))
    limits = np.iinfo(dtype)
    return dtype.type(whole) if limits.min <= whole <= limits.max else np.int64(whole)


class _Interpreted(Executable):
    backend = "numpy"

    def run(self, launch: Launch) -> None:
        if self.kernel.by_rows:
            launch = launch.trimmed()
        if not self.kernel.by_rows and any(each.per_tile for each in self.kernel.operands):
            count, lacking = tiles_in(launch.count), -launch.count % TILE  # a row for each tile
            launch = dataclasses.replace(launch, count=count, width=TILE, lacking=lacking)
        ctx, arrays = launch.operands[0].spec.ctx, [each.array for each in launch.operands]
        xp, whole = array_module(ctx), launch.count - bool(launch.lacking)
        rows = max(1, (BLOCK if xp is np else GPU_BLOCK) // max(1, launch.width)) * launch.depth
        with activated(ctx), np.errstate(all="ignore"):
            for start in range(0, whole, rows):
                for steps, turn in self._turns(xp, launch, slice(start, min(start + rows, whole))):
                    _Block(xp, launch, arrays, steps, turn).run()
            if launch.lacking:
                self._last_row(xp, launch, arrays)

    def _turns(self, xp: Any, launch: Launch, steps: slice) -> Iterator[tuple[Any, Any]]:
        """Rows that must go in order go in rounds: the first of each group or block, and so on."""
        if self.kernel.in_blocks:
            for start in range(steps.start, min(steps.start + launch.depth, steps.stop)):
                yield xp.arange(start, steps.stop, launch.depth), None
        elif self.kernel.in_turn and launch.groups:
            starts, order = launch.groups.starts.array, launch.groups.order.array
            active, turn = xp.arange(steps.start, steps.stop), 0
            while len(active := active[starts[active] + turn < starts[active + 1]]):
                yield active, order[starts[active] + turn]
                turn += 1
        else:
            yield steps, None

    def _last_row(self, xp: Any, launch: Launch, arrays: list[Any]) -> None:
        last = launch.count - 1
        starts = {Level.UNIFORM: 0, Level.ROW: last, Level.ELEMENT: last * launch.width}
        rests = [
            array.reshape(-1)[
                last * tiles_in(launch.width) if each.per_tile else starts[each.level] :
            ]
            for array, each in zip(arrays, self.kernel.operands, strict=True)
        ]
        short = dataclasses.replace(launch, width=launch.width - launch.lacking)
        _Block(xp, short, rests, slice(0, 1), None, last * launch.width).run()


class _Block:
    """Some steps of a launch, with each operand seen as a matrix of rows."""

    def __init__(
        self, xp: Any, launch: Launch, arrays: list[Any], steps: Any, turn: Any, origin: int = 0
    ) -> None:
        self.origin = origin
        """The position of the arrays' first element."""
        self.xp, self.launch, self.arrays, self.steps = xp, launch, arrays, steps
        self.kernel = kernel = launch.executable.kernel
        rows = {Reach.IN_TURN: turn, Reach.FIRST: slice(0, 1)}
        if kernel.in_blocks:
            rows[Reach.BLOCK] = steps // launch.depth
        self.rows = [rows.get(each.reach, steps) for each in kernel.operands]
        for number, index in zip(kernel.indexed, launch.indexes, strict=True):
            self.rows[number] = index.array[steps]

    def run(self) -> None:
        kernel = self.kernel
        wanted = {*(node for _, node in kernel.stores), *filter(None, [kernel.when])}
        values = evaluate(
            self.xp, kernel.nodes, kernel.real, self.launch.scalars, self._leaf, wanted
        )
        if kernel.when and not values[kernel.when]:
            return
        # A result may be a view of an operand that an earlier store overwrites.
        results = [
            values[node].astype(
                kernel.operands[at].dtype if node.kind is Kind.SHORT else kernel.real
            )
            for at, node in kernel.stores
        ]
        for (number, _), result in zip(kernel.stores, results, strict=True):
            per_tile = kernel.operands[number].per_tile
            self._matrix(number)[self.rows[number]] = result[:, ::TILE] if per_tile else result

    def _matrix(self, number: int) -> Any:
        array = self.arrays[number]
        width = self.launch.width if self.kernel.operands[number].level is Level.ELEMENT else 1
        width = tiles_in(width) if self.kernel.operands[number].per_tile else width
        if not width:
            rows = max(self.launch.count, len(array) if array.ndim else 0)
            return array.reshape(-1)[:0].reshape(rows, 0)
        return array.reshape(-1)[: array.size - array.size % width].reshape(-1, width)

    def _leaf(self, node: Expression, *arguments: Any) -> Any:
        xp, width = self.xp, self.launch.width
        if node.name == "row_width":
            return np.float64(width)
        if node.name == "tile_max":
            padded = xp.zeros((len(arguments[0]), tiles_in(width) * TILE), "uint16")
            padded[:, :width] = arguments[0]
            tiles = padded.reshape(len(padded), tiles_in(width), TILE)
            return tiles.max(axis=2).repeat(TILE, axis=1)[:, :width]
        if node.name == "block_start":
            return (self.steps % self.launch.depth == 0)[:, None]
        if node.name in ROW_REDUCTIONS:
            terms = arguments[0] * xp.ones((1, width), self.kernel.real)
            if node.name == "row_sum":
                return terms.sum(axis=1, keepdims=True)
            return terms.max(axis=1, keepdims=True) if width else self.kernel.real.type(-np.inf)
        if node.name == "position":
            rows = self.rows[0]
            rows = xp.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
            return (rows[:, None] * width + xp.arange(width) + self.origin).astype("uint32")
        matrix, operand = self._matrix(node.value), self.kernel.operands[node.value]
        if operand.level is Level.UNIFORM:
            return np.float64(matrix.item())
        if operand.kind is Kind.SHORT:
            bits = matrix[self.rows[node.value]].view(f"u{operand.dtype.itemsize}").astype("uint16")
            return bits.repeat(TILE, axis=1)[:, :width] if operand.per_tile else bits
        if operand.reach is Reach.SUMMED and self.launch.groups:
            return self._summed(matrix, self.launch.groups)
        return narrowed(matrix[self.rows[node.value]], self.kernel.real)

    def _summed(self, matrix: Any, groups: "RowGroups") -> Any:
        xp, kernel = self.xp, self.kernel
        starts = groups.starts.array[self.steps.start : self.steps.stop + 1]
        members, filled = slice(int(starts[0]), int(starts[-1])), starts[1:] > starts[:-1]
        terms = narrowed(matrix[groups.order.array[members]], kernel.real)
        if kernel.factor is not None:
            terms = terms * narrowed(self._matrix(kernel.factor)[members], kernel.real)
        sums = xp.zeros((len(filled), matrix.shape[1]), kernel.real)
        if len(terms):
            sums[filled] = xp.add.reduceat(terms, starts[:-1][filled] - starts[0])
        return sums


def compile_kernel(kernel: Kernel) -> Executable:
    return _Interpreted(kernel)


def compile_replay(kernel: Replayed) -> Executable:
    return Replayer(kernel, compile_kernel)
