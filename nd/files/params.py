"""MXNet's .params format, whose layout docs/files.md gives."""

import contextlib
import functools
import struct
from collections import Counter
from collections.abc import Iterator
from typing import IO

from nd.files.binary import Cursor, write_values
from nd.files.contents import PARTS, Contents, Stored
from opreg.core.dtypes import DType, named
from opreg.core.errors import OpregError, OpregTypeError, OpregValueError, warn
from opreg.core.files import PathLike, reading, replacing
from opreg.core.inference import MAX_RANK, Shape
from opreg.core.text import encoded
from opreg.storage import Spec

MAGIC = struct.pack("<Q", 0x112)
MAX_ARRAYS = 1_000_000

_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE_V2 = struct.pack("<Ii", _V2, 0)
_STYPES = list(PARTS)
_NAMES = ("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")
_WRITTEN = {**dict(enumerate(_NAMES)), 12: "bfloat16"}
_DTYPES = {**_WRITTEN, 8: "int16"}  # MXNet 1.x cannot load int16.
_FLAGS = {name: flag for flag, name in _WRITTEN.items()}


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[Contents]:
    with reading(path) as file:
        yield scan(file)


def scan(file: IO[bytes]) -> Contents:
    """Checks the layout of the whole file, stepping over the values."""
    cursor = Cursor(file)
    if cursor.take(len(MAGIC), "the header") != MAGIC:
        raise OpregValueError("this is not a .params file")
    _, count = cursor.numbers("QQ", "the header")
    cursor.require(4 * count, f"the {count} arrays that the header claims, at the least")
    _check_count(count)
    arrays = _scan_arrays(cursor, count)
    names = _scan_names(cursor, count)
    _check_rest(cursor)
    return Contents(arrays, names)


def _check_rest(cursor: Cursor) -> None:
    """MXNet ignores what follows the names. So do we, unless that would drop arrays."""
    end, count = cursor.offset, cursor.left
    if MAGIC in cursor.take(min(count, 4096), "what follows the arrays"):
        raise OpregValueError(f"a second .params file follows byte {end}; split the two there")
    if count:
        warn(f"{count} bytes after the end of the arrays, at byte {end}, are ignored")


def _check_count(count: int) -> None:
    if count > MAX_ARRAYS:
        raise OpregValueError(f"a file may hold {MAX_ARRAYS} arrays at most, not {count}")


def _scan_arrays(cursor: Cursor, count: int) -> list[Stored | None]:
    arrays: list[Stored | None] = []
    known: dict[bytes, Spec] = {}  # Many arrays have few shapes, so each header is parsed once.
    try:
        for _ in range(count):
            start, header = cursor.offset, _dense_header(cursor)
            if spec := known.get(header):
                arrays.append(Stored(spec, [cursor.block(spec.shape, spec.dtype, "its data")]))
                continue
            cursor.seek(start)
            arrays.append(array := _scan_array(cursor))
            if header and array:
                known[header] = array.spec
    except OpregError as error:
        raise error.within(f"array {len(arrays)} of {count}") from None
    return arrays


def _dense_header(cursor: Cursor) -> bytes:
    """Takes all that precedes the values of a dense array in V2, or gives b"" for anything else."""
    head = cursor.take(min(12, cursor.left), "its header")
    if len(head) < 12 or head[:8] != _DENSE_V2:
        return b""
    rank = int.from_bytes(head[8:], "little")
    return head + cursor.take(min(8 * min(rank, MAX_RANK) + 12, cursor.left), "its header")


def _scan_array(cursor: Cursor) -> Stored | None:
    (version,) = cursor.numbers("I", "its version")
    stype = _scan_stype(cursor) if version in (_V2, _V3) else "default"
    shapes = [_scan_shape(cursor)] if stype != "default" else []
    if version in (_V1, _V2, _V3):
        (rank,) = cursor.numbers("i", "its rank")
    else:
        rank = version  # The oldest layout has no mark.
    if rank == (-1 if version == _V3 else 0):
        return None
    shape = _scan_sizes(cursor, rank, "I" if rank == version else "q")
    cursor.numbers("ii", "its device")
    shapes, dtypes = shapes or [shape], [_scan_dtype(cursor)]
    for _ in PARTS[stype][1:]:
        dtypes.append(_scan_dtype(cursor))
        shapes.append(_scan_shape(cursor))
    whats = [f"its {part}" for part in PARTS[stype]]
    return Stored.checked(stype, shape, list(map(cursor.block, shapes, dtypes, whats)))


def _scan_stype(cursor: Cursor) -> str:
    (flag,) = cursor.numbers("i", "its storage type")
    if not 0 <= flag < len(_STYPES):
        raise OpregValueError(f"unknown storage type {flag} at byte {cursor.offset - 4}")
    return _STYPES[flag]


def _scan_dtype(cursor: Cursor) -> DType:
    (flag,) = cursor.numbers("i", "its dtype")
    if flag not in _DTYPES:
        raise OpregValueError(f"unsupported dtype number {flag} at byte {cursor.offset - 4}")
    return named(_DTYPES[flag])


def _scan_shape(cursor: Cursor) -> Shape:
    return _scan_sizes(cursor, cursor.numbers("i", "its rank")[0], "q")


def _scan_sizes(cursor: Cursor, rank: int, letter: str) -> Shape:
    if not 0 <= rank <= MAX_RANK:
        raise OpregValueError(f"rank {rank} at byte {cursor.offset - 4} is outside [0, {MAX_RANK}]")
    return cursor.numbers(letter * rank, "its shape")


def _scan_names(cursor: Cursor, count: int) -> list[str] | None:
    (found,) = cursor.numbers("Q", "the number of names")
    if found not in (0, count):
        raise OpregValueError(f"byte {cursor.offset - 8} claims {found} names for {count} arrays")
    names: list[str] = []
    try:
        for _ in range(found):
            (length,) = cursor.numbers("Q", "the length of its name")
            names.append(_scan_name(cursor, length))
    except OpregError as error:
        raise error.within(f"array {len(names)} of {count}") from None
    if len(set(names)) < len(names):
        raise OpregValueError(
            f"several arrays are named {Counter(names).most_common(1)[0][0]!r:.80}"
        )
    return names or None


def _scan_name(cursor: Cursor, length: int) -> str:
    try:
        return cursor.take(length, "its name").decode()
    except UnicodeDecodeError:
        raise OpregValueError(f"its name, at byte {cursor.offset - length}, is not UTF-8") from None


def write(path: PathLike, contents: Contents) -> None:
    """Writes V2, as MXNet does, unless there is a scalar.

    That needs V3, and so then do all dense arrays, because MXNet loads no mixture of the two.
    """
    arrays, names = contents.arrays, contents.names or ()
    version = _V3 if any(array and not array.spec.shape for array in arrays) else _V2
    with replacing(path) as file:
        _check_count(len(arrays))
        ending = [struct.pack("<Q", len(name)) + name for name in map(encoded, names)]
        headers: list[bytes] = []
        try:
            for array in arrays:
                headers.append(_header(array, version))
        except OpregError as error:
            raise error.within(contents.place(len(headers))) from None
        file.write(MAGIC + struct.pack("<QQ", 0, len(arrays)))
        for header, array in zip(headers, arrays, strict=True):
            file.write(header)
            if array is not None:
                for part in array.parts:
                    write_values(file, part.read())
        file.write(struct.pack("<Q", len(names)) + b"".join(ending))


def _header(array: Stored | None, version: int) -> bytes:
    if array is None:
        return struct.pack("<Iii", version, 0, -1 if version == _V3 else 0)
    spec, parts = array
    if spec.stype == "default":
        return _packed_header(spec, (), version)
    return _packed_header(spec, tuple((part.shape, part.dtype) for part in parts), _V2)


@functools.lru_cache(maxsize=256)
def _packed_header(spec: Spec, parts: tuple[tuple[Shape, DType], ...], version: int) -> bytes:
    """parts describes the values and the indices of a sparse array."""
    if spec.dtype.name not in _FLAGS:
        raise OpregTypeError(f".params cannot hold {spec.dtype}; safetensors and npz can")
    device = (2, spec.ctx.device_id) if spec.ctx.device_type == "gpu" else (1, 0)
    fields = [
        struct.pack("<Ii", version, _STYPES.index(spec.stype)),
        _packed(parts[0][0]) if parts else b"",
        _packed(spec.shape),
        struct.pack("<iii", *device, _FLAGS[spec.dtype.name]),
        *(struct.pack("<i", _FLAGS[dtype.name]) + _packed(shape) for shape, dtype in parts[1:]),
    ]
    return b"".join(fields)


def _packed(shape: Shape) -> bytes:
    return struct.pack(f"<i{len(shape)}q", len(shape), *shape)
