"""Devices, and the default device of the running thread."""

import contextlib
import contextvars
import importlib
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.device.gpus import load_cupy, on_device, refuse_capture
from opreg.device.gpus import num_gpus as num_gpus  # MXNet has it in mx.context too.


class _WithDefault(type):
    @property
    def default_ctx(cls) -> "Context":
        """MXNet's older name for current_context(). Assigning it lasts until a block ends."""
        return current_context()

    @default_ctx.setter
    def default_ctx(cls, ctx: "Context") -> None:
        _defaults.set((*_defaults.get()[:-1], as_context(ctx)))


@dataclass(frozen=True, eq=False, init=False)
class Context(metaclass=_WithDefault):
    """A device. Inside `with context:` it is the default for new arrays.

    Args:
        device_type: "cpu" or "gpu", or another Context.
        device_id: The number of the GPU.

    Example:
        >>> mx.Context("gpu", 1) == mx.gpu(1)
        True
    """

    device_type: str
    device_id: int = 0

    def __new__(cls, device_type: "str | Context", device_id: int = 0) -> "Context":
        """Each device is one object, so that keys which hold it are quick to hash."""
        if isinstance(device_type, Context):
            return device_type
        device_type = "cpu" if device_type in ("cpu_pinned", "cpu_shared") else device_type
        if not isinstance(device_id, numbers.Integral):
            raise OpregTypeError(f"a device's number is an integer, not {device_id!r:.80}")
        if device_type not in ("cpu", "gpu") or device_id < 0:
            raise OpregValueError(
                f"there is no device {device_type}({device_id}); use cpu() or gpu(number)"
            )
        # MXNet numbers its CPUs, but they share one memory.
        number, made = int(device_id) if device_type == "gpu" else 0, super().__new__(cls)
        vars(made).update(device_type=device_type, device_id=number)
        return _devices.setdefault((device_type, number), made)

    def __repr__(self) -> str:
        return f"{self.device_type}({self.device_id})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Context, (self.device_type, self.device_id)

    def __enter__(self) -> "Context":
        _defaults.set((*_defaults.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _defaults.set(_defaults.get()[:-1])


_devices: dict[tuple[str, int], Context] = {}
CPU = Context("cpu")
_NOTHING = contextlib.nullcontext()
_HOST_TYPES = (np.ndarray, np.generic)
_defaults = contextvars.ContextVar[tuple[Context, ...]]("default contexts", default=(CPU,))


def cpu(device_id: int = 0) -> Context:
    """The host, as a device.

    Args:
        device_id: Has no effect, since all cores share one memory.

    Example:
        >>> nd.ones(3, ctx=mx.cpu()).context
        cpu(0)
    """
    return CPU


cpu_pinned = cpu_shared = cpu


def gpu(device_id: int = 0) -> Context:
    """A CUDA device, which opreg uses through CuPy. See docs/gpu.md.

    Args:
        device_id: Its number, from 0.

    Example:
        >>> x = nd.ones(3, ctx=mx.gpu(0) if mx.num_gpus() else mx.cpu())
    """
    return Context("gpu", device_id)


def current_context() -> Context:
    """The default device for new arrays.

    Example:
        >>> with mx.gpu(1):
        ...     mx.current_context()
        gpu(1)
    """
    return _defaults.get()[-1]


def as_context(ctx: object) -> Context:
    """Checks a ctx argument; None means the default."""
    if ctx is None:
        return current_context()
    if not isinstance(ctx, Context):
        raise OpregTypeError(f"ctx must be cpu() or gpu(number), not {ctx!r}")
    return ctx


def array_module(ctx: Context) -> Any:
    """NumPy or CuPy."""
    return np if ctx is CPU else load_cupy()


def sparse_module(ctx: Context) -> Any:
    """scipy.sparse or cupyx.scipy.sparse. Both are slow to import, so that waits until now."""
    array_module(ctx)
    return importlib.import_module("scipy.sparse" if ctx is CPU else "cupyx.scipy.sparse")


def activated(ctx: Context) -> contextlib.AbstractContextManager[Any]:
    """Makes the array module allocate and compute on ctx."""
    return _NOTHING if ctx is CPU else on_device(ctx.device_id)


def context_of(array: Any) -> Context:
    """Where a NumPy or CuPy array lives."""
    return CPU if isinstance(array, _HOST_TYPES) else gpu(array.device.id)


def moved(array: Any, ctx: Context) -> Any:
    """A NumPy or CuPy array on ctx: itself, if it is there already."""
    source = context_of(array)
    if source == ctx:
        return array
    refuse_capture(f"it copies an array from {source} to {ctx}")
    if ctx is CPU:
        with activated(source):
            return array.get()
    if source is not CPU:
        return _between_gpus(array, source, ctx)
    with activated(ctx):
        return load_cupy().array(array)


def _between_gpus(array: Any, source: Context, target: Context) -> Any:
    """CuPy copies only contiguous arrays, and does not make one device wait for another."""
    with activated(source):
        array = array.astype(array.dtype, order="C", copy=False)
    wait_for(source)
    with activated(target):
        copy = array.copy()
    wait_for(target)  # From here on, the source may be overwritten or freed.
    return copy


def wait_for(ctx: Context) -> None:
    """Returns once the work queued on ctx's current stream is done. The CPU queues none."""
    if ctx is not CPU:
        with activated(ctx):
            load_cupy().cuda.get_current_stream().synchronize()
