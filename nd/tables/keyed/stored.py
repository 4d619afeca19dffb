"""Saves a keyed table as a checkpoint, and loads one."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nd.tables.core import writing
from nd.tables.history import History
from nd.tables.keyed.core import KeyedTable
from nd.tables.keyed.head import (
    CHECKPOINT,
    HISTORY,
    MARKS,
    STATE,
    WEIGHT,
    Behind,
    ColumnLayout,
    Head,
    read_head,
)
from nd.tables.keyed.saves import (
    Claim,
    Piece,
    most_recent,
    pieces_of,
    remove_other_rows,
    remove_rows,
    saved_places,
    taking_turns,
    write_rows,
)
from opreg.core.dtypes import widened
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.files import PathLike, naming, sync
from opreg.rules.idle import Idle
from opreg.storage.changes import Changes, Save
from opreg.storage.folder import LOCK
from opreg.storage.id_map import Ids
from opreg.storage.keyed import LAST_USED

HEAD = "checkpoint.safetensors"


def head_of(table: KeyedTable) -> Head:
    """The table as it is. No row has to catch up for this."""
    with writing:
        table.states.adopt()
    initials = {STATE + name: initial for name, initial in table.states.initials.items()}
    columns = {
        name: ColumnLayout(each.dense.spec.shape[1:], each.dense.spec.dtype, initials.get(name, 0))
        for name, each in table.rows.columns.items()
    }
    head = Head(table.rows.count, table.limit, table.capacity, table.seed, columns, table.unseen)
    head.progress, head.arrays = table.states.described()
    if table.lag:
        history = table.lag.history
        head.behind = Behind(*history.form, history.waiting)
        head.arrays[HISTORY] = history.runs[:, :, : history.steps + 1]
    return head


def history_of(head: Head) -> History | None:
    """What the rows that were behind have missed."""
    if (MARKS in head.columns) != (head.behind is not None):
        raise OpregValueError("the rows' marks and their history do not go together")
    if head.behind is None:
        return None
    kept, momentum, squares, waiting = head.behind
    weight, runs = head.columns[WEIGHT], head.arrays.get(HISTORY, np.empty(0))
    real, steps = widened(weight.dtype), runs.shape[2] - 1 if runs.ndim == 4 else -1
    names = [name for name in (*kept, momentum, squares) if name is not None]
    names += ["master_weight"] * (real != weight.dtype)
    if waiting <= steps and all(
        head.columns.get(f"{STATE}{name}", ())[:2] == (weight.row, real) for name in names
    ):
        idle = Idle(dict.fromkeys(kept, 1.0), momentum=momentum, squares=squares)
        history = History(idle, real, max(steps, History.capacity_for(head.limit or head.count)))
        if history.runs[:, :, : steps + 1].shape == runs.shape:
            history.runs[:, :, : steps + 1], history.steps, history.waiting = runs, steps, waiting
            return history
    raise OpregValueError("the history of catch-up does not suit the states")


def check_metadata(metadata: Any) -> None:
    try:
        json.dumps(metadata)
    except (TypeError, ValueError) as error:
        raise OpregTypeError(f"metadata must suit JSON: {error}") from None


@contextlib.contextmanager
def written(table: KeyedTable, folder: Path, path: Path, metadata: Any = None) -> Iterator[Head]:
    """Writes rows into folder, and the head that lists them to path.

    If that or the block fails, the new rows are removed.
    """
    with writing.lock:
        table.check()
        head, earlier = head_of(table), table.rows.changes.saves if table.rows.changes else []
        head.saves, head.metadata = write_rows(folder, table.rows), metadata
        try:
            head.write(path, CHECKPOINT)
            yield head
        except Exception:
            for each in set(head.saves) - set(earlier):
                remove_rows(folder, each)
            raise


def note_saved(table: KeyedTable, saves: list[Save]) -> None:
    """From here on a save needs only what has changed, unless writes can go unseen."""
    with writing:
        seen = table.watch(list(table.states.arrays.values()))
        table.rows.changes = Changes(saves) if seen else None


def save(table: KeyedTable, path: PathLike, metadata: Any) -> None:
    check_metadata(metadata)
    with naming(path):
        folder = Path(path)
        if (folder / LOCK).exists():
            raise OpregValueError("a checkpoint needs a folder apart from a table's working files")
        folder.mkdir(parents=True, exist_ok=True)
    with taking_turns(folder, writes=True), writing.lock:
        with written(table, folder, folder / HEAD, metadata) as head:
            pass
        with naming(folder):
            sync(folder)
        note_saved(table, head.saves)
        remove_other_rows(folder, {each.name for each in head.saves})


def load(table: KeyedTable, path: PathLike) -> Any:
    with naming(path):
        folder = Path(path)
    with taking_turns(folder, writes=False):
        head = read_head(folder / HEAD, CHECKPOINT)
        prepare_load(table, folder, [Source(head, table.limit)])()
    return head.metadata


class Source(NamedTuple):
    """A saved table to take rows from."""

    head: Head
    limit: int | None
    """The number of rows that it should have."""
    claim: Claim | None = None
    """None to take all of its rows, as they are."""


def prepare_load(table: KeyedTable, folder: Path, sources: Sequence[Source]) -> Callable[[], None]:
    """Checks every file, and returns the step that gives the table the sources' rows."""
    first, own = sources[0].head, head_of(table)
    with naming(folder):
        for head, limit, _ in sources:
            if head.kind != (kind := dataclasses.replace(own, limit=limit).kind):
                raise OpregValueError(f"it holds {head.kind}, but the table has {kind}")
            if _without_lag(head).columns != _without_lag(first).columns:
                raise OpregValueError("its shares have different states")
        histories = [history_of(source.head) for source in sources]
    shares = [pieces_of(folder, head, claim) for head, _, claim in sources]
    pieces = [piece for share in shares for piece in share]
    if table.capacity is not None:
        most_recent(pieces, table.capacity)
    count = sum(int(piece.wanted.sum()) for piece in pieces)
    # Arrays that were saved beside the table, such as a state_dict, go by the places of its rows.
    whole = not sources[0].claim and count == first.count
    places = saved_places(pieces, count) if whole else None

    def step() -> None:
        with writing.lock, table.replacing(_without_lag(first), count):
            for share, history in zip(shares, histories, strict=True):
                table.end_lag()  # Each share has a history of its own.
                _append(table, share, history, places)
        if places and table.capacity == first.capacity:
            note_saved(table, first.saves)

    return step


def _without_lag(head: Head) -> Head:
    columns = {name: layout for name, layout in head.columns.items() if name != MARKS}
    return dataclasses.replace(head, columns=columns)


def _append(
    table: KeyedTable,
    pieces: Sequence[Piece],
    history: History | None,
    places: Iterator[Ids] | None,
) -> None:
    rows = table.rows
    if history:
        table.begin_lag(table.states.trained(), history)
    for piece in pieces:
        count = rows.count + int(piece.wanted.sum())
        at = next(places) if places else np.arange(rows.count, count)
        for name, column in (rows.books | rows.columns).items():
            untimed = name == LAST_USED and piece.head.capacity is None
            column.write(at, at if untimed else piece.read(name))
        rows.count = count
