"""Makes keyed tables, and opens and closes those that live in files."""

import atexit
import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from nd.tables.core import writing
from nd.tables.keyed.core import KeyedTable, Origin
from nd.tables.keyed.head import FILES, MARKS, WEIGHT, ColumnLayout, Head, read_head
from nd.tables.keyed.stored import head_of, history_of, load, save
from opreg import Array
from opreg.core.dtypes import INT64, DType, is_float
from opreg.core.errors import (
    OpregAttributeError,
    OpregError,
    OpregOSError,
    OpregTypeError,
    OpregValueError,
    warn,
)
from opreg.core.files import PathLike, naming
from opreg.core.parsers import Int, parsed
from opreg.device.context import CPU, Context
from opreg.storage import checked_indices
from opreg.storage.folder import LOCK, Folder
from opreg.storage.id_map import MAX_KEYS, Ids
from opreg.storage.keyed import IDS, LAST_USED, size_for

HEAD = "table.safetensors"
T = TypeVar("T", bound=KeyedTable)


class Options(NamedTuple):
    """The arguments that both fronts take for such a table."""

    path: PathLike | None = None
    capacity: int | None = None
    seed: int | None = None
    init: Callable[[Ids], Array] | None = None

    def needed(self, rows: int | None) -> bool:
        """Whether they call for a KeyedTable. Refuses those that do not go with the rest."""
        if self.capacity is not None and rows is not None:
            raise OpregValueError("capacity is for a keyed table, whose number of rows is None")
        if self.init is not None and not callable(self.init):
            raise OpregTypeError(f"init must be a function of ids, not {self.init!r:.80}")
        keyed = rows is None or self.path is not None
        if not keyed and (self.seed, self.init) != (None, None):
            raise OpregValueError("seed and init are for a table that is keyed, or has a path")
        return keyed


def make_table(
    kind: type[T],
    shape: tuple[int | None, int],
    dtype: DType,
    ctx: Context,
    options: Options,
    draw_seed: Callable[[], int],
    padding: int | None = None,
) -> T:
    """A new table, or the one that the path holds. The front then gives it its `param`."""
    if not is_float(dtype):
        raise OpregTypeError(f"a table holds floats, not {dtype}")
    limit, capacity = (
        None if value is None else parsed(name, Int(1, MAX_KEYS), value)
        for name, value in (("rows", shape[0]), ("capacity", options.capacity))
    )
    seed = parsed("seed", Int(0, 2**63 - 1), draw_seed() if options.seed is None else options.seed)
    weight = ColumnLayout((parsed("width", Int(1, 2**31), shape[1]),), dtype, 0)
    head, origin = Head(0, limit, capacity, seed, {WEIGHT: weight}), Origin(options.init, padding)
    if options.path is None:
        return kind(head, ctx, origin)
    if ctx is not CPU:
        raise OpregValueError(f"a table in files is on the CPU, not on {ctx}")
    folder = Folder(options.path)
    try:
        if folder.is_new:
            folder.touch()
            table = kind(head, ctx, origin, folder)
            flush(table)
        else:
            table = _reopened(kind, head, origin, folder, seeded=options.seed is not None)
    except BaseException:
        for path in folder.path.iterdir() if folder.is_new else ():
            if path.name != LOCK:
                path.unlink()
        folder.release()
        raise
    table.on_collection = _close_quietly
    _open.add(table)
    return table


def _reopened(kind: type[T], wanted: Head, origin: Origin, folder: Folder, seeded: bool) -> T:
    head = read_head(folder.path / HEAD, FILES)
    with naming(folder.path):
        for name in ("kind", "capacity", "seed")[: 2 + seeded]:
            if (found := getattr(head, name)) != (given := getattr(wanted, name)):
                noun = "" if name == "kind" else f"the {name} "
                raise OpregValueError(f"the table in it has {noun}{found}, not {given}")
        history, size = history_of(head), head.limit or size_for(head.count, head.capacity)
        books = dict.fromkeys(
            [IDS, LAST_USED][: 1 + bool(head.capacity)], ColumnLayout((), INT64, 0)
        )
        for name, layout in (books | head.columns).items():
            path = folder.file_of(name)
            if not path.is_file() or path.stat().st_size < size * layout.nbytes:
                raise OpregOSError(f"{path.name} is missing, or has been cut short")
    table = kind(head, CPU, origin, folder)
    table.rows.reserve(head.count)
    table.rows.reindex(head.count)
    with naming(folder.path):
        for span in table.rows.blocks():
            if head.limit is not None:
                checked_indices(table.rows.ids[span], head.limit, "id")
            if history:
                checked_indices(table.rows.columns[MARKS].read(span), history.steps + 1, "mark")
    if history:
        table.resume_lag(history)
    return table


def flush(table: KeyedTable) -> None:
    """Leaves the working files sound, as they then stay until the next write."""
    with writing:
        table.check()
        if isinstance(folder := table.home, Folder):
            head = head_of(table)
            with folder.seal():
                head.write(folder.path / HEAD, FILES)
            if table.param is not None and not table.watch(list(table.states.arrays.values())):
                folder.touch()  # Another array shares the memory, and its writes would go unseen.


def close(table: KeyedTable) -> None:
    with writing:
        if isinstance(folder := table.home, Folder) and folder.is_ours:
            try:
                head = head_of(table)
                if folder.touched:
                    with folder.seal():
                        head.write(folder.path / HEAD, FILES)
            finally:
                folder.release()
                table.fault = f"the table's files in {folder.path} are closed"


def _close_quietly(table: KeyedTable) -> None:
    try:
        close(table)
    except OpregError as error:
        if isinstance(table.home, Folder) and table.home.path.exists():
            warn(f"a table's files could not be closed: {error}")


_open: weakref.WeakSet[KeyedTable] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    with contextlib.ExitStack() as stack:
        for table in _open:
            stack.callback(_close_quietly, table)


class Storable:
    """The methods that a table has on either front, if it is keyed or in files."""

    __slots__ = ()

    def _keyed(self) -> KeyedTable:
        if not isinstance(table := getattr(self, "_table", None), KeyedTable):
            raise OpregValueError("this is for a table that is keyed, or has a path")
        return table

    def _copy_of_ids(self) -> Ids:
        # Tools that walk an object's attributes, as TorchScript does, pass over an AttributeError.
        if not isinstance(table := getattr(self, "_table", None), KeyedTable):
            raise OpregAttributeError("only a table that is keyed, or has a path, has ids")
        return table.rows.ids.copy()

    def save(self, path: PathLike, metadata: Any = None) -> None:
        """Writes a checkpoint of the rows and their optimizer's states into a folder.

        It is whole or absent. If the folder has this table's last save or load, only the rows that
        have changed since are written. metadata, such as the step number, must suit JSON.
        """
        save(self._keyed(), path, metadata)

    def load(self, path: PathLike) -> Any:
        """Restores a checkpoint, and returns its metadata. If it does not fit, nothing changes."""
        return load(self._keyed(), path)

    def flush(self) -> None:
        """Puts a table's files on disk, so that they can be reopened if no write follows."""
        flush(self._keyed())

    def close(self) -> None:
        """Flushes a table's files and gives them up, as the end of the program does too."""
        close(self._keyed())
