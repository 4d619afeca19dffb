"""Tables train on the GPU as on the CPU, and what cannot be there says so."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nd
import opreg
from nd.tables.history import History
from opreg.storage import spec_of
from opreg.storage.borrowed import borrowed
from tests.gpu.scenes import play, random


def step(table, optimizer, ids, pooled=False):
    with nd.autograd.record():
        found = table.pool(ids, [0, 2, 2], random(len(ids))) if pooled else table.lookup(ids)
        loss = (found * found).sum()
    loss.backward()
    optimizer.step()
    return found


def training(make, name, options, pooled, path):
    table, rng = make(), np.random.default_rng(0)
    optimizer = getattr(nd.optim, name)([table], lr=0.05, **options)
    for _ in range(7):
        yield step(table, optimizer, rng.integers(12, size=5), pooled)
        assert table.update_path.startswith(path)
    yield table.lookup([11, 3, 11])
    yield table
    yield from (state for name, state in optimizer.state[table].items() if name != "step")


@pytest.mark.parametrize(
    ("name", "options", "sparse", "path"),
    [
        ("AdamW", {}, False, "catch-up"),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, False, "catch-up"),
        ("Adam", {"weight_decay": 0.1}, False, "replay"),
        ("Adagrad", {}, True, "listed rows"),
    ],
)
@pytest.mark.parametrize("pooled", [False, True])
def test_training(name, options, sparse, path, pooled, gpu):
    play(
        training,
        gpu,
        lambda: nd.Table.from_array(random(20, 6), sparse),
        name,
        options,
        pooled,
        path,
    )


def test_rows_catch_up_to_dense_training_when_the_history_fills(gpu, monkeypatch):
    monkeypatch.setattr(History, "capacity_for", lambda rows: 4)
    with gpu:
        table, dense = nd.Table.from_array(random(30, 5)), random(30, 5)
        ours, theirs = (nd.optim.AdamW([each], lr=0.05) for each in (table, dense))
        dense.attach_grad()
        for ids in np.random.default_rng(0).integers(30, size=(11, 4)):
            step(table, ours, ids)
            with nd.autograd.record():
                loss = nd.square(nd.take(dense, nd.array(ids))).sum()
            loss.backward()
            theirs.step()
    assert table.update_path == "catch-up"
    assert_allclose(table.asnumpy(), dense.asnumpy(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("pooled", [False, True])
def test_only_lookups_and_their_gradients_wait(pooled, gpu, record):
    """The backward pass checks the ids again, and counts the rows of the row_sparse gradient."""
    with gpu:
        table = nd.Table(20, 6)
        optimizer, ids = nd.optim.AdamW([table]), np.array([3, 1, 3, 9])
        for turn in range(3):
            record.waits.clear()
            step(table, optimizer, ids + turn, pooled)
            assert len(record.waits) == 3
        record.waits.clear()
        optimizer.step()
        table.lookup(ids)
        assert record.waits == ["bool"]


@pytest.mark.parametrize("capacity", [None, 9])
def test_a_keyed_table_has_its_rows_on_the_gpu(capacity, gpu):
    def make():
        return nd.Table(None, 6, seed=1, capacity=capacity)

    play(training, gpu, make, "AdamW", {}, False, "catch-up")


def test_a_keyed_table_is_evaluated_copied_and_saved(gpu, tmp_path):
    def scene():
        table = nd.Table(None, 6, seed=1)
        optimizer = nd.optim.AdamW([table], lr=0.05)
        for ids in ([10**12, -4, 7], [7, 8, 8], [-4, 9, 1]):
            step(table, optimizer, ids, pooled=True)
        table.save(folder := tmp_path / str(table.ctx))
        yield table.lookup([7, 555])
        yield table.pool([555, 8, 7], [0, 1], random(3), "mean")
        yield copy.deepcopy(table).lookup([9, 10**12])
        other = nd.Table(None, 6)
        resumed = nd.optim.AdamW([other], lr=0.05)
        other.load(folder)
        step(other, resumed, [7, 2, 1])
        yield other.lookup([10**12, 7, 2])

    play(scene, gpu)


def test_a_table_in_files_stays_on_the_cpu(gpu, tmp_path):
    with pytest.raises(opreg.OpregError, match=r"a table in files is on the CPU, not on gpu"):
        nd.Table(20, 6, ctx=gpu, path=tmp_path / "table")
    assert not list(tmp_path.iterdir())


def test_a_view_by_the_cuda_array_interface_never_goes_stale(gpu):
    with gpu:
        table = nd.Table.from_array(random(20, 6))
        optimizer = nd.optim.AdamW([table], lr=0.05)
        step(table, optimizer, [1, 2])
        address, _ = table.__cuda_array_interface__["data"]
        step(table, optimizer, [3])
    seen = borrowed(address, spec_of((20, 6), np.dtype("float32"), "default", gpu)).array.get()
    assert_allclose(seen, table.asnumpy(), rtol=0)


def test_rows_do_not_replay_a_step_that_only_the_device_has_skipped(gpu):
    with gpu:
        table, dense = nd.Table.from_array(random(30, 5)), random(30, 5)
        dense.attach_grad()
        for weight in (table, dense):
            optimizer = nd.optim.AdamW([weight], lr=0.1, capturable=True, skip_nonfinite=True)
            for row, factor in enumerate([1, 1, np.inf, 1]):
                ids = nd.array([row], dtype="int64")
                with nd.autograd.record():
                    found = table.lookup(ids) if weight is table else nd.take(dense, ids)
                    loss = found.sum() * factor
                loss.backward()
                optimizer.step()
    assert_allclose(table.asnumpy(), dense.asnumpy(), rtol=1e-6)
