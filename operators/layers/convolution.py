"""Convolution, and Deconvolution, which is its adjoint."""

import functools
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from operators.layers import patches, stencil
from operators.layers.windows import (
    NATURAL,
    POSITIVE,
    CudnnOff,
    Layout,
    Padding,
    Stride,
    Sweep,
    channels_last,
    check_ranks,
    from_standard,
    restored,
    room,
    span,
    standard,
    to_standard,
    widen,
    with_rank,
)
from opreg import Array, Context, Input, array_op, parsers
from opreg.core.dtypes import widened
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward, Gradient, per_input
from opreg.core.inference import PartialShape, Shape, Shapes, same_float_type
from opreg.core.params import Params

Data = Annotated[Array, "A batch: (batch, channels, *sizes), with 1 to 3 sizes."]
Bias = Annotated[Array, Input(when=lambda params: not params.no_bias), "One for each filter."]
Kernel = Annotated[tuple[int, ...], POSITIVE, "The size of the window."]
Dilation = Annotated[tuple[int, ...], POSITIVE, "The step within a window; 1 if left out."]
Filters = Annotated[int, parsers.Int(1), "The number of output channels."]
Groups = Annotated[int, parsers.Int(1), "Splits channels and filters into independent groups."]
NoBias = Annotated[bool, "Leave the bias out."]
Adjustment = Annotated[tuple[int, ...], NATURAL, "Added to the output's sizes; less than stride."]
Target = Annotated[tuple[int, ...], NATURAL, "The output's sizes. It overrides pad and adj."]
Workspace = Annotated[int, parsers.Int(0), "MXNet's limit on scratch memory; opreg has its own."]
CudnnTune = Annotated[
    Literal["off", "limited_workspace", "fastest"] | None,
    "A hint for cuDNN, which opreg does not use.",
]


class Geometry(NamedTuple):
    """The parameters that the arrays' shapes do not tell."""

    stride: Shape
    dilate: Shape
    pad: Shape
    num_group: int
    layout: str | None = None
    target_shape: Shape = ()


def _check(params: Params) -> None:
    check_ranks(params, *(n for n in ("stride", "dilate", "pad", "adj") if n in params))
    if params.num_filter % params.num_group:
        raise OpregValueError(
            f"num_group={params.num_group} does not divide num_filter={params.num_filter}"
        )
    if any(params.get("target_shape", ())):
        check_ranks(params, "target_shape")
    elif any(_setting(params, "adj", i) >= _setting(params, "stride", i) for i in range(3)):
        raise OpregValueError(f"adj={params.adj} must be less than stride on each axis")


def _setting(params: Mapping[str, Any], name: str, axis: int) -> int:
    given: tuple[int, ...] = params.get(name, ())
    return given[axis] if axis < len(given) else int(name in ("stride", "dilate"))


def _output_size(params: Params, axis: int, size: int, transposed: bool) -> int:
    stride, dilate, pad, adj, target = (
        _setting(params, name, axis) for name in ("stride", "dilate", "pad", "adj", "target_shape")
    )
    window = span(params.kernel[axis], dilate)
    if not transposed:
        return room(size, window, pad) // stride + 1
    full = (size - 1) * stride + window
    if any(params.target_shape):
        if target > full:
            raise OpregValueError(f"target_shape asks for {target}, but {full} is the most")
        return target
    if full - 2 * pad + adj < 1:
        raise OpregValueError(f"pad={params.pad} leaves nothing of an output of size {full}")
    return full - 2 * pad + adj


def _input_size(params: Params, axis: int, size: int | None) -> int | None:
    """The size that a convolution turns into this one. With a stride, several would."""
    stride, dilate, pad = (_setting(params, name, axis) for name in ("stride", "dilate", "pad"))
    if size is None or stride > 1:
        return None
    return max(size - 1 + span(params.kernel[axis], dilate) - 2 * pad, 1)


def _infer_shape(
    transposed: bool, params: Params, inputs: Shapes, outputs: Shapes
) -> tuple[Shapes, Shapes]:
    rank, groups, filters = len(params.kernel) + 2, params.num_group, params.num_filter
    batch, channels, *sizes = to_standard(with_rank(inputs[0], rank), params.layout)
    if channels is not None and channels % groups:
        raise OpregValueError(f"num_group={groups} does not divide the {channels} channels of data")
    if batch is None and outputs[0]:
        batch = outputs[0][0]
    if outputs[0] and len(outputs[0]) == rank and not transposed:
        results = enumerate(zip(sizes, to_standard(outputs[0], params.layout)[2:], strict=True))
        sizes = [_input_size(params, i, n) if own is None else own for i, (own, n) in results]
    weight: PartialShape = (filters, channels and channels // groups)
    if transposed:
        weight = (channels, filters // groups)
    found = (
        n if n is None else _output_size(params, i, n, transposed) for i, n in enumerate(sizes)
    )
    shapes = (batch, channels, *sizes), (*weight, *params.kernel), (batch, filters, *found)
    data, weight, out = (from_standard(shape, params.layout) for shape in shapes)
    return [data, weight, (filters,)][: len(inputs)], [out]


@functools.lru_cache(256)
def _sweeps(image: Shape, response: Shape, weight: Shape, geometry: Geometry) -> patches.Sweeps:
    sweeps, params = [], geometry._asdict()
    for axis, sizes in enumerate(zip(image[2:], response[2:], weight[2:], strict=True)):
        sweep = Sweep(*sizes, *(_setting(params, n, axis) for n in ("stride", "dilate", "pad")))
        if any(geometry.target_shape):
            sweep = sweep._replace(pad=(sweep.extent - sweep.size + 1) // 2)
        sweeps.append(sweep)
    return tuple(sweeps)


def _filled(
    xp: Any, out: Array, layout: str | None, sources: list[Array], fill: Callable[..., None]
) -> Array:
    """The result of fill(*sources, target), which sees all of them widened and channels second."""
    direct = out.dtype == widened(out.dtype) and not channels_last(layout)
    target = out if direct else xp.empty(to_standard(out.shape, layout), widened(out.dtype))
    if out.size:
        fill(*(standard(source, layout) for source in sources), target)
    return restored(target, layout)


def filtered(
    xp: Any,
    ctx: Context,
    arrays: tuple[Array, Array, Array | None],
    out: Array,
    geometry: Geometry,
    transposed: bool,
) -> Array:
    """The convolution, or its adjoint, of data, weight and bias. It fills out where it can."""
    *sources, bias = arrays
    groups = geometry.num_group

    def fill(data: Array, weight: Array, out: Array) -> None:
        image, response = (out, data) if transposed else (data, out)
        sweeps = _sweeps(image.shape, response.shape, weight.shape, geometry)
        if not data.size:
            out[...] = 0
        elif transposed:
            patches.spread(xp, data, weight, sweeps, groups, out)
        elif stencil.suits(weight, groups):
            stencil.convolve(ctx, data, weight, bias, sweeps, out)
            return
        else:
            patches.convolve(xp, data, weight, sweeps, groups, out)
        if bias is not None:
            out += widen(bias).reshape(-1, *[1] * len(sweeps))

    return _filled(xp, out, geometry.layout, sources, fill)


def _gradient(transposed: bool) -> Gradient:
    def by_adjoint(of: str, forward: Forward, grad: Any) -> Any:
        geometry = {
            name: forward.params[name] for name in Geometry._fields if name in forward.params
        }
        return forward.ops._backward_convolution(
            grad, forward.data, forward.weight, of=of, transposed=transposed, **geometry
        )

    def by_summing(forward: Forward, grad: Any) -> Any:
        return forward.ops.sum(grad, axis=-1 if channels_last(forward.layout) else 1, exclude=True)

    adjoints = (functools.partial(by_adjoint, of) for of in ("data", "weight"))
    return per_input(*adjoints, by_summing)


def _fields(transposed: bool) -> dict[str, Any]:
    return {
        "check": _check,
        "infer_shape": functools.partial(_infer_shape, transposed),
        "infer_type": same_float_type,
        "gradient": _gradient(transposed),
    }


@array_op(aliases=("Convolution_v1",), **_fields(transposed=False))
def Convolution(
    xp: Any,
    data: Data,
    weight: Annotated[Array, "(num_filter, channels / num_group, *kernel)."],
    bias: Bias,
    *,
    kernel: Kernel,
    stride: Stride = (),
    dilate: Dilation = (),
    pad: Padding = (),
    num_filter: Filters,
    num_group: Groups = 1,
    workspace: Workspace = 1024,
    no_bias: NoBias = False,
    cudnn_tune: CudnnTune = None,
    cudnn_off: CudnnOff = False,
    layout: Layout = None,
    out: Array,
    ctx: Context,
) -> Array:
    """Slides filters over data, without flipping them.

    Where the layout has channels last, so has the weight.
    """
    geometry = Geometry(stride, dilate, pad, num_group, layout)
    return filtered(xp, ctx, (data, weight, bias), out, geometry, transposed=False)


@array_op(**_fields(transposed=True))
def Deconvolution(
    xp: Any,
    data: Data,
    weight: Annotated[Array, "(channels, num_filter / num_group, *kernel)."],
    bias: Bias,
    *,
    kernel: Kernel,
    stride: Stride = (),
    dilate: Dilation = (),
    pad: Padding = (),
    adj: Adjustment = (),
    target_shape: Target = (),
    num_filter: Filters,
    num_group: Groups = 1,
    workspace: Workspace = 512,
    no_bias: NoBias = True,
    cudnn_tune: CudnnTune = None,
    cudnn_off: CudnnOff = False,
    layout: Layout = None,
    out: Array,
    ctx: Context,
) -> Array:
    """The transposed convolution: each element adds a scaled filter to the output."""
    geometry = Geometry(stride, dilate, pad, num_group, layout, target_shape)
    return filtered(xp, ctx, (data, weight, bias), out, geometry, transposed=True)


def _infer_backward(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    grad, data, weight = inputs
    if grad and data and weight and None not in (*grad, *data, *weight):
        image, response = (grad, data) if params.transposed else (data, grad)
        image, response, kernel = (to_standard(s, params.layout) for s in (image, response, weight))
        fitting = len(image) == len(response) == len(kernel) > 2 and (
            (response[:2], image[1]) == ((image[0], kernel[0]), params.num_group * kernel[1])
            and not (kernel[0] or 0) % params.num_group
            and 0 not in kernel[2:]
        )
        if not fitting:
            raise OpregValueError(f"grad {grad}, data {data} and weight {weight} do not fit")
    return inputs, [data if params.of == "data" else weight]


@array_op(infer_shape=_infer_backward, infer_type=same_float_type, gradient=None)
def _backward_convolution(
    xp: Any,
    grad: Annotated[Array, "The gradient of the output."],
    data: Data,
    weight: Annotated[Array, "The filters."],
    *,
    of: Annotated[Literal["data", "weight"], "The input whose gradient is wanted."],
    transposed: Annotated[bool, "Whether the op was Deconvolution."] = False,
    stride: Stride = (),
    dilate: Dilation = (),
    pad: Padding = (),
    target_shape: Target = (),
    num_group: Groups = 1,
    layout: Layout = None,
    out: Array,
    ctx: Context,
) -> Array:
    """A gradient of Convolution or Deconvolution."""
    geometry = Geometry(stride, dilate, pad, num_group, layout, target_shape)
    if of == "data":
        return filtered(xp, ctx, (grad, weight, None), out, geometry, not transposed)

    def fill(image: Array, response: Array, out: Array) -> None:
        if image.size and response.size:
            sweeps = _sweeps(image.shape, response.shape, out.shape, geometry)
            patches.correlate(xp, image, response, sweeps, num_group, out)
        else:
            out[...] = 0

    return _filled(xp, out, layout, [grad, data] if transposed else [data, grad], fill)
