"""Inference on partial knowledge, for one call. Unknown sizes, shapes and types are None.

A rule gets the parameters and what is known of the inputs and outputs. It returns what it can
deduce of both; `refine` merges that with what was known and words any conflict.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from opreg.core.dtypes import DType, is_float
from opreg.core.errors import OpregError, OpregTypeError, OpregValueError
from opreg.core.params import Params

if TYPE_CHECKING:
    from opreg.core.record import Op

Shape: TypeAlias = tuple[int, ...]
PartialShape: TypeAlias = tuple[int | None, ...]
Shapes: TypeAlias = Sequence[PartialShape | None]
Types: TypeAlias = Sequence[DType | None]

InferShape: TypeAlias = Callable[[Params, Shapes, Shapes], tuple[Shapes, Shapes]]
InferType: TypeAlias = Callable[[Params, Types, Types], tuple[Types, Types]]
InferStorage: TypeAlias = Callable[[Params, Sequence[str]], Sequence[str] | None]
"""Gives the outputs' storage types to pick the sparse compute function, or None for the dense."""

MAX_RANK = 32


class Conflict(Exception):  # noqa: N818 - never reaches users
    """Two things known of one array disagree."""


def merge_shapes(first: PartialShape | None, second: PartialShape | None) -> PartialShape | None:
    """All that two descriptions say of one shape."""
    if first is None or first == second:
        return second
    if second is None:
        return first
    if len(first) != len(second):
        raise Conflict
    return tuple(_merge_equal(a, b) for a, b in zip(first, second, strict=True))


def _merge_equal(first: Any, second: Any) -> Any:
    if first is not None and second is not None and first != second:
        raise Conflict
    return second if first is None else first


def is_known(shape: PartialShape | None) -> bool:
    return shape is not None and None not in shape


def size_of(shape: Sequence[int | None]) -> int | None:
    """The product of some sizes, if all are known."""
    return None if None in shape else math.prod(shape)  # type: ignore[arg-type]


def common_shape(shapes: Shapes) -> PartialShape | None:
    """The merger of shapes that should be equal. `refine` reports any that disagree with it."""
    common: PartialShape | None = None
    for shape in shapes:
        try:
            common = merge_shapes(common, shape)
        except Conflict:
            continue
    return common


def same_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    """The rule that all inputs and outputs have one shape."""
    shape = common_shape([*inputs, *outputs])
    return [shape] * len(inputs), [shape] * len(outputs)


def same_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    """The rule that all inputs and outputs have one dtype."""
    dtype = first_known([*inputs, *outputs])
    return [dtype] * len(inputs), [dtype] * len(outputs)


def first_known(types: Types) -> DType | None:
    return next((dtype for dtype in types if dtype is not None), None)


def same_type_except(*free: int, floats: bool = False) -> InferType:
    """The rule of one dtype, a float if asked, for all but the inputs at some positions."""

    def infer(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
        dtype = first_known([*(t for i, t in enumerate(inputs) if i not in free), *outputs])
        if floats and dtype is not None and not is_float(dtype):
            raise OpregTypeError(f"needs floats, not {dtype}")
        return [None if i in free else dtype for i in range(len(inputs))], [dtype] * len(outputs)

    return infer


same_float_type = same_type_except(floats=True)


def output_shape(function: Callable[..., Any], *, partial: bool = False) -> InferShape:
    """Makes an op's `infer_shape` from a function that gives the output's shape.

    Such inference runs only forwards, from the inputs to the outputs.

    Args:
        function: Takes the parameters and each input's shape. It gives one shape for all outputs,
            or a list with one for each.
        partial: Whether to call it once every rank is known, with None for unknown sizes. Otherwise
            it waits until every size is known.

    Example:
        >>> square = mx.output_shape(lambda params, data: (data[0], data[0]))
        >>> @mx.array_op(infer_shape=square, gradient=None)
        ... def similarities(xp, data: mx.Array):
        ...     return xp.dot(data, data.T)
        >>> sym.similarities(sym.var("x")).infer_shape(x=(5, 3))[1]
        [(5, 5)]
    """

    def infer(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
        if None in inputs or not (partial or all(map(is_known, inputs))):
            return inputs, outputs
        found = function(params, *inputs)
        return inputs, found if isinstance(found, list) else [found] * len(outputs)

    return infer


def dense_only(params: Params, stypes: Sequence[str]) -> None:
    """The rule of an op without a sparse compute function."""


@dataclass(frozen=True)
class Aspect:
    """Something that is inferred: shapes and dtypes go through the same code."""

    noun: str
    rule_of: Callable[[Op], Any]
    merge: Callable[[Any, Any], Any]
    is_known: Callable[[Any], bool]
    error: type[OpregError]


SHAPE = Aspect("shape", lambda op: op.infer_shape, merge_shapes, is_known, OpregValueError)
TYPE = Aspect(
    "dtype", lambda op: op.infer_type, _merge_equal, lambda t: t is not None, OpregTypeError
)


def refine(
    aspect: Aspect, op: Op, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Adds what op's rule deduces to what is known of one call's inputs and outputs."""
    try:
        deduced_inputs, deduced_outputs = aspect.rule_of(op)(params, inputs, outputs)
    except OpregError as error:
        raise error.within(op.name) from None
    known, merged = [*inputs, *outputs], []
    for old, new in zip(known, [*deduced_inputs, *deduced_outputs], strict=True):
        try:
            merged.append(aspect.merge(old, new))
        except Conflict:
            raise _conflict(aspect, op, params, known, len(merged), new) from None
    return merged[: len(inputs)], merged[len(inputs) :]


def _conflict(
    aspect: Aspect, op: Op, params: Params, known: list[Any], position: int, wanted: Any
) -> OpregError:
    names = [item.name for item in op.inputs_for(params)] + list(op.outputs_for(params))
    others = {
        names[i]: value for i, value in enumerate(known) if i != position and value is not None
    }
    start = f"{op.name}: {names[position]} has {aspect.noun} {describe(known[position])}, but"
    for name, value in others.items():
        if value == wanted:
            return aspect.error(f"{start} {name} has {describe(value)}")
    given = "".join(f"; {name} has {describe(value)}" for name, value in others.items())
    return aspect.error(f"{start} must have {describe(wanted)}{given}")


def describe(value: object) -> str:
    """A shape or dtype for a message, with ? for what is unknown."""
    return str(value).replace("None", "?")
