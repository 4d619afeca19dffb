"""The loops around a body: over consecutive elements, or over listed rows.

Both stride over the grid. In the row driver a team of threads shares each row. A thread keeps the
same columns throughout and adds up repeated rows in a fixed order, so no sum races or is atomic.
Long groups of repeats are shared out: an earlier kernel sums each span that lies within one.
"""

import contextlib
import importlib.resources
import math
import re
from collections.abc import Iterator

from opreg.kernel.cuda.body import COMPUTED, STORED, Body, converted, literal
from opreg.kernel.cuda.tasks import (
    THREADS,
    ClosedFormKernel,
    PreviewKernel,
    ReplayKernel,
    SpanSums,
    StaleRowsKernel,
    TaskLayout,
)
from opreg.kernel.expression import Expression, Kind, Level, ordered
from opreg.kernel.program import TILE, Kernel, Reach

PRELUDE = importlib.resources.files(__package__).joinpath("prelude.cuh").read_text("ascii")
_ROWS = {Reach.DIRECT: "step", Reach.BLOCK: "block", Reach.FIRST: "0"}


def source_of(kernel: Kernel, tasks: int = 1) -> str:
    """The kernel's complete CUDA source, for launches of up to so many tasks."""
    return "\n".join([PRELUDE, *_Driver(kernel).render(tasks), ""])


def symbol_of(kernel: Kernel) -> str:
    """The kernel's name in the source. Only letters and digits of the op's name get there."""
    return "_".join(["opreg", *re.findall("[A-Za-z0-9]+", kernel.name[:60]), "kernel"])


class _Driver:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.layout, self.body = kernel, TaskLayout(kernel), Body(kernel)
        self.real = COMPUTED[kernel.real]
        self.first_column = "0"
        self.loops = isinstance(kernel, ReplayKernel)
        self.placed = len(kernel.operands) - 2 if isinstance(kernel, StaleRowsKernel) else 0
        """The operand whose row gives the positions. The others of a replay may be copies."""

    def render(self, tasks: int) -> list[str]:
        kernel, body = self.kernel, self.body
        with body.block("struct Task", "};\n"):
            for field in self.layout.fields:
                body.do(field + ";")
        body.do(f'extern "C" __global__ void __launch_bounds__({THREADS})')
        with body.block(f"{symbol_of(kernel)}(const Batch<Task, {tasks}> batch)"):
            body.do("const Task& task = batch.mine();")
            body.do(f"const Index threads = task.blocks * {THREADS};")
            body.do(
                f"const Index thread = (blockIdx.x - task.first_block) * {THREADS} + threadIdx.x;"
            )
            if not self.loops:
                self._uniforms()
            bases = ", ".join(f"task.operand{number}" for number in self._at_level(Level.ELEMENT))
            even = f" && task.width % {self.layout.lanes} == 0" if kernel.by_rows else ""
            body.do(f"const bool wide = aligned({bases}){even};")
            if kernel.by_rows:
                self._listed_rows()
            else:
                body.do("const Team team = {thread, threads};")
                self._measure("task.count")
                self._elements()
        return body.lines

    def _uniforms(self) -> None:
        body, when = self.body, self.kernel.when
        body.compute(self.kernel.nodes, Level.UNIFORM, self._uniform_leaf)
        if when:
            body.do(f"if (!{body.get(when)}) return;")
        body.narrow_uniforms()

    def _measure(self, length: str) -> None:
        self.body.do(f"const Index length = {length};")
        self.body.do(f"const Index packed = wide ? length - length % {self.layout.lanes} : 0;")

    def _at_level(self, level: Level) -> list[int]:
        return [
            at
            for at, operand in enumerate(self.kernel.operands)
            if operand.level is level and not operand.per_tile
        ]

    def _stores(self, level: Level) -> list[tuple[int, str]]:
        """The operands of one level that are written, and their new values as stored."""
        kernel = self.kernel
        return [
            (at, self.body.get(node))
            if node.kind is Kind.SHORT
            else (at, converted(self.body.get(node), kernel.real, kernel.operands[at].dtype))
            for at, node in kernel.stores
            if at in self._at_level(level)
        ]

    def _place(self, number: int) -> str:
        """The address of an operand's element at the present column."""
        if self.kernel.operands[number].per_tile:
            row = f"row{number} * ((task.width + {TILE - 1}) / {TILE}) + " * self.kernel.by_rows
            return f"task.operand{number} + {row}column / {TILE}"
        row = f"row{number} * task.width + " if self.kernel.by_rows else ""
        return f"task.operand{number} + {row}column"

    def _read(self, number: int, element: str) -> str:
        operand = self.kernel.operands[number]
        if operand.kind is Kind.SHORT:
            return f"(unsigned {'char' if operand.dtype.itemsize == 1 else 'short'}){element}"
        return converted(element, operand.dtype, self.body.real(operand.level))

    def _uniform_leaf(self, node: Expression) -> str:
        if node.name == "scalar":
            return f"numbers[{node.value}]" if self.loops else f"task.scalar{node.value}"
        if node.name == "row_width":
            return "(double)task.width"
        return self._read(node.value, f"*task.operand{node.value}")

    def _elements(self) -> None:
        if self.kernel.tile_maxima:
            self._tiles()
        else:
            self._store_elements()

    def _tiles(self) -> None:
        """A thread takes whole tiles. One pass finds a tile's maxima, and another stores."""
        body, maxima, lanes = self.body, self.kernel.tile_maxima, self.layout.lanes
        first, stride = f"team.member * {TILE}", f"team.size * {TILE}"
        with body.block(f"for (Index begin = {first}; begin < length; begin += {stride})"):
            body.do(f"const Index end = begin + {TILE} < length ? begin + {TILE} : length;")
            with body.block(""):
                body.do("const Team team = {0, 1};")
                body.do(f"const Index length = end, packed = wide ? end - end % {lanes} : begin;")
                for node in maxima:
                    body.do(f"unsigned short {body.get(node)}_most = 0;")
                self.first_column, terms = "begin", [node.arguments[0] for node in maxima]
                with self._sweep(terms) as nodes, self._each_lane():
                    body.compute(nodes, Level.ELEMENT, self._element_leaf)
                    for node, term in zip(maxima, map(body.get, terms), strict=True):
                        most = f"{body.get(node)}_most"
                        body.do(f"{most} = {most} < {term} ? {term} : {most};")
                self._store_elements()
                self.first_column = "0"
                body.do("const Index column = begin;")
                scales = [s for s in self.kernel.stores if self.kernel.operands[s[0]].per_tile]
                nodes = ordered([node for _, node in scales], known=maxima)
                body.compute(nodes, Level.ELEMENT, self._element_leaf)
                for number, node in scales:
                    body.do(f"*({self._place(number)}) = {body.get(node)};")

    def _store_elements(self) -> None:
        """Computes and stores. The tail and unaligned arrays run the same arithmetic."""
        body, operands, stores = self.body, self.kernel.operands, self._stores(Level.ELEMENT)
        roots = [node for at, node in self.kernel.stores if operands[at].level is Level.ELEMENT]
        with self._sweep(roots) as nodes:
            for number, _ in stores:
                body.do(f"Pack<{STORED[operands[number].dtype.name]}, N> out{number};")
            with self._each_lane():
                body.compute(nodes, Level.ELEMENT, self._element_leaf)
                for number, value in stores:
                    body.do(f"out{number}.at[lane] = {value};")
            for number, _ in stores:
                body.do(f"store({self._place(number)}, out{number});")

    @contextlib.contextmanager
    def _sweep(self, roots: list[Expression]) -> Iterator[list[Expression]]:
        """A loop that has loaded what roots need at each turn. Yields the nodes behind them.

        The body is written out again for the tail: up to CUDA 13.0, NVRTC has no generic lambdas.
        """
        body, nodes = self.body, ordered(roots, within=Level.ELEMENT)
        with self._columns(self.first_column, "packed", self.layout.lanes):
            start = len(body.lines)
            for node in nodes:
                if node.name == "load" and node.level is Level.ELEMENT:
                    self._load(node.value)
            yield nodes
            statements = body.lines[start:]
        with self._columns("packed", "length", 1):
            body.lines += statements

    @contextlib.contextmanager
    def _columns(self, start: str, stop: str, lanes: int) -> Iterator[None]:
        """A loop over this thread's share of some columns, N at a time."""
        first, stride = f"{start} + team.member * {lanes}", f"team.size * {lanes}"
        self.body.do("#pragma unroll 1")
        with self.body.block(f"for (Index column = {first}; column < {stop}; column += {stride})"):
            self.body.do(f"constexpr int N = {lanes};")
            yield

    def _each_lane(self) -> contextlib.AbstractContextManager[None]:
        self.body.do("#pragma unroll")
        return self.body.block("for (int lane = 0; lane < N; ++lane)")

    def _load(self, number: int) -> None:
        body, load = self.body, f"load<N>({self._place(number)})"
        if self.kernel.operands[number].per_tile:  # The lanes are all in one tile.
            body.do(f"const auto in{number} = *({self._place(number)});")
            return
        if self.kernel.operands[number].reach is not Reach.SUMMED:
            body.do(f"const auto in{number} = {load};")
            return
        body.do(f"{self.real} sum{number}[N];")
        factor, zeros = self.kernel.factor, [literal(x, self.kernel.real) for x in (-0.0, 0.0)]
        with self._each_lane():
            body.do(f"sum{number}[lane] = first < last ? {zeros[0]} : {zeros[1]};")
        with body.block("for (Index member = first; member < last; ++member)"):
            if number in self.layout.spanned:
                with body.block("if (member + task.span <= last && !(member & (task.span - 1)))"):
                    place = f"task.spans{number} + member / task.span * task.width + column"
                    body.do(f"const auto span = load<N>({place});")
                    term = f"{self.real}(span.at[lane])"
                    with self._each_lane():
                        body.do(f"sum{number}[lane] = sum{number}[lane] + {term};")
                    body.do("member += task.span - 1;")
                    body.do("continue;")
            body.do(f"const Index row{number} = task.order[member];")
            body.do(f"if (row{number} < 0) continue;")  # It is padding in a bag.
            body.do(f"const auto slice = {load};")
            with self._each_lane():
                term = f"{self.real}({self._read(number, 'slice.at[lane]')})"
                if factor is not None:
                    term += f" * {self.real}({self._read(factor, f'task.operand{factor}[member]')})"
                body.do(f"sum{number}[lane] = sum{number}[lane] + {term};")

    @contextlib.contextmanager
    def _each_member(self, numbers: list[int]) -> Iterator[None]:
        """A loop that points some operands at each row of the present group."""
        with self.body.block("for (Index member = first; member < last; ++member)"):
            for number in numbers:
                self.body.do(f"const Index row{number} = task.order[member];")
            yield

    def _element_leaf(self, node: Expression) -> str:
        if node.name == "position":
            row = f"row{self.placed} * task.width + " * self.kernel.by_rows
            return f"(unsigned)({row}column + lane)"
        if node.name == "tile_max":
            return f"{self.body.get(node)}_most"
        if self.kernel.operands[node.value].per_tile:
            return self._read(node.value, f"in{node.value}")
        if self.kernel.operands[node.value].reach is Reach.SUMMED:
            return f"sum{node.value}[lane]"
        return self._read(node.value, f"in{node.value}.at[lane]")

    def _listed_rows(self) -> None:
        body, operands = self.body, self.kernel.operands
        body.do("const Index size = Index(1) << task.team_bits, teams = threads >> task.team_bits;")
        body.do("const Team team = {thread & (size - 1), size};")
        body.do("const Index count = task.count;")
        with self._each_step():
            short = " - (step == count - 1 ? task.lacking : 0)" * self.kernel.ragged
            self._measure("task.width" + short)
            if isinstance(self.kernel, StaleRowsKernel):
                self._missed_steps()
                return
            body.do("if (task.listed && task.listed[step] < 0) continue;")
            for at, operand in enumerate(operands):
                if operand.reach is Reach.INDEXED:
                    body.do(f"const Index row{at} = task.index{at}[step];")
                elif operand.reach in _ROWS and operand.level:
                    body.do(f"const Index row{at} = {_ROWS[operand.reach]};")
            if isinstance(self.kernel, SpanSums):
                body.do("const Index first = step * task.span, last = first + task.span;")
                body.do("if (!in_one_group(task.starts, task.groups, first, last)) continue;")
            elif self.layout.grouped:
                body.do("const Index first = task.starts[step], last = task.starts[step + 1];")
            for at in self.kernel.indexed:
                body.do(f"if (row{at} < 0 || row{at} >= task.rows{at}) continue;")
            in_turn = [at for at, operand in enumerate(operands) if operand.reach is Reach.IN_TURN]
            with self._each_member(in_turn) if in_turn else contextlib.nullcontext():
                self._one_row()

    def _missed_steps(self) -> None:
        body, marks, previews = self.body, self.placed, isinstance(self.kernel, PreviewKernel)
        body.do("const Index now = task.scalar0, first = task.scalar1;")
        body.do("const Index pitch = task.scalar2, capacity = task.scalar3;")
        body.do(
            f"const Index row{marks} = task.index{marks} ? task.index{marks}[step] : first + step;"
        )
        body.do(f"if (row{marks} < 0 || row{marks} >= task.rows{marks}) continue;")
        for at in range(marks):
            body.do(f"const Index row{at} = {'step' if previews else f'row{marks}'};")
        mark = f"task.operand{marks} + row{marks}"
        body.do(f"Index mark = {f'*({mark})' if previews else f'team.claim({mark}, now)'};")
        if not self.loops:
            body.do("if (mark == now) continue;")
            self._one_row()
            return
        with body.block("for (; mark < now; ++mark)"):
            body.do(f"const double* numbers = task.operand{marks + 1} + mark % capacity * pitch;")
            self._uniforms()
            self._one_row()
            if self.layout.exchanges:
                body.do("team.meet();")

    @contextlib.contextmanager
    def _each_step(self) -> Iterator[None]:
        """A team takes a whole block of rows, where there are blocks."""
        block, first = self.body.block, "thread >> task.team_bits"
        if not self.kernel.in_blocks:
            with block(f"for (Index step = {first}; step < count; step += teams)"):
                yield
            return
        inside = "step < (block + 1) * task.depth && step < count"
        with (
            block(f"for (Index block = {first}; block * task.depth < count; block += teams)"),
            block(f"for (Index step = block * task.depth; {inside}; ++step)"),
        ):
            yield

    def _one_row(self) -> None:
        body, stores = self.body, self._stores(Level.ROW)
        body.compute(self.kernel.nodes, Level.ROW, self._row_leaf)
        if self._stores(Level.ELEMENT):
            self._elements()
        if stores:
            # All must have read the old values before one writes, and see the new ones next turn.
            body.do("team.meet();")
            for number, value in stores:
                body.do(f"if (team.member == 0) task.operand{number}[row{number}] = {value};")
            if self.kernel.in_turn:
                body.do("team.meet();")

    def _row_leaf(self, node: Expression) -> str:
        if node.name == "load" and isinstance(self.kernel, ClosedFormKernel):
            return f"task.operand{self.placed + 1}[{node.value - self.placed} * pitch + mark]"
        if node.name == "load":
            return self._read(node.value, f"task.operand{node.value}[row{node.value}]")
        if node.name == "block_start":
            return "step == block * task.depth"
        body, part = self.body, f"{self.body.get(node)}_part"
        sums = node.name == "row_sum"
        body.do(f"{self.real} {part} = {literal(0 if sums else -math.inf, self.kernel.real)};")
        with self._sweep([*node.arguments]) as nodes, self._each_lane():
            body.compute(nodes, Level.ELEMENT, self._element_leaf)
            term = body.get(node.arguments[0])
            body.do(f"{part} = {part} + {term};" if sums else f"{part} = larger({part}, {term});")
        return f"team.reduce<{str(sums).lower()}>({part})"
