"""On MXNet's and Caffe2's fronts, Ctrl-C at any moment leaves a step whole or absent.

Each front gives a step that lowers some weights by 1, and a way to read them and its count.
"""

import itertools

import numpy as np
import pytest

import opreg as mx
from opreg import nd, sym
from opreg.storage import RowSparse
from tests.trust.histories.history import interrupted


def by_updater():
    optimizer, weights = mx.optimizer.SGD(learning_rate=1), [nd.zeros(1), nd.zeros(1)]
    weights[1] = weights[1].tostype("row_sparse")
    grads = [nd.ones(1), nd.ones(1).tostype("row_sparse")]
    updater = mx.optimizer.get_updater(optimizer)
    return lambda: updater([0, 1], grads, weights), lambda: (weights, optimizer.num_update)


def by_store():
    store, optimizer, outs = mx.kv.create(), mx.optimizer.SGD(learning_rate=1), [*nd.zeros((2, 1))]
    store.init([0, 1], outs)
    store.set_optimizer(optimizer)
    grads = [[nd.ones(1)], [nd.ones(1)]]
    return lambda: store.pushpull([0, 1], grads, outs), lambda: (outs, optimizer.num_update)


def by_vote():
    weights = [nd.zeros(1), nd.zeros(1)]
    optimizer = mx.kv.DataParallel(nd.optim.Signum(weights, lr=1), by="vote")

    def step():
        for weight in weights:
            weight.grad = nd.ones(1)
        optimizer.step()

    return step, lambda: (weights, optimizer.state[weights[0]]["step"])


def by_sharded_table():
    table = mx.kv.ShardedTable(mx.kv.create(), (1, 1), lambda params: nd.optim.SGD(params, lr=1))
    ids, grad, state = nd.zeros(1), nd.ones((1, 1)), table.optimizer.state
    return lambda: table.update(ids, grad), lambda: ([table.shard], state[table.shard]["step"])


def sparse_module(weight):
    table = sym.var("w", shape=weight.shape, stype="row_sparse")
    rows = sym.Embedding(sym.var("data"), table, *weight.shape, sparse_grad=True)
    module = mx.mod.Module(sym.MakeLoss(rows), label_names=None)
    module.bind([("data", (1,))])
    module.init_params(arg_params={"w": weight})
    module.init_optimizer(mx.kv.create(), optimizer := mx.optimizer.SGD(learning_rate=1))

    def step(row=0):
        batch = mx.io.DataBatch([nd.array([row])])
        module.prepare(batch, lambda batch: {"w": batch.data[0]})
        module.forward_backward(batch)
        module.update()

    return module, optimizer, step


def by_module():
    module, optimizer, step = sparse_module(nd.array([[0], [7]]).tostype("row_sparse"))

    def read():
        weight = module.get_params()[0]["w"].tostype("default")
        assert weight[1] == 7
        return [weight[0]], optimizer.num_update

    return step, read


def by_net():
    net, init, space = sym.Net(), sym.Net(), sym.Workspace()
    optimizer = sym.optim.SgdOptimizer(1)
    optimizer(net, init, "a", "g")
    optimizer(net, init, "b", sym.optim.GradientSlice("ids", "g"))
    space.update(a=nd.zeros(1), b=nd.zeros(1), g=nd.ones(1), ids=np.array([0]))
    space.run(init)
    count = space["optimizer_iteration"]
    return lambda: space.run(net), lambda: ([space["a"], space["b"]], count.asscalar())


@pytest.mark.parametrize(
    "front", [by_updater, by_store, by_vote, by_sharded_table, by_module, by_net]
)
def test_weights_and_counts_never_part(front):
    step, read = front()
    step()
    for moment in itertools.count(step=11):
        stopped = interrupted(step, moment)
        weights, count = read()
        assert {each.asnumpy().item() for each in weights} == {-int(count)}
        if not stopped:
            break
    assert moment > 11


def test_a_modules_step_that_adds_rows_does_not_sort_the_stored_ones(monkeypatch):
    stored = np.arange(0, 2000, 2)
    weight = nd.sparse.row_sparse_array((np.ones((1000, 1), "float32"), stored), shape=(2000, 1))
    module, _, step = sparse_module(weight)
    step(1)
    sizes, sort = [], RowSparse._sorted

    def counted(storage):
        values, rows = sort(storage)
        sizes.append(rows.spec.size)
        return values, rows

    monkeypatch.setattr(RowSparse, "_sorted", counted)
    step(3)
    assert max(sizes) == 1
    assert module.get_params()[0]["w"].indices.size == 1002
