"""Finds CuPy and the GPUs, on first use."""

import contextvars
import functools
import importlib
import re
from typing import Any

from opreg.core.errors import OpregRuntimeError

OLDEST_CUPY = (14, 2)
_INSTALL = "install opreg with the extra that suits your driver: '.[cuda12]' or '.[cuda13]'"
_DRIVER_TOO_OLD, _NO_DEVICE = 35, 100  # cudaErrorInsufficientDriver, cudaErrorNoDevice

in_use: set[int] = set()
"""The GPUs that opreg has worked on. To touch any other would make a context there."""
captured_device = contextvars.ContextVar[int | None]("captured device", default=None)
"""Set where another library knows of a capture on one of its streams."""


@functools.cache
def _found() -> tuple[Any, int]:
    """CuPy and its number of devices, or an error that says which part is missing."""
    try:
        cupy = importlib.import_module("cupy")
    except (ImportError, OSError) as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        problem = "is not installed" if absent else f"cannot be loaded ({str(error).strip()})"
        raise OpregRuntimeError(f"the GPU needs CuPy, which {problem}; {_INSTALL}") from error
    version = getattr(cupy, "__version__", "of no version")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_CUPY:
        oldest = ".".join(map(str, OLDEST_CUPY))
        raise OpregRuntimeError(f"the GPU needs CuPy {oldest} or later, not {version}; {_INSTALL}")
    try:
        count = int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError as error:
        raise OpregRuntimeError(_explained(cupy, error)) from error
    return cupy, count


def _explained(cupy: Any, error: RuntimeError) -> str:
    status = getattr(error, "status", None)
    if status == _NO_DEVICE:
        return "the NVIDIA driver finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if status != _DRIVER_TOO_OLD:
        return f"CUDA cannot start: {error}"
    driver = cupy.cuda.runtime.driverGetVersion()
    if not driver:
        return "the GPU needs an NVIDIA driver, and none is installed; CuPy does not bring one"
    return (
        f"the NVIDIA driver supports CUDA {driver // 1000}.{driver % 1000 // 10}, which is too old "
        f"for this CuPy; update the driver, or {_INSTALL}"
    )


def load_cupy() -> Any:
    """The cupy module, if it can reach a driver."""
    return _found()[0]


class on_device:  # noqa: N801 - It is used as a function is.
    """Makes a GPU the current one inside the block.

    Setting a device makes a context there, which takes hundreds of megabytes. So unlike CuPy's
    Device, this does not go back to a device that nothing has used.
    """

    __slots__ = ("_before", "_cuda", "_number")

    def __init__(self, number: int) -> None:
        cupy, count = _found()
        if number >= count:
            few = {0: "no GPU", 1: "only gpu(0)"}
            present = few.get(count, f"only gpu(0) to gpu({count - 1})")
            raise OpregRuntimeError(f"there is no gpu({number}): the NVIDIA driver finds {present}")
        self._cuda, self._number = cupy.cuda, number

    def __enter__(self) -> None:
        before = self._cuda.runtime.getDevice()
        self._before: int | None = None
        if before != self._number:
            if before in in_use or self._cuda.driver.ctxGetCurrent():
                self._before = before
            self._cuda.runtime.setDevice(self._number)
        in_use.add(self._number)

    def __exit__(self, *exception: object) -> None:
        if self._before is not None:
            self._cuda.runtime.setDevice(self._before)


def synchronize(number: int | None = None) -> None:
    """Waits for every stream of one GPU, or of all that are in use."""
    for each in sorted(in_use) if number is None else [number]:
        with on_device(each):
            load_cupy().cuda.runtime.deviceSynchronize()


def capturing_device() -> int | None:
    """The GPU whose current stream is recording a CUDA graph, if any. This never loads CuPy."""
    if (number := captured_device.get()) is not None:
        return number
    for number in tuple(in_use):
        stream = load_cupy().cuda.get_current_stream(number)
        if stream.ptr and stream.is_capturing():
            return number
    return None


def is_capturing() -> bool:
    return capturing_device() is not None


def refuse_capture(reason: str) -> None:
    """Raises if a CUDA graph is capturing, for work that its replays would get wrong."""
    if capturing_device() is not None:
        raise OpregRuntimeError(f"a CUDA graph cannot capture this: {reason}")


def num_gpus() -> int:
    """How many GPUs can be used: 0 without CuPy, a driver or a device.

    Example:
        >>> devices = [mx.gpu(number) for number in range(mx.num_gpus())] or [mx.cpu()]
    """
    try:
        return _found()[1]
    except OpregRuntimeError:
        return 0
