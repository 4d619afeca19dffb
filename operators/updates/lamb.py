"""LAMB (You et al., 2020): Adam's direction, scaled to the norm of the whole weight.

A norm separates its two rules, so the ops that join them, or that hand a float32 direction
from one to the other, call the rules' plans instead of being rules themselves.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from operators.updates.adam import Mean, Variance
from operators.updates.formulas import denominator, track_moments, unbiased
from opreg import (
    Array,
    Bound,
    Decay,
    Epsilon,
    Input,
    Momentum,
    Op,
    Param,
    Rate,
    Rescale,
    StepCount,
    Tensor,
    array_op,
    get_op,
    on_every_device,
    register,
    update_op,
)
from opreg.core.dtypes import FLOAT32, widened
from opreg.core.inference import Shapes, Types, first_known, same_shape
from opreg.core.params import FROM_INPUT, Params
from opreg.device.context import activated, array_module
from opreg.kernel import clip, maximum, minimum, where
from opreg.runtime.compute import Runner, Step
from opreg.runtime.dispatch import plan_for
from opreg.storage import Dense, Storage, assign, converted

_WEIGHT_NORM, _DIRECTION_NORM = "The norm of the weight.", "The norm of the direction."
_DIRECTION = "The direction, from the first phase."
NormBound = Annotated[Bound, "Limits the norm of the weight, unless it is negative."]


@update_op
def lamb_update_phase1(
    weight: Annotated[Tensor, "The weight."],
    grad: Tensor,
    mean: Mean,
    var: Variance,
    *,
    beta1: Momentum = 0.9,
    beta2: Momentum = 0.999,
    epsilon: Epsilon = 1e-6,
    t: StepCount,
    bias_correction: Annotated[bool, "Corrects the averages for having begun at zero."] = True,
    wd: Decay,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
) -> Tensor:
    """Updates LAMB's averages, and returns the direction of its step rather than a weight.

    g = clip(rescale_grad*grad)
    mean = beta1*mean + (1 - beta1)*g
    var = beta2*var + (1 - beta2)*g*g
    output = mean/(1 - beta1**t)/(sqrt(var/(1 - beta2**t)) + epsilon) + wd*weight
    """
    track_moments(mean, var, clip(rescale_grad * grad, clip_gradient), beta1, beta2)
    first = unbiased(mean, beta1, t) if bias_correction else mean
    second = unbiased(var, beta2, t) if bias_correction else var
    return first / denominator(second, outer=epsilon) + wd * weight


@update_op
def lamb_update_phase2(
    weight: Tensor,
    g: Annotated[Tensor, _DIRECTION],
    *,
    r1: Annotated[float, _WEIGHT_NORM],
    r2: Annotated[float, _DIRECTION_NORM],
    lr: Rate,
    lower_bound: NormBound = -1.0,
    upper_bound: NormBound = -1.0,
) -> Tensor:
    """Takes LAMB's step. If either norm is zero, their ratio counts as 1.

    weight = weight - lr*minimum(maximum(r1, lower_bound), upper_bound)/r2*g
    """
    norm = where(lower_bound >= 0, maximum(r1, lower_bound), r1)
    norm = where(upper_bound >= 0, minimum(norm, upper_bound), norm)
    return weight - lr * where((norm == 0) | (r2 == 0), 1, norm / r2) * g


_PHASE1, _PHASE2 = get_op("lamb_update_phase1"), get_op("lamb_update_phase2")


def _plain_params(*ops: Op) -> tuple[Param, ...]:
    """The ops' parameters apart from the norms. They take numbers only."""
    params = (param for op in ops for param in op.params if param.name not in ("r1", "r2"))
    return tuple(dataclasses.replace(param, accepts_array=False) for param in params)


def _run(op: Op, inputs: Sequence[Storage], values: Mapping[str, Any], out: Any = None) -> Storage:
    """Runs a phase with those of the values that are its own. Norms follow its inputs."""
    own = {name: values.get(name, FROM_INPUT) for name in op.params_by_name}
    params = Params(own, op.runtime_params)
    plan = plan_for(op, params, [storage.spec for storage in inputs])
    return plan.run(params, inputs, None if out is None else [out])[0]


def _like(grad: Storage, weight: Storage) -> Storage:
    """The gradient in the weight's dtype."""
    spec, dtype = grad.spec, weight.spec.dtype
    if spec.dtype == dtype:
        return grad
    stype = "default" if isinstance(grad, Dense) else "row_sparse"
    return converted(grad, spec.but(dtype=dtype, stype=stype))


def _norm(storage: Storage) -> Storage:
    xp, values = array_module(storage.spec.ctx), storage.buffer()
    with activated(storage.spec.ctx):
        values = values.astype(widened(values.dtype), copy=False).reshape(-1)
        return Dense.adopt(xp.sqrt(xp.dot(values, values)).reshape(1))


class _BothPhases(Runner):
    in_place = ((0,),)
    description = "two kernels with norms between them"

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        (weight, grad, mean, var, *masters), (out,) = inputs, outputs
        source, target = (masters[0], masters[0]) if masters else (weight, out)

        def step() -> None:
            direction = _run(_PHASE1, [source, _like(grad, source), mean, var], params)
            # MXNet's fused op, and so its optimizer, measures the weight rather than its master.
            _run(_PHASE2, [source, direction, _norm(weight), _norm(direction)], params, target)
            if target is not out:
                assign(out, target)

        return step


lamb_update = register(
    dataclasses.replace(
        _PHASE1,
        name="lamb_update",
        doc="A whole step of LAMB: lamb_update_phase1, the two norms, then lamb_update_phase2.",
        inputs=(_PHASE2.inputs[0], *_PHASE1.inputs[1:]),
        params=_plain_params(_PHASE1, _PHASE2),
        compute=on_every_device(_BothPhases, _BothPhases),
    )
)


def _phase1_types(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    return [*[first_known(inputs[:2])] * 2, *[FLOAT32] * 3], [FLOAT32]


@array_op(
    inputs=(*_PHASE1.inputs, Input("weight32", "A float32 copy of the weight, read in its place.")),
    params=_plain_params(_PHASE1),
    infer_type=_phase1_types,
    on_storage=True,
    gradient=None,
)
def mp_lamb_update_phase1(
    xp: Any, weight: Array, grad: Array, mean: Array, var: Array, weight32: Array, **values: Any
) -> Storage:
    """lamb_update_phase1 for a 16-bit weight. The states and the direction are float32."""
    return _run(_PHASE1, [weight32, _like(grad, weight32), mean, var], values)


def _phase2_shapes(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    (shape, *_), outputs = same_shape(params, [*inputs[:2], inputs[4]], outputs)
    return [shape, shape, (1,), (1,), shape], outputs


def _phase2_types(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    dtype = first_known([inputs[0], *outputs])
    return [dtype, *[FLOAT32] * 4], [dtype]


@array_op(
    params=_plain_params(_PHASE2),
    infer_shape=_phase2_shapes,
    infer_type=_phase2_types,
    on_storage=True,
    gradient=None,
)
def mp_lamb_update_phase2(
    xp: Any,
    weight: Annotated[Array, _PHASE2.inputs[0].doc],
    g: Annotated[Array, _DIRECTION],
    r1: Annotated[Array, _WEIGHT_NORM],
    r2: Annotated[Array, _DIRECTION_NORM],
    weight32: Annotated[Array, Input(mutated=True), "A float32 copy of the weight."],
    **values: Any,
) -> Storage:
    """lamb_update_phase2 for a 16-bit weight, through its float32 copy."""
    return _run(_PHASE2, [weight32, g, r1, r2], values, weight32)
