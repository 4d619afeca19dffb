"""Makes opreg take PyTorch's CPU tensors for CUDA tensors, whose memory the double then shares."""

import contextlib
import types

import pytest
import torch

from nd.optim.pytorch import tensors
from nd.torch_bridge import memory

STREAM = 1234
"""PyTorch's current stream."""


@contextlib.contextmanager
def tensors_on(gpu):
    """PyTorch's own operators stay what they are, so the double sees none of their waits."""
    stream = types.SimpleNamespace(cuda_stream=STREAM, __cuda_stream__=lambda: (0, STREAM))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "context_of", lambda tensor: gpu)
        patch.setattr(tensors, "cuda_devices", lambda groups: {gpu.device_id})
        patch.setattr(torch.cuda, "current_stream", lambda device=None: stream)
        yield
