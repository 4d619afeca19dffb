"""Ops that adjust a learning rate. None of them makes the host wait for a GPU."""

from typing import Annotated, Any

from operators.updates.formulas import bias_correction
from opreg import Array, Input, Momentum, Tensor, array_op, parsers, update_op
from opreg.core.dtypes import FLOAT32, INT64
from opreg.core.errors import OpregValueError
from opreg.core.inference import InferShape, InferType, PartialShape, Shapes, common_shape
from opreg.core.params import Params
from opreg.kernel import minimum, norm, where
from opreg.kernel.expression import Axes
from opreg.rules.layouts import Layout

_SINGLE = Layout(axes=Axes.TENSOR, dtype=FLOAT32)
Iteration = Annotated[Array, Input(on_cpu=True), "The int64 iteration counter, on the CPU."]
RateArray = Annotated[Array, "The rate, as one float32."]


def one_element(shape: PartialShape | None) -> tuple[int, ...]:
    """The shape of one element, at the rank of a partly known shape."""
    return (1,) if shape is None else (1,) * len(shape)


def _single_after(tensors: int) -> InferShape:
    """The rule that the first inputs share a shape, and all else has one element."""

    def infer(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
        shared = [common_shape(inputs[:tensors])] * tensors
        return [*shared, *map(one_element, inputs[tensors:])], [(1,)]

    return infer


def _rate_and(other: Any) -> InferType:
    return lambda params, inputs, outputs: ([FLOAT32, other], [FLOAT32])


@array_op(infer_shape=_single_after(0), infer_type=_rate_and(None), gradient=None)
def _scale_rate(
    xp: Any, lr: RateArray, factor: Annotated[Array, "One number."], *, out: Array
) -> Array:
    """Multiplies a rate by a number that is on the same device."""
    return xp.multiply(lr.reshape(1), factor.reshape(1).astype(FLOAT32, copy=False), out=out)


@array_op(infer_shape=_single_after(0), infer_type=_rate_and(None), gradient=None)
def _scale_rate_from_cpu(
    xp: Any,
    lr: RateArray,
    factor: Annotated[Array, Input(on_cpu=True), "One number, on the CPU."],
    *,
    out: Array,
) -> Array:
    """Multiplies a rate by a number that is on the CPU."""
    return xp.multiply(lr.reshape(1), float(factor.item()), out=out)


def _check_beta1(params: Params) -> None:
    if params.beta1 == 1:
        raise OpregValueError("beta1 must be less than 1")


@array_op(
    infer_shape=_single_after(0), infer_type=_rate_and(INT64), check=_check_beta1, gradient=None
)
def _adam_rate(
    xp: Any, lr: RateArray, iteration: Iteration, *, beta1: Momentum, beta2: Momentum, out: Array
) -> Array:
    """Folds Adam's bias correction into a rate. As in Caffe2, the step is iteration + 1."""
    step = iteration.item() + 1
    if step < 1:
        raise OpregValueError(f"the iteration cannot be negative, and is {step - 1}")
    return xp.multiply(lr.reshape(1), bias_correction(beta1, beta2, step), out=out)


@update_op
def _lars_factor(
    weight: Annotated[Tensor, "The weight."],
    grad: Tensor,
    wd: Annotated[Tensor, _SINGLE, "The weight decay."],
    trust: Annotated[Tensor, _SINGLE, "The trust coefficient."],
    lr_max: Annotated[Tensor, _SINGLE, "The largest factor."],
    *,
    offset: Annotated[float, parsers.Float(0, finite=True), "Is added to the divisor."] = 0.5,
) -> Annotated[Tensor, _SINGLE]:
    """LARS's factor on the rate: min(trust/(norm(grad)/norm(weight) + wd + offset), lr_max).

    It is 1 in place of that quotient where the weight is all zero, or the divisor is.
    """
    divisor = norm(grad) / norm(weight) + wd + offset
    return minimum(where((norm(weight) == 0) | (divisor == 0), 1, trust / divisor), lr_max)
