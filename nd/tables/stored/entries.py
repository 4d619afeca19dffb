"""What goes with the weight of a keyed table in a state_dict, a pickle or a copy."""

import dataclasses
import json
from collections.abc import Mapping

import numpy as np

from nd.tables.core import TableCore
from nd.tables.index import WEIGHT
from nd.tables.states import StateColumns
from nd.tables.stored.describing import head_of, replacing, stored_part
from nd.tables.stored.head import decay_from, describing
from opreg import Array
from opreg.core.dtypes import INT64, DType
from opreg.core.errors import OpregValueError
from opreg.core.parsers import Int, parsed
from opreg.core.text import parse_json
from opreg.device.context import CPU, Context, moved
from opreg.storage.id_map import Ids, distinct
from opreg.storage.keyed import IDS, LAST_USED, size_for

NEW_ROWS = "new_rows"


def entries_of(table: TableCore) -> dict[str, Array]:
    """Copies of the map's columns, and the bytes of JSON that tells how new rows start."""
    states = stored_part(table)
    with table.guard:
        rows, new = states.rows, states.new_rows
        entries = {name: book.read(slice(rows.count)).copy() for name, book in rows.books.items()}
        fields = {"seed": new.seed, "init": new.needs_init, "initials": new.initials}
        text = json.dumps(fields | dataclasses.asdict(new.decay))
    return entries | {NEW_ROWS: np.frombuffer(text.encode(), np.uint8).copy()}


def put_entries(
    table: TableCore,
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
    states = stored_part(table)
    if len(ids) > (states.rows.capacity or len(ids)):
        raise OpregValueError(
            f"there are {len(ids)} ids, but the capacity is {states.rows.capacity}"
        )
    with table.guard:
        table.check(writing=True)
        table.settle()
        head, old, initials = head_of(table), states.rows, dict(states.new_rows.initials)
        if NEW_ROWS in entries:
            with describing():
                fields = parse_json(entries[NEW_ROWS].tobytes())
                head.seed = parsed("seed", Int(0, 2**63 - 1), fields["seed"])
                head.decay, head.init = decay_from(fields), bool(fields.get("init"))
                for name, first in fields.get("initials", {}).items():
                    initials[name] = WEIGHT if first == WEIGHT else float(first)
        head.columns[WEIGHT] = head.columns[WEIGHT]._replace(dtype=dtype or table.weight.spec.dtype)
        before = _old_places(states, ids)
        with replacing(table, head, len(ids), ctx, states):
            new = stored_part(table)
            new.new_rows.initials.update(initials)
            for span in new.rows.blocks(len(ids)):
                kept = np.flatnonzero(before[span] >= 0)
                for name, book in new.rows.books.items():
                    book.write(span, books[name][span])
                for name, column in new.rows.columns.items():
                    if name == WEIGHT:
                        column.write(span, weight[span])
                    else:
                        column.write(span, column.first_rows(ids[span]))
                        column.write(kept + span.start, old.columns[name].read(before[span][kept]))


def _old_places(states: StateColumns, ids: Ids) -> Ids:
    """Where each id's states are, or -1."""
    if not states.ahead_of_rows:
        places: Ids = moved(states.rows.locate(ids, add=False), CPU)
        return places
    # The optimizer was loaded first, and its states go by the places that the ids had then.
    if size_for(len(ids), states.rows.capacity) != states.rows.size:
        raise OpregValueError("the optimizer's states are another table's; load the table first")
    return np.arange(len(ids))
