"""Real jobs under mpiexec, on this machine. Launching is slow, so each one checks much."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opreg as mx

HERE = Path(__file__).parent
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")

pytestmark = pytest.mark.skipif(MPIEXEC is None, reason="there is no mpiexec")


def launch(ranks, script, *arguments):
    """The job's exit status and all of its output."""
    command = [MPIEXEC, "-n", str(ranks), sys.executable, HERE / script, *arguments]
    environment = {**os.environ, "PYTHONPATH": str(HERE.parent.parent), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as job:
        try:
            output, _ = job.communicate(timeout=240)
        except BaseException:
            job.terminate()  # Unlike a kill, this lets mpiexec stop its ranks.
            raise
    return job.returncode, output


def test_one_to_four_ranks_match_one_process_and_load_each_others_checkpoints(tmp_path):
    older = []
    for ranks in (3, 4, 2, 1):
        status, output = launch(ranks, "checks.py", tmp_path / str(ranks), *older)
        assert (status, f"{ranks} ranks passed" in output) == (0, True), output
        older = [tmp_path / str(ranks)]


@pytest.mark.parametrize(
    ("job", "report"),
    [
        ("exception", "rank 1 failed"),
        ("exception_before_mpi_starts", "rank 1 failed"),
        ("early_exit", "rank 1 has left"),
    ],
)
def test_a_rank_that_stops_ends_the_job_with_its_cause(job, report, tmp_path):
    status, output = launch(2, "jobs.py", job, tmp_path)
    assert status != 0
    assert "the cause" in output
    assert report in output


def test_a_killed_rank_leaves_the_last_checkpoint(tmp_path):
    status, output = launch(2, "jobs.py", "killed_while_saving", tmp_path)
    assert status != 0
    assert len(list(tmp_path.glob("shards-*"))) == 2, output
    table = mx.kv.ShardedTable(mx.kv.create(), (5, 2), lambda params: mx.nd.optim.SGD(params))
    assert mx.kv.load_checkpoint(tmp_path, {"table": table}) == 1
    assert (table.shard.asnumpy() == -1).all()
    mx.kv.save_checkpoint(tmp_path, {"table": table})
    assert len(list(tmp_path.glob("shards-*"))) == 1


@pytest.mark.slow
def test_messages_over_2_gib(tmp_path):
    """It needs about 10 GiB of memory."""
    status, output = launch(2, "jobs.py", "over_2_gib", tmp_path)
    assert (status, "passed" in output) == (0, True), output
