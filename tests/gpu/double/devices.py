"""The double's devices, streams and allocator, and its record of what they are asked to do."""

import contextlib
import threading
from typing import NamedTuple

COUNT = 2


class Launched(NamedTuple):
    name: str
    device: int
    stream: "Stream"
    blocks: int


class _Waits(list):
    def append(self, why):
        refuse_in_capture(why)
        if why != "Device.synchronize":
            check_stream(why)
        super().append(why)


def check_stream(what):
    """Work on another stream would overtake what a lagging one has yet to do."""
    contexts.add(current.device)
    if lagging.get(current.device, ptr := get_current_stream().ptr) != ptr:
        raise RuntimeError(f"{what} on the stream {ptr}, which does not wait for the lagging one")


def call(name):
    """Notes one of CuPy's own kernels or copies."""
    check_stream(name)
    calls.append(name)


def allocate(size):
    """Asks the thread's allocator, if it has one. The memory itself is always NumPy's."""
    contexts.add(current.device)
    if size and current.allocator:
        current.allocator(size)
    elif size:
        pooled.append(size)


@contextlib.contextmanager
def using_allocator(allocator):
    before, current.allocator = current.allocator, allocator
    try:
        yield
    finally:
        current.allocator = before


def refuse_in_capture(what):
    if get_current_stream().is_capturing():
        raise RuntimeError(f"{what} while the stream is capturing")


class Graph(list):
    """Launches with their arguments as they were, and no reference to what those point to."""

    def launch(self, stream=None):
        for launch in self:
            launch()


waits: list[str] = _Waits()
launches: list[Launched] = []
"""opreg's own kernels."""
calls: list[str] = []
"""CuPy's."""
pooled: list[int] = []
"""The sizes that were taken from CuPy's own pool."""
contexts: set[int] = set()
"""The devices on which the process has made one."""
lagging: dict[int, int] = {}
"""By device, a stream that always has work left."""


class _Current(threading.local):
    def __init__(self):
        self.device, self.allocator = 0, None
        self.streams = [[Stream.null] for _ in range(COUNT)]


def set_device(number):
    """From CUDA 12 on, this makes a context."""
    if not 0 <= number < COUNT:
        raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    current.device = number
    contexts.add(number)


class Device:
    def __init__(self, device=None):
        self.id, self._before = current.device if device is None else device, []

    def __enter__(self):
        self._before.append(current.device)
        set_device(self.id)
        return self

    def __exit__(self, *exception):
        set_device(self._before.pop())

    def synchronize(self):
        with self:
            waits.append("Device.synchronize")


class Stream:
    null: "Stream"
    captured = None

    def __init__(self, null=False, non_blocking=False):
        self.device_id = -1 if null else Device().id
        self.ptr = 0 if null else id(self)

    def __enter__(self):
        current.streams[self.device_id].append(self)
        return self

    def __exit__(self, *exception):
        current.streams[self.device_id].pop()

    @classmethod
    def from_external(cls, obj):
        stream = cls(null=True)
        _, stream.ptr = obj.__cuda_stream__()
        stream.captured = obj.captured
        return stream

    def __cuda_stream__(self):
        return 0, self.ptr

    @property
    def cuda_stream(self):
        """PyTorch's name, for whose streams these stand too."""
        return self.ptr

    def begin_capture(self):
        self.captured = Graph()

    def is_capturing(self):
        return self.captured is not None

    def end_capture(self):
        graph, self.captured = self.captured, None
        return graph

    def use(self):
        current.streams[Device().id][-1] = self

    def synchronize(self):
        waits.append("Stream.synchronize")


Stream.null = Stream(null=True)
current = _Current()


def get_current_stream(device_id=-1):
    return current.streams[Device().id if device_id == -1 else device_id][-1]


class UnownedMemory(NamedTuple):
    """It serves as a pointer to its own start, too."""

    ptr: int
    size: int
    owner: object
    device_id: int


def MemoryPointer(mem, offset):
    return mem._replace(ptr=mem.ptr + offset)
