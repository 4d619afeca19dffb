"""Lets kernels work on tensors."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from nd.optim.pytorch import tensors
from nd.optim.pytorch.memory import shared
from nd.optim.pytorch.threads import on_pytorchs_threads
from opreg.core.dtypes import DType, as_dtype
from opreg.device.context import CPU, Context
from opreg.storage import Dense

F = TypeVar("F", bound=Callable[..., object])


def never_compiled(function: F) -> F:
    """torch.compile breaks its graph at the function, and runs it as it is."""
    wrapped: F = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return wrapped


@functools.cache
def _dtype_of(dtype: torch.dtype) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."))


def dense_of(tensor: torch.Tensor) -> Dense:
    """The tensor's values as plain storage: its own memory, if that will do."""
    tensor = tensor.resolve_neg().contiguous()
    dense = shared(tensor, _dtype_of(tensor.dtype))
    return dense if dense.plain else Dense.copy_of(dense.array)


def as_pytorch_runs(ctx: Context) -> contextlib.AbstractContextManager[None]:
    """A block whose kernels use PyTorch's number of threads, or its stream."""
    if ctx is CPU:
        return on_pytorchs_threads()
    return tensors.on_current_stream(ctx.device_id)
