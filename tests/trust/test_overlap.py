"""Whatever writes gives the result of reading first, however its arrays share memory."""

import numpy as np
import pytest

import nd
import opreg as mx
import sym
from nd import autograd

ALIASES = {
    "itself": lambda array: array,
    "a view": lambda array: array.reshape(array.shape),
    "by NumPy": lambda array: nd.from_numpy(np.asarray(array)),
}


@pytest.fixture(params=ALIASES.values(), ids=ALIASES)
def alias(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["optimized", "plain"])
def optimize(request):
    return request.param


def listed(*arrays):
    return [array.asnumpy().tolist() for array in arrays]


def test_a_view_of_a_written_variable_stands_for_its_old_value(alias, optimize):
    a, b, w = sym.var("a"), sym.var("b"), nd.array([2, 3])
    new = sym.sgd_update(a, sym.ones_like(a), lr=1, out=a)
    graph = sym.Group([new, b + 0 * new, b])
    bound = graph.bind(None, {"a": w, "b": alias(w)}, optimize=optimize)
    assert listed(*bound.forward()) == [[1, 2], [2, 3], [2, 3]]


def test_so_does_a_view_of_part_of_a_state(optimize):
    w, m, b, flat = sym.var("w"), sym.var("m"), sym.var("b"), nd.array([1, 2, 3])
    new = sym.sgd_mom_update(w, sym.ones_like(w), m, lr=1, momentum=1)
    arrays = {"w": nd.zeros(2), "m": flat[:2], "b": flat[1:]}
    bound = (b + 0 * new).bind(None, arrays, optimize=optimize)
    assert listed(bound.forward()[0], flat) == [[2, 3], [0, 1, 3]]


def test_feeds_and_parameters_may_swap(alias):
    a, b = nd.array([1, 2]), nd.array([10, 20])
    bound = (sym.var("a") - sym.var("b")).bind(None, {"a": a, "b": b})
    assert listed(*bound.forward(a=alias(b), b=alias(a))) == [[9, 18]]
    bound.copy_params_from({"a": alias(b), "b": np.asarray(a)})
    assert listed(a, b) == [[1, 2], [10, 20]]


def test_tied_variables_must_be_fed_alike(alias):
    a = nd.zeros(2)
    bound = (sym.var("a") + sym.var("b")).bind(None, {"a": a, "b": alias(a)})
    assert listed(*bound.forward(a=[1, 2], b=nd.array([1, 2]))) == [[2, 4]]
    with pytest.raises(mx.OpregError, match="share memory, but got different values"):
        bound.forward(a=[5, 6], b=[3, 4])
    assert listed(a) == [[1, 2]]


@pytest.mark.parametrize("borrow", [lambda values: values, nd.from_numpy, nd.from_dlpack])
@pytest.mark.parametrize("source", [np.ones, lambda *args: np.asarray(nd.ones(args[0]))])
def test_the_tape_sees_a_write_through_another_borrower(borrow, source):
    weight, batch = nd.ones(2), source(4, "float32")
    weight.attach_grad()
    with mx.autograd.record():
        loss = nd.elemwise_mul(weight, borrow(batch[2:]))
    nd.negative(batch, out=borrow(batch))
    with pytest.raises(mx.OpregError, match="overwritten in place"):
        loss.backward()


def test_the_tape_sees_a_write_through_an_exported_array(alias):
    weight, batch = nd.ones(2), nd.ones(2)
    weight.attach_grad()
    with mx.autograd.record():
        loss = weight * batch
    alias(batch)[:] = 3
    with pytest.raises(mx.OpregError, match="overwritten in place"):
        loss.backward()


@pytest.mark.parametrize("request_", ["write", "add"])
def test_bound_gradients_may_take_the_place_of_arguments(alias, optimize, request_):
    a, b = nd.array([2, 3]), nd.array([5, 7])
    graph = sym.var("a") * sym.var("b") * sym.var("b")
    bound = graph.bind(None, [a, b], [alias(a), alias(b)], request_, optimize=optimize)
    bound.forward(is_train=True)
    bound.backward(nd.ones(2))
    assert listed(a, b) == ([[25, 49], [20, 42]] if request_ == "write" else [[27, 52], [25, 49]])


def test_bound_gradients_share_memory_only_to_add(alias):
    graph, total = sym.var("a") * sym.var("b"), nd.zeros(2)
    arrays = [nd.array([2, 3]), nd.array([5, 7])], [total, alias(total)]
    with pytest.raises(ValueError, match="gradients of . and . share memory"):
        graph.bind(None, *arrays)
    bound = graph.bind(None, *arrays, "add")
    bound.forward(is_train=True)
    bound.backward(nd.ones(2))
    assert listed(total) == [[7, 10]]


@pytest.mark.parametrize(("request_", "first"), [("write", 3), ("add", 4)])
def test_a_head_gradient_may_be_a_variables_gradient(alias, request_, first):
    a, b = nd.ones(2), nd.ones(2)
    a.attach_grad(request_), b.attach_grad()
    a.grad[:] = 1
    with autograd.record():
        y = a * 3 + b
    y.backward(alias(a.grad))
    assert listed(a.grad, b.grad) == [[first, first], [1, 1]]


def test_variables_share_a_gradient_only_to_add(alias):
    a, b, total = nd.array([2, 3]), nd.array([5, 7]), nd.zeros(2)

    def backward(request):
        autograd.mark_variables([a, b], [total, alias(total)], request)
        with autograd.record():
            y = a * b
        y.backward()

    with pytest.raises(ValueError, match="share memory"):
        backward("write")
    backward("add")
    assert listed(total) == [[7, 10]]


def test_a_sparse_array_may_be_copied_into_its_own_values():
    rows = nd.array([[1, 2], [3, 4]]).tostype("row_sparse")
    assert listed(rows.copyto(rows.data)) == [[[1, 2], [3, 4]]]


def test_a_store_may_be_pulled_into_what_was_pushed_under_other_keys(alias):
    store, a, b = mx.kv.create(), nd.array([1, 2]), nd.array([3, 4])
    store.init(["a", "b"], [a, b])
    store.pushpull(["a", "b"], [a, b], out=[alias(b), alias(a)])
    assert listed(a, b) == [[3, 4], [1, 2]]


@pytest.mark.parametrize("seed", range(40))
def test_a_net_on_overlapping_blobs_acts_as_its_calls_in_turn(seed):
    rng, net, workspace = np.random.default_rng(seed), sym.Net("net"), sym.Workspace()
    flat, twin = nd.arange(10), nd.arange(10)
    starts = dict(zip("abcde", (0, 0, 1, 3, 7), strict=True))
    workspace.update({name: flat[start : start + 3] for name, start in starts.items()})
    calls = []
    for _ in range(8):
        x, y, z = map(str, rng.choice(list(starts), 3))
        if rng.random() < 0.3 and "e" not in (x, y):
            calls.append(("sgd_mom_update", [x, y, "e"], x, {"lr": 1, "momentum": 1}))
        else:
            calls.append(("elemwise_sub", [x, y], z, {}))
    for name, inputs, out, params in calls:
        getattr(net, name)(inputs, out, **params)
    views = {name: twin[start : start + 3] for name, start in starts.items()}
    for _ in range(2):
        workspace.run(net)
        for name, inputs, out, params in calls:
            getattr(nd, name)(*map(views.get, inputs), out=views[out], **params)
        assert listed(flat) == listed(twin)
