"""Makes opreg take PyTorch's CPU tensors for CUDA tensors, whose memory the double then shares."""

import contextlib

import pytest
import torch

from nd.torch_bridge import memory, running
from tests.gpu.double import devices

STREAM = 1234
"""PyTorch's current stream. It is a side stream, which always lags."""


class Cuda:
    """Stands for torch.cuda, and for its allocator."""

    def __init__(self, number):
        self.number, self.stream = number, devices.Stream(null=True)
        self.stream.ptr = STREAM
        self.allocations = 0
        self.failing = None
        """The number of an allocation that is to fail."""

    def is_initialized(self):
        return True

    def current_device(self):
        return self.number

    def current_stream(self, device=None):
        return self.stream

    def is_current_stream_capturing(self):
        return self.stream.is_capturing()

    @contextlib.contextmanager
    def device(self, number):
        """Unlike CuPy's, it makes no context on the device that it returns to."""
        before = devices.current.device
        devices.set_device(number)
        try:
            yield
        finally:
            devices.current.device = before

    def storage(self, size, *, device):
        assert device == torch.device("cuda", devices.current.device)
        self.allocations += 1
        if self.allocations == self.failing:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return torch.UntypedStorage(0)


@contextlib.contextmanager
def tensors_on(gpu):
    """PyTorch's own operators stay what they are, so the double sees none of their work."""
    cuda = Cuda(gpu.device_id)
    devices.pooled.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "context_of", lambda tensor: gpu)
        patch.setattr(running, "cuda", cuda)
        patch.setattr(running, "UntypedStorage", cuda.storage)
        patch.setattr(torch.cuda, "current_stream", cuda.current_stream)
        patch.setitem(devices.lagging, gpu.device_id, STREAM)
        yield cuda
    assert not devices.pooled, "memory was taken from CuPy's pool"
