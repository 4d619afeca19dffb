"""Columns in memory-mapped files, which go back to their last flush after a kill."""

import contextlib
import fcntl
import gc
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opreg.core.annotations import Array
from opreg.core.dtypes import DType
from opreg.core.errors import OpregOSError, OpregRuntimeError
from opreg.core.files import PathLike, naming, sync
from opreg.core.inference import Shape
from opreg.device.context import Context
from opreg.storage.backing import Backing
from opreg.storage.id_map import Ids
from opreg.storage.journal import Journal, blocks_of, checksum, row_bytes
from opreg.storage.mapped import Prefetcher, claim_disk, clear_private, mapped

LOCK = "lock"
GRAIN = 2 << 20  # A write to one byte may claim the disk for so many, the largest page of Linux.
_OURS = re.compile(r"(ids|last_used|weight|marks|state\.\w+)(\.\d+)?\.bin|\d+\..+\.undo")


class Stored(NamedTuple):
    """A column's file, as a flush left it."""

    file: str
    checksum: int | None


class Flush(NamedTuple):
    number: int
    rows: int
    columns: dict[str, Stored]


class _File:
    def __init__(self, path: Path, array: Array) -> None:
        self.path, self.array, self._claimed = path, array, 0

    def claim(self, count: int) -> None:
        """Claims the disk for so many rows."""
        wanted = min(-(-count * row_bytes(self.array) // GRAIN) * GRAIN, self.array.nbytes)
        if wanted > self._claimed:
            with naming(self.path), open(self.path, "r+b") as file:
                claim_disk(file.fileno(), self.path, self._claimed, wanted)
            self._claimed = wanted


class Folder(Backing):
    """A sparse file for each column, which one writer or any number of readers may hold.

    Between flushes, the files of the last one change only where the journal has their old rows. A
    column that is dropped or replaced keeps its file until the next, and a new one takes another
    name. A reader maps the files privately, so whatever it writes stays in its own memory.
    """

    lasting = True

    def __init__(self, path: PathLike, *, read_only: bool = False) -> None:
        with naming(path):
            self.path, self.read_only = Path(path).absolute(), read_only
            if not read_only:
                self.path.mkdir(parents=True, exist_ok=True)
            names = os.listdir(path)
            if names and LOCK not in names and not any(map(_OURS.fullmatch, names)):
                raise OpregOSError("this folder holds something other than a table's working files")
            self._process = os.getpid()
            self._lock: int | None = _locked(self.path / LOCK, read_only)
        self._files: dict[str, _File] = {}
        self._reserved = self._unfinished = 0
        self._prefetch = Prefetcher()
        self._unsynced: Flush | None = None
        """What the files held when the system failed to put them on disk."""
        self.start_from(Flush(0, 0, {}))

    def start_from(self, flush: Flush) -> None:
        self._flush, self._flushed = flush, dict(flush.columns)
        """The columns that are still in the files of that flush."""
        self._journal = Journal(self.path, flush.number, flush.rows)

    def start_afresh(self) -> None:
        """For a folder without a record of a flush. It may hold what a first one did not finish."""
        with naming(self.path):
            if self.read_only:
                raise OpregOSError("this folder holds no table")
            if not self.needs_recovery and any(map(_OURS.fullmatch, os.listdir(self.path))):
                raise OpregOSError("this folder has a table's rows, but has lost their description")
            self.remove_leftovers()

    @property
    def needs_recovery(self) -> bool:
        return self._journal.exists

    @property
    def is_ours(self) -> bool:
        """False once released, and in a forked child."""
        return self._lock is not None and os.getpid() == self._process

    @property
    def is_written(self) -> bool:
        """Whether anything has been written since the last flush."""
        return self._journal.begun

    def release(self) -> None:
        """Lets another table open the files, as they are."""
        if self._lock is not None and self.is_ours:
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # Forked children would hold it past a close.
            os.close(self._lock)
            self._lock = None

    def column(self, name: str, shape: Shape, dtype: DType, ctx: Context) -> Array:
        if stored := self._flushed.get(name):
            path = self.path / stored.file
        elif self.read_only:
            return self.scratch(shape, dtype)
        else:
            self.before_write(np.empty(0, np.int64))
            path = self._files[name].path if name in self._files else self._new_path(name)
        with naming(path), open(path, "rb" if self.read_only else "a+b") as opened:
            file = _File(path, mapped(opened.fileno(), shape, dtype, private=self.read_only))
        file.claim(self._reserved)
        self._files[name] = file
        return file.array

    def _new_path(self, name: str) -> Path:
        names = (
            f"{name}.{number}.bin" if number else f"{name}.bin" for number in itertools.count()
        )
        return next(self.path / each for each in names if not (self.path / each).exists())

    def drop(self, name: str) -> None:
        if not (file := self._files.get(name)):
            return
        self.before_write(np.empty(0, np.int64))
        with naming(self.path):
            if name not in self._flushed:
                file.path.unlink(missing_ok=True)
            elif not self.read_only:
                self._journal.end(file.path.name, file.array)
        del self._files[name]
        self._flushed.pop(name, None)

    def clear(self) -> None:
        for name in list(self._files):
            self.drop(name)
        self._reserved = self._unfinished = 0

    def reserve(self, count: int) -> None:
        if count > self._reserved and not self.read_only:
            for file in self._files.values():
                file.claim(count)
            self._reserved = count

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        with naming(self.path):
            if self.read_only:
                return mapped(None, shape, dtype, private=True)
            with tempfile.TemporaryFile(dir=self.path) as file:
                array = mapped(file.fileno(), shape, dtype)
                claim_disk(file.fileno(), self.path, 0, array.nbytes)
            return array

    def before_read(self, places: Ids) -> None:
        self._prefetch([file.array for file in self._files.values()], places)

    def before_write(self, places: Ids | None) -> None:
        if self.read_only:
            return
        if not self.is_ours:
            cause = "are closed" if self._lock is None else "belong to the process that opened them"
            raise OpregRuntimeError(f"the table's files in {self.path} {cause}")
        # An id changes only when it is evicted, which takes the times of last use.
        names = self._flushed.keys() - (set() if "last_used" in self._files else {"ids"})
        files = [file for name, file in self._files.items() if name in names]
        with naming(self.path):
            if self._unsynced:
                self._write_again(self._unsynced)
            self._journal.keep({file.path.name: file.array for file in files}, places)

    def begin(self) -> None:
        self._unfinished += 1

    def end(self) -> None:
        self._unfinished -= 1

    def recover(self) -> None:
        """Takes the columns, which have just been opened, back to the flush."""
        with naming(self.path):
            if self._journal.exists:
                for name, file in self._files.items():
                    self._roll_back(file, self._flush.columns[name])
            if not self.read_only:
                self.remove_leftovers()
                self._add_checksums()

    def _roll_back(self, file: _File, stored: Stored) -> None:
        count = self._flush.rows
        for places, rows in self._journal.entries(stored.file, file.array):
            file.array[places[places < count]] = rows[places < count]
        if _checksum_of(file.array, 0, count) != stored.checksum:
            raise OpregOSError(
                f"{stored.file} cannot be taken back to its last flush, as happens after a power "
                "cut; remove the folder, and load a checkpoint into a new table"
            )
        length = count * row_bytes(file.array)  # Later rows become zeros.
        if self.read_only:
            clear_private(file.array, length)
        else:
            os.truncate(file.path, length)
            os.truncate(file.path, file.array.nbytes)
            sync(file.path)

    def _add_checksums(self) -> None:
        """The first version of the format has none."""
        for name, (file, known) in self._flushed.items():
            if known is None:
                total = _checksum_of(self._files[name].array, 0, self._flush.rows)
                self._flushed[name] = self._flush.columns[name] = Stored(file, total)

    def remove_leftovers(self) -> None:
        """Removes the files that the flush does not name, and last of all a journal's places."""
        kept = {each.file for each in self._flush.columns.values()}
        for name in sorted(os.listdir(self.path), key=lambda name: ".places." in name):
            if _OURS.fullmatch(name) and name not in kept:
                (self.path / name).unlink()

    def flush(self, count: int, describe: Callable[[Flush], None]) -> None:
        """Puts so many rows on disk, and then has `describe` replace the record of the last flush.

        If it fails, the last flush still holds, and it can be tried again.
        """
        self.before_write(np.empty(0, np.int64))
        with naming(self.path):
            if self._unfinished:
                raise OpregOSError("a write failed halfway; reopen the table, at its last flush")
            flush = self._unsynced = self._present(count)
            for file in self._files.values():
                sync(file.path)
            self._unsynced = None
            sync(self.path)
        describe(flush)
        self.start_from(flush)
        with naming(self.path):
            try:
                sync(self.path)
                if flush.number == 1:
                    sync(self.path.parent)
            except OSError:
                self._journal.begin()  # So that the next flush or close tries again.
                raise
            with contextlib.suppress(OSError):  # The next flush or opening will.
                self.remove_leftovers()

    def _present(self, count: int) -> Flush:
        """Only the rows that have changed are read."""
        columns = {}
        for name, file in self._files.items():
            stored = self._flushed.get(name)
            total = (stored and stored.checksum) or 0
            for places, old in self._changed(name):
                total += checksum(file.array[places], places) - checksum(old, places)
            total += _checksum_of(file.array, self._flush.rows if stored else 0, count)
            columns[name] = Stored(file.path.name, total % 2**64)
        return Flush(self._flush.number + 1, count, columns)

    def _changed(self, name: str) -> Iterator[tuple[Ids, Array]]:
        if stored := self._flushed.get(name):
            yield from self._journal.entries(stored.file, self._files[name].array)

    def _write_again(self, flush: Flush) -> None:
        """After a failed sync, Linux counts the pages as clean, and may even drop them."""
        for name, file in self._files.items():
            array, first = file.array, self._flush.rows if name in self._flushed else 0
            for places, _ in self._changed(name):
                array[places] = array[places]
            added = array[first : flush.rows]
            for span in blocks_of(array, len(added)):
                added[span] = added[span].copy()
        if self._present(flush.rows) != flush:
            raise OpregOSError("the system has lost rows; reopen the table, at its last flush")
        self._unsynced = None


def _checksum_of(array: Array, start: int, stop: int) -> int:
    rows = array[start:stop]
    blocks = blocks_of(array, len(rows))
    return sum(checksum(rows[at], np.arange(at.start, at.stop) + start) for at in blocks) % 2**64


def _locked(path: Path, shared: bool) -> int:
    """A bare descriptor, since the collector may close a file object before its table."""
    file = os.open(path, os.O_RDONLY if shared else os.O_RDWR | os.O_CREAT, 0o666)
    for last in (False, True):
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            if not last:
                gc.collect()  # A table that this process has dropped closes when it is collected.
    os.close(file)
    raise OpregOSError("another table has these files open; close() that one first")
