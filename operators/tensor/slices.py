"""Ops on row slices: a sparse gradient whose repeated rows have not been merged yet."""

from collections.abc import Sequence
from typing import Annotated, Any

from opreg import (
    Array,
    Input,
    Op,
    Param,
    array_op,
    on_every_device,
    output_shape,
    parsers,
    register,
)
from opreg.core.errors import OpregValueError, placed
from opreg.core.inference import Shape, same_type_except
from opreg.core.params import Params
from opreg.runtime.compute import Runner, Step
from opreg.storage import ORDERED_SLICES, SUMMED_SLICES, Dense, RowSlices, Storage, assign


def _table_shape(params: Params, ids: Shape, values: Shape, table: Shape) -> Shape:
    if not table or values != (*ids, *table[1:]):
        raise OpregValueError(f"values {values} for ids {ids} are not rows of a table {table}")
    return table


def fill_slices(target: Storage, ids: Dense, values: Dense) -> None:
    """Checks and groups the ids. The target borrows the values, a row for each id."""
    flat, spec = ids.array.reshape(-1), target.spec
    shape = (len(flat), *spec.shape[1:])
    rows = values if values.spec.shape == shape else values.view(values.array.reshape(shape))
    assign(target, RowSlices.from_parts(rows, flat, spec.shape, spec.stype), take_over=True)


class _Slicer(Runner):
    """Borrows the values, where an array function's result would be copied."""

    description, lasting = "grouping by row", True

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        def step() -> None:
            with placed(self.call.op.name):
                fill_slices(outputs[0], inputs[0], inputs[1])

        return step


def _slices_storage(params: Params, stypes: Sequence[str]) -> list[str]:
    if tuple(stypes[:2]) != ("default", "default"):
        raise OpregValueError("the ids and values of row slices must be dense")
    return [ORDERED_SLICES if params.in_turn else SUMMED_SLICES]


register(
    Op(
        name="_row_slices",
        doc="Pairs ids with rows of values, as a gradient that update ops read without merging it.",
        inputs=(
            Input("ids", "Rows of the table, in any order, perhaps repeated."),
            Input("values", "One row for each id."),
            Input("table", "What they are rows of.", shape_only=True),
        ),
        params=(Param("in_turn", parsers.Bool(), False, "Apply repeats one by one, not summed."),),
        infer_shape=output_shape(_table_shape),
        infer_type=same_type_except(0),
        infer_storage=_slices_storage,
        compute=on_every_device(_Slicer, _Slicer),
        gradient=None,
    )
)


def _summed(xp: Any, slices: RowSlices) -> Storage:
    return slices.summed()


@array_op(
    gradient=None,
    infer_storage=lambda params, stypes: ["row_sparse"] if stypes[0] == SUMMED_SLICES else None,
    sparse=_summed,
)
def _sum_slices(xp: Any, slices: Annotated[Array, "The result of _row_slices."]) -> Array:
    """Merges row slices into a row_sparse array. A graph skips this where only updates read it."""
    return slices
