"""The values that a rule computes with. They record arithmetic instead of doing it."""

from __future__ import annotations

import contextvars
import dataclasses
import numbers
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from opreg.core.dtypes import DType, as_dtype, is_float
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.inference import Shape
from opreg.kernel.expression import INTEGERS, Axes, Expression, Kind, expression
from opreg.kernel.matrices import product, stored, transposed
from opreg.kernel.mistakes import TracedValue
from opreg.kernel.primitives import PRIMITIVES


@dataclasses.dataclass
class Tracing:
    """What is noted of the update rule that is being traced."""

    shape: Shape
    """The parameter's."""
    real: DType
    global_sums: int = 0
    condition: Expression | None = None


tracing = contextvars.ContextVar[Tracing | None]("tracing", default=None)


def current_tracing(what: str) -> Tracing:
    if (found := tracing.get()) is None:
        raise OpregTypeError(f"{what} is for update rules")
    return found


def tracing_matrices(what: str) -> Tracing:
    if len((found := current_tracing(what)).shape) < 2:
        raise OpregValueError(
            f"{what} needs a weight of two or more axes, not of shape {found.shape}; "
            "a rule can treat others apart, with `if weight.ndim < 2:`"
        )
    return found


def constant(value: float, kind: Kind = Kind.REAL) -> Expression:
    convert = {
        Kind.REAL: float,
        Kind.TRUTH: bool,
    }.get(kind, int)
    return expression("constant", kind=kind, value=convert(value))


def as_expression(value: Any, kind: Kind = Kind.REAL) -> Expression:
    """A traced value or a number as a node. Truths count as 0 and 1, and reals but 0 as true."""
    if isinstance(value, numbers.Real | np.bool_):
        return constant(float(value), kind)
    if not isinstance(value, Tensor):
        found = type(value).__name__.replace("Tensor", "a torch.Tensor")
        advice = "; make it an input" * hasattr(value, "shape")
        raise OpregTypeError(
            f"a rule computes with its arguments and numbers, not with {found}{advice}"
        )
    node = value.expression
    if (node.kind, kind) == (Kind.TRUTH, Kind.REAL):
        return primitive("where", node, constant(1), constant(0)).expression
    if (node.kind, kind) == (Kind.REAL, Kind.TRUTH):
        return primitive("not_equal", node, constant(0)).expression
    return node


def primitive(name: str, *arguments: Expression) -> Tensor:
    kind = PRIMITIVES[name].kind or arguments[-1].kind
    return Tensor(expression(name, *arguments, kind=kind))


def apply(name: str, *values: Value, kind: Kind = Kind.REAL) -> Tensor:
    """A primitive on values, which are first brought to one kind."""
    return primitive(name, *(as_expression(value, kind) for value in values))


def _operator(
    name: str, kind: Kind = Kind.REAL, *, swapped: bool = False
) -> Callable[[Tensor, Value], Tensor]:
    def method(self: Tensor, other: Value) -> Tensor:
        pair = (other, self) if swapped else (self, other)
        if self.expression.kind in INTEGERS:
            return apply("bits_" + name, *pair, kind=self.expression.kind)
        return apply(name, *pair, kind=kind)

    return method


class Tensor(TracedValue):
    """Annotates an input that a rule only reads. Inside the rule, it stands for one element.

    The rule's numeric parameters, and all that it computes, are Tensors too. They take Python's
    arithmetic and comparisons, `&`, `|`, `~` and the functions of `opreg.kernel`. The rule is
    traced once for all values, so it cannot branch on one: use `where`.

    Example:
        >>> @mx.update_op
        ... def descend(weight: mx.Tensor, grad: mx.Tensor, *, lr: mx.Rate):
        ...     return weight - lr * grad
        >>> nd.descend(nd.ones(2), nd.array([1, 2]), lr=0.5)
        [0.5 0. ]
        <NDArray 2 float32 @cpu(0)>
    """

    __slots__ = ("expression",)
    _axes: ClassVar[Axes] = Axes.ELEMENT

    def __init__(self, node: Expression) -> None:
        self.expression = node

    @property
    def dtype(self) -> DType:
        """What the rule computes in: float64 for such a weight, and otherwise float32."""
        return current_tracing("dtype").real

    @property
    def ndim(self) -> int:
        """The parameter's number of axes. It is a Python int, so a rule can branch on it."""
        return len(current_tracing("ndim").shape)

    @property
    def shape(self) -> tuple[Size, ...]:
        """The parameter's sizes. They reach the kernel at run time, but compare as ints do."""
        return tuple(Size(axis, size) for axis, size in enumerate(current_tracing("shape").shape))

    @property
    def size(self) -> Tensor:
        """The parameter's number of elements, at run time."""
        current_tracing("size")
        return measure("elements")

    @property
    def T(self) -> Tensor:
        """The transpose. It costs nothing."""
        tracing_matrices(".T")
        return Tensor(transposed(self.expression))

    def astype(self, dtype: DType | type | str) -> Tensor:
        """A copy in memory, rounded to a float type. A product of two such runs in that type."""
        current_tracing("astype")
        if not is_float(dtype := as_dtype(dtype)):
            raise OpregTypeError(f"a rule computes with floats, not {dtype}; use trunc(x)")
        return Tensor(stored(as_expression(self), dtype.name))

    def clone(self) -> Tensor:
        """The value as it is now, whatever is assigned later. `copy` is the same."""
        return Tensor(self.expression)

    copy = __copy__ = __pos__ = clone

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __matmul__(self, other: Tensor) -> Tensor:
        real = tracing_matrices("@").real.name
        return Tensor(product(as_expression(self), as_expression(other), real))

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __and__ = __rand__ = _operator("and", Kind.TRUTH)
    __or__ = __ror__ = _operator("or", Kind.TRUTH)
    __xor__ = __rxor__ = _operator("xor", Kind.TRUTH)
    __lshift__, __rshift__ = _operator("left"), _operator("right")
    __rpow__ = _operator("power", swapped=True)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return apply("not_equal", self, other)

    __hash__ = None  # type: ignore[assignment]

    def __pow__(self, exponent: Value) -> Tensor:
        if not isinstance(exponent, Tensor) and exponent in (2, 3):
            return self * self * self if exponent == 3 else self * self
        return apply("power", self, exponent)

    def __mod__(self, divisor: Value) -> Tensor:
        """As in Python, the result takes the divisor's sign."""
        rest = apply("fmod", self, divisor)
        crossed = (rest != 0) & ((rest < 0) ^ (divisor < 0))
        return primitive("where", crossed.expression, (rest + divisor).expression, rest.expression)

    def __neg__(self) -> Tensor:
        return apply("negative", self)

    def __abs__(self) -> Tensor:
        return apply("abs", self)

    def __invert__(self) -> Tensor:
        return apply("xor", self, True, kind=Kind.TRUTH)

    def __getitem__(self, key: Any) -> Tensor:
        """tensor[...] is the value as it is now, whatever is assigned later."""
        _check_whole(key)
        return self.clone()

    def __setitem__(self, key: Any, value: Value) -> None:
        raise OpregTypeError("a rule may assign only to inputs that are annotated as State")


Value: TypeAlias = Tensor | float


def measure(what: int | str) -> Tensor:
    """The size of an axis of the parameter, or its "elements", "rows", "columns" or "height"."""
    return Tensor(expression("size", axes=Axes.TENSOR, value=what))


def _comparison(name: str) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if isinstance(other, Tensor) and not isinstance(other, Size):
            return getattr(Tensor, name)(self, other)
        return getattr(operator, name)(self._known, getattr(other, "_known", other))

    return method


class Size(Tensor):
    """One size of the parameter. As a constant, it would make each shape compile a kernel."""

    __slots__ = ("_known",)

    def __init__(self, axis: int, known: int) -> None:
        self.expression, self._known = measure(axis).expression, known

    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("__lt__", "__le__", "__gt__", "__ge__"))
    __eq__, __ne__ = map(_comparison, ("__eq__", "__ne__"))


class State(Tensor):
    """Annotates an input with the weight's shape, which the rule updates in place.

    Write it with `state[...] = value` or `state += value`. A state that is annotated `State | None`
    is optional, and is None in a call that does not give it.

    Example:
        >>> @mx.update_op
        ... def accumulate(weight: mx.Tensor, grad: mx.Tensor, total: mx.State):
        ...     total += grad
        ...     return weight - total
        >>> total = nd.ones(2)
        >>> weight = nd.accumulate(nd.zeros(2), nd.array([1, 2]), total)
        >>> total
        [2. 3.]
        <NDArray 2 float32 @cpu(0)>
    """

    __slots__ = ("_assigned",)

    def __init__(self, node: Expression) -> None:
        self.expression, self._assigned = node, False

    def __setitem__(self, key: Any, value: Value) -> None:
        _check_whole(key)
        self.expression, self._assigned = as_expression(value), True

    def _become(self, value: Tensor) -> Self:
        self[...] = value
        return self

    def __iadd__(self, other: Value) -> Self:
        return self._become(self + other)

    def __isub__(self, other: Value) -> Self:
        return self._become(self - other)

    def __imul__(self, other: Value) -> Self:
        return self._become(self * other)

    def __itruediv__(self, other: Value) -> Self:
        return self._become(self / other)

    def __ipow__(self, other: Value) -> Self:
        return self._become(self**other)

    def __imod__(self, other: Value) -> Self:
        return self._become(self % other)

    def __imatmul__(self, other: Tensor) -> Self:
        return self._become(self @ other)


class RowState(State):
    """A state with one value for each row of the weight. Assign it `row_mean` or `row_sum`.

    Example:
        >>> @mx.update_op
        ... def by_row(weight: mx.Tensor, grad: mx.Tensor, size: mx.RowState):
        ...     size[...] = mx.kernel.row_mean(abs(grad))
        ...     return weight - grad / size
        >>> size = nd.zeros(2)
        >>> weight = nd.by_row(nd.zeros((2, 2)), nd.array([[1, 3], [4, 6]]), size)
        >>> size
        [2. 5.]
        <NDArray 2 float32 @cpu(0)>
    """

    __slots__ = ()
    _axes = Axes.ROW


class ColumnState(State):
    """A state with one value for each column. Assign it `column_mean` or `column_sum`.

    Example:
        >>> @mx.update_op
        ... def by_column(weight: mx.Tensor, grad: mx.Tensor, size: mx.ColumnState):
        ...     size[...] = mx.kernel.column_mean(abs(grad))
        ...     return weight - grad / size
        >>> size = nd.zeros(2)
        >>> weight = nd.by_column(nd.zeros((2, 2)), nd.array([[1, 3], [5, 7]]), size)
        >>> size
        [3. 5.]
        <NDArray 2 float32 @cpu(0)>
    """

    __slots__ = ()
    _axes = Axes.COLUMN


class TensorState(State):
    """A state of one number for each parameter. Assign it a reduction such as `norm`.

    Example:
        >>> @mx.update_op
        ... def by_peak(weight: mx.Tensor, grad: mx.Tensor, peak: mx.TensorState):
        ...     peak[...] = mx.kernel.maximum(peak, mx.kernel.norm(grad))
        ...     return weight - grad / peak
        >>> peak = nd.zeros(1)
        >>> weight = nd.by_peak(nd.zeros(2), nd.array([3, 4]), peak)
        >>> peak
        [5.]
        <NDArray 1 float32 @cpu(0)>
    """

    __slots__ = ()
    _axes = Axes.TENSOR


class GlobalState(State):
    """A state of one number for the whole optimizer. Assign it what `global_sum` gives.

    Example:
        >>> @mx.update_op
        ... def adagrad_norm(weight: mx.Tensor, grad: mx.Tensor, total: mx.GlobalState):
        ...     total += mx.kernel.global_sum(grad * grad)
        ...     return weight - grad / mx.kernel.sqrt(total)
        >>> a, b = nd.zeros(1), nd.zeros(1)
        >>> a.grad, b.grad = nd.array([3]), nd.array([4])
        >>> nd.optim.from_rule(adagrad_norm)([a, b]).step()
        >>> nd.concatenate([a, b])
        [-0.6 -0.8]
        <NDArray 2 float32 @cpu(0)>
    """

    __slots__ = ()
    _axes = Axes.GLOBAL


def _check_whole(key: Any) -> None:
    if key is not Ellipsis and not (isinstance(key, slice) and key == slice(None)):
        raise OpregTypeError("a rule treats all elements alike, so the only index is [...]")
