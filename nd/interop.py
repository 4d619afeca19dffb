"""Shares memory with other libraries through DLPack, and takes arrays apart for pickle."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np

from nd.arrays.handle import Handle, storage_of, wrap
from opreg.core.dtypes import is_bfloat16, named
from opreg.core.errors import OpregAttributeError, OpregError, OpregTypeError, OpregValueError
from opreg.core.inference import Shape
from opreg.device.context import CPU, Context, activated, array_module, as_context, gpu, moved
from opreg.device.gpus import synchronize
from opreg.device.memory import note_writes, shared_memory
from opreg.storage import Csr, Dense, RowSparse, Storage

if TYPE_CHECKING:
    from nd.ndarray import NDArray

PICKLE_VERSION = 1

# From dlpack.h.
_HOST, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_INT, _BFLOAT = 0, 4
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_DEVICE_OFFSET, _TYPE_OFFSET = 8, 20

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule"


def _field(capsule: Any, offset: int, kind: Any) -> Any:
    """A field of the tensor in a capsule, which can be read and written."""
    name = _capsule_name(capsule) if _is_capsule(capsule) else None
    if name not in _TENSOR_OFFSETS:
        raise OpregValueError("this is not a DLPack capsule, or it has been used already")
    return kind.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name] + offset)


def _dense(storage: Storage) -> Dense:
    if not isinstance(storage, Dense):
        raise OpregTypeError(f"DLPack holds dense arrays, not {storage.spec.stype} ones")
    return storage


def device_of(storage: Storage) -> tuple[int, int]:
    ctx = _dense(storage).spec.ctx
    return (_HOST if ctx is CPU else _CUDA), ctx.device_id


def capsule_of(storage: Storage, options: dict[str, Any]) -> Any:
    """NumPy's DLPack lacks bfloat16, so that travels as int16 with its type code rewritten."""
    array = _dense(storage).array
    shared_memory(array, storage.memory)
    with activated(storage.spec.ctx):
        if not is_bfloat16(storage.spec.dtype):
            return array.__dlpack__(**options)
        capsule = array.view(np.int16).__dlpack__(**options)
    _field(capsule, _TYPE_OFFSET, ctypes.c_uint8).value = _BFLOAT
    return capsule


def cuda_interface_of(storage: Storage) -> dict[str, Any]:
    """Libraries tell a GPU array by whether it has the attribute, so no other array may."""
    spec = storage.spec
    if spec.ctx is CPU or not isinstance(storage, Dense) or is_bfloat16(spec.dtype):
        raise OpregAttributeError(f"__cuda_array_interface__ cannot describe {spec}")
    shared_memory(storage.array, storage.memory)
    with activated(spec.ctx):  # It names the device's current stream.
        return dict(storage.array.__cuda_array_interface__)


class _Producer:
    """Stands before another library's array, or a bare capsule, and shows bfloat16 as int16."""

    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat = source, False

    def __dlpack_device__(self) -> tuple[int, int]:
        if _is_capsule(self.source):
            kind, number = _field(self.source, _DEVICE_OFFSET, ctypes.c_int32 * 2)
        else:
            kind, number = self.source.__dlpack_device__()
        return kind, number

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source if _is_capsule(self.source) else self.source.__dlpack__(**options)
        code = _field(capsule, _TYPE_OFFSET, ctypes.c_uint8)
        self.is_bfloat = code.value == _BFLOAT
        if self.is_bfloat:
            code.value = _INT
        return capsule


def from_dlpack(source: Any) -> NDArray:
    """An array that shares its memory with another library's.

    Args:
        source: A NumPy, PyTorch or CuPy array, or a DLPack capsule.

    Example:
        >>> tensor = torch.zeros(2)
        >>> nd.from_dlpack(tensor)[:] = 5
        >>> tensor
        tensor([5., 5.])
    """
    if isinstance(source, Handle):
        return wrap(_dense(source._storage))
    if isinstance(source, np.ndarray):
        return wrap(Dense.sharing(source))
    if not (_is_capsule(source) or hasattr(source, "__dlpack__")):
        raise OpregTypeError(f"from_dlpack: {type(source).__name__} does not support DLPack")
    producer = _Producer(source)
    kind, number = producer.__dlpack_device__()
    if kind not in (_HOST, _PINNED, _CUDA, _MANAGED):
        raise OpregValueError(f"from_dlpack: device type {kind} is neither the CPU nor CUDA")
    ctx = CPU if kind in (_HOST, _PINNED) else gpu(number)
    try:
        with activated(ctx):
            array = array_module(ctx).from_dlpack(producer)
    except (BufferError, RuntimeError) as error:
        if isinstance(error, OpregError):
            raise
        raise OpregValueError(f"from_dlpack: {error}") from None
    return wrap(Dense.sharing(array.view(named("bfloat16")) if producer.is_bfloat else array))


def to_dlpack_for_read(data: NDArray) -> Any:
    """A DLPack capsule over an array's memory. Most libraries now take the array itself.

    Args:
        data: A dense array.

    Example:
        >>> torch.from_dlpack(nd.to_dlpack_for_read(nd.ones(2)))
        tensor([1., 1.])
    """
    return capsule_of(storage_of(data), {})


def to_dlpack_for_write(data: NDArray) -> Any:
    """A DLPack capsule over an array's memory, which autograd then takes to be overwritten.

    Args:
        data: A dense array.

    Example:
        >>> x = nd.zeros(2)
        >>> torch.from_dlpack(nd.to_dlpack_for_write(x))[0] = 5
        >>> x
        [5. 0.]
        <NDArray 2 float32 @cpu(0)>
    """
    capsule = to_dlpack_for_read(data)
    note_writes([storage_of(data).memory])
    return capsule


def from_numpy(ndarray: Any, zero_copy: bool = True) -> NDArray:
    """An array with the values and the dtype of a NumPy array.

    Args:
        ndarray: The NumPy array.
        zero_copy: Whether to share its memory, rather than copy it.

    Example:
        >>> values = np.zeros(2)
        >>> nd.from_numpy(values)[:] = 5
        >>> values
        array([5., 5.])
    """
    if not isinstance(ndarray, np.ndarray):
        raise OpregTypeError(f"from_numpy takes a NumPy array, not {type(ndarray).__name__}")
    return wrap(Dense.sharing(ndarray) if zero_copy else Dense.copy_of(ndarray))


def waitall() -> None:
    """Returns once every array is computed. On the CPU they always are.

    Example:
        >>> product = nd.dot(nd.ones((64, 64)), nd.ones((64, 64)))
        >>> nd.waitall()  # before reading a clock
    """
    synchronize()


def pickled(storage: Any) -> tuple[Any, ...]:
    """The arguments of unpickled()."""
    parts = [storage.buffer()]
    if isinstance(storage, RowSparse):
        parts.append(storage.rows.array)
    elif isinstance(storage, Csr):
        parts += storage.columns, storage.indptr
    spec = storage.spec
    return PICKLE_VERSION, spec.stype, spec.shape, spec.ctx, [moved(part, CPU) for part in parts]


def unpickled(version: int, stype: str, shape: Shape, ctx: Context, parts: list[Any]) -> NDArray:
    """Stored pickles name this function, so it stays where it is."""
    if version != PICKLE_VERSION:
        raise OpregValueError(f"this opreg cannot read version {version} of an array's pickle")
    values, *indices = [moved(part, as_context(ctx)) for part in parts]
    if stype == "default":
        return wrap(Dense.copy_of(values))
    kind: Any = Csr if stype == "csr" else RowSparse
    return wrap(kind.from_parts(values, *indices, shape))
