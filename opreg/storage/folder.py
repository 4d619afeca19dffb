"""Columns in memory-mapped files."""

import contextlib
import errno
import gc
import math
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from opreg.core.annotations import Array
from opreg.core.dtypes import DType
from opreg.core.errors import OpregOSError, OpregRuntimeError
from opreg.core.files import PathLike, naming, sync
from opreg.core.inference import Shape
from opreg.device.context import Context
from opreg.storage.homes import Home

LOCK, UNSOUND = "lock", "unsound"
GRAIN = 2 << 20  # A write to one byte may claim the disk for so many, the largest page of Linux.


class Folder(Home):
    """A sparse file for each column, which one process at a time may hold.

    A write through a map that finds the disk full kills the process, so disk is claimed ahead of
    the rows. The file UNSOUND exists from the first write until seal().
    """

    lasting = True

    def __init__(self, path: PathLike) -> None:
        if not hasattr(os, "posix_fallocate"):
            raise OpregRuntimeError("tables in files need posix_fallocate, as Linux has it")
        with naming(path):
            self.path = Path(path).absolute()
            self.path.mkdir(parents=True, exist_ok=True)
            names = set(os.listdir(path))
            if names and LOCK not in names and not self.file_of("ids").exists():
                raise OpregOSError("this folder holds something other than a table's working files")
            self._process = os.getpid()
            self._lock: int | None = _locked(self.path / LOCK)
            names = set(os.listdir(path))
            self.is_new = names == {LOCK}
            if UNSOUND in names:
                self.release()
                raise OpregOSError(
                    "the last process to write these files did not close them, so they may be "
                    "half-updated; remove the folder, and load a checkpoint into a new table"
                )
        self.touched, self._unfinished, self._count = False, 0, 0
        self._files: dict[str, _File] = {}

    @property
    def is_ours(self) -> bool:
        """False once released, and in a forked child."""
        return self._lock is not None and os.getpid() == self._process

    def release(self) -> None:
        """Lets another table open the files, as they are."""
        import fcntl

        if self._lock is not None and self.is_ours:
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # Forked children would hold it past a close.
            os.close(self._lock)
            self._lock = None

    def file_of(self, name: str) -> Path:
        return self.path / f"{name}.bin"

    def column(self, name: str, shape: Shape, dtype: DType, ctx: Context) -> Array:
        file = _File(self.file_of(name), shape, dtype)
        with naming(file.path), open(file.path, "a+b") as opened:
            array = _mapped(opened.fileno(), shape, dtype)
            file.claim(self._count)
        self._files[name] = file
        return array

    def drop(self, name: str) -> None:
        self.touch()
        self._files.pop(name, None)
        self._count *= bool(self._files)
        with naming(self.path):
            self.file_of(name).unlink(missing_ok=True)

    def reserve(self, count: int) -> None:
        if count > self._count:
            for file in self._files.values():
                file.claim(count)
            self._count = count

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        with naming(self.path), tempfile.TemporaryFile(dir=self.path) as file:
            _claim(file.fileno(), self.path, 0, math.prod(shape) * dtype.itemsize)
            return _mapped(file.fileno(), shape, dtype)

    def touch(self) -> None:
        if not self.is_ours:
            cause = "are closed" if self._lock is None else "belong to the process that opened them"
            raise OpregRuntimeError(f"the table's files in {self.path} {cause}")
        if not self.touched:
            with naming(self.path):
                (self.path / UNSOUND).touch()
                sync(self.path)
            self.touched = True

    def begin(self) -> None:
        self.touch()
        self._unfinished += 1

    def end(self) -> None:
        self._unfinished -= 1

    @contextlib.contextmanager
    def seal(self) -> Iterator[None]:
        """Puts the columns on disk. Once the block has described them, they count as sound."""
        self.touch()
        with naming(self.path):
            if self._unfinished:
                raise OpregOSError("a write was interrupted, so the files may be half-updated")
            for file in self._files.values():
                sync(file.path)
        yield
        with naming(self.path):
            sync(self.path)
            (self.path / UNSOUND).unlink()
            self.touched = False
            sync(self.path)

    def clear(self) -> None:
        for name in list(self._files):
            self.drop(name)
        self._unfinished = 0


class _File:
    def __init__(self, path: Path, shape: Shape, dtype: DType) -> None:
        self.path, self._row = path, math.prod(shape[1:]) * dtype.itemsize
        self._length, self._claimed = shape[0] * self._row, 0

    def claim(self, count: int) -> None:
        """Claims the disk for so many rows."""
        wanted = min(-(-count * self._row // GRAIN) * GRAIN, self._length)
        if wanted > self._claimed:
            with naming(self.path), open(self.path, "r+b") as file:
                _claim(file.fileno(), self.path, self._claimed, wanted)
            self._claimed = wanted


def _claim(descriptor: int, path: Path, start: int, stop: int) -> None:
    # A claim that fails keeps what it got, and so would leave the disk full for everyone.
    if stop - os.fstat(descriptor).st_blocks * 512 > shutil.disk_usage(path).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.posix_fallocate(descriptor, start, max(stop - start, 1))


def _mapped(descriptor: int, shape: Shape, dtype: DType) -> Array:
    length = max(math.prod(shape) * dtype.itemsize, 1)
    if os.fstat(descriptor).st_size < length:
        os.ftruncate(descriptor, length)
    pages = mmap.mmap(descriptor, length)
    pages.madvise(mmap.MADV_RANDOM)  # Or each row would bring megabytes of others with it.
    return np.ndarray(shape, dtype, pages)


def _locked(path: Path) -> int:
    """A bare descriptor, since the collector may close a file object before its table."""
    import fcntl

    file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    for last in (False, True):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            if not last:
                gc.collect()  # A table that this process has dropped closes when it is collected.
    os.close(file)
    raise OpregOSError("another table has these files open; close() that one first")
