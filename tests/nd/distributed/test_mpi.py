"""Real jobs under mpiexec, on this machine. Launching is slow, so each one checks much."""

import os
from pathlib import Path

import pytest

import opreg as mx
from opreg.device.launcher import sign_of_others
from tests.nd.distributed.launching import launch
from tests.trust.processes import output_of

CHECKS = Path(__file__).parents[1] / "kvstore" / "checks.py"
JOBS = Path(__file__).with_name("jobs.py")


def test_one_to_four_ranks_pass_the_checks_and_swap_checkpoints(tmp_path, monkeypatch):
    older = []
    for ranks in (3, 4, 2, 1):
        # The setting chooses other collectives, which serve host arrays too.
        monkeypatch.setenv("OPREG_CUDA_AWARE_MPI", str(ranks == 2))
        status, output = launch(ranks, CHECKS, tmp_path / str(ranks), *older)
        assert (status, f"{ranks} ranks passed" in output) == (0, True), output
        older = [tmp_path / str(ranks)]


@pytest.mark.parametrize(
    ("job", "report"),
    [
        ("exception", "rank 1 failed"),
        pytest.param("exception_before_mpi_starts", "rank 1 failed", marks=pytest.mark.slow),
        ("early_exit", "rank 1 has left"),
    ],
)
def test_a_rank_that_stops_ends_the_job_with_its_cause(job, report, tmp_path):
    status, output = launch(2, JOBS, job, tmp_path)
    assert status != 0
    assert "the cause" in output
    assert report in output


def test_a_killed_rank_leaves_the_last_checkpoint(tmp_path):
    status, output = launch(2, JOBS, "killed_while_saving", tmp_path)
    assert (status != 0, "signal 9" in output) == (True, True), output
    assert len(list(tmp_path.glob("shards-*"))) == 2, output
    parts = {
        name: mx.kv.ShardedTable(mx.kv.create(), (rows, 2), mx.nd.optim.SGD)
        for name, rows in (("keyed", None), ("table", 5))
    }
    assert mx.kv.load_checkpoint(tmp_path, parts) == 1
    for table in parts.values():
        assert (table.lookup(mx.nd.arange(5, dtype="int64")).asnumpy() == -1).all()
    mx.kv.save_checkpoint(tmp_path, parts)
    assert len(os.listdir(tmp_path / "sharded-rows")) == 1
    assert len(list(tmp_path.glob("shards-*"))) == 1


@pytest.mark.slow
def test_messages_over_2_gib(tmp_path):
    """It needs about 10 GiB of memory."""
    status, output = launch(2, JOBS, "over_2_gib", tmp_path)
    assert (status, "passed" in output) == (0, True), output


@pytest.mark.parametrize(
    ("variables", "sign"),
    [
        ("", None),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4", "OMPI_COMM_WORLD_SIZE=4"),
        ("PMIX_RANK=2", "PMIX_RANK=2"),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4", "SLURM_STEP_NUM_TASKS=4"),
        ("SLURM_PROCID=3 SLURM_NTASKS=4", "SLURM_PROCID=3"),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", None),  # The batch script itself is one process.
        ("PMI_RANK=0 PMI_SIZE=1 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4", None),
        ("TORCHELASTIC_RUN_ID=a WORLD_SIZE=2", "WORLD_SIZE=2"),
        ("WORLD_SIZE=2", None),
        ("DMLC_NUM_WORKER=2", "DMLC_NUM_WORKER=2"),
    ],
)
def test_launchers_are_told_by_their_variables(variables, sign, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(each.split("=") for each in variables.split()))
    assert sign_of_others() == sign


def test_a_process_that_its_launcher_left_alone_says_so():
    pytest.importorskip("mpi4py")
    code = """
        for name in ("local", "auto", "dist_sync"):
            try:
                print(opreg.kv.create(name).local_rank)
            except RuntimeError as error:
                print(str(error).split()[0])
    """
    said = output_of(code, SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="2")
    assert said == ["0", *["SLURM_STEP_NUM_TASKS=2"] * 2]
