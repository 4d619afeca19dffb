"""Runs a kernel on those of some rows whose marks are not current, and makes them so.

It is one native call, so no signal handler sees a row without its mark.
"""

from __future__ import annotations

import array
import ctypes
import dataclasses
import functools
import struct
import typing

from opreg.kernel.expression import Level
from opreg.kernel.llvm.builder import Builder, Carried
from opreg.kernel.llvm.drivers import Word
from opreg.kernel.llvm.launching import CHUNK, Native
from opreg.kernel.llvm.machine import compile_functions, fresh_symbol
from opreg.kernel.program import Launch

if typing.TYPE_CHECKING:
    from opreg.storage import Dense

BLOCK = 256  # rows that are sifted at a time, on the stack
_FIELDS = "inner", "operands", "arrays", "marks", "current", "rows"
_LENGTH = len(Word) + len(_FIELDS)
_pack = struct.Struct(f"{Word.CHUNKS + 1}q{8 * (len(Word) - Word.CHUNKS - 1)}x{len(_FIELDS)}q").pack


class StaleRows(Native):
    """All of the launch's operands are indexed: the arrays by a row, and the rest by its mark."""

    def __init__(self, launch: Launch, marks: Dense) -> None:
        super().__init__(launch.executable.kernel)
        operands = launch.executable.kernel.operands
        self._launch = dataclasses.replace(launch, indexes=[marks] * len(operands))
        task = typing.cast(Native, launch.executable).task(self._launch)
        self._inner = ctypes.create_string_buffer(task)
        arrays = sum(operand.level is Level.ELEMENT for operand in operands)
        self._fields = ctypes.addressof(self._inner), len(operands), arrays, marks.address
        self._grain, self._function = CHUNK // launch.width or 1, _sifting()

    def on(self, rows: Dense, current: int) -> Launch:
        """The rows may repeat."""
        return Launch(
            self, (rows,), array.array("d", (current,)), rows.spec.size, self._launch.width
        )

    def address_for(self, launch: Launch) -> int:
        return self._function

    def task(self, launch: Launch) -> bytes:
        count, grain = launch.count, self._grain
        head = _LENGTH, self._function, count, grain, -(-count // grain)
        return _pack(*head, *self._fields, int(launch.scalars[0]), launch.operands[0].address)


@functools.cache
def _sifting() -> int:
    builder = Builder()
    let, read, write = builder.let, builder.read, builder.write
    field = {name: read("%task", "i64", at) for at, name in enumerate(_FIELDS, len(Word))}
    inner, marks, rows = (
        let(f"inttoptr i64 {field[n]} to ptr") for n in ("inner", "marks", "rows")
    )
    current = let(f"trunc i64 {field['current']} to i32")
    behind, old_marks = builder.on_stack("i64", BLOCK), builder.on_stack("i64", BLOCK)

    # Each thread has its own copy of the kernel's task, whose indexes point to those two.
    length = read(inner, "i64", Word.LENGTH.value)
    own = let(f"alloca i64, i64 {length}")
    with builder.loop("0", length, 1) as at:
        write(own, "i64", at.value, read(inner, "i64", at.value))
    indexes = builder.offset(own, "i64", let(f"add i64 {field['operands']}, {len(Word)}"))
    with builder.loop("0", field["operands"], 1) as at:
        by_row = let(f"icmp slt i64 {at.value}, {field['arrays']}")
        write(indexes, "ptr", at.value, let(f"select i1 {by_row}, ptr {behind}, ptr {old_marks}"))
    kernel, last = read(own, "ptr", Word.FUNCTION.value), let("sub i64 %stop, 1")

    with builder.loop("%start", let(f"add i64 %stop, {BLOCK - 1}"), BLOCK) as first:
        found, stop = (
            Carried("i64", "0"),
            builder.smaller("%stop", let(f"add i64 {first.value}, {BLOCK}")),
        )
        with builder.loop(first.value, stop, 1, found) as at:
            later = read(rows, "i64", builder.smaller(let(f"add i64 {at.value}, 16"), last))
            builder.prefetch(builder.offset(marks, "i32", later))
            row = read(rows, "i64", at.value)
            mark = builder.offset(marks, "i32", row)
            seen = let(f"load atomic i32, ptr {mark} monotonic, align 4")
            # Of the threads that meet a repeated row, only one gets its old mark.
            old = builder.either(
                let(f"icmp ne i32 {seen}, {current}"),
                "i32",
                functools.partial(let, f"atomicrmw xchg ptr {mark}, i32 {current} monotonic"),
                lambda: current,
            )
            write(behind, "i64", found.value, row)
            write(old_marks, "i64", found.value, let(f"sext i32 {old} to i64"))
            stale = let(f"zext i1 {let(f'icmp ne i32 {old}, {current}')} to i64")
            found.value = let(f"add i64 {found.value}, {stale}")
        builder.do(f"call void {kernel}(ptr {own}, i64 0, i64 {found.value})")
    symbol = fresh_symbol("stale_rows")
    source = builder.function(f"void @{symbol}(ptr %task, i64 %start, i64 %stop)")
    address: int = compile_functions(source, symbol)[0]
    return address
