"""Allocation of host and device memory, and where an array lies in it."""

import contextlib
import ctypes
import itertools
import math
import mmap
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from opreg.core.dtypes import DType
from opreg.core.inference import Shape
from opreg.device.context import CPU, Context, activated, array_module

_LINE, _PAGE, _HUGE = 64, 4096, 1 << 22
_HUGE_PAGES, _MADV_COLLAPSE = Path("/sys/kernel/mm/transparent_hugepage/enabled"), 25
_addressof, _first_byte = ctypes.addressof, ctypes.c_char.from_buffer
_MAX_WORK: Any = 1000
_offsets = itertools.cycle(range(0, 64 * 9 * _LINE, 9 * _LINE))
_versions = itertools.count(1)


class Memory:
    """One allocation, shared by its views. Its version tells autograd of a write."""

    __slots__ = ("__weakref__", "version")

    def __init__(self) -> None:
        self.version = 0


_shared: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()


def shared_memory(array: Any, own: Memory | None = None) -> Memory:
    """The Memory of an array that comes from another library or, given our own, goes to one.

    It is the same each time, so a write through one borrower reaches the tape of another.
    """
    if not array.size:
        return own or Memory()
    root = array
    while isinstance(getattr(root, "base", None), np.ndarray | type(array)):
        root = root.base
    # DLPack hands over an address and no base, so an allocation is known by both.
    first, start = address_of(array), address_of(root)
    memory = own or _shared.get(start) or _shared.get(first) or Memory()
    _shared[first] = _shared[start] = memory
    return memory


def note_writes(memories: Iterable[Memory]) -> None:
    """Tells autograd that these have been written. Every write is counted here."""
    version = next(_versions)  # One new number for all is much cheaper than one for each.
    for memory in memories:
        memory.version = version


def allocate(shape: Shape, dtype: DType, ctx: Context, *, zeroed: bool = False) -> Any:
    """A C-contiguous NumPy or CuPy array.

    Large host arrays start on a cache line, each at another offset within its page. Otherwise a
    weight, its gradient and its states all compete for the same cache sets.
    """
    if ctx is not CPU:
        with activated(ctx):
            return (array_module(ctx).zeros if zeroed else array_module(ctx).empty)(shape, dtype)
    make = np.zeros if zeroed else np.empty
    size = math.prod(shape) * dtype.itemsize
    if size < 4 * _PAGE:
        return make(shape, dtype)
    slack = _PAGE if size >= 16 * _PAGE else _LINE
    raw = make(size + slack, np.uint8)
    return np.ndarray(shape, dtype, raw, (next(_offsets) - address_of(raw)) % slack)


def prefer_huge_pages(address: int, length: int, *, now: bool = False) -> None:
    """Asks Linux for them, as NumPy does. With small ones, each scattered row misses the TLB.

    Memory that has been written keeps its small pages for long, unless it is told to move `now`.
    """
    if sys.platform == "linux" and length >= _HUGE:
        head, advise = -address % mmap.PAGESIZE, ctypes.CDLL(None).madvise
        pages = (length - head) // mmap.PAGESIZE * mmap.PAGESIZE
        span = ctypes.c_void_p(address + head), ctypes.c_size_t(pages)
        advise(*span, mmap.MADV_HUGEPAGE)
        with contextlib.suppress(OSError):
            if now and "[never]" not in _HUGE_PAGES.read_text():  # The kernel would not object.
                advise(*span, _MADV_COLLAPSE)


def address_of(array: Any) -> int:
    """The address of the first element of a NumPy or CuPy array."""
    if not isinstance(array, np.ndarray):
        return int(array.data.ptr)
    try:  # Several times quicker than NumPy's way, but only for plain, writable memory.
        return _addressof(_first_byte(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return int(array.ctypes.data)


def overlap(first: Any, second: Any) -> bool:
    """Whether two arrays on one device may share a byte."""
    if isinstance(first, np.ndarray):
        # Columns of one table interleave without touching. NumPy can tell, given a little time.
        return np.may_share_memory(first, second, _MAX_WORK)
    (start, stop), (other_start, other_stop) = bounds(first), bounds(second)
    return bool(first.size and second.size and start < other_stop and other_start < stop)


def bounds(array: Any) -> tuple[int, int]:
    """The address of an array's lowest byte, and the one after its highest."""
    if not array.size:
        return 0, 0
    if array.flags.c_contiguous:
        return (start := address_of(array)), start + array.nbytes
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = address_of(array) + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def overlaps_itself(array: Any) -> bool:
    """Whether two elements may share a byte, as they do after broadcasting."""
    covered = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < covered:
            return bool(array.size)
        covered += (size - 1) * stride
    return False
