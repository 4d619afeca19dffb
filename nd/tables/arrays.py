"""NDArrays that bring their table's rows up to date before anything reads or writes them."""

import contextlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nd.arrays.handle import Handle, storage_of, wrap
from nd.interop import cuda_interface_of
from nd.ndarray import NDArray
from nd.tables.core import TableCore
from opreg import Array
from opreg.core.errors import OpregAttributeError
from opreg.device.context import CPU, moved
from opreg.storage import Column, Dense
from opreg.storage.borrowed import borrowed

_SLOT = vars(Handle)["_storage"]


@dataclass(eq=False)
class _Loan:
    """Lives as long as any view of what was lent, even one that NumPy or PyTorch holds."""

    dense: Dense


class Watched(NDArray):
    """Where an NDArray holds its storage, this holds a table and a column."""

    __slots__ = ()

    def __init__(self, table: TableCore, column: Column | None) -> None:
        """Without a column it is the weight."""
        _SLOT.__set__(self, (table, column))
        self._repeat = self._seen = None

    @property
    def _table(self) -> TableCore:
        table: TableCore = _SLOT.__get__(self)[0]
        return table

    @property
    def _unwatched(self) -> Dense:
        """The storage, whose rows may be behind."""
        table, column = _SLOT.__get__(self)
        dense: Dense = column.dense if column else table.weight
        return dense

    @property
    def _storage(self) -> Dense:
        """The same memory, up to date. No row falls behind while the result or a view lives."""
        table = self._table
        with table.guard:
            table.expose(writing=not table.unwritable)
            dense = self._unwatched
            table.views.loans.add(loan := _Loan(dense))  # type: ignore[attr-defined]
        lent = borrowed(dense.address, dense.spec, dense.array.strides, loan)
        lent.memory = dense.memory
        if table.unwritable:
            lent.array.flags.writeable = False
        return lent

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Its reader gets a bare address, and nothing tells when it is done. So the loan stays."""
        if (spec := self._unwatched.spec).ctx is CPU:  # Libraries ask any array for it.
            raise OpregAttributeError(f"__cuda_array_interface__ cannot describe {spec}")
        interface = cuda_interface_of(lent := self._storage)
        self._table.views.lasting[lent.address] = lent  # type: ignore[attr-defined]
        return interface


class ArrayViews:
    """The views of a table that is behind an nd.Table."""

    def __init__(self) -> None:
        self.loans = weakref.WeakSet[_Loan]()
        self.lasting: dict[int, Dense] = {}
        """By its address, what has been lent for good."""

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def ready(self, table: TableCore, param: Any) -> None:
        pass

    def watch(self, table: TableCore, states: Sequence[Any]) -> bool:
        for state in states:
            if type(state) is NDArray and state._storage.owner:
                _SLOT.__set__(state, (table, Column(state._storage, 0)))
                state.__class__ = Watched
        return all(isinstance(state, Watched) and state._table is table for state in states)

    def is_shared(self) -> bool:
        return bool(self.loans)

    def over(self, table: TableCore, column: Column) -> Watched:
        array = Watched(table, column)
        array._entry = array.grad = None
        return array

    def from_host(self, table: TableCore, values: Array) -> NDArray:
        return wrap(Dense.copy_of(moved(values, table.index.rows.ctx)))

    def to_host(self, array: Any) -> Array:
        if not isinstance(array, NDArray):  # A count.
            return np.asarray(array)
        return moved(storage_of(array).to_dense(), CPU)
