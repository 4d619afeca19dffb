"""Cuts a traced rule into kernels, at each reduction that is wider than a row and each product.

The first kernels only reduce, or store the factors of products. Each computes again what it needs
of the rule, which costs less than storing it would. So nothing is written until the last ones, and
those see the old states.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from opreg.core.dtypes import FLOAT64, DType, named
from opreg.kernel.expression import ALONG_ROWS, Axes, Expression, Level, expression, ordered
from opreg.kernel.folds import added_to_block
from opreg.kernel.matrices import PRODUCT, STORED, dtype_in_memory
from opreg.kernel.program import Kernel, Operand, Reach, load
from opreg.kernel.reductions import ACROSS_ROWS, GLOBAL_SUM
from opreg.kernel.sampling import PHASE

GRADIENT = 1
ALONG_ROW = {"tensor_sum": "row_sum", "tensor_max": "row_max"}
"""The reduction by which each row gives its part of a wider one."""

_CUTS = (*ACROSS_ROWS, STORED, PRODUCT)
_PAIRS = (Axes.ROW_PAIRS, Axes.COLUMN_PAIRS)
_ByAxes = collections.defaultdict[Axes, list[Expression]]
_Stores = Sequence[tuple[Expression, Expression]]


class Trace(NamedTuple):
    name: str
    arrays: tuple[tuple[Expression, DType], ...]
    """The node that loads each input and output, and its dtype."""
    stores: tuple[tuple[Expression, Expression], ...]
    """Pairs of such a node and its new value."""
    real: DType
    condition: Expression | None
    scales: frozenset[Expression] = frozenset()
    """Those of the arrays that have a value for each tile."""


class Stage(NamedTuple):
    """One kernel of a rule."""

    kernel: Kernel
    keys: tuple[Expression, ...]
    """What each operand holds: a node that kernels do not compute, or `parts_of` a reduction."""
    over: Axes
    """What its loop covers."""
    round: int
    """How many global sums, one after another, it waits for."""
    reduces: tuple[Expression, ...] = ()
    """The reductions whose parts it stores."""
    products: tuple[Expression, ...] = ()
    """The matrix products that follow it."""


def parts_of(reduction: Expression) -> Expression:
    """Stands for a reduction's partial results: of each row, block of rows or parameter."""
    return expression("parts", reduction)


@functools.lru_cache(maxsize=256)
def stages_of(trace: Trace, reach: Reach | None, stacked: bool, in_rows: bool) -> Sequence[Stage]:
    """The kernels in order.

    With a reach, they visit the rows that the gradient lists. stacked says that there are several
    matrices, each with columns of its own; in_rows, that reductions must keep to the true rows.
    """
    return _StageBuilder(trace, reach, stacked, in_rows).stages


class _StageBuilder:
    def __init__(self, trace: Trace, reach: Reach | None, stacked: bool, in_rows: bool) -> None:
        self.trace, self.stacked, self.dtypes = trace, stacked, dict(trace.arrays)
        nodes = ordered([*(value for _, value in trace.stores), *filter(None, [trace.condition])])
        wide = [node for node in nodes if node.name in (*_CUTS, GLOBAL_SUM)]
        self.reach = Reach.SUMMED if wide and reach is Reach.IN_TURN else reach
        self.in_rows = in_rows
        self.known = {
            *self.dtypes,
            *wide,
            *(node for node in nodes if node.name in ("size", PHASE)),
        }
        """What kernels load, rather than compute."""
        self.stages: list[Stage] = []
        ready, last = _readiness(nodes), 0
        for round_ in range(1 + max((ready[node][0] for node in wide), default=0)):
            own = [node for node in wide if ready[node][0] - (node.name == GLOBAL_SUM) == round_]
            local, last = [node for node in own if node.name != GLOBAL_SUM], round_
            for time in sorted({ready[node] for node in local}):
                self._cut([node for node in local if ready[node] == time], round_)
            if sums := tuple(node for node in own if node.name == GLOBAL_SUM):
                terms = [(parts_of(node), node.arguments[0]) for node in sums]
                self._add(terms, Axes.TENSOR, round_, sums)
        # Each of these reads the old values of the states that later ones write.
        for kinds in ((Axes.ELEMENT, Axes.ROW), (Axes.COLUMN,), (Axes.TENSOR,), (Axes.GLOBAL,)):
            if stores := [store for store in trace.stores if store[0].axes in kinds]:
                self._add(stores, kinds[0], last, writing=True)

    def _cut(self, nodes: list[Expression], round_: int) -> None:
        """Adds the stages that give some nodes, none of which needs another."""
        reductions, copies = _ByAxes(list), _ByAxes(list)
        for node in nodes:
            axes = node.arguments[0].axes
            if node.name in ACROSS_ROWS:
                reductions[axes if axes in _PAIRS else Axes.ELEMENT].append(node)
            elif node.name == STORED:
                copies[Axes.ELEMENT if axes is Axes.ROW else axes or Axes.TENSOR].append(node)
        for over, own in reductions.items():
            self._reduce(own, over, round_)
        for over, own in copies.items():
            self._add([(node, node.arguments[0]) for node in own], over, round_)
        if products := tuple(node for node in nodes if node.name == PRODUCT):
            last = self.stages.pop()
            self.stages.append(last._replace(products=last.products + products))

    def _reduce(self, reductions: list[Expression], over: Axes, round_: int) -> None:
        stores = []
        for node in reductions:
            parts, (term,) = parts_of(node), node.arguments
            self.known.add(parts)
            if node.name in ALONG_ROW:
                stores.append((parts, expression(ALONG_ROW[node.name], term, level=Level.ROW)))
            else:
                stores.append((parts, added_to_block(parts, term)))
        terms = ordered((node.arguments[0] for node in reductions), known=self.known)
        # Sums along rows are small, so later kernels load them.
        kept = [node for node in terms if node.name == "row_sum" and node not in self.known]
        shaped = any(n.axes in (Axes.ROW, Axes.COLUMN) or n.name in ALONG_ROWS for n in terms)
        flat = not (self.in_rows or shaped or any(n.name == "column_sum" for n in reductions))
        stores += [(node, node) for node in kept]
        self._add(stores, over, round_, tuple(reductions), ragged=flat and over not in _PAIRS)
        self.known.update(kept)

    def _add(
        self,
        stores: _Stores,
        over: Axes,
        round_: int,
        reduces: tuple[Expression, ...] = (),
        *,
        ragged: bool = False,
        writing: bool = False,
    ) -> None:
        trace = self.trace
        first = self.dtypes if writing and over is Axes.ELEMENT else ()
        stored = {key for key, _ in stores}

        def operand_of(key: Expression) -> Operand:
            if over >= Axes.ELEMENT:
                return self._operand(key)
            walked = key in stored or (over is Axes.COLUMN and key.axes is Axes.COLUMN)
            return Operand(self._operand(key).dtype, Level.ELEMENT if walked else Level.UNIFORM)

        keys, values = _lowered(
            [*(value for _, value in stores)],
            self.known,
            operand_of,
            [*first, *(k for k, _ in stores)],
        )
        when = None
        if writing and trace.condition:
            keys, (when,) = _lowered([trace.condition], self.known, self._operand, keys)
        kernel = Kernel(
            trace.name,
            tuple(map(operand_of, keys)),
            tuple((keys.index(key), value) for (key, _), value in zip(stores, values, strict=True)),
            trace.real if over > Axes.TENSOR else FLOAT64,
            when,
            ragged,
            keeps_rows=self.in_rows and not trace.scales.isdisjoint(keys),
        )
        self.stages.append(Stage(kernel, tuple(keys), over, round_, reduces))

    def _operand(self, key: Expression) -> Operand:
        """How a kernel over the elements reaches it."""
        real = self.trace.real
        if key.name == "parts":
            if key.arguments[0].name == "column_sum":
                return Operand(real, Level.ELEMENT, Reach.BLOCK)
            return Operand(FLOAT64 if key.arguments[0].name == GLOBAL_SUM else real, Level.ROW)
        dtype = self.dtypes.get(key, real if key.level else FLOAT64)
        if held := dtype_in_memory(key):
            dtype = named(held)
        if key.axes is Axes.COLUMN:
            return Operand(dtype, Level.ELEMENT, Reach.BLOCK if self.stacked else Reach.FIRST)
        reach = Reach.DIRECT
        if self.reach is not None and key in self.dtypes and key.level:
            reach = self.reach if key.value == GRADIENT else Reach.INDEXED
        return Operand(dtype, key.level, reach, key.kind, key in self.trace.scales)


def _readiness(nodes: Iterable[Expression]) -> dict[Expression, tuple[int, int]]:
    """For each node: the round in which it can be computed, and after how many of its stages."""
    ready: dict[Expression, tuple[int, int]] = {}
    for node in nodes:
        round_, stage = max(map(ready.__getitem__, node.arguments), default=(0, 0))
        is_global = node.name == GLOBAL_SUM
        ready[node] = (round_ + 1, 0) if is_global else (round_, stage + (node.name in _CUTS))
    return ready


def _lowered(
    roots: Sequence[Expression],
    known: set[Expression],
    operand_of: Callable[[Expression], Operand],
    first: Iterable[Expression],
) -> tuple[list[Expression], list[Expression]]:
    """A kernel's operands, from the first ones on, and the roots as it computes them."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(first))}
    lowered: dict[Expression, Expression] = {}
    for node in ordered(roots, known=known):
        if node in known:
            lowered[node] = load(numbers.setdefault(node, len(numbers)), operand_of(node))
        elif node.arguments:
            level = node.level if node.name in ALONG_ROWS else None
            arguments = map(lowered.__getitem__, node.arguments)
            lowered[node] = expression(node.name, *arguments, kind=node.kind, level=level)
        else:
            lowered[node] = node
    return list(numbers), [lowered[root] for root in roots]
