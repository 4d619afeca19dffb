"""What an iterator is, and what it gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from nd.arrays.creation import checked_shape
from nd.ndarray import NDArray
from opreg.core.dtypes import FLOAT32, as_dtype
from opreg.core.errors import OpregAssertionError, OpregRuntimeError, printable
from opreg.core.inference import Shape


class _NameAndShape(NamedTuple):
    name: str
    shape: Shape


class DataDesc(_NameAndShape):
    """Describes one input of a network. It unpacks as `(name, shape)`.

    Args:
        name: The input's name.
        shape: The shape of a whole batch.
        dtype: The element type, by default float32.
        layout: A letter for each axis, where N marks that of the batch.

    Example:
        >>> name, shape = mx.io.DataDesc("data", (32, 10))
    """

    dtype: Any
    layout: str

    def __new__(cls, name: str, shape: Any, dtype: Any = None, layout: str = "NCHW") -> Self:
        self = super().__new__(cls, name, checked_shape(shape))
        self.dtype, self.layout = (FLOAT32 if dtype is None else as_dtype(dtype)).type, layout
        return self

    def __repr__(self) -> str:
        name = printable(str(self.name))
        return f"DataDesc[{name},{self.shape},{np.dtype(self.dtype)},{self.layout}]"

    @staticmethod
    def get_batch_axis(layout: str | None) -> int:
        """The place of N in a layout: 0 without a layout, and -1 if it has no N."""
        return 0 if layout is None else layout.find("N")


@dataclass(eq=False)
class DataBatch:
    """The arrays for one step.

    Args:
        data, label: A list with an array for each input, and one with an array for each label.
        pad: How many of the last items only fill the batch up.
        index: The number of each item.
        provide_data, provide_label: A `DataDesc` for each array, if the iterator gives them.
        bucket_key: Is only stored.

    Example:
        >>> batch = mx.io.DataBatch([nd.ones((32, 10))], [nd.zeros(32)])
    """

    data: Sequence[NDArray]
    label: Sequence[NDArray] | None = None
    pad: int | None = None
    index: Any = None
    provide_data: Sequence[DataDesc] | None = None
    provide_label: Sequence[DataDesc] | None = None
    bucket_key: object = None

    def __post_init__(self) -> None:
        for name, arrays in (("data", self.data), ("label", self.label)):
            if not isinstance(arrays, list | tuple | None):
                raise OpregAssertionError(
                    f"{name} must be a list of arrays, not {type(arrays).__name__}"
                )


class DataIter:
    """The base of iterators over batches.

    Give a subclass `provide_data` and `provide_label`, which are lists of `DataDesc`, and `reset`.
    For the batches, give it either `next`, or `iter_next` with `getdata` and `getlabel`.

    Args:
        batch_size: The number of items in a batch.

    Example:
        >>> class Noise(mx.io.DataIter):
        ...     provide_data, provide_label = [mx.io.DataDesc("data", (4, 3))], []
        ...
        ...     def next(self):
        ...         return mx.io.DataBatch([nd.random.normal(shape=(4, 3))])
        >>> next(Noise(batch_size=4)).data[0].shape
        (4, 3)
    """

    provide_data: list[DataDesc]
    provide_label: list[DataDesc]

    def __init__(self, batch_size: int = 0) -> None:
        self.batch_size = batch_size

    def __iter__(self) -> Iterator[DataBatch]:
        return self

    def __next__(self) -> DataBatch:
        return self.next()

    def next(self) -> DataBatch:
        """The next batch; StopIteration at the end of an epoch."""
        if not self.iter_next():
            raise StopIteration
        return DataBatch(self.getdata(), self.getlabel(), self.getpad(), self.getindex())

    def reset(self) -> None:
        """Starts another epoch."""

    def hard_reset(self) -> None:
        """Starts an epoch that has each item once, whatever the last one carried over."""
        self.reset()

    def iter_next(self) -> bool:
        """Moves to the next batch, which the four getters describe; False if there is none."""
        raise NotImplementedError

    def getdata(self) -> Any:
        """The data of the current batch."""
        raise NotImplementedError

    def getlabel(self) -> Any:
        """The labels of the current batch."""
        return None

    def getpad(self) -> int | None:
        """How many items of the current batch are padding."""
        return None

    def getindex(self) -> Any:
        """The numbers of the items of the current batch."""
        return None


class BatchIter(DataIter):
    """An iterator whose next() keeps its batch as current_batch, which serves the getters."""

    current_batch: DataBatch | None = None

    def _current(self) -> DataBatch:
        if self.current_batch is None:
            raise OpregRuntimeError("there is no batch yet; call next() or iter_next() first")
        return self.current_batch

    def iter_next(self) -> bool:
        return next(self, None) is not None

    def getdata(self) -> Any:
        return self._current().data

    def getlabel(self) -> Any:
        return self._current().label

    def getpad(self) -> int | None:
        return self._current().pad

    def getindex(self) -> Any:
        return self._current().index


def restart(iterator: DataIter) -> None:
    """A hard reset or, for an iterator of a user's own that has none, a plain one."""
    getattr(iterator, "hard_reset", iterator.reset)()
