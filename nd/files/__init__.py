"""Saves, loads and converts files of arrays: MXNet's .params, safetensors and npz."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nd.files import formats, params
from nd.files.contents import Contents, stored
from nd.files.kinds import kind_of
from nd.ndarray import NDArray, storage_of, wrap
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.files import PathLike, naming

__all__ = ["convert", "kind_of", "load", "load_frombuffer", "save"]


def load(fname: PathLike) -> Any:
    """Loads the arrays of a file, on the CPU.

    Args:
        fname: The path of a .params, safetensors or npz file. Its content tells the format.

    Returns:
        A dict if the arrays were saved with names, and otherwise a list. An array that MXNet saved
        before it had a shape comes as None.

    Example:
        >>> nd.save("net.params", {"bias": nd.ones(2)})
        >>> nd.load("net.params")["bias"]
        [1. 1.]
        <NDArray 2 float32 @cpu(0)>
    """
    with formats.opened(fname) as contents:
        return _arrays_of(contents)


def load_frombuffer(buf: bytes) -> Any:
    """Loads arrays from memory, as `load` does from a file.

    Args:
        buf: The bytes of a .params file.

    Example:
        >>> nd.save("list.params", [nd.ones(2), nd.zeros(3)])
        >>> with open("list.params", "rb") as file:
        ...     len(nd.load_frombuffer(file.read()))
        2
    """
    if not isinstance(buf, bytes | bytearray | memoryview):
        raise OpregTypeError(f"load_frombuffer takes bytes, not {type(buf).__name__}")
    return _arrays_of(params.scan(io.BytesIO(buf)))


def _arrays_of(contents: Contents) -> Any:
    arrays = [storage and wrap(storage) for storage in formats.read_all(contents)]
    return arrays if contents.names is None else dict(zip(contents.names, arrays, strict=True))


def save(
    fname: PathLike,
    data: NDArray | Sequence[NDArray] | Mapping[str, NDArray],
    *,
    format: str | None = None,
) -> None:
    """Saves arrays to a file. If that fails, the old file stays as it was.

    Args:
        fname: The path.
        data: An array, a list of arrays, or a dict of them by name.
        format: "params", which is MXNet's, "safetensors" or "npz". By default it is the one that
            the path's suffix names, or else "params".

    Example:
        >>> nd.save("net.safetensors", {"bias": nd.ones(2)})
        >>> list(nd.load("net.safetensors"))
        ['bias']
    """
    if isinstance(data, NDArray):
        data = [data]
    if not isinstance(data, Mapping | list | tuple):
        raise OpregTypeError(f"save takes an NDArray, a list or a dict, not {type(data).__name__}")
    named = isinstance(data, Mapping)
    arrays: Mapping[Any, NDArray] = data if isinstance(data, Mapping) else dict(enumerate(data))
    for key, array in arrays.items():
        if named and not isinstance(key, str):
            raise OpregTypeError(f"save: the name {key!r:.80} is not a string")
        if not isinstance(array, NDArray):
            raise OpregTypeError(
                f"save: item {key!r} is of type {type(array).__name__}, not NDArray"
            )
    parts = [stored(storage_of(array)) for array in arrays.values()]
    if format is None:
        format = _format_named_by(fname) or "params"
    formats.write(fname, Contents(parts, list(arrays) if named else None), format)


def _format_named_by(path: PathLike) -> str | None:
    with naming(path):
        suffix = Path(path).suffix.lower().removeprefix(".")
    return suffix if suffix in formats.FORMATS else None


def convert(
    source: PathLike,
    target: PathLike,
    *,
    format: str | None = None,
    overwrite: bool = False,
    drop_metadata: bool = False,
) -> None:
    """Writes a file's arrays in another format. What that cannot hold is refused, never lost.

    Args:
        source, target: The paths to read and to write.
        format: "params", "safetensors" or "npz". By default the target's suffix names it.
        overwrite: Whether to replace a target that exists, rather than raise an error.
        drop_metadata: Whether to leave out the text metadata, which .params cannot hold.

    Example:
        >>> nd.save("old.params", {"bias": nd.ones(2)})
        >>> nd.files.convert("old.params", "new.npz", overwrite=True)
        >>> np.load("new.npz")["bias"]
        array([1., 1.], dtype=float32)
    """
    if format is None:
        format = _format_named_by(target)
    with naming(target):
        if format is None:
            raise OpregValueError("end the name in .params, .safetensors or .npz, or give a format")
        if not overwrite and os.path.lexists(target):
            raise OpregValueError("the file exists; to replace it, use --force (overwrite=True)")
    with formats.opened(source) as contents:
        metadata = {} if drop_metadata else contents.metadata
        # The entry "format" only tells which library wrote a safetensors file.
        if format == "params" and (lost := sorted(metadata.keys() - {"format"})):
            raise OpregValueError(
                f".params cannot hold the metadata {lost!r:.200}; "
                "to leave it out, use --drop-metadata (drop_metadata=True)"
            )
        arrays = [stored(storage) if storage else None for storage in formats.read_all(contents)]
    formats.write(target, Contents(arrays, contents.names, metadata), format)
