"""The one entry to all our work under PyTorch: its threads, device, stream and allocator."""

import contextlib
import ctypes
from collections.abc import Iterable, Iterator

import torch
from torch import UntypedStorage, cuda

from nd.torch_bridge import memory
from nd.torch_bridge.private import NATIVE_LIBRARY
from opreg.core.forking import after_fork
from opreg.core.scopes import setting
from opreg.device import threads
from opreg.device.context import CPU, Context
from opreg.device.gpus import captured_device, load_cupy, on_device


def _openmp() -> threads.Team | None:
    try:
        library = ctypes.CDLL(NATIVE_LIBRARY)
        functions = [getattr(library, name) for name in threads.Team._fields]
    except (OSError, AttributeError):  # This build has some other kind of threads.
        return None
    return threads.Team(*(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions))


_team = [_openmp()]
after_fork(_team.clear)  # OpenMP would wait for ever for the threads that a child lacks.


def as_pytorch_runs(*contexts: Context) -> contextlib.AbstractContextManager[None]:
    """A block whose work on the CPU and on these devices runs where PyTorch's own would."""
    on_threads = threads.num_threads(torch.get_num_threads(), *_team)
    return _with_cuda(on_threads, contexts) if uses_cuda() else on_threads


def uses_cuda() -> bool:
    started: bool = cuda.is_initialized()  # type: ignore[no-untyped-call]
    return started


def gpus_of(tensors: Iterable[torch.Tensor]) -> set[Context]:
    """Those that kernels can work on."""
    reachable = filter(memory.is_reachable, tensors) if uses_cuda() else ()
    return set(map(memory.context_of, reachable)) - {CPU}


@contextlib.contextmanager
def _with_cuda(
    on_threads: contextlib.AbstractContextManager[None], contexts: Iterable[Context]
) -> Iterator[None]:
    captured = cuda.current_device() if cuda.is_current_stream_capturing() else None
    with on_threads, setting(captured_device, captured), contextlib.ExitStack() as stack:
        for ctx in contexts:
            if ctx is not CPU:
                stack.enter_context(_on_gpu(ctx.device_id))
        yield


@contextlib.contextmanager
def _on_gpu(number: int) -> Iterator[None]:
    """With one stream neither library waits for the other, and with one pool neither starves it."""
    theirs = load_cupy().cuda
    with cuda.device(number), on_device(number), theirs.using_allocator(_allocate):
        before = theirs.get_current_stream()
        theirs.Stream.from_external(cuda.current_stream(number)).use()
        try:
            yield
        finally:
            before.use()


def _allocate(size: int) -> object:
    """CuPy's pointer to memory of PyTorch's. Unlike a tensor, a storage is made by no operator."""
    theirs = load_cupy().cuda
    number = theirs.runtime.getDevice()
    storage = UntypedStorage(size, device=torch.device("cuda", number))  # type: ignore[no-untyped-call]
    return theirs.MemoryPointer(theirs.UnownedMemory(storage.data_ptr(), size, storage, number), 0)
