"""Saves a keyed table as a checkpoint, and loads one."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nd.tables.core import TableCore
from nd.tables.history import History
from nd.tables.pending import MARK, MARKS
from nd.tables.stored.describing import (
    head_of,
    history_of,
    outline_of,
    replacing,
    resume,
    stored_part,
)
from nd.tables.stored.head import CHECKPOINT, LOCK, Head, read_head
from nd.tables.stored.saves import (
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
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.files import PathLike, naming, sync
from opreg.storage.changes import Changes, Save
from opreg.storage.id_map import Ids
from opreg.storage.keyed import LAST_USED

HEAD = "checkpoint.safetensors"


def check_metadata(metadata: Any) -> None:
    try:
        json.dumps(metadata)
    except (TypeError, ValueError, RecursionError) as error:
        raise OpregTypeError(f"metadata must suit JSON: {error}") from None


@contextlib.contextmanager
def written(table: TableCore, folder: Path, path: Path, metadata: Any = None) -> Iterator[Head]:
    """Writes rows into folder, and the head that lists them to path.

    If that or the block fails, the new rows are removed.
    """
    with table.guard:
        table.check()
        head, rows = head_of(table), stored_part(table).rows
        earlier = rows.changes.saves if rows.changes else []
        head.saves, head.metadata = write_rows(folder, rows), metadata
        try:
            head.write(path, CHECKPOINT)
            yield head
        except Exception:
            for each in set(head.saves) - set(earlier):
                remove_rows(folder, each)
            raise


def note_saved(table: TableCore, saves: list[Save]) -> None:
    """From here on a save needs only what has changed, unless writes can go unseen."""
    with table.guard:
        table.index.rows.changes = None if table.views.is_shared() else Changes(saves)


def save(table: TableCore, path: PathLike, metadata: Any) -> None:
    check_metadata(metadata)
    with naming(path):
        folder = Path(path)
        if (folder / LOCK).exists():
            raise OpregValueError("a checkpoint needs a folder apart from a table's working files")
        folder.mkdir(parents=True, exist_ok=True)
    with table.guard, taking_turns(folder, writes=True):
        with written(table, folder, folder / HEAD, metadata) as head:
            pass
        with naming(folder):
            sync(folder)
        note_saved(table, head.saves)
        remove_other_rows(folder, {each.name for each in head.saves})


def load(table: TableCore, path: PathLike) -> Any:
    with naming(path):
        folder = Path(path)
    with table.guard, taking_turns(folder, writes=False):
        head = read_head(folder / HEAD, CHECKPOINT)
        prepare_load(table, folder, [Source(head, stored_part(table).rows.limit)])()
    return head.metadata


class Source(NamedTuple):
    """A saved table to take rows from."""

    head: Head
    limit: int | None
    """The number of rows that it should have."""
    claim: Claim | None = None
    """None to take all of its rows, as they are."""


def prepare_load(table: TableCore, folder: Path, sources: Sequence[Source]) -> Callable[[], None]:
    """Checks every file, and returns the step that gives the table the sources' rows."""
    first, own = sources[0].head, outline_of(table)
    if table.unwritable:
        table.check(writing=True)
    with naming(folder):
        for head, limit, _ in sources:
            if head.kind != (kind := dataclasses.replace(own, limit=limit).kind):
                raise OpregValueError(f"it holds {head.kind}, but the table has {kind}")
            if _without_marks(head).columns != _without_marks(first).columns:
                raise OpregValueError("its shares have different states")
        histories = [history_of(source.head, table.index.rows.ctx) for source in sources]
    shares = [pieces_of(folder, head, claim) for head, _, claim in sources]
    pieces = [piece for share in shares for piece in share]
    if own.capacity is not None:
        most_recent(pieces, own.capacity)
    count = sum(int(piece.wanted.sum()) for piece in pieces)
    # Arrays that were saved beside the table, such as a state_dict, go by the places of its rows.
    whole = not sources[0].claim and count == first.count
    places = saved_places(pieces, count) if whole else None

    def step() -> None:
        with replacing(table, _without_marks(first), count):
            for share, history in zip(shares, histories, strict=True):
                table.settle()  # Each share has a history of its own.
                _append(table, share, history, places)
        if places and own.capacity == first.capacity:
            note_saved(table, first.saves)

    return step


def _without_marks(head: Head) -> Head:
    columns = {name: layout for name, layout in head.columns.items() if name != MARKS}
    return dataclasses.replace(head, columns=columns)


def _append(
    table: TableCore,
    pieces: Sequence[Piece],
    history: History | None,
    places: Iterator[Ids] | None,
) -> None:
    rows = stored_part(table).rows
    if history:
        rows.add_column(MARKS, (), MARK, history.steps)
        resume(table, history)
    for piece in pieces:
        count = rows.count + int(piece.wanted.sum())
        at = next(places) if places else np.arange(rows.count, count)
        for name, column in (rows.books | rows.columns).items():
            untimed = name == LAST_USED and piece.head.capacity is None
            column.write(at, at if untimed else piece.read(name))
        rows.count = count
