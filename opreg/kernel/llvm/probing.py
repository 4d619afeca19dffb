"""The two loops of the id map, natively. opreg.kernel.hashing has their layout and twins."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from opreg.device.memory import address_of
from opreg.kernel.hashing import SCRAMBLE
from opreg.kernel.llvm.machine import compile_functions, fresh_symbol

AHEAD = 16  # A slot is fetched twice this many ids early, and the key that it points to this many.

_ARGUMENTS = "ptr %slots, ptr %keys, ptr %ids, ptr %places, i64 %count, i64 %bits"


def _first_slot(name: str, ahead: int) -> str:
    """Defines %name.id, of the id that is so far ahead, and its first slot, %name and %name.at."""
    rounds = "".join(
        f"""
  %{name}.high{k} = lshr i64 %{name}.x{k}, {shift}
  %{name}.mixed{k} = xor i64 %{name}.x{k}, %{name}.high{k}
  %{name}.x{k + 1} = mul i64 %{name}.mixed{k}, u0x{factor:X}"""
        for k, (shift, factor) in enumerate(SCRAMBLE)
    )
    return f"""
  %{name}.wanted = add i64 %at, {ahead}
  %{name}.inside = icmp slt i64 %{name}.wanted, %count
  %{name}.position = select i1 %{name}.inside, i64 %{name}.wanted, i64 %at
  %{name}.source = getelementptr i64, ptr %ids, i64 %{name}.position
  %{name}.id = load i64, ptr %{name}.source
  %{name}.x0 = add i64 %{name}.id, 0{rounds}
  %{name} = lshr i64 %{name}.x{len(SCRAMBLE)}, %shift
  %{name}.at = getelementptr i32, ptr %slots, i64 %{name}"""


def _key_of(name: str, entry: str) -> str:
    """Defines %name.place and the address %name.key for a slot's entry."""
    return f"""
  %{name}.wide = zext i32 {entry} to i64
  %{name}.place = sub i64 %{name}.wide, 1
  %{name}.key = getelementptr i64, ptr %keys, i64 %{name}.place"""


def _prefetch(pointer: str) -> str:
    return f"\n  call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 3, i32 1)"


def _walk(symbol: str, early: str, taken: str, done: str) -> str:
    """For each id, visits slots from its first. `taken` goes on to %onward, or ends in %done."""
    return f"""
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
define void @{symbol}({_ARGUMENTS}) nounwind {{
start:
  %shift = sub i64 64, %bits
  %mask = lshr i64 -1, %shift
  br label %each
each:
  %at = phi i64 [0, %start], [%next.at, %done]
  %more = icmp slt i64 %at, %count
  br i1 %more, label %begin, label %end
begin:{_first_slot("far", 2 * AHEAD)}{_prefetch("%far.at")}{early}{_first_slot("own", 0)}
  %place.at = getelementptr i64, ptr %places, i64 %at
  br label %visit
visit:
  %slot = phi i64 [%own, %begin], [%next.slot, %onward]
  %slot.at = getelementptr i32, ptr %slots, i64 %slot
  %entry = load i32, ptr %slot.at
  %empty = icmp eq i32 %entry, 0
  br i1 %empty, label %done, label %taken
taken:{taken}
onward:
  %after = add i64 %slot, 1
  %next.slot = and i64 %after, %mask
  br label %visit
done:{done}
  %next.at = add i64 %at, 1
  br label %each
end:
  ret void
}}"""


def _finding(symbol: str) -> str:
    early = f"""{_first_slot("near", AHEAD)}
  %near.entry = load i32, ptr %near.at{_key_of("near", "%near.entry")}{_prefetch("%near.key")}"""
    taken = f"""{_key_of("seen", "%entry")}
  %key = load i64, ptr %seen.key
  %same = icmp eq i64 %key, %own.id
  br i1 %same, label %done, label %onward"""
    done = f"""{_key_of("found", "%entry")}
  store i64 %found.place, ptr %place.at"""
    return _walk(symbol, early, taken, done)


def _inserting(symbol: str) -> str:
    done = """
  %place = load i64, ptr %place.at
  %narrow = trunc i64 %place to i32
  %new = add i32 %narrow, 1
  store i32 %new, ptr %slot.at"""
    return _walk(symbol, "", "\n  br label %onward", done)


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
