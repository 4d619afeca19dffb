"""The engine's front for PyTorch's tensors.

Their memory is reached by address. Tensor.numpy() would be slower, refuses bfloat16, and stops the
storage from ever being resized.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from nd.optim.front import IRREGULAR, Survey
from nd.optim.pytorch.layouts import Layouts, TableTensor
from nd.tables.core import TableCore
from opreg.core.dtypes import FLOAT64, FLOAT_NAMES, INT64, DType, as_dtype
from opreg.core.errors import OpregTypeError, OpregValueError, placed
from opreg.core.inference import Shape
from opreg.device.context import CPU, Context, activated, gpu
from opreg.device.gpus import load_cupy
from opreg.device.memory import allocate
from opreg.storage import Dense, RowSlices, RowSparse, Storage, spec_of
from opreg.storage.borrowed import borrowed

_DTYPES = {getattr(torch, name): name for name in (*FLOAT_NAMES, "int8", "int16")}  # with codes
_address = torch.Tensor.data_ptr


def dtype_of(tensor: Any) -> DType:
    if not isinstance(tensor, torch.Tensor):
        raise OpregTypeError(f"expected a Tensor, not {type(tensor).__name__}")
    if tensor.dtype not in _DTYPES:
        raise OpregTypeError(f"{tensor.dtype} is not supported; use real floats of 16 to 64 bits")
    return as_dtype(_DTYPES[tensor.dtype])


def _context_of(tensor: torch.Tensor) -> Context:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise OpregValueError(f"the device {tensor.device} is not supported; use cpu or cuda")
    return CPU if tensor.is_cpu else gpu(tensor.get_device())


def _shared(tensor: torch.Tensor, dtype: DType) -> Dense:
    """The tensor's own memory, which the result keeps alive even if the tensor moves on."""
    if isinstance(tensor, TableTensor):
        tensor = tensor._plain()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise OpregTypeError(f"a {type(tensor).__name__} has no memory that kernels can reach")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise OpregTypeError("only plain dense tensors, and sparse COO gradients, are supported")
    spec = spec_of(tuple(tensor.shape), dtype, "default", _context_of(tensor))
    strides, owner = [step * dtype.itemsize for step in tensor.stride()], tensor.untyped_storage()
    last = sum((size - 1) * step for size, step in zip(spec.shape, strides, strict=True))
    end = last + (int(tensor.storage_offset()) + 1) * dtype.itemsize
    if spec.size and (end > owner.nbytes() or not tensor.data_ptr()):
        raise OpregValueError("its storage has been freed, or is smaller than its shape needs")
    return borrowed(tensor.data_ptr(), spec, strides, owner)


def _rows_of(gradient: torch.Tensor) -> Storage:
    if gradient.sparse_dim() != 1:
        raise OpregValueError(
            f"it is sparse in {gradient.sparse_dim()} dimensions, and only rows may be; "
            "convert it with to_dense()"
        )
    rows, shape = _shared(gradient._indices()[0], INT64), tuple(gradient.shape)
    values, ids = _shared(gradient._values(), dtype_of(gradient)), rows.array
    # Ascending ids need no sorting. Anyone can set PyTorch's flag, so it is only a hint,
    # and on a GPU not worth the wait for its check.
    usable = rows.plain and values.plain and values.spec.shape == (len(ids), *shape[1:])
    hinted = usable and len(ids) and values.spec.ctx is CPU and gradient.is_coalesced()
    if hinted and ids[0] >= 0 and ids[-1] < shape[0] and (ids[:-1] < ids[1:]).all():
        return RowSparse(values, rows, shape)
    return RowSlices.from_parts(values, ids, shape)


def copy_for(value: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
    """A dense copy of a saved state, in its own precision, beside param."""
    copy = Tensors().zeros(param, tuple(value.shape), dtype_of(value))
    return copy.copy_(value.detach().to_dense())


class Tensors:
    count_dtype = FLOAT64  # PyTorch's own float32 stops counting at 2**24.

    def storage(self, array: Any) -> Dense:
        column = array._column() if isinstance(array, TableTensor) else None
        return column or _shared(array, dtype_of(array))

    def table(self, param: Any) -> TableCore | None:
        return param._table_to_step() if isinstance(param, TableTensor) else None

    def gradient(self, array: Any) -> Storage:
        if isinstance(array, TableTensor):
            if slices := array._slices():
                return slices
            array = array._plain()
        with placed("its gradient"):
            return _rows_of(array) if array.is_sparse else self.storage(array.resolve_neg())

    def zeros(self, param: Any, shape: Shape, dtype: DType) -> torch.Tensor:
        whole = shape == param.shape
        like = (
            torch.empty_like(param, device="meta") if whole else torch.empty(shape, device="meta")
        )
        if param.is_cpu and like.numel():
            # Ours are staggered in the cache, and cost no memory until their rows are touched.
            flat = allocate((like.numel(),), dtype, CPU, zeroed=True).view(f"i{dtype.itemsize}")
            return (
                torch.from_numpy(flat)
                .view(getattr(torch, dtype.name))
                .as_strided(shape, like.stride())
                .detach()
            )
        return torch.zeros_like(like, dtype=getattr(torch, dtype.name), device=param.device)

    def counter(self, cell: Any) -> Any:
        return torch.from_numpy(cell)

    def surveyor(self, params: Sequence[Any]) -> Callable[[], Survey]:
        layouts_of = Layouts()

        def survey() -> Survey:
            gradients = [param.grad for param in params]
            layouts = layouts_of(gradients)
            if layouts_of.regular and all(addresses := list(map(_address, gradients))):
                return Survey(gradients, layouts, addresses)
            addresses = [
                _address(g) if dense else 0 for g, dense in zip(gradients, layouts, strict=True)
            ]
            # Without an address it is empty, or has been freed, which gradient() reports.
            layouts = [
                each and (each if at else IRREGULAR)
                for each, at in zip(layouts, addresses, strict=True)
            ]
            return Survey(gradients, layouts, addresses)

        return survey

    def watcher(self, params: Sequence[Any], states: Sequence[Any]) -> Callable[[], bool]:
        # Members keep the storage that they use alive, so an equal address means the same memory.
        layouts_of, tensors = Layouts(), [*params, *states]
        layouts, addresses = layouts_of(params), list(map(_address, tensors))
        return lambda: layouts_of(params) == layouts and list(map(_address, tensors)) == addresses

    def write_noter(self, arrays: Sequence[Any]) -> Callable[[], None]:
        return lambda: torch.autograd.graph.increment_version(arrays)


@contextlib.contextmanager
def on_current_stream(device: int) -> Iterator[None]:
    """Makes CuPy queue its work where PyTorch does, so that neither has to wait for the other."""
    cuda = load_cupy().cuda
    with activated(gpu(device)):
        before = cuda.get_current_stream()
        cuda.Stream.from_external(torch.cuda.current_stream(device)).use()
        try:
            yield
        finally:
            before.use()


def cuda_devices(groups: Sequence[Any]) -> set[int]:
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return set()
    return {param.get_device() for group in groups for param in group["params"] if param.is_cuda}
