"""The PyTorch example and its reader of ratings, run as a user runs them."""

import runpy
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

from examples.ratings import read_ratings
from opreg import OpregError
from tests.paths import ROOT

SCRIPT = ROOT / "examples" / "pytorch_recommender.py"


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    """Gives the held-out losses of dense PyTorch, lazy updates and dense opreg."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", [str(SCRIPT), *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        output, errors = capsys.readouterr()
        assert not errors  # Nor is a progress bar drawn, as this is no terminal.
        return [float(line.split()[-1]) for line in output.splitlines()[-3:]]

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(SCRIPT.parent)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, they spend their time waiting for each other.
    yield run
    torch.set_num_threads(threads)


def test_on_the_documentation_it_learns_as_dense_pytorch_does(example):
    dense, lazy, ours = example("--steps", "40", "--width", "8", "--lr", "0.1")
    assert ours == pytest.approx(dense, abs=2e-4)
    assert abs(lazy - dense) > 2e-3
    assert ours < 0.5  # Guessing gives 0.69.


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it names the loopback interface")
def test_under_torchrun_it_reaches_the_loss_of_one_process(example, monkeypatch):
    options = "--steps", "40", "--width", "8", "--lr", "0.1"
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting
    run = subprocess.run([*torchrun, SCRIPT, *options], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert float(run.stdout.split()[-1]) == pytest.approx(example(*options)[0], abs=2e-4)


@pytest.mark.slow
def test_on_a_file_with_a_plot(example, tmp_path):
    users, items = np.random.default_rng(0).integers(40, size=(2, 2000))
    lines = [f"{u}\t{i}\t5\t0\n" for u, i in zip(users, items, strict=True) if u % 4 == i % 4]
    (tmp_path / "u.data").write_text("".join(lines))
    options = "--steps", "40", "--width", "8", "--lr", "0.1", "--plot", "loss.png"
    assert max(example("u.data", *options)) < 0.5
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "data",
    [
        b"7\t30\t5\t881\n9\t30\t3\t882\n7\t2\t1\t883\n",
        b"7 30 5\n9  30 3.5 \n7.0 2 1\n",
        b"Ratings of May, by user\nuser item stars\n7 30 5\n9 30 3.5\n7 2 1\n",
        "user\titem\n7\t30\n9\t30\n7\t2\n".encode("utf-16"),
        b"7::30::5::881\n9::30::3.5::882\n7::2::1::883",
        b"userId,movieId,rating,timestamp\r\n7,30,5.0,881\r\n9,30,3.5,882\r\n\r\n7,2,1.0,883\r\n",
        b"\xef\xbb\xbfMy ratings;;\nRating;Item ID;User\n"
        b'5,0;"a;b";Jos\xe9\n3,5;"a;b";Al\n1;c; Jos\xe9\n',
    ],
)
def test_layouts(data, tmp_path):
    (tmp_path / "ratings").write_bytes(data)
    assert read_ratings(tmp_path / "ratings").tolist() == [[0, 0], [1, 0], [0, 1]]


def test_columns_by_name(tmp_path):
    (tmp_path / "ratings").write_text("film,who\na,x\nb,x\n")
    assert read_ratings(tmp_path / "ratings", "who", "film").tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no line has"),
        (b"film,who\na,x\n", "--user"),
        (b"user,item\n1,2\n3\n", "line 3 has nothing in column 2"),
        (b'user,item\n1,"2\n3,4\n', "unexpected end"),
        (b"PK\3\4\0\0user,item\n", "save it as UTF-8"),
    ],
)
def test_bad_files(data, message, tmp_path):
    (tmp_path / "ratings").write_bytes(data)
    with pytest.raises(OpregError, match=message):
        read_ratings(tmp_path / "ratings")
