"""Finds CuPy and the GPUs, on first use."""

import importlib
from typing import Any

from opreg.errors import OpregRuntimeError


def load_cupy() -> Any:
    """The cupy module, or an error that says what to install."""
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise OpregRuntimeError(
            "the GPU needs CuPy: install opreg's extra cuda12 or cuda13, to match your driver"
        ) from error


def num_gpus() -> int:
    """How many GPUs can be used: 0 without CuPy, a driver or a device."""
    try:
        return int(load_cupy().cuda.runtime.getDeviceCount())
    except RuntimeError:
        return 0
