"""The softmax and its relatives."""

import array
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from operators.tensor.common import Axis, Data, axis_in, resized
from opreg import Array, Input, Tensor, array_op, per_input
from opreg.core.dtypes import DType
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import Shape, Shapes, Types, common_shape, same_type_except
from opreg.core.params import Params
from opreg.kernel import exp, log, row_max, row_sum, where
from opreg.kernel.program import scalar
from opreg.rules.along import along
from opreg.rules.elementwise_runners import ElementwiseRunner
from opreg.rules.sweep import Formula, planned_fill
from opreg.runtime.compute import Call, Runner, Step, array_compute, on_every_device
from opreg.runtime.planned import Preparer, Slot, when_run


def _shifted(scores: Tensor) -> Tensor:
    """The largest of each row is 0, so that exp cannot overflow."""
    return scores - row_max(scores)


def _softmax(scores: Tensor) -> Tensor:
    powers = exp(_shifted(scores))
    return powers * (1 / row_sum(powers))


def _log_softmax(scores: Tensor) -> Tensor:
    return _shifted(scores) - log(row_sum(exp(_shifted(scores))))


def _softmax_within(scores: Tensor, place: Tensor, length: Tensor, scale: Tensor) -> Tensor:
    return where(place < length, _softmax(where(place < length, scale * scores, -math.inf)), 0)


def probabilities(scores: Array, axis: int, out: Array) -> Array:
    """Fills out, which has as many elements, with the softmax."""
    along(axis, _softmax, [scores], out=out.reshape(scores.shape))
    return out


def planned_probabilities(scores: Slot, shape: Shape, out: Slot) -> Preparer:
    """The softmax along the middle axis, for scores that are seen with a shape of three sizes."""
    if shape[2] == 1:
        return planned_fill(out, _softmax, [scores], (), [shape[:2]], shape[:2])
    return when_run(
        lambda own: probabilities(own[scores.at].array.reshape(shape), 1, own[out.at].array),
        out.spec.ctx,
    )


def log_probabilities(scores: Array, axis: int) -> Array:
    """The logarithm of the softmax, in a wide type."""
    return along(axis, _log_softmax, [scores])[0]


def _through_softmax(ops: Any, output: Any, grad: Any, axis: int) -> Any:
    return output * ops.broadcast_sub(grad, (grad * output).sum(axis=axis, keepdims=True))


def _through_log_softmax(ops: Any, output: Any, grad: Any, axis: int) -> Any:
    return grad - ops.broadcast_mul(output.exp(), grad.sum(axis=axis, keepdims=True))


def _infer_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    shape = common_shape([inputs[0], outputs[0]])
    length = None if shape is None else resized(shape, params.axis) or (1,)
    return [shape, length][: len(inputs)], [shape]


def _infer_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    if params.dtype is None:
        return same_type_except(1, floats=True)(params, inputs, outputs)
    return inputs, same_type_except(floats=True)(params, [], [params.dtype])[1]


def _check(params: Params) -> None:
    if params.temperature == 0:
        raise OpregValueError("temperature must not be 0")


class _AlongLastAxis(ElementwiseRunner):
    """The usual call is a bare launch, which a graph can pack with its others."""

    def __init__(self, call: Call, rule: Callable[[Tensor, Tensor], Tensor], scale: float) -> None:
        shape = call.inputs[0].shape
        super().__init__(call, Formula(lambda x: rule(x[0], scalar(0)), [shape], shape))
        self.scalars = array.array("d", [scale])

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        return self.sweep.launch(self.executable, (*inputs, *outputs), self.scalars)


def _softmax_op(
    name: str,
    doc: str,
    rule: Callable[[Tensor], Tensor],
    through: Callable[..., Any],
    sign: int = 1,
) -> None:
    def softmax(scores: Tensor, scale: Tensor) -> Tensor:
        return rule(scale * scores)

    def gradient(forward: Forward, grad: Any) -> Any:
        grad = through(forward.ops, forward.output, grad, forward.axis)
        scale = sign / (forward.temperature or 1)
        grad = grad if scale == 1 else grad * scale
        return grad if forward.dtype is None else forward.ops._cast_like(grad, forward.data)

    def check(params: Params) -> None:
        _check(params)
        if params.use_length and name != "softmax":
            raise OpregValueError("use_length is for softmax only")

    def compute(call: Call) -> Runner:
        (data, *length), params = call.inputs, call.params
        last = axis_in(params.axis, len(data.shape)) == len(data.shape) - 1
        if last and not length and data is call.outputs[0]:
            return _AlongLastAxis(call, softmax, sign / (params.temperature or 1))
        return array_compute(op, widen=False)(call)

    @array_op(
        name,
        compute=on_every_device(compute),
        doc=doc,
        infer_shape=_infer_shape,
        infer_type=_infer_type,
        check=check,
        gradient=per_input(gradient),
    )
    def op(
        xp: Any,
        data: Data,
        length: Annotated[Array, Input(when=lambda p: p.use_length), "How many scores count."],
        *,
        axis: Axis = -1,
        temperature: Annotated[float | None, "Divides the scores first."] = None,
        dtype: Annotated[DType | None, "The type of the result; by default that of data."] = None,
        use_length: Annotated[bool, "For softmax: give 0 to the scores beyond length."] = False,
        out: Array,
    ) -> Array:
        axis, scale = axis_in(axis, data.ndim), [sign / (temperature or 1)]
        if length is None and scale == [1]:
            return along(axis, rule, [data], out=out)[0]
        if length is None:
            return along(axis, softmax, [data], scale, out=out)[0]
        places = xp.arange(data.shape[axis]).reshape(resized((1,) * data.ndim, axis, -1))
        arrays = data, places, length.reshape(resized(data.shape, axis, 1))
        return along(axis, _softmax_within, arrays, scale, out=out)[0]


_softmax_op("softmax", "exp(x) over its sum along an axis.", _softmax, _through_softmax)
_softmax_op("softmin", "The softmax of -x.", _softmax, _through_softmax, sign=-1)
_softmax_op("log_softmax", "The logarithm of the softmax.", _log_softmax, _through_log_softmax)


_ACTIVATION_AXES = {"instance": -1, "channel": 1}


def _activation_gradient(forward: Forward, grad: Any) -> Any:
    return _through_softmax(forward.ops, forward.output, grad, _ACTIVATION_AXES[forward.mode])


@array_op(infer_type=same_type_except(floats=True), gradient=per_input(_activation_gradient))
def SoftmaxActivation(
    xp: Any,
    data: Data,
    *,
    mode: Annotated[
        Literal["instance", "channel"], "Along the last axis, as in MXNet, or along axis 1."
    ] = "instance",
    out: Array,
) -> Array:
    """The softmax, as older graphs spell it."""
    return probabilities(data, axis_in(_ACTIVATION_AXES[mode], data.ndim), out)
