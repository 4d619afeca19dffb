"""Renders traced nodes as C++ statements."""

import contextlib
import math
import struct
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from opreg.core.dtypes import FLOAT32, FLOAT64, DType
from opreg.kernel.expression import INTEGERS, Expression, Kind, Level
from opreg.kernel.primitives import PRIMITIVES
from opreg.kernel.program import Kernel

STORED = {
    "float32": "float",
    "float64": "double",
    "float16": "Half",
    "bfloat16": "Brain",
    "bool": "bool",
    "uint8": "unsigned char",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
}
"""The C++ type of an element in memory."""
COMPUTED = {FLOAT32: "Single", FLOAT64: "double"}
Leaf = Callable[[Expression], str]

_TO_SINGLE = {"float64": "to_single", "float16": "from_half", "bfloat16": "from_brain"}
_FROM_SINGLE = {"float64": "to_double", "float16": "to_half", "bfloat16": "to_brain"}


def converted(value: str, source: DType, target: DType) -> str:
    """C++ for a value in another float type."""
    if source == target:
        return value
    if target == FLOAT64 and source.kind in "iub":
        return f"(double){value}"
    if source != FLOAT32:
        value = f"{_TO_SINGLE.get(source.name, '(float)')}({value})"
    return value if target == FLOAT32 else f"{_FROM_SINGLE[target.name]}({value})"


def literal(value: float, real: DType) -> str:
    """C++ for a number, rounded to real. Infinity and NaN have no digits, so they go as bits."""
    with np.errstate(over="ignore"):
        number = float(real.type(value))
    if real == FLOAT64:
        bits = struct.unpack("q", struct.pack("d", number))[0]
        return f"({number!r})" if math.isfinite(number) else f"__longlong_as_double({bits}LL)"
    if math.isfinite(number):
        return f"Single({number!r}f)"
    return f"Single(__uint_as_float(0x{struct.pack('>f', number).hex()}u))"


class Body:
    """The statements of one kernel. A node has one name, in whichever block computes it."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self._names = {node: f"v{number}" for number, node in enumerate(kernel.nodes)}
        self._depth = 0

    def do(self, statement: str) -> None:
        self.lines.append("  " * self._depth + statement)

    @contextlib.contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.do(opening + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.do(closing)

    def real(self, level: Level) -> DType:
        return self.kernel.real if level else FLOAT64

    def get(self, node: Expression, level: Level = Level.ELEMENT) -> str:
        """The node's value, in the type that arithmetic at that level is done in."""
        if node.kind is Kind.REAL and node.name == "constant":
            return literal(node.value, self.real(level))
        if node.name == "constant":
            return f"0x{node.value:X}u" if node.kind in INTEGERS else str(node.value).lower()
        narrowed = node.kind is Kind.REAL and self.real(node.level) != self.real(level)
        return self._names[node] + "_single" * narrowed

    def compute(self, nodes: Iterable[Expression], level: Level, leaf: Leaf) -> None:
        """Emits those of the nodes that are of one level. leaf() gives those that drivers own."""
        types = {
            Kind.REAL: COMPUTED[self.real(level)],
            Kind.TRUTH: "bool",
            Kind.BITS: "unsigned",
            Kind.SHORT: "unsigned short",
        }
        for node in nodes:
            if node.level is level and node.name != "constant":
                if node.name in PRIMITIVES:
                    arguments = [self.get(argument, level) for argument in node.arguments]
                    value = PRIMITIVES[node.name].cuda.format(*arguments, R=types[Kind.REAL])
                else:
                    value = leaf(node)
                self.do(f"const {types[node.kind]} {self._names[node]} = {value};")

    def narrow_uniforms(self) -> None:
        """Rounds the float64 values that the loops need, just once."""
        used = [argument for node in self.kernel.nodes if node.level for argument in node.arguments]
        for node in dict.fromkeys(used + [node for _, node in self.kernel.stores]):
            if node.name != "constant" and self.get(node) != self._names[node]:
                self.do(f"const Single {self.get(node)} = to_single({self._names[node]});")
