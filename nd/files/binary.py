"""Reads and writes little-endian numbers and arrays, never trusting a size in the file."""

import functools
import math
import os
import struct
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np

from opreg.core.dtypes import DType
from opreg.core.errors import OpregValueError, placed
from opreg.core.inference import Shape
from opreg.device.context import CPU
from opreg.device.memory import allocate
from opreg.storage import spec_of

_CHUNK = 1 << 20
_ENDS_EARLY = "truncated: the content ends sooner than its size said"


class Block(NamedTuple):
    """A plain array in a file, whose values have not been read."""

    shape: Shape
    dtype: DType
    read: Callable[..., Any]
    """Gives the values. Those of safetensors also take a range of consecutive rows."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


at = placed
"""Puts a place in the file on errors raised inside."""


class Cursor:
    """Walks a file from its start, checking each step against the bytes that are left."""

    def __init__(self, file: IO[bytes]) -> None:
        if not file.seekable():
            raise OpregValueError("arrays cannot be read from a pipe; save it as a file first")
        self.file, self.size, self.offset = file, file.seek(0, os.SEEK_END), file.seek(0)

    @property
    def left(self) -> int:
        return self.size - self.offset

    def seek(self, offset: int) -> None:
        self.offset = self.file.seek(offset)

    def require(self, count: int, what: str) -> None:
        if count > self.left:
            raise OpregValueError(
                f"truncated at byte {self.offset}: {count} bytes are needed for {what}, "
                f"but {self.left} are left"
            )

    def take(self, count: int, what: str) -> bytes:
        if self.offset + count > self.size:
            self.require(count, what)
        self.offset += count
        return _exactly(self.file, count)

    def numbers(self, layout: str, what: str) -> tuple[int, ...]:
        """The next integers, by their letters in the struct module."""
        fields = _fields(layout)
        return fields.unpack(self.take(fields.size, what))

    def block(self, shape: Shape, dtype: DType, what: str) -> Block:
        """Steps over an array, which can be read for as long as the file is open."""
        start, count = self.offset, spec_of(shape, dtype, "default", CPU).size * dtype.itemsize
        self.require(count, what)
        self.offset = self.file.seek(start + count)

        def read() -> Any:
            self.file.seek(start)
            return read_values(self.file, shape, dtype)

        return Block(shape, dtype, read)


@functools.cache
def _fields(layout: str) -> struct.Struct:
    return struct.Struct("<" + layout)


def _exactly(file: IO[bytes], count: int) -> bytes:
    data = file.read(count)
    if len(data) < count:
        raise OpregValueError(_ENDS_EARLY)
    return data


def read_values(file: IO[bytes], shape: Shape, dtype: DType, *, big_endian: bool = False) -> Any:
    """A new array, filled piece by piece so that its values are never in memory twice."""
    try:
        array = allocate(shape, dtype, CPU)
    except MemoryError:
        raise OpregValueError(f"there is not enough memory for {dtype}{list(shape)}") from None
    raw = memoryview(array.reshape(-1).view(np.uint8))
    for start in range(0, len(raw), _CHUNK):
        piece = raw[start : start + _CHUNK]
        if file.readinto(piece) < len(piece):  # type: ignore[attr-defined]
            raise OpregValueError(_ENDS_EARLY)
    return normalized(array.byteswap(inplace=True) if big_endian == np.little_endian else array)


def normalized(array: Any) -> Any:
    """A new array from a file, with 1 for each true value, as kernels expect."""
    if array.dtype.kind == "b":
        np.minimum(array.view(np.uint8), 1, out=array.view(np.uint8))
    return array


def write_values(file: IO[bytes], array: Any) -> None:
    """Writes a NumPy array of any layout in C order, converting a piece at a time."""
    if np.little_endian and array.dtype.isnative and array.flags.c_contiguous:
        file.write(array.reshape(-1).view(np.uint8))
        return
    # Unsigned integers of the same width carry the bits of any dtype, bfloat16 included.
    bits = np.dtype(f"<u{array.itemsize}")
    access: Any = ["readonly", "contig"]  # NumPy's stubs lack contig.
    pieces: Any = np.nditer(
        np.asarray(array).view(bits.newbyteorder(array.dtype.byteorder.replace("|", "="))),
        flags=["external_loop", "buffered", "zerosize_ok"],
        op_flags=access,
        op_dtypes=bits,
        order="C",
        buffersize=_CHUNK // array.itemsize,
    )
    for piece in pieces:
        file.write(piece)
