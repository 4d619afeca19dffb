"""Keeps count of the tensors on a table's memory, to know when nothing else can see it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import torch

from nd.tables.core import TableCore
from nd.torch_bridge import private
from nd.torch_bridge.memory import array_of, tensor_over
from nd.torch_bridge.running import as_pytorch_runs
from opreg import Array
from opreg.device.context import CPU, Context, moved
from opreg.storage import Column, Dense

if TYPE_CHECKING:
    from nd.tables.pytorch.watched import Watched


class Claim:
    """Lives as long as one watched tensor. A weak reference to that would stop swap_tensors."""

    __slots__ = ("buffer",)

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        buffer.claims += 1

    def __del__(self) -> None:
        self.buffer.claims -= 1

    def __deepcopy__(self, memo: object) -> None:
        """A copy of the tensor lies on other memory."""


class Buffer:
    """A storage that watched tensors lie on."""

    def __init__(self, storage: torch.UntypedStorage, column: Column | None = None) -> None:
        self.owner = [storage]
        """Our only reference to it, so that any other shows."""
        self.handle, self.claims = private.storage_handle(storage), 0
        self.column, self.dense = column, column and column.dense
        """If the table made it: its column, and the memory that this had then."""
        self.is_foreign = not (column or storage.resizable())
        """Whether it is another library's memory, whose users cannot be counted."""
        self._on_host = storage.device.type == "cpu"

    def is_shared(self) -> bool:
        return (
            self.is_foreign
            or private.tensors_on(self.handle) > self.claims
            or sys.getrefcount(self.owner[0]) > _ONLY_OURS
            or (self._on_host and self.owner[0].is_shared())  # with other processes
        )


def _only_ours() -> int:
    tensor = torch.empty(1, device="cpu")
    owner = [tensor.untyped_storage()]
    return sys.getrefcount(owner[0])


_ONLY_OURS = _only_ours()


class TensorViews:
    """The views of a table that is behind a Parameter."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._buffers: list[weakref.ref[Buffer]] = []
        self.layout: tuple[object, ...] | None = None
        """Of the parameter, when the table last took its memory."""
        self.in_script = False
        """Whether a scripted or traced module may hold the parameter, and save it unseen."""

    def buffer_for(self, storage: torch.UntypedStorage, column: Column | None = None) -> Buffer:
        buffers = self._live()
        handle = private.storage_handle(storage)
        if not (buffer := next((each for each in buffers if each.handle == handle), None)):
            buffers.append(buffer := Buffer(storage, column))
        self._buffers = list(map(weakref.ref, buffers))
        return buffer

    def buffer_of(self, column: Column) -> Buffer:
        """The one on a column's present memory."""
        known = next((each for each in self._live() if each.dense is column.dense), None)
        if known:
            return known
        with self.running():
            return self.buffer_for(tensor_over(column.dense).untyped_storage(), column)

    def _live(self) -> list[Buffer]:
        return [buffer for reference in self._buffers if (buffer := reference())]

    def is_shared(self) -> bool:
        for reference in self._buffers:
            if (buffer := reference()) and buffer.is_shared():
                return True
        return self.in_script

    def running(self) -> AbstractContextManager[None]:
        return as_pytorch_runs(self.ctx)

    def ready(self, table: TableCore, param: Watched) -> None:
        param._ready()

    def watch(self, table: TableCore, states: Sequence[torch.Tensor]) -> bool:
        """The front has watched those that it could. The others have no rows to fall behind."""
        rows = table.weight.spec.shape[:1]
        return all(getattr(s, "_table", None) is table for s in states if s.shape[:1] == rows)

    def over(self, table: TableCore, column: Column) -> Watched:
        from nd.tables.pytorch.watched import Role, on_column

        with table.guard.lock:
            return on_column(table, column, Role.STATE)

    def from_host(self, table: TableCore, values: Array) -> torch.Tensor:
        with self.running():
            return tensor_over(Dense.copy_of(moved(values, self.ctx))).clone()

    def to_host(self, array: torch.Tensor) -> Array:
        """A table may be collected, and so flushed, while torch.compile traces something else."""
        with self.running(), private.without_modes():
            return moved(array_of(torch.as_tensor(array).detach()), CPU)
