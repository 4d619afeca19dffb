"""Reads plain decimal numbers from text, several times as fast as a general parser does.

It gives the correctly rounded number or gives up, so a caller needs the general parser as well.
"""

import ctypes
import functools
import re
from typing import Any

import numpy as np

from opreg.device.memory import address_of
from opreg.kernel.llvm.machine import compile_functions, fresh_symbol

FRACTIONAL = 0x80
"""A flag in a number's mark, set if the number has a point or an exponent."""

# Up to 2**53 and 1e22, the digits and the power are exact, so one division rounds correctly.
# Beyond them the result may be a few units off. That only shows in float32 near the middle between
# two floats, which is where the low 29 bits are near 2**28. Below 1e-37, floats have fewer bits.
_POWERS = np.array([float(10**exponent) for exponent in range(38)])

_SOURCE = """
define i64 @SYMBOL(ptr %text, ptr %numbers, ptr %marks, ptr %powers, i64 %size, i64 %single) {
entry:
  %end = getelementptr i8, ptr %text, i64 %size
  %is.single = icmp ne i64 %single, 0
  br label %blank

blank:  ; Spaces may precede a number, but not after a colon.
  %count = phi i64 [0, %entry], [%count, %skip], [%counted, %more]
  %start = phi ptr [%text, %entry], [%second, %skip], [%rest, %more]
  %spaced = phi i1 [true, %entry], [true, %skip], [%no.colon, %more]
  %first = load i8, ptr %start
  %second = getelementptr i8, ptr %start, i64 1
  %is.space = icmp eq i8 %first, 32
  br i1 %is.space, label %skip, label %sign
skip:
  br i1 %spaced, label %blank, label %fail
sign:
  %minus = icmp eq i8 %first, 45
  %plus = icmp eq i8 %first, 43
  %signed = or i1 %minus, %plus
  %sign.size = zext i1 %signed to i64
  %body = getelementptr i8, ptr %start, i64 %sign.size
  br label %whole

DIGITS(whole, sign, %body, 0)
  %has.point = icmp eq i8 %whole.char, 46
  br i1 %has.point, label %fraction, label %mantissa
DIGITS(fraction, whole.end, %whole.next, %whole.value)
  br label %mantissa
mantissa:
  %digits = phi i64 [%whole.value, %whole.end], [%fraction.value, %fraction.end]
  %places = phi i64 [0, %whole.end], [%fraction.count, %fraction.end]
  %letter = phi i8 [%whole.char, %whole.end], [%fraction.char, %fraction.end]
  %after = phi ptr [%whole.next, %whole.end], [%fraction.next, %fraction.end]
  %lower = or i8 %letter, 32
  %has.exponent = icmp eq i8 %lower, 101
  br i1 %has.exponent, label %exponent.sign, label %scale

exponent.sign:
  %mark.e = load i8, ptr %after
  %minus.e = icmp eq i8 %mark.e, 45
  %plus.e = icmp eq i8 %mark.e, 43
  %signed.e = or i1 %minus.e, %plus.e
  %sign.size.e = zext i1 %signed.e to i64
  %body.e = getelementptr i8, ptr %after, i64 %sign.size.e
  br label %exponent
DIGITS(exponent, exponent.sign, %body.e, 0)
  %negated = sub i64 0, %exponent.value
  %given = select i1 %minus.e, i64 %negated, i64 %exponent.value
  %count.less = sub i64 %exponent.count, 1
  %short = icmp ult i64 %count.less, 4
  br i1 %short, label %scale, label %fail

scale:
  %written = phi i64 [0, %mantissa], [%given, %exponent.end]
  %mark = phi i8 [%letter, %mantissa], [%exponent.char, %exponent.end]
  %rest = phi ptr [%after, %mantissa], [%exponent.next, %exponent.end]
  %power = sub i64 %written, %places
  %size.p = call i64 @llvm.abs.i64(i64 %power, i1 false)
  %length = or i64 %whole.count, %places
  %some = icmp ne i64 %length, 0
  %listed = icmp ule i64 %size.p, 37
  %usable = and i1 %some, %listed
  br i1 %usable, label %convert, label %fail
convert:
  %factor.at = getelementptr double, ptr %powers, i64 %size.p
  %factor = load double, ptr %factor.at
  %real = uitofp i64 %digits to double
  %divided = fdiv double %real, %factor
  %multiplied = fmul double %real, %factor
  %down = icmp slt i64 %power, 0
  %magnitude = select i1 %down, double %divided, double %multiplied
  %bits = bitcast double %magnitude to i64
  %few = icmp ule i64 %digits, 9007199254740992
  %near = icmp ule i64 %size.p, 22
  %exact = and i1 %few, %near
  br i1 %exact, label %store, label %inexact
inexact:
  %shifted = sub i64 %bits, 268435448
  %low = and i64 %shifted, 536870911
  %off.middle = icmp ugt i64 %low, 16
  %harmless = and i1 %off.middle, %is.single
  br i1 %harmless, label %store, label %fail

store:
  %negative = zext i1 %minus to i64
  %sign.bit = shl i64 %negative, 63
  %number = or i64 %bits, %sign.bit
  %number.at = getelementptr i64, ptr %numbers, i64 %count
  store i64 %number, ptr %number.at
  %fractional = or i1 %has.point, %has.exponent
  %flag = select i1 %fractional, i8 -128, i8 0
  %flagged = or i8 %mark, %flag
  %mark.at = getelementptr i8, ptr %marks, i64 %count
  store i8 %flagged, ptr %mark.at
  %counted = add i64 %count, 1
  %is.last = icmp uge ptr %rest, %end
  br i1 %is.last, label %done, label %more
more:
  %no.colon = icmp ne i8 %mark, 58
  br label %blank
done:
  ret i64 %counted
fail:
  ret i64 -1
}
declare i64 @llvm.abs.i64(i64, i1)
"""


def _digits(name: str, before: str, start: str, value: str) -> str:
    """Blocks that append a run of digits to a value, up to the character that ends the run."""
    return f"""{name}:
  %{name}.value = phi i64 [{value}, %{before}], [%{name}.longer, %{name}.digit]
  %{name}.count = phi i64 [0, %{before}], [%{name}.counted, %{name}.digit]
  %{name}.at = getelementptr i8, ptr {start}, i64 %{name}.count
  %{name}.char = load i8, ptr %{name}.at
  %{name}.byte = sub i8 %{name}.char, 48
  %{name}.is.digit = icmp ult i8 %{name}.byte, 10
  br i1 %{name}.is.digit, label %{name}.digit, label %{name}.end
{name}.digit:
  %{name}.counted = add i64 %{name}.count, 1
  %{name}.tens = mul i64 %{name}.value, 10
  %{name}.unit = zext i8 %{name}.byte to i64
  %{name}.longer = add i64 %{name}.tens, %{name}.unit
  %{name}.fits = icmp ult i64 %{name}.value, {2**64 // 10}
  br i1 %{name}.fits, label %{name}, label %fail
{name}.end:
  %{name}.next = getelementptr i8, ptr %{name}.at, i64 1"""


def scan(text: bytes, *, single: bool) -> tuple[Any, Any] | None:
    """Each number as a float64, and its mark: the character that follows it.

    The text is ASCII. With `single`, the numbers need only be right once rounded to float32.
    """
    if not text.endswith(b"\n"):  # This stops every loop, so none looks at the size.
        return None
    numbers, marks = np.empty(len(text) // 2), np.empty(len(text) // 2, np.uint8)
    addresses = map(address_of, (numbers, marks, _POWERS))
    count = _scanning()(text, *addresses, len(text), single)
    return None if count < 0 else (numbers[:count], marks[:count])


@functools.cache
def _scanning() -> Any:
    symbol = fresh_symbol("scan")
    source = re.sub(r"DIGITS\((.*)\)", lambda found: _digits(*found[1].split(", ")), _SOURCE)
    types = [ctypes.c_char_p, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2]
    (address,) = compile_functions(source.replace("SYMBOL", symbol), symbol)
    return ctypes.CFUNCTYPE(ctypes.c_int64, *types)(address)
