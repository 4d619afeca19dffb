"""Opens users' files with clear errors, and writes them whole or not at all."""

import contextlib
import functools
import io
import json
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, TypeAlias

from opreg.core.errors import OpregError, OpregOSError, OpregTypeError

PathLike: TypeAlias = str | os.PathLike[str]


class OpregFileNotFoundError(OpregOSError, FileNotFoundError):
    """A file, or the folder for it, that does not exist."""


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Puts the file's name on errors raised inside, and makes the system's errors ours."""
    if not isinstance(path, str | os.PathLike):
        raise OpregTypeError(f"a file name must be a str or a path, not {type(path).__name__}")
    try:
        yield
    except OpregError as error:
        raise error.within(os.fspath(path)) from None
    except OSError as error:
        kind = OpregFileNotFoundError if isinstance(error, FileNotFoundError) else OpregOSError
        raise kind(f"{os.fspath(path)}: {error.strerror or error}") from error


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    with naming(path), open(path, "rb") as file:
        yield file


@contextlib.contextmanager
def reading_text(path: PathLike) -> Iterator[TextIO]:
    """Reads UTF-8, UTF-16 or UTF-32. A byte that is none of these becomes U+FFFD."""
    with naming(path), open(path, "rb") as file:
        yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "replace")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A temporary file that takes the place of path, on disk, once the block has succeeded.

    A pipe or a device has no content to protect, and is written to directly.
    """
    with naming(path):
        old = os.stat(path) if os.path.exists(path) else None
        if old and not stat.S_ISREG(old.st_mode):
            with open(path, "wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))  # A link keeps pointing at the new content.
        temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(6)}.tmp")
        # Whoever opens a file keeps that access, so it is private until it has the target's group.
        mode = old.st_mode & stat.S_IRWXU if old else 0o666
        try:
            with open(temporary, "xb", opener=functools.partial(os.open, mode=mode)) as file:
                if old:
                    _copy_access(old, temporary)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, path: Path) -> None:
    """Only members may give a file to a group, and only root to another user."""
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(path, -1, old.st_gid)
        with contextlib.suppress(OSError):
            os.chown(path, old.st_uid, -1)
    os.chmod(path, stat.S_IMODE(old.st_mode))


def sync(path: PathLike) -> None:
    """Makes a file's content, or a folder's names, last through a power cut, where that can be."""
    if hasattr(os, "O_DIRECTORY"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
