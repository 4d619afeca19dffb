"""All that is stored of a table but its rows. Working files and checkpoints each have one head."""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nd.files import safetensors
from nd.tables.index import WEIGHT
from nd.tables.new_rows import Decay
from nd.tables.pending import MARK, MARKS
from opreg import Array
from opreg.core.dtypes import DType, as_dtype, is_float
from opreg.core.errors import OpregError, OpregValueError
from opreg.core.files import naming
from opreg.core.inference import Shape
from opreg.core.parsers import Int, parsed
from opreg.core.text import parse_json
from opreg.storage.changes import Save
from opreg.storage.id_map import MAX_KEYS

VERSIONS = "1", "2"
"""The second adds `init` and, for working files, `flush` and each column's file and checksum."""
CHECKPOINT, FILES = "opreg.table", "opreg.table_files"
HISTORY, LOCK = "history", "lock"
_COLUMN = re.compile(r"weight|marks|state\.\w{1,100}")
_FILE = re.compile(r"(ids|last_used|weight|marks|state\.\w{1,100})(\.\d{1,9})?\.bin")
SAVE = re.compile(r"rows-[0-9a-f]{16}")


class ColumnLayout(NamedTuple):
    row: Shape
    dtype: DType
    initial: float | str
    """A number, or "weight"."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.row) * self.dtype.itemsize


class Progress(NamedTuple):
    """How far an optimizer has come with the table."""

    optimizer: str
    step: int
    schedule_step: int
    carried: Mapping[str, object]
    """The options that the optimizer keeps up to date itself, without which its states mislead."""


class Behind(NamedTuple):
    """What a History needs beside its array."""

    kept: tuple[str, ...]
    momentum: str | None
    squares: str | None
    waiting: int


def decay_from(fields: Mapping[str, Any]) -> Decay:
    shares = [{k: float(v) for k, v in fields[name].items()} for name in ("pulled", "kept")]
    return Decay(float(fields["weight"]), *shares)


@dataclass
class Head:
    count: int
    limit: int | None
    capacity: int | None
    seed: int
    columns: dict[str, ColumnLayout]
    decay: Decay = field(default_factory=Decay)
    progress: Progress | None = None
    behind: Behind | None = None
    saves: list[Save] = field(default_factory=list)
    metadata: Any = None
    arrays: dict[str, Array] = field(default_factory=dict)
    """The history, and the states that have no row for each id."""
    init: bool = False
    """Whether a function of the user's made the rows."""
    flush: int = 0
    files: dict[str, tuple[str, int | None]] = field(default_factory=dict)
    """For working files: each column's file and checksum, as the flush of that number left them."""

    @property
    def kind(self) -> str:
        """What must be alike for one table to load another's rows."""
        row, dtype, _ = self.columns[WEIGHT]
        return f"{'any number of' if self.limit is None else self.limit} rows of {dtype}{list(row)}"

    def write(self, path: Path, format: str) -> None:
        """It takes the place of the old head last of all, and only if it can be read back."""
        fields = {name: value for name, value in vars(self).items() if name != "arrays"}
        fields["columns"] = {
            name: {"row": row, "dtype": dtype.name, "initial": initial}
            for name, (row, dtype, initial) in self.columns.items()
        }
        fields["unseen"] = dataclasses.asdict(fields.pop("decay"))
        fields |= {name: fields[name] and fields[name]._asdict() for name in ("progress", "behind")}
        fields["saves"] = [save._asdict() for save in self.saves]
        texts = {"format": format, "version": VERSIONS[-1], "table": json.dumps(fields)}
        new = path.with_name(f".{path.name}.new")
        with naming(path.parent):
            try:
                safetensors.write(new, self.arrays, texts)
                read_head(new, format)
            except BaseException:
                new.unlink(missing_ok=True)
                raise
            new.replace(path)


def read_head(path: Path, format: str) -> Head:
    with safetensors.opened(path) as file:
        if file.metadata.get("format") != format:
            raise OpregValueError(f"this file does not have the format {format}")
        if (version := file.metadata.get("version")) not in VERSIONS:
            raise OpregValueError(f"it has version {version!r:.20}, which this opreg cannot read")
        arrays = {name: file.read(name) for name in file.blocks}
        with describing():
            return _checked(_parsed(parse_json(file.metadata["table"]), arrays))


@contextlib.contextmanager
def describing() -> Iterator[None]:
    """Surrounds code that takes stored JSON to have the fields that it should."""
    try:
        yield
    except OpregError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise OpregValueError(f"the table's description is damaged ({error!r:.80})") from None


def _whole(fields: Mapping[str, Any], name: str, least: int = 0, most: int = 2**53) -> int:
    number: int = parsed(name, Int(least, most), fields[name])
    return number


def _parsed(fields: Mapping[str, Any], arrays: dict[str, Array]) -> Head:
    limit, capacity = (
        None if fields[name] is None else _whole(fields, name, 1, MAX_KEYS)
        for name in ("limit", "capacity")
    )
    columns = {
        name: ColumnLayout(
            tuple(parsed("row", Int(1, 2**31), size) for size in each["row"]),
            as_dtype(str(each["dtype"])),
            WEIGHT if each["initial"] == WEIGHT else float(each["initial"]),
        )
        for name, each in fields["columns"].items()
    }
    progress, behind = fields["progress"], fields["behind"]
    if progress is not None:
        counts = _whole(progress, "step"), _whole(progress, "schedule_step")
        progress = Progress(str(progress["optimizer"]), *counts, {**progress.get("carried", {})})
    if behind is not None:
        states = behind["momentum"], behind["squares"]
        behind = Behind(tuple(map(str, behind["kept"])), *states, _whole(behind, "waiting"))
    return Head(
        _whole(fields, "count", 0, limit or capacity or MAX_KEYS),
        limit,
        capacity,
        _whole(fields, "seed", 0, 2**63 - 1),
        columns,
        decay_from(fields["unseen"]),
        progress,
        behind,
        [Save(s["name"], _whole(s, "files", 1), _whole(s, "rows")) for s in fields["saves"]],
        fields["metadata"],
        arrays,
        bool(fields.get("init")),
        parsed("flush", Int(0), fields.get("flush", 0)),
        {name: (str(file), int(total)) for name, (file, total) in fields.get("files", {}).items()},
    )


def _checked(head: Head) -> Head:
    names = [(_COLUMN, name) for name in head.columns] + [(SAVE, each.name) for each in head.saves]
    names += [(_FILE, file) for file, _ in head.files.values()]
    for pattern, name in names:
        if not pattern.fullmatch(name):
            raise OpregValueError(f"{name!r:.80} names no part of a table")
    weight = head.columns[WEIGHT]
    for name, (row, dtype, initial) in head.columns.items():
        if name == MARKS:
            suits = (row, dtype, initial) == ((), MARK, 0)
        elif name == WEIGHT or dtype.kind != "i":
            suits = is_float(dtype)
        else:  # The codes or the scales of a state in 8 bits.
            suits = (
                initial != WEIGHT and np.iinfo(dtype).min <= float(initial) <= np.iinfo(dtype).max
            )
        if not suits or len(weight.row) != 1 or (initial == WEIGHT and row != weight.row):
            raise OpregValueError(f"the column {name} cannot have rows of {dtype}{list(row)}")
    return head
