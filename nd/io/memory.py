"""Batches from arrays in memory."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from nd.arrays.conversion import is_matrix, values_of
from nd.arrays.creation import array
from nd.io.base import BatchIter, DataBatch, DataDesc
from nd.ndarray import NDArray, wrap
from opreg.core.dtypes import FLOAT32, FLOAT64, INT64
from opreg.core.errors import OpregError, OpregValueError
from opreg.core.parsers import Choice, Int
from opreg.device.context import CPU, moved
from opreg.device.randomness import generator
from opreg.storage import Dense


class NDArrayIter(BatchIter):
    """Batches from arrays in memory. Integers stay integers, and NumPy's float64 becomes float32.

    Args:
        data, label: Each is an array with a row for each item, or a list or a dict of such arrays.
        batch_size: The number of items in a batch.
        shuffle: Whether each epoch has a new order. That follows `mx.random.seed`.
        last_batch_handle: A last batch that is short is filled from the start ("pad"), is dropped
            ("discard"), or begins the next epoch ("roll_over").
        data_name, label_name: The names of the network's inputs, unless dicts give them.

    Example:
        >>> batches = mx.io.NDArrayIter(np.arange(5), batch_size=3)
        >>> [(batch.data[0].asnumpy().tolist(), batch.pad) for batch in batches]
        [([0, 1, 2], 0), ([3, 4, 0], 1)]
    """

    def __init__(
        self,
        data: Any,
        label: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        last_batch_handle: str = "pad",
        data_name: str = "data",
        label_name: str = "softmax_label",
    ) -> None:
        try:
            super().__init__(Int(1)(batch_size))
            self._ending = Choice("pad", "discard", "roll_over")(last_batch_handle)
            self._data, self._label = _tables(data, data_name), _tables(label, label_name)
            self.num_data = _common_length(self._data, self._label)
            if self._ending != "pad" and self.num_data < self.batch_size:
                raise OpregValueError(f"{self.num_data} items do not fill a batch of {batch_size}")
        except OpregError as error:
            raise error.within("NDArrayIter") from None
        self.provide_data, self.provide_label = (
            [DataDesc(name, (self.batch_size, *v.shape[1:]), v.dtype) for name, v in each.items()]
            for each in (self._data, self._label)
        )
        self._shuffle, self._order, self._cursor = shuffle, np.arange(0), 0
        self.reset()

    @functools.cached_property
    def data(self) -> list[tuple[str, NDArray]]:
        """The name of each array of data, and a copy of all its items."""
        return [(name, array(table, CPU, table.dtype)) for name, table in self._data.items()]

    @functools.cached_property
    def label(self) -> list[tuple[str, NDArray]]:
        """As data, for the labels."""
        return [(name, array(table, CPU, table.dtype)) for name, table in self._label.items()]

    def reset(self) -> None:
        order, rest = np.arange(self.num_data), self._order[self._cursor :]
        if self._shuffle:
            generator(CPU).shuffle(order)
        rolls = self._ending == "roll_over" and len(rest) < self.batch_size
        self._order, self._cursor = np.concatenate([rest, order]) if rolls else order, 0

    def hard_reset(self) -> None:
        self._cursor = len(self._order)
        self.reset()

    def __length_hint__(self) -> int:
        """How many batches are left in this epoch."""
        whole, rest = divmod(max(0, len(self._order) - self._cursor), self.batch_size)
        return whole + bool(rest and self._ending == "pad")

    def next(self) -> DataBatch:
        if not self.__length_hint__():
            raise StopIteration
        start, self._cursor = self._cursor, self._cursor + self.batch_size
        rows = self._order[start : self._cursor].copy()
        if len(rows) < self.batch_size:
            rows = self._order.take(np.arange(start, self._cursor), mode="wrap")
        data, label = (
            [_rows_of(table, rows) for table in tables.values()]
            for tables in (self._data, self._label)
        )
        pad = max(0, self._cursor - len(self._order))
        names = self.provide_data, self.provide_label
        self.current_batch = DataBatch(data, label, pad, rows, *names)
        return self.current_batch


def _rows_of(table: Any, rows: Any) -> NDArray:
    # take() is the quickest, but would first copy the whole of a strided table.
    if isinstance(table, np.ndarray) and table.flags.c_contiguous:
        return wrap(Dense.adopt(table.take(rows, 0)))
    return array(table[rows], CPU, table.dtype)


def _tables(source: Any, name: str) -> dict[str, Any]:
    """Host arrays or CSR matrices by name, in MXNet's order and with its names for a list."""
    if source is None:
        return {}
    if isinstance(source, Mapping):
        named = dict(source)
    elif isinstance(source, list | tuple) and all(getattr(each, "ndim", 0) for each in source):
        names = [name] if len(source) == 1 else [f"_{at}_{name}" for at in range(len(source))]
        named = dict(zip(names, source, strict=True))
    else:
        named = {name: source}
    return {key: _table(named[key]) for key in sorted(named)}


def _table(source: Any) -> Any:
    if isinstance(source, NDArray):
        held: Any = source
        return held.asscipy() if source.stype == "csr" else source.asnumpy()
    table = source.tocsr() if is_matrix(source) else moved(values_of(source), CPU)
    if table.dtype in (np.uint16, np.uint32):
        return table.astype(INT64)
    return table.astype(FLOAT32) if table.dtype == FLOAT64 else table


def _common_length(data: Mapping[str, Any], label: Mapping[str, Any]) -> int:
    shapes = [(name, table.shape) for name, table in (*data.items(), *label.items())]
    lengths = {shape[:1] for _, shape in shapes}
    if not data or len(lengths) > 1 or lengths & {(), (0,)}:
        found = ", ".join(f"{name} has shape {shape}" for name, shape in shapes)
        raise OpregValueError(f"needs data, and as many items in each array: {found or 'none'}")
    return int(lengths.pop()[0])
