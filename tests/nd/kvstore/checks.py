"""What must hold on any number of ranks: mpiexec -n N python checks.py FOLDER [OLDER_FOLDER].

Every rank draws all ranks' data from the same seeds, so each knows the expected result.
"""

import contextlib
import functools
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import opreg as mx
from nd.distributed import sums
from tests.nd.kvstore import keyed

nd, optim = mx.nd, mx.nd.optim
TABLE = (11, 5)


def draw(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def close(array, expected, rtol=1e-5):
    np.testing.assert_allclose(array.asnumpy().astype("float64"), expected, rtol=rtol, atol=1e-5)


def sparse(dense, rows):
    return nd.sparse.row_sparse_array((dense[rows], rows), shape=dense.shape)


def rows_of(rank, step=0):
    """Lists that overlap, of which rank 2's is empty."""
    count = 0 if rank == 2 else 5
    return np.sort(np.random.default_rng([rank, step]).permutation(TABLE[0])[:count])


def listed(size, step=0):
    """For each rank and row, whether the rank lists the row."""
    return np.array([np.isin(range(TABLE[0]), rows_of(r, step)) for r in range(size)])[..., None]


def majority(values, turn, voting=True):
    """The documented vote, over the first axis."""
    ranks = np.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
    signs = np.where(values > 0, 1, np.where(values < 0, -1, (-1) ** (turn + ranks))) * voting
    total = signs.sum(axis=0)
    return np.where(total, np.sign(total), (-1) ** turn) * signs.any(axis=0)


def check_sums(kv):
    rank, size = kv.rank, kv.num_workers
    kinds = [((), "float32"), ((0, 3), "float32"), ((7,), "int64"), ((2, 3), "float64")]
    kinds += [((9,), "bfloat16"), ((sums.BUCKET + 1,), "float32"), *[((100_000,), "float32")] * 4]
    keys = list(range(len(kinds)))
    data = [np.round(8 * draw(key, size, *shape)) for key, (shape, _) in enumerate(kinds)]
    values = [nd.array(each[rank], dtype=kind[1]) for each, kind in zip(data, kinds, strict=True)]
    outs = [nd.zeros(*kind[:1], dtype=kind[1]) for kind in kinds]
    kv.broadcast(keys, values, outs)
    for out, each in zip(outs, data, strict=True):
        close(out, each[0])
    kv.pushpull(keys, [[value, value] for value in values], outs)
    for out, value, each in zip(outs, values, data, strict=True):
        close(out, 2 * each.sum(axis=0))
        close(value, each[rank])


def check_rows_travel_as_rows(kv):
    shape, data = (10**9, TABLE[1]), draw(0, kv.num_workers, *TABLE)
    rows, before = rows_of(kv.rank), kv.bytes_sent
    value = nd.sparse.row_sparse_array((data[kv.rank, rows], rows), shape=shape)
    out = nd.sparse.zeros("row_sparse", shape)
    kv.init("rows", value)
    kv.row_sparse_pull("rows", out, row_ids=nd.arange(TABLE[0]))
    close(out.data, (data * listed(kv.num_workers))[0])
    kv.push("rows", value)
    kv.row_sparse_pull("rows", out, row_ids=nd.arange(TABLE[0]))
    close(out.data, (data * listed(kv.num_workers)).sum(axis=0))
    assert kv.bytes_sent - before < 2000


def check_the_stores_optimizer(kv):
    grads, weight = draw(1, kv.num_workers, 3), nd.zeros((3,))
    kv.set_optimizer(mx.optimizer.SGD(learning_rate=0.5, momentum=0.5))
    kv.init("w", weight)
    for _ in range(2):
        kv.pushpull("w", nd.array(grads[kv.rank]), weight)
    close(weight, -1.25 * grads.sum(axis=0))


def check_the_vote(kv):
    kv.set_gradient_compression({"type": "majority_vote"})
    size, shapes = kv.num_workers, [(), (0,), (13,), (40, 61)]
    keys, outs = list(range(len(shapes))), [nd.zeros(shape) for shape in shapes]
    kv.init([*keys, "rows"], [*outs, nd.zeros(TABLE)])
    for turn in range(2):
        data = [np.round(draw(turn, size, *shape)) for shape in shapes]  # with many zeros
        data[2][:, 0] = np.nan
        kv.pushpull(keys, [nd.array(each[kv.rank]) for each in data], outs)
        for out, each in zip(outs, data, strict=True):
            close(out, majority(each, turn))
        table, out = np.round(draw(turn, size, *TABLE)), nd.zeros(TABLE)
        kv.pushpull("rows", sparse(table[kv.rank], rows_of(kv.rank)), out)
        close(out, majority(table, turn, listed(size)))


def check_a_vote_sends_one_bit_in_32(kv):
    value, sent = nd.ones((12 << 14,)), []
    kv.init(0, value)
    for kind in ("none", "majority_vote"):
        kv.set_gradient_compression({"type": kind})
        before = kv.bytes_sent
        kv.push(0, value)
        sent.append(kv.bytes_sent - before)
    assert sent[0] == pytest.approx(8 * value.size * (1 - 1 / kv.num_workers), rel=0.001)
    assert sent[1] == pytest.approx(sent[0] / 32, rel=0.001)


def check_averaging_matches_one_process(kv):
    def train(start, examples, wrapped):
        table, bias = nd.array(start), nd.array(start[0])
        table.attach_grad(stype="row_sparse")
        bias.attach_grad()
        optimizer = wrapped(optim.Adam([table], lr=0.1, max_grad_norm=0.5))
        optimizer.add_param_group({"params": [bias], "lr": 0.05})
        for step in range(3):
            ids = np.random.default_rng(step).integers(TABLE[0], size=(size, 4))[examples]
            with mx.autograd.record():
                rows = nd.Embedding(nd.array(ids), table, *TABLE, sparse_grad=True)
                loss = nd.square(rows + bias - nd.array(draw(step, size, 4, 5)[examples])).mean()
            loss.backward()
            optimizer.step()
        return table, bias

    size = kv.num_workers
    ours = train(draw(kv.rank, *TABLE), kv.rank, lambda each: mx.kv.DataParallel(each, kv))
    for found, expected in zip(ours, train(draw(0, *TABLE), ..., lambda each: each), strict=True):
        close(found, expected.asnumpy())


def check_a_module_matches_one_process(kv):
    def fit(data, labels, seed, kvstore):
        mx.random.seed(seed)
        layer = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, name="layer")
        module = mx.mod.Module(mx.sym.LinearRegressionOutput(layer, name="softmax"))
        batches, options = mx.io.NDArrayIter(data, labels, len(data)), {"learning_rate": 0.1}
        for force_init in (False, True):
            steps = {"num_epoch": 2, "optimizer_params": options, "force_init": force_init}
            module.fit(batches, eval_metric="mse", kvstore=kvstore, **steps)
        return module.get_params()[0]

    data, labels, own = draw(0, 7, 3), draw(1, 7, 1), slice(kv.rank, None, kv.num_workers)
    found = fit(data[own], labels[own], kv.rank, kv.type)
    for name, expected in fit(data, labels, 0, None).items():
        close(found[name], expected.asnumpy())


def check_signum_votes_on_each_ranks_momentum(kv):
    size, rank = kv.num_workers, kv.rank
    for decoupled, lazy in ((False, False), (True, True)):
        weight, expected, momenta = nd.array(draw(9, *TABLE)), draw(9, *TABLE), 0
        options = {"weight_decay": 0.5, "decoupled_weight_decay": decoupled, "maximize": lazy}
        optimizer = mx.kv.DataParallel(optim.Signum([weight], 0.1, 0.8, **options), kv, by="vote")
        for step in range(4):
            grads = draw(step, size, *TABLE)
            weight.grad = (
                sparse(grads[rank], rows_of(rank, step)) if lazy else nd.array(grads[rank])
            )
            optimizer.step()
            voting = listed(size, step) if lazy else True
            pushes = (-grads if lazy else grads) + (not decoupled) * 0.5 * expected
            momenta = np.where(voting, 0.8 * momenta + 0.2 * pushes, momenta)
            signs = majority(momenta, step, voting)
            expected = expected - 0.1 * (signs + decoupled * 0.5 * expected * abs(signs))
        close(weight, expected)
        assert optimizer.param_groups[0]["momentum"] == 0.8


def check_a_minority_cannot_reverse_the_vote(kv):
    for liars, expected in (((kv.num_workers - 1) // 2, 0.7), (kv.num_workers // 2 + 1, 1.3)):
        weight = nd.ones((3,), dtype="float16")
        optimizer = mx.kv.DataParallel(optim.SignSGD([weight], lr=0.1), kv, by="vote")
        for _ in range(3):
            weight.grad = weight * (-1000 if kv.rank < liars else 1)
            optimizer.step()
        close(weight, expected, rtol=1e-3)


def new_table(kv, make, dtype="float32", shape=TABLE):
    return mx.kv.ShardedTable(kv, shape, make, init=lambda ids: draw(3, *shape)[ids], dtype=dtype)


def train_table(table, steps, kv):
    """Twelve examples a step, split over the ranks."""
    for step in steps:
        share = slice(kv.rank, None, kv.num_workers)
        ids = nd.array(np.random.default_rng(step).integers(TABLE[0], size=12)[share])
        rows = table.lookup(ids)
        with mx.autograd.record():
            loss = nd.square(rows - nd.array(draw(step, 12, 5)[share], dtype=rows.dtype)).mean()
        loss.backward()
        table.update(ids, rows.grad)


def unsharded(make, steps):
    weight = nd.array(draw(3, *TABLE))
    optimizer = make([weight])
    for step in steps:
        ids = np.random.default_rng(step).integers(TABLE[0], size=12)
        slices = 2 * (weight.asnumpy()[ids] - draw(step, 12, 5)) / 60
        weight.grad = nd.sparse.row_sparse_array((slices, ids), shape=TABLE)
        optimizer.step()
    return weight.asnumpy()


def whole(table):
    return table.lookup(nd.arange(table.shape[0]))


MAKERS = {
    "adam": lambda params: optim.SparseAdam(params, lr=0.1),
    "adagrad": lambda params: optim.RowWiseAdagrad(params, lr=0.1),
}


def check_a_sharded_table_matches_one_process(kv):
    for make in MAKERS.values():
        table = new_table(kv, make)
        assert len(table.shard) <= -(-TABLE[0] // kv.num_workers)
        train_table(table, range(3), kv)
        close(whole(table), unsharded(make, range(3)))
        states = table.optimizer.state[table.shard]
        assert {len(states[name]) for name in states if name != "step"} == {len(table.shard)}
    tiny = new_table(kv, MAKERS["adam"], shape=(1, 2))  # Only rank 0 has a row, or asks for one.
    ids = nd.zeros((int(kv.rank == 0), 2))
    tiny.update(ids, nd.ones(tiny.lookup(ids).shape))
    close(whole(tiny), draw(3, 1, 2) - 0.1)


def check_a_step_sends_only_the_rows_it_touches(kv):
    sent = []
    for rows in (100, 100_000):
        table = mx.kv.ShardedTable(kv, (rows, 8), MAKERS["adagrad"])
        ids, before = nd.array([*range(12)] * 50), kv.bytes_sent
        table.update(ids, table.lookup(ids))
        sent.append(kv.bytes_sent - before)
    # Each of 12 rows travels at most once each way, with its id.
    assert sent[0] == sent[1] < 2 * 12 * (32 + 8) + 100


def check_disagreements_raise_on_every_rank(kv):
    last, ones = kv.rank == kv.num_workers - 1, nd.ones((2,))
    kv.init(["a", "b"], [ones, ones])
    table, twin = new_table(kv, MAKERS["adam"]), new_table(kv, MAKERS["adam"])
    weight = nd.ones((2,))
    optimizer = mx.kv.DataParallel(optim.SGD([weight], lr=1), kv)
    weight.grad = None if last else ones
    failing = [
        (r"float32\[3\]", lambda: kv.push("a", nd.ones((2 + last,)))),
        ("'z' has not been given", lambda: kv.push("z" if last else "a", ones)),
        ("row 11.* outside", lambda: table.lookup(nd.array([11 * last]))),
    ]
    differing = [
        ("key 'a'.*key 'b'", lambda: kv.push("b" if last else "a", ones)),
        (r"\[2\].*\[3\]", lambda: kv.init("c", nd.ones((2 + last,)))),
        ("float32.*float64", lambda: kv.init("c", ones.astype("float64") if last else ones)),
        ("default.*row_sparse", lambda: kv.push("a", ones.tostype("row_sparse") if last else ones)),
        ("push.*barrier", lambda: kv.barrier() if last else kv.push("a", ones)),
        ("number.*number", lambda: whole(twin if last else table)),
        ("gradient of parameter 0.*nothing more", optimizer.step),
    ]
    for message, call in failing + differing * (kv.num_workers > 1):
        with pytest.raises(mx.OpregError, match=message):
            call()
    kv.pushpull("a", ones)
    close(ones, kv.num_workers)
    close(weight, 1)


def checkpoint_parts(kv):
    parts = {name: new_table(kv, make) for name, make in MAKERS.items()}
    parts["narrow"] = new_table(kv, MAKERS["adam"], "bfloat16", (2, 3))
    params = [("bias", nd.zeros((6,))), ("scale", nd.ones(()))]
    return {**parts, "dense": mx.kv.DataParallel(optim.Signum(params, lr=0.1), kv, by="vote")}


def train_parts(parts, steps, kv):
    for name in MAKERS:
        train_table(parts[name], steps, kv)
    params = parts["dense"].param_groups[0]["params"]
    for step in steps:
        parts["narrow"].update(nd.array([1]), nd.ones((1, 3), dtype="bfloat16"))
        for param in params:
            param.grad = nd.array(draw([step, kv.rank], *param.shape))
        parts["dense"].step()
    tables = [whole(parts[name]) for name in (*MAKERS, "narrow")]
    return [array.asnumpy().astype("float32") for array in (*tables, *params)]


def checkpoints_resume(kv, folder, older=None):
    """Bit for bit on the same ranks, and to rounding from a job of another size."""
    parts, resumed = checkpoint_parts(kv), checkpoint_parts(kv)
    mx.kv.save_checkpoint(folder, parts)
    train_parts(parts, range(2), kv)
    mx.kv.save_checkpoint(folder, parts, {"step": 2})
    assert len(list(Path(folder).iterdir())) == 2
    expected = train_parts(parts, range(2, 5), kv)

    if kv.rank == kv.num_workers - 1:
        parts["adam"].optimizer.save = Path.read_bytes  # fails, as the file is not there yet
    with pytest.raises((OSError, mx.OpregError), match="No such file"):
        mx.kv.save_checkpoint(folder, parts, {"step": 5})
    kv.barrier()
    assert len(list(Path(folder).iterdir())) == 2

    misfit = {"adam": resumed["adam"], "adagrad": new_table(kv, MAKERS["adagrad"], shape=(12, 5))}
    with pytest.raises(mx.OpregError, match="'adagrad'.*12 rows"):
        mx.kv.load_checkpoint(folder, misfit)
    close(whole(resumed["adam"]), draw(3, *TABLE))

    assert mx.kv.load_checkpoint(folder, resumed) == {"step": 2}
    np.testing.assert_equal(train_parts(resumed, range(2, 5), kv), expected)
    if older:
        assert mx.kv.load_checkpoint(older, resumed) == {"step": 2}
        # The vote depends on the number of voters, so only the tables can be compared.
        for found, wanted in zip(train_parts(resumed, range(2, 5), kv), expected[:3], strict=False):
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


def a_step_that_failed_on_one_rank_is_not_saved(kv, folder):
    def fail():
        raise MemoryError

    weight, ids = nd.zeros(2), nd.array([0, 1], dtype="int64")
    dense = mx.kv.DataParallel(optim.SGD([weight], lr=1), kv)
    cases = [(dense, lambda: (setattr(weight, "grad", nd.ones(2)), dense.step()))]
    for rows in (None, 4):
        table = mx.kv.ShardedTable(kv, (rows, 2), optim.Adam)
        cases.append((table, functools.partial(table.update, ids, nd.ones((2, 2)))))
    for part, step in cases:
        step()
        save = functools.partial(mx.kv.save_checkpoint, folder, {"part": part})
        save(1)
        if kv.rank == 1:
            part.optimizer.step = fail
        with contextlib.suppress(MemoryError, mx.OpregError):
            step()
        vars(part.optimizer).pop("step", None)
        for call in (save, step):
            with pytest.raises(mx.OpregError, match="taken 2 steps.*taken 1 steps; load a check"):
                call()
        assert mx.kv.load_checkpoint(folder, {"part": part}) == 1
        step()


def check_ranks_must_have_the_same_options(kv):
    if kv.num_workers == 1:
        return
    weight = nd.zeros(2)
    weight.grad = nd.ones(2)
    with pytest.raises(ValueError, match=r"rank 0 has lr=1.0 in group 0, but rank 1 has lr=2.0"):
        mx.kv.DataParallel(optim.SGD([weight], lr=1 + kv.rank), kv)
    rate = np.float32(1) if kv.rank else 1
    optimizer = mx.kv.DataParallel(optim.SGD([weight], lr=rate, seed=kv.rank), kv)
    optimizer.step()
    optimizer.param_groups[0]["momentum"] = 0.5 * bool(kv.rank)
    with pytest.raises(ValueError, match=r"rank 1 has momentum=0.5"):
        optimizer.step()
    close(weight, -1)
    table = mx.kv.ShardedTable(kv, TABLE, lambda params: optim.SGD(params, lr=1 + kv.rank))
    with pytest.raises(ValueError, match=r"rank 1 has lr=2.0"):
        table.update(nd.zeros(1), nd.ones((1, TABLE[1])))


def check_local_rank(kv):
    assert kv.local_rank == kv.rank  # All are on one machine.


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]

if __name__ == "__main__":
    for check in CHECKS:
        check(mx.kv.create("dist_sync"))
    store = mx.kv.create("auto")
    checkpoints_resume(store, *sys.argv[1:])
    if store.num_workers > 1:
        a_step_that_failed_on_one_rank_is_not_saved(store, f"{sys.argv[1]}-torn")
    if hasattr(os, "posix_fallocate"):
        keyed.run_all(store, *sys.argv[1:])
    store.barrier()
    if store.rank == 0:
        print(f"{store.num_workers} ranks passed")
