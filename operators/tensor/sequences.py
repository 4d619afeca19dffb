"""Ops on a batch of padded sequences: data is (time, batch, ...), or (batch, time, ...)."""

from typing import Annotated, Any

from operators.tensor.common import Data, Head, Like, resized, shape_of_input, wide, written
from opreg import Array, Input, array_op, parsers, per_input
from opreg.core.errors import OpregIndexError, OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import InferShape, Shapes, describe, same_shape, same_type_except
from opreg.core.params import Params
from opreg.storage import checked_indices

Lengths = Annotated[
    Array | None, Input(when=lambda params: params.use_sequence_length), "One for each sequence."
]
UseLengths = Annotated[bool, "Whether there are lengths. Without, every sequence fills the axis."]
TimeAxis = Annotated[int, parsers.Int(0, 1), "The axis of time."]


def _with_lengths(rule: InferShape) -> InferShape:
    """Adds the lengths to a rule for the other inputs, the last of which holds the sequences."""

    def infer(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
        count = len(inputs) - params.use_sequence_length
        others, outputs = rule(params, inputs[:count], outputs)
        data = others[-1]
        if data is not None and len(data) < 2:
            raise OpregValueError(f"the shape {describe(data)} lacks an axis of time or batch")
        return [*others, (data[1 - params.axis] if data else None,)][: len(inputs)], outputs

    return infer


def _checked(xp: Any, lengths: Array | None, data: Array) -> Array:
    steps, batch = data.shape[:2]
    if lengths is None:
        return xp.full(batch, steps)
    return checked_indices(lengths, steps + 1, "length")


def _own_gradient(name: str, **changes: Any) -> Any:
    """The gradient of a linear op that is its own transpose."""

    def gradient(forward: Forward, grad: Any) -> Any:
        params = {**forward.params, **changes}
        return getattr(forward.ops, name)(grad, *forward.inputs[1:], **params)

    return per_input(gradient)


_ALIKE: dict[str, Any] = {
    "infer_shape": _with_lengths(same_shape),
    "infer_type": same_type_except(1),
}


@array_op(gradient=_own_gradient("SequenceMask", value=0.0), **_ALIKE)
def SequenceMask(
    xp: Any,
    data: Data,
    sequence_length: Lengths,
    *,
    use_sequence_length: UseLengths = False,
    value: Annotated[float, "What the padding becomes."] = 0.0,
    axis: TimeAxis = 0,
    out: Array,
) -> Array:
    """Sets every step past the end of its sequence to a value."""
    out[...] = data
    if sequence_length is not None:
        padding = xp.arange(data.shape[axis])[:, None] >= xp.trunc(wide(sequence_length))
        out.swapaxes(0, axis)[padding] = xp.asarray(value).astype(out.dtype)
    return out


@array_op(gradient=_own_gradient("SequenceReverse"), **_ALIKE)
def SequenceReverse(
    xp: Any,
    data: Data,
    sequence_length: Lengths,
    *,
    use_sequence_length: UseLengths = False,
    axis: TimeAxis = 0,
    out: Array,
) -> Array:
    """Reverses each sequence. Its padding stays at the end."""
    data = data.swapaxes(0, axis)
    lengths, steps = _checked(xp, sequence_length, data), xp.arange(len(data))[:, None]
    sources = xp.where(steps < lengths, lengths - 1 - steps, steps)
    return written(out, data[sources, xp.arange(len(lengths))].swapaxes(0, axis))


def _last_steps(xp: Any, lengths: Array | None, data: Array) -> tuple[Array, Array]:
    checked = _checked(xp, lengths, data)
    if not checked.all():
        raise OpregIndexError("an empty sequence has no last step")
    return checked - 1, xp.arange(len(checked))


def _last_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    return inputs, [inputs[0] and resized(inputs[0], params.axis)]


def _unlast_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    (_, like), outputs = shape_of_input(1)(params, inputs, outputs)
    return [like and resized(like, params.axis), like], outputs


@array_op(
    infer_shape=_with_lengths(_last_shape),
    infer_type=same_type_except(1),
    gradient=per_input(lambda f, grad: f.ops._sequence_last_backward(grad, *f.inputs, **f.params)),
)
def SequenceLast(
    xp: Any,
    data: Data,
    sequence_length: Lengths,
    *,
    use_sequence_length: UseLengths = False,
    axis: TimeAxis = 0,
) -> Array:
    """The last step of each sequence."""
    data = data.swapaxes(0, axis)
    return data[_last_steps(xp, sequence_length, data)]


@array_op(infer_shape=_with_lengths(_unlast_shape), infer_type=same_type_except(2), gradient=None)
def _sequence_last_backward(
    xp: Any,
    grad: Head,
    like: Like,
    sequence_length: Lengths,
    *,
    use_sequence_length: UseLengths = False,
    axis: TimeAxis = 0,
    out: Array,
) -> Array:
    """The gradient of SequenceLast."""
    by_time = out.swapaxes(0, axis)
    last = _last_steps(xp, sequence_length, by_time)
    out[...] = 0
    by_time[last] = grad
    return out
