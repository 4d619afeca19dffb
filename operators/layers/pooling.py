"""Pooling. A window's maximum or sum is taken one axis at a time, and padding is never stored."""

import math
from typing import Annotated, Any, Literal

from operators.layers.windows import (
    NATURAL,
    CudnnOff,
    Layout,
    Padding,
    Stride,
    Sweep,
    check_ranks,
    from_standard,
    restored,
    room,
    standard,
    to_standard,
    with_rank,
)
from opreg import Array, Param, array_op
from opreg.core.dtypes import DType
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import PartialShape, Shape, Shapes, describe, same_float_type
from opreg.core.params import Params
from opreg.rules.schema import schema_of

Data = Annotated[Array, "A batch: (batch, channels, *sizes), with 1 to 3 sizes."]


def _check(params: Params) -> None:
    if params.pool_type == "lp" and params.p_value not in (1, 2, 3):
        raise OpregValueError(f"pool_type 'lp' needs a p_value of 1, 2 or 3, not {params.p_value}")
    if not params.global_pool:
        check_ranks(params, "stride", "pad")
        if 0 in params.kernel:
            raise OpregValueError(f"kernel must be positive, not {params.kernel}")
        if params.pooling_convention == "same" and (any(params.pad) or len(params.kernel) > 1):
            raise OpregValueError("pooling_convention 'same' is for one axis, without pad")


def _sweep(params: Params, axis: int, size: int) -> Sweep:
    if params.global_pool:
        return Sweep(size, 1, size)
    kernel = params.kernel[axis]
    stride, pad = params.stride[axis] if params.stride else 1, params.pad[axis] if params.pad else 0
    if params.pooling_convention == "same":
        windows = -(-size // stride)
    else:
        spare = stride - 1 if params.pooling_convention == "full" else 0
        windows = (room(size, kernel, pad) + spare) // stride + 1
    return Sweep(size, windows, kernel, stride, pad=pad)


def _pooled_shape(params: Params, data: PartialShape) -> PartialShape:
    layout = params.get("layout")
    if not params.global_pool or layout:
        with_rank(data, len(layout) if layout else len(params.kernel) + 2)
    elif not 3 <= len(data) <= 5:
        raise OpregValueError(f"data must have 3 to 5 axes, but has shape {describe(data)}")
    batch, channels, *sizes = to_standard(data, layout)
    unknown = 1 if params.global_pool else None
    windows = (unknown if n is None else _sweep(params, i, n).windows for i, n in enumerate(sizes))
    return from_standard((batch, channels, *windows), layout)


def _infer_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    return inputs, [None if inputs[0] is None else _pooled_shape(params, inputs[0])]


class _Pool:
    """The windows of one call, on arrays with channels second."""

    def __init__(self, xp: Any, shape: Shape, params: Params) -> None:
        self.xp, self.params, self.kind = xp, params, params.pool_type
        self.sweeps = {2 + at: _sweep(params, at, size) for at, size in enumerate(shape[2:])}
        # Pooling_v1 has no count_include_pad: it pads with zeros, and divides by the kernel.
        self.zero_padded = "count_include_pad" not in params

    def forward(self, data: Array) -> Array:
        power = self.params.p_value if self.kind == "lp" else 1
        result = data if power == 1 else data**power
        if self.params.global_pool and data.size:
            reduce = result.max if self.kind == "max" else result.sum
            result = reduce(axis=tuple(self.sweeps), keepdims=True)
        else:
            for axis in self.sweeps:  # The last is the slowest to walk, so it goes when smallest.
                result = self._fold(result, axis)
        if self.kind == "avg":
            return result / self._counts(data.dtype)
        return result if power == 1 else (self.xp.sqrt if power == 2 else self.xp.cbrt)(result)

    def backward(self, grad: Array, data: Array) -> Array:
        if self.kind == "max":
            return self._to_maxima(grad, data, list(self.sweeps))
        if self.kind == "avg":
            grad = grad / self._counts(data.dtype)
        power = self.params.p_value - 1 if self.kind == "lp" else 0
        if power:
            norms = self.forward(data)
            grad = self.xp.where(norms == 0, 0, grad / norms**power)
        for axis, sweep in self.sweeps.items():
            total = self.xp.zeros(_resized(grad.shape, axis, sweep.size), grad.dtype)
            for windows, elements in self._taps(axis):
                total[elements] += grad[windows]
            grad = total
        return grad * data**power if power else grad

    def _taps(self, axis: int) -> list[tuple[Any, Any]]:
        sweep, before = self.sweeps[axis], (slice(None),) * axis
        taps = map(sweep.tap, range(sweep.kernel))
        return [((*before, windows), (*before, elements)) for windows, elements in taps]

    def _fold(self, data: Array, axis: int) -> Array:
        xp, sweep, maximum = self.xp, self.sweeps[axis], self.kind == "max"
        if sweep.windows == 1 and not sweep.pad and 0 < sweep.size == sweep.kernel:
            return (data.max if maximum else data.sum)(axis=axis, keepdims=True)
        shape = _resized(data.shape, axis, sweep.windows)
        out = xp.full(shape, xp.finfo(data.dtype).min if maximum else 0, data.dtype)
        for windows, elements in self._taps(axis):
            (xp.maximum if maximum else xp.add)(out[windows], data[elements], out=out[windows])
        if maximum and self.zero_padded:
            padded = self._along(axis, self._count(sweep, 0) < self._count(sweep, sweep.pad))
            return xp.where(padded, xp.maximum(out, 0), out)
        return out

    def _to_maxima(self, grad: Array, data: Array, axes: list[int]) -> Array:
        """Each window's gradient goes to its first maximum, in row-major order."""
        if not axes:
            return grad
        maxima = self._fold(data, axes[-1])
        grad = self._to_maxima(grad, maxima, axes[:-1])
        total, open_ = self.xp.zeros_like(data), self.xp.ones(maxima.shape, bool)
        for windows, elements in self._taps(axes[-1]):
            found = open_[windows] & (data[elements] == maxima[windows])
            open_[windows] ^= found
            total[elements] += self.xp.where(found, grad[windows], 0)
        return total

    def _counts(self, dtype: DType) -> Array:
        """What each window's sum is divided by."""
        if self.zero_padded or self.params.global_pool:
            return math.prod(sweep.kernel for sweep in self.sweeps.values())
        padded = self.params.count_include_pad is not False
        counts: Array = math.prod(
            self._along(axis, self._count(sweep, sweep.pad * padded))
            for axis, sweep in self.sweeps.items()
        )
        return self.xp.maximum(counts, 1).astype(dtype)

    def _count(self, sweep: Sweep, margin: int) -> Array:
        """How much of each window lies within a margin around the data."""
        starts = self.xp.arange(sweep.windows) * sweep.stride - sweep.pad
        stops = self.xp.minimum(starts + sweep.kernel, sweep.size + margin)
        return self.xp.maximum(stops - self.xp.maximum(starts, -margin), 0)

    def _along(self, axis: int, vector: Array) -> Array:
        return vector.reshape(-1, *[1] * (max(self.sweeps) - axis))


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _declare(name: str, doc: str, params: tuple[Param, ...]) -> None:
    """Registers a pooling op and the op for its gradient."""
    shared: dict[str, Any] = {"params": params, "check": _check, "infer_type": same_float_type}

    def gradient(forward: Forward, grad: Any) -> list[Any]:
        return [getattr(forward.ops, f"_backward_{name}")(grad, forward.data, **forward.params)]

    def infer_backward(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
        return [*_infer_shape(params, inputs[1:], outputs)[1], inputs[1]], inputs[1:]

    @array_op(name, doc=doc, infer_shape=_infer_shape, gradient=gradient, **shared)
    def pool(xp: Any, data: Data, **params: Any) -> Array:
        data = standard(data, layout := params.get("layout"))
        return restored(_Pool(xp, data.shape, Params(params)).forward(data), layout)

    @array_op(f"_backward_{name}", infer_shape=infer_backward, gradient=None, **shared)
    def backward(
        xp: Any, grad: Annotated[Array, "The gradient of the output."], data: Data, **params: Any
    ) -> Array:
        """The gradient of pooling."""
        layout = params.get("layout")
        grad, data = standard(grad, layout), standard(data, layout)
        return restored(_Pool(xp, data.shape, Params(params)).backward(grad, data), layout)


def _pooling(
    *,
    kernel: Annotated[tuple[int, ...], NATURAL, "The size of the window."] = (),
    pool_type: Annotated[Literal["max", "avg", "sum", "lp"], "What a window gives."] = "max",
    global_pool: Annotated[bool, "Take each whole plane, whatever kernel, stride and pad."] = False,
    cudnn_off: CudnnOff = False,
    pooling_convention: Annotated[
        Literal["valid", "full", "same"],
        "The number of windows: 'valid' rounds down, 'full' up, and 'same' is size / stride.",
    ] = "valid",
    stride: Stride = (),
    pad: Padding = (),
    p_value: Annotated[int | None, "The power for 'lp': 1, 2 or 3."] = None,
    count_include_pad: Annotated[bool | None, "Unless False, 'avg' counts the padding."] = None,
    layout: Layout = None,
) -> None:
    """The maximum, mean, sum or norm of each window.

    As in MXNet, 'lp' takes no absolute values, and a window that holds only padding has the
    lowest finite number as its maximum.
    """


def _pooling_v1(
    *,
    kernel: Annotated[tuple[int, ...], NATURAL, "The size of the window."] = (),
    pool_type: Annotated[Literal["max", "avg", "sum"], "What a window gives."] = "max",
    global_pool: Annotated[bool, "Take each whole plane."] = False,
    pooling_convention: Annotated[Literal["valid", "full"], "Round down or up."] = "valid",
    stride: Stride = (),
    pad: Padding = (),
) -> None:
    """MXNet's first pooling, whose padding is zeros for 'max' too."""


for _name, _signature in (("Pooling", _pooling), ("Pooling_v1", _pooling_v1)):
    _schema = schema_of(_signature)
    _declare(_name, _schema.doc, _schema.params)
