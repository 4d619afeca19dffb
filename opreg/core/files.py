"""Opens users' files with clear errors, and writes them whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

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
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A temporary file that takes the place of path, on disk, once the block has succeeded."""
    with naming(path):
        target = Path(os.path.realpath(path))  # A link keeps pointing at the new content.
        temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(6)}.tmp")
        try:
            with open(temporary, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.is_file():
                shutil.copymode(target, temporary)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
