"""Tensors as storage, and storage as tensors.

A tensor's memory is reached by address. Tensor.numpy() would be slower, refuses bfloat16, and stops
the storage from ever being resized.
"""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils.dlpack import from_dlpack

from opreg import Array
from opreg.core.dtypes import FLOAT_NAMES, DType, as_dtype
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.inference import Shape
from opreg.device.context import CPU, Context, gpu, num_gpus
from opreg.device.memory import prefer_huge_pages
from opreg.storage import Dense, spec_of
from opreg.storage.borrowed import borrowed, host_array

# Integers are the codes of 8-bit states. A complex number is two floats, along a last axis.
_DTYPES = {getattr(torch, name): name for name in (*FLOAT_NAMES, "int8", "int16")}
COMPLEX = {real.to_complex(): real for real in (torch.float16, torch.float32, torch.float64)}
_DTYPES |= {pair: _DTYPES[real] for pair, real in COMPLEX.items()}
_LARGE = 1 << 22
FLOATS = frozenset(getattr(torch, name) for name in FLOAT_NAMES)
NO_CUPY = "CUDA needs CuPy, from the extra cuda12 or cuda13"
F = TypeVar("F", bound=Callable[..., object])


class LazyTensor(torch.Tensor):
    """A subclass of ours, whose values are not all in its memory until they are asked for."""

    def _plain(self) -> torch.Tensor:
        """An ordinary tensor with those values, to which writes count."""
        raise NotImplementedError


def never_compiled(function: F) -> F:
    """torch.compile breaks its graph at the function, and runs it as it is."""
    wrapped: F = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return wrapped


def is_reachable(tensor: torch.Tensor) -> bool:
    """Whether kernels can run on its device. CUDA takes a CuPy that works."""
    return (tensor.is_cpu or tensor.is_cuda) and (context_of(tensor) is CPU or num_gpus() > 0)


def dtype_of(tensor: Any) -> DType:
    if not isinstance(tensor, torch.Tensor):
        raise OpregTypeError(f"expected a Tensor, not {type(tensor).__name__}")
    if tensor.dtype not in _DTYPES:
        raise OpregTypeError(f"{tensor.dtype} is not supported; use floats of 16 to 64 bits")
    return as_dtype(_DTYPES[tensor.dtype])  # bfloat16 imports a library that is slow to load.


def shape_of(tensor: torch.Tensor) -> Shape:
    return (*tensor.shape, 2) if tensor.dtype in COMPLEX else tuple(tensor.shape)


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why kernels cannot work on the tensor's own memory."""
    own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if own_dispatch and not isinstance(tensor, LazyTensor):
        return f"a {type(tensor).__name__} has no memory that kernels can reach"
    if torch.nn.parameter.is_lazy(tensor):
        return None  # It has no gradient until it has memory.
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"the device {tensor.device} is not supported; use cpu or cuda"
    if not is_reachable(tensor):
        return NO_CUPY
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "it must be dense, though a gradient need not"
    if tensor.is_neg() or tensor.is_conj():
        return "it is a negated or conjugate view"
    return None


def lists_elements(gradient: torch.Tensor | None) -> bool:
    """Whether it is sparse in another way than by rows."""
    return type(gradient) is torch.Tensor and gradient.is_sparse and gradient.sparse_dim() != 1


def context_of(tensor: torch.Tensor) -> Context:
    return CPU if tensor.is_cpu else gpu(tensor.get_device())


def shared(tensor: torch.Tensor, dtype: DType, keeper: object = None) -> Dense:
    """The tensor's own memory. The result holds its storage, or a keeper that does."""
    if isinstance(tensor, LazyTensor):
        tensor = tensor._plain()
    if reason := obstacle(tensor):
        raise OpregValueError(reason)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach())
    spec = spec_of(tuple(tensor.shape), dtype, "default", context_of(tensor))
    address, owner, size = tensor.data_ptr(), tensor.untyped_storage(), dtype.itemsize
    strides, length = None, spec.nbytes
    if not tensor.is_contiguous():
        strides = [step * size for step in tensor.stride()]
        length = size + sum((n - 1) * step for n, step in zip(spec.shape, strides, strict=True))
    if spec.size and (tensor.storage_offset() * size + length > owner.nbytes() or not address):
        raise OpregValueError("its storage has been freed, or is smaller than its shape needs")
    return borrowed(address, spec, strides, keeper or owner)


@functools.cache
def _any_dtype(dtype: torch.dtype) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."))


def array_of(tensor: torch.Tensor) -> Array:
    """The tensor's values as a plain NumPy or CuPy array: on its own memory, if that will do."""
    if type(tensor) is torch.Tensor and context_of(tensor) is CPU and tensor.is_contiguous():
        # A lookup's tensors are nearly always these, and the general way shows in its time.
        dtype, owner, address = (
            _any_dtype(tensor.dtype),
            tensor.untyped_storage(),
            tensor.data_ptr(),
        )
        whole = address and address + tensor.nbytes <= owner.data_ptr() + owner.nbytes()
        if whole and not (tensor.is_neg() or address % dtype.itemsize):
            return host_array(address, tensor.shape, dtype, None, owner)
    tensor = tensor.resolve_neg().contiguous()
    dense = shared(tensor, _any_dtype(tensor.dtype))
    return (dense if dense.plain else Dense.copy_of(dense.array)).array


def strided_array_of(tensor: torch.Tensor) -> Array:
    """The same with the tensor's own strides."""
    return shared(tensor.resolve_neg(), _any_dtype(tensor.dtype)).array


def dense_of(tensor: torch.Tensor) -> Dense:
    return Dense(array_of(tensor))


def tensor_over(dense: Dense) -> torch.Tensor:
    """DLPack does not carry NumPy's bfloat16, so all go as integers."""
    dtype = dense.spec.dtype
    with torch.inference_mode(False):
        bits = from_dlpack(dense.array.view(f"i{dtype.itemsize}"))
        return bits.view(getattr(torch, dtype.name)).detach()


def cleared(new: torch.Tensor) -> torch.Tensor:
    """Fills a tensor with zeros that, on Linux, cost no memory until their rows are touched."""
    if sys.platform != "linux" or not new.is_cpu or new.nbytes < _LARGE:
        return new.zero_()
    # Pages that are given back to the system come again as zeros.
    head, tail = -new.data_ptr() % mmap.PAGESIZE, (new.data_ptr() + new.nbytes) % mmap.PAGESIZE
    pages = ctypes.c_void_p(new.data_ptr() + head), ctypes.c_size_t(new.nbytes - head - tail)
    if ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED):
        return new.zero_()
    prefer_huge_pages(new.data_ptr(), new.nbytes)
    ctypes.memset(new.data_ptr(), 0, head)
    ctypes.memset(new.data_ptr() + new.nbytes - tail, 0, tail)
    return new
