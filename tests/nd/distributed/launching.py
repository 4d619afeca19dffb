"""Starts real jobs under mpiexec, on this machine."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.needs import needs
from tests.paths import ROOT

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")


def launch(ranks, script, *arguments):
    """The job's exit status and all of its output."""
    needs("mpiexec and mpi4py", MPIEXEC and importlib.util.find_spec("mpi4py"))
    command = [MPIEXEC, "-n", str(ranks), sys.executable, script, *arguments]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as job:
        try:
            output, _ = job.communicate(timeout=240)
        except BaseException:
            job.terminate()  # Unlike a kill, this lets mpiexec stop its ranks.
            raise
    return job.returncode, output
