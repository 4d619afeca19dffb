"""The vote as a hook of DistributedDataParallel, among gloo processes on loopback."""

import subprocess
import sys

import pytest

from tests.paths import ROOT

pytest.importorskip("torch")

from tests.nd.kvstore import voters


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def test_a_rank_alone_gets_its_own_signs(tmp_path):
    voters.main(0, 1, tmp_path / "store")


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_get_the_majoritys_signs_for_one_bit_a_value(size, tmp_path):
    command = [sys.executable, "-m", "tests.nd.kvstore.voters"]
    ranks = [
        subprocess.Popen([*command, str(rank), str(size), tmp_path / "store"], cwd=ROOT)
        for rank in range(size)
    ]
    try:
        assert [rank.wait(180) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
