"""The example learns what only the pairwise term can."""

import runpy

from tests.paths import ROOT

SCRIPT = ROOT / "examples" / "factorization_machine.py"


def test_held_out_accuracy_rises_far_above_chance(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [str(SCRIPT), "--epochs", "3"])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3
    assert float(lines[-1].split()[-1]) > 0.85
