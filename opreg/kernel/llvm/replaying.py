"""Replays steps on rows that are held in the first-level cache.

Rows are sorted by how far behind they are, and copied to the stack a block at a time. There, each
missed step is one call of the step's own kernel, on the first rows of the block. So rows of any
width fill whole vectors, no lane waits for another, and every bit is that of a step on all rows.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

from opreg.kernel import replaying
from opreg.kernel.expression import Level
from opreg.kernel.llvm.builder import Builder, Carried
from opreg.kernel.llvm.drivers import LINE, Word, render
from opreg.kernel.llvm.launching import NARROW, Compiled, Native, scalars_address, symbol_for
from opreg.kernel.llvm.machine import CONVERTS_HALVES, compile_functions
from opreg.kernel.program import Executable, Kernel, Launch, tiles_in
from opreg.kernel.replaying import Previewed, Replayed

BLOCK_BYTES = 16 << 10  # half of the smallest first-level caches
MAX_ROW_BYTES = 128 << 10  # Threads may have small stacks.
BLOCKS_SORTED = 4  # Sorting more rows together would leave the threads too few chunks.
TYPICAL_STEPS = 16


def _row_bytes(kernel: Kernel, width: int) -> list[int]:
    """The bytes in one row of each operand."""
    return [
        each.dtype.itemsize
        * (1 if each.level is Level.ROW else tiles_in(width) if each.per_tile else width)
        for each in kernel.operands
    ]


def _rows_in_block(kernel: Replayed, width: int) -> int:
    """If it can be, a number that leaves no vector partly filled."""
    rows = max(1, BLOCK_BYTES // sum(_row_bytes(kernel.on_copies, width)))
    return next(rows - rows % unit for unit in (64, 16, 4, 1) if rows >= unit)


class _Driver:
    """The task has the rows' address, or 0 for a range, in Word.ORDER."""

    def __init__(self, kernel: Replayed, ring: Sequence[int], step: int) -> None:
        """ring is the shape of the ring, and step the address of the kernel on copies."""
        self.kernel, self.step = kernel, step
        self.width = width = kernel.width
        self.capacity, self.numbers = ring
        self.builder = builder = Builder()
        self.sizes, self.block = _row_bytes(kernel.on_copies, width), _rows_in_block(kernel, width)
        self.window, self.previews = self.block * BLOCKS_SORTED, isinstance(kernel, Previewed)
        count = len(kernel.operands)
        pointers = [self._pointer(len(Word) + at) for at in range(count + 2 + self.previews)]
        self.columns, (self.marks, self.ring), self.out = (
            pointers[:count],
            pointers[count : count + 2],
            pointers[-1],
        )
        self.listed, scalars = self._pointer(Word.ORDER), self._pointer(Word.SCALARS)
        self.now, self.first = (
            builder.let(f"fptosi double {builder.read(scalars, 'double', at)} to i64")
            for at in range(2)
        )
        self.rows, self.lags, self.order = (builder.on_stack("i64", self.window) for _ in range(3))
        self.ends = builder.on_stack("i64", self.capacity + 1)
        """Once the window is sorted: for each lag, how many rows are at least that far behind."""
        self.copies = [builder.on_stack("i8", size * self.block, LINE) for size in self.sizes]
        self.task = builder.on_stack("i64", len(Word) + len(self.copies))
        builder.write(self.task, "i64", Word.WIDTH.value, str(width))
        for at, copy in enumerate(self.copies, len(Word)):
            builder.write(self.task, "ptr", at, copy)

    def _pointer(self, word: int) -> str:
        return self.builder.read("%task", "ptr", int(word))

    def _pieces(self, start: str, stop: str, size: int) -> Iterator[tuple[str, str]]:
        """A loop over the pieces of a range, of which the last may be short."""
        builder = self.builder
        with builder.loop(start, builder.let(f"add i64 {stop}, {size - 1}"), size) as first:
            yield first.value, builder.smaller(stop, builder.let(f"add i64 {first.value}, {size}"))

    def render(self, symbol: str) -> str:
        builder = self.builder
        for start, stop in self._pieces("%start", "%stop", self.window):
            count = builder.let(f"sub i64 {stop}, {start}")
            self._sort(start, count)
            behind = builder.read(self.ends, "i64", 1)
            for first, last in self._pieces("0", behind, self.block):
                self._gather(first, last)
                self._take_steps(first, last)
                if self.previews:
                    self._show(start, first, last, from_copy=True)
                else:
                    self._scatter(first, last)
            if self.previews:
                self._show(start, behind, count, from_copy=False)
        return builder.function(f"void @{symbol}(ptr %task, i64 %start, i64 %stop)")

    def _next_place(self, lag: str) -> str:
        """Gives ends[lag], and adds one to it."""
        place = self.builder.read(self.ends, "i64", lag)
        self.builder.write(self.ends, "i64", lag, self.builder.let(f"add i64 {place}, 1"))
        return place

    def _sort(self, start: str, count: str) -> None:
        """A counting sort, from the largest lag down."""
        builder, let, lags = self.builder, self.builder.let, str(self.capacity + 1)
        builder.clear(self.ends, 8 * (self.capacity + 1))
        with builder.loop("0", count, 1) as item:
            at = let(f"add i64 {start}, {item.value}")
            row = builder.either(
                let(f"icmp eq ptr {self.listed}, null"),
                "i64",
                lambda: let(f"add i64 {self.first}, {at}"),
                lambda: builder.read(self.listed, "i64", at),
            )
            mark = builder.smaller(
                let(f"zext i32 {builder.read(self.marks, 'i32', row)} to i64"), self.now
            )
            lag = builder.smaller(let(f"sub i64 {self.now}, {mark}"), str(self.capacity))
            builder.write(self.rows, "i64", item.value, row)
            builder.write(self.lags, "i64", item.value, lag)
        # A loop of its own, so that the one above can wait for many marks at once.
        with builder.loop("0", count, 1) as item:
            self._next_place(builder.read(self.lags, "i64", item.value))
        before = Carried("i64", "0")
        with builder.loop("0", lags, 1, before) as down:
            lag = let(f"sub i64 {self.capacity}, {down.value}")
            alike = builder.read(self.ends, "i64", lag)
            builder.write(self.ends, "i64", lag, before.value)
            before.value = let(f"add i64 {before.value}, {alike}")
        with builder.loop("0", count, 1) as item:
            place = self._next_place(builder.read(self.lags, "i64", item.value))
            builder.write(self.order, "i64", place, item.value)

    def _each_row(self, first: str, last: str) -> Iterator[tuple[str, str, str]]:
        """A loop over some sorted rows: each one's place in the window, the table and the block."""
        builder = self.builder
        with builder.loop(first, last, 1) as place:
            item = builder.read(self.order, "i64", place.value)
            slot = builder.let(f"sub i64 {place.value}, {first}")
            yield item, builder.read(self.rows, "i64", item), slot

    def _row(self, base: str, number: int, row: str) -> str:
        return self.builder.offset(base, f"[{self.sizes[number]} x i8]", row)

    def _gather(self, first: str, last: str) -> None:
        builder, let = self.builder, self.builder.let
        for _, row, slot in self._each_row(first, last):
            for number, column in enumerate(self.columns):
                copy = self._row(self.copies[number], number, slot)
                builder.copy(copy, self._row(column, number, row), self.sizes[number])
            if len(self.copies) > len(self.columns):
                positions = self._row(self.copies[-1], -1, slot)
                origin = let(f"mul i64 {row}, {self.width}")
                with builder.loop("0", str(self.width), 1) as element:
                    position = let(f"trunc i64 {let(f'add i64 {origin}, {element.value}')} to i32")
                    builder.write(positions, "i32", element.value, position)

    def _take_steps(self, first: str, last: str) -> None:
        builder, let = self.builder, self.builder.let
        most = builder.read(self.lags, "i64", builder.read(self.order, "i64", first))
        unit = 1 if self.kernel.on_copies.by_rows else self.width
        with builder.loop(let(f"sub i64 {self.now}, {most}"), self.now, 1) as step:
            behind = builder.read(self.ends, "i64", let(f"sub i64 {self.now}, {step.value}"))
            rows = let(f"sub i64 {builder.smaller(behind, last)}, {first}")
            slot = let(f"urem i64 {step.value}, {self.capacity}")
            numbers = builder.offset(self.ring, f"[{self.numbers} x double]", slot)
            builder.write(self.task, "ptr", Word.SCALARS.value, numbers)
            function, count = (
                let(f"inttoptr i64 {self.step} to ptr"),
                let(f"mul i64 {rows}, {unit}"),
            )
            builder.do(f"call void {function}(ptr {self.task}, i64 0, i64 {count})")

    def _scatter(self, first: str, last: str) -> None:
        builder = self.builder
        for _, row, slot in self._each_row(first, last):
            for number in self.kernel.stepped:
                copy = self._row(self.copies[number], number, slot)
                builder.copy(self._row(self.columns[number], number, row), copy, self.sizes[number])
            builder.write(self.marks, "i32", row, builder.let(f"trunc i64 {self.now} to i32"))

    def _show(self, start: str, first: str, last: str, *, from_copy: bool) -> None:
        for item, row, slot in self._each_row(first, last):
            source = (self.copies[0], 0, slot) if from_copy else (self.columns[0], 0, row)
            target = self._row(self.out, 0, self.builder.let(f"add i64 {start}, {item}"))
            self.builder.copy(target, self._row(*source), self.sizes[0])


class Replayer(Native):
    kernel: Replayed

    def __init__(self, kernel: Replayed) -> None:
        super().__init__(kernel)
        self._compiled: dict[Sequence[int], tuple[int, int]] = {}
        """By the ring's shape: the address of the code, and the rows in a chunk."""
        words = len(Word) + len(kernel.operands) + 2 + isinstance(kernel, Previewed)
        self._layout = struct.Struct(f"{words}q")

    def _code(self, launch: Launch) -> tuple[int, int]:
        kernel, width = self.kernel, self.kernel.width
        ring = launch.operands[len(kernel.operands) + 1].spec.shape
        if ring not in self._compiled:
            fixed = width if kernel.on_copies.by_rows and width <= NARROW else 0
            source = render(
                kernel.on_copies, symbol := symbol_for(kernel), CONVERTS_HALVES, fixed, cached=True
            )
            (step,) = compile_functions(source, symbol, unrolled=bool(fixed))
            driver = _Driver(kernel, ring, step)
            (address,) = compile_functions(driver.render(symbol := symbol_for(kernel)), symbol)
            self._compiled[ring] = address, driver.window
        return self._compiled[ring]

    def address_for(self, launch: Launch) -> int:
        return self._code(launch)[0]

    def work(self, launch: Launch) -> int:
        return launch.count * launch.width * TYPICAL_STEPS

    def task(self, launch: Launch) -> bytes:
        (address, grain), count = self._code(launch), launch.count
        return self._layout.pack(
            self._layout.size // 8,
            address,
            count,
            grain,
            -(-count // grain),
            launch.width,
            1,
            count * launch.width,
            scalars_address(launch),
            launch.indexes[0].address if launch.indexes else 0,
            0,
            *[storage.address for storage in launch.operands],
        )


def compile_replay(kernel: Replayed) -> Executable:
    if sum(_row_bytes(kernel.on_copies, kernel.width)) > MAX_ROW_BYTES:
        return replaying.Replayer(kernel, Compiled)
    return Replayer(kernel)
