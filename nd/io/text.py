"""Batches from text files. Only one batch is in memory at a time."""

import functools
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nd.arrays.creation import zeros
from nd.io.base import BatchIter, DataBatch, DataDesc
from nd.io.formats import Line, Parser, lines_of, parse_csv, parse_libsvm, parsed_lines
from nd.ndarray import NDArray, wrap
from opreg.core.dtypes import FLOAT32, as_dtype
from opreg.core.errors import OpregValueError, warn
from opreg.core.files import PathLike
from opreg.core.parsers import Bool, Int, Tuple, parsed
from opreg.device.context import CPU

_NO_FILE = "NULL"  # MXNet's spelling
_SHAPE = Tuple(Int(1))
_HINTS = {"ctx", "prefetch_buffer"}

_Item = tuple[int, tuple[Line, ...]]
"""Its number, and its line in each file."""


class _TextIter(BatchIter):
    """Reads the file of the data, and any file of labels, side by side."""

    _comments = False  # In CSV, a # is more likely a spreadsheet's #N/A.

    def __init__(
        self,
        files: Sequence[tuple[PathLike | None, Parser]],
        batch_size: int,
        round_batch: bool,
        names: tuple[str, str],
        others: Mapping[str, object],
        part: slice = slice(None),
    ) -> None:
        super().__init__(parsed("batch_size", Int(1), batch_size))
        if files[0][0] in (None, "", _NO_FILE):
            raise OpregValueError(f"{type(self).__name__} needs the path of its data")
        if ignored := sorted(others.keys() - _HINTS):
            warn(f"{type(self).__name__} ignores {', '.join(ignored)}, as MXNet's does")
        self._files = [(path, parser) for path, parser in files if path and path != _NO_FILE]
        self._rounds, self._part = parsed("round_batch", Bool(), round_batch), part
        self.hard_reset()
        first = self.next()
        self.provide_data, self.provide_label = (
            [DataDesc(name, array.shape, array.dtype)]
            for name, array in zip(names, (*first.data, *(first.label or ())), strict=True)
        )
        self.hard_reset()

    def _items(self) -> Iterator[_Item]:
        rows = itertools.zip_longest(*(lines_of(path, self._comments) for path, _ in self._files))
        return enumerate(itertools.islice(rows, self._part.start, None, self._part.step))

    def reset(self) -> None:
        self._rest: Iterator[_Item] = itertools.islice(self._items(), self._borrowed, None)

    def hard_reset(self) -> None:
        self._borrowed = 0  # so many items have filled the last batch, and are not read again
        self._empty = True
        self.reset()

    def next(self) -> DataBatch:
        items = list(itertools.islice(self._rest, self.batch_size))
        if not items and self._empty:
            raise OpregValueError(f"{os.fspath(self._files[0][0])}: there are no items")
        if not items:
            raise StopIteration
        pad, self._empty, self._borrowed = self.batch_size - len(items), False, 0
        if pad:
            filling = list(itertools.islice(self._items(), pad + 1))
            items += itertools.islice(itertools.cycle(filling), pad)
            self._borrowed = pad % len(filling) if self._rounds else 0
        numbers, rows = zip(*items, strict=True)
        if uneven := next((row for row in rows if None in row), None):
            path, number, _ = next(filter(None, uneven))
            raise OpregValueError(f"{os.fspath(path)}: line {number}: the other file has ended")
        arrays = [
            [*map(wrap, parsed_lines(parser, lines))]
            for (_, parser), lines in zip(self._files, zip(*rows, strict=True), strict=True)
        ]
        data, label = arrays[0][0], arrays[1][0] if len(arrays) > 1 else self._label(arrays[0])
        self.current_batch = DataBatch([data], [label], pad, np.array(numbers, np.uint64))
        return self.current_batch

    def _label(self, read: Sequence[NDArray]) -> NDArray:
        """The labels where they have no file, from what the data's file gave."""
        return read[1] if len(read) > 1 else zeros(self.batch_size, CPU, read[0].dtype)

    def getdata(self) -> NDArray:
        return self._current().data[0]

    def getlabel(self) -> NDArray:
        label: NDArray = super().getlabel()[0]
        return label


class CSVIter(_TextIter):
    """Dense batches from a CSV file without a header. Only one batch is in memory at a time.

    A short last batch is filled from the start. A bad line is an error that gives its number.

    Args:
        data_csv: The path of a file with one item on each line, or of a folder of such files.
        data_shape: The shape of one item.
        label_csv: A file with each item's label on the matching line. Without it, labels are 0.
        label_shape: The shape of one label.
        batch_size: The number of items in a batch.
        round_batch: Whether the next epoch begins after the items that have filled the last batch.
        dtype: The type of the values, by default float32.
        data_name, label_name: The names of the network's inputs.
        **others: MXNet's other options, which have no effect.

    Example:
        >>> np.savetxt("x.csv", [[1, 2], [3, 4]], delimiter=",")
        >>> next(mx.io.CSVIter("x.csv", (2,), batch_size=2)).data[0]
        [[1. 2.]
         [3. 4.]]
        <NDArray 2x2 float32 @cpu(0)>
    """

    def __init__(
        self,
        data_csv: PathLike,
        data_shape: Sequence[int],
        label_csv: PathLike | None = None,
        label_shape: Sequence[int] = (1,),
        *,
        batch_size: int,
        round_batch: bool = True,
        dtype: Any = None,
        data_name: str = "data",
        label_name: str = "softmax_label",
        **others: object,
    ) -> None:
        dtype = FLOAT32 if dtype is None else as_dtype(dtype)
        shapes = (
            parsed("data_shape", _SHAPE, data_shape),
            parsed("label_shape", _SHAPE, label_shape),
        )
        shapes = shapes[0], () if shapes[1] == (1,) else shapes[1]
        parsers = [functools.partial(parse_csv, shape, dtype) for shape in shapes]
        files = list(zip((data_csv, label_csv), parsers, strict=True))
        super().__init__(files, batch_size, round_batch, (data_name, label_name), others)


class LibSVMIter(_TextIter):
    """csr batches from lines of the form `label index:value ...`, with indices from 0.

    A short last batch is filled from the start. A bad line is an error that gives its number.

    Args:
        data_libsvm: The path of a file, or of a folder of files.
        data_shape: The number of features, as a tuple of one size.
        label_libsvm, label_shape: A file whose features are the labels, as a csr array, and their
            number. By default a label is the first number on its line.
        num_parts, part_index: Of `num_parts` readers, each takes one item in so many, from item
            `part_index` on.
        batch_size: The number of items in a batch.
        round_batch: Whether the next epoch begins after the items that have filled the last batch.
        dtype: The type of the values, by default float32.
        data_name, label_name: The names of the network's inputs.
        **others: MXNet's other options, which have no effect.

    Example:
        >>> with open("clicks.libsvm", "w") as file:
        ...     print("1 0:0.5 3:2", file=file)
        >>> next(mx.io.LibSVMIter("clicks.libsvm", (4,), batch_size=1)).data[0].asnumpy()
        array([[0.5, 0. , 0. , 2. ]], dtype=float32)
    """

    _comments = True

    def __init__(
        self,
        data_libsvm: PathLike,
        data_shape: Sequence[int],
        label_libsvm: PathLike | None = None,
        label_shape: Sequence[int] = (1,),
        num_parts: int = 1,
        part_index: int = 0,
        *,
        batch_size: int,
        round_batch: bool = True,
        dtype: Any = None,
        data_name: str = "data",
        label_name: str = "softmax_label",
        **others: object,
    ) -> None:
        dtype = FLOAT32 if dtype is None else as_dtype(dtype)
        shapes = (
            parsed("data_shape", _SHAPE, data_shape),
            parsed("label_shape", _SHAPE, label_shape),
        )
        if any(len(shape) != 1 for shape in shapes):
            raise OpregValueError("LibSVMIter: data_shape and label_shape must have one size each")
        if label_libsvm in (None, _NO_FILE) and math.prod(shapes[1]) > 1:
            raise OpregValueError(f"LibSVMIter: labels of shape {shapes[1]} need label_libsvm")
        parts = parsed("num_parts", Int(1), num_parts)
        part = slice(parsed("part_index", Int(0, parts - 1), part_index), None, parts)
        parsers = [functools.partial(parse_libsvm, width, dtype) for (width,) in shapes]
        files = list(zip((data_libsvm, label_libsvm), parsers, strict=True))
        super().__init__(files, batch_size, round_batch, (data_name, label_name), others, part)
