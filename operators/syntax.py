"""Python's operators and MXNet's fluent methods, for arrays and symbols alike."""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from opreg.core.errors import OpregTypeError
from opreg.core.parsers import is_rounded

__all__ = [
    "Arithmetic",
    "add",
    "divide",
    "equal",
    "greater",
    "greater_equal",
    "hypot",
    "lesser",
    "lesser_equal",
    "logical_and",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "modulo",
    "multiply",
    "not_equal",
    "power",
    "split_v2",
    "subtract",
    "true_divide",
]

_NUMBERS = (float, int, numbers.Real, np.bool_)  # the common ones first, for speed
_SMALL = 256  # Every float type holds the integers up to this.
_SCALING = ("multiply", "divide", "hypot")
EXACT_SCALARS: set[str] = set()
"""The ops for which it matters if their scalar is an integer that gets rounded."""

_FORMULAS = {
    "add": "lhs + rhs", "subtract": "lhs - rhs", "multiply": "lhs * rhs", "divide": "lhs / rhs",
    "modulo": "lhs % rhs", "power": "lhs ** rhs", "hypot": "sqrt(lhs**2 + rhs**2)",
    "maximum": "max(lhs, rhs)", "minimum": "min(lhs, rhs)",
    "equal": "lhs == rhs", "greater": "lhs > rhs", "greater_equal": "lhs >= rhs",
    "not_equal": "lhs != rhs", "lesser": "lhs < rhs", "lesser_equal": "lhs <= rhs",
    "logical_and": "lhs and rhs", "logical_or": "lhs or rhs", "logical_xor": "lhs xor rhs",
}  # fmt: skip
_DOC = """{meaning}.

Args:
    lhs, rhs: Two arrays, which broadcast, or two symbols of one shape. Either may be a number.

Example:
    >>> float(nd.{name}(nd.array([6]), 8))
    {result}
"""


class _Spellings(NamedTuple):
    """The ops behind one operator, as MXNet's fronts call them: nodes are named after these."""

    same_shape: str
    broadcast: str
    scalar: str
    reflected: str


def _function(
    name: str, meaning: str, on_numbers: Callable[[Any, Any], Any], ops: _Spellings
) -> Callable[[Any, Any], Any]:
    def function(lhs: Any, rhs: Any) -> Any:
        if isinstance(lhs, Arithmetic):
            if isinstance(rhs, Arithmetic):
                return lhs._apply(ops.broadcast if lhs._spreads(rhs) else ops.same_shape, rhs)
            if isinstance(number := _beside(lhs, name, rhs), Arithmetic):
                return lhs._apply(ops.broadcast, number)
            return lhs._apply(ops.scalar, scalar=number)
        if isinstance(rhs, Arithmetic):
            if isinstance(number := _beside(rhs, name, lhs), Arithmetic):
                return number._apply(ops.broadcast, rhs)
            return rhs._apply(ops.reflected, scalar=number)
        return on_numbers(_number(name, lhs), _number(name, rhs))

    EXACT_SCALARS.update(() if name in _SCALING else (ops.scalar, ops.reflected))
    function.__name__ = function.__qualname__ = name
    function.__doc__ = _DOC.format(name=name, meaning=meaning, result=float(on_numbers(6, 8)))
    return function


def _number(name: str, value: Any) -> Any:
    if not isinstance(value, _NUMBERS):
        raise OpregTypeError(
            f"{name}: an operand must be a number or an array of this front, "
            f"not {type(value).__name__}"
        )
    return int(value) if isinstance(value, bool | np.bool_) else value


def _beside(array: "Arithmetic", name: str, value: Any) -> Any:
    """A number as an operand. A float may round an integer, which matters unless it scales."""
    if type(value) is float:
        return value
    number = _number(name, value)
    if isinstance(number, int | np.integer) and not -_SMALL <= number <= _SMALL:
        return array._integer(int(number), name not in _SCALING)
    return number


def _arithmetic(
    name: str, on_numbers: Callable[[Any, Any], Any], stem: str, broadcast: str, mirror: str = ""
) -> Callable[[Any, Any], Any]:
    scalars = f"_{stem}Scalar", f"_{mirror or stem}Scalar"
    ops = _Spellings(f"_{stem}", f"broadcast_{broadcast}", *scalars)
    return _function(name, f"`{_FORMULAS[name]}` for each element", on_numbers, ops)


def _test(
    name: str, holds: Callable[[Any, Any], Any], mirror: str = ""
) -> Callable[[Any, Any], Any]:
    scalars = f"_{name}_scalar", f"_{mirror or name}_scalar"
    ops = _Spellings(f"_{name}", f"broadcast_{name}", *scalars)
    meaning = f"1 where `{_FORMULAS[name]}` holds, and 0 elsewhere"
    return _function(name, meaning, lambda a, b: int(bool(holds(a, b))), ops)


add = _arithmetic("add", operator.add, "Plus", "add")
subtract = _arithmetic("subtract", operator.sub, "Minus", "sub", "RMinus")
multiply = _arithmetic("multiply", operator.mul, "Mul", "mul")
divide = true_divide = _arithmetic("divide", operator.truediv, "Div", "div", "RDiv")
modulo = _arithmetic("modulo", operator.mod, "Mod", "mod", "RMod")
power = _arithmetic("power", operator.pow, "Power", "power", "RPower")
maximum = _arithmetic("maximum", max, "Maximum", "maximum")
minimum = _arithmetic("minimum", min, "Minimum", "minimum")
hypot = _arithmetic("hypot", math.hypot, "Hypot", "hypot")
equal = _test("equal", operator.eq)
not_equal = _test("not_equal", operator.ne)
greater = _test("greater", operator.gt, "lesser")
greater_equal = _test("greater_equal", operator.ge, "lesser_equal")
lesser = _test("lesser", operator.lt, "greater")
lesser_equal = _test("lesser_equal", operator.le, "greater_equal")
logical_and = _test("logical_and", lambda a, b: a and b)
logical_or = _test("logical_or", lambda a, b: a or b)
logical_xor = _test("logical_xor", lambda a, b: bool(a) != bool(b))


def split_v2(ary: Any, indices_or_sections: Any, axis: int = 0, squeeze_axis: bool = False) -> Any:
    """Splits an array or a symbol along an axis, as NumPy's `split` does.

    Args:
        ary: The array or symbol.
        indices_or_sections: The number of equal parts, or the indices before which to cut.
        axis: The axis.
        squeeze_axis: Whether to drop that axis from the parts, where its size must then be 1.

    Example:
        >>> [part.shape for part in nd.split_v2(nd.arange(5), (1, 3))]
        [(1,), (2,), (2,)]
    """
    if not isinstance(ary, Arithmetic):
        raise OpregTypeError(f"split_v2 takes an array or a symbol, not {type(ary).__name__}")
    if isinstance(indices_or_sections, list | tuple):
        cuts: dict[str, Any] = {"indices": (0, *indices_or_sections)}
    else:
        cuts = {"indices": (), "sections": indices_or_sections}
    return ary._apply("_split_v2", axis=axis, squeeze_axis=squeeze_axis, **cuts)


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: function(other, self)


def _fluent(name: str) -> Callable[..., Any]:
    def method(self: "Arithmetic", *args: Any, **params: Any) -> Any:
        return self._apply(name, *args, **params)

    method.__name__, method.__qualname__ = name, f"Arithmetic.{name}"
    method.__doc__ = f"Calls the op `{name}`, with this as its first input."
    return method


class Arithmetic:
    """What NDArray and Symbol share. Each supplies `_apply` and `_broadcasts`."""

    __slots__ = ()
    __array_priority__ = 1000.0  # so that a NumPy scalar on the left defers to us

    _broadcasts: ClassVar[bool]
    """Whether operators broadcast. If so, instances have a shape and an stype."""

    def _apply(self, op_name: str, *args: Any, **params: Any) -> Any:
        """Calls an op with self as its first input."""
        raise NotImplementedError

    def _integer(self, number: int, exact: bool) -> Any:
        """The operand for an integer. Kernels take their numbers as float64."""
        return self._apply("_number_like", value=number) if is_rounded(number) else number

    def _spreads(self: Any, other: Any) -> bool:
        """Whether to use the broadcast op. The other is cheaper, and keeps a sparse lhs sparse."""
        if not (self._broadcasts and other._broadcasts):
            return False
        return bool(self.shape != other.shape or self.stype == "default" != other.stype)

    __add__, __radd__ = add, _reflected(add)
    __sub__, __rsub__ = subtract, _reflected(subtract)
    __mul__, __rmul__ = multiply, _reflected(multiply)
    __truediv__, __rtruediv__ = divide, _reflected(divide)
    __mod__, __rmod__ = modulo, _reflected(modulo)
    __pow__, __rpow__ = power, _reflected(power)
    __gt__, __ge__, __lt__, __le__ = greater, greater_equal, lesser, lesser_equal

    def __eq__(self, other: object) -> Any:
        return equal(self, other) if isinstance(other, (Arithmetic, *_NUMBERS)) else NotImplemented

    def __ne__(self, other: object) -> Any:
        known = isinstance(other, (Arithmetic, *_NUMBERS))
        return not_equal(self, other) if known else NotImplemented

    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return self * -1.0

    def __abs__(self) -> Any:
        return self._apply("abs")

    abs, sign, square, reciprocal = map(_fluent, ("abs", "sign", "square", "reciprocal"))
    round, rint, fix, trunc = map(_fluent, ("round", "rint", "fix", "trunc"))
    floor, ceil, clip = map(_fluent, ("floor", "ceil", "clip"))
    sqrt, rsqrt, cbrt, rcbrt = map(_fluent, ("sqrt", "rsqrt", "cbrt", "rcbrt"))
    exp, expm1, log, log1p = map(_fluent, ("exp", "expm1", "log", "log1p"))
    log2, log10, degrees, radians = map(_fluent, ("log2", "log10", "degrees", "radians"))
    sin, cos, tan = map(_fluent, ("sin", "cos", "tan"))
    sinh, cosh, tanh = map(_fluent, ("sinh", "cosh", "tanh"))
    arcsin, arccos, arctan = map(_fluent, ("arcsin", "arccos", "arctan"))
    arcsinh, arccosh, arctanh = map(_fluent, ("arcsinh", "arccosh", "arctanh"))
    relu, sigmoid = map(_fluent, ("relu", "sigmoid"))
    softmax, log_softmax, softmin = map(_fluent, ("softmax", "log_softmax", "softmin"))

    sum, mean, prod, norm = map(_fluent, ("sum", "mean", "prod", "norm"))
    nansum, nanprod, max, min = map(_fluent, ("nansum", "nanprod", "max", "min"))
    argmax, argmin, argmax_channel = map(_fluent, ("argmax", "argmin", "argmax_channel"))
    sort, argsort, topk = map(_fluent, ("sort", "argsort", "topk"))

    reshape, reshape_like, flatten = map(_fluent, ("reshape", "reshape_like", "flatten"))
    expand_dims, squeeze = map(_fluent, ("expand_dims", "squeeze"))
    transpose, swapaxes, flip = map(_fluent, ("transpose", "swapaxes", "flip"))
    broadcast_to, broadcast_like = map(_fluent, ("broadcast_to", "broadcast_like"))
    broadcast_axes, tile, repeat = map(_fluent, ("broadcast_axes", "tile", "repeat"))
    slice, slice_axis, slice_like = map(_fluent, ("slice", "slice_axis", "slice_like"))
    split, pad, take, pick, one_hot = map(_fluent, ("split", "pad", "take", "pick", "one_hot"))
    split_v2 = split_v2
    diag, astype = map(_fluent, ("diag", "cast"))
    depth_to_space, space_to_depth = map(_fluent, ("depth_to_space", "space_to_depth"))
    zeros_like, ones_like = map(_fluent, ("zeros_like", "ones_like"))
    shape_array, size_array = map(_fluent, ("shape_array", "size_array"))
