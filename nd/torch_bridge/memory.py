"""Tensors as storage, and storage as tensors.

A tensor's memory is reached by address. Tensor.numpy() would be slower, refuses bfloat16, and stops
the storage from ever being resized.
"""

import ctypes
import mmap
import sys
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from opreg.core.dtypes import FLOAT_NAMES, DType, as_dtype
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.inference import Shape
from opreg.device.context import CPU, Context, gpu
from opreg.device.memory import prefer_huge_pages
from opreg.storage import Dense, Storage, spec_of
from opreg.storage.borrowed import borrowed

# Integers are the codes of 8-bit states. A complex number is two floats, along a last axis.
_DTYPES = {getattr(torch, name): as_dtype(name) for name in (*FLOAT_NAMES, "int8", "int16")}
COMPLEX = {real.to_complex(): real for real in (torch.float16, torch.float32, torch.float64)}
_DTYPES |= {pair: _DTYPES[real] for pair, real in COMPLEX.items()}
_LARGE = 1 << 22


class TableTensor(torch.Tensor):
    """A weight, state or gradient of one of opreg.torch_nn's tables, as a step needs to know it."""

    def _plain(self) -> torch.Tensor:
        """An ordinary tensor on the same memory, with every row there and up to date."""
        raise NotImplementedError

    def _table_to_step(self) -> Any:
        return None

    def _column(self) -> Dense | None:
        """Its memory as it is, if the table itself made that."""
        return None

    def _slices(self) -> Storage | None:
        """A gradient as its lookups left it, if it still is."""
        return None


def dtype_of(tensor: Any) -> DType:
    if not isinstance(tensor, torch.Tensor):
        raise OpregTypeError(f"expected a Tensor, not {type(tensor).__name__}")
    if tensor.dtype not in _DTYPES:
        raise OpregTypeError(f"{tensor.dtype} is not supported; use floats of 16 to 64 bits")
    return _DTYPES[tensor.dtype]


def shape_of(tensor: torch.Tensor) -> Shape:
    return (*tensor.shape, 2) if tensor.dtype in COMPLEX else tuple(tensor.shape)


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why kernels cannot work on the tensor's own memory."""
    own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if own_dispatch and not isinstance(tensor, TableTensor):
        return f"a {type(tensor).__name__} has no memory that kernels can reach"
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"the device {tensor.device} is not supported; use cpu or cuda"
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


def shared(tensor: torch.Tensor, dtype: DType) -> Dense:
    """The tensor's own memory, which the result keeps alive even if the tensor moves on."""
    if isinstance(tensor, TableTensor):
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
    return borrowed(address, spec, strides, owner)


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
