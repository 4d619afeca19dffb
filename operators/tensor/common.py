"""Annotations, inference rules and small helpers that the tensor ops share."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np

from opreg import Array, Input, Tensor
from opreg.core.dtypes import DType, is_float, widened
from opreg.core.errors import OpregValueError
from opreg.core.inference import InferShape, InferType, Shapes, Types, common_shape
from opreg.core.params import Params
from opreg.core.parsers import Number
from opreg.storage import Dense, RowSlices, Spec
from opreg.storage.exactness import exact_range, refuse_changes, report_changes

Data = Annotated[Array, "The input."]
Element = Annotated[Tensor, "The input."]
Head = Annotated[Array, "The gradient of the forward op's output."]
Like = Annotated[Spec, Input(shape_only=True), "Gives the result's shape; its values are not read."]
Axis = Annotated[int, "The axis; a negative one counts from the last."]
ResultType = Annotated[DType, "The type of the result."]
Exact = Annotated[float, Number()]
IndexType = Annotated[DType, "The type of the indices. float32 is exact only up to 2**24."]
Declaration: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]
"""A decorator that registers a function as an op."""


def axis_in(axis: int, rank: int) -> int:
    """An axis as a number from 0."""
    if not -rank <= axis < rank:
        raise OpregValueError(f"there is no axis {axis} in an array of {rank} axes")
    return axis % rank


def axes_in(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """Distinct axes as numbers from 0."""
    found = tuple(axis_in(axis, rank) for axis in axes)
    if len(set(found)) < len(found):
        raise OpregValueError(f"the axes {tuple(axes)} repeat")
    return found


def resized(shape: Sequence[Any], axis: int, *sizes: int | None) -> tuple[Any, ...]:
    """shape with any number of sizes in place of one axis."""
    axis = axis_in(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def shape_of_input(position: int) -> InferShape:
    """The rule that the output has the shape of one input, whatever the others have."""

    def infer(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
        shape = common_shape([inputs[position], outputs[0]])
        return resized(inputs, position, shape), [shape]  # type: ignore[arg-type]

    return infer


def one_value(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    """The rule that the output has the shape (1,), whatever the inputs have."""
    return inputs, [(1,)]


def fixed_type(dtype: DType | None = None) -> InferType:
    """The rule that the outputs have some dtype, by default the parameter's, and inputs any."""

    def infer(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
        return inputs, [params.dtype if dtype is None else dtype] * len(outputs)

    return infer


def stays_sparse(params: Params, stypes: Sequence[str]) -> list[str] | None:
    """The rule that inputs of one sparse storage type give a result of that type."""
    return [stypes[0]] if set(stypes) in ({"row_sparse"}, {"csr"}) else None


def dense_result(params: Params, stypes: Sequence[str]) -> list[str] | None:
    """The rule of an op that reads sparse input as it is, and gives a dense result."""
    return None if set(stypes) == {"default"} else ["default"]


def beside_dense(params: Params, stypes: Sequence[str]) -> list[str] | None:
    """A dense operand makes the work dense anyway, so a sparse one beside it is no fallback."""
    return ["default"] if "default" in stypes and len(set(stypes)) > 1 else None


def sum_storage(params: Params, stypes: Sequence[str]) -> list[str] | None:
    return stays_sparse(params, stypes) or beside_dense(params, stypes)


def wide(array: Array) -> Array:
    """The array in the type that arithmetic on it is done in."""
    return array.astype(widened(array.dtype), copy=False)


def written(out: Array, values: Array) -> Array:
    """Fills out with as many values, of any shape and type."""
    out.reshape(values.shape)[...] = values[...]  # NumPy wraps an array, but not a bare scalar.
    return out


def exact_indices(indices: Array, dtype: DType, size: int) -> Array:
    """Returns indices into an axis of some size, unless dtype would change one of them."""
    if size > exact_range(dtype)[1]:
        refuse_changes(indices, dtype)
    return indices


def element(value: float, dtype: DType) -> Any:
    """A parameter as it is to be stored in an array. No integer changes in silence."""
    if is_float(dtype) or dtype.kind == "b":
        if isinstance(value, int) and 1 < abs(value) < 2**63:
            report_changes(np.array(value), dtype)
        return float(value)
    try:
        return dtype.type(int(value))
    except (OverflowError, ValueError):
        raise OpregValueError(f"{dtype} cannot hold {value}") from None


def summed_at(rows: Array, ids: Array, count: int) -> Array:
    """An array of count rows, each the sum of the given rows that have its id."""
    return RowSlices.from_parts(Dense(rows), ids, (count, *rows.shape[1:])).to_dense()
