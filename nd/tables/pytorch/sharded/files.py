"""Keeps the ranks' files of a sharded table at one step.

When a job fails, some ranks cannot flush. So then none does, and all reopen at their last flush.
"""

import functools
import multiprocessing.util
import os
import sys
import typing
import weakref

from nd.distributed.world import progress
from nd.tables.core import TableCore
from nd.tables.pytorch.keyed import KeyedLayer
from nd.tables.pytorch.sharded.share import Sharding
from nd.tables.stored import opening
from nd.tables.stored.describing import stored_part
from nd.update.members import STEP, count_of

_tables = weakref.WeakSet[TableCore]()


def progress_of(table: TableCore) -> str:
    return progress(count_of(stored_part(table).entries.get(STEP, 0)))


def flush(layer: KeyedLayer) -> None:
    """No rank flushes unless all are here, at one step."""
    table = layer._stored()
    sharding = typing.cast(Sharding, table.sharding)
    with sharding.world.guard:
        with sharding.world.agreed("flush") as facts:
            sharding.check_whole()
            facts += [sharding.name, progress_of(table)]
        with sharding.world.agreed("flush"):
            opening.flush(table)


def close(layer: KeyedLayer) -> None:
    """It waits for no other rank, since the process group may be gone by now."""
    _abandon_if_failed(table := layer._stored())
    opening.close(table)


def flush_only_together(table: TableCore) -> None:
    closing = table.on_collection

    def on_collection(table: TableCore) -> None:
        _abandon_if_failed(table)
        if closing:
            closing(table)

    table.on_collection = on_collection
    _tables.add(table)
    _check_at_exit(os.getpid())


def _abandon_if_failed(table: TableCore, *, crashing: bool = False) -> None:
    if not (sharding := table.sharding) or not opening.path_of(table):
        return
    if sharding.world.lost or sharding.torn or (crashing and sharding.world.size > 1):
        table.unusable = table.unusable or "the job has failed; its files are at their last flush"


@functools.cache
def _check_at_exit(process: int) -> None:
    multiprocessing.util.Finalize(None, _at_exit, exitpriority=1)  # Before the tables are closed.


def _at_exit() -> None:
    # In a child of multiprocessing the error is still on its way, and otherwise it has been shown.
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    crashing = bool(error.code) if isinstance(error, SystemExit) else error is not None
    for table in _tables:
        _abandon_if_failed(table, crashing=crashing)
