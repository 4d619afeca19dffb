"""Runs CPU kernels on PyTorch's own threads."""

import contextlib
import ctypes

import torch

from opreg.core.forking import after_fork
from opreg.device import threads


def _openmp() -> threads.Team | None:
    try:
        library = ctypes.CDLL(torch._C.__file__)
        functions = [getattr(library, name) for name in threads.Team._fields]
    except (OSError, AttributeError):  # This build has some other kind of threads.
        return None
    return threads.Team(*(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions))


_team = [_openmp()]
after_fork(_team.clear)  # OpenMP would wait for ever for the threads that a child lacks.


def on_pytorchs_threads() -> contextlib.AbstractContextManager[None]:
    """A block whose kernels use as many threads as PyTorch does and, if they can, the same ones."""
    return threads.num_threads(torch.get_num_threads(), *_team)
