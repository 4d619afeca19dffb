"""The states, counters and per-row statistics that Caffe2's optimizers keep."""

from typing import Annotated, Any

from operators.schedules.rates import one_element
from operators.updates.in_place import in_place_op
from operators.updates.periodic import Counter
from opreg import Array, Decay, Input, array_op, output_shape, parsers
from opreg.core.dtypes import FLOAT64, INT64, DType, is_float, widened
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.inference import Shape, Shapes, Types, common_shape, first_known, same_type_except
from opreg.core.params import Params
from opreg.storage import Dense, Spec, checked_indices
from opreg.storage.indices import group_rows

Like = Annotated[Spec, Input(shape_only=True), "The weight."]
Ids = Annotated[Dense, "Rows, in any order, perhaps repeated."]
Counts = Annotated[Dense, "For each row, how often it was updated lately, in float64."]
Halflife = Annotated[int, parsers.Int(1), "The iterations after which an update counts half."]


def _state_shape(params: Params, weight: Shape) -> Shape:
    if params.per_row and not weight:
        raise OpregValueError("a weight of rank 0 has no rows")
    return weight[:1] if params.per_row else weight


def _state_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    (weight,) = inputs
    if weight is not None and not is_float(weight):
        raise OpregTypeError(f"the weight must hold floats, not {weight}")
    return inputs, [first_known([params.dtype, None if weight is None else widened(weight)])]


@array_op(infer_shape=output_shape(_state_shape), infer_type=_state_type, gradient=None)
def _state_like(
    xp: Any,
    weight: Like,
    *,
    value: Annotated[float, "The initial value."] = 0.0,
    per_row: Annotated[bool, "Hold one value for each row."] = False,
    dtype: Annotated[DType | None, "By default the weight's, and float32 at the least."] = None,
    out: Array,
) -> Array:
    """A new state for a weight."""
    out.fill(value)
    return out


@array_op(
    infer_shape=lambda params, inputs, outputs: (inputs, [(1,)]),
    infer_type=lambda params, inputs, outputs: (inputs, [FLOAT64]),
    gradient=None,
)
def _decay_for(xp: Any, weight: Like, *, weight_decay: Decay) -> Array:
    """The weight decay as one number, or 0 if the weight has one axis, as biases do."""
    return xp.full(1, weight_decay * (len(weight.shape) != 1), FLOAT64)


@in_place_op(infer_type=lambda params, inputs, outputs: ([INT64], [INT64]))
def _increment(xp: Any, counter: Annotated[Dense, "An int64 counter."]) -> None:
    """Adds 1."""
    counter.array += 1


def _per_row_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    """The rule for two vectors, then ids, then one number."""
    rows = common_shape([(None,), *inputs[:2], *outputs])
    return [rows, rows, None, one_element(inputs[3])], [rows]


@in_place_op(
    infer_shape=_per_row_shape,
    infer_type=lambda params, inputs, outputs: ([FLOAT64, INT64, None, INT64], [FLOAT64]),
)
def _count_rows(
    xp: Any,
    counts: Counts,
    previous: Annotated[Dense, Input(mutated=True), "The iteration of each row's last update."],
    ids: Ids,
    iteration: Counter,
    *,
    counter_halflife: Halflife,
    merged: Annotated[bool, "Count an id once, however often it comes."] = False,
) -> None:
    """For each id: count = 1 + count*2**(-max(iteration - previous, 0)/counter_halflife)."""
    t, size = iteration.array.item(), counts.spec.size
    groups = group_rows(checked_indices(ids.array, size, "row"), size)
    rows, repeats = groups.rows.array, 1 if merged else xp.diff(groups.starts.array)
    last = previous.array[rows]
    fading = xp.exp2(xp.minimum(last - t, 0) / counter_halflife)
    counts.array[rows] = repeats + counts.array[rows] * fading
    previous.array[rows] = xp.maximum(last, t)


def _rarity_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    (dtype, *_), outputs = same_type_except(1, 2, 3, floats=True)(params, inputs, outputs)
    return [dtype, FLOAT64, None, FLOAT64], outputs


@in_place_op(infer_shape=_per_row_shape, infer_type=_rarity_type)
def _decay_by_rarity(
    xp: Any,
    decays: Annotated[Dense, "The weight decay of each row. Only those of the ids change."],
    counts: Counts,
    ids: Ids,
    weight_decay: Annotated[Dense, "The decay of a row that has not been counted yet."],
    *,
    counter_halflife: Halflife,
) -> None:
    """Gives each id the decay weight_decay*counter_halflife/count, so rare rows decay more."""
    rows = checked_indices(ids.array, counts.spec.size, "row")
    seen = counts.array[rows]
    rarity = xp.where(seen > 0, counter_halflife / seen, 1)
    decays.array[rows] = weight_decay.array.reshape(1) * rarity


def _share_shape(params: Params, values: Shape, ids: Shape) -> Shape:
    if values[: len(ids)] != ids:
        raise OpregValueError(f"values {values} do not have a row for each of the ids {ids}")
    return values


@array_op(
    infer_shape=output_shape(_share_shape),
    infer_type=same_type_except(1, floats=True),
    gradient=None,
)
def _share_slices(
    xp: Any, values: Annotated[Array, "One row for each id."], ids: Annotated[Array, "The ids."]
) -> Array:
    """Divides each row by how often its id comes, so that summing repeats gives their mean."""
    _, places, repeats = xp.unique(ids.reshape(-1), return_inverse=True, return_counts=True)
    divisors = repeats[places].reshape(ids.shape + (1,) * (values.ndim - ids.ndim))
    return (values / divisors.astype(widened(values.dtype))).astype(values.dtype, copy=False)
