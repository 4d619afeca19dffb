"""Renders traced nodes as vector instructions."""

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opreg.core.dtypes import FLOAT16, FLOAT32, FLOAT64, DType, is_bfloat16, is_float
from opreg.kernel.expression import Expression, Kind, Level, expression
from opreg.kernel.llvm import expansions
from opreg.kernel.llvm.builder import Builder
from opreg.kernel.primitives import PRIMITIVES
from opreg.kernel.tracer import Tensor


def element_type(dtype: DType) -> str:
    """LLVM's type for an element in memory. The 16-bit floats are read as integers."""
    return {FLOAT32: "float", FLOAT64: "double"}.get(dtype, f"i{8 * dtype.itemsize}")


class Scope:
    """The values at hand in one stretch of code, all with the same number of lanes."""

    def __init__(self, builder: Builder, lanes: int, real: DType, converts_halves: bool) -> None:
        self.builder, self.lanes, self.real = builder, lanes, real
        self.converts_halves = converts_halves
        self.values: dict[Expression, str] = {}
        self._elements = {
            Kind.REAL: element_type(real),
            Kind.TRUTH: "i1",
            Kind.BITS: "i32",
            Kind.SHORT: "i16",
        }

    def vector(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def type(self, kind: Kind = Kind.REAL) -> str:
        return self.vector(self._elements[kind])

    def literal(self, value: Any, kind: Kind = Kind.REAL) -> str:
        if kind is Kind.REAL:
            with np.errstate(over="ignore"):
                text = "0x" + struct.pack(">d", self.real.type(value)).hex().upper()
        else:
            text = str(value).lower()
        return f"splat ({self._elements[kind]} {text})"

    def splat(self, value: str, element: str) -> str:
        """Every lane set to a one-lane vector."""
        one, mask = f"<1 x {element}>", f"{self.vector('i32')} zeroinitializer"
        return self.builder.let(f"shufflevector {one} {value}, {one} poison, {mask}")

    def lift(self, node: Expression, outer: "Scope") -> None:
        """Brings in a value that changes less often than this scope's."""
        if node not in self.values and node.name != "constant":
            value = outer.values[node]
            if node.kind is Kind.REAL and outer.real != self.real:
                value = self.builder.let(f"fptrunc <1 x double> {value} to <1 x float>")
            self.values[node] = self.splat(value, self._elements[node.kind])

    def get(self, node: Expression) -> str:
        return self.literal(node.value, node.kind) if node.name == "constant" else self.values[node]

    def compute(self, nodes: Iterable[Expression], leaf: Callable[[Expression], str]) -> None:
        """Emits the nodes, in order, that are not at hand. leaf() gives those that drivers own."""
        for node in nodes:
            if node not in self.values and node.name != "constant":
                self.values[node] = self._primitive(node) if node.name in PRIMITIVES else leaf(node)

    def _primitive(self, node: Expression) -> str:
        arguments = [self.get(argument) for argument in node.arguments]
        if self.real == FLOAT32 and node.name in expansions.FLOAT32_FUNCTIONS:
            return self._inline(expansions.FLOAT32_FUNCTIONS[node.name], arguments[0], Kind.REAL)
        spelling = PRIMITIVES[node.name].llvm
        if spelling.startswith("libm "):
            return self._call_per_lane(spelling.removeprefix("libm "), arguments)
        if spelling == "shuffle":
            return (self._upper_halves if node.kind is Kind.SHORT else self._words)(*arguments)
        types = {"R": self.type(), "B": self.type(Kind.TRUTH), "I": self.type(Kind.BITS)}
        types.update(
            T=self.type(node.arguments[-1].kind), S=f"v{self.lanes}f{8 * self.real.itemsize}"
        )
        if spelling.startswith("call "):
            self.builder.declare(spelling.removeprefix("call ").format("", **types))
        return self.builder.let(spelling.format(*arguments, **types))

    def _shuffle(self, kind: str, value: str, picks: Sequence[int]) -> str:
        """Picks from a vector's lanes, which are followed by as many zeros."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.builder.let(f"shufflevector {kind} {value}, {kind} zeroinitializer, {mask}")

    def _upper_halves(self, words: str) -> str:
        halves = f"<{2 * self.lanes} x i16>"
        value = self.builder.let(f"bitcast {self.type(Kind.BITS)} {words} to {halves}")
        return self._shuffle(halves, value, range(1, 2 * self.lanes, 2))

    def _words(self, upper_halves: str) -> str:
        picks = [pick for lane in range(self.lanes) for pick in (self.lanes, lane)]
        value = self._shuffle(self.type(Kind.SHORT), upper_halves, picks)
        return self.builder.let(f"bitcast <{len(picks)} x i16> {value} to {self.type(Kind.BITS)}")

    def _call_per_lane(self, name: str, arguments: list[str]) -> str:
        let, real, vector = self.builder.let, element_type(self.real), self.type()
        function = f"{real} @{name}{'f' if self.real == FLOAT32 else ''}"
        self.builder.declare(f"{function}({', '.join([real] * len(arguments))})")
        result = "poison"
        for lane in range(self.lanes):
            parts = [f"{real} {let(f'extractelement {vector} {a}, i32 {lane}')}" for a in arguments]
            value = let(f"call {function}({', '.join(parts)})")
            result = let(f"insertelement {vector} {result}, {real} {value}, i32 {lane}")
        return result

    def _inline(self, function: Callable[[Tensor], Tensor], value: str, kind: Kind) -> str:
        """Emits a traced function of one value."""
        argument = expression("argument", kind=kind, level=Level.ELEMENT)
        nodes = expansions.traced(function, argument)
        inner = Scope(self.builder, self.lanes, FLOAT32, self.converts_halves)
        inner.compute(nodes, lambda _: value)
        return inner.values[nodes[-1]]

    def load(self, pointer: str, dtype: DType) -> str:
        """Reads consecutive elements, and converts them to the scope's real type."""
        let, stored = self.builder.let, self.vector(element_type(dtype))
        value = let(f"load {stored}, ptr {pointer}, align {dtype.itemsize}")
        if not is_float(dtype):
            return let(
                f"{'si' if dtype.kind == 'i' else 'ui'}tofp {stored} {value} to {self.type()}"
            )
        if dtype == FLOAT16 and self.converts_halves:
            value = let(f"bitcast {stored} {value} to {self.vector('half')}")
            value = let(f"fpext {self.vector('half')} {value} to {self.vector('float')}")
        elif dtype.itemsize == 2:
            bits = let(f"zext {stored} {value} to {self.type(Kind.BITS)}")
            widen = expansions.widen_bfloat16 if is_bfloat16(dtype) else expansions.widen_float16
            value = self._inline(widen, bits, Kind.BITS)
        if self.real == FLOAT64 and dtype != FLOAT64:
            value = let(f"fpext {self.vector('float')} {value} to {self.type()}")
        return value

    def load_shorts(self, pointer: str, dtype: DType, lanes: int) -> str:
        """Reads so many elements as they are."""
        stored = f"<{lanes} x {element_type(dtype)}>"
        value = self.builder.let(f"load {stored}, ptr {pointer}, align {dtype.itemsize}")
        narrow = dtype.itemsize == 1
        return self.builder.let(f"zext {stored} {value} to <{lanes} x i16>") if narrow else value

    def largest(self, shorts: str) -> str:
        """The largest of the lanes, as one lane."""
        name, vector = f"i16 @llvm.vector.reduce.umax.v{self.lanes}i16", self.type(Kind.SHORT)
        self.builder.declare(f"{name}({vector})")
        found = self.builder.let(f"call {name}({vector} {shorts})")
        return self.builder.let(f"bitcast i16 {found} to <1 x i16>")

    def store(self, pointer: str, dtype: DType, node: Expression) -> None:
        """Rounds a value to dtype, to nearest with ties to even, and writes it."""
        let, stored, value = self.builder.let, self.vector(element_type(dtype)), self.get(node)
        single = self.vector("float")
        if self.real == FLOAT64 and dtype != FLOAT64:
            value = let(f"fptrunc {self.type()} {value} to {single}")
        if node.kind is Kind.SHORT:
            if dtype.itemsize == 1:
                value = let(f"trunc {self.type(Kind.SHORT)} {value} to {stored}")
        elif dtype == FLOAT16 and self.converts_halves:
            value = let(f"fptrunc {single} {value} to {self.vector('half')}")
            stored = self.vector("half")
        elif dtype.itemsize == 2:
            bits = self._inline(expansions.narrowing(dtype, node), value, Kind.REAL)
            value = let(f"trunc {self.type(Kind.BITS)} {bits} to {stored}")
        self.builder.do(f"store {stored} {value}, ptr {pointer}, align {dtype.itemsize}")
