"""Batch normalization. With fixed statistics it is one pass of the row driver."""

import array
import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any

from operators.layers.standardizing import (
    Beta,
    Gamma,
    ShowStatistics,
    blocked,
    centre,
    channel_count,
    per_channel,
    statistics_heads,
)
from operators.layers.windows import CudnnOff
from opreg import Array, Epsilon, Input, Momentum, Op, Param, Tensor, kernel, parsers, register
from opreg.core.dtypes import DType, widened
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import Shapes, Types, common_shape, same_float_type
from opreg.core.params import Params
from opreg.device.context import activated, array_module
from opreg.kernel.backends import executable_for
from opreg.kernel.expression import Level
from opreg.kernel.program import Kernel, Launch, Operand, Reach, load, scalar
from opreg.rules.schema import schema_of
from opreg.runtime.compute import Call, Runner, Step, array_compute, on_every_device
from opreg.storage import Dense

_OVER = (0, 2)
_RECTIFIED, _SYNCHRONIZED = "_contrib_BatchNormWithReLU", "_contrib_SyncBatchNorm"
_MIN_WIDTH = 4  # With shorter rows, the list of their channels rivals the data in size.

Calibration = Annotated[float | None, "Noted for quantized inference; floats do not use it."]


def batch_norm(
    xp: Any,
    data: Annotated[Array, "A batch."],
    gamma: Gamma,
    beta: Beta,
    moving_mean: Annotated[
        Array, Input(mutated=True, init='["zero", {}]'), "The moving average of the mean."
    ],
    moving_var: Annotated[
        Array, Input(mutated=True, init='["one", {}]'), "That of the biased variance."
    ],
    *,
    eps: Epsilon = 1e-3,
    momentum: Momentum = 0.9,
    fix_gamma: Annotated[bool, "Use ones in place of gamma."] = True,
    use_global_stats: Annotated[bool, "Use the moving statistics in training too."] = False,
    output_mean_var: ShowStatistics = False,
    axis: Annotated[int, "The axis of the channels."] = 1,
    cudnn_off: CudnnOff = False,
    min_calib_range: Calibration = None,
    max_calib_range: Calibration = None,
    is_train: Annotated[bool, "Use the batch's own statistics."] = False,
) -> tuple[Array, Array, Array]:
    """Gives each channel the mean beta and the standard deviation gamma.

    Training uses the batch's statistics and moves the averages; inference uses the averages.
    As in MXNet, the output `var` is 1 / sqrt(variance + eps), and 16-bit data has float32 vectors.
    """
    block = blocked(data, axis)
    if is_train and not use_global_stats and data.size:
        block, mean, variance = centre(block, _OVER)
        for moving, value in ((moving_mean, mean), (moving_var, variance)):
            moving[...] = momentum * moving + (1 - momentum) * value.ravel()
    else:
        mean, variance = per_channel(moving_mean), per_channel(moving_var)
        block = block - mean
    factor = 1 / xp.sqrt(variance + eps)
    block *= factor if fix_gamma else factor * per_channel(gamma)
    block += per_channel(beta)
    return block.reshape(data.shape), mean.ravel(), factor.ravel()


@functools.wraps(batch_norm)
def _rectified(xp: Any, *arrays: Array, **params: Any) -> tuple[Array, Array, Array]:
    out, mean, factor = batch_norm(xp, *arrays, **params)
    return xp.maximum(out, 0, out=out), mean, factor


@functools.wraps(batch_norm)
def _synchronized(xp: Any, *arrays: Array, **params: Any) -> tuple[Array, Array, Array]:
    out, mean, factor = batch_norm(xp, *arrays, **params)
    if not params["output_mean_var"]:
        return out, mean, factor
    if params["use_global_stats"] or not params["is_train"] or not out.size:
        return out, mean, arrays[-1]
    return out, mean, centre(blocked(arrays[0], params["axis"]), _OVER)[2].ravel()


@functools.cache
def inference_kernels(dtype: DType, fix_gamma: bool, rectify: bool) -> tuple[Kernel, Kernel]:
    """One kernel on the inputs and the output, and one on the statistics and their outputs."""
    real = widened(dtype)
    operands = (Operand(dtype), *[Operand(real, Level.ROW, Reach.INDEXED)] * 4, Operand(dtype))
    data, gamma, beta, mean, variance = (Tensor(load(n, operands[n])) for n in range(5))
    scale = (1 if fix_gamma else gamma) / kernel.sqrt(variance + scalar(0))
    out = (data - mean) * scale + beta
    if rectify:
        out = kernel.where(out < 0, 0, out)
    vector = Operand(real)
    factor = 1 / kernel.sqrt(Tensor(load(1, vector)) + scalar(0))
    return (
        Kernel("batch_norm", operands, ((5, out.expression),), real),
        Kernel("statistics", (vector,) * 4, ((2, load(0, vector)), (3, factor.expression)), real),
    )


class _FixedStatistics(Runner):
    """Each row is one channel of one item, and reads the channel's present values."""

    in_place = ((0,),)

    def __init__(self, call: Call, width: int) -> None:
        super().__init__(call)
        data, self.channels, self.width = call.inputs[0], call.inputs[1].size, width
        kernels = inference_kernels(data.dtype, call.params.fix_gamma, call.op.name == _RECTIFIED)
        self.rows, self.statistics = (executable_for(each, call.ctx) for each in kernels)
        self.description = f"{self.rows.backend} kernel"

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        eps, count = array.array("d", [params.eps]), inputs[0].spec.size // self.width
        with activated(self.call.ctx):  # Plans are kept by the thousand, so they hold no array.
            rows = array_module(self.call.ctx).arange(count, dtype="int64")
            indexes = [Dense.adopt(rows % self.channels)] * 4
        normalize = Launch(self.rows, (*inputs, outputs[0]), eps, count, self.width, indexes)
        note = Launch(self.statistics, (*inputs[3:], *outputs[1:]), eps, self.channels)

        def step() -> None:
            normalize()
            note()

        return step


def _compute(call: Call) -> Runner:
    params, data = call.params, call.inputs[0]
    width = math.prod(data.shape[params.axis % len(data.shape) + 1 :])
    fixed = (params.use_global_stats or not params.is_train) and data.size and width >= _MIN_WIDTH
    if fixed and not (call.op.name == _SYNCHRONIZED and params.output_mean_var):
        return _FixedStatistics(call, width)
    variants = {_RECTIFIED: _rectified, _SYNCHRONIZED: _synchronized}
    return array_compute(variants.get(call.op.name, batch_norm), widen=False)(call)


def _infer_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    data = common_shape([inputs[0], outputs[0]])
    vector = (None if data is None else channel_count(data, params.axis),)
    return [data, *[vector] * 4], [data, vector, vector]


def _infer_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    (data,), _ = same_float_type(params, inputs[:1], outputs[:1])
    vector = None if data is None else widened(data)
    return [data, *[vector] * 4], [data, vector, vector]


def _gradient(forward: Forward, grad: Any, *heads: Any) -> list[Any]:
    ops, fixed, factor = forward.ops, forward.fix_gamma, forward.output_at(2)
    if forward.output_mean_var and "ndev" in forward.params:  # SyncBatchNorm gave the variance.
        factor = (factor + forward.eps).rsqrt()
        heads = heads[0], -2 * heads[1] / factor**3
    data, gamma, beta = ops._backward_normalization(
        grad,
        forward.data,
        ops.ones_like(forward.gamma) if fixed else forward.gamma,
        forward.output_at(1),
        factor,
        axis=forward.axis,
        over=_OVER,
        frozen=forward.use_global_stats,
        frozen_for_inference=True,
        is_train=forward.is_train,
        **(statistics_heads(*heads) if heads else {}),
    )
    return [data, None if fixed else gamma, beta, None, None]


def _declare(name: str, *extra: Param, **fields: Any) -> None:
    schema = schema_of(batch_norm, skip=1)
    common: dict[str, Any] = {"doc": schema.doc, "gradient": _gradient}
    op = Op(
        name=name,
        inputs=schema.inputs,
        params=(*schema.params, *extra),
        outputs=("output", "mean", "var"),
        visible_outputs=lambda params: 3 if params.output_mean_var else 1,
        infer_shape=_infer_shape,
        infer_type=_infer_type,
        compute=on_every_device(_compute),
        **common | fields,
    )
    register(op)


def _check_v1(params: Params) -> None:
    if params.output_mean_var:
        raise OpregValueError("output_mean_var is not implemented here; BatchNorm has it")


_declare("BatchNorm", aliases=("CuDNNBatchNorm",))
_declare("BatchNorm_v1", doc="BatchNorm, without output_mean_var.", check=_check_v1)
_declare(
    _RECTIFIED,
    doc="BatchNorm and then relu, in one pass.",
    gradient=lambda forward, grad, *heads: _gradient(forward, grad * (forward.output > 0), *heads),
)
_declare(
    _SYNCHRONIZED,
    Param("ndev", parsers.Int(1), 1, "How many devices shared the batch in MXNet."),
    Param("key", parsers.Text(), "", "The name by which those devices met."),
    doc="BatchNorm, whose output `var` is the variance itself. Each device uses its own items.",
)
