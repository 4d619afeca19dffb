"""Tells a file's kind by its first bytes, because names such as model.bin tell nothing."""

import json

from nd.files.binary import Cursor
from nd.files.params import MAGIC
from opreg.core.errors import OpregValueError
from opreg.core.files import PathLike, reading

HEAD = 4096
"""How many of the first bytes are looked at."""

_KINDS = {MAGIC: "params", b"PK\3\4": "npz", b"PK\5\6": "npz"}
_PICKLE = "it is a pickle, as MXNet's .states files are, and loading a pickle could run code"
_FOREIGN = {
    **dict.fromkeys((b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5", b"(dp0\n", b"((dp0\n"), _PICKLE),
    b"\x93NUMPY": "it is a single .npy array; numpy.load reads that",
    b"\x89HDF": "it is an HDF5 file",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the real file with git lfs pull",
}


def kind_of(path: PathLike) -> str:
    """What a file is, by its content: "params", "safetensors", "npz" or "symbol".

    Args:
        path: The file. One of any other kind raises an error that says what it seems to be.

    Example:
        >>> nd.save("model.bin", [nd.ones(2)], format="npz")
        >>> nd.files.kind_of("model.bin")
        'npz'
    """
    with reading(path) as file:
        cursor = Cursor(file)
        return kind_of_head(cursor.take(min(HEAD, cursor.left), "its start"))


def kind_of_head(head: bytes) -> str:
    """The kind of file that starts with these bytes. Says what a foreign one seems to be."""
    if not head:
        raise OpregValueError("the file is empty")
    # A header's length comes first, and may look like any short mark. Text has no four NULs.
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    for mark, kind in _KINDS.items():
        if head.startswith(mark) or mark.startswith(head):
            return kind
    text = head.decode(json.detect_encoding(head), "replace").lstrip("\ufeff \t\r\n")
    if text.startswith("{"):
        return "symbol"
    reasons = [reason for mark, reason in _FOREIGN.items() if head.startswith(mark)]
    if text.startswith("<"):
        reasons.append("it looks like HTML or XML, as a failed download does")
    reason = reasons[0] if reasons else f"it starts with {head[:8]!r}"
    raise OpregValueError(f"not a .params, safetensors, npz or symbol file: {reason}")
