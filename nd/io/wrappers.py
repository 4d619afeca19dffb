"""Iterators over other iterators."""

import os
from collections.abc import Mapping, Sequence
from concurrent import futures

from nd.io.base import BatchIter, DataBatch, DataDesc, DataIter, restart
from opreg.core.errors import OpregRuntimeError, OpregValueError
from opreg.core.parsers import Int, parsed

Renaming = Sequence[Mapping[str, str]] | None


class ResizeIter(BatchIter):
    """Gives epochs of a fixed length, as ranks that train together need.

    Args:
        data_iter: The iterator, which is cut short or starts again.
        size: The number of batches in an epoch.
        reset_internal: Whether each epoch starts the iterator again, rather than going on where the
            last one ended.

    Example:
        >>> len(list(mx.io.ResizeIter(mx.io.NDArrayIter(np.arange(4), batch_size=2), 5)))
        5
    """

    def __init__(self, data_iter: DataIter, size: int, reset_internal: bool = True) -> None:
        super().__init__(data_iter.batch_size)
        self.provide_data, self.provide_label = data_iter.provide_data, data_iter.provide_label
        self._inner, self._resets = data_iter, reset_internal
        self._size: int = parsed("size", Int(0), size)
        self._left: int = self._size

    def reset(self) -> None:
        self._left = self._size
        if self._resets:
            self._inner.reset()

    def hard_reset(self) -> None:
        self._left = self._size
        if self._resets:
            restart(self._inner)

    def __length_hint__(self) -> int:
        return self._left

    def next(self) -> DataBatch:
        if not self._left:
            raise StopIteration
        try:
            self.current_batch = self._inner.next()
        except StopIteration:
            self._inner.reset()
            self.current_batch = self._inner.next()
        self._left -= 1
        return self.current_batch


class PrefetchingIter(BatchIter):
    """Reads one batch ahead in a thread, and can join the batches of several iterators.

    Args:
        iters: An iterator, or a list of them.
        rename_data, rename_label: For each iterator, a dict from old names to new ones.

    Example:
        >>> pair = [mx.io.NDArrayIter(np.eye(2)), mx.io.NDArrayIter(np.eye(2))]
        >>> both = mx.io.PrefetchingIter(pair, rename_data=[{"data": "left"}, {"data": "right"}])
        >>> [each.name for each in both.provide_data]
        ['left', 'right']
    """

    def __init__(
        self,
        iters: DataIter | Sequence[DataIter],
        rename_data: Renaming = None,
        rename_label: Renaming = None,
    ) -> None:
        self.iters = list(iters) if isinstance(iters, Sequence) else [iters]
        if not self.iters:
            raise OpregValueError("PrefetchingIter needs at least one iterator")
        self.provide_data = _renamed([each.provide_data for each in self.iters], rename_data)
        self.provide_label = _renamed([each.provide_label for each in self.iters], rename_label)
        super().__init__(self.provide_data[0].shape[0])
        self._start()
        self._fetch()

    def _start(self) -> None:
        self._threads = futures.ThreadPoolExecutor(len(self.iters), "prefetch")
        self._process = os.getpid()

    def _fetch(self) -> None:
        self._coming = [self._threads.submit(_next_of, each) for each in self.iters]

    def _stop_fetching(self) -> None:
        if self._process == os.getpid():
            futures.wait(self._coming)
        else:  # A forked child has none of the threads.
            self._start()

    def reset(self) -> None:
        self._stop_fetching()
        for each in self.iters:
            each.reset()
        self._fetch()

    def hard_reset(self) -> None:
        self._stop_fetching()
        for each in self.iters:
            restart(each)
        self._fetch()

    def next(self) -> DataBatch:
        if self._process != os.getpid():
            raise OpregRuntimeError(
                "PrefetchingIter: the batch that was being read stayed in the parent process; "
                "call reset() after the fork"
            )
        parts = [part for coming in self._coming if (part := coming.result())]
        if not parts:
            raise StopIteration
        if len(parts) < len(self.iters) or len({part.pad or 0 for part in parts}) > 1:
            raise OpregValueError("PrefetchingIter: the iterators have different numbers of items")
        self._fetch()
        self.current_batch = DataBatch(
            [array for part in parts for array in part.data],
            [array for part in parts for array in part.label or ()],
            parts[0].pad,
            parts[0].index,
            self.provide_data,
            self.provide_label,
        )
        return self.current_batch


def _next_of(iterator: DataIter) -> DataBatch | None:
    try:
        return iterator.next()
    except StopIteration:
        return None


def _renamed(groups: Sequence[Sequence[DataDesc] | None], renaming: Renaming) -> list[DataDesc]:
    if renaming is not None and len(renaming) != len(groups):
        raise OpregValueError(f"{len(groups)} iterators need as many dicts of new names")
    found = []
    for group, names in zip(groups, renaming or [{}] * len(groups), strict=True):
        own = [each if isinstance(each, DataDesc) else DataDesc(*each) for each in group or ()]
        if unknown := names.keys() - {each.name for each in own}:
            raise OpregValueError(f"PrefetchingIter: there is no {min(unknown)!r} to rename")
        for old in own:
            found.append(DataDesc(names.get(old.name, old.name), old.shape, old.dtype, old.layout))
    return found
