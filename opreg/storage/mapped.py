"""Files as arrays, through the C library. Python's mmap would hold a descriptor open for each."""

import ctypes
import errno
import functools
import math
import mmap
import os
import resource
import shutil
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opreg.core.annotations import Array
from opreg.core.dtypes import DType
from opreg.core.inference import Shape
from opreg.device.memory import address_of
from opreg.storage.borrowed import host_array
from opreg.storage.id_map import Ids, distinct

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_SAMPLES = 8


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, pointer, size = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = pointer, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = pointer, size
    libc.madvise.argtypes = pointer, size, ctypes.c_int
    libc.mincore.argtypes = pointer, size, pointer
    return libc


class _Pages:
    """They are unmapped when the last array on them goes."""

    def __init__(self, descriptor: int, length: int, flags: int) -> None:
        libc, access = _libc(), mmap.PROT_READ | mmap.PROT_WRITE
        self.address = libc.mmap(None, length, access, flags, descriptor, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, libc.munmap, self.address, length).atexit = False
        libc.madvise(self.address, length, mmap.MADV_RANDOM)  # Or each row would bring megabytes.


def mapped(descriptor: int | None, shape: Shape, dtype: DType, *, private: bool = False) -> Array:
    """The start of a file, which is lengthened to fit; or without a file, zeros.

    Writes to a private array stay in this process's memory.
    """
    length = max(math.prod(shape) * dtype.itemsize, 1)
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED
    if descriptor is None:
        descriptor, flags = -1, flags | mmap.MAP_ANONYMOUS
    elif os.fstat(descriptor).st_size < length:
        os.ftruncate(descriptor, length)
    pages = _Pages(descriptor, length, flags)
    return host_array(pages.address, shape, dtype, owner=pages)


def clear_private(array: Array, start: int) -> None:
    """Makes the rest of a private array zeros, from a byte on, without touching its pages."""
    whole = min(-(-start // mmap.PAGESIZE) * mmap.PAGESIZE, array.nbytes)
    array.reshape(-1).view(np.uint8)[start:whole] = 0
    if length := array.nbytes - whole:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED | _MAP_NORESERVE
        if _libc().mmap(address_of(array) + whole, length, access, flags, -1, 0) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def claim_disk(descriptor: int, path: Path, start: int, stop: int) -> None:
    """A write through a map that finds the disk full kills the process, so this comes first."""
    # A claim that fails keeps what it got, and so would leave the disk full for everyone.
    if stop - os.fstat(descriptor).st_blocks * 512 > shutil.disk_usage(path).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.posix_fallocate(descriptor, start, max(stop - start, 1))


class Prefetcher:
    """Asks the system for many rows at once, so that it does not read them one fault at a time.

    Asking costs more than a whole step on rows that are in memory. So it asks only if a sample of
    the rows is not, or if the process has waited for the disk since the last time.
    """

    def __init__(self) -> None:
        self._faults = -1

    def __call__(self, arrays: Sequence[Array], places: Ids) -> None:
        faults, before = resource.getrusage(resource.RUSAGE_SELF).ru_majflt, self._faults
        self._faults, sample = faults, places[:: len(places) // _SAMPLES + 1].tolist()
        if faults != before or not all(_are_in_memory(array, sample) for array in arrays):
            for array in arrays:
                _ask_for(array, places)


def _are_in_memory(array: Array, places: list[int]) -> bool:
    start, row, found = address_of(array), array.strides[0], ctypes.create_string_buffer(1)
    for place in places:
        _libc().mincore((start + place * row) & -mmap.PAGESIZE, 1, found)
        if not found.raw[0] & 1:
            return False
    return True


def _ask_for(array: Array, places: Ids) -> None:
    if not len(places):
        return
    start, row, page = address_of(array), array.strides[0], mmap.PAGESIZE
    offsets = distinct(places) * row
    firsts, stops = offsets // page * page, offsets + row
    apart = np.flatnonzero(firsts[1:] > stops[:-1])  # Rows on adjoining pages make one request.
    runs = firsts[np.append(0, apart + 1)].tolist(), stops[np.append(apart, -1)].tolist()
    advise = _libc().madvise
    for first, stop in zip(*runs, strict=True):
        advise(start + first, stop - first, mmap.MADV_WILLNEED)
