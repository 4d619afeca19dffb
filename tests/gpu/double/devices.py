"""The double's devices and streams, and its record of waits and launches."""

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
        super().append(why)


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


class _Current(threading.local):
    def __init__(self):
        self.devices = [0]
        self.streams = [[Stream.null] for _ in range(COUNT)]


class Device:
    def __init__(self, device=None):
        self.id = current.devices[-1] if device is None else device

    def __enter__(self):
        if not 0 <= self.id < COUNT:
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        current.devices.append(self.id)
        return self

    def __exit__(self, *exception):
        current.devices.pop()

    def synchronize(self):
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
        return stream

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
