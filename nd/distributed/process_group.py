"""The World of a process group of torch.distributed. Importing this needs PyTorch."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.dlpack import from_dlpack

from nd.distributed.world import World
from opreg.core.annotations import Array
from opreg.core.errors import OpregRuntimeError
from opreg.device.context import context_of
from opreg.device.memory import allocate


class GroupWorld(World):
    """Messages travel as bytes, in tensors on a device that the group's back end serves."""

    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        super().__init__(dist.get_rank(group), dist.get_world_size(group))
        self.group, self.device = group, device

    def exchange(self, rows: Array, sent: Array, received: Array) -> Array:
        out = allocate((int(received.sum()), *rows.shape[1:]), rows.dtype, context_of(rows))
        self.exchange_into(rows, sent, received, out)
        return out

    def exchange_into(self, rows: Array, sent: Array, received: Array, out: Array) -> None:
        width = math.prod(rows.shape[1:]) * rows.itemsize
        source, target = flat_tensor(rows, torch.uint8), flat_tensor(out, torch.uint8)
        arrived = target.to(self.device)
        splits = (received * width).tolist(), (sent * width).tolist()
        with self.in_touch():
            dist.all_to_all_single(arrived, source.to(self.device), *splits, group=self.group)
        if arrived is not target:
            target.copy_(arrived)
        self.bytes_sent += int(sent.sum() - sent[self.rank]) * width

    @contextlib.contextmanager
    def in_touch(self) -> Iterator[None]:
        """Surrounds a collective. Once one has failed, the ranks are out of step for good."""
        if self.lost:
            raise OpregRuntimeError(self.lost)
        try:
            yield
        except RuntimeError as error:
            self.lost = f"a rank has died, or has not made the same call in time: {error}"
            raise OpregRuntimeError(self.lost) from error


def flat_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """The bytes of a NumPy or CuPy array, as a tensor with one axis."""
    raw = from_dlpack(array.reshape(-1).view(np.uint8))
    return raw.view(dtype) if array.size else raw.new_empty(0, dtype=dtype)
