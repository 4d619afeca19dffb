"""The store within one process, which needs no MPI, and what it refuses."""

import concurrent.futures
import json

import numpy as np
import pytest

import opreg as mx
from tests.nd.kvstore import checks, keyed, stored
from tests.needs import needs_table_files
from tests.paths import ROOT

nd = mx.nd
STORED = ROOT / "tests" / "stored" / "sharded"


@pytest.mark.parametrize("check", checks.CHECKS)
def test_what_holds_on_many_ranks_holds_locally(check):
    check(mx.kv.create("local"))


@pytest.mark.parametrize("check", keyed.CHECKS)
def test_so_does_what_holds_of_keyed_tables(check, tmp_path):
    needs_table_files()
    check(mx.kv.create("local"), tmp_path, None)


def test_without_a_launcher_auto_is_local():
    kv = mx.kv.create("auto")
    assert (kv.type, kv.rank, kv.num_workers) == ("local", 0, 1)


def test_a_repeated_key_is_summed_and_an_updater_sees_the_sum():
    kv, out = mx.kv.create(), nd.zeros((2,))
    kv.init(3, nd.ones((2,)))
    kv._set_updater(lambda key, total, stored: (stored + key * total).copyto(stored))
    kv.push([3, 3], [nd.ones((2,)), nd.array([[0, 5]])[0].tostype("row_sparse")])
    kv.pull(3, out)
    assert out.asnumpy().tolist() == [4, 19]


@pytest.mark.parametrize(
    ("keys", "last", "message"),
    [
        ([0, "c"], np.ones(2, "float32"), "has not been given to init"),
        ([0.0, "b"], np.ones(2, "float32"), "a key is an int or a str"),
        ([0, "b"], np.ones(3, "float32"), "does not go with"),
        ([0, "b"], np.ones(2, "float64"), "does not go with"),
    ],
)
def test_a_bad_push_amid_good_ones_changes_nothing(keys, last, message):
    kv, grads, outs = mx.kv.create(), [nd.ones(2), nd.ones(2)], [nd.ones(2), nd.ones(2)]
    kv.init([0, "b"], [nd.zeros(2), nd.zeros(2)])
    kv.set_optimizer(optimizer := mx.optimizer.SGD(learning_rate=1, rescale_grad=2))
    for _ in range(4):
        kv.push([0, "b"], grads)
        with pytest.raises(mx.OpregError, match=message):
            kv.push(keys, [grads[0], nd.array(last, dtype=last.dtype)])
    kv.pull([0, "b"], outs)
    assert [each.asnumpy().tolist() for each in outs + grads] == [[-8, -8]] * 2 + [[1, 1]] * 2
    assert optimizer.num_update == 4


def test_an_optimizer_that_writes_its_gradient_gets_a_copy():
    class Careless(mx.optimizer.SGD):
        def update(self, index, weight, grad, state):
            grad *= 2
            super().update(index, weight, grad, state)

    kv, grads, out = mx.kv.create(), [nd.ones(2), nd.ones(2)], nd.ones(2)
    kv.init([0, 1], [nd.zeros(2), nd.zeros(2)])
    kv.set_optimizer(Careless(learning_rate=1))
    for _ in range(3):
        kv.push([0, 1], grads)
    kv.pull(1, out)
    assert [each.asnumpy().tolist() for each in (out, *grads)] == [[-6, -6], [1, 1], [1, 1]]


def test_pull_fills_a_sparse_out_unless_told_to_ignore_it():
    kv, out = mx.kv.create(), nd.sparse.zeros("row_sparse", (2, 1))
    kv.init(0, nd.ones((2, 1)))
    kv.pull(0, out, ignore_sparse=True)
    assert not out.asnumpy().any()
    kv.pull(0, out)
    assert out.asnumpy().all()
    kv.row_sparse_pull(0, [out], row_ids=[nd.array([1, 1])])
    assert out.asnumpy().tolist() == [[0], [1]]


def test_zeros_do_not_drift_under_the_vote():
    weight = nd.zeros((3,))
    optimizer = mx.kv.DataParallel(nd.optim.SignSGD([weight], lr=1), by="vote")
    for _ in range(4):
        weight.grad = nd.array([0, np.nan, 1])
        optimizer.step()
    assert weight.asnumpy().tolist() == [0, 0, -4]


def voter(by="vote"):
    weight = nd.zeros(1)
    return weight, mx.kv.DataParallel(nd.optim.Signum([weight], lr=1), by=by)


def vote_on(weight, optimizer, gradient):
    weight.grad = nd.array([gradient])
    optimizer.step()
    return weight.asscalar()


def test_a_vote_resumes_with_its_momenta_or_not_at_all(tmp_path):
    weight, first = voter()
    vote_on(weight, first, 10)
    for save in (first.state_dict, lambda: first.save(tmp_path / "state")):
        with pytest.raises(mx.OpregError, match="save_checkpoint"):
            save()
    other, second = voter()
    second.load_state_dict(first.optimizer.state_dict())
    with pytest.raises(mx.OpregError, match="load_checkpoint"):
        vote_on(other, second, -1)
    mx.kv.save_checkpoint(tmp_path, {"dense": first})
    with pytest.raises(mx.OpregError, match='by="vote"'):
        mx.kv.load_checkpoint(tmp_path, {"dense": voter("mean")[1]})
    mx.kv.load_checkpoint(tmp_path, {"dense": second})
    assert vote_on(other, second, -1) == vote_on(weight, first, -1) == -2


def test_a_vote_whose_step_fails_leaves_the_momentum(monkeypatch):
    weight, optimizer = voter()
    vote_on(weight, optimizer, 1)
    with monkeypatch.context() as patch:
        patch.setattr(optimizer.optimizer, "step", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            vote_on(weight, optimizer, -100)
    assert vote_on(weight, optimizer, 1) == -2


def test_fewer_voters_go_on_from_the_mean_of_the_momenta():
    parts = stored.parts(mx.kv.create())
    mx.kv.load_checkpoint(STORED, parts)
    (bias,) = parts["dense"].param_groups[0]["params"]
    bias.grad = nd.array([-0.8, -1, 0])  # Each of three ranks had a gradient of 1.
    parts["dense"].step()
    assert bias.asnumpy().tolist() == [-2, 0, -2]


def test_the_stores_vote_keeps_its_turn_through_a_resume(tmp_path):
    stores, zero = [mx.kv.create(), mx.kv.create()], nd.zeros(1)
    for kv in stores:
        kv.init("w", zero)
        kv.set_optimizer(mx.optimizer.SGD(learning_rate=1))
        kv.set_gradient_compression({"type": "majority_vote"})
    stores[0].push("w", zero)  # A zero counts as +1, and the next one as -1.
    stores[0].save_optimizer_states(tmp_path / "states")
    stores[1].load_optimizer_states(tmp_path / "states")
    stores[1].pushpull("w", zero)
    assert zero.asscalar() == 1


def test_savers_to_one_folder_take_turns(tmp_path):
    def save(number):
        for _ in range(10):
            parts = {"table": table_of(mx.kv.create())}
            mx.kv.save_checkpoint(tmp_path, parts, number)
            assert mx.kv.load_checkpoint(tmp_path, parts) in range(3)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(save, range(3)))
    assert json.loads((tmp_path / "checkpoint.json").read_text())["version"] == 2


def test_a_module_follows_the_vote_of_its_store():
    kv = mx.kv.create()
    kv.set_gradient_compression({"type": "majority_vote"})
    layer = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, no_bias=True, name="layer")
    module = mx.mod.Module(mx.sym.LinearRegressionOutput(layer, name="softmax"))
    batches = mx.io.NDArrayIter(np.array([[3.0, -7.0]], "float32"), np.array([[5.0]], "float32"))
    options = {"optimizer_params": {"learning_rate": 1}, "initializer": "zeros", "num_epoch": 1}
    module.fit(batches, eval_metric="mse", kvstore=kv, **options)
    assert module.get_params()[0]["layer_weight"].asnumpy().tolist() == [[1, -1]]


def test_the_stores_optimizer_resumes(tmp_path):
    stores, out = [mx.kv.create(), mx.kv.create()], nd.zeros((1,))
    for kv in stores:
        kv.init("w", out)
        kv.set_optimizer(mx.optimizer.SGD(learning_rate=1, momentum=0.5))
    stores[0].push("w", nd.ones((1,)))
    stores[0].save_optimizer_states(tmp_path / "states")
    stores[1].load_optimizer_states(tmp_path / "states")
    stores[1].pushpull("w", nd.ones((1,)), out)
    assert out.asnumpy() == -1.5


def sgd(params, **options):
    return nd.optim.SGD(params, lr=1, momentum=0.9, **options)


def table_of(kv, make=sgd, **options):
    return mx.kv.ShardedTable(kv, (4, 2), make, **options)


def clipped(params):
    return sgd(params, max_grad_norm=1)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("dist_sync", lambda kv: mx.kv.create("dist_async")),
        ("only one first value", lambda kv: kv.init("weight", nd.ones((2,)))),
        ("did you mean 'weight'", lambda kv: kv.pull("wieght", nd.ones((2,)))),
        ("an int or a str", lambda kv: kv.init(1.5, nd.ones((2,)))),
        ("2 keys", lambda kv: kv.init([1, 2], nd.ones((2,)))),
        ("NDArray", lambda kv: kv.push("weight", [1, 2])),
        ("dense or row_sparse", lambda kv: kv.init(1, nd.ones((2, 2)).tostype("csr"))),
        ("row_sparse outs", lambda kv: kv.row_sparse_pull("weight", nd.ones((2,)), 0, nd.ones(1))),
        ("majority_vote", lambda kv: kv.set_gradient_compression({"type": "2bit"})),
        ("set_optimizer", lambda kv: kv.save_optimizer_states("unwritten")),
        ("nd.optim", lambda kv: mx.kv.DataParallel(mx.optimizer.SGD(), kv)),
        ("only signs", lambda kv: mx.kv.DataParallel(clipped([nd.ones(1)]), by="vote").step()),
        ("own rows", lambda kv: table_of(kv, clipped).update(nd.ones(1), nd.ones((1, 2)))),
        ("shape|dimension", lambda kv: mx.kv.ShardedTable(kv, (), sgd)),
        ("no other", lambda kv: table_of(kv, lambda params: sgd([nd.ones(1)]))),
        ("init gave", lambda kv: table_of(kv, init=lambda ids: ids * 1.0)),
        ("either init or seed", lambda kv: table_of(kv, init=abs, seed=1)),
        (
            "over all rows",
            lambda kv: table_of(kv, nd.optim.LAMB).update(nd.ones(1), nd.ones((1, 2))),
        ),
        (
            "over all rows",
            lambda kv: table_of(kv, nd.optim.Prodigy).update(nd.ones(0), nd.ones((0, 2))),
        ),
        ("capacity is for a keyed", lambda kv: table_of(kv, capacity=1)),
        ("must be a matrix", lambda kv: mx.kv.ShardedTable(kv, (None, 2, 2), sgd)),
        ("integers", lambda kv: mx.kv.ShardedTable(kv, (None, 2), sgd).lookup(nd.ones(1))),
        ("lookup", lambda kv: table_of(kv).update(nd.ones(1), nd.ones((2, 2)))),
        ("ShardedTables", lambda kv: mx.kv.save_checkpoint("unwritten", {"a": nd.ones(1)})),
        ("JSON", lambda kv: mx.kv.save_checkpoint("unwritten", {"a": table_of(kv)}, object())),
    ],
)
def test_bad_calls_are_refused(message, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kv = mx.kv.create()
    kv.init("weight", nd.ones((2,)))
    with pytest.raises(mx.OpregError, match=message):
        call(kv)
    assert not list(tmp_path.iterdir())


def test_a_stored_checkpoint_of_three_ranks_still_loads():
    """`mpiexec -n 3 python stored.py FOLDER` wrote it."""
    parts = stored.parts(mx.kv.create())
    assert mx.kv.load_checkpoint(STORED, parts) == {"step": 1}
    stored.step(parts)
    # With a gradient of 1 twice and a momentum of 0.5, SGD has gone 1 + 1.5.
    checks.close(parts["table"].shard, np.arange(10).reshape(5, 2) - 2.5)
    checks.close(parts["dense"].param_groups[0]["params"][0], -2)


def test_a_stored_checkpoint_of_keyed_tables_still_loads(tmp_path):
    """`mpiexec -n 3 python stored.py FOLDER WORKING_FOLDER` wrote it."""
    needs_table_files()
    loaded, trained = (stored.keyed_parts(mx.kv.create(), tmp_path / name) for name in "ab")
    assert mx.kv.load_checkpoint(STORED.with_name("sharded_keyed"), loaded) == {"step": 2}
    stored.keyed_steps(loaded, stored.BATCHES[2:])
    stored.keyed_steps(trained, stored.BATCHES)
    for name, table in loaded.items():
        ids = nd.array(range(6), dtype="int64")
        checks.close(table.lookup(ids), trained[name].lookup(ids).asnumpy())


def test_fewer_ranks_with_less_capacity_keep_the_latest_ids():
    table = mx.kv.ShardedTable(mx.kv.create(), (None, 2), nd.optim.AdamW, capacity=3)
    mx.kv.load_checkpoint(STORED.with_name("sharded_keyed"), {"keyed": table})
    assert sorted(table.shard.ids.asnumpy()) == stored.BATCHES[1]


def edit_manifest(folder, **fields):
    path = folder / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def cut(path):
    path.write_bytes(path.read_bytes()[:-5])


@pytest.mark.parametrize(
    ("message", "damage"),
    [
        ("checkpoint.json", lambda folder: (folder / "checkpoint.json").unlink()),
        ("version", lambda folder: edit_manifest(folder, version=3)),
        ("lacks", lambda folder: edit_manifest(folder, shards="..")),
        ("not among", lambda folder: edit_manifest(folder, parts=["other"])),
        ("no share", lambda folder: edit_manifest(folder, ranks=2)),
        ("truncated", lambda folder: cut(next(folder.glob("*/0.optimizer.0.*")))),
    ],
)
def test_a_damaged_checkpoint_changes_nothing(message, damage, tmp_path):
    saved, fresh = table_of(mx.kv.create()), table_of(mx.kv.create())
    saved.update(nd.array([1]), nd.ones((1, 2)))
    mx.kv.save_checkpoint(tmp_path, {"table": saved})
    damage(tmp_path)
    with pytest.raises(mx.OpregError, match=message):
        mx.kv.load_checkpoint(tmp_path, {"table": fresh})
    assert not fresh.shard.asnumpy().any()
    assert not fresh.optimizer.state


def test_after_a_load_that_fails_midway_no_part_goes_on(tmp_path, monkeypatch):
    def broken(*_):
        raise OSError(5, "I/O error")

    parts, gradient = {name: table_of(mx.kv.create()) for name in "abc"}, nd.ones((1, 2))
    parts["b"].update(nd.array([1]), gradient)
    mx.kv.save_checkpoint(tmp_path, parts)
    with monkeypatch.context() as patch:
        patch.setattr(nd.optim.checkpoint, "read_for", broken)
        with pytest.raises(OSError, match="I/O error"):
            mx.kv.load_checkpoint(tmp_path, parts)
    for part in parts.values():
        with pytest.raises(mx.OpregError, match="failed halfway"):
            part.update(nd.array([1]), gradient)
    with pytest.raises(mx.OpregError, match="failed halfway"):
        mx.kv.save_checkpoint(tmp_path, parts)
    mx.kv.load_checkpoint(tmp_path, parts)
    parts["a"].update(nd.array([1]), gradient)
    checks.close(parts["a"].shard, parts["b"].shard.asnumpy())
