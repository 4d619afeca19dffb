"""Merges and searches ascending lists of row ids, and gathers the rows that were found.

No loop here branches on an id: ids are as good as random, so half of the guesses would be wrong.
"""

import functools
from typing import Any

import numpy as np

from opreg.core.dtypes import INT64
from opreg.device.memory import address_of
from opreg.kernel.llvm.builder import Builder, Carried
from opreg.kernel.llvm.indices import counted, routine

_BEYOND = 2**63 - 1  # stands for the ids after the end of a list
_SEARCHES = 8  # Each step of a search waits for a load, so several searches go side by side.
_INLINE = 256  # Rows of up to so many bytes get a loop of their own, without a call for each.


def merge(first: Any, second: Any) -> Any:
    """Three rows: the ids of two lists that are not empty, and their places in each, or -1."""
    parts = np.empty((3, len(first) + len(second)), INT64)
    start, step = address_of(parts), parts.strides[0]
    addresses = address_of(first), address_of(second), start, start + step, start + 2 * step
    return parts[:, : _merging()(*addresses, len(first), len(second))]


def locate(listed: Any, wanted: Any) -> Any:
    """The place of each wanted id in a list that is not empty, or -1."""
    wanted, places = np.ascontiguousarray(wanted, INT64), np.empty(len(wanted), INT64)
    sizes = len(listed), (len(listed) - 1).bit_length(), len(wanted)
    _locating()(address_of(listed), address_of(wanted), address_of(places), *sizes)
    return places


def gather(table: int, places: Any, out: int, size: int) -> None:
    """Copies rows of `size` bytes between two addresses. The place -1 gives a row of zeros."""
    places, zeros = np.ascontiguousarray(places, INT64), np.zeros(size, np.uint8)
    gathering = _gathering(size if size <= _INLINE else None)
    gathering(table, address_of(places), address_of(zeros), out, len(places), size)


@functools.cache
def _merging() -> Any:
    builder = Builder()
    let, lists = builder.let, ("first", "second")
    found, places = Carried("i64", "0"), [Carried("i64", "0") for _ in lists]
    # Ids in both lists take one turn for two, and the turns left over at the end find nothing.
    with builder.loop("0", let("add i64 %first_count, %second_count"), 1, found, *places):
        heads = []
        for name, place in zip(lists, places, strict=True):
            inside = let(f"icmp slt i64 {place.value}, %{name}_count")
            safe = let(f"select i1 {inside}, i64 {place.value}, i64 0")
            head = builder.read(f"%{name}", "i64", safe)
            heads.append(let(f"select i1 {inside}, i64 {head}, i64 {_BEYOND}"))
        least = builder.smaller(*heads)
        builder.write("%ids", "i64", found.value, least)
        for name, place, head, other in zip(lists, places, heads, heads[::-1], strict=True):
            later = let(f"sext i1 {let(f'icmp sgt i64 {head}, {other}')} to i64")  # -1 or 0
            builder.write(f"%in_{name}", "i64", found.value, let(f"or i64 {place.value}, {later}"))
            place.value = let(f"add i64 {let(f'add i64 {place.value}, 1')}, {later}")
        found.value = counted(builder, found.value, let(f"icmp ne i64 {least}, {_BEYOND}"))
    pointers = (*lists, "ids", "in_first", "in_second")
    return routine(builder, "merge", pointers, ("first_count", "second_count"), found.value)


@functools.cache
def _locating() -> Any:
    builder, start = Builder(), "0"
    for size in (_SEARCHES, 1):
        with builder.loop(start, "%count", size) as first:
            _search(builder, [builder.let(f"add i64 {first.value}, {k}") for k in range(size)])
        start = first.value
    pointers = "listed", "wanted", "places"
    return routine(builder, "locate", pointers, ("length", "halvings", "count"), "0")


def _search(builder: Builder, positions: list[str]) -> None:
    """Bisects for the wanted ids at some positions."""
    let, read = builder.let, builder.read
    keys = [read("%wanted", "i64", at) for at in positions]
    left, lows = Carried("i64", "%length"), [Carried("i64", "0") for _ in keys]
    with builder.loop("0", "%halvings", 1, left, *lows):
        half = let(f"lshr i64 {left.value}, 1")
        middles = builder.offset("%listed", "i64", half)
        for key, low in zip(keys, lows, strict=True):
            # The sign of a difference makes a mask. LLVM would turn a select into a branch.
            gap = let(f"sub i64 {key}, {read(middles, 'i64', low.value)}")
            stays = let(f"and i64 {half}, {let(f'ashr i64 {gap}, 63')}")
            low.value = let(f"sub i64 {let(f'add i64 {low.value}, {half}')}, {stays}")
        left.value = let(f"sub i64 {left.value}, {half}")
    for at, key, low in zip(positions, keys, lows, strict=True):
        differs = let(f"icmp ne i64 {read('%listed', 'i64', low.value)}, {key}")
        place = let(f"or i64 {low.value}, {let(f'sext i1 {differs} to i64')}")
        builder.write("%places", "i64", at, place)


@functools.cache
def _gathering(fixed_size: int | None) -> Any:
    builder = Builder()
    let, size = builder.let, fixed_size or "%size"
    builder.declare("void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)")
    table, zeros = (let(f"ptrtoint ptr %{name} to i64") for name in ("table", "zeros"))
    # The place -1 first lands one row before the table, and this then moves it to the zeros.
    detour = let(f"add i64 {let(f'sub i64 {zeros}, {table}')}, {size}")
    with builder.loop("0", "%count", 1) as at:
        place = builder.read("%places", "i64", at.value)
        own = let(f"add i64 {table}, {let(f'mul i64 {place}, {size}')}")
        moved = let(f"and i64 {detour}, {let(f'ashr i64 {place}, 63')}")
        source = let(f"inttoptr i64 {let(f'add i64 {own}, {moved}')} to ptr")
        target = builder.offset("%out", "i8", let(f"mul i64 {at.value}, {size}"))
        builder.do(
            f"call void @llvm.memcpy.p0.p0.i64(ptr {target}, ptr {source}, i64 {size}, i1 0)"
        )
    return routine(builder, "gather", ("table", "places", "zeros", "out"), ("count", "size"), "0")
