"""The safetensors format: a JSON header, then the values of each array.

Everything that opreg keeps in this format goes through here. The format's library reads it. We
write it ourselves, because the library needs every array to be contiguous at once.
"""

import contextlib
import functools
import json
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from safetensors import SafetensorError, deserialize, safe_open

from nd.files.binary import Block, at, normalized, write_values
from nd.files.tables import Table, check_texts
from opreg.core.dtypes import FLOAT32, named
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.files import PathLike, reading, replacing
from opreg.core.inference import Shape
from opreg.device.context import CPU
from opreg.storage import spec_of

_METADATA = "__metadata__"
_MAX_HEADER = 100_000_000  # The format's own limit.
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
"""No array has these types, so they are read as float32, which holds all their values."""
_CODES = {name: code for code, name in _DTYPES.items()}


def write(path: PathLike, arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Saves NumPy arrays of any layout, whole or not at all."""
    with replacing(path) as file:
        dump(file, arrays, metadata)


def dump(file: IO[bytes], arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    check_texts(arrays, metadata)
    if _METADATA in arrays:
        raise OpregValueError(f"safetensors cannot hold an array named {_METADATA!r}")
    entries = {name: _entry(name, array) for name, array in arrays.items()}
    # With the widest elements first, every array is aligned without padding.
    order, end = sorted(arrays, key=lambda name: -arrays[name].itemsize), 0
    for name in order:
        start, end = end, end + arrays[name].nbytes
        entries[name]["data_offsets"] = [start, end]
    fields = {_METADATA: dict(metadata), **entries} if metadata else entries
    header = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _MAX_HEADER:
        raise OpregValueError(f"names and metadata may take {_MAX_HEADER} bytes at most")
    file.write(struct.pack("<Q", len(header)) + header)
    for name in order:
        write_values(file, arrays[name])


def _entry(name: str, array: Any) -> dict[str, Any]:
    if not isinstance(array, np.ndarray | np.generic):
        raise OpregTypeError(f"{name!r} must be a NumPy array, not {type(array).__name__}")
    if array.dtype.name not in _CODES:
        raise OpregTypeError(f"array {name!r}: safetensors cannot hold {array.dtype}")
    return {"dtype": _CODES[array.dtype.name], "shape": array.shape}


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[Table]:
    """Checks the whole header. Our errors from inside the block get the file's name too."""
    with (
        reading(path) as file,
        _parsing(),
        safe_open(os.fspath(path), "numpy", backend="pread") as whole,
        # For a few rows, the other back end would read the whole array.
        safe_open(os.fspath(path), "numpy", backend="mmap") as mapped,
    ):
        as_bytes = functools.cache(lambda: _entries_of(Path(path).read_bytes()))

        def read(name: str, rows: range | None) -> Any:
            if mapped.get_slice(name).get_dtype() in _FLOAT8:  # The library cannot give NumPy one.
                return _from_bytes(as_bytes()[name], rows)
            if rows is None:
                return whole.get_tensor(name)
            return mapped.get_slice(name)[rows.start : rows.stop]

        blocks = {}
        for name in _in_saved_order(file, whole.keys()):
            entry = whole.get_slice(name)
            reader = functools.partial(read, name)
            blocks[name] = _block(name, entry.get_dtype(), tuple(entry.get_shape()), reader)
        yield Table(blocks, whole.metadata() or {})


def table_in(file: IO[bytes]) -> Table:
    """The arrays of a file in memory, without its metadata."""
    entries = _entries_of(file.read())
    blocks = {
        name: _block(
            name, each["dtype"], tuple(each["shape"]), functools.partial(_from_bytes, each)
        )
        for name, each in sorted(entries.items())
    }
    return Table(blocks, {})


def _entries_of(data: bytes) -> dict[str, dict[str, Any]]:
    with _parsing():
        return dict(deserialize(data))  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise OpregValueError(f"it is truncated, or not safetensors ({error!s:.200})") from None


def _in_saved_order(file: IO[bytes], names: list[str]) -> list[str]:
    """The library, which has checked the header, sorts the names."""
    (length,) = struct.unpack("<Q", file.read(8))
    places = {name: place for place, name in enumerate(json.loads(file.read(length)))}
    return sorted(names, key=lambda name: places.get(name, 0))


def _from_bytes(entry: Mapping[str, Any], rows: range | None) -> Any:
    stored = named((_DTYPES | _FLOAT8)[entry["dtype"]])
    values = np.frombuffer(entry["data"], stored).reshape(entry["shape"])
    return (values if rows is None else values[rows.start : rows.stop]).copy()


def _block(name: str, code: str, shape: Shape, reader: Callable[[range | None], Any]) -> Block:
    with at(f"array {name!r:.80}"):
        if code not in _DTYPES and code not in _FLOAT8:
            raise OpregValueError(f"dtype {code!r} is not supported")
        dtype = FLOAT32 if code in _FLOAT8 else named(_DTYPES[code])
        spec_of(shape, dtype, "default", CPU)  # This refuses a shape that no array can have.

    def read(rows: range | None = None) -> Any:
        part = shape if rows is None else (len(rows), *shape[1:])
        if 0 in part:  # The library refuses an empty slice.
            return np.zeros(part, dtype)
        with _parsing():
            return normalized(np.asarray(reader(rows), dtype))

    return Block(shape, dtype, read)
