"""The drop-in under FSDP2 and ZeroRedundancyOptimizer, among gloo processes on loopback."""

import subprocess
import sys

import pytest

from tests.paths import ROOT

QUICK = ["every_optimizer", "skipping", "zero_redundancy"]
LONG = ["partial_gradients", "rounding", "other_placements", "fsdp_and_checkpoints"]


@pytest.mark.parametrize(
    ("size", "checks"),
    [
        (2, QUICK),
        pytest.param(2, LONG, marks=pytest.mark.slow),
        pytest.param(3, QUICK + LONG, marks=pytest.mark.slow),
        pytest.param(4, ["other_placements"], marks=pytest.mark.slow),
    ],
    ids=["2", "2-long", "3", "2x2"],
)
def test_ranks_train_as_one_process_does(size, checks, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    command = [sys.executable, "-m", "tests.nd.optim.ranks", tmp_path, str(size), *checks]
    run = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=900)
    assert run.returncode == 0, run.stderr
