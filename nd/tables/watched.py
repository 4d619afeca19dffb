"""NDArrays that bring their table's rows up to date before anything reads or writes them."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nd.arrays.handle import Handle
from nd.ndarray import NDArray
from nd.tables.core import TableCore
from opreg.storage import Dense
from opreg.storage.borrowed import borrowed

_SLOT = vars(Handle)["_storage"]


@dataclass(eq=False)
class _Loan:
    """Lives as long as any view of what was lent, even one that NumPy or PyTorch holds."""

    dense: Dense


class ArrayTable(TableCore):
    """The table behind a Table, and an optimizer's states for it."""

    def __init__(self) -> None:
        super().__init__()
        self._loans: weakref.WeakSet[_Loan] = weakref.WeakSet()

    def lend(self, dense: Dense) -> Dense:
        """The same memory, up to date. No row falls behind while the result or a view lives."""
        self.settle()
        self._loans.add(loan := _Loan(dense))
        lent = borrowed(dense.address, dense.spec, dense.array.strides, loan)
        lent.memory = dense.memory
        return lent

    def watch(self, states: Sequence[Any]) -> bool:
        for state in states:
            if type(state) is NDArray and state._storage.owner:
                _SLOT.__set__(state, (self, state._storage))
                state.__class__ = Watched
        watched = all(isinstance(state, Watched) and state._table is self for state in states)
        return watched and not self._loans


class Watched(NDArray):
    """Where an NDArray holds its storage, this holds a table and the storage."""

    __slots__ = ()

    def __init__(self, table: ArrayTable, dense: Dense) -> None:
        _SLOT.__set__(self, (table, dense))
        self._repeat = None

    @property
    def _table(self) -> ArrayTable:
        table: ArrayTable = _SLOT.__get__(self)[0]
        return table

    @property
    def _unwatched(self) -> Dense:
        """The storage, whose rows may be behind."""
        dense: Dense = _SLOT.__get__(self)[1]
        return dense

    @property
    def _storage(self) -> Dense:
        return self._table.lend(self._unwatched)
