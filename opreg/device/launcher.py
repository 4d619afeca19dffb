"""What the launcher of this process says of the job, and how a failed rank ends that job."""

import os
import signal
import sys
import time
from typing import Any

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
# Where launchers put the number of processes. The inner ones come first: mpiexec may run in Slurm.
_SIZE_VARIABLES = (
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)


def launched_rank() -> str | None:
    """This process's rank, if mpiexec or a scheduler that speaks its protocol started it."""
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), None)


def sign_of_others() -> str | None:
    """The variable, with its value, by which a launcher says that this is one of many processes."""
    torchrun = ("WORLD_SIZE",) if "TORCHELASTIC_RUN_ID" in os.environ else ()
    for name in (*torchrun, *_SIZE_VARIABLES, *_RANK_VARIABLES, "SLURM_PROCID", "DMLC_NUM_WORKER"):
        if (value := os.environ.get(name, "")).isdecimal():
            is_rank = name in (*_RANK_VARIABLES, "SLURM_PROCID")
            if int(value) > (0 if is_rank else 1):
                return f"{name}={value}"
            if not is_rank:
                return None
    return None


def end_job_on_failure(rank: object) -> None:
    """An uncaught exception on one rank would else leave the others waiting."""
    if not isinstance(sys.excepthook, _ExceptHook):
        sys.excepthook = _ExceptHook(rank)


class _ExceptHook:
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
