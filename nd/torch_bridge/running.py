"""Runs kernels where PyTorch runs its own: on its threads, or on its current stream."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from nd.torch_bridge.private import NATIVE_LIBRARY
from opreg.core.forking import after_fork
from opreg.device import threads
from opreg.device.context import CPU, Context, activated, gpu
from opreg.device.gpus import load_cupy


def _openmp() -> threads.Team | None:
    try:
        library = ctypes.CDLL(NATIVE_LIBRARY)
        functions = [getattr(library, name) for name in threads.Team._fields]
    except (OSError, AttributeError):  # This build has some other kind of threads.
        return None
    return threads.Team(*(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions))


_team = [_openmp()]
after_fork(_team.clear)  # OpenMP would wait for ever for the threads that a child lacks.


def on_pytorchs_threads() -> contextlib.AbstractContextManager[None]:
    """A block whose kernels use as many threads as PyTorch does and, if they can, the same ones."""
    return threads.num_threads(torch.get_num_threads(), *_team)


@contextlib.contextmanager
def on_current_stream(device: int) -> Iterator[None]:
    """Makes CuPy queue its work where PyTorch does, so that neither has to wait for the other."""
    cuda = load_cupy().cuda
    with activated(gpu(device)):
        before = cuda.get_current_stream()
        cuda.Stream.from_external(torch.cuda.current_stream(device)).use()
        try:
            yield
        finally:
            before.use()


def as_pytorch_runs(ctx: Context) -> contextlib.AbstractContextManager[None]:
    """A block for work on one device."""
    return on_pytorchs_threads() if ctx is CPU else on_current_stream(ctx.device_id)
