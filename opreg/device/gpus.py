"""Finds CuPy and the GPUs, on first use."""

import functools
import importlib
import re
from typing import Any

from opreg.core.errors import OpregRuntimeError

OLDEST_CUPY = (14, 2)
_INSTALL = "install opreg with the extra that suits your driver: '.[cuda12]' or '.[cuda13]'"
_DRIVER_TOO_OLD, _NO_DEVICE = 35, 100  # cudaErrorInsufficientDriver, cudaErrorNoDevice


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


def cuda_device(number: int) -> Any:
    """CuPy's handle on a GPU. Inside `with handle:` it is the current one."""
    cupy, count = _found()
    if number >= count:
        present = {0: "no GPU", 1: "only gpu(0)"}.get(count, f"only gpu(0) to gpu({count - 1})")
        raise OpregRuntimeError(f"there is no gpu({number}): the NVIDIA driver finds {present}")
    return cupy.cuda.Device(number)


def is_capturing() -> bool:
    """Whether work on the current stream goes into a CUDA graph. This never loads CuPy."""
    if not _found.cache_info().currsize or not _found()[1]:
        return False
    stream = load_cupy().cuda.get_current_stream()
    return bool(stream.ptr and stream.is_capturing())


def refuse_capture(reason: str) -> None:
    """Raises if a CUDA graph is capturing, for work that its replays would get wrong."""
    if is_capturing():
        raise OpregRuntimeError(f"a CUDA graph cannot capture this step: {reason}")


def num_gpus() -> int:
    """How many GPUs can be used: 0 without CuPy, a driver or a device.

    Example:
        >>> devices = [mx.gpu(number) for number in range(mx.num_gpus())] or [mx.cpu()]
    """
    try:
        return _found()[1]
    except OpregRuntimeError:
        return 0
