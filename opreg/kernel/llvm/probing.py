"""The two loops of the id map, natively. opreg.kernel.hashing has their layout and twins."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from opreg.device.memory import address_of
from opreg.kernel.hashing import SCRAMBLE
from opreg.kernel.llvm.machine import compile_functions, fresh_symbol

AHEAD = 32  # An insertion fetches the slot of the id that is so far ahead.
BATCH = 256  # A search probes for so many ids at a time.

_ARGUMENTS = "ptr %slots, ptr %keys, ptr %ids, ptr %places, i64 %count, i64 %bits"


def _first_slot(name: str, position: str) -> str:
    """Defines the first slot of the id at a position, %name, and its address, %name.at."""
    rounds = "".join(
        f"""
  %{name}.high{k} = lshr i64 %{name}.x{k}, {shift}
  %{name}.mixed{k} = xor i64 %{name}.x{k}, %{name}.high{k}
  %{name}.x{k + 1} = mul i64 %{name}.mixed{k}, u0x{factor:X}"""
        for k, (shift, factor) in enumerate(SCRAMBLE)
    )
    return f"""
  %{name}.source = getelementptr i64, ptr %ids, i64 {position}
  %{name}.x0 = load i64, ptr %{name}.source{rounds}
  %{name} = lshr i64 %{name}.x{len(SCRAMBLE)}, %shift
  %{name}.at = getelementptr i32, ptr %slots, i64 %{name}"""


def _prefetch(pointer: str) -> str:
    return f"\n  call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 3, i32 1)"


def _function(symbol: str, body: str) -> str:
    return f"""
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
define void @{symbol}({_ARGUMENTS}) nounwind {{
start:
  %shift = sub i64 64, %bits
  %mask = lshr i64 -1, %shift
  %any = icmp sgt i64 %count, 0{body}
end:
  ret void
}}"""


def _pending(loop: str) -> str:
    """Defines the addresses of the position and the slot of the search number %loop.k."""
    return f"""
  %{loop}.position.at = getelementptr i64, ptr %positions, i64 %{loop}.k
  %{loop}.slot.at = getelementptr i64, ptr %probed, i64 %{loop}.k"""


def _repeat(loop: str, count: str, after: str) -> str:
    return f"""
  %{loop}.next = add i64 %{loop}.k, 1
  %{loop}.more = icmp slt i64 %{loop}.next, {count}
  br i1 %{loop}.more, label %{loop}, label %{after}"""


def _finding(symbol: str) -> str:
    """Each round probes once for every id of a batch that is still pending.

    No branch depends on a slot or a key, so the cache misses of a whole batch overlap.
    """
    body = f"""
  %positions = alloca i64, i32 {BATCH}
  %probed = alloca i64, i32 {BATCH}
  br i1 %any, label %batch, label %end
batch:
  %first = phi i64 [0, %start], [%later, %finished]
  %left = sub i64 %count, %first
  %short = icmp slt i64 %left, {BATCH}
  %size = select i1 %short, i64 %left, i64 {BATCH}
  br label %hash
hash:
  %hash.k = phi i64 [0, %batch], [%hash.next, %hash]{_pending("hash")}
  %position = add i64 %first, %hash.k{_first_slot("own", "%position")}{_prefetch("%own.at")}
  store i64 %position, ptr %hash.position.at
  store i64 %own, ptr %hash.slot.at{_repeat("hash", "%size", "round")}
round:
  %pending = phi i64 [%size, %hash], [%kept, %compared]
  br label %read
read:
  %read.k = phi i64 [0, %round], [%read.next, %read]{_pending("read")}
  %read.position = load i64, ptr %read.position.at
  %read.slot = load i64, ptr %read.slot.at
  %entry.at = getelementptr i32, ptr %slots, i64 %read.slot
  %entry = load i32, ptr %entry.at
  %wide = zext i32 %entry to i64
  %seen = sub i64 %wide, 1
  %seen.at = getelementptr i64, ptr %places, i64 %read.position
  store i64 %seen, ptr %seen.at
  %seen.key = getelementptr i64, ptr %keys, i64 %seen{_prefetch("%seen.key")}\
{_repeat("read", "%pending", "compare")}
compare:
  %compare.k = phi i64 [0, %read], [%compare.next, %compare]
  %before = phi i64 [0, %read], [%kept, %compare]{_pending("compare")}
  %at = load i64, ptr %compare.position.at
  %slot = load i64, ptr %compare.slot.at
  %id.at = getelementptr i64, ptr %ids, i64 %at
  %id = load i64, ptr %id.at
  %place.at = getelementptr i64, ptr %places, i64 %at
  %place = load i64, ptr %place.at
  ; An empty slot ends the search as a match does.
  %empty = icmp slt i64 %place, 0
  %held.at = getelementptr i64, ptr %keys, i64 %place
  %key.at = select i1 %empty, ptr %id.at, ptr %held.at
  %key = load i64, ptr %key.at
  %other = icmp ne i64 %key, %id
  %keep.k = add i64 %before, 0{_pending("keep")}
  %after = add i64 %slot, 1
  %onward = and i64 %after, %mask
  store i64 %at, ptr %keep.position.at
  store i64 %onward, ptr %keep.slot.at
  %one = zext i1 %other to i64
  %kept = add i64 %before, %one{_repeat("compare", "%pending", "compared")}
compared:
  %again = icmp ne i64 %kept, 0
  br i1 %again, label %round, label %finished
finished:
  %later = add i64 %first, {BATCH}
  %more = icmp slt i64 %later, %count
  br i1 %more, label %batch, label %end"""
    return _function(symbol, body)


def _inserting(symbol: str) -> str:
    body = f"""
  br i1 %any, label %each, label %end
each:
  %each.k = phi i64 [0, %start], [%each.next, %done]
  %wanted = add i64 %each.k, {AHEAD}
  %inside = icmp slt i64 %wanted, %count
  %ahead = select i1 %inside, i64 %wanted, i64 %each.k\
{_first_slot("far", "%ahead")}{_prefetch("%far.at")}{_first_slot("own", "%each.k")}
  br label %visit
visit:
  %slot = phi i64 [%own, %each], [%onward, %visit]
  %slot.at = getelementptr i32, ptr %slots, i64 %slot
  %entry = load i32, ptr %slot.at
  %after = add i64 %slot, 1
  %onward = and i64 %after, %mask
  %empty = icmp eq i32 %entry, 0
  br i1 %empty, label %done, label %visit
done:
  %place.at = getelementptr i64, ptr %places, i64 %each.k
  %place = load i64, ptr %place.at
  %narrow = trunc i64 %place to i32
  %new = add i32 %narrow, 1
  store i32 %new, ptr %slot.at{_repeat("each", "%count", "end")}"""
    return _function(symbol, body)


@functools.cache
def _compiled(source: Callable[[str], str]) -> Callable[..., None]:
    symbol = fresh_symbol("probe")
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 2)
    return prototype(*compile_functions(source(symbol), symbol))


def find(
    slots: NDArray[np.uint32], keys: NDArray[np.int64], ids: NDArray[np.int64]
) -> NDArray[np.int64]:
    places, bits = np.empty(len(ids), np.int64), len(slots).bit_length() - 1
    _compiled(_finding)(*map(address_of, (slots, keys, ids, places)), len(ids), bits)
    return places


def insert(slots: NDArray[np.uint32], ids: NDArray[np.int64], places: NDArray[np.int64]) -> None:
    bits = len(slots).bit_length() - 1
    _compiled(_inserting)(address_of(slots), None, *map(address_of, (ids, places)), len(ids), bits)
