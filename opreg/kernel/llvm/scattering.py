"""Runs a kernel on a row_sparse operand as if that were dense.

Each thread makes a piece of the operand dense on its stack, and calls the kernel on that piece.
So the operand costs no traffic to memory, and any kernel serves as it is.
"""

import enum
import functools
import struct

from opreg.kernel.llvm.builder import Builder, Carried
from opreg.kernel.llvm.drivers import LINE, Word
from opreg.kernel.llvm.machine import compile_functions, fresh_symbol

PIECE_BYTES = 8 << 10
MAX_STEP_BYTES = 128 << 10  # Threads may have small stacks.

_Extra = enum.IntEnum(
    "_Extra", "FUNCTION OPERAND ROWS COUNT VALUES ROW_BYTES STEP_BYTES STEPS", start=0
)
"""The words that follow the kernel's own task. STEPS is how many of its steps make a piece."""


def scattering_task(
    task: bytes, number: int, rows: int, count: int, row_bytes: int, step_bytes: int
) -> bytes:
    """A task, changed so that its operand of that number has only `count` ascending rows.

    `rows` is the address of their numbers. One step of the kernel covers step_bytes of the operand.
    """
    words, operand = list(memoryview(task).cast("q")), len(Word) + number
    steps = max(1, PIECE_BYTES // step_bytes)
    words += words[Word.FUNCTION], operand, rows, count, words[operand]
    words += row_bytes, step_bytes, steps
    words[Word.LENGTH], words[Word.FUNCTION] = len(words), _address()
    return struct.pack(f"{len(words)}q", *words)


@functools.cache
def _address() -> int:
    builder, symbol = Builder(), fresh_symbol("scatter")
    let = builder.let
    own = let(f"sub i64 {builder.read('%task', 'i64', Word.LENGTH.value)}, {len(_Extra)}")
    extras, pointers = builder.offset("%task", "i64", own), ("FUNCTION", "ROWS", "VALUES")
    function, operand, rows, count, values, row_bytes, step_bytes, steps = (
        builder.read(extras, "ptr" if word.name in pointers else "i64", word.value)
        for word in _Extra
    )
    task, piece_bytes = let(f"alloca i64, i64 {own}"), let(f"mul i64 {steps}, {step_bytes}")
    piece = let(f"alloca i8, i64 {piece_bytes}, align {LINE}")
    builder.copy(task, "%task", let(f"mul i64 {own}, 8"))

    def rows_before(row: str) -> str:
        """How many of the listed rows are below this one, by bisection."""
        found = Carried("i64", "0")
        builder.declare("i64 @llvm.ctlz.i64(i64, i1)")
        with builder.loop(
            let(f"call i64 @llvm.ctlz.i64(i64 {count}, i1 0)"), "64", 1, found
        ) as bit:
            more = let(f"add i64 {found.value}, {let(f'lshr i64 {1 << 63}, {bit.value}')}")
            more = builder.smaller(more, count)
            last = builder.read(rows, "i64", let(f"sub i64 {more}, 1"))
            below = let(f"icmp slt i64 {last}, {row}")
            found.value = let(f"select i1 {below}, i64 {more}, i64 {found.value}")
        return found.value

    def pieces_in(total: str, size: str) -> str:
        return let(f"udiv i64 {let(f'add i64 {total}, ' + let(f'sub i64 {size}, 1'))}, {size}")

    with builder.loop("0", pieces_in(let("sub i64 %stop, %start"), steps), 1) as number:
        start = let(f"add i64 %start, {let(f'mul i64 {number.value}, {steps}')}")
        stop = builder.smaller("%stop", let(f"add i64 {start}, {steps}"))
        low, high = (let(f"mul i64 {each}, {step_bytes}") for each in (start, stop))
        base = builder.offset(piece, "i8", let(f"sub i64 0, {low}"))
        builder.clear(piece, piece_bytes)
        first = rows_before(let(f"udiv i64 {low}, {row_bytes}"))
        with builder.loop(first, rows_before(pieces_in(high, row_bytes)), 1) as listed:
            begin = let(f"mul i64 {builder.read(rows, 'i64', listed.value)}, {row_bytes}")
            end = builder.smaller(high, let(f"add i64 {begin}, {row_bytes}"))
            skipped = let(f"sub i64 {low}, {builder.smaller(low, begin)}")
            source = let(f"add i64 {skipped}, {let(f'mul i64 {listed.value}, {row_bytes}')}")
            target = let(f"add i64 {begin}, {skipped}")
            builder.copy(
                builder.offset(base, "i8", target),
                builder.offset(values, "i8", source),
                let(f"sub i64 {end}, {target}"),
            )
        builder.write(task, "ptr", operand, base)
        builder.do(f"call void {function}(ptr {task}, i64 {start}, i64 {stop})")
    source = builder.function(f"void @{symbol}(ptr %task, i64 %start, i64 %stop)")
    return compile_functions(source, symbol)[0]
