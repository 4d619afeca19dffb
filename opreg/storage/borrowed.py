"""Dense storage over memory that is known only by its address."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from opreg.device.context import CPU
from opreg.device.gpus import load_cupy
from opreg.storage.base import Dense, Spec


def borrowed(
    address: int, spec: Spec, strides: Sequence[int] | None = None, owner: object = None
) -> Dense:
    """Strides are in bytes. The storage keeps owner alive; without one, the caller must."""
    if not spec.size:
        return Dense.empty(spec)
    steps = None if strides is None else tuple(strides)
    if spec.ctx is CPU:
        layout = {"shape": spec.shape, "strides": steps, "typestr": f"V{spec.dtype.itemsize}"}
        interface = {**layout, "data": (address, False), "version": 3}
        holder = SimpleNamespace(__array_interface__=interface, owner=owner)
        return Dense(np.asarray(holder).view(spec.dtype))
    cupy, length = load_cupy(), spec.size * spec.dtype.itemsize
    if steps is not None:
        reaches = ((size - 1) * step for size, step in zip(spec.shape, steps, strict=True))
        length = sum(reaches) + spec.dtype.itemsize
    memory = cupy.cuda.UnownedMemory(address, length, owner, spec.ctx.device_id)
    return Dense(cupy.ndarray(spec.shape, spec.dtype, cupy.cuda.MemoryPointer(memory, 0), steps))
