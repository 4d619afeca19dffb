"""The engine's front for PyTorch's tensors.

Their memory is reached by address. Tensor.numpy() would be slower, refuses bfloat16, and stops the
storage from ever being resized.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from nd.optim.front import IRREGULAR, Survey
from opreg.context import CPU, Context, activated, gpu
from opreg.dtypes import FLOAT64, FLOAT_NAMES, INT64, DType, as_dtype
from opreg.errors import OpregTypeError, OpregValueError, placed
from opreg.gpus import load_cupy
from opreg.inference import Shape
from opreg.memory import allocate
from opreg.packages import import_extra
from opreg.storage import Dense, RowSlices, Storage, spec_of
from opreg.storage.borrowed import borrowed

if TYPE_CHECKING:
    import torch as torch
else:
    torch = import_extra("torch", "torch")

_FLOATS = {getattr(torch, name): name for name in FLOAT_NAMES}
_address, _strides = torch.Tensor.data_ptr, torch.Tensor.stride
_size, _dtype, _STRIDED = torch.Tensor.numel, operator.attrgetter("dtype"), torch.strided


def dtype_of(tensor: Any) -> DType:
    if not isinstance(tensor, torch.Tensor):
        raise OpregTypeError(f"expected a Tensor, not {type(tensor).__name__}")
    if tensor.dtype not in _FLOATS:
        raise OpregTypeError(f"{tensor.dtype} is not supported; use real floats of 16 to 64 bits")
    return as_dtype(_FLOATS[tensor.dtype])


def _context_of(tensor: torch.Tensor) -> Context:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise OpregValueError(f"the device {tensor.device} is not supported; use cpu or cuda")
    return CPU if tensor.is_cpu else gpu(tensor.get_device())


def _shared(tensor: torch.Tensor, dtype: DType) -> Dense:
    """The tensor's own memory, which the result keeps alive even if the tensor moves on."""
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


def copy_for(value: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
    """A dense copy of a saved state, in its own precision, beside param."""
    copy = Tensors().zeros(param, tuple(value.shape), dtype_of(value))
    return copy.copy_(value.detach().to_dense())


class Tensors:
    count_dtype = FLOAT64  # PyTorch's own float32 stops counting at 2**24.

    def storage(self, array: Any) -> Dense:
        return _shared(array, dtype_of(array))

    def gradient(self, array: Any) -> Storage:
        with placed("its gradient"):
            if not array.is_sparse:
                return self.storage(array.resolve_neg())
            if array.sparse_dim() != 1:
                raise OpregValueError(
                    f"it is sparse in {array.sparse_dim()} dimensions, and only rows may be; "
                    "convert it with to_dense()"
                )
            ids = _shared(array._indices(), INT64).array[0]
            return RowSlices.from_parts(self.storage(array._values()), ids, tuple(array.shape))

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

    def survey(self, params: Sequence[Any]) -> Survey:
        gradients, layouts, addresses = [param.grad for param in params], list[Any](), []
        for grad in gradients:
            if grad is None or grad.layout is not _STRIDED:
                layouts.append(None if grad is None else IRREGULAR)
                addresses.append(0)
            else:
                # PyTorch holds a gradient to its parameter's shape, and a size is quicker to get.
                layouts.append((grad.dtype, grad.numel(), grad.stride(), grad.get_device()))
                addresses.append(grad.data_ptr())
        return Survey(gradients, layouts, addresses)

    def fingerprint(self, params: Sequence[Any], states: Sequence[Any]) -> object:
        # Members keep the storage that they use alive, so an equal address means the same memory.
        queries: tuple[Any, ...] = (_address, _strides, _size, _dtype)
        return [list(map(_address, states)), *(list(map(query, params)) for query in queries)]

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
        with activated(gpu(device)):
            before.use()


def cuda_devices(groups: Sequence[Any]) -> set[int]:
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return set()
    return {param.get_device() for group in groups for param in group["params"] if param.is_cuda}
