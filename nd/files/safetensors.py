"""The safetensors format: a JSON header, then the values of each array.

The library judges whether a file is valid. Values pass through our own buffers, because its reader
maps the whole file beside the arrays, and its writer needs every array contiguous at once.
"""

import contextlib
import json
import os
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors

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
        cursor = Cursor(file)
        (length,) = cursor.numbers("Q", "the header's length")
        if length > _MAX_HEADER:
            raise OpregValueError("this is not a safetensors file")
        header = parse_json(cursor.take(length, "the header"))
        if not isinstance(header, dict):
            raise OpregValueError("this is not a safetensors file")
        metadata = header.pop(_METADATA, None) or {}
        blocks = _blocks(cursor, header)
        try:
            safetensors.safe_open(os.fspath(path), "numpy")
        except safetensors.SafetensorError as error:
            raise OpregValueError(f"this is not a valid safetensors file: {error}") from None
        yield Table({name: blocks[name] for name in header}, metadata)


def _blocks(cursor: Cursor, header: dict[str, Any]) -> dict[str, Block]:
    """Finds the arrays, which follow each other without gaps. Unlike the library, names a fault."""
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
    blocks = {}
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        with at(f"array {name!r:.80}"):
            blocks[name] = cursor.block(
                tuple(entry["shape"]), named(_DTYPES[entry["dtype"]]), "its values"
            )
    return blocks
