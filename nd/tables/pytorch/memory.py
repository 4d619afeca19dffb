"""Lets kernels work on tensors."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from nd.torch_bridge import memory
from nd.torch_bridge.running import on_current_stream, on_pytorchs_threads
from opreg import Array
from opreg.core.dtypes import DType, as_dtype
from opreg.device.context import CPU, Context
from opreg.storage import Dense
from opreg.storage.borrowed import host_array

F = TypeVar("F", bound=Callable[..., object])


def never_compiled(function: F) -> F:
    """torch.compile breaks its graph at the function, and runs it as it is."""
    wrapped: F = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return wrapped


@functools.cache
def _dtype_of(dtype: torch.dtype) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."))


def _is_on_host(tensor: torch.Tensor) -> bool:
    return memory.context_of(tensor) is CPU


def dense_of(tensor: torch.Tensor) -> Dense:
    """The tensor's values as plain storage: its own memory, if that will do."""
    return Dense(array_of(tensor))


def array_of(tensor: torch.Tensor) -> Array:
    """The same, as a NumPy or CuPy array."""
    if type(tensor) is torch.Tensor and _is_on_host(tensor) and tensor.is_contiguous():
        # A lookup's tensors are nearly always these, and the general way shows in its time.
        dtype, owner, address = _dtype_of(tensor.dtype), tensor.untyped_storage(), tensor.data_ptr()
        whole = address and address + tensor.nbytes <= owner.data_ptr() + owner.nbytes()
        if whole and not (tensor.is_neg() or address % dtype.itemsize):
            return host_array(address, tensor.shape, dtype, None, owner)
    tensor = tensor.resolve_neg().contiguous()
    dense = memory.shared(tensor, _dtype_of(tensor.dtype))
    return (dense if dense.plain else Dense.copy_of(dense.array)).array


def as_pytorch_runs(ctx: Context) -> contextlib.AbstractContextManager[None]:
    """A block whose kernels use PyTorch's number of threads, or its stream."""
    if ctx is CPU:
        return on_pytorchs_threads()
    return on_current_stream(ctx.device_id)
