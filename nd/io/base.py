"""What an iterator is, and what it gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from nd.arrays.creation import checked_shape
from nd.ndarray import NDArray
from opreg.core.dtypes import FLOAT32, as_dtype
from opreg.core.errors import OpregRuntimeError, OpregTypeError
from opreg.core.inference import Shape


class _NameAndShape(NamedTuple):
    name: str
    shape: Shape


class DataDesc(_NameAndShape):
    """One input of a network. It unpacks as (name, shape); N in the layout is the batch's axis."""

    dtype: Any
    layout: str

    def __new__(cls, name: str, shape: Any, dtype: Any = None, layout: str = "NCHW") -> Self:
        self = super().__new__(cls, name, checked_shape(shape))
        self.dtype, self.layout = (FLOAT32 if dtype is None else as_dtype(dtype)).type, layout
        return self

    def __repr__(self) -> str:
        return f"DataDesc[{self.name},{self.shape},{np.dtype(self.dtype)},{self.layout}]"

    @staticmethod
    def get_batch_axis(layout: str | None) -> int:
        """The place of N in a layout: 0 without a layout, and -1 if it has no N."""
        return 0 if layout is None else layout.find("N")


@dataclass(eq=False)
class DataBatch:
    """Lists of arrays for one step. The last `pad` items only fill the batch up."""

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
                raise OpregTypeError(
                    f"{name} must be a list of arrays, not {type(arrays).__name__}"
                )


class DataIter:
    """The base of iterators. Give a subclass provide_data, provide_label and reset().

    For the batches, give it either next(), or iter_next() with getdata() and getlabel().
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
        raise NotImplementedError

    def getlabel(self) -> Any:
        return None

    def getpad(self) -> int | None:
        return None

    def getindex(self) -> Any:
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
