"""The GPU's benchmark runs to its end. What it prints over the double means nothing."""

import subprocess
import sys

import pytest

import opreg
from benchmarks import gpu as benchmark
from opreg.kernel.cuda import source_of
from tests.gpu import double
from tests.gpu.cases import plain_cases
from tests.paths import ROOT


@pytest.mark.parametrize(
    ("name", "size"), [("sgd_update", 12), ("adam_update", 28), ("mp_sgd_mom_update", 20)]
)
def test_the_bytes_that_an_element_moves(name, size, gpu):
    assert benchmark.update_step(opreg.get_op(name), (1, 8))[1] == 8 * size


@pytest.mark.slow
def test_every_update_is_timed(gpu, compile_ahead, capsys):
    ops = benchmark.update_ops()
    compile_ahead(source_of(case.kernel) for case in plain_cases())
    benchmark.against_copy(ops, 1024, 1)
    names = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines()[3:]]
    assert names == [f"| {op.name}" for op in ops]
    assert "| signum_update" in names


@pytest.mark.slow
def test_every_fused_step_is_timed(capsys):
    pytest.importorskip("torch")
    benchmark.against_pytorch(2048, 1, "cpu")
    assert capsys.readouterr().out.count("| 1 of 2,048 |") == len(benchmark.FUSED)


@pytest.mark.slow
def test_many_tables_are_timed_beside_pytorch(device, capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "ROUNDS", 1)
    benchmark.many_tables(4096, 1, device)
    printed = capsys.readouterr().out
    assert printed.startswith("| 26 tables of 16 x 64 |")
    assert printed.count(" bags of ") == 2 * len(benchmark.ON_TABLES)


def test_without_a_gpu_it_says_what_is_missing(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    with double.installed(cupy=None), pytest.raises(SystemExit, match="no GPU to time: .* CuPy"):
        benchmark.main()


def test_a_peer_without_a_fused_step_is_timed_with_foreach():
    pytest.importorskip("torch")
    make, remark = benchmark.fastest_of_pytorch("Adam", {}, "meta")
    assert (make.keywords, remark) == ({"foreach": True}, " (foreach)")


@pytest.mark.slow
def test_the_command_ends_in_time_and_reports_each_part(tmp_path):
    if opreg.num_gpus():
        pytest.skip("the command may be what runs this test")
    command = [sys.executable, ROOT / "tests/gpu/run.py", "--out", tmp_path, "--seconds", "4"]
    done = subprocess.run([*command, "--jobs", "1"], cwd=tmp_path, capture_output=True, timeout=30)
    summary = (tmp_path / "summary.md").read_text()
    assert done.returncode == 1
    assert summary.startswith("# THIS WAS NO GPU")
    assert "| tests-0 | OUT OF TIME |" in summary
    assert "## tests-0: OUT OF TIME" in summary
