"""Operations on two operands. Each is declared once, for all the forms that MXNet gives it.

The forms are: two arrays of one shape, two that broadcast, and an array with a number on its
right or left.
"""

import copy
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from operators.syntax import Arithmetic
from operators.tensor.common import Element, beside_dense, stays_sparse, sum_storage
from opreg import Tensor, elementwise_op, kernel, per_input
from opreg.core.gradient import Forward, Gradient
from opreg.core.inference import InferStorage, InferType, dense_only, same_float_type, same_type
from opreg.core.params import Params
from opreg.kernel import where
from opreg.rules.elementwise_runners import SparseElementwiseRunner
from opreg.runtime.compute import Step

Partial = Callable[[Any, Any], Any]
"""One operand's gradient, from (x, grad), where x has the attributes lhs, rhs and output."""

Left = Annotated[Tensor, "The left operand."]
Right = Annotated[Tensor, "The right operand."]
Scalar = Annotated[float, "The number. Beside integers, it is truncated first."]
IsInt = Annotated[bool, "Accepted and ignored: MXNet's graphs may hold it."]


class _Broadcasting(Arithmetic):
    """An array or symbol whose operators always broadcast."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def _spreads(self, other: Any) -> bool:
        return True

    def _apply(self, op_name: str, *args: Any, **params: Any) -> "_Broadcasting":
        return _Broadcasting(self.value._apply(op_name, *(each.value for each in args), **params))


class _Operands:
    """lhs, rhs and output, each fetched only if a gradient reads it."""

    def __init__(self, fetch: Callable[[str], Any]) -> None:
        self._fetch = fetch

    def __getattr__(self, name: str) -> Any:
        return self._fetch(name)


def _broadcast_gradient(partials: Sequence[Partial]) -> Gradient:
    def side(partial: Partial, name: str, forward: Forward, grad: Any) -> Any:
        operands = _Operands(lambda wanted: _Broadcasting(getattr(forward, wanted)))
        spread = partial(operands, _Broadcasting(grad)).value
        return forward.ops._sum_like(spread, getattr(forward, name))

    pairs = zip(partials, ("lhs", "rhs"), strict=False)
    return per_input(*(functools.partial(side, *pair) for pair in pairs))


def _scalar_gradient(partials: Sequence[Partial], reflected: bool) -> Gradient:
    names = ("scalar", "data") if reflected else ("data", "scalar")
    sources = {"lhs": names[0], "rhs": names[1], "output": "output"}

    def gradient(forward: Forward, grad: Any) -> Any:
        return partials[reflected](_Operands(lambda name: getattr(forward, sources[name])), grad)

    return per_input(gradient if partials else None)


class _SparseWithScalar(SparseElementwiseRunner):
    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        """A number that becomes 0 in the array's type may not keep the zeros after all."""
        runner, number = copy.copy(self), params.scalar
        runner.by_stored = not (
            0 < abs(number) < 1 and outputs[0].spec.dtype.type(abs(number)) == 0
        )
        return SparseElementwiseRunner.prepare(runner, params, inputs, outputs)


def _by_scalar(keeps_zero: Callable[[float], bool]) -> dict[str, Any]:
    def infer(params: Params, stypes: Sequence[str]) -> list[str] | None:
        return stays_sparse(params, stypes) if keeps_zero(params.scalar) else None

    return {"infer_storage": infer, "storage_by_value": True, "sparse": _SparseWithScalar}


def _binary(
    stem: str,
    formula: str,
    rule: Callable[[Tensor, Tensor], Tensor],
    *partials: Partial,
    short: str = "",
    reflects: bool = False,
    types: InferType = same_type,
    storage: tuple[InferStorage, InferStorage, InferStorage] = (dense_only,) * 3,
    keeps_zero: Callable[[float], bool] | None = None,
) -> None:
    """Registers every form. `storage` has the rules of the first three.

    keeps_zero replaces the third, with the numbers beside which sparse data stays sparse.
    """

    def on_arrays(lhs: Left, rhs: Right) -> Tensor:
        return rule(lhs, rhs)

    def on_scalar(data: Element, *, scalar: Scalar = 1.0, is_int: IsInt = True) -> Tensor:
        return rule(data, scalar)  # type: ignore[arg-type]

    def on_reflected(data: Element, *, scalar: Scalar = 1.0, is_int: IsInt = True) -> Tensor:
        return rule(scalar, data)  # type: ignore[arg-type]

    def declare(function: Any, names: Sequence[str], doc: str, **fields: Any) -> None:
        name, *aliases = dict.fromkeys(names)
        elementwise_op(name, aliases=tuple(aliases), doc=doc, infer_type=types, **fields)(function)

    camel = stem.title().replace("_", "")
    declare(
        on_arrays,
        [*([f"elemwise_{short}", f"_{short}"] if short else []), f"_{stem}", f"_{stem.title()}"],
        f"{formula.format('lhs', 'rhs')}, for arrays of one shape.",
        gradient=per_input(*partials),
        infer_storage=storage[0],
    )
    declare(
        on_arrays,
        [f"broadcast_{short or stem}", f"broadcast_{stem}"],
        f"{formula.format('lhs', 'rhs')}, with NumPy's broadcasting.",
        gradient=_broadcast_gradient(partials),
        infer_storage=storage[1],
        broadcast=True,
    )
    declare(
        on_scalar,
        [f"_{stem}_scalar", f"_{camel}Scalar"],
        f"{formula.format('data', 'scalar')}.",
        gradient=_scalar_gradient(partials, reflected=False),
        **_by_scalar(keeps_zero) if keeps_zero else {"infer_storage": storage[2]},
    )
    if reflects:
        declare(
            on_reflected,
            [f"_r{stem}_scalar", f"_R{camel}Scalar"],
            f"{formula.format('scalar', 'data')}.",
            gradient=_scalar_gradient(partials, reflected=True),
        )


def _product_storage(params: Params, stypes: Sequence[str]) -> list[str] | None:
    return stays_sparse(params, [stype for stype in stypes if stype != "default"])


def _scaled_storage(params: Params, stypes: Sequence[str]) -> list[str] | None:
    return ["csr"] if tuple(stypes) == ("csr", "default") else beside_dense(params, stypes)


def _times(grad: Any, factor: Any) -> Any:
    """The product, but never sparse on account of the factor: that would make an update lazy."""
    plain = isinstance(grad, _Broadcasting) or not isinstance(factor, Arithmetic)
    return grad * factor if plain else grad._apply("_backward_mul", factor)


@elementwise_op(
    gradient=per_input(lambda x, grad: _times(grad, x.rhs), lambda x, grad: _times(grad, x.lhs)),
    infer_storage=sum_storage,
)
def _backward_mul(lhs: Left, rhs: Right) -> Tensor:
    """lhs * rhs, which is sparse only if both are."""
    return lhs * rhs


def _log(base: Any) -> Any:
    if isinstance(base, Arithmetic):
        return base.log()
    return math.log(base) if base > 0 else math.nan if base else -math.inf


def _fails_at_zero(test: Callable[[float, float], bool], number: float) -> bool:
    return not test(0, number)


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    return kernel.sqrt(a * a + b * b)


_binary(
    "plus",
    "{} + {}",
    operator.add,
    lambda x, grad: grad,
    lambda x, grad: grad,
    short="add",
    keeps_zero=operator.not_,
    storage=(sum_storage, beside_dense, dense_only),
)
_binary(
    "minus",
    "{} - {}",
    operator.sub,
    lambda x, grad: grad,
    lambda x, grad: -grad,
    short="sub",
    keeps_zero=operator.not_,
    reflects=True,
    storage=(sum_storage, beside_dense, dense_only),
)
_binary(
    "mul",
    "{} * {}",
    operator.mul,
    lambda x, grad: _times(grad, x.rhs),
    lambda x, grad: _times(grad, x.lhs),
    short="mul",
    storage=(_product_storage, _scaled_storage, stays_sparse),
)
_binary(
    "div",
    "{} / {}, which on integers truncates",
    operator.truediv,
    lambda x, grad: grad / x.rhs,
    lambda x, grad: -grad * (x.lhs / x.rhs / x.rhs),
    short="div",
    reflects=True,
    storage=(beside_dense, _scaled_storage, stays_sparse),
)
_binary(
    "mod",
    "{} % {} as in Python, but 0 for a divisor of 0",
    lambda a, b: where(b == 0, 0, a % b),
    lambda x, grad: grad,
    lambda x, grad: -grad * (x.lhs / x.rhs).floor(),
    reflects=True,
)
_binary(
    "power",
    "{} ** {}",
    operator.pow,
    lambda x, grad: _times(grad, x.rhs) * x.lhs ** (x.rhs - 1),
    lambda x, grad: grad * (x.output * _log(x.lhs)),
    reflects=True,
)
_binary(
    "maximum",
    "The larger of {} and {} (in a tie, the first gets the gradient)",
    kernel.maximum,
    lambda x, grad: _times(grad, x.lhs >= x.rhs),
    lambda x, grad: _times(grad, x.lhs < x.rhs),
    storage=(stays_sparse, dense_only, dense_only),
)
_binary(
    "minimum",
    "The smaller of {} and {} (in a tie, the first gets the gradient)",
    kernel.minimum,
    lambda x, grad: _times(grad, x.lhs <= x.rhs),
    lambda x, grad: _times(grad, x.lhs > x.rhs),
    storage=(stays_sparse, dense_only, dense_only),
)
_binary(
    "hypot",
    "sqrt({}**2 + {}**2)",
    _hypot,
    lambda x, grad: _times(grad, x.lhs) / x.output,
    lambda x, grad: _times(grad, x.rhs) / x.output,
    types=same_float_type,
    storage=(stays_sparse, dense_only, dense_only),
)

for _stem, _claim, _rule in (
    ("equal", "{} == {}", operator.eq),
    ("not_equal", "{} != {}", operator.ne),
    ("greater", "{} > {}", operator.gt),
    ("greater_equal", "{} >= {}", operator.ge),
    ("lesser", "{} < {}", operator.lt),
    ("lesser_equal", "{} <= {}", operator.le),
):
    _binary(
        _stem,
        f"1 where {_claim}, else 0",
        _rule,
        keeps_zero=functools.partial(_fails_at_zero, _rule),
    )
for _stem, _claim, _rule in (
    ("logical_and", "neither {} nor {} is zero", operator.and_),
    ("logical_or", "{} or {} is not zero", operator.or_),
    ("logical_xor", "just one of {} and {} is zero", operator.xor),
):
    _binary(_stem, f"1 where {_claim}, else 0", _rule)


@elementwise_op(
    aliases=("ElementWiseSum",),
    gradient=lambda forward, grad: [grad] * len(forward.needed),
    infer_storage=sum_storage,
)
def add_n(*args: Annotated[Tensor, "Arrays of one shape."]) -> Tensor:
    """The sum of some arrays. Sparse ones of one storage type give that type."""
    return functools.reduce(operator.add, args)
