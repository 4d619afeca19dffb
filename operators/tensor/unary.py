"""Functions of one element. A row of the table is a name, a rule, a gradient and a summary."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Final, Literal

from operators.tensor.common import Element, stays_sparse, sum_storage
from opreg import Tensor, elementwise_op, kernel, per_input
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import dense_only, same_float_type, same_type
from opreg.core.params import Params
from opreg.kernel import where
from opreg.rules.elementwise_runners import SparseElementwiseRunner
from opreg.runtime.compute import Step

Rule = Callable[[Tensor], Tensor]
Slope = Callable[[Any, Any], Any]
"""The input's gradient, from (forward, grad)."""
DERIVED: Final = "derived"
"""Stands for a slope that comes from the rule. The others spare work by reading the output, keep
sparse data sparse, need no input, or follow a convention of MXNet's."""


def _unary(
    name: str,
    rule: Rule,
    slope: Slope | Literal["derived"] | None,
    doc: str,
    *,
    sparse: bool = False,
    ints: bool = False,
) -> None:
    """sparse: zero gives zero, so sparse input stays sparse. ints: integers are allowed."""

    @elementwise_op(
        name,
        doc=doc,
        gradient=slope if slope == DERIVED else per_input(slope),
        infer_type=same_type if ints else same_float_type,
        infer_storage=stays_sparse if sparse else dense_only,
    )
    def function(data: Element) -> Tensor:
        return rule(data)


def relu(x: Tensor) -> Tensor:
    return where(x <= 0, 0, x)


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + kernel.exp(-x))


def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


def _round(x: Tensor) -> Tensor:
    whole = kernel.trunc(x)
    return where(2 * abs(x - whole) >= 1, whole + kernel.sign(x), whole)


def _rint(x: Tensor) -> Tensor:
    below = kernel.floor(x)
    return where(2 * (x - below) > 1, kernel.ceil(x), below)


SLOPES: dict[str, Slope] = {
    "relu": lambda f, g: g * (f.output > 0),
    "sigmoid": lambda f, g: g * (f.output * (1 - f.output)),
    "tanh": lambda f, g: g * (1 - f.output.square()),
    "softsign": lambda f, g: g / (1 + abs(f.data)).square(),
}
"""The gradients of Activation. As in MXNet, that of its relu is 0 at NaN."""

_Row = tuple[str, Rule, Slope | Literal["derived"] | None, str]
_DEGREE = math.pi / 180

# fmt: off
_EXACT: list[_Row] = [
    ("negative", lambda x: -x, lambda f, g: -g, "-x."),
    ("abs", kernel.abs, lambda f, g: g * f.data.sign(), "The absolute value."),
    ("sign", kernel.sign, None, "-1, 0 or 1. The sign of NaN is 0."),
    ("square", kernel.square, DERIVED, "x * x."),
    ("relu", relu, lambda f, g: f.ops._backward_relu(g, f.output),
     "max(x, 0). At 0 its gradient is 0."),
    ("floor", kernel.floor, None, "Rounds down."),
    ("ceil", kernel.ceil, None, "Rounds up."),
    ("trunc", kernel.trunc, None, "Rounds towards zero."),
    ("fix", kernel.trunc, None, "Rounds towards zero, as trunc does."),
    ("round", _round, None, "The nearest whole number; halves go away from zero."),
    ("rint", _rint, None, "The nearest whole number; halves go down."),
]
_ZERO_AT_ZERO: list[_Row] = [
    ("sqrt", kernel.sqrt, lambda f, g: g * (0.5 / f.output), "The square root."),
    ("cbrt", kernel.cbrt, lambda f, g: g / (3 * f.output.square()), "The cube root."),
    ("expm1", kernel.expm1, DERIVED, "exp(x) - 1, accurate near 0."),
    ("log1p", kernel.log1p, DERIVED, "log(1 + x), accurate near 0."),
    ("sin", kernel.sin, DERIVED, "The sine."),
    ("tan", kernel.tan, lambda f, g: g * (1 + f.output.square()), "The tangent."),
    ("sinh", kernel.sinh, DERIVED, "The hyperbolic sine."),
    ("tanh", kernel.tanh, SLOPES["tanh"], "The hyperbolic tangent."),
    ("arcsin", kernel.arcsin, DERIVED, "Inverts sin."),
    ("arctan", kernel.arctan, DERIVED, "Inverts tan."),
    ("arcsinh", kernel.arcsinh, DERIVED, "Inverts sinh."),
    ("arctanh", kernel.arctanh, DERIVED, "Inverts tanh."),
    ("degrees", lambda x: x / _DEGREE, lambda f, g: g / _DEGREE, "Radians as degrees."),
    ("radians", lambda x: x * _DEGREE, lambda f, g: g * _DEGREE, "Degrees as radians."),
]
_OTHERS: list[_Row] = [
    ("reciprocal", lambda x: 1 / x, DERIVED, "1 / x."),
    ("rsqrt", lambda x: 1 / kernel.sqrt(x), lambda f, g: -0.5 * g * f.output / f.data,
     "1 / sqrt(x)."),
    ("rcbrt", lambda x: 1 / kernel.cbrt(x), lambda f, g: g / -3 * f.output / f.data,
     "1 / cbrt(x)."),
    ("exp", kernel.exp, lambda f, g: g * f.output, "e ** x."),
    ("log", kernel.log, DERIVED, "The natural logarithm."),
    ("log2", kernel.log2, DERIVED, "The logarithm to base 2."),
    ("log10", kernel.log10, DERIVED, "The logarithm to base 10."),
    ("cos", kernel.cos, DERIVED, "The cosine."),
    ("cosh", kernel.cosh, DERIVED, "The hyperbolic cosine."),
    ("arccos", kernel.arccos, DERIVED, "Inverts cos."),
    ("arccosh", kernel.arccosh, DERIVED, "Inverts cosh."),
    ("erf", kernel.erf, DERIVED, "Gauss's error function."),
    ("sigmoid", sigmoid, SLOPES["sigmoid"], "1 / (1 + exp(-x))."),
    ("softsign", softsign, SLOPES["softsign"], "x / (1 + abs(x))."),
]
# fmt: on

for _row in _EXACT:
    _unary(*_row, sparse=True, ints=True)
for _row in _ZERO_AT_ZERO:
    _unary(*_row, sparse=True)
for _row in _OTHERS:
    _unary(*_row)
_unary("logical_not", lambda x: ~x, None, "1 where x is zero, else 0.", ints=True)
_unary("_contrib_isnan", kernel.isnan, None, "1 where x is NaN, else 0.")
_unary("_contrib_isinf", lambda x: abs(x) == math.inf, None, "1 where x is infinite, else 0.")
_unary("_contrib_isfinite", kernel.isfinite, None, "1 where x is neither infinite nor NaN, else 0.")


class _SparseClip(SparseElementwiseRunner):
    """Checks the bounds at each call, so that they stay run-time numbers and never recompile."""

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        if not params.a_min <= 0 <= params.a_max:
            raise OpregValueError("clip: the range must include 0, or the array must be dense")
        return super().prepare(params, inputs, outputs)


Bound = Annotated[float, "A bound of clip."]
Gradient = Annotated[Tensor, "The gradient of the forward op's output."]


@elementwise_op(
    gradient=per_input(lambda f, grad: f.ops._backward_relu(grad, f.result)),
    infer_storage=sum_storage,
)
def _backward_relu(grad: Gradient, result: Annotated[Tensor, "What relu gave."]) -> Tensor:
    """The gradient of relu, which is NaN at NaN."""
    return grad * where(result > 0, 1, result)


@elementwise_op(
    gradient=per_input(lambda f, grad: f.ops._backward_clip(grad, f.data, **f.params)),
    infer_storage=sum_storage,
)
def _backward_clip(grad: Gradient, data: Element, *, a_min: Bound, a_max: Bound) -> Tensor:
    """The gradient of clip, which passes wherever data was left alone."""
    return where((data < a_min) | (data > a_max), 0, grad)


def _clip_gradient(forward: Forward, grad: Any) -> Any:
    return forward.ops._backward_clip(grad, forward.data, **forward.params)


@elementwise_op(gradient=per_input(_clip_gradient), infer_storage=stays_sparse, sparse=_SparseClip)
def clip(
    data: Element,
    *,
    a_min: Annotated[float, "The lower bound."],
    a_max: Annotated[float, "The upper bound."],
) -> Tensor:
    """Limits each element to [a_min, a_max]. The gradient passes at both bounds."""
    return where(data > a_max, a_max, where(data < a_min, a_min, data))


Coefficient = Annotated[float, "A coefficient."]


@elementwise_op(
    infer_storage=lambda params, stypes: ["csr"] if stypes[0] == "csr" and not params.c else None,
    storage_by_value=True,
)
def _contrib_quadratic(
    data: Element, *, a: Coefficient = 0.0, b: Coefficient = 0.0, c: Coefficient = 0.0
) -> Tensor:
    """a*x**2 + b*x + c. With c=0, csr stays csr."""
    return (a * data + b) * data + c
