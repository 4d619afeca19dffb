"""What all storage has in common, and dense storage."""

import functools
import itertools
import math
import weakref
from typing import Any

import numpy as np

from opreg.core.dtypes import DType, as_dtype
from opreg.core.errors import OpregValueError
from opreg.core.forking import forkable_lock
from opreg.core.inference import MAX_RANK, Shape
from opreg.device.context import CPU, Context, activated, context_of
from opreg.device.memory import Memory, address_of, allocate, shared_memory


class Spec:
    """An array without its values. Equal specs are one object, so plans are quick to look up."""

    __slots__ = ("__weakref__", "ctx", "dtype", "nbytes", "shape", "size", "stype", "width")

    def __init__(self, shape: Shape, dtype: DType, stype: str, ctx: Context) -> None:
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            raise OpregValueError(f"a shape has up to {MAX_RANK} sizes, none negative: {shape}")
        if math.prod(size or 1 for size in shape) * dtype.itemsize >= 2**63:
            raise OpregValueError(f"the shape {shape} is too large to index")
        if (stype == "csr" and len(shape) != 2) or (stype != "default" and not shape):
            raise OpregValueError(f"a {stype} array cannot have the shape {shape}")
        self.shape, self.dtype, self.stype, self.ctx = shape, dtype, stype, ctx
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.width = math.prod(shape[1:])
        """The number of elements in a row."""

    def __repr__(self) -> str:
        return f"{self.stype} {self.dtype}{list(self.shape)} on {self.ctx}"

    def but(
        self,
        *,
        shape: Shape | None = None,
        dtype: DType | None = None,
        stype: str | None = None,
        ctx: Context | None = None,
    ) -> "Spec":
        """The spec with some other fields."""
        return spec_of(
            self.shape if shape is None else shape,
            self.dtype if dtype is None else dtype,
            self.stype if stype is None else stype,
            ctx or self.ctx,
        )


_specs: weakref.WeakValueDictionary[Any, Spec] = weakref.WeakValueDictionary()
_interning = forkable_lock()
_serials = itertools.count()


@functools.lru_cache(maxsize=1024)  # Making a spec costs more than a small array does.
def spec_of(shape: Shape, dtype: DType, stype: str, ctx: Context) -> Spec:
    """The one Spec with these fields."""
    spec = Spec(tuple(map(int, shape)), dtype, stype, ctx)
    with _interning:
        return _specs.setdefault((shape, dtype, stype, ctx), spec)


@functools.lru_cache(maxsize=1024)
def _dense_spec(shape: Shape, dtype: DType, ctx: Context) -> Spec:
    return spec_of(shape, as_dtype(dtype), "default", ctx)


class Storage:
    """The values of an array. Its spec never changes; what a sparse one stores may."""

    __slots__ = ("memory", "owner", "spec")

    spec: Spec
    memory: Memory
    owner: Memory | None
    """The memory, if it is ours and laid out plainly. Two such owners never overlap."""

    def to_dense(self) -> Any:
        """The values as a NumPy or CuPy array, which may be the storage's own."""
        raise NotImplementedError

    def buffer(self) -> Any:
        """The array of stored values."""
        raise NotImplementedError

    def backing(self) -> Any:
        """An array that covers the stored values in any order, at no cost."""
        return self.buffer()


class Dense(Storage):
    """Storage over a NumPy or CuPy array, with its address and layout noted once."""

    __slots__ = ("address", "array", "plain", "serial")

    def __init__(self, array: Any, memory: Memory | None = None, *, owned: bool = False) -> None:
        """Shares array. Pass owned=True only if nothing outside `memory` can overlap it."""
        on_host = isinstance(array, np.ndarray)
        # A view of our own cannot be reshaped behind our back, and pins the base's size.
        self.array = array = array.view(np.ndarray) if on_host else array.view()
        dtype, flags = array.dtype, array.flags
        self.spec = _dense_spec(array.shape, dtype, CPU if on_host else context_of(array))
        self.address = address = address_of(array)
        self.plain: bool = flags.c_contiguous and dtype.isnative and address % dtype.itemsize == 0
        """Whether a kernel can walk it."""
        self.serial = next(_serials)
        """Names it, for caches that must not keep it alive."""
        self.memory = memory or Memory()
        trusted = owned and self.plain and (not on_host or flags.writeable)
        self.owner = self.memory if trusted else None

    @classmethod
    def empty(cls, spec: Spec, *, zeroed: bool = False) -> "Dense":
        """Every op's result is made here, so it skips what __init__ must find out."""
        dense = cls.__new__(cls)
        dense.array = array = allocate(spec.shape, spec.dtype, spec.ctx, zeroed=zeroed)
        dense.spec = spec if spec.stype == "default" else spec.but(stype="default")
        dense.address, dense.plain, dense.serial = address_of(array), True, next(_serials)
        dense.memory = dense.owner = Memory()
        return dense

    @classmethod
    def at(cls, array: Any, address: int, ctx: Context = CPU) -> "Dense":
        """As adopt, for an array that is known to be plain and to start at an address."""
        dense = cls.__new__(cls)
        dense.array, dense.spec = array, _dense_spec(array.shape, array.dtype, ctx)
        dense.address, dense.plain, dense.serial = address, True, next(_serials)
        dense.memory = dense.owner = Memory()
        return dense

    @classmethod
    def copy_of(cls, array: Any, dtype: DType | None = None) -> "Dense":
        """Plain storage with the values of a NumPy or CuPy array, on the same device."""
        ctx = context_of(array)
        copy = cls.empty(_dense_spec(array.shape, array.dtype if dtype is None else dtype, ctx))
        with activated(ctx):
            copy.array[...] = array
        return copy

    @classmethod
    def adopt(cls, array: Any) -> "Dense":
        """Plain storage from a freshly made array that nobody else holds."""
        dense = cls(np.asarray(array) if isinstance(array, np.generic) else array, owned=True)
        return dense if dense.owner else cls.copy_of(array)

    @classmethod
    def sharing(cls, array: Any) -> "Dense":
        """Storage over a user's NumPy or CuPy array, which may be borrowed many times."""
        return cls(array, shared_memory(array))

    def view(self, array: Any) -> "Dense":
        """Storage for a view of this one's array."""
        return Dense(array, self.memory, owned=self.owner is not None)

    def to_dense(self) -> Any:
        return self.array

    def buffer(self) -> Any:
        return self.array


class Outline(Storage):
    """Stands in for an input of which an op needs only the spec, and holds no values."""

    __slots__ = ()

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.memory = self.owner = Memory()

    def buffer(self) -> Any:
        return np.empty(0)
