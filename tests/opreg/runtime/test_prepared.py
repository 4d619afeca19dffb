"""Every front keeps one prepared call, which follows whatever changes between its runs."""

import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nd
import opreg as mx
import sym
from opreg.kernel.llvm import launching
from opreg.runtime.prepared import Prepared
from opreg.storage.overlap import Footprint
from tests.nd.optim.fronts import ARRAYS, DROP_IN, normal, params_of, start, train

COUNT = 12


@pytest.fixture
def counts(monkeypatch):
    """How many calls have been prepared, and how many lists of launches have run."""
    found, prepare, run = {"prepared": 0, "batches": 0}, Prepared.__init__, launching.run_tasks

    def counted(name, function):
        def call(*args, **keywords):
            found[name] += 1
            return function(*args, **keywords)

        return call

    monkeypatch.setattr(Prepared, "__init__", counted("prepared", prepare))
    monkeypatch.setattr(launching, "run_tasks", counted("batches", run))
    return found


def by_optimizer(weights):
    optimizer = nd.optim.SGD(weights, lr=1, momentum=0.5)

    def step(grads, lr):
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad * lr  # The others' momentum includes the rate.
        optimizer.step()

    return step


def by_updater(weights):
    updater = mx.optimizer.get_updater(mx.optimizer.SGD(momentum=0.5))

    def step(grads, lr):
        updater.optimizer.set_learning_rate(lr)
        updater(list(range(COUNT)), grads, weights)

    return step


def by_kvstore(weights):
    store, optimizer, keys = mx.kv.create(), mx.optimizer.SGD(momentum=0.5), list(range(COUNT))
    store.init(keys, weights)
    store.set_optimizer(optimizer)

    def step(grads, lr):
        optimizer.set_learning_rate(lr)
        store.pushpull(keys, grads, weights)

    return step


def by_multi_op(weights):
    moms, rates = [nd.zeros_like(weight) for weight in weights], [0.0] * COUNT

    def step(grads, lr):
        rates[:] = [lr] * COUNT  # the same list each time
        arrays = [each for group in zip(weights, grads, moms, strict=True) for each in group]
        nd.multi_sgd_mom_update(*arrays, lrs=rates, wds=[0] * COUNT, momentum=0.5, out=weights)

    return step


def by_graph(weights):
    names = [sym.var(f"w{at}") for at in range(COUNT)]
    updates = [
        sym.sgd_mom_update(w, sym.var(f"g{at}"), lr=sym.var("lr"), momentum=0.5, out=w)
        for at, w in enumerate(names)
    ]
    graph = sym.Group(updates)
    arrays = {name: nd.zeros(5) for name in graph.list_inputs()} | {"lr": nd.zeros(1)}
    executor = graph.bind(mx.cpu(), arrays | {f"w{at}": w for at, w in enumerate(weights)})
    return lambda grads, lr: executor.forward(
        lr=[lr], **{f"g{at}": g for at, g in enumerate(grads)}
    )


def by_net(weights):
    net, space = sym.Net(), sym.Workspace()
    for at, weight in enumerate(weights):
        space[f"w{at}"], space[f"m{at}"] = weight, nd.zeros(5)
        net.sgd_mom_update(
            [f"w{at}", f"g{at}", f"m{at}"], f"w{at}", lr=sym.Blob("lr"), momentum=0.5
        )

    def step(grads, lr):
        space.update({f"g{at}": g.asnumpy() for at, g in enumerate(grads)}, lr=np.array([lr]))
        space.run(net)

    return step


@pytest.mark.parametrize(
    "front", [by_optimizer, by_updater, by_kvstore, by_multi_op, by_graph, by_net]
)
def test_many_weights_are_one_native_call_with_new_gradients_and_rates(front, counts):
    expected, mom = normal(0, COUNT, 5), 0
    weights = [nd.array(row) for row in expected]
    step = front(weights)
    for number in range(7):
        if number == 3:
            counts.update(prepared=0, batches=0)
        grads, lr = normal(number + 1, COUNT, 5), 0.5 / (number + 1)
        step([nd.array(row) for row in grads], lr)
        mom = 0.5 * mom - lr * grads
        expected += mom
    assert counts == {"prepared": 0, "batches": 4}
    assert_allclose([weight.asnumpy() for weight in weights], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["Adam", "LAMB", "GroupAdaGrad", "SGD"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_list_gives_what_its_weights_do_one_by_one(name, dtype):
    def run(at_once):
        schedule = mx.lr_scheduler.FactorScheduler(1, 0.9, base_lr=0.01)
        names = {0: "a_weight", 1: "a_bias", 2: "b_weight"}
        options = {"lr_scheduler": schedule, "param_idx2name": names, "multi_precision": True}
        optimizer = mx.optimizer.create(
            name, learning_rate=0.01, wd=0.1 * (name != "GroupAdaGrad"), **options
        )
        optimizer.set_lr_mult({"b_weight": 2})
        updater = mx.optimizer.get_updater(optimizer)
        weights = [nd.array(normal(at, 3, 2), dtype=dtype) for at in range(3)]
        for step, keys in enumerate([[0, 1, 2]] * 5 + [[1, 2], [0, 1, 2], [2, 1, 0], [2, 2]] * 2):
            grads = [nd.array(normal([step, key], 3, 2), dtype=dtype) for key in keys]
            columns = keys, grads, [weights[key] for key in keys]
            for arguments in [columns] if at_once else zip(*columns, strict=True):
                updater(*arguments)
        return [weight.asnumpy() for weight in weights]

    assert_array_equal(run(True), run(False))


@pytest.mark.parametrize("front", [ARRAYS, DROP_IN], ids=["arrays", "drop-in"])
def test_new_sparse_gradients_need_no_preparing(front, counts):
    optimizer = front.optim.SGD([table := front.param(np.zeros((9, 2)))], lr=1, max_grad_norm=100)
    for count in range(1, 6):
        front.give(table, np.ones((count, 2)), range(count))
        optimizer.step()
    assert counts["prepared"] == 1
    assert front.read(table)[:, 0].tolist() == [-5, -4, -3, -2, -1, 0, 0, 0, 0]


def test_a_new_gradient_inside_the_weight_is_read_first():
    memory = nd.arange(40_001)
    weight = memory[1:]
    for _ in range(3):
        nd.sgd_update(weight, nd.zeros(40_000), lr=1, out=weight)
    inside, expected = memory[:-1], memory.asnumpy()
    for _ in range(3):
        nd.sgd_update(weight, inside, lr=1, out=weight)
        expected[1:] -= expected[:-1].copy()
        assert_array_equal(memory.asnumpy(), expected)


def test_parameters_that_share_memory_take_both_steps():
    memory = nd.zeros(100_000)
    params = [memory[:70_000], memory[30_000:]]
    optimizer = nd.optim.SGD(params, lr=1)
    for param in params:
        param.grad = nd.ones(70_000)
    optimizer.step()
    assert_array_equal(memory.asnumpy(), np.repeat([-1, -2, -1], [30_000, 40_000, 30_000]))


@pytest.mark.parametrize("front", [ARRAYS, DROP_IN], ids=["arrays", "drop-in"])
def test_an_interrupted_step_is_not_replayed(front, monkeypatch):
    optimizer = start(front, "SGD", [(4, 2), (4, 2)], lr=1)
    train(front, optimizer, range(2))
    first, second = params_of(optimizer)
    for param in (first, second):
        front.give(param, np.ones((1, 2)), [0])
    feed = Prepared.feed

    def interrupted(*args):
        feed(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Prepared, "feed", interrupted)
        optimizer.step()
    before, first.grad = [front.read(first), front.read(second)], None
    optimizer.step()
    assert_array_equal(front.read(first), before[0])
    assert_allclose(front.read(second)[0], before[1][0] - 1, rtol=1e-6)


def test_dropped_results_leave_little_memory_held():
    tracemalloc.start()
    try:
        for size in range(1000, 1006):
            nd.ones((size, 1, 2)) - nd.ones((1, size, 2))
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 24 << 20


SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 6)), max_size=8)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(SPANS, SPANS)
def test_a_footprint_is_a_set_of_bytes(added, asked):
    footprint, held = Footprint(), {at for first, n in added for at in range(first, first + n)}
    for first, length in added:
        footprint.add(first, first + length)
    expected = [not held.isdisjoint(range(first, first + length)) for first, length in asked]
    assert [footprint.touches(first, first + length) for first, length in asked] == expected
    starts, lengths = np.array(asked, "int64").reshape(-1, 2).T
    assert footprint.touching(starts, starts + lengths).tolist() == expected
