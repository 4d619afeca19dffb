"""The double's array. It computes with NumPy, and refuses whatever CuPy refuses or leaves open."""

import contextlib
import functools
import re
import types

import cupy as real
import numpy as np

from tests.gpu.double import devices
from tests.gpu.double.limits import (
    HOST_ONLY,
    UNLIKE_NUMPY,
    VIEWING,
    WAITING,
    WIDENING_BFLOAT16,
    WITHOUT_BFLOAT16,
    check_keywords,
)
from tests.gpu.dtypes import BFLOAT16


class ndarray:  # noqa: N801 - CuPy's name
    __slots__ = ("__weakref__", "_device", "_host")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype, memptr, strides=None):
        """An array over memory that is known by its address."""
        layout = {"shape": shape, "strides": strides, "typestr": f"V{np.dtype(dtype).itemsize}"}
        interface = {**layout, "data": (memptr.ptr, False), "version": 3}
        holder = types.SimpleNamespace(__array_interface__=interface, memory=memptr)
        self._host, self._device = np.asarray(holder).view(dtype), memptr.device_id

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        original = getattr(real.ndarray, name)
        if name in ("shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes"):
            return getattr(self._host, name)
        if name in ("T", "mT", "real"):
            return placed(getattr(self._host, name), self._device)
        return functools.partial(imitation(name, original, getattr(np.ndarray, name)), self)

    @property
    def device(self):
        return devices.Device(self._device)

    @property
    def data(self):
        return devices.UnownedMemory(
            self._host.ctypes.data if self.size else 0, self.nbytes, self._host, self._device
        )

    @property
    def flags(self):
        names = ("c_contiguous", "f_contiguous", "owndata")
        return types.SimpleNamespace(**{name: getattr(self._host.flags, name) for name in names})

    def get(self, stream=None, order="C", out=None, blocking=True):
        host = self._fetched("get")
        if out is None:
            return host.copy(order)
        out[...] = host
        return out

    def item(self):
        return self._fetched("item").item()

    def tolist(self):
        return self._fetched("tolist").tolist()

    def _fetched(self, why):
        with self._as_current():
            devices.waits.append(why)
        return self._host

    @contextlib.contextmanager
    def _as_current(self):
        before, devices.current.device = devices.current.device, self._device
        try:
            yield
        finally:
            devices.current.device = before

    def __bool__(self):
        return bool(self._fetched("bool"))

    def __int__(self):
        return int(self._fetched("int"))

    def __float__(self):
        return float(self._fetched("float"))

    def __repr__(self):
        return f"<on device {self._device}: {self._fetched('repr')!r}>"

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        return getattr(Ufunc(ufunc.__name__), method)(*inputs, **keywords)

    def __array_function__(self, function, kinds, arguments, keywords):
        name = function.__name__
        return imitation(name, getattr(real, name), function)(*arguments, **keywords)

    @property
    def __cuda_array_interface__(self):
        stream = devices.get_current_stream().ptr or 1
        return {**self._host.__array_interface__, "stream": stream}

    def __dlpack_device__(self):
        return 2, self._device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        with self._as_current():
            devices.check_stream("an export")  # The consumer is made to wait for this stream.
        return self._host.__dlpack__(max_version=max_version)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[at] for at in range(len(self)))

    def __getitem__(self, key):
        key, gathers = self._key(key)
        if gathers:
            return computed("take", unwrapped(self)[key])
        return placed(self._host[key], self._device)

    def __setitem__(self, key, value):
        if isinstance(value, list | tuple):
            raise ValueError("a list cannot be used for fill")
        given = value if isinstance(value, ndarray) else None
        (key, scatters), host, value = self._key(key), unwrapped(self), unwrapped(value)
        target = host if scatters else host[key]
        if isinstance(value, np.ndarray) and np.may_share_memory(target, value):
            # CuPy scatters, or calls memcpy, with no care for overlap.
            shifted = value.flags.c_contiguous and value.ctypes.data != target.ctypes.data
            if scatters or (shifted and value.strides == target.strides):
                raise ValueError("the result of this overlapping assignment is undefined")
        if scatters and (len(key) > 2 or getattr(given, "dtype", None) != self.dtype):
            devices.allocate(1)  # It converts the indices or the value.
        devices.call("scatter" if scatters else "copy")
        host[key] = value
        if scatters and np.ndim(value):
            wanted = np.empty_like(host[key])
            wanted[...] = value
            if host[key].tobytes() != wanted.tobytes():
                raise ValueError("it is undefined which of an element's values is stored")

    def _key(self, key):
        """The key for NumPy, and whether it has arrays. Their indices wrap around."""
        parts = list(key) if isinstance(key, tuple) else [key]
        parts = [np.array(p) if isinstance(p, list) else unwrapped(p) for p in parts]
        if not any(part is Ellipsis for part in parts):
            parts.append(Ellipsis)  # One element is an array of rank 0, not a scalar.
        masks = [isinstance(part, np.ndarray) and part.dtype == bool for part in parts]
        spans = [
            part.ndim if mask else int(part is not None and part is not Ellipsis)
            for part, mask in zip(parts, masks, strict=True)
        ]
        axis = 0
        for at, part in enumerate(parts):
            if masks[at]:
                devices.waits.append("a mask as index")
            elif isinstance(part, np.ndarray) and part.dtype.kind in "iu" and axis < self.ndim:
                parts[at] = np.asarray(part.astype("int64") % max(1, self.shape[axis]))
            axis += self.ndim - sum(spans) if part is Ellipsis else spans[at]
        return tuple(parts), any(isinstance(part, np.ndarray) for part in parts)


def placed(host, device):
    """A NumPy array, from now on taken to be in a device's memory."""
    if host.dtype.kind not in "biufc" and host.dtype != BFLOAT16:
        raise ValueError(f"Unsupported dtype {host.dtype}")
    array = object.__new__(ndarray)
    array._host, array._device = host, device
    return array


def from_other_device(array):
    if not (array.flags.c_contiguous or array.flags.f_contiguous):
        raise NotImplementedError("CuPy cannot copy non-contiguous array between devices.")
    return computed("copy", array._host.copy("K"))


def unwrapped(value):
    """NumPy's form of an argument. Its arrays must all be on the current device."""
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) in (list, tuple):
        return type(value)(map(unwrapped, value))
    if isinstance(value, dict):
        return {name: unwrapped(each) for name, each in value.items()}
    if not isinstance(value, ndarray):
        return value
    if value._device != devices.Device().id:
        raise ValueError(f"an array is on device {value._device}, which is not the current one")
    return value._host


def wrapped(value):
    """A result of NumPy's on the current device. CuPy never returns a NumPy scalar."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(wrapped, value))
    if isinstance(value, np.ndarray | np.generic):
        return placed(np.asarray(value), devices.Device().id)
    return value


def computed(name, value):
    """A result for which CuPy has allocated memory and launched a kernel."""
    parts = value if isinstance(value, list | tuple) else [value]
    devices.allocate(sum(getattr(part, "nbytes", 0) for part in parts))
    devices.call(name)
    return wrapped(value)


def imitation(name, original, function, *, creates=False):
    """NumPy's function, under the rules of CuPy's function of that name."""

    def call(*arguments, **keywords):
        check_keywords(name, original, keywords)
        if name not in VIEWING:
            devices.refuse_in_capture(f"the double cannot record {name}")
        first = arguments[0] if arguments else None
        if not creates:
            _check_arguments(name, arguments, keywords)
        if name in WAITING or (name == "where" and len(arguments) == 1):
            devices.waits.append(name)
        if name == "repeat" and isinstance([*arguments, keywords.get("repeats")][1], ndarray):
            devices.waits.append(name)
        if name in VIEWING and isinstance(first, ndarray):
            with first._as_current():
                result = wrapped(function(*unwrapped(arguments), **unwrapped(keywords)))
            reshaped = name == "reshape" and result.shape != first.shape
            if not (reshaped or name == "ravel") or first.flags.c_contiguous:
                return result
        if name == "copy" and first.device.id != devices.Device().id:
            return from_other_device(first)
        if name == "take":
            keywords["mode"] = "wrap"
        if name == "sort":
            devices.allocate(first.nbytes)  # Thrust's scratch.
        with np.errstate(all="ignore"):
            result = function(*unwrapped(arguments), **unwrapped(keywords))
        if name in WIDENING_BFLOAT16 and getattr(result, "dtype", None) == BFLOAT16:
            result = result if "out" in keywords else result.astype("float32")
        for given in (first, keywords.get("out")):
            if isinstance(given, ndarray) and given._host is result:
                if "out" in keywords:
                    devices.call(name)
                return given
        if name in HOST_ONLY:
            return wrapped(result)
        return computed(name, np.int64(result) if name == "count_nonzero" else result)

    return call


def _check_arguments(name, arguments, keywords):
    """The limits that CuPy's source sets beyond its signatures."""
    first = arguments[name == "einsum"]
    arrays = first if isinstance(first, list | tuple) else [first]
    scalar_condition = name == "where" and isinstance(first, np.generic)
    if not scalar_condition and not all(isinstance(each, ndarray) for each in arrays):
        raise TypeError(f"CuPy's {name} takes its own arrays, not {type(first).__name__}")
    dtypes = [each.dtype for each in arguments if isinstance(each, ndarray)]
    if name in WITHOUT_BFLOAT16 and BFLOAT16 in dtypes:
        raise TypeError(f"{name} is not known to take bfloat16")
    if name in UNLIKE_NUMPY or (name == "reduceat" and dtypes[0].kind not in "iub"):
        # CuPy's reduceat subtracts running sums, which is exact only for integers.
        raise TypeError(f"CuPy's {name} does not give NumPy's results")
    if keywords.get("kind") not in (None, "stable") or (name == "astype" and "casting" in keywords):
        raise ValueError(f"CuPy's {name} does not support {keywords}")
    if name in ("sort", "argsort") and not first.ndim:
        raise ValueError("Sorting arrays with the rank of zero is not supported")
    if name == "searchsorted" and not isinstance(arguments[1], ndarray | int | float):
        raise NotImplementedError("Only python scalars or ndarrays are supported for v")


class Ufunc:
    def __init__(self, name):
        getattr(real, name)
        self.__name__, self._numpy = name, getattr(np, name)

    def __call__(self, *arguments, out=None, dtype=None, casting="same_kind"):
        if any(isinstance(each, list | tuple) for each in arguments):
            raise TypeError("Unsupported type <class 'list'>")
        if self.__name__ == "matmul":
            _check_arguments("matmul", arguments, {})
        (out,) = out if isinstance(out, tuple) else (out,)
        keywords = {} if out is None else {"out": unwrapped(out)}
        with np.errstate(all="ignore"):
            result = self._numpy(*unwrapped(arguments), dtype=dtype, casting=casting, **keywords)
        if out is None:
            return computed(self.__name__, result)
        devices.call(self.__name__)
        return out

    def __getattr__(self, method):
        # `at` is left out on purpose: CuPy's is atomic, so its sums vary from run to run.
        sums = ("add", "multiply")
        able = {"reduce": sums, "accumulate": sums, "reduceat": ("add",), "outer": (self.__name__,)}
        if self.__name__ not in able.get(method, ()):
            raise AttributeError(f"{self.__name__}.{method} is not supported")
        return imitation(method, getattr(real.ufunc, method), getattr(self._numpy, method))


def _define_operators():
    def method(name, arrange):
        def apply(self, *other):
            if other and not isinstance(other[0], ndarray | np.ndarray | np.generic | numbers):
                return NotImplemented
            operands, out = arrange(self, *other)
            return Ufunc(name)(*operands, out=out)

        return apply

    numbers = int | float | complex
    arithmetic = (
        "add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder "
        "pow:power matmul:matmul and:bitwise_and or:bitwise_or xor:bitwise_xor lshift:left_shift "
        "rshift:right_shift"
    )
    others = (
        "lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal neg:negative "
        "pos:positive abs:absolute invert:invert"
    )
    for short, name in re.findall(r"(\w+):(\w+)", f"{arithmetic} {others}"):
        setattr(ndarray, f"__{short}__", method(name, lambda *operands: (operands, None)))
    for short, name in re.findall(r"(\w+):(\w+)", arithmetic):
        setattr(ndarray, f"__r{short}__", method(name, lambda a, b: ((b, a), None)))
        setattr(ndarray, f"__i{short}__", method(name, lambda a, b: ((a, b), a)))


_define_operators()
