"""The World of a process group of torch.distributed. Importing this needs PyTorch."""

import math

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.dlpack import from_dlpack

from nd.distributed.world import World
from opreg.core.annotations import Array
from opreg.device.context import CPU, array_module, context_of


class GroupWorld(World):
    """Messages travel as bytes, in tensors on a device that the group's back end serves."""

    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        super().__init__(dist.get_rank(group), dist.get_world_size(group))
        self.group, self.device = group, device

    def exchange(self, rows: Array, sent: Array, received: Array) -> Array:
        width = math.prod(rows.shape[1:]) * rows.itemsize
        source = flat_tensor(rows, torch.uint8).to(self.device)
        target = source.new_empty(int(received.sum()) * width)
        splits = (received * width).tolist(), (sent * width).tolist()
        dist.all_to_all_single(target, source, *splits, group=self.group)
        self.bytes_sent += int(sent.sum() - sent[self.rank]) * width
        ctx = context_of(rows)
        arrived = target.cpu().numpy() if ctx is CPU else array_module(ctx).from_dlpack(target)
        return arrived.view(rows.dtype).reshape(int(received.sum()), *rows.shape[1:])


def flat_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """The bytes of a NumPy or CuPy array, as a tensor with one axis."""
    raw = from_dlpack(array.reshape(-1).view(np.uint8))
    return raw.view(dtype) if array.size else raw.new_empty(0, dtype=dtype)
