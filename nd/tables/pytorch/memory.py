"""Lets kernels work on tensors."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import torch

from nd.optim.pytorch import tensors
from opreg.core.dtypes import as_dtype
from opreg.device import threads
from opreg.device.context import CPU, Context
from opreg.storage import Dense

F = TypeVar("F", bound=Callable[..., object])


def never_compiled(function: F) -> F:
    """torch.compile breaks its graph at the function, and runs it as it is."""
    wrapped: F = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return wrapped


def dense_of(tensor: torch.Tensor) -> Dense:
    """The tensor's values as plain storage: its own memory, if that will do."""
    tensor = tensor.resolve_neg().contiguous()
    dense = tensors._shared(tensor, as_dtype(str(tensor.dtype).removeprefix("torch.")))
    return dense if dense.plain else Dense.copy_of(dense.array)


def as_pytorch_runs(ctx: Context) -> contextlib.AbstractContextManager[None]:
    """A block whose kernels use PyTorch's number of threads, or its stream."""
    if ctx is CPU:
        return threads.num_threads(torch.get_num_threads())
    return tensors.on_current_stream(ctx.device_id)
