"""Checks and groups row indices natively. NumPy's many passes cost as much as the update itself."""

import ctypes
import functools
from typing import Any

import numpy as np

from opreg.core.dtypes import FLOAT32, FLOAT64, INT64, DType
from opreg.device.memory import address_of
from opreg.kernel.llvm.body import element_type
from opreg.kernel.llvm.builder import Builder, Carried
from opreg.kernel.llvm.machine import compile_functions, fresh_symbol

DIGIT = 11  # bits that one pass of the radix sort orders
_CHECKED = (INT64, FLOAT32, np.dtype("int32"), FLOAT64)


def checked_indices(flat: Any, limit: int) -> Any:
    """An int64 copy of flat. None if it holds a bad index, or is of a kind that is not compiled."""
    if flat.dtype not in _CHECKED or not (flat.flags.c_contiguous and flat.flags.aligned):
        return None
    whole = np.empty(len(flat), INT64)
    faults = _checking(flat.dtype)(address_of(flat), address_of(whole), len(flat), limit)
    return None if faults else whole


def group_rows(ids: Any, limit: int) -> tuple[Any, Any, Any]:
    """The fields of RowGroups, for checked indices."""
    count, bits = len(ids), -(-limit.bit_length() // DIGIT) * DIGIT
    ids, scratch = np.ascontiguousarray(ids, INT64), np.empty(4 * count + (1 << DIGIT), INT64)
    rows, order, starts = parts = [np.empty(count + 1, INT64) for _ in range(3)]
    found = _grouping()(*map(address_of, (ids, scratch, *parts)), count, bits)
    return rows[:found], order[:count], starts[: found + 1]


@functools.cache
def _checking(dtype: DType) -> Any:
    builder, element, faults = Builder(), element_type(dtype), Carried("i64", "0")
    let = builder.let
    with builder.loop("0", "%count", 1, faults) as at:
        index = given = builder.read("%given", element, at.value)
        if dtype.kind == "f":
            index = let(f"freeze i64 {let(f'fptosi {element} {given} to i64')}")
            exact = let(f"fcmp oeq {element} {given}, {let(f'sitofp i64 {index} to {element}')}")
            index = let(f"select i1 {exact}, i64 {index}, i64 -1")
        elif dtype != INT64:
            index = let(f"sext {element} {given} to i64")
        builder.write("%whole", "i64", at.value, index)
        faults.value = _counted(builder, faults.value, let(f"icmp uge i64 {index}, %limit"))
    return _compiled(builder, "check", ("given", "whole"), ("count", "limit"), faults.value)


@functools.cache
def _grouping() -> Any:
    builder = Builder()
    let, read, write = builder.let, builder.read, builder.write
    keys, places = _sorted(builder)
    found, before = Carried("i64", "0"), Carried("i64", "-1")
    with builder.loop("0", "%count", 1, found, before) as at:
        key = read(keys, "i64", at.value)
        write("%order", "i64", at.value, read(places, "i64", at.value))
        # Each is written as if it began a group, which spares a branch that cannot be predicted.
        write("%rows", "i64", found.value, key)
        write("%starts", "i64", found.value, at.value)
        found.value = _counted(builder, found.value, let(f"icmp ne i64 {key}, {before.value}"))
        before.value = key
    write("%starts", "i64", found.value, "%count")
    pointers = ("ids", "scratch", "rows", "order", "starts")
    return _compiled(builder, "group", pointers, ("count", "bits"), found.value)


def _sorted(builder: Builder) -> tuple[str, str]:
    """A stable radix sort. Gives the sorted ids, and where each one was."""
    let, read, write = builder.let, builder.read, builder.write
    *parts, tallies = (
        builder.offset("%scratch", "i64", let(f"mul i64 %count, {k}")) for k in range(5)
    )
    keys, places, next_keys, next_places = buffers = [Carried("ptr", part) for part in parts]
    with builder.loop("0", "%count", 1) as at:
        write(keys.value, "i64", at.value, read("%ids", "i64", at.value))
        write(places.value, "i64", at.value, at.value)

    def tally(key: str) -> str:
        """Adds one to the tally of a key's digit, and gives its old value."""
        digit = let(f"and i64 {let(f'lshr i64 {key}, {shift.value}')}, {(1 << DIGIT) - 1}")
        old = read(tallies, "i64", digit)
        write(tallies, "i64", digit, let(f"add i64 {old}, 1"))
        return old

    with builder.loop("0", "%bits", DIGIT, *buffers) as shift:
        with builder.loop("0", str(1 << DIGIT), 1) as digit:
            write(tallies, "i64", digit.value, "0")
        with builder.loop("0", "%count", 1) as at:
            tally(read(keys.value, "i64", at.value))
        total = Carried("i64", "0")
        with builder.loop("0", str(1 << DIGIT), 1, total) as digit:
            own = read(tallies, "i64", digit.value)
            write(tallies, "i64", digit.value, total.value)
            total.value = let(f"add i64 {total.value}, {own}")
        with builder.loop("0", "%count", 1) as at:
            target = tally(key := read(keys.value, "i64", at.value))
            write(next_keys.value, "i64", target, key)
            write(next_places.value, "i64", target, read(places.value, "i64", at.value))
        keys.value, next_keys.value = next_keys.value, keys.value
        places.value, next_places.value = next_places.value, places.value
    return keys.value, places.value


def _counted(builder: Builder, count: str, truth: str) -> str:
    return builder.let(f"add i64 {count}, {builder.let(f'zext i1 {truth} to i64')}")


def _compiled(
    builder: Builder, name: str, pointers: tuple[str, ...], words: tuple[str, ...], result: str
) -> Any:
    symbol = fresh_symbol(name)
    arguments = ", ".join([*(f"ptr %{p}" for p in pointers), *(f"i64 %{w}" for w in words)])
    source = builder.function(f"i64 @{symbol}({arguments})", f"i64 {result}")
    types = [ctypes.c_void_p] * len(pointers) + [ctypes.c_int64] * len(words)
    return ctypes.CFUNCTYPE(ctypes.c_int64, *types)(*compile_functions(source, symbol))
