"""Elementwise nonlinearities."""

from typing import Annotated, Any, Literal

from operators.tensor import unary
from operators.tensor.common import Element
from opreg import Tensor, elementwise_op, kernel, per_input
from opreg.core.gradient import Forward
from opreg.core.inference import same_float_type
from opreg.kernel import where


def _softrelu(x: Tensor) -> Tensor:
    return unary.relu(x) + kernel.log1p(kernel.exp(-abs(x)))


_ACTIVATIONS: dict[str, unary.Rule] = {
    "relu": unary.relu,
    "sigmoid": unary.sigmoid,
    "softrelu": _softrelu,
    "softsign": unary.softsign,
    "tanh": kernel.tanh,
}
_SLOPES: dict[str, unary.Slope] = {**unary.SLOPES, "softrelu": lambda f, g: g * f.data.sigmoid()}


@elementwise_op(
    infer_type=same_float_type,
    gradient=per_input(lambda forward, grad: _SLOPES[forward.act_type](forward, grad)),
)
def Activation(
    data: Element,
    *,
    act_type: Annotated[
        Literal["relu", "sigmoid", "softrelu", "softsign", "tanh"], "Which function."
    ],
) -> Tensor:
    """A nonlinearity. softrelu is log(1 + exp(x)); the others are also ops of their own."""
    return _ACTIVATIONS[act_type](data)


def _hard_sigmoid_gradient(forward: Forward, grad: Any) -> Any:
    return grad * ((forward.output > 0) * (forward.output < 1) * forward.alpha)


@elementwise_op(infer_type=same_float_type, gradient=per_input(_hard_sigmoid_gradient))
def hard_sigmoid(
    data: Element,
    *,
    alpha: Annotated[float, "The slope."] = 0.2,
    beta: Annotated[float, "The value at 0."] = 0.5,
) -> Tensor:
    """alpha * x + beta, limited to [0, 1]."""
    line = alpha * data + beta
    return where(line > 1, 1, unary.relu(line))
