"""What Caffe2's Adagrad does to a weight after its update, on some iterations only.

The counter is on the CPU, so the host decides, and an idle iteration touches no array.
"""

import math
from typing import Annotated, Any

from operators.schedules.rates import one_element
from operators.updates.formulas import moving_average
from operators.updates.in_place import in_place_op
from opreg import Input, Momentum, State, Tensor, parsers, update_op
from opreg.core.dtypes import FLOAT64, INT64, widened
from opreg.core.errors import OpregValueError
from opreg.core.inference import Shapes, Types, same_float_type, same_shape
from opreg.core.params import Params
from opreg.kernel import where
from opreg.rules.update import op_of
from opreg.rules.variants import with_wide_states
from opreg.runtime.dispatch import plan_for
from opreg.storage import Dense

NEVER = 2**63 - 1

Weight = Annotated[Dense, "The weight. Pass it as out, too, to change it in place."]
Average = Annotated[Dense, Input(mutated=True), "The average of the weight."]
Counter = Annotated[Dense, Input(on_cpu=True), "The int64 iteration counter, on the CPU."]
Start = Annotated[int, parsers.Int(0), "The first iteration."]
End = Annotated[int, parsers.Int(0), "The iteration after the last."]
Stride = Annotated[int, parsers.Int(1), "The distance between iterations."]


@update_op
def _average_update(
    weight: Tensor,
    average: Annotated[State, "The average of the weight."],
    *,
    kept: Momentum,
    feed_back: Annotated[bool, "Make the weight its average."] = False,
) -> Tensor:
    """Adds the weight to its moving average."""
    blend = moving_average(average, weight, kept)
    # What has no share must not leave a NaN behind.
    average[...] = where(kept == 0, weight, where(kept == 1, average, blend))
    return average if feed_back else weight


_AVERAGE = with_wide_states(op_of(_average_update))


def _average(weight: Dense, average: Dense, kept: float, feed_back: bool = False) -> None:
    params = _AVERAGE.parse({"kept": kept, "feed_back": feed_back})
    plan_for(_AVERAGE, params, [weight.spec, average.spec]).run(params, [weight, average], [weight])


def _infer_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    tensors, outputs = same_shape(params, inputs[:-1], outputs)
    return [*tensors, one_element(inputs[-1])], outputs


def _with_counter(infer_tensors: Any) -> dict[str, Any]:
    """Inference for inputs of one shape, followed by the counter."""

    def infer_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
        tensors, outputs = infer_tensors(params, inputs[:-1], outputs)
        return [*tensors, INT64], outputs

    return {"infer_shape": _infer_shape, "infer_type": infer_type}


@in_place_op(**_with_counter(_AVERAGE.infer_type))
def _swa_update(
    xp: Any,
    weight: Weight,
    average: Average,
    iteration: Counter,
    *,
    avg_start_it: Start = 1,
    avg_end_it: End = NEVER,
    feedback_start_it: Start = NEVER,
    feedback_end_it: End = NEVER,
    feedback_step: Stride = 1,
) -> None:
    """Keeps the plain mean of the weight over some iterations, and copies it back on others."""
    t, first = iteration.array.item(), max(avg_start_it, 1)
    averaging = first <= t < avg_end_it
    begun = first <= t and first < avg_end_it
    feed_back = begun and t in range(feedback_start_it, feedback_end_it, feedback_step)
    if averaging or feed_back:
        _average(weight, average, 1 - averaging / (t - first + 1), feed_back)


@in_place_op(**_with_counter(_AVERAGE.infer_type))
def _ema_update(
    xp: Any,
    weight: Weight,
    average: Average,
    iteration: Counter,
    *,
    ema_alpha: Momentum,
    ema_start: Annotated[Start, "Up to this iteration, the average is the weight."] = 1,
    ema_end: End = NEVER,
    ema_step: Stride = 1,
) -> None:
    """Keeps an exponential moving average of the weight, which does not change."""
    t = iteration.array.item()
    if t <= ema_start or t in range(ema_start, ema_end, ema_step):
        _average(weight, average, 0.0 if t <= ema_start else ema_alpha)


@in_place_op(**_with_counter(same_float_type))
def _weight_scale(
    xp: Any,
    weight: Weight,
    iteration: Counter,
    *,
    stepsize: Stride,
    upper_bound_iter: End,
    scale: Annotated[float, parsers.Float(finite=True), "The factor."],
) -> None:
    """Scales the weight when iteration + 1 is a multiple of stepsize, and below the bound."""
    following = iteration.array.item() + 1
    if following % stepsize == 0 and following < upper_bound_iter:
        wide = weight.array.astype(widened(weight.spec.dtype), copy=False)
        weight.array[...] = wide * scale


def _check_pruning(params: Params) -> None:
    delays, ratios = params.prune_delays, params.prune_ratios
    if len(delays) != len(ratios):
        raise OpregValueError(
            f"there are {len(delays)} prune_delays but {len(ratios)} prune_ratios"
        )
    if len(set(delays)) < len(delays):
        raise OpregValueError(f"prune_delays has an iteration twice: {delays}")


@in_place_op(**_with_counter(same_float_type), check=_check_pruning)
def _prune_update(
    xp: Any,
    weight: Weight,
    mask: Annotated[Dense, Input(mutated=True), "1 where a weight is kept, and 0 elsewhere."],
    iteration: Counter,
    *,
    prune_delays: Annotated[tuple[Start, ...], "The iterations at which to prune."],
    prune_ratios: Annotated[tuple[Momentum, ...], "The share of the blocks that each one zeroes."],
    prune_block_size: Annotated[int, parsers.Int(1), "The number of elements in a block."] = 1,
) -> None:
    """Makes a new mask without the blocks of least absolute sum, and applies it."""
    t, size = iteration.array.item(), weight.spec.size
    if t not in prune_delays or not size:
        return
    width = min(prune_block_size, size)
    blocks = -(-size // width)
    padded = xp.zeros(blocks * width, FLOAT64)
    padded[:size] = weight.array.reshape(-1)
    order = xp.argsort(xp.abs(padded).reshape(blocks, width).sum(axis=1), kind="stable")
    kept = xp.ones(blocks, mask.spec.dtype)
    kept[order[: math.floor(prune_ratios[prune_delays.index(t)] * blocks)]] = 0
    mask.array[...] = kept.repeat(width)[:size].reshape(mask.spec.shape)
    weight.array *= mask.array
