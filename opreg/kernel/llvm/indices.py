"""Checks and groups row indices natively. NumPy's many passes cost as much as the update itself."""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg.core.dtypes import FLOAT32, FLOAT64, INT64, DType
from opreg.device.memory import address_of
from opreg.kernel.llvm.body import element_type
from opreg.kernel.llvm.builder import Builder, Carried
from opreg.kernel.llvm.drivers import Word
from opreg.kernel.llvm.machine import compile_functions, fresh_symbol
from opreg.kernel.llvm.sharing import run_tasks

if TYPE_CHECKING:
    from opreg.storage.indices import Grouping

DIGIT = 11  # the most bits that one pass of the radix sort orders
_CHECKED = (INT64, FLOAT32, np.dtype("int32"), FLOAT64)
_GROUPING = (
    ("ids", "bounds", "scratch", "rows", "order", "starts"),
    ("count", "bags", "size", "shift"),
)
_HEAD = Word.CHUNKS + 1
"""The words of a task that the threads read. Those of a grouping follow."""
_TASK_LENGTH = _HEAD + len(_GROUPING[0]) + len(_GROUPING[1]) + 5
_pack = struct.Struct(f"{_TASK_LENGTH}q").pack


def checked_indices(flat: Any, limit: int, *, bounds: bool = False) -> Any:
    """An int64 copy of flat. None if it holds a bad index, or is of a kind that is not compiled.

    Bounds must start at 0 and never fall, and get one more: the highest index there can be.
    """
    if flat.dtype not in _CHECKED or not (flat.flags.c_contiguous and flat.flags.aligned):
        return None
    whole, check = np.empty(len(flat) + bounds, INT64), _checking(flat.dtype, bounds)
    return None if check(address_of(flat), address_of(whole), len(flat), limit) else whole


def group_together(jobs: Sequence[Grouping]) -> list[list[tuple[Any, int]]]:
    """For each job, the arrays of RowGroups with their addresses. The threads share the jobs."""
    found, tasks, made, work = array.array("q", bytes(8 * len(jobs))), [], [], 0
    for at, (ids, limit, bounds, pitch) in enumerate(jobs):
        count, words, in_bags = len(ids), limit // 64 + 1, bounds is not None
        if words <= count:  # A bit for each row then costs less than a sort does.
            function, size, zeroed, others = _ranking(in_bags), words, words, words
        else:
            passes = max(1, -(-limit.bit_length() // DIGIT))
            function, size = _sorting(passes, in_bags), -(-limit.bit_length() // passes)
            zeroed, others = passes << size, count
        ids, scratch = np.ascontiguousarray(ids, INT64), np.empty(count + others + zeroed, INT64)
        bags = np.ascontiguousarray(bounds, INT64) if in_bags else ids
        parts, given = np.empty((3, count + 1), INT64), address_of(ids)
        first, step = address_of(parts), 8 * (count + 1)
        inputs = given, address_of(bags) if in_bags else given, address_of(scratch)
        pointers = *inputs, first, first + step, first + 2 * step
        sizes = count, len(bags) - 1, size, len(bags).bit_length()
        extras = count + others, zeroed, pitch, found.buffer_info()[0] + 8 * at
        head = _TASK_LENGTH, _grouping_task(), 1, 1, 1
        tasks.append(_pack(*head, function, *pointers, *sizes, *extras))
        made.append((parts, first, step, ids, bags, scratch))
        work += 16 * count  # An id costs about as much as so many elements of an update.
    run_tasks(b"".join(tasks), work if len(jobs) > 1 else 0)
    return [
        [
            (parts[0, :n], first),
            (parts[1, :-1], first + step),
            (parts[2, : n + 1], first + 2 * step),
        ]
        for n, (parts, first, step, *_) in zip(found, made, strict=True)
    ]


@functools.cache
def _grouping_task() -> int:
    """Clears the scratch, calls one of the groupings, and multiplies its order by a pitch."""
    builder = Builder()
    let, read, write = builder.let, builder.read, builder.write
    kinds = ["ptr"] * (1 + len(_GROUPING[0])) + ["i64"] * (len(_GROUPING[1]) + 3) + ["ptr"]
    words = [
        read(builder.offset("%task", "i64", at), kind, 0) for at, kind in enumerate(kinds, _HEAD)
    ]
    function, *arguments, start, zeroed, pitch, found = words
    named = dict(zip([*_GROUPING[0], *_GROUPING[1]], arguments, strict=True))
    builder.declare("void @llvm.memset.p0.i64(ptr, i8, i64, i1)")
    cleared, length = builder.offset(named["scratch"], "i64", start), let(f"shl i64 {zeroed}, 3")
    builder.do(f"call void @llvm.memset.p0.i64(ptr {cleared}, i8 0, i64 {length}, i1 false)")
    typed = ", ".join(f"{kind} {each}" for kind, each in zip(kinds[1:], arguments, strict=False))
    write(found, "i64", 0, let(f"call i64 {function}({typed})"))
    scaled = let(f"select i1 {let(f'icmp eq i64 {pitch}, 1')}, i64 0, i64 {named['count']}")
    with builder.loop("0", scaled, 1) as at:
        place = read(named["order"], "i64", at.value)
        write(named["order"], "i64", at.value, let(f"mul i64 {place}, {pitch}"))
    symbol = fresh_symbol("grouping")
    source = builder.function(f"void @{symbol}(ptr %task, i64 %start, i64 %stop)")
    address: int = compile_functions(source, symbol)[0]
    return address


@functools.cache
def _checking(dtype: DType, bounds: bool) -> Any:
    builder, element, faults = Builder(), element_type(dtype), Carried("i64", "0")
    let, before = builder.let, Carried("i64", "0")
    with builder.loop("0", "%count", 1, faults, before) as at:
        index = given = builder.read("%given", element, at.value)
        if dtype.kind == "f":
            index = let(f"freeze i64 {let(f'fptosi {element} {given} to i64')}")
            exact = let(f"fcmp oeq {element} {given}, {let(f'sitofp i64 {index} to {element}')}")
            index = let(f"select i1 {exact}, i64 {index}, i64 -1")
        elif dtype != INT64:
            index = let(f"sext {element} {given} to i64")
        builder.write("%whole", "i64", at.value, index)
        faults.value = counted(builder, faults.value, let(f"icmp uge i64 {index}, %limit"))
        if bounds:
            falls = let(f"icmp slt i64 {index}, {before.value}")
            faults.value, before.value = counted(builder, faults.value, falls), index
    if bounds:
        builder.write("%whole", "i64", "%count", let("sub i64 %limit, 1"))
        first = builder.read("%whole", "i64", 0)
        faults.value = counted(builder, faults.value, let(f"icmp ne i64 {first}, 0"))
    return routine(builder, "check", ("given", "whole"), ("count", "limit"), faults.value)


@functools.cache
def _ranking(in_bags: bool) -> int:
    """A row's group is the number of bits that are set before its own. %size counts their words."""
    builder = Builder()
    let, read, write = builder.let, builder.read, builder.write
    before = builder.offset("%scratch", "i64", "%count")
    words, ends = builder.offset(before, "i64", "%size"), builder.offset("%starts", "i64", 1)
    low = let(f"sub i64 {let('shl i64 1, %shift')}, 1")
    builder.declare("i64 @llvm.ctpop.i64(i64)")

    def place_of(row: str) -> tuple[str, str]:
        return let(f"lshr i64 {row}, 6"), let(f"shl i64 1, {let(f'and i64 {row}, 63')}")

    def with_bits(count: str, word: str) -> str:
        return let(f"add i64 {count}, {let(f'call i64 @llvm.ctpop.i64(i64 {word})')}")

    # The results are written in no order, so their memory is asked for beforehand.
    for batch in _batches(builder, "%ids"):
        builder.prefetch(builder.offset("%order", "i64", batch[0][0]))
        builder.prefetch(builder.offset("%scratch", "i64", batch[0][0]))
        builder.prefetch(builder.offset(builder.offset("%ids", "i64", batch[0][0]), "i8", 2048))
        for word, bit in [place_of(row) for _, row in batch]:
            write(words, "i64", word, let(f"or i64 {read(words, 'i64', word)}, {bit}"))
    found = Carried("i64", "0")
    with builder.loop("0", "%size", 1, found) as at:
        write(before, "i64", at.value, found.value)
        found.value = with_bits(found.value, read(words, "i64", at.value))
    with builder.loop("-1", found.value, 1) as at:
        write(ends, "i64", at.value, "0")
        builder.prefetch(builder.offset("%rows", "i64", at.value))
    with _keyed(builder, in_bags) as (row, put):
        word, bit = place_of(row)
        lower = let(f"and i64 {read(words, 'i64', word)}, {let(f'sub i64 {bit}, 1')}")
        put(group := with_bits(read(before, "i64", word), lower))
        write("%rows", "i64", group, row)
        _raised(builder, ends, group)
    _accumulate(builder, ends, found.value)
    for batch in _batches(builder, "%scratch"):
        places = [_raised(builder, ends, let(f"lshr i64 {key}, %shift")) for _, key in batch]
        for place, (_, key) in zip(places, batch, strict=True):
            write("%order", "i64", place, let(f"and i64 {key}, {low}"))
    return _address(routine(builder, "rank", *_GROUPING, found.value))


@functools.cache
def _sorting(passes: int, in_bags: bool) -> int:
    """%size is the bits that a pass orders."""
    builder = Builder()
    let, write = builder.let, builder.write
    keys, low = _sorted(builder, passes, in_bags), let(f"sub i64 {let('shl i64 1, %shift')}, 1")
    found, before = Carried("i64", "0"), Carried("i64", "-1")
    for batch in _batches(builder, keys, found, before):
        for at, key in batch:
            row = let(f"lshr i64 {key}, %shift")
            write("%order", "i64", at, let(f"and i64 {key}, {low}"))
            # Each is written as if it began a group, which spares a branch that is hard to predict.
            write("%rows", "i64", found.value, row)
            write("%starts", "i64", found.value, at)
            found.value = counted(builder, found.value, let(f"icmp ne i64 {row}, {before.value}"))
            before.value = row
    write("%starts", "i64", found.value, "%count")
    return _address(routine(builder, "sort", *_GROUPING, found.value))


def _sorted(builder: Builder, passes: int, in_bags: bool) -> str:
    """A stable radix sort of keys, each an id above its position or its bag's."""
    let, write = builder.let, builder.write
    keys, spare, counts = (
        builder.offset("%scratch", "i64", let(f"mul i64 %count, {k}")) for k in range(3)
    )
    digits = let("shl i64 1, %size")
    mask = let(f"sub i64 {digits}, 1")
    tallies = [builder.offset(counts, "i64", let(f"mul i64 {digits}, {k}")) for k in range(passes)]
    shifts = [let(f"add i64 %shift, {let(f'mul i64 %size, {k}')}") for k in range(passes)]

    def tally(key: str, turn: int) -> str:
        digit = let(f"and i64 {let(f'lshr i64 {key}, {shifts[turn]}')}, {mask}")
        return _raised(builder, tallies[turn], digit)

    with _keyed(builder, in_bags) as (row, put):
        put(row)
    for batch in _batches(builder, keys):
        for (_, key), turn in itertools.product(batch, range(passes)):
            tally(key, turn)
    for turn in range(passes):
        _accumulate(builder, tallies[turn], digits)
        for batch in _batches(builder, keys):
            for place, key in [(tally(key, turn), key) for _, key in batch]:
                write(spare, "i64", place, key)
        keys, spare = spare, keys
    return keys


@contextlib.contextmanager
def _keyed(builder: Builder, in_bags: bool) -> Iterator[tuple[str, Callable[[str], None]]]:
    """Loops over the ids. Yields one, and a function that makes its key from a number."""
    let, read = builder.let, builder.read
    with contextlib.ExitStack() as loops:
        at = label = loops.enter_context(builder.loop("0", "%bags" if in_bags else "%count", 1))
        if in_bags:
            bag = builder.offset("%bounds", "i64", label.value)
            at = loops.enter_context(builder.loop(read(bag, "i64", 0), read(bag, "i64", 1), 1))

        def put(number: str) -> None:
            key = let(f"or i64 {let(f'shl i64 {number}, %shift')}, {label.value}")
            builder.write("%scratch", "i64", at.value, key)

        yield read("%ids", "i64", at.value), put


def _raised(builder: Builder, tallies: str, index: str) -> str:
    """Adds one to a tally, and gives its old value."""
    old = builder.read(tallies, "i64", index)
    builder.write(tallies, "i64", index, builder.let(f"add i64 {old}, 1"))
    return old


def _accumulate(builder: Builder, tallies: str, count: str) -> None:
    """Replaces each tally with the sum of those before it."""
    total = Carried("i64", "0")
    with builder.loop("0", count, 1, total) as at:
        own = builder.read(tallies, "i64", at.value)
        builder.write(tallies, "i64", at.value, total.value)
        total.value = builder.let(f"add i64 {total.value}, {own}")


def _batches(builder: Builder, keys: str, *carried: Carried) -> Iterator[list[tuple[str, str]]]:
    """Loops over the keys, several at a time and then singly. Yields places and loaded keys.

    On some machines a load waits until each earlier store knows its address, so loads go first.
    """
    start = "0"
    for size in (8, 1):
        with builder.loop(start, "%count", size, *carried) as first:
            places = [builder.let(f"add i64 {first.value}, {k}") for k in range(size)]
            yield [(at, builder.read(keys, "i64", at)) for at in places]
        start = first.value


def counted(builder: Builder, count: str, truth: str) -> str:
    return builder.let(f"add i64 {count}, {builder.let(f'zext i1 {truth} to i64')}")


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def routine(
    builder: Builder, name: str, pointers: tuple[str, ...], words: tuple[str, ...], result: str
) -> Any:
    symbol = fresh_symbol(name)
    arguments = ", ".join([*(f"ptr %{p}" for p in pointers), *(f"i64 %{w}" for w in words)])
    source = builder.function(f"i64 @{symbol}({arguments})", f"i64 {result}")
    types = [ctypes.c_void_p] * len(pointers) + [ctypes.c_int64] * len(words)
    return ctypes.CFUNCTYPE(ctypes.c_int64, *types)(*compile_functions(source, symbol))
