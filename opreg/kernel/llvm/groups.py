"""Sums a group of an operand's rows, for the row driver."""

from collections.abc import Sequence

from opreg.kernel.llvm.body import Scope, element_type
from opreg.kernel.llvm.builder import Carried
from opreg.kernel.program import Kernel

KEPT = 1024  # columns of the sum that are kept on the stack
LINES = 4  # cache lines of a row that are added at a time: as many as AVX2 has registers for
ELEMENTS_AHEAD = 1 << 12  # Frequent rows are in the cache, so only some of these wait on memory.


class GroupSums:
    """The sum is taken once, before the body, which may sweep the row several times.

    Only the tail of a row, and the far end of a very long one, are summed where they are read.
    """

    def __init__(
        self,
        row: Scope,
        kernel: Kernel,
        number: int,
        bases: Sequence[str],
        order: str,
        width: str,
        line: int,
    ) -> None:
        """`row` is the driver's scope of one lane, and `line` the lanes in a cache line."""
        self.row, self.builder, self.kernel, self.number = row, row.builder, kernel, number
        self.bases, self.order, self.width, self.line = bases, order, width, line
        self.real = element_type(kernel.real)
        self.stack = self.builder.let(f"alloca [{KEPT} x {self.real}], align 64")
        nonzero = self.builder.let(f"or i64 {width}, 1")
        self.members_ahead = self.builder.let(f"udiv i64 {ELEMENTS_AHEAD}, {nonzero}")
        self.kept = self.builder.smaller(self.builder.let(f"and i64 {width}, {-line}"), str(KEPT))

    def begin(self, first: str, stop: str, starts: str) -> None:
        """Takes up the group of the members from first to stop."""
        builder, start = self.builder, "0"
        self.first, self.stop = first, stop
        last = builder.let(f"sub i64 {builder.read(starts, 'i64', '%stop')}, 1")
        for lanes in (LINES * self.line, self.line):
            scope = Scope(builder, lanes, self.kernel.real, self.row.converts_halves)
            with builder.loop(start, self.kept, lanes) as column:
                total = self._sum(scope, column.value, last)
                pointer = builder.offset(self.stack, self.real, column.value)
                builder.do(f"store {scope.type()} {total}, ptr {pointer}, align 64")
            start = column.value

    def read(self, scope: Scope, column: str) -> str:
        builder = self.builder
        pointer = builder.offset(self.stack, self.real, column)
        return builder.either(
            builder.let(f"icmp slt i64 {column}, {self.kept}"),
            scope.type(),
            lambda: scope.load(pointer, self.kernel.real),
            lambda: self._sum(scope, column),
        )

    def _sum(self, scope: Scope, column: str, last: str | None = None) -> str:
        """Given the last member that may be read, it asks for the rows of later ones."""
        builder, let, vector = self.builder, self.builder.let, scope.type()
        dtype, factor = self.kernel.operands[self.number].dtype, self.kernel.factor
        some = let(f"icmp slt i64 {self.first}, {self.stop}")
        zero = let(f"select i1 {some}, {vector} {scope.literal(-0.0)}, {vector} zeroinitializer")
        total = Carried(vector, zero)
        with builder.loop(self.first, self.stop, 1, total) as member:
            if last:
                later = builder.smaller(let(f"add i64 {member.value}, {self.members_ahead}"), last)
                coming = self._place(later, column)
                for byte in range(0, scope.lanes * dtype.itemsize, 64):
                    builder.prefetch(builder.offset(coming, "i8", byte))
            term = scope.load(self._place(member.value, column), dtype)
            if factor is not None:
                kind = self.kernel.operands[factor].dtype
                place = builder.offset(self.bases[factor], element_type(kind), member.value)
                spread = scope.splat(self.row.load(place, kind), self.real)
                term = let(f"fmul {vector} {term}, {spread}")
            total.value = let(f"fadd {vector} {total.value}, {term}")
        return total.value

    def _place(self, member: str, column: str) -> str:
        builder, dtype = self.builder, self.kernel.operands[self.number].dtype
        start = builder.let(f"mul i64 {builder.read(self.order, 'i64', member)}, {self.width}")
        element = builder.let(f"add i64 {start}, {column}")
        return builder.offset(self.bases[self.number], element_type(dtype), element)
