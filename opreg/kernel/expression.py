"""The straight-line graph that a rule is traced into."""

import enum
import functools
import operator
import weakref
from collections.abc import Container, Iterable, Mapping
from typing import Any

from opreg.core.errors import OpregValueError
from opreg.core.forking import forkable_lock

ROW_REDUCTIONS = ("row_sum", "row_max")
ALONG_ROWS = (*ROW_REDUCTIONS, "row_width")


class Kind(enum.Enum):
    """What a node holds."""

    REAL = "real"
    TRUTH = "truth"
    BITS = "bits"  # 32 of them, for rounding and for conversions
    SHORT = "short"  # 16 of them, so a vector holds twice as many


INTEGERS = (Kind.BITS, Kind.SHORT)


class Level(enum.IntEnum):
    """How often a node's value changes."""

    UNIFORM = 0  # Once a call. Such reals are computed in float64, so 1 - beta loses nothing.
    ROW = 1
    ELEMENT = 2


class Axes(enum.IntEnum):
    """What a value has one of. Or-ing two gives the axes of what is computed from both."""

    GLOBAL = 0
    TENSOR = 1
    ROW = 3
    COLUMN = 5
    ELEMENT = 7
    # What .T and @ give. These combine only with themselves and with single numbers.
    TRANSPOSED = 9
    ROW_PAIRS = 17
    COLUMN_PAIRS = 33

    @property
    def description(self) -> str:
        return _DESCRIPTIONS.get(self, "a number")

    @property
    def level(self) -> Level:
        """Kernels walk along rows, so a value for each column changes at each element."""
        return Level.ELEMENT if self > Axes.ROW else Level(self is Axes.ROW)


_AXES = (Axes.GLOBAL, Axes.ROW, Axes.ELEMENT)
_DESCRIPTIONS = {
    Axes.ROW: "a value for each row",
    Axes.COLUMN: "a value for each column",
    Axes.ELEMENT: "a matrix of (rows, columns)",
    Axes.TRANSPOSED: "a matrix of (columns, rows)",
    Axes.ROW_PAIRS: "a matrix of (rows, rows)",
    Axes.COLUMN_PAIRS: "a matrix of (columns, columns)",
}


class Expression:
    """An immutable node. Equal nodes are one object, so repeats merge and kernels hash quickly.

    `name` is a primitive, or one of the leaves and reductions that drivers supply:

    constant   `value` itself            load         operand number `value`
    scalar     run-time number `value`   position     the element's place in the first operand
    row_width  elements in a row         block_start  whether the row is the first of its block
    row_sum    its argument's sum along the row; row_max is alike
    tile_max   the largest of its argument's shorts in the tile, of a kernel that writes

    A rule's trace may also have nodes of `reductions.py` and `matrices.py`, which no kernel does.
    """

    __slots__ = ("__weakref__", "arguments", "axes", "kind", "level", "name", "value")

    def __init__(
        self, name: str, arguments: tuple["Expression", ...], kind: Kind, axes: Axes, value: Any
    ) -> None:
        self.name, self.arguments, self.value = name, arguments, value
        self.kind, self.axes, self.level = kind, axes, axes.level


_interned: weakref.WeakValueDictionary[Any, Expression] = weakref.WeakValueDictionary()
_interning = forkable_lock()


def expression(
    name: str,
    *arguments: Expression,
    kind: Kind = Kind.REAL,
    level: Level | None = None,
    axes: Axes | None = None,
    value: Any = None,
) -> Expression:
    """The one node with these fields. Without a level or axes, it varies as its arguments do."""
    if level is not None:
        axes = _AXES[level]
    elif axes is None:
        axes = _joined([each.axes for each in arguments])
    key = (name, arguments, kind, axes, repr(value))  # repr tells 0.0 from -0.0, and equates NaNs
    with _interning:
        return _interned.setdefault(key, Expression(name, arguments, kind, axes, value))


def _joined(axes: list[Axes]) -> Axes:
    try:
        return Axes(functools.reduce(operator.or_, axes, 0))
    except ValueError:
        found = " with ".join(each.description for each in dict.fromkeys(axes) if each.level)
        raise OpregValueError(
            f"a rule cannot combine {found}; use .T or @ to bring them to one shape"
        ) from None


def ordered(
    roots: Iterable[Expression], within: Level = Level.UNIFORM, known: Container[Expression] = ()
) -> list[Expression]:
    """Every node behind roots, each after its arguments.

    Nodes below `within`, and those that are known, count as leaves.
    """
    done: dict[Expression, None] = {}
    stack = list(roots)[::-1]
    while stack:
        node = stack[-1]
        arguments = node.arguments if node.level >= within and node not in known else ()
        waiting = [argument for argument in arguments if argument not in done]
        if waiting:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


def replaced(
    roots: Iterable[Expression], changes: Mapping[Expression, Expression]
) -> list[Expression]:
    """The roots, with other nodes in the place of some."""
    new = dict(changes)
    for node in ordered(roots := list(roots), known=changes):
        if node not in changes:
            arguments = (new[each] for each in node.arguments)
            # A leaf or a reduction keeps its axes. Other nodes vary as their arguments do.
            joined = functools.reduce(operator.or_, (each.axes for each in node.arguments), 0)
            axes = (
                None
                if node.arguments and joined == node.axes and node.name not in ALONG_ROWS
                else node.axes
            )
            new[node] = expression(
                node.name, *arguments, kind=node.kind, axes=axes, value=node.value
            )
    return [new[root] for root in roots]
