"""A table on either front: an index, its columns, and the rows that have yet to catch up."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from nd.tables.cost import CostWatch
from nd.tables.index import WEIGHT, Index
from nd.tables.pending import MARKS, PendingRows
from opreg import Array
from opreg.core.errors import OpregRuntimeError, OpregValueError
from opreg.core.interrupts import Guard, uninterrupted
from opreg.device.context import activated
from opreg.storage import Column, Dense, Rows

if TYPE_CHECKING:
    from nd.tables.pytorch.sharded.share import Sharding
    from nd.tables.states import StateColumns, TableState

_serials = itertools.count(1)


class Views(Protocol):
    """A front's arrays on one table, which bring its rows up to date before they are used."""

    def running(self) -> AbstractContextManager[None]:
        """A block whose kernels run where the front's own do."""

    def ready(self, table: TableCore, param: Any) -> None:
        """Called before a step, for the table and its parameter to catch up with each other."""

    def watch(self, table: TableCore, states: Sequence[Any]) -> bool:
        """Makes an optimizer's own arrays such views. False if one cannot be."""

    def is_shared(self) -> bool:
        """Whether anything but these views may reach the memory of the weight or of a state."""

    def over(self, table: TableCore, column: Column) -> Any:
        """A view of a column."""

    def from_host(self, table: TableCore, values: Array) -> Any:
        """An ordinary array on the table's device."""

    def to_host(self, array: Any) -> Array: ...


class TableGuard(Guard):
    """Its holder's work also runs where the front's own does, such as on PyTorch's stream."""

    def __init__(self, views: Views) -> None:
        super().__init__()
        self._views = views
        self._blocks: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        super().__enter__()
        try:
            (block := self._views.running()).__enter__()
        except BaseException:
            super().__exit__()
            raise
        self._blocks.append(block)

    def __exit__(self, *_: object) -> None:
        try:
            self._blocks.pop().__exit__(None, None, None)
        finally:
            super().__exit__()


class TableCore:
    """It holds none of its front's arrays, so it is freed with the last of them.

    Whoever uses its rows holds `guard`. Lookups go through lookup.py, steps through steps.py, and
    all else calls expose() first.
    """

    latest: ClassVar[int] = 0
    """The serial of the newest table."""

    def __init__(self, index: Index, views: Views, states: StateColumns | None = None) -> None:
        self.index, self.views, self.guard = index, views, TableGuard(views)
        self.serial = TableCore.latest = next(_serials)
        self.states = states
        """An optimizer's, if the table holds them, as it must if its rows grow or lie in files."""
        self.shown = weakref.WeakValueDictionary[int, "TableState"]()
        """What each of its optimizers shows of those."""
        self.pending: PendingRows | None = None
        """None while every row is up to date."""
        self.sparse = False
        """Whether its gradient means that the other rows stay, rather than that theirs is 0."""
        self.update_path: str | None = None
        self.why_dense = "the gradient is dense"
        self.cost = CostWatch()
        self.unusable: str | None = None
        """Why it cannot be used, if it cannot."""
        self.unwritable: str | None = None
        """Why it cannot be trained or written, if it cannot."""

    sharding: Sharding | None = None
    """If it is one rank's share of a larger table: which."""
    on_collection: Callable[[TableCore], None] | None = None

    def __deepcopy__(self, memo: object) -> TableCore:
        """PyTorch's async_save copies a tensor's attributes, after it has copied its values."""
        return self

    def __del__(self) -> None:
        if self.on_collection:
            self.on_collection(self)

    @property
    def weight(self) -> Dense:
        """Its rows may be behind."""
        return self.index.rows.columns[WEIGHT].dense

    def check(self, *, writing: bool = False) -> None:
        if reason := self.unusable or (writing and self.unwritable):
            raise OpregRuntimeError(reason)

    def check_write(self, *, initialises: bool = False) -> None:
        """Refuses a user's write to the weight that would not do what it is meant to."""
        self.check(writing=True)
        if self.index.grows and (initialises or not self.index.rows.count):
            raise OpregValueError(
                "a keyed table makes its rows as their ids arrive, so a write to its weight cannot "
                "set their first values; pass init= to the table"
            )

    def settle(self) -> None:
        """Brings every row up to date."""
        if not self.pending:
            return
        with self.guard:
            if self.pending:
                rows = self.index.rows
                rows.note_changes()
                self.pending.settle(0, rows.count)
                self.pending = None
                rows.drop_column(MARKS)

    def expose(self, *, writing: bool) -> None:
        """Readies the weight and its states for any read, and perhaps for any write."""
        with self.guard:
            self.check()
            self.settle()
            self.index.arrange()
            if writing:
                self.index.rows.note_changes()

    def expose_rows(self, places: Array, *, writing: bool) -> None:
        """The same for some rows of columns that are arranged. They may repeat, or be spare."""
        rows = self.index.rows
        with self.guard, activated(rows.ctx):
            self.check()
            self.index.arrange()
            if rows.count < rows.size:
                places = places[places < rows.count]
            if writing or self.pending:
                rows.note_changes(places)
            if self.pending:
                self.pending.catching_up(Dense(places))()


def plain_index(weight: Dense) -> Index:
    """For a weight in memory that a front has made."""
    rows = Rows(weight.spec.shape[0] if weight.spec.shape else 0, weight.spec.ctx)
    rows.columns[WEIGHT] = Column(weight, 0)
    return Index(rows)


class Locks:
    """The locks of several tables, taken in one order so that no two threads block each other.

    Signals wait meanwhile, since Ctrl-C between two locks would leave one held for good.
    """

    __slots__ = ("_tables",)

    def __init__(self, tables: Iterable[TableCore]) -> None:
        self._tables = sorted(set(tables), key=lambda table: table.serial)

    def __enter__(self) -> None:
        if self._tables:
            uninterrupted.__enter__()
            for table in self._tables:
                table.guard.lock.acquire()

    def __exit__(self, *_: object) -> None:
        if self._tables:
            for table in self._tables:
                table.guard.lock.release()
            uninterrupted.__exit__()
