"""Batches from text files. Only one batch is in memory at a time."""

import inspect
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nd.arrays.creation import zeros
from nd.io.base import BatchIter, DataBatch, DataDesc
from nd.io.csv import Csv
from nd.io.libsvm import LibSvm
from nd.io.lines import Block, Format, Reader, Source, check_pairing, count_of
from nd.ndarray import NDArray, wrap
from opreg.core.dtypes import FLOAT32, as_dtype
from opreg.core.errors import OpregTypeError, OpregValueError, did_you_mean
from opreg.core.files import PathLike
from opreg.core.parsers import Bool, Int, Tuple, parsed
from opreg.device.context import CPU

_NO_FILE = "NULL"  # MXNet's spelling
_SHAPE = Tuple(Int(1))
_HINTS = {"ctx", "prefetch_buffer"}  # They only tune MXNet's threads.


class _TextIter(BatchIter):
    """Reads the file of the data, and any file of labels, side by side."""

    def __init__(
        self,
        files: Sequence[tuple[PathLike | None, Format]],
        batch_size: int,
        round_batch: bool,
        names: tuple[str, str],
        part: tuple[int, int],
        others: Mapping[str, object],
    ) -> None:
        super().__init__(parsed("batch_size", Int(1), batch_size))
        if files[0][0] in (None, "", _NO_FILE):
            raise OpregValueError(f"{type(self).__name__} needs the path of its data")
        if unknown := sorted(others.keys() - _HINTS):
            hint = did_you_mean(unknown[0], inspect.signature(type(self)).parameters)
            raise OpregTypeError(f"{type(self).__name__} has no option {unknown[0]!r}{hint}")
        self._rounds = parsed("round_batch", Bool(), round_batch)
        self._parts = parsed("num_parts", Int(1), part[1])
        self._part = parsed("part_index", Int(0, self._parts - 1), part[0])
        self._sources = [Source(path, kind) for path, kind in files if path and path != _NO_FILE]
        if len(self._sources) > 1:
            check_pairing(*self._sources)
        self.hard_reset()
        first = self.next()
        self.provide_data, self.provide_label = (
            [DataDesc(name, array.shape, array.dtype)]
            for name, array in zip(names, (*first.data, *(first.label or ())), strict=True)
        )
        self.hard_reset()

    def _readers_from(self, position: int) -> list[Reader]:
        first = self._part + position * self._parts
        return [Reader(source.items(first, self._parts)) for source in self._sources]

    def _seek(self, position: int) -> None:
        self._position, self._process = position, os.getpid()
        self._readers = self._readers_from(position)

    def _take(self, readers: Sequence[Reader], count: int) -> list[list[Block]]:
        """The lines of some items in each file."""
        taken = [reader.take(count) for reader in readers]
        if count_of(taken[0]) != count_of(taken[-1]):
            raise OpregValueError(f"{os.fspath(self._sources[0].path)} or its labels have changed")
        return taken

    def reset(self) -> None:
        self._seek(self._borrowed)

    def hard_reset(self) -> None:
        self._borrowed = 0  # so many items have filled the last batch, and are not read again
        self.reset()

    def next(self) -> DataBatch:
        if self._process != os.getpid():  # Reading here would move the parent's place in the file.
            self._seek(self._position)
        lines = self._take(self._readers, self.batch_size)
        if not (count := count_of(lines[0])):
            if self._position:
                raise StopIteration
            raise OpregValueError(f"{os.fspath(self._sources[0].path)}: there are no items")
        numbers = np.arange(self._position, self._position + self.batch_size, dtype=np.uint64)
        self._position += count
        pad, self._borrowed = self.batch_size - count, 0
        if pad:  # The position is now the number of items.
            numbers %= self._position
            rounds, rest = divmod(pad, self._position)
            whole = self._take(self._readers_from(0), self._position if rounds else 0)
            start = self._take(self._readers_from(0), rest)
            lines = [a + b * rounds + c for a, b, c in zip(lines, whole, start, strict=True)]
            self._borrowed = rest if self._rounds else 0
        arrays = [
            [*map(wrap, source.parse(own))]
            for source, own in zip(self._sources, lines, strict=True)
        ]
        data, label = arrays[0][0], arrays[1][0] if len(arrays) > 1 else self._label(arrays[0])
        self.current_batch = DataBatch([data], [label], pad, numbers)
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
    """Dense batches from a CSV file. Only one batch is in memory at a time.

    Commas, semicolons, tabs or spaces may separate the numbers, and lines of words above them are
    skipped. A short last batch is filled from the start. A bad line is an error that gives its
    number.

    Args:
        data_csv: The path of a file with one item on each line, or of a folder of such files.
        data_shape: The shape of one item.
        label_csv: A file with each item's label on the matching line. Without it, labels are 0.
        label_shape: The shape of one label.
        num_parts, part_index: Of `num_parts` readers, each takes one item in so many, from item
            `part_index` on.
        batch_size: The number of items in a batch.
        round_batch: Whether the next epoch begins after the items that have filled the last batch.
        dtype: The type of the values, by default float32.
        data_name, label_name: The names of the network's inputs.
        **others: MXNet's `ctx` and `prefetch_buffer`, which change no batch.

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
        num_parts: int = 1,
        part_index: int = 0,
        **others: object,
    ) -> None:
        dtype = FLOAT32 if dtype is None else as_dtype(dtype)
        shapes = (
            parsed("data_shape", _SHAPE, data_shape),
            parsed("label_shape", _SHAPE, label_shape),
        )
        if label_csv in (None, _NO_FILE) and math.prod(shapes[1]) > 1:
            raise OpregValueError(f"CSVIter: labels of shape {shapes[1]} need label_csv")
        label_format = Csv(() if shapes[1] == (1,) else shapes[1], dtype)
        files = [(data_csv, Csv(shapes[0], dtype)), (label_csv, label_format)]
        names, part = (data_name, label_name), (part_index, num_parts)
        super().__init__(files, batch_size, round_batch, names, part, others)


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
        **others: MXNet's `ctx` and `prefetch_buffer`, which change no batch.

    Example:
        >>> with open("clicks.libsvm", "w") as file:
        ...     print("1 0:0.5 3:2", file=file)
        >>> next(mx.io.LibSVMIter("clicks.libsvm", (4,), batch_size=1)).data[0].asnumpy()
        array([[0.5, 0. , 0. , 2. ]], dtype=float32)
    """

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
        data_format, label_format = (LibSvm(width, dtype) for (width,) in shapes)
        files = [(data_libsvm, data_format), (label_libsvm, label_format)]
        names, part = (data_name, label_name), (part_index, num_parts)
        super().__init__(files, batch_size, round_batch, names, part, others)
