"""What array code often does that a traced value cannot, each with an error that names the fix."""

import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from opreg.core.errors import OpregAttributeError, OpregTypeError, did_you_mean

_OPERATORS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv"}
_OPERATORS |= {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}
_OPERATORS |= {"equal": "eq", "not_equal": "ne", "bitwise_and": "and_", "bitwise_or": "or_"}
_OPERATORS |= {"power": "pow"}
_ADVICE = {
    "sum": "opreg.kernel's tensor_sum(x), row_sum(x), column_sum(x) or global_sum(x)",
    "mean": "opreg.kernel's tensor_mean(x), row_mean(x) or column_mean(x)",
    "max amax": "opreg.kernel's tensor_max(x), row_max(x) or maximum(a, b)",
    "min amin": "opreg.kernel's minimum(a, b), or -tensor_max(-x)",
    "clip clamp clamp_min clamp_max": "opreg.kernel's minimum(a, b) and maximum(a, b)",
    "linalg_norm linalg_vector_norm linalg_matrix_norm": "opreg.kernel.norm(x)",
    "absolute fabs": "abs(x)",
    "rsqrt": "1 / opreg.kernel.sqrt(x)",
    "pow power": "x ** y",
    "matmul mm dot": "x @ y",
    "t transpose mT swapaxes": "x.T",
    "numel": "x.size",
    "dim": "x.ndim",
    "to bfloat16 half": "x.astype(dtype) for the factors of a product; the rest needs no cast",
    "float double item data detach": "x itself, or x.clone() to keep a state's present value",
    "clone copy": "x.clone()",
    "zeros_like ones_like full_like": "a plain number",
    "copy_ copyto zero fill": "state[...] = value",
    "add sub subtract mul multiply div divide neg addcmul addcdiv lerp": "Python's operators",
}
_FIXES = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
_STATIC = "A parameter that is annotated Static[int] or Static[float] is a plain number."


def fix_for(function: str) -> str:
    """What to write in a rule, in place of another library's function or method of that name."""
    name, offered = function.strip("_"), sys.modules["opreg.kernel"].__all__
    name = function if function in _FIXES else name
    name = name.replace("a", "arc", 1) if name[:4] in ("asin", "acos", "atan") else name
    if name not in _FIXES and name not in offered:
        return f"use opreg.kernel's functions{did_you_mean(name, offered)}"
    fix = f"use {_FIXES.get(name, f'opreg.kernel.{name}')}"
    in_place = function.endswith("_") and "state[" not in fix
    return fix + ", and assign a state as state[...] = value" * in_place


def _refusing(message: str) -> Callable[..., NoReturn]:
    def method(self: object, *arguments: object, **keywords: object) -> NoReturn:
        raise OpregTypeError(message)

    return method


class TracedValue:
    """The base of traced values. It refuses Python's own uses of them, and names the fix."""

    __slots__ = ()
    _described = "a rule's traced value; use opreg.kernel's functions"

    __bool__ = _refusing(
        "a rule cannot branch on an array or a number, as it is traced once for all values; "
        "use opreg.kernel.where(condition, a, b), or a bool parameter. Write & and | for "
        "`and` and `or`, and opreg.kernel's maximum and minimum for max and min"
    )
    __float__ = _refusing(
        f"a traced value is no Python number; use opreg.kernel's functions, not math's. {_STATIC}"
    )
    __index__ = _refusing(f"a traced value is no Python int, so it cannot count a loop. {_STATIC}")
    __array__ = _refusing(
        "a traced value is no NumPy array; use opreg.kernel's functions, or x.clone() for a copy"
    )
    __iter__ = _refusing("a rule treats all elements alike, so it cannot loop over them")
    __len__ = _refusing("a traced value has no len; use x.shape[0]")
    __round__ = _refusing("a traced value has no round; use opreg.kernel.floor(x + 0.5)")
    __floordiv__ = __rfloordiv__ = _refusing("a rule has no //; use opreg.kernel.floor(a / b)")

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **keywords: object
    ) -> object:
        if ufunc.__name__ in _OPERATORS and method == "__call__" and not keywords:
            # A NumPy scalar on the left of an operator comes this way.
            if any(isinstance(each, np.ndarray) and each.ndim for each in inputs):
                raise OpregTypeError("a rule cannot use an array of its own; make it an input")
            plain = [x.item() if isinstance(x, np.ndarray | np.generic) else x for x in inputs]
            return getattr(operator, _OPERATORS[ufunc.__name__])(*plain)
        raise _foreign("np", ufunc.__name__)

    def __array_function__(self, function: Callable[..., object], *rest: object) -> NoReturn:
        raise _foreign("np", function.__name__)

    @classmethod
    def __torch_function__(cls, function: Callable[..., object], *rest: object) -> NoReturn:
        raise _foreign("torch", function.__name__)

    if not TYPE_CHECKING:  # It would hide every misspelt name from type checkers.

        def __getattr__(self, name: str) -> NoReturn:
            fix = "" if name.startswith("_") else f"; {fix_for(name)}"
            raise OpregAttributeError(f"a traced value has no attribute {name!r}{fix}")


def _foreign(library: str, name: str) -> OpregTypeError:
    return OpregTypeError(f"{library}.{name} cannot take a rule's traced value; {fix_for(name)}")
