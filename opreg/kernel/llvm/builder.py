"""Writes one LLVM function as text."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass
class Carried:
    """A value that a loop passes from each turn to the next."""

    type: str
    value: str
    """Before the loop, its start. Assign to it inside. Afterwards, its final value."""


class Builder:
    def __init__(self) -> None:
        self.stack, self.lines = ["entry:"], list[str]()
        self.declarations: dict[str, None] = {}
        self.block = "entry"
        self._numbers = itertools.count()

    def do(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def let(self, instruction: str) -> str:
        """Emits an instruction, and returns the name of its result."""
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def declare(self, prototype: str) -> None:
        self.declarations["declare " + prototype] = None

    def on_stack(self, element: str, count: int, align: int = 0) -> str:
        """Room that is taken once, on entry, even if it is asked for in a loop."""
        name = f"%v{next(self._numbers)}"
        self.stack.append(
            f"  {name} = alloca {element}, i32 {count}" + f", align {align}" * bool(align)
        )
        return name

    def offset(self, pointer: str, element: str, index: str | int) -> str:
        return self.let(f"getelementptr {element}, ptr {pointer}, i64 {index}")

    def read(self, pointer: str, element: str, index: str | int) -> str:
        return self.let(f"load {element}, ptr {self.offset(pointer, element, index)}")

    def write(self, pointer: str, element: str, index: str | int, value: str) -> None:
        self.do(f"store {element} {value}, ptr {self.offset(pointer, element, index)}")

    def prefetch(self, pointer: str, *, keep: bool = True) -> None:
        """Asks for a cache line. The address need not be valid. keep puts it in every cache."""
        self.declare("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.do(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 {3 * keep}, i32 1)")

    def copy(self, target: str, source: str, size: str | int) -> None:
        self.declare("void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)")
        self.do(f"call void @llvm.memcpy.p0.p0.i64(ptr {target}, ptr {source}, i64 {size}, i1 0)")

    def clear(self, target: str, size: str | int) -> None:
        self.declare("void @llvm.memset.p0.i64(ptr, i8, i64, i1)")
        self.do(f"call void @llvm.memset.p0.i64(ptr {target}, i8 0, i64 {size}, i1 0)")

    def smaller(self, first: str, second: str) -> str:
        less = self.let(f"icmp slt i64 {first}, {second}")
        return self.let(f"select i1 {less}, i64 {first}, i64 {second}")

    def either(
        self, truth: str, kind: str, chosen: Callable[[], str], otherwise: Callable[[], str]
    ) -> str:
        """A branch. Each function emits one side, and gives its value, of the type `kind`."""
        label, sources = f"if{next(self._numbers)}", []
        self.do(f"br i1 {truth}, label %{label}.0, label %{label}.1")
        for number, side in enumerate((chosen, otherwise)):
            self._begin(f"{label}.{number}")
            sources.append(f"[{side()}, %{self.block}]")
            self.do(f"br label %{label}")
        self._begin(label)
        return self.let(f"phi {kind} {', '.join(sources)}")

    @contextlib.contextmanager
    def loop(self, start: str, stop: str, step: int, *carried: Carried) -> Iterator[Carried]:
        """Counts from start while a whole step still fits before stop. Yields the counter."""
        label = f"loop{next(self._numbers)}"
        last = self.let(f"sub i64 {stop}, {step}")
        counter, before = Carried("i64", start), self.block
        variables = [counter, *carried]
        starts = [variable.value for variable in variables]
        names = [f"%{label}.{number}" for number in range(len(variables))]
        self.do(f"br label %{label}")
        self._begin(label)
        phis = len(self.lines)
        more = self.let(f"icmp sle i64 {names[0]}, {last}")
        self.do(f"br i1 {more}, label %{label}.body, label %{label}.end")
        self._begin(f"{label}.body")
        for variable, name in zip(variables, names, strict=True):
            variable.value = name
        yield counter
        counter.value = self.let(f"add nsw i64 {names[0]}, {step}")
        self.do(f"br label %{label}")
        for variable, name, first in zip(variables, names, starts, strict=True):
            sources = f"[{first}, %{before}], [{variable.value}, %{self.block}]"
            self.lines.insert(phis, f"  {name} = phi {variable.type} {sources}")
            variable.value = name
        self._begin(f"{label}.end")

    def _begin(self, label: str) -> None:
        self.lines.append(label + ":")
        self.block = label

    def function(self, header: str, result: str = "void") -> str:
        lines = [f"define {header} nounwind {{", *self.stack, *self.lines, f"  ret {result}", "}"]
        return "\n".join([*lines, *self.declarations, ""])
