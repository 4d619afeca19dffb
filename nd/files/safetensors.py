"""The safetensors format: a JSON header, then the values of each array.

Everything that opreg keeps in this format goes through here. The format's library would map the
whole file beside the arrays, need every array contiguous at once, and give NumPy no bfloat16.
"""

import contextlib
import json
import struct
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from nd.files.binary import Block, Cursor, at, write_values
from nd.files.tables import Table, check_texts
from opreg.core.dtypes import named
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.files import PathLike, reading, replacing
from opreg.core.text import parse_json

_METADATA = "__metadata__"
_MAX_HEADER = 100_000_000  # The format's own limit.
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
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
    with reading(path) as file:
        yield table_in(file)


def table_in(file: IO[bytes]) -> Table:
    """The arrays of an open file, which can be read for as long as it stays open."""
    cursor = Cursor(file)
    (length,) = cursor.numbers("Q", "the header's length")
    header = parse_json(cursor.take(length, "the header")) if length <= _MAX_HEADER else None
    if not isinstance(header, dict):
        raise OpregValueError("this is not a safetensors file")
    metadata = header.pop(_METADATA, None)
    if not isinstance(metadata, dict | None):
        raise OpregValueError(f"{_METADATA} must map names to strings")
    check_texts(header, metadata or {})
    blocks = _blocks(cursor, header)
    if cursor.left:
        raise OpregValueError(f"{cursor.left} bytes follow the last array")
    return Table({name: blocks[name] for name in header}, metadata or {})


def _blocks(cursor: Cursor, header: dict[str, Any]) -> dict[str, Block]:
    """Finds the arrays, which follow each other without gaps."""
    for name, entry in header.items():
        match entry:
            case {"dtype": str(code), "shape": [*shape], "data_offsets": [int(), int()]} if all(
                type(size) is int for size in shape
            ):
                if code not in _DTYPES:
                    raise OpregValueError(
                        f"array {name!r:.80}: dtype {code!r:.20} is not supported"
                    )
            case _:
                raise OpregValueError(f"array {name!r:.80} lacks a dtype, a shape or offsets")
    blocks, origin = {}, cursor.offset
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        with at(f"array {name!r:.80}"):
            start, dtype = cursor.offset - origin, named(_DTYPES[entry["dtype"]])
            blocks[name] = cursor.block(tuple(entry["shape"]), dtype, "its values")
            if entry["data_offsets"] != (span := [start, cursor.offset - origin]):
                raise OpregValueError(f"its offsets are {entry['data_offsets']!r:.80}, not {span}")
    return blocks
