"""What goes with the weight of a keyed table in a state_dict, a pickle or a copy."""

import dataclasses
import json
from collections.abc import Mapping

import numpy as np

from nd.tables.core import writing
from nd.tables.keyed.core import KeyedTable
from nd.tables.keyed.head import WEIGHT, describing, unseen_from
from nd.tables.keyed.stored import head_of
from opreg import Array
from opreg.core.dtypes import INT64, DType
from opreg.core.errors import OpregValueError
from opreg.core.parsers import Int, parsed
from opreg.core.text import parse_json
from opreg.device.context import CPU, Context, moved
from opreg.storage.id_map import distinct
from opreg.storage.keyed import IDS, LAST_USED

NEW_ROWS = "new_rows"


def entries_of(table: KeyedTable) -> dict[str, Array]:
    """Copies of the map's columns, and the bytes of JSON that tells how new rows start."""
    entries = {
        name: book.read(slice(table.count)).copy() for name, book in table.rows.books.items()
    }
    text = json.dumps({"seed": table.seed, **dataclasses.asdict(table.unseen)})
    return entries | {NEW_ROWS: np.frombuffer(text.encode(), np.uint8).copy()}


def put_entries(
    table: KeyedTable,
    weight: Array,
    entries: Mapping[str, Array],
    dtype: DType | None = None,
    ctx: Context | None = None,
) -> None:
    """Gives the table just these ids and their weights. Those that it had keep their states."""
    ids = entries[IDS]
    books = {IDS: ids, LAST_USED: entries.get(LAST_USED, np.arange(ids.size))}
    if any((book.shape, book.dtype) != ((ids.size,), INT64) for book in books.values()):
        raise OpregValueError(f"{IDS} and {LAST_USED} must be int64 vectors of one length")
    if len(distinct(ids)) < len(ids):
        raise OpregValueError("an id is listed twice")
    if weight.shape != (shape := (len(ids), table.weight.spec.width)):
        raise OpregValueError(f"the weight has shape {weight.shape}, but the ids need {shape}")
    if len(ids) > (table.capacity or len(ids)):
        raise OpregValueError(f"there are {len(ids)} ids, but the capacity is {table.capacity}")
    with writing:
        table.check()
        table.end_lag()
        head, old = head_of(table), table.rows
        if NEW_ROWS in entries:
            with describing():
                fields = parse_json(entries[NEW_ROWS].tobytes())
                head.seed = parsed("seed", Int(0, 2**63 - 1), fields["seed"])
                head.unseen = unseen_from(fields)
        head.columns[WEIGHT] = head.columns[WEIGHT]._replace(dtype=dtype or table.weight.spec.dtype)
        before, table.ctx = moved(old.locate(ids, add=False), CPU), ctx or table.ctx
        with table.replacing(head, len(ids)):
            for span in table.rows.blocks(len(ids)):
                kept = np.flatnonzero(before[span] >= 0)
                for name, book in table.rows.books.items():
                    book.write(span, books[name][span])
                for name, column in table.rows.columns.items():
                    if name == WEIGHT:
                        column.write(span, weight[span])
                    else:
                        column.write(span, column.first_rows(ids[span]))
                        column.write(kept + span.start, old.columns[name].read(before[span][kept]))
