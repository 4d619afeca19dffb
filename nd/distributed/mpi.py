"""The World of an MPI job, on mpi4py."""

import atexit
import contextlib
import functools
import math
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from nd.distributed.world import LEAVING, World
from opreg.core.annotations import Array
from opreg.core.errors import OpregError, OpregRuntimeError
from opreg.core.packages import import_extra
from opreg.core.parsers import Bool, parsed
from opreg.device.context import CPU, activated, array_module, context_of, moved
from opreg.device.launcher import end_job_on_failure, sign_of_others
from opreg.device.memory import allocate

CHUNK = 1 << 28  # elements in one call, as many MPIs count in 32 bits
CUDA_AWARE = "OPREG_CUDA_AWARE_MPI"
_give_way = getattr(os, "sched_yield", lambda: time.sleep(0))


class MpiWorld(World):
    """bytes_sent is the payload for other ranks, as a bandwidth-optimal algorithm sends it."""

    def __init__(self) -> None:
        asked = parsed(CUDA_AWARE, Bool(), os.environ.get(CUDA_AWARE) or False)
        self.mpi = import_extra("mpi4py.MPI", "mpi")
        if self.mpi.COMM_WORLD.size == 1 and (sign := sign_of_others()):
            raise OpregRuntimeError(
                f"{sign} says that this is one of several processes, but the MPI library "
                f"({self.mpi.get_vendor()[0]}) sees no other, so each would train alone. Start the "
                "job with that library's own mpiexec, or with srun and the --mpi that suits it; "
                "to work alone, create a 'local' store"
            )
        self.comm = self.mpi.COMM_WORLD.Dup()  # The script's own messages stay apart from ours.
        super().__init__(self.comm.rank, self.comm.size)
        machine = self.comm.Split_type(self.mpi.COMM_TYPE_SHARED, self.rank)
        self.local_rank = machine.rank
        machine.Free()
        self.cuda_aware = self.all_equal(asked) and asked

    def add_up(self, array: Array) -> None:
        with self._in_place(array) as flat:
            for at in range(0, len(flat), CHUNK):
                self._run("Allreduce", self.mpi.IN_PLACE, flat[at : at + CHUNK])
        self.bytes_sent += 2 * array.nbytes * (self.size - 1) // self.size

    def broadcast(self, array: Array) -> None:
        with self._in_place(_raw(array)) as flat:
            for at in range(0, len(flat), CHUNK):
                self._run("Bcast", flat[at : at + CHUNK])
        self.bytes_sent += array.nbytes * (self.rank < self.size - 1)

    def exchange(self, rows: Array, sent: Array, received: Array) -> Array:
        self.bytes_sent += int(sent.sum() - sent[self.rank]) * _row_bytes(rows)
        return self._transfer("Alltoallv", rows, sent.tolist(), received)

    def gather(self, rows: Array, counts: Array) -> Array:
        self.bytes_sent += rows.nbytes * (self.size - 1)
        return self._transfer("Allgatherv", rows, len(rows), counts)

    def all_equal(self, number: int) -> bool:
        extremes = np.array([number, -number], np.int64)
        _wait(self.comm.Iallreduce(self.mpi.IN_PLACE, extremes, self.mpi.MAX))
        self.bytes_sent += 2 * extremes.nbytes * (self.size - 1) // self.size
        return bool(extremes[0] == -extremes[1])

    def _run(self, name: str, *buffers: Any) -> None:
        """Runs a collective. Open MPI takes GPU memory only in the blocking ones."""
        if self.cuda_aware:
            getattr(self.comm, name)(*buffers)
        else:
            _wait(getattr(self.comm, f"I{name.lower()}")(*buffers))

    def _transfer(self, name: str, rows: Array, sent: Array, received: Array) -> Array:
        """Counts in rows rather than bytes, so that a message may exceed 2 GiB."""
        source = self._reachable(rows)
        target = allocate((int(received.sum()), *rows.shape[1:]), rows.dtype, context_of(source))
        if _row_bytes(rows):
            row = self.mpi.BYTE.Create_contiguous(_row_bytes(rows)).Commit()
            try:
                self._run(name, [_raw(source), sent, row], [_raw(target), received.tolist(), row])
            finally:
                row.Free()
        return moved(target, context_of(rows))

    def _reachable(self, array: Array) -> Array:
        """The array, or a copy of it, where MPI can read it."""
        ctx = context_of(array)
        if ctx is CPU or not self.cuda_aware:
            return moved(array, CPU)
        with activated(ctx):  # MPI knows nothing of streams.
            array_module(ctx).cuda.get_current_stream().synchronize()
        return array

    @contextlib.contextmanager
    def _in_place(self, array: Array) -> Iterator[Array]:
        reachable = self._reachable(array)
        yield reachable
        if reachable is not array:
            with activated(context_of(array)):
                array[...] = moved(reachable, context_of(array))


def _raw(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _row_bytes(rows: Array) -> int:
    return int(math.prod(rows.shape[1:]) * rows.itemsize)


def _wait(request: Any) -> None:
    """MPI's own wait spins, which starves ranks that share a core."""
    while not request.Test():
        _give_way()


@functools.cache
def mpi_world() -> World:
    """This job's world. From now on, a rank that stops early stops the job."""
    world = MpiWorld()
    if world.size > 1:
        end_job_on_failure(world.rank)
        atexit.register(_leave, world, os.getpid())
    return world


def _leave(world: MpiWorld, process: int) -> None:
    """No hook sees sys.exit, so a leaving rank answers each further call with that news."""
    while os.getpid() == process and not world.mpi.Is_finalized():  # A forked child is no rank.
        with contextlib.suppress(OpregError):
            with world.agreed(LEAVING):
                pass
            return
