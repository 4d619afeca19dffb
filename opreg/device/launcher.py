"""Under mpiexec, an uncaught exception on one rank ends the whole job, which would else hang."""

import os
import signal
import sys
import time
from typing import Any

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")


def launched_rank() -> str | None:
    """This process's rank, if mpiexec or a scheduler that speaks its protocol started it."""
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), None)


def end_job_on_failure(rank: object) -> None:
    if not isinstance(sys.excepthook, _Hook):
        sys.excepthook = _Hook(rank)


class _Hook:
    def __init__(self, rank: object) -> None:
        self.rank, self.report, self.process = rank, sys.excepthook, os.getpid()

    def __call__(self, *exception: Any) -> None:
        try:
            self.report(*exception)
        finally:
            if os.getpid() == self.process:  # A forked child is no part of the job.
                self._end_job()

    def _end_job(self) -> None:
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and mpi.Is_finalized():
            return
        print(f"opreg: rank {self.rank} failed, which ends the job", file=sys.stderr, flush=True)
        sys.stdout.flush()
        time.sleep(0.2)  # The launcher drops output that it has not yet passed on.
        if mpi and mpi.Is_initialized():
            mpi.COMM_WORLD.Abort(1)
        # The others wait in MPI_Init. MPICH ignores an exit status at this point, but not a signal.
        signal.raise_signal(signal.SIGTERM)
