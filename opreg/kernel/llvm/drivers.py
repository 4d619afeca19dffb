"""The loops around a body: over consecutive elements, or over listed rows.

A kernel is `void (ptr task, i64 start, i64 stop)`. The task is a block of 64-bit words: the
fields of `Word`, then each operand's address, then each index array's.
"""

import collections
import contextlib
import enum
import functools
import math
from collections.abc import Iterator, Sequence

from opreg.core.dtypes import FLOAT64
from opreg.kernel.expression import ROW_REDUCTIONS, Expression, Kind, Level, ordered
from opreg.kernel.llvm.body import Scope, element_type
from opreg.kernel.llvm.builder import Builder, Carried
from opreg.kernel.llvm.groups import GroupSums
from opreg.kernel.llvm.machine import VECTOR_BYTES
from opreg.kernel.llvm.tiles import STRIP, Stores, passes_of
from opreg.kernel.primitives import PRIMITIVES
from opreg.kernel.program import TILE, Kernel, Reach

Word = enum.IntEnum(
    "Word", "LENGTH FUNCTION COUNT GRAIN CHUNKS WIDTH DEPTH SIZE SCALARS ORDER STARTS", start=0
)

LINE = 64  # bytes that one turn of the widest loop covers: a cache line
HUGE = 1 << 23  # elements of arrays that no cache holds
BYTES_AHEAD = 1024  # The processor's own prefetcher stops at each page's end.
PAGE_AHEAD = 4096  # Flat arrays in the last-level cache come a third faster from this far ahead.
IN_FLIGHT = 4  # vectors that go through a chain of arithmetic side by side; more would spill
KEPT, MAX_KEPT = 2048, 4  # the elements of a row that the stack holds, and of how many nodes
ROWS_AHEAD = 4  # Listed rows wait on memory, so later ones are asked for early.


def render(
    kernel: Kernel, symbol: str, converts_halves: bool, width: int = 0, *, cached: bool = False
) -> str:
    """The kernel's complete LLVM source. Given a width, it serves only rows of that width.

    cached says that its operands are in the first-level cache, so that arithmetic sets its pace.
    """
    driver = _Driver(kernel, converts_halves, width, cached)
    if kernel.by_rows:
        driver.listed_rows()
    else:
        driver.consecutive_elements()
    return driver.builder.function(f"void @{symbol}(ptr %task, i64 %start, i64 %stop)")


def _worth_keeping(kernel: Kernel) -> list[Expression]:
    """The library functions, such as exp, that a row reduction and a later sweep both need."""
    sweeps = [node.arguments for node in kernel.nodes if node.name in ROW_REDUCTIONS]
    sweeps.append(tuple(node for _, node in kernel.stores))
    uses = collections.Counter(node for roots in sweeps for node in ordered(roots, Level.ELEMENT))
    return [
        node
        for node, count in uses.items()
        if count > 1 and node.level is Level.ELEMENT and node.name in PRIMITIVES
        if PRIMITIVES[node.name].llvm.startswith("libm ")
    ][: 0 if kernel.tile_maxima else MAX_KEPT]


class _Driver:
    def __init__(self, kernel: Kernel, converts_halves: bool, width: int, cached: bool) -> None:
        self.kernel, self.converts_halves, self.cached = kernel, converts_halves, cached
        self.builder = Builder()
        self.width = str(width) if width else self.builder.read("%task", "i64", Word.WIDTH.value)
        self.length, self.rows_ahead = self.width, ROWS_AHEAD * (2 if 0 < width <= 64 else 1)
        self.scalars, self.order, self.starts = map(
            self._pointer, (Word.SCALARS, Word.ORDER, Word.STARTS)
        )
        count = len(kernel.operands)
        self.bases = [self._pointer(len(Word) + number) for number in range(count)]
        self.indexes = {
            number: self._pointer(len(Word) + count + at)
            for at, number in enumerate(kernel.indexed)
        }
        # The present row: where each operand's starts, and the rows to prefetch.
        self.rows, self.origin = list(self.bases), "0"
        self.ahead: dict[int, str] = {}
        self.block_start = "true"
        self.caches_rows = not any(number in self.indexes for number, _ in kernel.stores)
        """An update is done with its rows, which would only push other things out of the cache."""
        self.caches_elements = True

        self.stores = [s for s in kernel.stores if kernel.operands[s[0]].level is Level.ELEMENT]
        self.tile_stores = [s for s in self.stores if kernel.operands[s[0]].per_tile]
        self.maxima: dict[Expression, str] = {}
        """Those of a tile that takes several turns of a loop."""
        self.uniform = Scope(self.builder, 1, FLOAT64, converts_halves)
        self.uniform.compute(
            (n for n in kernel.nodes if n.level is Level.UNIFORM), self._uniform_leaf
        )
        self.stop = "%stop"
        if kernel.when:
            go = self.builder.let(f"bitcast <1 x i1> {self.uniform.get(kernel.when)} to i1")
            self.stop = self.builder.let(f"select i1 {go}, i64 %stop, i64 %start")
        widest = LINE // kernel.real.itemsize
        self.lanes: tuple[int, ...] = (widest, 4, 1) if kernel.by_rows else (widest, 1)
        if cached and not kernel.by_rows:
            many = IN_FLIGHT * VECTOR_BYTES // kernel.real.itemsize
            self.lanes = tuple(dict.fromkeys((many, widest, 4, 1)))
        if kernel.tile_maxima:
            self.lanes = (TILE, 8, 1)
        self.hoisted = {lanes: self._hoist(lanes) for lanes in self.lanes}
        self.row = self._scope(1)
        self.costly = _worth_keeping(kernel)
        self.room: dict[Expression, str] = {}
        """Where on the stack each costly node has its row, if the rows are short enough."""
        self.kept: set[Expression] = set()
        """Those of them that an earlier sweep of the present row has stored there."""
        self.sums = {
            number: GroupSums(
                self.row, kernel, number, self.bases, self.order, self.width, self.lanes[0]
            )
            for number, operand in enumerate(kernel.operands)
            if operand.reach is Reach.SUMMED
        }

    def _pointer(self, word: int) -> str:
        return self.builder.let(f"load ptr, ptr {self.builder.offset('%task', 'i64', int(word))}")

    def _uniform_leaf(self, node: Expression) -> str:
        if node.name == "scalar":
            return self.uniform.load(
                self.builder.offset(self.scalars, "double", node.value), FLOAT64
            )
        if node.name == "row_width":
            width = self.builder.let(f"sitofp i64 {self.width} to double")
            return self.builder.let(f"bitcast double {width} to <1 x double>")
        return self.uniform.load(self.bases[node.value], self.kernel.operands[node.value].dtype)

    def _hoist(self, lanes: int) -> dict[Expression, str]:
        """The uniform values that the loops need, narrowed and spread over the lanes just once."""
        scope = Scope(self.builder, lanes, self.kernel.real, self.converts_halves)
        used = [argument for node in self.kernel.nodes if node.level for argument in node.arguments]
        for node in used + [node for _, node in self.kernel.stores]:
            if node.level is Level.UNIFORM:
                scope.lift(node, self.uniform)
        return scope.values

    def _scope(self, lanes: int) -> Scope:
        scope = Scope(self.builder, lanes, self.kernel.real, self.converts_halves)
        scope.values.update(self.hoisted[lanes])
        return scope

    def _at(self, pointer: str, number: int, index: str) -> str:
        return self.builder.offset(pointer, element_type(self.kernel.operands[number].dtype), index)

    def _tile_of(self, column: str) -> str:
        return self.builder.let(f"udiv i64 {column}, {TILE}")

    def _row_start(self, number: int, row: str) -> str:
        let, operand = self.builder.let, self.kernel.operands[number]
        if operand.per_tile:
            row = let(f"mul i64 {row}, {self._tile_of(let(f'add i64 {self.width}, {TILE - 1}'))}")
        elif operand.level is Level.ELEMENT:
            row = let(f"mul i64 {row}, {self.width}")
        return self._at(self.bases[number], number, row)

    def consecutive_elements(self) -> None:
        """Huge arrays take a loop of their own, which streams them past the outer caches."""
        builder, start = self.builder, "%start"
        if self.cached:
            self._elements(start, self.stop, self.lanes)
            return
        huge = builder.let(f"icmp sge i64 {builder.read('%task', 'i64', Word.COUNT.value)}, {HUGE}")
        streamed = builder.let(f"select i1 {huge}, i64 {self.stop}, i64 %start")
        self.caches_elements = False
        start = self._elements(start, streamed, self.lanes[:1])
        self.caches_elements = True
        self._elements(start, self.stop, self.lanes)

    def _elements(self, start: str, stop: str, widths: Sequence[int]) -> str:
        """Computes and stores with each number of lanes in turn. Gives the column reached."""
        if not self.tile_stores:
            return self._store_elements(start, stop, widths)
        start = self._whole_tiles(start, stop)
        if len(widths) > 1:
            once = self.builder.smaller(stop, self.builder.let(f"add i64 {start}, 1"))
            with self.builder.loop(start, once, 1):
                self._short_tile(start, stop, widths[1:])
        return start

    def _whole_tiles(self, start: str, stop: str) -> str:
        builder, let = self.builder, self.builder.let
        passes, kind = passes_of(self.kernel, self.stores), self._scope(TILE).type
        taken = dict.fromkeys(node for each in passes for node in each.takes)
        kept = {node: builder.on_stack(kind(node.kind), STRIP // TILE) for node in taken}
        whole = let(f"and i64 {let(f'sub i64 {stop}, {start}')}, {-TILE}")
        end = let(f"add i64 {start}, {whole}")
        with builder.loop(start, let(f"add i64 {end}, {STRIP - TILE}"), STRIP) as strip:
            last = builder.smaller(end, let(f"add i64 {strip.value}, {STRIP}"))
            for takes, nodes, stores in passes:
                scope, tile = self._scope_for(TILE, nodes), Carried("i64", "0")
                with builder.loop(strip.value, last, TILE, tile) as column:
                    for node in takes:
                        scope.values[node] = builder.read(kept[node], kind(node.kind), tile.value)
                    scope.compute(nodes, functools.partial(self._element_leaf, scope, column.value))
                    for node in nodes:
                        if node in kept and node not in takes:
                            builder.write(kept[node], kind(node.kind), tile.value, scope.get(node))
                    self._store(scope, column.value, stores)
                    tile.value = let(f"add i64 {tile.value}, 1")
        return end

    def _store_elements(self, start: str, stop: str, widths: Sequence[int]) -> str:
        stores = [store for store in self.stores if store not in self.tile_stores]
        for lanes in widths:
            with self._sweep(lanes, start, stop, [node for _, node in stores]) as (scope, column):
                self._store(scope, column.value, stores)
            start = column.value
        return start

    def _store(self, scope: Scope, column: str, stores: Stores) -> None:
        for number, node in stores:
            operand, row = self.kernel.operands[number], self.rows[number]
            if operand.per_tile:
                lanes = f"{scope.type(node.kind)} {scope.get(node)}"
                scale = self.builder.let(f"extractelement {lanes}, i32 0")
                self.builder.write(row, "i16", self._tile_of(column), scale)
            else:
                scope.store(self._at(row, number, column), operand.dtype, node)

    def _short_tile(self, first: str, stop: str, widths: Sequence[int]) -> None:
        """It fills no vector, so one pass finds its maxima, and another stores."""
        nodes, start = self.kernel.tile_maxima, first
        maxima = [Carried("<1 x i16>", "zeroinitializer") for _ in nodes]
        terms = [node.arguments[0] for node in nodes]
        self.builder.declare("<1 x i16> @llvm.umax.v1i16(<1 x i16>, <1 x i16>)")
        for lanes in widths:
            with self._sweep(lanes, start, stop, terms, *maxima) as (scope, column):
                for term, most in zip(terms, maxima, strict=True):
                    pair = f"<1 x i16> {most.value}, <1 x i16> {scope.largest(scope.get(term))}"
                    most.value = self.builder.let(f"call <1 x i16> @llvm.umax.v1i16({pair})")
            start = column.value
        self.maxima = {node: most.value for node, most in zip(nodes, maxima, strict=True)}
        self._store_elements(first, stop, widths)
        scope = self._scope(1)
        scope.values.update(self.maxima)
        scope.compute(ordered([node for _, node in self.tile_stores], known=self.maxima), scope.get)
        self._store(scope, first, self.tile_stores)
        self.maxima = {}

    def _scope_for(self, lanes: int, nodes: list[Expression]) -> Scope:
        scope = self._scope(lanes)
        for node in nodes:
            if node.level is Level.ROW:
                scope.lift(node, self.row)
        return scope

    @contextlib.contextmanager
    def _sweep(
        self, lanes: int, start: str, stop: str, roots: list[Expression], *carried: Carried
    ) -> Iterator[tuple[Scope, Carried]]:
        """A loop that has computed roots at each turn."""
        nodes, real = ordered(roots, Level.ELEMENT, known=self.kept), self.kernel.real
        scope = self._scope_for(lanes, nodes)
        with self.builder.loop(start, stop, lanes, *carried) as column:
            places = {
                node: self.builder.offset(self.room[node], element_type(real), column.value)
                for node in nodes
                if node in self.room
            }
            scope.values |= {n: scope.load(at, real) for n, at in places.items() if n in self.kept}
            scope.compute(nodes, functools.partial(self._element_leaf, scope, column.value))
            for node, place in places.items():
                if node not in self.kept:
                    scope.store(place, real, node)
            yield scope, column

    def _element_leaf(self, scope: Scope, column: str, node: Expression) -> str:
        builder = self.builder
        if node.name == "position":
            first = builder.let(
                f"trunc i64 {builder.let(f'add i64 {self.origin}, {column}')} to i32"
            )
            first = scope.splat(builder.let(f"bitcast i32 {first} to <1 x i32>"), "i32")
            lanes = ", ".join(f"i32 {lane}" for lane in range(scope.lanes))
            return builder.let(f"add {scope.type(Kind.BITS)} {first}, <{lanes}>")
        if node.name == "tile_max":
            most = self.maxima.get(node) or scope.largest(scope.get(node.arguments[0]))
            return scope.splat(most, "i16")
        number, operand = node.value, self.kernel.operands[node.value]
        if operand.per_tile:
            pointer = self._at(self.rows[number], number, self._tile_of(column))
            return scope.splat(scope.load_shorts(pointer, operand.dtype, 1), "i16")
        if operand.reach is Reach.SUMMED:
            return self.sums[number].read(scope, column)
        here = self._at(self.rows[number], number, column)
        for line in range(0, scope.lanes * operand.dtype.itemsize, LINE):
            if number in self.ahead:
                coming = builder.offset(self._at(self.ahead[number], number, column), "i8", line)
                builder.prefetch(coming, keep=self.caches_rows)
            elif scope.lanes == self.lanes[0] and not self.cached:
                ahead = BYTES_AHEAD * (STRIP // TILE if self.tile_stores else 1)
                if self.caches_elements and not self.kernel.by_rows:
                    ahead = PAGE_AHEAD
                coming = builder.offset(here, "i8", ahead + line)
                builder.prefetch(coming, keep=self.caches_elements)
        if operand.kind is Kind.SHORT:
            return scope.load_shorts(here, operand.dtype, scope.lanes)
        return scope.load(here, operand.dtype)

    def listed_rows(self) -> None:
        """Rows that are too long to keep their costly nodes take a loop of their own."""
        builder, real = self.builder, element_type(self.kernel.real)
        self._ask_for_first_rows()
        if not self.costly:
            self._rows(self.stop)
            return
        short = builder.let(f"icmp sle i64 {self.width}, {KEPT}")
        if not self.width.isdigit():
            self._rows(builder.let(f"select i1 {short}, i64 %start, i64 {self.stop}"))
        self.room = {node: builder.on_stack(real, KEPT, align=LINE) for node in self.costly}
        self._rows(builder.let(f"select i1 {short}, i64 {self.stop}, i64 %start"))

    def _rows(self, stop: str) -> None:
        builder, operands = self.builder, self.kernel.operands
        self.row.values = self._scope(1).values
        last = builder.let("sub i64 %stop, 1")
        with builder.loop("%start", stop, 1) as step:
            later = builder.smaller(builder.let(f"add i64 {step.value}, {self.rows_ahead}"), last)
            rows = dict.fromkeys(range(len(operands)), step.value)
            for number, index in self.indexes.items():
                rows[number] = builder.read(index, "i64", step.value)
                self.ahead[number] = self._row_start(number, builder.read(index, "i64", later))
            rows |= self._shared_rows(step.value)
            self.rows = [self._row_start(number, row) for number, row in rows.items()]
            self.origin = builder.let(f"mul i64 {rows[0]}, {self.width}")
            if self.kernel.ragged:
                size = builder.read("%task", "i64", Word.SIZE.value)
                left = builder.let(f"sub i64 {size}, {self.origin}")
                self.length = builder.smaller(self.width, left)
            if self.sums or self.kernel.in_turn:
                bounds = builder.offset(self.starts, "i64", step.value)
                group = builder.read(bounds, "i64", 0), builder.read(bounds, "i64", 1)
            for sums in self.sums.values():
                sums.begin(*group, self.starts)
            if not self.kernel.in_turn:
                self._one_row()
                return
            in_turn = [n for n, operand in enumerate(operands) if operand.reach is Reach.IN_TURN]
            coming = builder.read(self.order, "i64", builder.read(self.starts, "i64", later))
            self.ahead.update({number: self._row_start(number, coming) for number in in_turn})
            with builder.loop(*group, 1) as member:
                row = builder.read(self.order, "i64", member.value)
                for number in in_turn:
                    self.rows[number] = self._row_start(number, row)
                self._one_row()

    def _ask_for_first_rows(self) -> None:
        """No earlier row of the chunk does. A row's first lines start the processor on the rest."""
        builder, kernel = self.builder, self.kernel
        read = [n.value for n in kernel.nodes if n.name == "load" and n.value in self.indexes]
        stop = builder.smaller(builder.let(f"add i64 %start, {self.rows_ahead}"), self.stop)
        for number in read:
            with builder.loop("%start", stop, 1) as step:
                row = builder.read(self.indexes[number], "i64", step.value)
                start = self._row_start(number, row)
                for line in range(4 if kernel.operands[number].level is Level.ELEMENT else 1):
                    coming = builder.offset(start, "i8", line * LINE)
                    builder.prefetch(coming, keep=self.caches_rows)

    def _shared_rows(self, step: str) -> dict[int, str]:
        """The rows of those operands that have one for many steps."""
        builder, rows = self.builder, {Reach.FIRST: "0"}
        if self.kernel.in_blocks:
            depth = builder.read("%task", "i64", Word.DEPTH.value)
            rows[Reach.BLOCK] = builder.let(f"udiv i64 {step}, {depth}")
            place = builder.let(f"urem i64 {step}, {depth}")
            self.block_start = builder.let(f"icmp eq i64 {place}, 0")
        operands = enumerate(self.kernel.operands)
        return {number: rows[each.reach] for number, each in operands if each.reach in rows}

    def _one_row(self) -> None:
        self.row.compute((n for n in self.kernel.nodes if n.level is Level.ROW), self._row_leaf)
        if self.stores:
            self._elements("0", self.length, self.lanes)
        for number, node in self.kernel.stores:
            if self.kernel.operands[number].level is Level.ROW:
                self.row.store(self.rows[number], self.kernel.operands[number].dtype, node)

    def _row_leaf(self, node: Expression) -> str:
        if node.name == "load":
            if node.value in self.ahead:
                self.builder.prefetch(self.ahead[node.value])
            return self.row.load(self.rows[node.value], self.kernel.operands[node.value].dtype)
        if node.name == "block_start":
            return self.builder.let(f"bitcast i1 {self.block_start} to <1 x i1>")
        return self._reduced(node)

    def _reduced(self, node: Expression) -> str:
        """A maximum notes its NaNs on the side, which keeps its chain to one instruction a turn."""
        let, (term,), sums = self.builder.let, node.arguments, node.name == "row_sum"
        neutral = 0.0 if sums else -math.inf
        start, total, any_nan = "0", self.row.literal(neutral), "false"
        for lanes in self.lanes:
            kind, truths = self._scope(lanes).type(), f"<{lanes} x i1>"
            part = Carried(kind, self._scope(lanes).literal(neutral))
            nans = Carried(truths, "zeroinitializer")
            with self._sweep(lanes, start, self.length, [term], part, nans) as (scope, column):
                value = scope.get(term)
                part.value = self._joined(node, lanes, part.value, value)
                if not sums:
                    found = let(f"fcmp uno {kind} {value}, {value}")
                    nans.value = let(f"or {truths} {nans.value}, {found}")
            total = self._joined(node, 1, total, self._across(node, part.value, lanes))
            bits = let(f"bitcast {truths} {nans.value} to i{lanes}")
            any_nan = let(f"or i1 {any_nan}, {let(f'icmp ne i{lanes} {bits}, 0')}")
            start = column.value
        self.kept |= self.room.keys() & ordered([term], Level.ELEMENT, known=self.kept)
        one, nan = self.row.type(), self.row.literal(math.nan)
        return total if sums else let(f"select i1 {any_nan}, {one} {nan}, {one} {total}")

    def _joined(self, reduction: Expression, lanes: int, first: str, second: str) -> str:
        let, vector = self.builder.let, f"<{lanes} x {element_type(self.kernel.real)}>"
        if reduction.name == "row_sum":
            return let(f"fadd {vector} {first}, {second}")
        larger = let(f"fcmp ogt {vector} {second}, {first}")
        return let(f"select <{lanes} x i1> {larger}, {vector} {second}, {vector} {first}")

    def _across(self, reduction: Expression, value: str, lanes: int) -> str:
        """Reduces a vector's lanes, by halving."""
        real, let = element_type(self.kernel.real), self.builder.let
        while lanes > 1:
            whole, lanes = f"<{lanes} x {real}>", lanes // 2
            masks = (", ".join(f"i32 {i}" for i in range(at, at + lanes)) for at in (0, lanes))
            low, high = (
                let(f"shufflevector {whole} {value}, {whole} poison, <{lanes} x i32> <{mask}>")
                for mask in masks
            )
            value = self._joined(reduction, lanes, low, high)
        return value
