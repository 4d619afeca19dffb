"""The reference back end: evaluates a traced body with the array module."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opreg.core.dtypes import FLOAT64, DType
from opreg.device.context import activated, array_module
from opreg.kernel.expression import Expression, Kind, Level
from opreg.kernel.primitives import PRIMITIVES
from opreg.kernel.program import Executable, Kernel, Launch, Reach

BLOCK = 1 << 16  # elements at a time, which bounds the temporaries
_TYPES = {Kind.REAL: np.float64, Kind.TRUTH: np.bool_, Kind.BITS: np.uint32}


def evaluate(
    xp: Any,
    nodes: Sequence[Expression],
    real: DType,
    scalars: Sequence[float],
    leaf: Callable[..., Any],
) -> dict[Expression, Any]:
    """The value of each node, in order. leaf(node, *arguments) gives those that drivers supply."""
    values: dict[Expression, Any] = {}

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
    return values


def narrowed(value: Any, dtype: DType) -> Any:
    """value in dtype, without a copy if it is there already."""
    return value if value.dtype == dtype else value.astype(dtype)


class _Interpreted(Executable):
    backend = "numpy"

    def run(self, launch: Launch) -> None:
        ctx = launch.operands[0].spec.ctx
        xp, rows = array_module(ctx), max(1, BLOCK // max(1, launch.width))
        with activated(ctx), np.errstate(all="ignore"):
            for start in range(0, launch.count, rows):
                for steps, turn in self._turns(
                    xp, launch, slice(start, min(start + rows, launch.count))
                ):
                    _Block(xp, self.kernel, launch, steps, turn).run()

    def _turns(self, xp: Any, launch: Launch, steps: slice) -> Iterator[tuple[Any, Any]]:
        """Rows that apply in turn go in rounds: each group's first, then each one's second..."""
        if not (self.kernel.in_turn and launch.groups):
            yield steps, None
            return
        starts, order = launch.groups.starts.array, launch.groups.order.array
        active, turn = xp.arange(steps.start, steps.stop), 0
        while len(active := active[starts[active] + turn < starts[active + 1]]):
            yield active, order[starts[active] + turn]
            turn += 1


class _Block:
    """Some steps of a launch, with each operand seen as a matrix of rows."""

    def __init__(self, xp: Any, kernel: Kernel, launch: Launch, steps: Any, turn: Any) -> None:
        self.xp, self.kernel, self.launch, self.steps = xp, kernel, launch, steps
        self.rows = [turn if each.reach is Reach.IN_TURN else steps for each in kernel.operands]
        for number, index in zip(kernel.indexed, launch.indexes, strict=True):
            self.rows[number] = index.array[steps]

    def run(self) -> None:
        kernel = self.kernel
        values = evaluate(self.xp, kernel.nodes, kernel.real, self.launch.scalars, self._leaf)
        # A result may be a view of an operand that an earlier store overwrites.
        results = [values[node].astype(kernel.real) for _, node in kernel.stores]
        for (number, _), result in zip(kernel.stores, results, strict=True):
            self._matrix(number)[self.rows[number]] = result

    def _matrix(self, number: int) -> Any:
        array = self.launch.operands[number].array
        width = self.launch.width if self.kernel.operands[number].level is Level.ELEMENT else 1
        return array.reshape(array.size // width if width else len(array), width)

    def _leaf(self, node: Expression, *arguments: Any) -> Any:
        xp, width = self.xp, self.launch.width
        if node.name == "row_width":
            return np.float64(width)
        if node.name == "row_sum":
            return (arguments[0] * xp.ones((1, width), self.kernel.real)).sum(axis=1, keepdims=True)
        if node.name == "position":
            rows = self.rows[0]
            rows = xp.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
            return (rows[:, None] * width + xp.arange(width)).astype("uint32")
        matrix, operand = self._matrix(node.value), self.kernel.operands[node.value]
        if operand.level is Level.UNIFORM:
            return np.float64(matrix.item())
        if operand.reach is Reach.SUMMED and self.launch.groups:
            starts = self.launch.groups.starts.array[self.steps.start : self.steps.stop + 1]
            members = self.launch.groups.order.array[int(starts[0]) : int(starts[-1])]
            return xp.add.reduceat(
                narrowed(matrix[members], self.kernel.real), starts[:-1] - starts[0]
            )
        return narrowed(matrix[self.rows[node.value]], self.kernel.real)


def compile_kernel(kernel: Kernel) -> Executable:
    return _Interpreted(kernel)
