"""Makes the tables that are keyed or in files, and flushes and closes the files."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.util
import os
import typing
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nd.tables.core import TableCore, Views
from nd.tables.index import WEIGHT
from nd.tables.pending import MARKS
from nd.tables.stored.describing import (
    head_of,
    history_of,
    parts_for,
    resume,
    stored_part,
    take_progress,
)
from nd.tables.stored.head import FILES, ColumnLayout, Head, read_head
from opreg.core.dtypes import INT64, DType, is_float
from opreg.core.errors import (
    OpregError,
    OpregOSError,
    OpregRuntimeError,
    OpregTypeError,
    OpregValueError,
    warn,
)
from opreg.core.files import PathLike, naming
from opreg.core.parsers import Bool, Int, parsed
from opreg.device.context import CPU, Context
from opreg.storage import checked_indices
from opreg.storage.backing import Backing
from opreg.storage.id_map import MAX_KEYS, Ids, distinct
from opreg.storage.keyed import IDS, LAST_USED, size_for

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from opreg.storage.folder import Flush, Folder

HEAD = "table.safetensors"
_UNSOUND = "unsound"
"""In version 1, which had no journal, this file existed from a write until the next flush."""


class Options(NamedTuple):
    """The arguments that both fronts take for such a table."""

    path: PathLike | None = None
    capacity: int | None = None
    seed: int | None = None
    init: Callable[[Ids], ArrayLike] | None = None
    read_only: bool = False

    def needed(self, rows: int | None) -> bool:
        """Whether the table is keyed or in files. Refuses those that do not go with the rest."""
        if self.capacity is not None and rows is not None:
            raise OpregValueError("capacity is for a keyed table, whose number of rows is None")
        if self.init is not None and not callable(self.init):
            raise OpregTypeError(f"init must be a function of ids, not {self.init!r:.80}")
        if parsed("read_only", Bool(), self.read_only) and self.path is None:
            raise OpregValueError("read_only is for a table that has a path")
        keyed = rows is None or self.path is not None
        if not keyed and (self.seed, self.init) != (None, None):
            raise OpregValueError("seed and init are for a table that is keyed, or has a path")
        return keyed


def make_table(
    views: Views,
    shape: tuple[int | None, int],
    dtype: DType,
    ctx: Context,
    options: Options,
    draw_seed: Callable[[], int],
    padding: int | None = None,
) -> TableCore:
    """A new table, or the one that the path holds."""
    if not is_float(dtype):
        raise OpregTypeError(f"a table holds floats, not {dtype}")
    limit, capacity = (
        None if value is None else parsed(name, Int(1, MAX_KEYS), value)
        for name, value in (("rows", shape[0]), ("capacity", options.capacity))
    )
    seed = parsed("seed", Int(0, 2**63 - 1), draw_seed() if options.seed is None else options.seed)
    weight = ColumnLayout((parsed("width", Int(1, 2**31), shape[1]),), dtype, 0)
    head = Head(0, limit, capacity, seed, {WEIGHT: weight})

    def table_for(head: Head, backing: Backing) -> TableCore:
        index, states = parts_for(head, head.count, ctx, backing, options.init, padding)
        return TableCore(index, views, states)

    if options.path is None:
        return table_for(head, Backing())
    if ctx is not CPU:
        raise OpregValueError(f"a table in files is on the CPU, not on {ctx}")
    if not hasattr(os, "posix_fallocate"):
        raise OpregRuntimeError("tables in files need posix_fallocate, as Linux has it")
    from opreg.storage.folder import Folder

    folder = Folder(options.path, read_only=bool(options.read_only))
    try:
        if (folder.path / HEAD).exists():
            stored = _stored_head(folder, head, seeded=options.seed is not None)
            table = _reopened(table_for(stored, folder), stored, folder)
        else:
            folder.start_afresh()
            flush(table := table_for(head, folder))
    except BaseException:
        folder.release()
        raise
    if folder.read_only:
        table.unwritable = f"the table in {folder.path} was opened with read_only=True"
    table.on_collection = _close_quietly
    _open.add(table)
    _close_all_at_exit(os.getpid())
    return table


def _stored_head(folder: Folder, wanted: Head, *, seeded: bool) -> Head:
    """Reads and checks the head, and tells the folder of its files."""
    from opreg.storage.folder import Flush, Stored

    head = read_head(folder.path / HEAD, FILES)
    with naming(folder.path):
        if (folder.path / _UNSOUND).exists():
            raise OpregOSError(
                "an earlier opreg wrote these files and did not close them, so they may be "
                "half-updated; remove the folder, and load a checkpoint into a new table"
            )
        if head.kind != wanted.kind:
            raise OpregValueError(f"the table in it has {head.kind}, not {wanted.kind}")
        for name in ["capacity", "seed"] if seeded else ["capacity"]:
            if (found := getattr(head, name)) != (given := getattr(wanted, name)):
                raise OpregValueError(f"the table in it has the {name} {found}, not {given}")
        books = [IDS, LAST_USED] if head.capacity else [IDS]
        layouts = dict.fromkeys(books, ColumnLayout((), INT64, 0)) | head.columns
        files = {name: Stored(*head.files.get(name, (f"{name}.bin", None))) for name in layouts}
        if len({each.file for each in files.values()}) < len(files):
            raise OpregValueError("two of the table's columns have one file")
        folder.start_from(Flush(head.flush, head.count, files))
        # A kill in the middle of recovery may have left only the rows in use.
        size = (
            head.count
            if folder.needs_recovery
            else head.limit or size_for(head.count, head.capacity)
        )
        for name, layout in layouts.items():
            path = folder.path / files[name].file
            if not path.is_file() or path.stat().st_size < size * layout.nbytes:
                raise OpregOSError(f"{path.name} is missing, or has been cut short")
    return head


def _reopened(table: TableCore, head: Head, folder: Folder) -> TableCore:
    rows = stored_part(table).rows
    folder.recover()
    with naming(folder.path):
        history, ids = history_of(head, CPU), rows.books[IDS].read(slice(head.count))
        if len(distinct(ids)) < head.count:
            raise OpregValueError("an id is listed twice, so the files are damaged")
        rows.reserve(head.count)
        rows.reindex(head.count)
        for span in rows.blocks():
            if head.limit is not None:
                checked_indices(ids[span], head.limit, "id")
            if history:
                checked_indices(rows.columns[MARKS].read(span), history.steps + 1, "mark")
    if history:
        resume(table, history)
    take_progress(table, head)
    if not (head.files or folder.read_only):  # Version 1 lacks what recovery needs.
        flush(table)
    return table


def _folder_of(table: TableCore) -> Folder | None:
    backing = table.index.rows.backing
    return typing.cast("Folder", backing) if backing.lasting else None


def path_of(table: TableCore) -> Path | None:
    return folder.path if (folder := _folder_of(table)) else None


def flush(table: TableCore) -> None:
    with table.guard:
        table.check()
        if (folder := _folder_of(table)) and not folder.read_only:
            _flush(table, folder)
            if table.views.is_shared():  # That array's writes would go unseen.
                table.index.rows.note_changes()


def _flush(table: TableCore, folder: Folder) -> None:
    head = head_of(table)

    def describe(flushed: Flush) -> None:
        head.flush, head.files = flushed.number, dict(flushed.columns)
        head.write(folder.path / HEAD, FILES)

    folder.flush(head.count, describe)


def close(table: TableCore) -> None:
    """A table whose load has failed halfway is left to reopen at its last flush."""
    with table.guard:
        if (folder := _folder_of(table)) and folder.is_ours:
            if folder.is_written and not table.unusable:
                _flush(table, folder)
            folder.release()
            table.unusable = f"the table's files in {folder.path} are closed"


def _close_quietly(table: TableCore) -> None:
    try:
        close(table)
    except OpregError as error:
        if folder := _folder_of(table):
            folder.release()
            if folder.path.exists():
                warn(f"a table's files could not be closed, and are at their last flush: {error}")


_open = weakref.WeakSet[TableCore]()


@functools.cache
def _close_all_at_exit(process: int) -> None:
    """Unlike atexit, this also serves a child that multiprocessing has forked."""
    multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


def _close_all() -> None:
    with contextlib.ExitStack() as stack:
        for table in _open:
            stack.callback(_close_quietly, table)
