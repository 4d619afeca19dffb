"""Checkpoints and working files: resuming, what they cost, and what faults leave of them."""

import contextlib
import errno
import itertools
import mmap
import multiprocessing
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nd
import opreg
from opreg import torch_nn
from tests.nd.files.making import STORED
from tests.nd.tables.keyed import stored
from tests.nd.tables.keyed.training import ArrayRun, TorchRun, assert_same
from tests.needs import needs_table_files
from tests.paths import ROOT

needs_table_files()
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def disk_use(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.iterdir())


def stepped(table, optimizer, ids):
    return stored.train(table, optimizer, [ids])


@pytest.mark.parametrize("Run", [TorchRun, ArrayRun])
@pytest.mark.parametrize("kind", ["keyed", "files", "keyed files"])
def test_saves_of_changed_rows_resume_exactly(Run, kind, tmp_path):
    first = Run(kind, tmp_path / "a", weight_decay=0.2).train(0, 12)
    for step in (12, 13, 14):
        first.train(step, step + 1).table.save(tmp_path / "saved", {"step": step})
    second = Run(kind, tmp_path / "b", weight_decay=0.2).train(0, 2)
    assert second.table.load(tmp_path / "saved") == {"step": 14}
    second.train(15, 16).table.save(tmp_path / "saved")
    assert len(list((tmp_path / "saved").glob("rows-*"))) == 4
    third = Run(kind, tmp_path / "c", weight_decay=0.2)
    third.table.load(tmp_path / "saved")
    assert_same(third.train(16, 22), first.train(15, 22), tolerance=0)


@pytest.mark.parametrize("Run", [TorchRun, ArrayRun])
@pytest.mark.parametrize("kind", ["files", "keyed files"])
@pytest.mark.parametrize("name", ["AdamW", "Adagrad"])
def test_files_reopen_with_their_states(Run, kind, name, tmp_path):
    Run(kind, tmp_path, name).train(0, 5).table.close()
    Run(kind, tmp_path, name).train(5, 9)  # Dropping it closes it too.
    assert_same(Run(kind, tmp_path, name).train(9, 14), Run("keyed", None, name).train(0, 14), 0)


def test_random_evictions_saves_and_loads_keep_a_table_as_it_was(tmp_path):
    rng = np.random.default_rng(0)
    steady, optimizer = (table := nd.Table(None, 3, capacity=30, seed=1)), nd.optim.Adam([table])
    moved = nd.Table(None, 3, capacity=30, seed=1)
    other, most = nd.optim.Adam([moved]), 0
    for _ in range(60):
        ids = rng.integers(70, size=rng.integers(1, 9))
        stepped(steady, optimizer, ids), stepped(moved, other, ids)
        if rng.random() < 0.5:
            moved.save(tmp_path)
            moved = nd.Table(None, 3, capacity=30)
            moved.load(tmp_path)
            other, most = nd.optim.Adam([moved]), max(most, len(os.listdir(tmp_path)))
    assert_array_equal(moved(np.arange(70)).asnumpy(), steady(np.arange(70)).asnumpy())
    assert 3 < most < 12  # Saves add up, and are merged.
    smaller = nd.Table(None, 3, capacity=len(set(ids)))
    moved.save(tmp_path), smaller.load(tmp_path)
    assert set(smaller.ids.asnumpy()) == set(ids)


def test_a_later_save_holds_the_changed_rows_however_they_were_written(tmp_path):
    layer, copy = (torch_nn.Embedding(None, 64) for _ in range(2))
    optimizer, ids = opreg.torch_optim.AdamW(layer.parameters()), torch.arange(5000)
    sizes = []
    for batch in (ids, ids[:10]):
        optimizer.zero_grad()
        layer(batch).sum().backward()
        optimizer.step()
        layer.save(tmp_path)
        sizes.append(disk_use(tmp_path))
    assert sizes[1] - sizes[0] < sizes[0] / 100
    for view in (layer.weight.detach, lambda: layer.weight.detach().numpy()):
        kept = view()
        layer.save(tmp_path)
        kept[77] += 1
        layer.save(tmp_path), copy.load(tmp_path)
        assert torch.equal(copy(ids), layer(ids))


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    run = ArrayRun("keyed").train(0, 9)
    run.table.save(tmp_path), run.train(9, 10).table.save(tmp_path)
    with pytest.raises(opreg.OpregError, match=r"rows of float64\[4\], but the table has .*\[5\]"):
        nd.Table(None, 5, dtype="float64").load(tmp_path)
    with pytest.raises(opreg.OpregError, match="ids were saved, but the capacity is 3"):
        nd.Table(None, 4, dtype="float64", capacity=3).load(tmp_path)
    path = min(tmp_path.glob("rows-*"), key=os.path.getsize)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(opreg.OpregError, match=f"{path.name}.*truncated"):
        run.table.load(tmp_path)
    assert_same(run.train(10, 12), ArrayRun("keyed").train(0, 12), 0)


def test_disk_use_follows_the_rows_touched(tmp_path):
    table = nd.Table(400_000_000, 64, path=tmp_path)
    ids = np.random.default_rng(0).integers(400_000_000, size=2048)
    stepped(table, nd.optim.AdamW([table]), ids)
    assert table.shape == (400_000_000, 64) and disk_use(tmp_path) < 12 << 20
    with pytest.raises(opreg.OpregError, match="every row of a table of 3.. GB"):
        table.asnumpy()
    table.close()
    shutil.rmtree(tmp_path)


def test_printing_a_table_in_files_makes_no_rows(tmp_path):
    table = nd.Table(1000, 2, path=tmp_path / "a")
    layer = torch_nn.EmbeddingBag(1000, 2, mode="sum", padding_idx=3, path=tmp_path / "b")
    plain = torch.nn.EmbeddingBag(1000, 2, mode="sum", padding_idx=3)
    assert repr(table) == f"<Table 1000x2 float32 in {tmp_path}/a>"
    assert repr(layer) == f"{repr(plain)[:-1]}, path='{tmp_path}/b')"
    assert len(table.ids) == len(layer.ids) == 0


@contextlib.contextmanager
def memory_cap(extra):
    """Lets the process map only so many more bytes of private memory."""
    used = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + extra, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.mark.parametrize("rows", [None, 50_000_000])
def test_a_layer_trains_more_rows_than_a_memory_cap_would_hold(rows, tmp_path):
    layer = torch_nn.EmbeddingBag(
        rows, 512, path=tmp_path, init=lambda ids: np.ones((len(ids), 512))
    )
    optimizer = opreg.torch_optim.AdamW(layer.parameters(), lr=0.5, weight_decay=0)
    batches = (torch.arange(24_000) * 2000).view(-1, 250, 4)

    def step(ids):
        optimizer.zero_grad()
        layer(ids).sum().backward()
        optimizer.step()

    step(batches[0])
    with memory_cap(64 << 20):
        with pytest.raises(OSError, match="Cannot allocate memory"):
            mmap.mmap(-1, 128 << 20, flags=mmap.MAP_PRIVATE)
        for ids in batches[1:]:
            step(ids)
        assert (layer(batches[-1]) < 1).all() and (layer(batches[-1] + 1) == 1).all()
    assert 128 << 20 < disk_use(tmp_path) < 170 << 20
    layer.close()
    shutil.rmtree(tmp_path)


def test_files_open_only_for_one_table_of_their_kind(tmp_path):
    table = nd.Table(None, 2, path=tmp_path / "t", seed=1)
    with pytest.raises(opreg.OpregError, match="another table has these files open"):
        nd.Table(None, 2, path=tmp_path / "t")

    def in_a_child():
        with pytest.raises(opreg.OpregError, match="belong to the process that opened them"):
            stepped(table, None, [1])

    assert status_of(in_a_child) == 0
    table.close()
    for message, attempt in {
        "are closed": lambda: table([1]),
        "has any number of rows": lambda: nd.Table(9, 2, path=tmp_path / "t"),
        "has the seed 1, not 2": lambda: nd.Table(None, 2, path=tmp_path / "t", seed=2),
        "something other than": lambda: nd.Table(None, 2, path=tmp_path),
        "id 9 is outside": lambda: nd.Table(9, 2, path=tmp_path / "fixed")([9]),
        "a folder apart": lambda: nd.Table(None, 2).save(tmp_path / "t"),
    }.items():
        with pytest.raises(opreg.OpregError, match=message):
            attempt()
    (tmp_path / "t/weight.bin").write_bytes(b"")
    with pytest.raises(opreg.OpregError, match="weight.bin is missing, or has been cut short"):
        nd.Table(None, 2, path=tmp_path / "t")


@contextlib.contextmanager
def size_limit(monkeypatch):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        yield "File too large"
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def no_space(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", refuse)
        patch.setattr(os, "fsync", refuse)
        yield "No space left"


@pytest.mark.parametrize("full_disk", [size_limit, no_space])
def test_a_full_disk_is_an_error_that_loses_nothing(full_disk, tmp_path, monkeypatch):
    tables = [nd.Table(None, 64, seed=0, path=path) for path in (tmp_path / "t", None)]
    pairs = [(table, nd.optim.Adam([table])) for table in tables]
    for pair in pairs:
        stepped(*pair, [1, 2]).save(tmp_path / "saved")
        stepped(*pair, [2, 3])
    many, files = np.arange(20_000), sorted(os.listdir(tmp_path / "saved"))
    stepped(*pairs[1], many)
    with full_disk(monkeypatch) as message:
        for attempt in (
            lambda: stepped(*pairs[0], many),
            lambda: tables[1].save(tmp_path / "saved"),
            lambda: nd.Table(10**6, 64, path=tmp_path / "new"),
        ):
            with pytest.raises(OSError, match=message):
                attempt()
    assert sorted(os.listdir(tmp_path / "saved")) == files
    assert_array_equal(stepped(*pairs[0], many)(many).asnumpy(), tables[1](many).asnumpy())
    tables[0].close(), nd.Table(5, 64, path=tmp_path / "new").close()


@pytest.mark.slow
def test_a_disk_that_really_fills_does_not_kill_the_process(tmp_path):
    """It mounts a small file system, which only its own child process sees."""
    mounting = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs "$0" && "$@"']
    if not shutil.which("unshare") or subprocess.run([*mounting, tmp_path, "true"]).returncode:
        pytest.skip("this user cannot mount a file system")
    command = [*mounting, tmp_path, sys.executable, "-m", "tests.nd.tables.keyed.filling", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)


def status_of(function, kill_after=None):
    """Runs it in a forked child."""
    if not (child := os.fork()):
        try:
            function()
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_processes_that_save_and_load_one_folder_take_turns(tmp_path):
    def saving(value):
        table = nd.Table(None, 2, init=lambda ids: np.full((len(ids), 2), value))
        with nd.autograd.train_mode():
            table([1, 2, 3])
        for _ in range(25):
            table.save(tmp_path, value)
            loaded = nd.Table(None, 2)
            assert loaded.load(tmp_path) == loaded([2]).asnumpy()[0, 0]

    saving(0)
    children = [
        multiprocessing.get_context("fork").Process(target=saving, args=[n]) for n in (1, 2)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0]


def work(folder, steps):
    run = ArrayRun("keyed files", folder / "work")
    for step in range(steps):
        run.train(step, step + 1).table.save(folder / "saved", step + 1)
        if step % 2:
            run.table.flush()
    run.table.close()


def check_remains(folder):
    """Returns the step of the checkpoint, or None, and that of the working files."""
    saved = None
    if (folder / "saved/checkpoint.safetensors").exists():
        run = ArrayRun("keyed")
        saved = run.table.load(folder / "saved")
        assert_same(run.train(saved, saved + 1), ArrayRun("keyed").train(0, saved + 1), 0)
    run = ArrayRun("keyed files", folder / "work")
    reopened = int(run.optimizer.state[run.table].get("step", 0))
    assert_same(run, ArrayRun("keyed").train(0, reopened), 0)
    run.table.close()
    return saved, reopened


def test_a_kill_at_each_write_leaves_a_whole_checkpoint_and_the_last_flush(tmp_path):
    def doomed():
        calls = itertools.count()

        def dying(function):
            return lambda *args, **keywords: (
                os.kill(os.getpid(), signal.SIGKILL)
                if next(calls) == moment
                else function(*args, **keywords)
            )

        os.fsync = lambda _: None  # A kill loses nothing that has been written.
        for name in ("fsync", "replace", "unlink", "ftruncate"):
            setattr(os, name, dying(getattr(os, name)))
        work(tmp_path / str(moment), 3)

    ArrayRun("keyed").train(0, 3)  # The children then compile nothing.
    found = []
    for moment in itertools.count(step=2):
        status = status_of(doomed)
        found.append(check_remains(tmp_path / str(moment)))
        if status != -signal.SIGKILL:
            break
    saves, files = zip(*found, strict=True)
    assert (
        status == 0
        and [*dict.fromkeys(saves)] == [None, 1, 2, 3]
        and [*dict.fromkeys(files)] == [0, 2, 3]
    )


@pytest.mark.slow
def test_kills_at_random_times_do_too(tmp_path):
    ArrayRun("keyed").train(0, 3)
    saves = set()
    for at, delay in enumerate(np.random.default_rng(0).uniform(0, 0.5, 100)):
        assert status_of(lambda: work(tmp_path / str(at), 10**6), delay) == -signal.SIGKILL  # noqa: B023
        saves.add(check_remains(tmp_path / str(at))[0])
    assert len(saves) > 3


@pytest.mark.parametrize("version", ["", "_2"])
def test_what_was_stored_keeps_opening(version, tmp_path):
    ids = sorted({each for batch in stored.BATCHES for each in batch})
    saved, optimizer = stored.make()
    assert saved.load(STORED / f"table_checkpoint{version}") == {"step": 3}
    files = stored.make(path=shutil.copytree(STORED / f"table_files{version}", tmp_path / "t"))
    layer = torch_nn.Embedding(None, 2, capacity=4)
    layer.load_state_dict(safetensors.torch.load_file(STORED / "table_state_dict.safetensors"))
    third = stored.train(*stored.make(seed=5), stored.BATCHES[:3])
    with nd.autograd.train_mode():
        assert_allclose(layer(torch.tensor([1, 9])).detach(), third([1, 9]).asnumpy(), rtol=1e-5)
    expected = stored.train(*stored.make(seed=5), stored.BATCHES)(ids).asnumpy()
    for pair in ((saved, optimizer), files):
        assert_allclose(stored.train(*pair, stored.BATCHES[3:])(ids).asnumpy(), expected, rtol=1e-5)
