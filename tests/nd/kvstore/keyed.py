"""What must hold of tables that are keyed, in files or catch up, on any number of ranks."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg as mx

nd = mx.nd
ROWS, WIDTH = 40, 3
KEYS = np.sort(np.random.default_rng(0).integers(-(2**63), 2**63, ROWS))
KEYS[[0, -1]] = -(2**63), 2**63 - 1
START = np.random.default_rng(1).normal(size=(ROWS, WIDTH))
KINDS = ("plain", "keyed", "files", "keyed files")


def adamw(params):
    return nd.optim.AdamW(
        params, lr=0.1, weight_decay=0.3, schedule=nd.optim.Schedule("exp", gamma=0.9)
    )


def batch(step):
    """Twelve examples, whose ids reach further as the steps go on. Some ranks get none at first."""
    rng = np.random.default_rng(step)
    return rng.integers(min(1 + 6 * step, ROWS - 3), size=12), rng.normal(size=(12, WIDTH))


@functools.cache
def expected(steps, sparse=False):
    """One process, with an ordinary array."""
    weight = nd.array(START, dtype="float64")
    optimizer = adamw([weight])
    for rows, targets in map(batch, range(steps)):
        slices = 2 * (weight.asnumpy()[rows] - targets) / targets.size
        grad = nd.sparse.row_sparse_array((slices, rows), shape=START.shape, dtype="float64")
        weight.grad = grad if sparse else grad.tostype("default")
        optimizer.step()
    return weight.asnumpy()


class Run:
    def __init__(self, kv, kind, folder=None, sparse=False):
        self.kv, self.keys = kv, KEYS if "keyed" in kind else np.arange(ROWS)
        self.table = mx.kv.ShardedTable(
            kv,
            (None if "keyed" in kind else ROWS, WIDTH),
            adamw,
            init=lambda ids: START[self.keys.searchsorted(ids)],
            dtype="float64",
            sparse=sparse,
            path=folder / kind if "files" in kind else None,
        )

    def train(self, start, stop):
        share = slice(self.kv.rank, None, self.kv.num_workers)
        for rows, targets in map(batch, range(start, stop)):
            ids = nd.array(self.keys[rows[share]], dtype="int64")
            found = self.table.lookup(ids)
            with mx.autograd.record():
                loss = nd.square(found - nd.array(targets[share], dtype="float64")).mean()
            loss.backward()
            self.table.update(ids, found.grad)
        return self

    def values(self):
        return self.table.lookup(nd.array(self.keys, dtype="int64")).asnumpy()


def check_each_kind_matches_one_process(kv, folder, older):
    for kind in KINDS:
        for sparse, path in ((False, "catch-up"), (True, "listed rows")):
            run = Run(kv, kind, folder / str(sparse), sparse).train(0, 7)
            assert_allclose(run.values(), expected(7, sparse), atol=1e-6)
            assert (kind, sparse) == ("plain", True) or run.table.shard.update_path == path
            if "keyed" in kind:
                owned = KEYS[KEYS % kv.num_workers == kv.rank]
                assert sorted(run.table.shard.ids.asnumpy()) == sorted(owned)


def check_a_seed_gives_the_rows_of_a_table_and_evaluation_adds_none(kv, folder, older):
    ids = nd.array([3, 4, 5], dtype="int64")
    keyed, plain = (mx.kv.ShardedTable(kv, (n, WIDTH), adamw, seed=7) for n in (None, 9))
    with mx.autograd.train_mode():
        first = nd.Table(None, WIDTH, seed=7)(ids).asnumpy()
    assert_array_equal(plain.lookup(ids).asnumpy(), first)
    assert not keyed.lookup(ids, training=False).asnumpy().any()
    keyed.lookup(ids[1:2])
    assert_array_equal(keyed.lookup(ids, training=False).asnumpy(), first * [[0], [1], [0]])
    assert keyed.shard.ids.asnumpy().tolist() == [4] * (4 % kv.num_workers == kv.rank)


def check_one_owners_failure_raises_on_all(kv, folder, older):
    size = kv.num_workers
    table = mx.kv.ShardedTable(kv, (None, WIDTH), adamw, capacity=2 * size)
    crowded = nd.array([0, size, 2 * size], dtype="int64")
    for call in (table.lookup, lambda ids: table.update(ids, nd.ones((3, WIDTH)))):
        with pytest.raises(mx.OpregError, match="3 distinct ids are needed at once"):
            call(crowded)
    for at in range(3):
        table.update(crowded[at : at + 1], nd.ones((1, WIDTH)))
    assert table.lookup(crowded, training=False).asnumpy().any(axis=1).tolist() == [0, 1, 1]
    assert table.optimizer.state[table.shard]["step"] == 3


def check_files_reopen_on_the_same_ranks_at_the_same_step(kv, folder, older):
    for kind in ("files", "keyed files"):
        Run(kv, kind, folder).train(0, 3).table.shard.close()
        run = Run(kv, kind, folder).train(3, 7)
        assert_allclose(run.values(), expected(7), atol=1e-6)
        if kv.rank == 0:
            run.table.shard.grad = nd.sparse.zeros(
                "row_sparse", run.table.shard.shape, dtype="float64"
            )
            run.table.optimizer.step()
        run.table.shard.close()
        if kv.num_workers > 1:
            with pytest.raises(mx.OpregError, match="taken 8 steps.*taken 7 steps"):
                Run(kv, kind, folder)
        if older:
            with pytest.raises(mx.OpregError, match="ranks made these files"):
                Run(kv, kind, older)


def check_checkpoints_write_changed_rows_and_load_on_any_ranks(kv, folder, older):
    def parts_of(runs):
        return {kind: run.table for kind, run in zip(KINDS, runs, strict=True)}

    def listing():
        kv.barrier()
        names = set(os.listdir(saved / "sharded-rows"))
        kv.barrier()
        return names

    saved, runs = folder / "saved", [Run(kv, kind, folder / "a").train(0, 6) for kind in KINDS]
    mx.kv.save_checkpoint(saved, parts_of(runs))
    first = listing()
    mx.kv.save_checkpoint(saved, parts_of(run.train(6, 7) for run in runs), {"step": 7})
    assert first < (second := listing())

    last = mx.kv.ShardedTable(kv, (4, 1), adamw)
    if kv.rank == kv.num_workers - 1:
        last.optimizer.save = Path.read_bytes  # fails, as the file is not there yet
    with pytest.raises((OSError, mx.OpregError), match="No such file"):
        mx.kv.save_checkpoint(saved, parts_of(run.train(7, 8) for run in runs) | {"last": last})
    assert listing() == second

    for number, source in enumerate([saved, older / "saved"] if older else [saved]):
        runs = [Run(kv, kind, folder / str(number)).train(0, 2) for kind in KINDS]
        for run in runs:
            run.table.optimizer.param_groups[0]["eps"] = 1.0
        assert mx.kv.load_checkpoint(source, parts_of(runs)) == {"step": 7}
        mx.kv.save_checkpoint(folder / "again", parts_of(run.train(7, 8) for run in runs))
        mx.kv.load_checkpoint(folder / "again", parts_of(runs))
        for run in runs:
            assert_allclose(run.train(8, 10).values(), expected(10), atol=1e-6)

    # A table in files also takes what a plain one saved.
    mx.kv.load_checkpoint(saved, {"plain": runs[2].table})
    assert_allclose(runs[2].train(7, 9).values(), expected(9), atol=1e-6)
    for name, at, message in (
        ("plain", 1, "what was saved is not"),
        ("keyed", 0, "saved from a table that is keyed"),
        ("keyed", 2, "holds any number of rows"),
    ):
        with pytest.raises(mx.OpregError, match=message):
            mx.kv.load_checkpoint(saved, {name: runs[at].table})


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]


def run_all(kv, folder, older=None):
    """older is the folder of a job of another size."""
    for check in CHECKS:
        check(kv, Path(f"{folder}-{check.__name__}"), older and Path(f"{older}-{check.__name__}"))
