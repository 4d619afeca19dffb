"""The straight-line graph that a rule is traced into."""

import enum
import weakref
from collections.abc import Iterable
from typing import Any

from opreg.core.forking import forkable_lock

ROW_REDUCTIONS = ("row_sum", "row_max")
ALONG_ROWS = (*ROW_REDUCTIONS, "row_width")


class Kind(enum.Enum):
    """What a node holds."""

    REAL = "real"
    TRUTH = "truth"
    BITS = "bits"  # 32 of them, for rounding and for conversions


class Level(enum.IntEnum):
    """How often a node's value changes."""

    UNIFORM = 0  # Once a call. Such reals are computed in float64, so 1 - beta loses nothing.
    ROW = 1
    ELEMENT = 2


class Expression:
    """An immutable node. Equal nodes are one object, so repeats merge and kernels hash quickly.

    `name` is a primitive, or one of the leaves and reductions that drivers supply:

    constant   `value` itself            load         operand number `value`
    scalar     run-time number `value`   position     the element's place in the first operand
    row_width  elements in a row         block_start  whether the row is the first of its block
    row_sum    its argument's sum along the row; row_max is alike
    """

    __slots__ = ("__weakref__", "arguments", "kind", "level", "name", "value")

    def __init__(
        self, name: str, arguments: tuple["Expression", ...], kind: Kind, level: Level, value: Any
    ) -> None:
        self.name, self.arguments, self.value = name, arguments, value
        self.kind, self.level = kind, level


_interned: weakref.WeakValueDictionary[Any, Expression] = weakref.WeakValueDictionary()
_interning = forkable_lock()


def expression(
    name: str,
    *arguments: Expression,
    kind: Kind = Kind.REAL,
    level: Level | None = None,
    value: Any = None,
) -> Expression:
    """The one node with these fields. Its level is by default the highest of its arguments'."""
    if level is None:
        level = max((argument.level for argument in arguments), default=Level.UNIFORM)
    key = (name, arguments, kind, level, repr(value))  # repr tells 0.0 from -0.0, and equates NaNs
    with _interning:
        return _interned.setdefault(key, Expression(name, arguments, kind, level, value))


def ordered(roots: Iterable[Expression], within: Level = Level.UNIFORM) -> list[Expression]:
    """Every node behind roots, each after its arguments. Nodes below `within` count as leaves."""
    done: dict[Expression, None] = {}
    stack = list(roots)[::-1]
    while stack:
        arguments = stack[-1].arguments if stack[-1].level >= within else ()
        waiting = [argument for argument in arguments if argument not in done]
        if waiting:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)
