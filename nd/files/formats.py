"""Opens, reads and writes a file of arrays in any of the formats."""

import contextlib
from collections.abc import Iterator

from nd.files import npz, params, safetensors
from nd.files.binary import at
from nd.files.contents import Contents
from nd.files.flat import flatten, unflatten
from nd.files.kinds import kind_of
from opreg.core.errors import OpregError, OpregValueError
from opreg.core.files import PathLike, naming
from opreg.core.parsers import Choice
from opreg.storage import Storage

_FLAT = {"safetensors": safetensors, "npz": npz}
FORMATS = ("params", *_FLAT)


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[Contents]:
    kind = kind_of(path)
    if kind == "params":
        with params.opened(path) as contents:
            yield contents
    elif kind in _FLAT:
        with _FLAT[kind].opened(path) as table:
            yield unflatten(table)
    else:
        with naming(path):
            raise OpregValueError("this is JSON, not a file of arrays; sym.load reads a symbol")


def read_all(contents: Contents) -> list[Storage | None]:
    found: list[Storage | None] = []
    try:
        for array in contents.arrays:
            found.append(array.read() if array else None)
    except OpregError as error:
        raise error.within(contents.place(len(found))) from None
    return found


def write(path: PathLike, contents: Contents, format: str) -> None:
    with at("format"):
        Choice(*FORMATS)(format)
    if format == "params":
        params.write(path, contents)
    else:
        with naming(path):
            arrays, metadata = flatten(contents)
        _FLAT[format].write(path, arrays, metadata)
