"""Losses. An Output op gives predictions, and makes its own gradient from them and the label."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from operators.layers.softmax import log_probabilities, planned_probabilities
from operators.tensor import unary
from operators.tensor.common import (
    Data,
    Element,
    stays_sparse,
    wide,
    written,
)
from opreg import Array, Tensor, array_op, elementwise_op, kernel, parsers, per_input
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import (
    InferShape,
    PartialShape,
    Shape,
    Shapes,
    Types,
    common_shape,
    describe,
    is_known,
    same_float_type,
    same_type_except,
    size_of,
)
from opreg.core.params import Params
from opreg.rules.arrays import planned_op
from opreg.rules.sweep import fill
from opreg.runtime.planned import Preparer, Slot
from opreg.storage import Dense, checked_indices

GradScale = Annotated[float, "Multiplies the gradient."]
Prediction = Annotated[Array, "The output of the forward op."]
Classes = Annotated[Array, "Each sample's class or, in the shape of data, its probabilities."]
IgnoreLabel = Annotated[float, "The label of samples that do not count."]
MultiOutput = Annotated[bool, "The classes lie along axis 1, with a sample at each position."]
UseIgnore = Annotated[bool, "Give no gradient to samples with ignore_label."]
PreserveShape = Annotated[bool, "The classes lie along the last axis, not along all but the first."]
Normalization = Annotated[
    Literal["null", "batch", "valid"],
    "Divide the gradient by nothing, by the batch size, or by the number of samples that count.",
]
Smoothing = Annotated[
    float,
    parsers.Float(0, 1),
    "The share of the label spread over other classes.",
]


def _labelled(usual: Callable[[Params, PartialShape], PartialShape]) -> InferShape:
    """The rule that a label has its usual shape, the data's, or any with the usual size."""

    def infer(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
        data, label = common_shape([inputs[0], outputs[0]]), inputs[1]
        if data is None:
            return inputs, outputs
        wanted = usual(params, data)
        if label is None or (len(label) == len(wanted) and not is_known(label)):
            return [data, wanted], [data]
        fits = label == data or (size_of(label) == size_of(wanted) and label[:1] == wanted[:1])
        if is_known(data) and is_known(label) and not fits:
            raise OpregValueError(f"label has shape {label}, but data {data} needs {wanted}")
        return [data, label], [data]

    return infer


_regression_shapes = _labelled(lambda params, data: data[:1] if data[1:] == (1,) else data)


def _regression(name: str, doc: str, rule: unary.Rule, absolute: bool = False) -> None:
    def gradient(forward: Forward, grad: Any) -> Any:
        return forward.ops._regression_backward(
            forward.output, forward.label, grad_scale=forward.grad_scale, absolute=absolute
        )

    @elementwise_op(
        name,
        doc=f"{doc} The gradient ignores the head, and is divided by the outputs per sample.",
        infer_shape=_regression_shapes,
        infer_type=same_float_type,
        gradient=per_input(gradient),
    )
    def function(
        data: Element, label: Annotated[Tensor, "The targets."], *, grad_scale: GradScale = 1.0
    ) -> Tensor:
        return rule(data)


_regression("LinearRegressionOutput", "data, trained on half the squared error.", lambda x: x)
_regression("MAERegressionOutput", "data, trained on the absolute error.", lambda x: x, True)
_regression("LogisticRegressionOutput", "sigmoid(data), trained on cross-entropy.", unary.sigmoid)


def _miss(output: Tensor, label: Tensor, scale: Tensor) -> Tensor:
    return (output - label) * scale


def _sign_of_miss(output: Tensor, label: Tensor, scale: Tensor) -> Tensor:
    return kernel.where(output > label, scale, -scale)


@array_op(infer_shape=_regression_shapes, gradient=None, on_storage=True)
def _regression_backward(
    xp: Any,
    output: Prediction,
    label: Annotated[Dense, "The targets."],
    *,
    grad_scale: GradScale = 1.0,
    absolute: Annotated[
        bool, "Use the sign of the error, with -1 for none, as MXNet does."
    ] = False,
    out: Dense,
) -> Dense:
    """The gradient of a regression Output op."""
    scale = grad_scale / max(out.spec.width, 1)
    return fill(out, _sign_of_miss if absolute else _miss, [output, label], [scale])


def _class_label_shape(params: Params, data: PartialShape) -> PartialShape:
    if len(data) < 2:
        raise OpregValueError(f"data needs axes for samples and classes, not {describe(data)}")
    if params.multi_output:
        return data[0], size_of(data[2:])
    return data[:-1] if params.preserve_shape else data[:1]


def _label_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    """A label may have any dtype, and has that of data unless told."""
    (data, _), outputs = same_type_except(1, floats=True)(params, inputs, outputs)
    return [data, data if inputs[1] is None else inputs[1]], outputs


def _by_class(shape: Shape, multi_output: bool, preserve_shape: bool) -> Shape:
    """The numbers of samples, of classes and of positions."""
    if multi_output:
        return (*shape[:2], math.prod(shape[2:]))
    if preserve_shape:
        return math.prod(shape[:-1]), shape[-1], 1
    return shape[0], math.prod(shape[1:]), 1


def _softmax_output_gradient(forward: Forward, grad: Any) -> Any:
    options = {name: value for name, value in forward.params.items() if name != "out_grad"}
    own = forward.ops._softmax_output_backward(forward.output, forward.label, **options)
    return own * grad if forward.out_grad else own


_CLASSIFYING: dict[str, Any] = {
    "infer_shape": _labelled(_class_label_shape),
    "infer_type": _label_type,
}


@planned_op(aliases=("Softmax",), gradient=per_input(_softmax_output_gradient), **_CLASSIFYING)
def SoftmaxOutput(
    xp: Any,
    data: Data,
    label: Classes,
    *,
    grad_scale: GradScale = 1.0,
    ignore_label: IgnoreLabel = -1.0,
    multi_output: MultiOutput = False,
    use_ignore: UseIgnore = False,
    preserve_shape: PreserveShape = False,
    normalization: Normalization = "null",
    out_grad: Annotated[bool, "Multiply the gradient by the head, rather than ignore it."] = False,
    smooth_alpha: Smoothing = 0.0,
    out: Slot,
) -> Preparer:
    """The softmax, trained on cross-entropy. In training, a label that is no class is an error."""
    return planned_probabilities(
        data, _by_class(data.spec.shape, multi_output, preserve_shape), out
    )


@array_op(gradient=None, **_CLASSIFYING)
def _softmax_output_backward(
    xp: Any,
    output: Prediction,
    label: Classes,
    *,
    grad_scale: GradScale = 1.0,
    ignore_label: IgnoreLabel = -1.0,
    multi_output: MultiOutput = False,
    use_ignore: UseIgnore = False,
    preserve_shape: PreserveShape = False,
    normalization: Normalization = "null",
    smooth_alpha: Smoothing = 0.0,
    out: Array,
) -> Array:
    """The gradient of SoftmaxOutput."""
    predicted = wide(output.reshape(_by_class(output.shape, multi_output, preserve_shape)))
    samples, classes, positions = predicted.shape
    others = smooth_alpha / max(classes - 1, 1)
    grad, share = predicted - others, 1 - smooth_alpha - others
    if label.shape == output.shape:
        if use_ignore:
            raise OpregValueError("use_ignore needs classes as labels, not probabilities")
        grad -= share * wide(label).reshape(grad.shape)
        # As in MXNet, "null" divides by the positions only where the labels are classes.
        divisor = 1 if normalization == "null" else samples * positions
        return written(out, grad * (grad_scale / max(divisor, 1)))

    label = wide(label).reshape(samples, positions)
    counts = label != ignore_label
    ids = checked_indices(xp.where(counts, label, 0) if use_ignore else label, classes, "label")
    if positions == 1:  # One index array costs far less than three.
        grad.reshape(-1)[ids + xp.arange(samples) * classes] -= share
    else:
        grad[xp.arange(samples)[:, None], ids.reshape(label.shape), xp.arange(positions)] -= share
    if use_ignore:
        grad = xp.where(counts[:, None], grad, 0)
    divisor = positions * (samples if normalization == "batch" else 1)
    grad *= grad_scale / max(int(counts.sum()) if normalization == "valid" else divisor, 1)
    return written(out, grad)


def _entropy_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    samples = next((shape[0] for shape in inputs if shape and shape[0] is not None), None)
    return [(samples, None), (samples,)], [(1,)]


def _entropy_gradient(forward: Forward, grad: Any) -> Any:
    ops = forward.ops
    return ops.broadcast_mul(
        ops._softmax_output_backward(forward.data.softmax(), forward.label), grad
    )


@array_op(infer_shape=_entropy_shape, infer_type=_label_type, gradient=per_input(_entropy_gradient))
def softmax_cross_entropy(
    xp: Any,
    data: Annotated[Array, "One row of scores for each sample."],
    label: Annotated[Array, "Each sample's class."],
    *,
    out: Array,
) -> Array:
    """The sum over samples of -log(p), where p, at least 1e-8, is the softmax at the label."""
    ids = checked_indices(label, data.shape[1], "label")
    logs = log_probabilities(data, 1)[xp.arange(len(ids)), ids]
    return written(out, -xp.maximum(logs, math.log(1e-8)).sum())


@elementwise_op(infer_type=same_float_type)
def smooth_l1(data: Element, *, scalar: Annotated[float, "The sharpness, s."] = 1.0) -> Tensor:
    """(s*x)**2 / 2 where abs(x) < 1 / s**2, and abs(x) - 0.5 / s**2 elsewhere."""
    bend = 1 / (scalar * scalar)
    return kernel.where(abs(data) > bend, abs(data) - 0.5 * bend, 0.5 * (scalar * data) ** 2)


@elementwise_op(
    outputs=("loss",),
    infer_storage=stays_sparse,
    gradient=per_input(lambda forward, grad: forward.data.ones_like()),
)
def make_loss(data: Element) -> Tensor:
    """Marks data as a loss: its gradient is 1, whatever the head."""
    return data


Threshold = Annotated[float, "With normalization valid, only elements above this count."]


def _make_loss_gradient(forward: Forward, grad: Any) -> Any:
    return forward.ops._make_loss_backward(forward.data, **forward.params)


@elementwise_op(infer_type=same_float_type, gradient=per_input(_make_loss_gradient))
def MakeLoss(
    data: Element,
    *,
    grad_scale: GradScale = 1.0,
    valid_thresh: Threshold = 0.0,
    normalization: Normalization = "null",
) -> Tensor:
    """Marks data as a loss: its gradient is a constant, whatever the head."""
    return data


@array_op(gradient=None)
def _make_loss_backward(
    xp: Any,
    data: Data,
    *,
    grad_scale: GradScale = 1.0,
    valid_thresh: Threshold = 0.0,
    normalization: Normalization = "null",
    out: Array,
) -> Array:
    """The gradient of MakeLoss."""
    divisor = math.prod(data.shape[:1]) if normalization == "batch" else 1
    if normalization == "valid":
        divisor = int((wide(data) > valid_thresh).sum())
    out[...] = grad_scale / max(divisor, 1)
    return out
