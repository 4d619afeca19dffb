"""The double's modules. Each has a name only if CuPy's own module has it."""

import functools
import types

import cupy as real
import cupyx.scipy.sparse as real_sparse
import cupyx.scipy.special as real_special
import numpy as np
import scipy.sparse
import scipy.special

from tests.gpu.double import devices
from tests.gpu.double.arrays import (
    Ufunc,
    computed,
    from_other_device,
    imitation,
    ndarray,
    placed,
    unwrapped,
    wrapped,
)
from tests.gpu.double.host import RawKernel
from tests.gpu.double.limits import check_keywords

CREATING = {"arange", "eye", "full", "identity", "indices", "linspace", "ones", "tri", "zeros"}
_GENERATOR = real.random.Generator  # CuPy looks it up lazily, and would then find the double.
SPARSE_DTYPES = ("bool", "float32", "float64", "complex64", "complex128")


def module(original, model, **own):
    """A stand-in for one of CuPy's modules that borrows from model what `own` does not hold."""

    def missing(name):
        theirs, ours = getattr(original, name), getattr(model, name)
        if isinstance(ours, types.ModuleType):
            raise AttributeError(f"the double has no module {name}")
        if theirs is ours or not callable(ours):
            return ours
        if model is np and isinstance(ours, np.ufunc):
            return Ufunc(name)
        return imitation(name, theirs, ours, creates=name in CREATING)

    for name in own:
        getattr(original, name)
    made = types.ModuleType(original.__name__)
    vars(made).update(own, __getattr__=functools.cache(missing))
    return made


def array(obj, dtype=None, copy=True, order="K", *, blocking=False):
    """The one way from the host, or from another device, to the current one."""
    if isinstance(obj, ndarray):
        if obj.device.id != devices.Device().id:
            obj = from_other_device(obj)
        host = np.array(obj._host, dtype, copy=copy, order=order)
        return obj if host is obj._host else computed("array", host)
    host = np.array(obj, dtype, order=order)
    return computed("array", host.astype(host.dtype.newbyteorder("=")))


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, copy, order or "K")


def empty(shape, dtype=float, order="C"):
    """Never zeros by luck: floats start as NaN, and integers as -1."""
    host = np.empty(shape, dtype, order)
    host.reshape(-1, order="A").view("uint8")[...] = 1 if host.dtype == bool else 0xFF
    devices.allocate(host.nbytes)
    return wrapped(host)


def from_dlpack(array, *, device=None, copy=None):
    _, number = array.__dlpack_device__()
    capsule = array.__dlpack__(stream=1, max_version=(1, 0), copy=copy)
    return placed(np.from_dlpack(types.SimpleNamespace(__dlpack__=lambda **_: capsule)), number)


class Generator:
    def __init__(self, seed=None):
        self._host, self._device = np.random.default_rng(seed), devices.Device().id

    def __getattr__(self, name):
        original = getattr(_GENERATOR, name)
        if self._device != devices.Device().id:
            raise RuntimeError("a generator's state is on a device that is not the current one")
        draw = getattr(self._host, name)
        return imitation(name, original, lambda *a, **k: np.asarray(draw(*a, **k)), creates=True)


class Matrix:
    """A sparse matrix, whose parts are device arrays."""

    __array_ufunc__ = None

    def __init__(self, host):
        if host.dtype.name not in SPARSE_DTYPES:
            raise ValueError(f"Only {', '.join(SPARSE_DTYPES)} are supported")
        self._host, self._device = host, devices.Device().id

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("data", "indices", "indptr", "row", "col"):
            return placed(getattr(self._host, name), self._device)
        original = getattr(getattr(real_sparse, type(self._host).__name__), name)
        if name in ("shape", "ndim", "dtype", "nnz", "format"):
            return getattr(self._host, name)
        if not callable(original):
            return _on_matrices(lambda host: getattr(host, name))(self)

        def method(*arguments, **keywords):
            check_keywords(name, original, keywords)
            return _on_matrices(getattr(type(self._host), name))(self, *arguments, **keywords)

        return method


def _on_matrices(function):
    def part(value):
        if isinstance(value, Matrix):
            unwrapped(value.data)
            return value._host
        return unwrapped(value)

    def call(*arguments, **keywords):
        devices.waits.append("a sparse matrix")
        result = function(*map(part, arguments), **keywords)
        if scipy.sparse.issparse(result):
            return Matrix(result)
        # cuSPARSE's products come in Fortran's order.
        return wrapped(np.asfortranarray(result) if np.ndim(result) == 2 else result)

    return call


for _name in ("add", "sub", "mul", "matmul", "rmatmul", "neg", "getitem"):
    _method = f"__{_name}__"
    setattr(
        Matrix, _method, _on_matrices(lambda host, *rest, name=_method: getattr(host, name)(*rest))
    )

_runtime = module(
    real.cuda.runtime,
    None,
    deviceSynchronize=lambda: devices.waits.append("Device.synchronize"),
    getDevice=lambda: devices.current.device,
    getDeviceCount=lambda: devices.COUNT,
    setDevice=devices.set_device,
)
_driver = module(
    real.cuda.driver, None, ctxGetCurrent=lambda: int(devices.current.device in devices.contexts)
)
_cuda = module(
    real.cuda,
    None,
    Device=devices.Device,
    MemoryPointer=devices.MemoryPointer,
    Stream=devices.Stream,
    UnownedMemory=devices.UnownedMemory,
    driver=_driver,
    get_current_stream=devices.get_current_stream,
    runtime=_runtime,
    using_allocator=devices.using_allocator,
)
cupy = module(
    real,
    np,
    __version__=real.__version__,
    RawKernel=RawKernel,
    array=array,
    asarray=asarray,
    asnumpy=lambda a: a.get() if isinstance(a, ndarray) else np.asarray(a),
    cuda=_cuda,
    empty=empty,
    from_dlpack=from_dlpack,
    lib=module(real.lib, None, stride_tricks=module(real.lib.stride_tricks, np.lib.stride_tricks)),
    linalg=module(real.linalg, np.linalg),
    ndarray=ndarray,
    random=module(real.random, None, default_rng=Generator),
)
MODULES = {
    "cupy": cupy,
    "cupyx.scipy.sparse": module(
        real_sparse,
        None,
        issparse=lambda value: isinstance(value, Matrix),
        **{
            name: _on_matrices(getattr(scipy.sparse, name))
            for name in ("csr_matrix", "csc_matrix", "coo_matrix")
        },
    ),
    "cupyx.scipy.special": module(real_special, scipy.special),
}
