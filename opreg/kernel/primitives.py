"""The closed table of primitives, each with its NumPy, LLVM and CUDA spelling.

NumPy: the name of a function of the array module, or a function (xp, *arguments).
LLVM: an instruction, or `libm NAME` for one call per lane. {0}, {1}, ... are the arguments;
{T} is the last one's type and {S} its suffix in intrinsics; {R}, {B}, {I} and {H} are the real,
truth, bits and short types.
CUDA: a C++ expression, where {R} is the real type.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opreg.kernel.expression import Kind

REAL, TRUTH, BITS, SHORT = Kind.REAL, Kind.TRUTH, Kind.BITS, Kind.SHORT


class Primitive(NamedTuple):
    kind: Kind | None
    """The result's kind, or None if it is that of the last argument."""
    numpy: str | Callable[..., Any]
    llvm: str
    cuda: str


def _divide(xp: Any, a: Any, b: Any) -> Any:
    """Integers divide as in C, towards zero."""
    return xp.divide(a, b) if a.dtype.kind == "f" else xp.floor_divide(a - xp.fmod(a, b), b)


def _power(xp: Any, a: Any, b: Any) -> Any:
    """NumPy refuses an integer to a negative power; C truncates it."""
    if a.dtype.kind != "i":
        return xp.power(a, b)
    return xp.where((b < 0) & (xp.abs(a) != 1), a * 0, xp.power(a, xp.where(b < 0, b & 1, b)))


def _erf(xp: Any, a: Any) -> Any:
    return importlib.import_module("scipy.special" if xp is np else "cupyx.scipy.special").erf(a)


def _infix(kind: Kind | None, numpy: str | Callable[..., Any], llvm: str, symbol: str) -> Primitive:
    return Primitive(kind, numpy, llvm + " {T} {0}, {1}", f"{{0}} {symbol} {{1}}")


def _intrinsic(numpy: str, name: str) -> Primitive:
    return Primitive(REAL, numpy, f"call {{T}} @llvm.{name}.{{S}}({{T}} {{0}})", name + "({0})")


def _library(numpy: str | Callable[..., Any], name: str, arguments: str = "{0}") -> Primitive:
    return Primitive(REAL, numpy, f"libm {name}", f"{name}({arguments})")


PRIMITIVES: dict[str, Primitive] = {
    "add": _infix(REAL, "add", "fadd", "+"),
    "subtract": _infix(REAL, "subtract", "fsub", "-"),
    "multiply": _infix(REAL, "multiply", "fmul", "*"),
    "divide": _infix(REAL, _divide, "fdiv", "/"),
    "negative": Primitive(REAL, "negative", "fneg {T} {0}", "-{0}"),
    "abs": _intrinsic("abs", "fabs"),
    "sqrt": _intrinsic("sqrt", "sqrt"),
    "floor": _intrinsic("floor", "floor"),
    "ceil": _intrinsic("ceil", "ceil"),
    "trunc": _intrinsic("trunc", "trunc"),
    "power": _library(_power, "pow", "{0}, {1}"),
    "fmod": _library("fmod", "fmod", "{0}, {1}"),
    "cbrt": _library("cbrt", "cbrt"),
    "exp": _library("exp", "exp"),
    "expm1": _library("expm1", "expm1"),
    "log": _library("log", "log"),
    "log1p": _library("log1p", "log1p"),
    "log2": _library("log2", "log2"),
    "log10": _library("log10", "log10"),
    "sin": _library("sin", "sin"),
    "cos": _library("cos", "cos"),
    "tan": _library("tan", "tan"),
    "arcsin": _library("arcsin", "asin"),
    "arccos": _library("arccos", "acos"),
    "arctan": _library("arctan", "atan"),
    "sinh": _library("sinh", "sinh"),
    "cosh": _library("cosh", "cosh"),
    "tanh": _library("tanh", "tanh"),
    "arcsinh": _library("arcsinh", "asinh"),
    "arccosh": _library("arccosh", "acosh"),
    "arctanh": _library("arctanh", "atanh"),
    "erf": _library(_erf, "erf"),
    "less": _infix(TRUTH, "less", "fcmp olt", "<"),
    "less_equal": _infix(TRUTH, "less_equal", "fcmp ole", "<="),
    "equal": _infix(TRUTH, "equal", "fcmp oeq", "=="),
    "not_equal": _infix(TRUTH, "not_equal", "fcmp une", "!="),
    "and": _infix(TRUTH, "logical_and", "and", "&&"),
    "or": _infix(TRUTH, "logical_or", "or", "||"),
    "xor": _infix(TRUTH, "logical_xor", "xor", "!="),
    "where": Primitive(None, "where", "select {B} {0}, {T} {1}, {T} {2}", "{0} ? {1} : {2}"),
    "bits_add": _infix(None, "add", "add", "+"),
    "bits_subtract": _infix(None, "subtract", "sub", "-"),
    "bits_multiply": _infix(None, "multiply", "mul", "*"),
    "bits_and": _infix(None, "bitwise_and", "and", "&"),
    "bits_or": _infix(None, "bitwise_or", "or", "|"),
    "bits_xor": _infix(None, "bitwise_xor", "xor", "^"),
    "bits_left": _infix(None, "left_shift", "shl", "<<"),
    "bits_right": _infix(None, "right_shift", "lshr", ">>"),
    "bits_less": _infix(TRUTH, "less", "icmp ult", "<"),
    # The bit pattern of a float32, and back.
    "to_bits": Primitive(
        BITS, lambda xp, a: a.view("uint32"), "bitcast {T} {0} to {I}", "__float_as_uint({0})"
    ),
    "from_bits": Primitive(
        REAL, lambda xp, a: a.view("float32"), "bitcast {T} {0} to {R}", "__uint_as_float({0})"
    ),
    # The upper 16 bits, and back. LLVM makes faster code of a shuffle than of a shift and a cast.
    "to_short": Primitive(
        SHORT, lambda xp, a: (a >> 16).astype("uint16"), "shuffle", "(unsigned short)({0} >> 16)"
    ),
    "from_short": Primitive(
        BITS, lambda xp, a: a.astype("uint32") << 16, "shuffle", "(unsigned){0} << 16"
    ),
    # The value of a whole number in [0, 2**32).
    "to_unsigned": Primitive(
        BITS, lambda xp, a: a.astype("uint32"), "fptoui {T} {0} to {I}", "(unsigned){0}"
    ),
}
