"""NumPy's npz format: a zip archive of .npy files. Unlike numpy.load, this checks sizes first."""

import contextlib
import json
import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from nd.files.binary import Block, Cursor, at, read_values, write_values
from nd.files.tables import Table, check_texts
from opreg.core.dtypes import as_dtype, is_bfloat16
from opreg.core.errors import OpregError, OpregTypeError, OpregValueError
from opreg.core.files import PathLike, reading, replacing
from opreg.core.text import encoded, parse_json
from opreg.device.context import CPU
from opreg.storage import spec_of

_METADATA = "__metadata__.json"
_MAX_METADATA = 100_000_000
_MAX_NAME = 2**16 - 1 - len(".npy")
_MAX_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
# All that zipfile, and NumPy's parser of headers, raise for bytes that they cannot use.
_FAULTS = (
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError, SyntaxError, EOFError, RuntimeError),
    *(ValueError, TypeError, IndexError, OverflowError, MemoryError),
)


def write(path: PathLike, arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Saves NumPy arrays of any layout, whole or not at all."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        check_texts(arrays, metadata)
        for name, array in arrays.items():
            if "\0" in name or len(encoded(name)) > _MAX_NAME:
                raise OpregValueError(f"npz cannot hold the name {name!r:.80}")
            if is_bfloat16(array.dtype):
                raise OpregTypeError(f"array {name!r}: npz cannot hold bfloat16; safetensors can")
        for name, array in arrays.items():
            descr = array.dtype.newbyteorder("<").str
            header = {"descr": descr, "fortran_order": False, "shape": array.shape}
            with archive.open(zipfile.ZipInfo(name + ".npy"), "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                write_values(member, array)
        if metadata:
            archive.writestr(zipfile.ZipInfo(_METADATA), json.dumps(dict(metadata)))


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[Table]:
    """Checks every member's header. Our errors from inside the block get the file's name too."""
    with reading(path) as file:
        size, blocks, metadata = Cursor(file).size, {}, {}
        with _unpacking():
            archive = zipfile.ZipFile(file)
        if sum(member.compress_size for member in archive.infolist()) > size:
            raise OpregValueError(f"the members claim more than the file's {size} bytes")
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            with at(f"member {member.filename!r:.80}"), _unpacking():
                _check_size(member)
                if member.filename == _METADATA:
                    metadata = _read_metadata(archive, member)
                elif name in blocks:
                    raise OpregValueError("the archive holds it twice")
                else:
                    blocks[name] = _block(archive, member)
        yield Table(blocks, metadata)


@contextlib.contextmanager
def _unpacking() -> Iterator[None]:
    try:
        yield
    except OpregError:
        raise
    except _FAULTS as error:
        raise OpregValueError(f"the npz archive is truncated or damaged ({error!s:.120})") from None


def _check_size(member: zipfile.ZipInfo) -> None:
    if member.filename.endswith(".pkl"):
        raise OpregValueError("this is a pickle, which is not loaded because that could run code")
    if member.compress_type not in _MAX_EXPANSION:
        raise OpregValueError("only stored and deflated members are supported")
    if member.file_size > member.compress_size * _MAX_EXPANSION[member.compress_type]:
        raise OpregValueError(f"{member.compress_size} bytes cannot expand to {member.file_size}")


def _read_metadata(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> dict[str, str]:
    with archive.open(member) as file:
        metadata = parse_json(file.read(_MAX_METADATA))
    if not isinstance(metadata, dict):
        raise OpregValueError("metadata must be a JSON object")
    check_texts({}, metadata)
    return metadata


def _block(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Block:
    with archive.open(member) as file:
        shape, by_column, written = _read_header(file)
        start = file.tell()
    if written.hasobject:
        raise OpregValueError("it holds pickled objects, and loading those could run code")
    dtype = as_dtype(written)
    shape = spec_of(shape, dtype, "default", CPU).shape
    needed, left = math.prod(shape) * dtype.itemsize, member.file_size - start
    if needed != left:
        raise OpregValueError(f"{needed} bytes are needed for its values, but it has {left}")

    def read() -> Any:
        with _unpacking(), archive.open(member) as file:
            file.read(start)
            order = -1 if by_column else 1
            array = read_values(file, shape[::order], dtype, big_endian=written.str[0] == ">")
        return np.array(array.T, order="C") if by_column else array

    return Block(shape, dtype, read)


def _read_header(file: IO[bytes]) -> Any:
    if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
        raise OpregValueError("this is not an array, so the archive is not an npz file")
    read = npy.read_array_header_1_0 if file.read(2) == b"\1\0" else npy.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):  # NumPy remarks on headers from Python 2.
        return read(file)
