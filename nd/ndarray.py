"""The dense array, which the sparse ones extend."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from nd import autograd, interop
from nd.arrays import indexing
from nd.arrays.conversion import overwrite
from nd.arrays.handle import Handle, storage_of, wrap
from nd.runtime import tape
from nd.runtime.invoke import call
from operators.syntax import Arithmetic, add, divide, modulo, multiply, power, subtract
from opreg.core.dtypes import as_dtype, is_float
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.inference import Shape
from opreg.core.registry import get_op
from opreg.device.context import CPU, Context, activated, as_context, moved
from opreg.device.gpus import synchronize
from opreg.device.memory import shared_memory
from opreg.runtime.dispatch import plan_for
from opreg.storage import Dense, converted
from opreg.storage.exactness import WIDEN, report_changes, warn_of_rounding

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

__all__ = ["NDArray", "storage_of", "wrap"]


class _Overwritten(Arithmetic):
    """The left side of an operator in place. It picks the same op, and makes its array the out."""

    _broadcasts = True

    def __init__(self, array: NDArray) -> None:
        self.array, self.shape, self.stype = array, array.shape, array.stype

    def _apply(self, op_name: str, *args: Any, **params: Any) -> Any:
        return call(op_name, self.array, *args, out=self.array, **params)

    def _integer(self, number: int, exact: bool) -> Any:
        return self.array._integer(number, exact)


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda array, other: function(_Overwritten(array), other)


class NDArray(Handle, Arithmetic, holds=Dense):
    """An array on one device. `nd.array`, `nd.zeros` and the ops make them.

    It takes Python's operators and NumPy's indexing. docs/arrays.md says where it differs from a
    NumPy array.

    Attributes:
        grad: Its gradient, or None. `backward()` sets it, optimizers read it, and you may assign
            it.

    Example:
        >>> x = nd.array([[1, 2], [3, 4]])
        >>> x[0] *= 10
        >>> (x + 1).sum(axis=1)
        [32.  9.]
        <NDArray 2 float32 @cpu(0)>
    """

    __slots__ = ()
    _broadcasts = True

    def _apply(self, op_name: str, *args: Any, **params: Any) -> Any:
        return call(op_name, self, *args, **params)

    def _integer(self, number: int, exact: bool) -> Any:
        dtype = self._storage.spec.dtype
        if not is_float(dtype) or abs(number) > sys.float_info.max:
            return super()._integer(number, exact)
        if exact:
            warn_of_rounding(number, dtype)
        return float(number)

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        shape: Shape = self._storage.spec.shape
        return shape

    @property
    def size(self) -> int:
        """The number of elements."""
        size: int = self._storage.spec.size
        return size

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """NumPy's scalar type, such as np.float32."""
        return self._storage.spec.dtype.type

    @property
    def stype(self) -> str:
        """The storage type: "default", "row_sparse" or "csr"."""
        stype: str = self._storage.spec.stype
        return stype

    @property
    def context(self) -> Context:
        """The device that holds the array."""
        ctx: Context = self._storage.spec.ctx
        return ctx

    ctx = context

    def __len__(self) -> int:
        if not self.shape:
            raise OpregTypeError("an array of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[NDArray]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"{self._preview()}\n<{self._summary()}>"

    def _preview(self) -> str:
        return str(moved(self._storage.array, CPU))

    def _summary(self) -> str:
        shape = "x".join(map(str, self.shape)) or "scalar"
        return f"{type(self).__name__} {shape} {self._storage.spec.dtype} @{self.context}"

    # Values out

    def asnumpy(self) -> Any:
        """A dense NumPy copy."""
        values = moved(self._storage.to_dense(), CPU)
        return values.astype(self.dtype, order="C", copy=values is self._storage.buffer())

    def asscalar(self) -> Any:
        """The only element, as a NumPy scalar."""
        if self.size != 1:
            raise OpregValueError(f"an array of shape {self.shape} is not one number")
        return self.asnumpy().reshape(())[()]

    def __bool__(self) -> bool:
        return bool(self.size and self.asscalar())

    def __float__(self) -> float:
        return float(self.asscalar())

    def __int__(self) -> int:
        return int(self.asscalar())

    def wait_to_read(self) -> None:
        """Returns once the values are computed. On the CPU they always are."""
        if self._storage.spec.ctx is not CPU:
            synchronize(self.context.device_id)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        shareable = type(self._storage) is Dense and self.context is CPU
        if copy is False and not shareable:
            raise OpregValueError(f"NumPy can only have a copy of {self._summary()}")
        if shareable:
            shared_memory(self._storage.array, self._storage.memory)
            return np.array(self._storage.array.view(), dtype, copy=copy)
        return np.asarray(self.asnumpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return interop.capsule_of(self._storage, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return interop.device_of(self._storage)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return interop.cuda_interface_of(self._storage)

    to_dlpack_for_read = interop.to_dlpack_for_read
    to_dlpack_for_write = interop.to_dlpack_for_write

    def __reduce__(self) -> tuple[Any, ...]:
        return interop.unpickled, interop.pickled(self._storage)

    # Copies and views

    def _converted(self, **changes: Any) -> NDArray:
        spec = self._storage.spec
        result = wrap(converted(self._storage, spec.but(**changes)))
        return tape.linked(
            self, result, lambda grad: grad._converted(dtype=spec.dtype, ctx=spec.ctx)
        )

    def copy(self) -> NDArray:
        """A copy, on the same device and with the same storage type."""
        return self._converted()

    def astype(self, dtype: Any, copy: bool = True) -> NDArray:
        """The values in another dtype, and the same storage type.

        Args:
            dtype: The new element type.
            copy: Whether to copy an array that has that type already.
        """
        dtype = as_dtype(dtype)
        return self._converted(dtype=dtype) if copy or dtype != self.dtype else self

    def tostype(self, stype: str) -> NDArray:
        """A copy with the storage type "default", "row_sparse" or "csr"."""
        result: NDArray = call("cast_storage", self, stype=stype)
        return result

    def as_in_context(self, context: Context) -> NDArray:
        """The array itself if it is on that device, and otherwise a copy there."""
        return self if as_context(context) == self.context else self.copyto(context)

    def copyto(self, other: NDArray | Context) -> NDArray:
        """Copies the values into an array of the same shape, or into a new one on a device."""
        if isinstance(other, Context):
            return self._converted(ctx=as_context(other))
        target, spec = storage_of(other), self._storage.spec
        if target.spec.shape != spec.shape:
            raise OpregValueError(f"copyto: cannot copy shape {spec.shape} into {other.shape}")
        tape.require_untracked("copyto", other)
        if not (is_float(spec.dtype) and is_float(target.spec.dtype)):
            report_changes(self._storage.buffer(), target.spec.dtype, WIDEN)
        overwrite(target, self._storage)
        return tape.linked(
            self, other, lambda grad: grad._converted(dtype=spec.dtype, ctx=spec.ctx)
        )

    def reshape(self, *sizes: Any, shape: Any = None, reverse: bool = False) -> NDArray:
        """A view with another shape, which may hold the special sizes of the op `reshape`.

        Args:
            *sizes, shape: The new shape, as separate sizes or as one tuple. A size of -1 is
                inferred, and 0 keeps the size of that axis.
            reverse: Whether special sizes are matched to the old axes from the right.

        Example:
            >>> nd.arange(6).reshape(2, -1).shape
            (2, 3)
        """
        if (shape is None) == (not sizes):
            raise OpregTypeError("reshape: give the shape once, as sizes or as a tuple")
        if shape is None:
            shape = sizes[0] if len(sizes) == 1 else sizes
        dense = type(self._storage) is Dense
        result: NDArray = self._reshaped_by("Reshape", dense, shape=shape, reverse=reverse)
        return result

    def _reshaped_by(self, op_name: str, inplace: bool, **params: Any) -> Any:
        if not inplace:
            return call(op_name, self, **params)
        op = get_op(op_name)
        return self._viewed_as(
            plan_for(op, op.parse(params), [self._storage.spec]).outputs[0].shape
        )

    def flatten(self, inplace: bool = False, **params: Any) -> Any:
        """The op flatten, which copies; with inplace, a view."""
        return self._reshaped_by("flatten", inplace, **params)

    def squeeze(self, axis: Any = None, inplace: bool = False, **params: Any) -> Any:
        """The op squeeze, which copies; with inplace, a view."""
        return self._reshaped_by("squeeze", inplace, axis=axis, **params)

    def expand_dims(self, axis: int, inplace: bool = False, **params: Any) -> Any:
        """The op expand_dims, which copies; with inplace, a view."""
        return self._reshaped_by("expand_dims", inplace, axis=axis, **params)

    def _viewed_as(self, shape: Shape) -> NDArray:
        dense = self if type(self._storage) is Dense else self.tostype("default")
        source, before = dense._storage, self.shape
        with activated(self.context):
            result = wrap(source.view(source.array.reshape(shape)))
        return tape.linked(dense, result, lambda grad: grad._viewed_as(before))

    def __getitem__(self, key: Any) -> NDArray:
        result: NDArray = indexing.get_item(self, key)
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.set_item(self, key, value)

    @property
    def T(self) -> NDArray:
        """A copy with the axes reversed. A vector is its own transpose."""
        return self if self.ndim < 2 else self.transpose()

    __iadd__, __isub__, __imul__ = map(_in_place, (add, subtract, multiply))
    __itruediv__, __imod__, __ipow__ = map(_in_place, (divide, modulo, power))

    # Autograd

    def attach_grad(self, grad_req: str = "write", stype: str | None = None) -> None:
        """Makes `backward()` set `grad`, which starts as zeros.

        Args:
            grad_req: Whether each backward pass replaces the gradient ("write"), adds to it ("add")
                or leaves it ("null").
            stype: The gradient's storage type, by default the array's.
        """
        autograd.attach(self, grad_req, stype)

    def detach(self) -> NDArray:
        """The same memory, through which no gradient flows."""
        return wrap(self._storage)

    def backward(
        self, out_grad: NDArray | None = None, retain_graph: bool = False, train_mode: bool = True
    ) -> None:
        """Sets the gradients of the arrays that this one was computed from.

        Args:
            out_grad: The gradient of this array, by default ones.
            retain_graph: Whether to keep the record of the calls, for another backward pass.
            train_mode: Whether the gradients are computed in train mode.

        Example:
            >>> x = nd.array([1, 2])
            >>> x.attach_grad()
            >>> with mx.autograd.record():
            ...     loss = (x * x).sum()
            >>> loss.backward()
            >>> x.grad
            [2. 4.]
            <NDArray 2 float32 @cpu(0)>
        """
        autograd.backward([self], [out_grad], retain_graph, train_mode)
