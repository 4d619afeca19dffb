"""The rows of a checkpoint: one save of them all, and then saves of those that changed.

Files of rows never change, and count only once a head lists them. So a checkpoint is whole.
"""

import contextlib
import os
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nd.files import safetensors
from nd.tables.pending import MARKS
from nd.tables.stored.head import HISTORY, SAVE, Head
from opreg import Array
from opreg.core.dtypes import INT64
from opreg.core.errors import OpregValueError
from opreg.core.files import naming, sync
from opreg.storage import KeyedRows, checked_indices
from opreg.storage.changes import Save
from opreg.storage.id_map import Ids, distinct
from opreg.storage.keyed import IDS, LAST_USED

EVICTED, PLACES = "evicted", "places"


def files_of(folder: Path, save: Save) -> Iterator[Path]:
    return (folder / f"{save.name}.{number}.safetensors" for number in range(save.files))


@contextlib.contextmanager
def taking_turns(folder: Path, *, writes: bool) -> Iterator[None]:
    """Keeps a save apart from other saves and loads, whose files it may remove."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):  # Windows and NFS cannot lock a folder.
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX if writes else fcntl.LOCK_SH)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # for forked children too
        yield


def write_rows(folder: Path, rows: KeyedRows) -> list[Save]:
    """Writes what the folder lacks, and returns the saves that make up the table as it is now."""
    earlier: list[Save] = []
    places, evicted = None, np.empty(0, INT64)
    if changes := rows.changes:
        written = changes.written.sorted()
        # Once the saves hold the table twice over, one of every row replaces them.
        total = len(written) + sum(save.rows for save in changes.saves)
        files = (path for save in changes.saves for path in files_of(folder, save))
        if total <= 2 * rows.count and all(map(os.path.exists, files)):
            earlier, places, evicted = changes.saves, written, changes.evicted.sorted()
            if not len(written):
                return earlier
    count = rows.count if places is None else len(places)
    spans = list(rows.blocks(count)) or [slice(0, 0)]
    save = Save(f"rows-{secrets.token_hex(8)}", len(spans), count)
    try:
        with naming(folder):
            folder.mkdir(parents=True, exist_ok=True)
        for span, path in zip(spans, files_of(folder, save), strict=True):
            at = span if places is None else places[span]
            arrays = {name: each.read(at) for name, each in (rows.books | rows.columns).items()}
            arrays |= {} if places is None else {PLACES: at}
            safetensors.write(path, arrays | {EVICTED: evicted[: 0 if span.start else None]}, {})
        with naming(folder):
            sync(folder)
    except BaseException:
        remove_rows(folder, save)
        raise
    return [*earlier, save]


def remove_rows(folder: Path, save: Save) -> None:
    for path in filter(os.path.exists, files_of(folder, save)):
        path.unlink()


def remove_other_rows(folder: Path, kept: Collection[str]) -> None:
    """Removes the files of all other saves, and what saves that were killed have left."""
    with naming(folder):
        for path in folder.glob("*rows-*"):
            name = path.name.lstrip(".").partition(".")[0]
            if SAVE.fullmatch(name) and name not in kept:
                path.unlink(missing_ok=True)


Claim: TypeAlias = Callable[[Ids], tuple[NDArray[np.bool_], Ids]]
"""Tells which of some saved ids a table is to load, and what it calls each of them."""


class Piece(NamedTuple):
    """The rows of one file that are to be loaded."""

    path: Path
    head: Head
    wanted: NDArray[np.bool_]
    claim: Claim | None
    now: int = 0
    """The saved time that is to count as 0."""

    def read(self, name: str) -> Array:
        with safetensors.opened(self.path) as file:
            values = file.read(name)
        if name == IDS and self.claim:
            values = self.claim(values)[1]
        elif name == LAST_USED:
            values = values - self.now
        return values if self.wanted.all() else values[self.wanted]


def pieces_of(folder: Path, head: Head, claim: Claim | None = None) -> list[Piece]:
    """Checks every file, and finds each id's last row. The oldest come first."""
    later, pieces, found, now = KeyedRows(), [], [np.empty(0, INT64)], 0
    for save in reversed(head.saves):
        gone = []
        for path in files_of(folder, save):
            ids, evicted, latest = _checked_file(path, head)
            wanted = later.locate(ids, add=False) < 0
            found.append(ids[wanted])
            now = max(now, latest)
            claimed = wanted & claim(ids)[0] if claim else wanted
            pieces.append((save, Piece(path, head, claimed, claim)))
            gone += [] if save is head.saves[0] else [ids, evicted]
        for ids in gone:
            later.locate(ids)
    if (count := sum(map(len, found))) != head.count:
        raise OpregValueError(
            f"{folder}: the files have {count} rows, but should have {head.count}"
        )
    if len(distinct(np.concatenate(found))) < count:
        raise OpregValueError(f"{folder}: an id is listed twice")
    order = {save: at for at, save in enumerate(head.saves)}
    pieces.sort(key=lambda pair: order[pair[0]])
    # Each table has a clock of its own, so only the ages of their rows can be compared.
    return [piece._replace(now=now if claim else 0) for _, piece in pieces]


def _checked_file(path: Path, head: Head) -> tuple[Ids, Ids, int]:
    """Its ids, the evicted ones, and the time of its latest use."""
    with safetensors.opened(path) as file:
        ids, evicted = file.read(IDS), file.read(EVICTED)
        books = [IDS] if head.capacity is None else [IDS, LAST_USED]
        books += [PLACES] * (PLACES in file.layout)
        layout = {name: ((ids.size, *row), dtype) for name, (row, dtype, _) in head.columns.items()}
        layout |= dict.fromkeys(books, ((ids.size,), INT64)) | {EVICTED: ((evicted.size,), INT64)}
        if file.layout != layout:
            raise OpregValueError("its arrays are not those that the checkpoint describes")
        if head.limit is not None:
            checked_indices(ids, head.limit, "id")
        if head.behind:
            checked_indices(file.read(MARKS), head.arrays[HISTORY].shape[2], "mark")
        return ids, evicted, int(file.read(LAST_USED).max(initial=0)) if head.capacity else 0


def saved_places(pieces: Sequence[Piece], count: int) -> Iterator[Ids] | None:
    """Where each piece's rows were, if they are all of one table's and its saves tell."""

    def places() -> Iterator[Ids]:
        start = 0
        for piece in pieces:
            with safetensors.opened(piece.path) as file:
                listed = PLACES in file.layout
            yield piece.read(PLACES) if listed else start + np.flatnonzero(piece.wanted)
            start += len(piece.wanted)

    filled = np.zeros(count, np.bool_)
    for each in places():
        filled[each[(each >= 0) & (each < count)]] = True
    return places() if filled.all() else None


def most_recent(pieces: Sequence[Piece], capacity: int) -> None:
    """Leaves out the rows that were unused for longest, if there are more than the capacity."""
    counts = [int(piece.wanted.sum()) for piece in pieces]
    if (excess := sum(counts) - capacity) <= 0:
        return
    if any(piece.head.capacity is None for piece in pieces):
        raise OpregValueError(f"{sum(counts)} ids were saved, but the capacity is {capacity}")
    times = np.concatenate([piece.read(LAST_USED) for piece in pieces])
    kept = np.ones(len(times), np.bool_)
    kept[np.argpartition(times, excess)[:excess]] = False
    for piece, own in zip(pieces, np.split(kept, np.cumsum(counts)[:-1]), strict=True):
        piece.wanted[piece.wanted.copy()] = own
