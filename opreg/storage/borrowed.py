"""Dense storage over memory that is known only by its address."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.core.dtypes import DType
from opreg.device.context import CPU
from opreg.device.gpus import load_cupy
from opreg.storage.base import Dense, Spec


class _HostMemory(ctypes.c_char * (sys.maxsize >> 1)):  # type: ignore[misc]
    """All that follows an address. One type serves every length, as making a type is slow."""


def host_array(
    address: int,
    shape: Sequence[int],
    dtype: DType,
    strides: Sequence[int] | None = None,
    owner: object = None,
) -> Any:
    """A NumPy array at an address, which keeps owner alive."""
    memory = _HostMemory.from_address(address)
    memory.owner = owner
    return np.ndarray(shape, dtype, memory, 0, strides)


def borrowed(
    address: int, spec: Spec, strides: Sequence[int] | None = None, owner: object = None
) -> Dense:
    """Strides are bytes, not negative. The storage keeps owner alive, or else the caller must."""
    if not spec.size:
        return Dense.empty(spec)
    steps = None if strides is None else tuple(strides)
    if spec.ctx is CPU:
        return Dense(host_array(address, spec.shape, spec.dtype, steps, owner))
    cupy, length = load_cupy(), spec.size * spec.dtype.itemsize
    if steps is not None:
        reaches = ((size - 1) * step for size, step in zip(spec.shape, steps, strict=True))
        length = sum(reaches) + spec.dtype.itemsize
    memory = cupy.cuda.UnownedMemory(address, length, owner, spec.ctx.device_id)
    return Dense(cupy.ndarray(spec.shape, spec.dtype, cupy.cuda.MemoryPointer(memory, 0), steps))
