"""The example gives the toy results of both papers."""

import re
import runpy

import pytest

from tests.nd.distributed.launching import ROOT, launch

SCRIPT = ROOT / "examples" / "majority_vote.py"


def growth_by_liars(output):
    found = re.findall(r"(\d+) of \d+ lie: the loss goes from (\S+) to (\S+)", output)
    return {int(liars): float(last) / float(first) for liars, first, last in found}


def test_one_process_reproduces_both_papers(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [str(SCRIPT), "--plot", str(tmp_path / "plot.png")])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    output = capsys.readouterr().out
    steps = {name: int(step) for name, step in re.findall(r"(\w+) reaches .* step (\d+)", output)}
    assert steps == pytest.approx({"signSGD": 120, "SGD": 1400}, rel=0.1)
    growth = growth_by_liars(output)
    assert growth[0] < growth[9] < growth[13] < 0.5
    assert growth[18] > growth[14] > 2
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_three_ranks_survive_one_liar_but_not_two(tmp_path):
    status, output = launch(3, SCRIPT, "--plot", tmp_path / "plot.png")
    assert status == 0, output
    growth = growth_by_liars(output)
    assert growth[0] < growth[1] < 0.5
    assert growth[2] > 2
