"""The undo journal of a folder: what its rows held at the last flush, kept before they are written.

`N.places.undo` lists places as uint32, where N numbers the flush. `N.FILE.undo` has the old rows of
that file, in the same order. Rows are written before the places that list them, and the table only
after both, so a kill leaves nothing listed that is not whole.

Nothing waits for the disk, which a kill does not need. A power cut may keep a write to the table
and lose its entry here, and the checksums of the flush show that.
"""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from opreg.core.annotations import Array
from opreg.core.files import sync
from opreg.storage.id_map import Ids, distinct, spans
from opreg.storage.initial import GOLDEN, mixed

PLACE = np.dtype(np.uint32)
BLOCK = 1 << 22  # bytes of rows that are handled at a time


def row_bytes(array: Array) -> int:
    size: int = math.prod(array.shape[1:]) * array.itemsize
    return size


def blocks_of(array: Array, count: int) -> Iterator[slice]:
    return spans(count, max(1, BLOCK // row_bytes(array)))


def checksum(rows: Array, places: Ids) -> int:
    """The sum of a hash of each row with its place, so a changed row changes only its own term."""
    size = row_bytes(rows)
    flat = np.ascontiguousarray(rows).reshape(-1).view(f"u{math.gcd(size, 8)}")
    words = flat.reshape(len(places), size // flat.itemsize)
    factors = mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64) * GOLDEN) | np.uint64(1)
    return int(mixed(words @ factors + places.astype(np.uint64) * GOLDEN).sum())


class Journal:
    def __init__(self, folder: Path, flush: int, count: int) -> None:
        """For the files of a flush, which had so many rows."""
        self._folder, self._flush, self._count = folder, flush, count
        self._kept = np.zeros(count, np.bool_)
        self._length = 0
        self.begun = False
        """Whether this process has written since the flush."""

    def _path(self, name: str) -> Path:
        return self._folder / f"{self._flush}.{name}.undo"

    @property
    def exists(self) -> bool:
        return self._path("places").exists()

    def begin(self) -> None:
        """Leaves a lasting sign that the files have been written since the flush."""
        if not self.begun:
            self._path("places").touch()
            sync(self._folder)
            self.begun = True

    def keep(self, arrays: Mapping[str, Array], places: Ids | None) -> None:
        """Saves some rows, or all, of the arrays that map the files. Each row is saved once."""
        self.begin()
        if self._length == self._count:
            return
        if places is None:
            for span in spans(self._count):
                self._append(arrays, np.flatnonzero(~self._kept[span]) + span.start)
        else:
            places = places[places < self._count]
            self._append(arrays, distinct(places[~self._kept[places]]))

    def _append(self, arrays: Mapping[str, Array], places: Ids) -> None:
        if not len(places):
            return
        for name, array in arrays.items():
            for span in blocks_of(array, len(places)):
                self._write(name, array.take(places[span], axis=0), self._length + span.start)
        try:
            self._write("places", places.astype(PLACE), self._length)
        except OSError:  # The next attempt may put other rows there.
            os.truncate(self._path("places"), self._length * PLACE.itemsize)
            raise
        self._kept[places] = True
        self._length += len(places)

    def _write(self, name: str, rows: Array, first: int) -> None:
        with open(os.open(self._path(name), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(first * row_bytes(rows))
            file.write(rows.reshape(-1).view(np.uint8))

    def end(self, name: str, array: Array) -> None:
        """No more rows of this file will come. What a failed write left must not count as such."""
        if self._path(name).exists():
            os.truncate(self._path(name), self._length * row_bytes(array))

    def entries(self, name: str, array: Array) -> Iterator[tuple[Ids, Array]]:
        """The places and the old rows of a file, in blocks."""
        if not self._path(name).exists():
            return
        with open(self._path("places"), "rb") as places, open(self._path(name), "rb") as rows:
            count = min(
                self._length if self.begun else os.fstat(places.fileno()).st_size // PLACE.itemsize,
                os.fstat(rows.fileno()).st_size // row_bytes(array),
            )
            for span in blocks_of(array, count):
                length = span.stop - span.start
                listed = np.frombuffer(places.read(length * PLACE.itemsize), PLACE)
                old = np.frombuffer(rows.read(length * row_bytes(array)), array.dtype)
                yield listed.astype(np.int64), old.reshape(length, *array.shape[1:])
