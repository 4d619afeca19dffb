"""After a kill, a table's files reopen as they were at a flush; and they can be served."""

import contextlib
import errno
import gc
import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch._subclasses import FakeTensorMode

import nd
import opreg
from opreg import torch_nn, torch_optim
from opreg.storage import mapped
from tests.nd.files.making import STORED
from tests.nd.tables.keyed import stored
from tests.nd.tables.keyed.test_stored import status_of
from tests.needs import needs_table_files
from tests.trust.histories.history import is_ours

needs_table_files()
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

IDS, STEPS, FLUSHES = np.arange(60), 9, (0, 2, 5, 7, 9)
KINDS = {
    "keyed": (None, {}, "AdamW"),
    "capacity": (None, {"capacity": 12}, "AdamW"),
    "fixed": (60, {}, "AdamW"),
    "replayed": (None, {}, "Adamax"),
}


def opened(kind, path, **more):
    rows, options, name = KINDS[kind]
    table = nd.Table(rows, 3, seed=1, path=path, **options, **more)
    return table, getattr(nd.optim, name)([table], lr=0.1)


def trained(table, optimizer, start, stop):
    """Between its flushes it grows, evicts, reads every row and replaces its states."""
    for step in range(start, stop):
        stored.train(table, optimizer, [np.random.default_rng(step).integers(8 + 6 * step, size=6)])
        if step == 3:
            table.asnumpy()
        if step == 5:
            optimizer.load_state_dict(optimizer.state_dict())
        if step + 1 in FLUSHES:
            table.flush()
    return table


def contents(table, optimizer):
    ids, state = table.ids.asnumpy(), optimizer.state[table]
    arrays = [state[name].asnumpy() for name in sorted(state) if name != "step"]
    return int(state.get("step", 0)), [ids, table(IDS).asnumpy(), *arrays]


def killed_at(moment, work):
    """Kills a child at that one of opreg's calls and returns, or counts them if it is None."""
    left = itertools.count()

    def count(frame, event, _):
        counts = event in ("call", "c_return") and is_ours(frame.f_globals.get("__name__", ""))
        if counts and next(left) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def profiled():
        sys.setprofile(count)
        try:
            work()
        finally:
            sys.setprofile(None)

    return (profiled(), next(left))[1] if moment is None else status_of(profiled)


@pytest.mark.parametrize("kills", [3, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_at_any_moment_leaves_the_last_flush(kind, kills, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # A kill loses nothing that has been written.
    expected = {}
    for step in FLUSHES:
        table, optimizer = opened(kind, tmp_path / f"unbroken {step}")
        expected[step] = contents(trained(table, optimizer, 0, step), optimizer)[1]

    def train(path):
        trained(*opened(kind, path), 0, STEPS).close()

    rng, calls = np.random.default_rng(0), killed_at(None, lambda: train(tmp_path / "counted"))
    opening, reached = killed_at(None, lambda: opened(kind, tmp_path / "counted")), []
    for moment in (np.arange(kills) + rng.random(kills)) * calls // kills:
        path = tmp_path / str(moment)
        killed_at(moment, lambda: train(path))  # noqa: B023
        killed_at(rng.integers(2 * opening), lambda: opened(kind, path))  # noqa: B023
        for options in [{"read_only": True}] * (path / "table.safetensors").exists() + [{}]:
            table, optimizer = opened(kind, path, **options)
            step, found = contents(table, optimizer)
            for pair in zip(found, expected[step], strict=True):
                assert_array_equal(*pair)
            table.close()
        reached.append(step)
        assert not list(path.glob("*.undo"))
    assert reached == sorted(reached) and len(set(reached)) >= min(kills, 4)


def abandoned(path, kind="keyed"):
    """The files as a kill leaves them, two steps after a flush."""

    def train():
        _kept = trained(*opened(kind, path), 0, 4)
        os.kill(os.getpid(), signal.SIGKILL)

    assert status_of(train) == -signal.SIGKILL
    return path


@pytest.mark.parametrize("loss", ["cut", "zeroed", "missing"])
def test_a_journal_that_a_power_cut_has_lost_is_refused(loss, tmp_path):
    (journal,) = abandoned(tmp_path).glob("*.weight.bin.undo")
    size = journal.stat().st_size
    journal.unlink()
    if loss != "missing":
        journal.write_bytes(bytes(size if loss == "zeroed" else 5))
    with pytest.raises(opreg.OpregError, match="weight.bin cannot be taken back .* power cut"):
        opened("keyed", tmp_path)


def test_the_journal_stays_within_the_tables_size(tmp_path):
    table, optimizer = opened("keyed", tmp_path)
    stored.train(table, optimizer, [np.arange(512)]).flush()
    stored.train(table, optimizer, np.random.default_rng(0).integers(512, size=(30, 200)))
    table.asnumpy()
    sizes = [sum(path.stat().st_size for path in tmp_path.glob(end)) for end in ("*.undo", "*.bin")]
    assert sizes[1] / 2 < sizes[0] <= sizes[1]


@pytest.mark.parametrize("action", ["flush", "close"])
def test_a_flush_that_fails_anywhere_can_be_tried_again(action, tmp_path, monkeypatch):
    fsync, expected = os.fsync, contents(*(p := opened("keyed", None), trained(*p, 0, 4))[0])
    for moment in itertools.count():
        table, optimizer = opened("keyed", tmp_path / str(moment))
        trained(table, optimizer, 0, 4)
        calls = itertools.count()

        def failing(descriptor):
            if next(calls) == moment:  # noqa: B023
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            fsync(descriptor)

        with monkeypatch.context() as patch, contextlib.suppress(OSError):
            patch.setattr(os, "fsync", failing)
            getattr(table, action)()
            break
        getattr(table, action)(), table.close()
        step, found = contents(*opened("keyed", tmp_path / str(moment)))
        assert step == 4
        assert_array_equal(found[1], expected[1][1])
    assert moment > 5


def test_a_flush_never_succeeds_over_rows_that_the_system_has_lost(tmp_path, monkeypatch):
    table, optimizer = opened("keyed", tmp_path)
    trained(table, optimizer, 0, 2)
    on_disk = (tmp_path / "weight.bin").read_bytes()
    trained(table, optimizer, 2, 4)

    def losing(descriptor):
        with open(tmp_path / "weight.bin", "r+b") as file:
            file.write(on_disk)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(os, "fsync", losing)
        table.flush()
    with pytest.raises(OSError, match="the system has lost rows"):
        table.close()
    with pytest.warns(opreg.OpregWarning, match="are at their last flush"):
        del table, optimizer
        gc.collect()
    assert contents(*opened("keyed", tmp_path))[0] == 2


def bytes_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("kind", KINDS)
def test_any_number_of_readers_serve_a_table_and_change_no_byte(kind, tmp_path):
    table = trained(*opened(kind, tmp_path), 0, 3)
    expected = table(IDS).asnumpy()
    table.close()
    before, (rows, options, _) = bytes_in(tmp_path), KINDS[kind]
    table, optimizer = opened(kind, tmp_path, read_only=True)
    layer = torch_nn.Embedding(rows, 3, path=tmp_path, read_only=True, **options)
    assert status_of(lambda: assert_array_equal(table(IDS).asnumpy(), expected)) == 0
    for _ in range(2):
        assert_array_equal(layer(torch.from_numpy(IDS)), expected)
        assert_array_equal(layer.weight.detach().numpy(), table.asnumpy())
    layer.requires_grad_()(torch.from_numpy(IDS)).sum().backward()
    for attempt in (
        torch_optim.SGD(layer.parameters()).step,
        lambda: layer.weight.data.add_(1),
        lambda: table.__setitem__(0, 1),
        lambda: nd.relu(table, out=table),
        optimizer.state.clear,
    ):
        with pytest.raises(opreg.OpregError, match="read.only"):
            attempt()
    with pytest.raises(opreg.OpregError, match="another table has these files open"):
        opened(kind, tmp_path)
    table.close(), layer.close()
    assert bytes_in(tmp_path) == before


def test_a_table_that_only_reads_writes_nothing(tmp_path):
    trained(*opened("fixed", tmp_path), 0, 3).close()
    before = bytes_in(tmp_path)
    table, _ = opened("fixed", tmp_path)
    table(IDS), table.close()
    assert bytes_in(tmp_path) == before


def test_rows_that_init_made_are_not_joined_by_others(tmp_path):
    with nd.autograd.train_mode():
        table = nd.Table(None, 2, path=tmp_path / "t", init=lambda ids: np.ones((len(ids), 2)))
        table([1]), table.save(tmp_path / "saved"), table.close()
        (loaded := nd.Table(None, 2)).load(tmp_path / "saved")
        for table in (nd.Table(None, 2, path=tmp_path / "t"), loaded):
            assert table([1]).asnumpy().all()
            with pytest.raises(opreg.OpregError, match="id 2 needs a new row.*init="):
                table([1, 2])


def test_repeated_ids_are_refused(tmp_path):
    trained(*opened("keyed", tmp_path), 0, 3).close()
    (tmp_path / "ids.bin").write_bytes(bytes((tmp_path / "ids.bin").stat().st_size))
    with pytest.raises(opreg.OpregError, match="an id is listed twice"):
        opened("keyed", tmp_path)


def test_a_save_that_could_not_be_loaded_leaves_the_last_one(tmp_path):
    table, deep = nd.Table(None, 2), []
    table.save(tmp_path, "good")
    for _ in range(70):
        deep = [deep]
    with pytest.raises(opreg.OpregError, match="nest"):
        table.save(tmp_path, deep)
    assert table.load(tmp_path) == "good"


def test_a_handler_may_save_while_a_save_is_under_way(tmp_path, monkeypatch):
    table, replace, saved = trained(*opened("keyed", None), 0, 2), os.replace, []

    def signalling(*paths):
        monkeypatch.setattr(os, "replace", replace)
        signal.raise_signal(signal.SIGUSR1)
        replace(*paths)

    old = signal.signal(signal.SIGUSR1, lambda *_: saved.append(table.save(tmp_path, "later")))
    try:
        monkeypatch.setattr(os, "replace", signalling)
        table.save(tmp_path, "earlier")
    finally:
        signal.signal(signal.SIGUSR1, old)
    assert saved and table.load(tmp_path) == "later"


def test_a_forked_worker_closes_its_table_as_it_ends(tmp_path):
    kept = []
    target = lambda: kept.append(trained(*opened("keyed", tmp_path), 0, 1))  # noqa: E731
    (child := multiprocessing.get_context("fork").Process(target=target)).start()
    child.join()
    assert contents(*opened("keyed", tmp_path))[0] == 1


def test_an_open_table_takes_one_descriptor(tmp_path):
    def many():
        room = len(os.listdir("/proc/self/fd")) + 30
        resource.setrlimit(resource.RLIMIT_NOFILE, (room, room))
        return [trained(*opened("keyed", tmp_path / str(n)), 0, 1) for n in range(20)]

    assert status_of(many) == 0


def test_rows_that_are_not_in_memory_are_all_asked_for_first(tmp_path, monkeypatch):
    table, asked = nd.Table(None, 2048, path=tmp_path), []
    with nd.autograd.train_mode():
        table(np.arange(9))
    libc = mapped._libc()
    monkeypatch.setattr(mapped, "_are_in_memory", lambda array, places: False)
    monkeypatch.setattr(libc, "madvise", lambda start, length, _: asked.append((start, length)))
    table([7, 1, 2, 1])
    start = table._table.weight.address
    assert {(start + 8192, 2 * 8192), (start + 7 * 8192, 8192)} <= {*asked}


def test_files_of_version_1_recover_too_unless_they_were_left_unsound(tmp_path):
    path = shutil.copytree(STORED / "table_files", tmp_path / "t")

    def train():
        _kept = stored.train(*stored.make(path=path), stored.BATCHES[3:])
        os.kill(os.getpid(), signal.SIGKILL)

    assert status_of(train) == -signal.SIGKILL
    found, expected = (
        stored.make(path=path)[0],
        stored.train(*stored.make(seed=5), stored.BATCHES[:3]),
    )
    np.testing.assert_allclose(found.asnumpy(), expected.asnumpy(), rtol=1e-5)
    (shutil.copytree(STORED / "table_files", tmp_path / "u") / "unsound").touch()
    with pytest.raises(opreg.OpregError, match="may be half-updated"):
        stored.make(path=tmp_path / "u")


def test_a_table_that_is_collected_while_a_tracer_runs_is_flushed(tmp_path):
    layer = torch_nn.Embedding(None, 2, path=tmp_path)
    optimizer = torch_optim.AdamW(layer.parameters())
    layer(torch.tensor([5])).sum().backward()
    optimizer.step()
    with FakeTensorMode():
        del layer, optimizer
        gc.collect()
    assert torch_nn.Embedding(None, 2, path=tmp_path).ids.tolist() == [5]
