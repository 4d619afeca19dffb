"""MXNet's variants of SGD: for large batches, for stale gradients, and for sampling."""

from typing import Annotated, Any

from operators.tensor.common import fixed_type, written
from operators.tensor.precision import counted
from operators.tensor.sums import totals
from operators.updates.formulas import momentum_step
from operators.updates.sgd import sgd_mom_update, sgd_update
from opreg import (
    Bound,
    Decay,
    Epsilon,
    Input,
    Momentum,
    Rate,
    Rescale,
    State,
    Tensor,
    array_op,
    elementwise_op,
)
from opreg.core.dtypes import FLOAT32
from opreg.kernel import clip, maximum, minimum, norm, sqrt, tensor_sum, where
from opreg.kernel.tracer import Value
from opreg.rules.layouts import Initial, Layout, Width
from opreg.rules.update import update_rule
from opreg.storage import Dense, Storage

Trust = Annotated[float, "The length of a step at a rate of 1, as a share of the weight's."]


def _trust(size: Value, slope: Value, eta: Value, wd: Value, eps: Value) -> Tensor:
    """LARS's factor on the rate (You et al., 2017), from the norms of a weight and its gradient."""
    return where((size == 0) | (slope == 0), 1, eta * size / (slope + wd * size + eps))


def _descend(
    weight: Tensor, grad: Tensor, mom: State | None, momentum: float, **rest: Any
) -> Tensor:
    if mom is None:
        return sgd_update(weight, grad, **rest)
    return sgd_mom_update(weight, grad, mom, momentum=momentum, **rest)


@update_rule(lazy_rows=True)
def lars_update(
    weight: Tensor,
    grad: Tensor,
    mom: State | None,
    *,
    lr: Rate,
    momentum: Annotated[float, "It may exceed 1 for a step, where the rate has risen."],
    wd: Decay,
    rescale_grad: Rescale,
    clip_gradient: Bound,
    eta: Trust,
    eps: Epsilon,
    adapts: Annotated[bool, "If false, this is plain SGD."] = True,
    weight_norm: Annotated[float | None, "For a lazy update, which sees only some rows."] = None,
) -> Tensor:
    """SGD at the rate lr*eta*|weight|/(|rescale_grad*grad| + wd*|weight| + eps)."""
    size = norm(weight) if weight_norm is None else weight_norm
    rate = lr * _trust(size, abs(rescale_grad) * norm(grad), eta, wd, eps) if adapts else lr
    rest = {"wd": wd, "rescale_grad": rescale_grad, "clip_gradient": clip_gradient}
    return _descend(weight, grad, mom, momentum, lr=rate, **rest)


@update_rule(lazy_rows=True)
def lbsgd_update(
    weight: Tensor,
    grad: Tensor,
    mom: State | None,
    total: Annotated[State | None, "The sum of the gradients since the last step."],
    *,
    lr: Rate,
    momentum: Momentum,
    wd: Decay,
    rescale_grad: Rescale,
    clip_gradient: Bound,
    batch_scale: Annotated[int, "How many gradients make a step."],
    due: Annotated[bool, "This gradient is the last of them."],
    adapts: Annotated[bool, "Scale the rate by the ratio of the norms, within [0.01, 100]."],
    weight_norm: Annotated[float | None, "For a lazy update, which sees only some rows."] = None,
) -> Tensor:
    """SGD on the mean of several gradients."""
    if total is not None:
        grad = total + grad
        total[...] = 0 if due else grad
    if not due:
        if mom is not None:
            mom[...] = mom
        return weight
    grad, rate = grad / batch_scale, lr
    if adapts:
        size = tensor_sum(weight * weight) if weight_norm is None else weight_norm * weight_norm
        ratio = sqrt(size / (tensor_sum(grad * grad) + wd * size + 1e-18))
        rate = lr * minimum(maximum(ratio, 0.01), 100)  # type: ignore[assignment]
    rest = {"wd": wd, "rescale_grad": rescale_grad, "clip_gradient": clip_gradient}
    return _descend(weight, grad, mom, momentum, lr=rate, **rest)


@update_rule()
def dcasgd_update(
    weight: Tensor,
    grad: Tensor,
    mom: State | None,
    previous: Annotated[State, Initial("weight"), "The weight before the last step."],
    *,
    lr: Rate,
    momentum: Momentum,
    lamda: Annotated[float, "The strength of the compensation."],
    wd: Decay,
    rescale_grad: Rescale,
    clip_gradient: Bound,
) -> Tensor:
    """SGD that corrects a stale gradient by its square, as a Hessian (Zheng et al., 2017)."""
    grad = clip(rescale_grad * grad, clip_gradient)
    push = -lr * (grad + wd * weight + lamda * grad * grad * (weight - previous))
    previous[...] = weight
    return weight + (push if mom is None else momentum_step(mom, push, momentum))


@update_rule()
def sgld_update(
    weight: Tensor,
    grad: Tensor,
    noise: Annotated[Tensor, Layout(dtype=Width.WIDE), "Standard normal values."],
    *,
    lr: Rate,
    wd: Decay,
    rescale_grad: Rescale,
    clip_gradient: Bound,
) -> Tensor:
    """Half a step of SGD, and noise whose variance is the rate (Welling and Teh, 2011)."""
    rest = {"wd": wd, "rescale_grad": rescale_grad, "clip_gradient": clip_gradient}
    return sgd_update(weight, grad, lr=lr / 2, **rest) + sqrt(lr) * noise


@elementwise_op(gradient=None)
def multi_lars(
    lrs: Annotated[Tensor, "The rate of each weight."],
    weights_sum_sq: Annotated[Tensor, "multi_sum_sq of the weights."],
    grads_sum_sq: Annotated[Tensor, "multi_sum_sq of their gradients."],
    wds: Annotated[Tensor, "The decay of each weight."],
    *,
    eta: Trust,
    eps: Epsilon,
    rescale_grad: Rescale = 1.0,
) -> Tensor:
    """LARS's rates: lr*eta*|w|/(rescale_grad*|g| + wd*|w| + eps), or lr where a norm is 0."""
    return lrs * _trust(sqrt(weights_sum_sq), rescale_grad * sqrt(grads_sum_sq), eta, wds, eps)


@array_op(
    **counted("num_arrays", Input("data", "Any arrays.")),
    infer_shape=lambda params, inputs, outputs: (inputs, [(len(inputs),)]),
    infer_type=fixed_type(FLOAT32),
    infer_storage=lambda params, stypes: ["default"],
    gradient=None,
    on_storage=True,
)
def multi_sum_sq(xp: Any, *data: Storage, out: Dense) -> Dense:
    """The sum of each array's squares, as one float32 vector."""
    sums = [totals(xp, each, range(len(each.spec.shape)), xp.square) for each in data]
    written(out.array, xp.stack([xp.asarray(each, FLOAT32) for each in sums]))
    return out
