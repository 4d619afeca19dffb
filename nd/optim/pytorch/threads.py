"""Runs CPU kernels on PyTorch's own threads."""

import contextlib
import ctypes

import torch

from opreg.core.forking import after_fork
from opreg.device import threads


def _openmp_entry() -> int:
    try:
        entry = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):  # This build has some other kind of threads.
        return 0
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


_entry = [_openmp_entry()]
after_fork(_entry.clear)  # OpenMP would wait for ever for the threads that a child lacks.


def on_pytorchs_threads() -> contextlib.AbstractContextManager[None]:
    """A block whose kernels use as many threads as PyTorch does and, if they can, the same ones."""
    return threads.num_threads(torch.get_num_threads(), *_entry)
