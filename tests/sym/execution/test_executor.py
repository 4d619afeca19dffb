"""Bound graphs: in-place writes, the passes, and agreement with nd."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nd
import opreg as mx
import sym

SHAPE = (3, 17)
PURE = {
    "tanh": lambda front, a, b: front.tanh(a),
    "scale": lambda front, a, b: 0.5 * a + 0.25,
    "add": lambda front, a, b: a + b,
    "multiply": lambda front, a, b: front.sigmoid(a) * b,
    "three": lambda front, a, b: front.add_n(a, b, a) / 3,
    "centre": lambda front, a, b: front.broadcast_sub(a, front.mean(b, axis=1, keepdims=True)),
    "dot": lambda front, a, b: front.broadcast_mul(a, front.sum(a * b, 1, keepdims=True) / 50),
    "shift": lambda front, a, b: front.broadcast_add(front.sum(b, 0, keepdims=True) / 4, a),
    "scaled": lambda front, a, b: front.broadcast_mul(front.mean(b), front.tanh(a)),
    "turn": lambda front, a, b: front.reshape(front.transpose(a), shape=SHAPE),
}
WRITES = {
    "assign": lambda front, old, a, state: front.tanh(a, out=old),
    "accumulate": lambda front, old, a, state: front.elemwise_sub(old, a, out=old),
    "descend": lambda front, old, a, state: front.sgd_mom_update(
        old, a, state, lr=0.1, momentum=0.5, out=old
    ),
}


def programs(kinds):
    """Steps (kind, first, second), where the numbers pick among the values so far."""
    number = st.integers(0, 50)
    return st.lists(st.tuples(st.sampled_from(kinds), number, number), min_size=1, max_size=14)


def start(front):
    rng = np.random.default_rng(0)
    names = ["x", "y", "z", "x_state", "y_state", "z_state"]
    return {n: sym.var(n) if front is sym else nd.array(rng.normal(size=SHAPE)) for n in names}


def play(front, program, variables):
    """Every value, old ones included. nd copies what a write is about to destroy."""
    keep = (lambda value: value.copy()) if front is nd else (lambda v: v)
    latest = {name: variables[name] for name in "xyz"}
    values = [keep(value) for value in latest.values()]
    for kind, first, second in program:
        a, b = values[-1 - first % len(values)], values[second % len(values)]
        if kind in PURE:
            values.append(PURE[kind](front, a, b))
        else:
            name = "xyz"[second % 3]
            latest[name] = WRITES[kind](front, latest[name], a, variables[f"{name}_state"])
            values.append(keep(latest[name]))
    return values, list(latest.values())


@settings(derandomize=True, max_examples=150, deadline=None)
@given(programs([*PURE, *WRITES]), st.lists(st.integers(0, 50), max_size=3))
def test_nd_and_both_executors_agree_on_graphs_with_writes(program, picks):
    def heads(front, variables):
        values, latest = play(front, program, variables)
        return [values[-1], *(values[at % len(values)] for at in picks), *latest]

    graph = sym.Group(heads(sym, start(sym)))
    expected_arrays = start(nd)
    expected = [[value.asnumpy() for value in heads(nd, expected_arrays)] for _ in range(2)]
    for optimize in (False, True):
        arrays = start(nd)
        executor = graph.bind(mx.cpu(), arrays, optimize=optimize)
        for run in expected:
            assert_allclose([out.asnumpy() for out in executor.forward()], run, 1e-5, 1e-6)
        for name, array in arrays.items():
            assert_allclose(array.asnumpy(), expected_arrays[name].asnumpy(), 1e-5, 1e-6)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(programs(list(PURE)), st.sampled_from(["write", "add"]))
def test_autograd_and_both_executors_agree_on_gradients(program, request):
    leaves = start(nd)
    for leaf in leaves.values():
        leaf.attach_grad()
    head = nd.array(np.random.default_rng(1).normal(size=SHAPE))
    with mx.autograd.record():
        result = play(nd, program, leaves)[0][-1]
    result.backward(head)
    graph = play(sym, program, start(sym))[0][-1]
    for optimize in (False, True):
        grads = {name: nd.zeros(SHAPE) for name in graph.list_arguments()}
        executor = graph.bind(mx.cpu(), start(nd), grads, request, optimize=optimize)
        executor.forward(is_train=True)
        executor.backward(head)
        executor.backward(head)
        for name, grad in grads.items():
            times = 2 if request == "add" else 1
            assert_allclose(grad.asnumpy(), times * leaves[name].grad.asnumpy(), 1e-5, 1e-6)


def training_step():
    model = sym.Embedding(sym.var("ids"), sym.var("table"), 6, 4, sparse_grad=True)
    counter = sym.var("t", shape=(1,), dtype="int64")
    now = sym.elemwise_add(counter, sym.ones_like(counter), out=counter)
    rate = sym.learning_rate(now, base_lr=0.5, policy="exp", gamma=0.5)
    table = sym.var("table")
    return sym.sgd_update(table, sym.grad(model * model, table), lr=rate, out=table)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("through_json", [False, True])
def test_a_whole_training_step_is_one_graph(optimize, through_json):
    step = sym.load_json(training_step().tojson()) if through_json else training_step()
    executor = step.simple_bind(mx.cpu(), "null", optimize=optimize, ids=(3,))
    executor.arg_dict["table"][:] = 1
    executor.forward(ids=[1, 4, 1])
    executor.forward(ids=[4, 5, 0])
    assert_allclose(executor.arg_dict["table"].asnumpy()[:, 0], [0.75, 0, 1, 1, 0.375, 0.75])
    assert executor.arg_dict["t"].asscalar() == 2
    assert ("_sum_slices" in executor.debug_str()) != optimize
    assert "before_" not in executor.debug_str()  # The table is never copied.


def test_writes_that_need_each_others_old_values():
    x, y = sym.var("x"), sym.var("y")
    arrays = {"x": nd.ones(2), "y": nd.zeros(2)}
    sym.Group([sym.identity(y, out=x), sym.identity(x, out=y)]).bind(mx.cpu(), arrays).forward()
    assert_array_equal([arrays["x"].asnumpy(), arrays["y"].asnumpy()], [[0, 0], [1, 1]])
    with pytest.raises(ValueError, match="has the same out"):
        sym.Group([sym.tanh(y, out=x), sym.exp(y, out=x)]).bind(mx.cpu(), arrays)


def test_a_chain_is_one_kernel_and_repeats_are_merged():
    x = sym.var("x")
    chain = sym.relu(sym.tanh(x * 2) + sym.tanh(x * 2) - 1)
    plan = chain.simple_bind(mx.cpu(), "null", x=(1000,)).debug_str()
    assert "forward: 1 steps" in plan and plan.count("tanh,") == 1
    assert "4,000 bytes in 1 buffers" in plan


@pytest.mark.parametrize(("width", "steps"), [(20, (1, 2)), (3, (2, 3))])
def test_a_dot_product_of_wide_rows_stores_no_products(width, steps):
    x, y, head = np.random.default_rng(0).normal(size=(3, 20, width)).astype("float32")
    graph = sym.sum(sym.var("x") * sym.var("y"), axis=1)
    executor = graph.simple_bind(mx.cpu(), x=x.shape)
    assert_allclose(executor.forward(True, x=x, y=y)[0].asnumpy(), (x * y).sum(1), 1e-5, 1e-6)
    executor.backward(nd.array(head[:, 0]))
    assert_allclose(executor.grad_dict["x"].asnumpy(), head[:, :1] * y)
    assert_allclose(executor.grad_dict["y"].asnumpy(), head[:, :1] * x)
    assert tuple(map(int, re.findall(r"(\d+) steps", executor.debug_str()))) == steps


def test_one_value_broadcast_in_two_ways_and_overwritten():
    values, matrix = np.arange(16, dtype="float32"), np.eye(16, dtype="float32") + 1
    v, m = sym.var("v"), sym.var("m")
    by_rows = sym.grad(sym.sum(m, axis=1) * v, m)
    graph = sym.sum(sym.broadcast_add(by_rows * m, v), axis=1, out=v)
    arrays = {"v": nd.array(values), "m": nd.array(matrix)}
    graph.bind(mx.cpu(), arrays).forward()
    assert_array_equal(arrays["v"].asnumpy(), (values[:, None] * matrix + values).sum(1))


def test_buffers_are_reused():
    value = sym.var("x")
    for _ in range(20):
        value = sym.transpose(value)
    assert "bytes in 2 buffers" in value.simple_bind(mx.cpu(), "null", x=(4, 6)).debug_str()


def test_random_nodes_are_not_merged():
    x = sym.var("x")
    difference = sym.Dropout(x, p=0.5) - sym.Dropout(x, p=0.5)
    executor = difference.bind(mx.cpu(), [nd.ones(200)])
    assert executor.forward(is_train=True)[0].asnumpy().any()
    assert not executor.forward(is_train=False)[0].asnumpy().any()


def test_the_plan_shows_a_fallback_and_a_profile_times_each_node():
    graph = sym.sum(sym.exp(sym.var("x", stype="csr"), name="grown"), name="total")
    executor = graph.simple_bind(mx.cpu(), "null", x=(2, 3))
    assert "FALLBACK" in executor.debug_str()
    with executor.profile() as seconds, pytest.warns(mx.StorageFallbackWarning):
        executor.forward()
    assert list(seconds) == ["grown", "total"]


def test_a_refused_feed_writes_nothing():
    executor = (sym.var("x") + sym.var("ids")).simple_bind(mx.cpu(), x=(1,))
    for ids, message in [(np.array([2**24 + 1]), "ids: .*float32"), (np.ones(2), "ids: .*shape")]:
        with pytest.raises(ValueError, match=message):
            executor.forward(x=nd.ones(1), ids=ids)
        assert executor.arg_dict["x"].asscalar() == 0


def test_backward_needs_a_forward_pass_and_head_gradients():
    executor = sym.tanh(sym.var("x"), name="bent").simple_bind(mx.cpu(), x=(1,))
    with pytest.raises(RuntimeError, match="forward"):
        executor.backward(nd.ones(1))
    executor.forward(is_train=True)
    with pytest.raises(ValueError, match="bent_output is not a loss"):
        executor.backward()


def test_reshape_shares_the_weights():
    old = sym.FullyConnected(sym.var("x"), num_hidden=1, name="fc").simple_bind(mx.cpu(), x=(2, 3))
    with pytest.raises(ValueError, match="allow_up_sizing"):
        old.reshape(x=(5, 3))
    with pytest.raises(ValueError, match="fc_weight would change"):
        old.reshape(x=(2, 2))
    new = old.reshape(allow_up_sizing=True, x=(5, 3))
    old.arg_dict["fc_weight"][:] = 2
    assert_array_equal(new.forward(x=np.ones((5, 3)))[0].asnumpy(), np.full((5, 1), 6))


@pytest.mark.parametrize("length", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_long_chain_composes_saves_loads_binds_and_runs(length, tmp_path):
    value = sym.var("x")
    for _ in range(length):
        value = value + 1
    value.save(tmp_path / "chain.json")
    executor = sym.load(tmp_path / "chain.json").simple_bind(mx.cpu(), x=(2,))
    assert_array_equal(executor.forward(is_train=True)[0].asnumpy(), length)
    executor.backward(nd.ones(2))
    assert_array_equal(executor.grad_dict["x"].asnumpy(), 1)


@pytest.mark.parametrize("one_node", [True, False])
def test_the_gradients_of_a_shared_weight_are_summed_as_they_come(one_node):
    state, weight = sym.var("state"), sym.var("weight")
    for _ in range(100):
        state = sym.dot(state, weight if one_node else sym.var("weight"))
    executor = state.simple_bind(state=(1, 128), weight=(128, 128))
    executor.forward(is_train=True, state=np.ones((1, 128)), weight=np.eye(128))
    executor.backward(nd.ones((1, 128)))
    assert_array_equal(executor.grad_dict["weight"].asnumpy(), np.full((128, 128), 100))
    held = re.search(r"([\d,]+) bytes in", executor.debug_str())[1]
    assert int(held.replace(",", "")) < 15 * 4 * 128 * 128


def test_bound_arrays_can_be_written_but_not_replaced():
    executor, other = (2 * sym.var("x")).simple_bind(x=(1,)), nd.ones(1)
    executor.arg_dict["x"] += 3
    executor.arg_arrays[0] += 1
    for replace in (
        lambda: executor.arg_dict.__setitem__("x", other),
        lambda: executor.grad_dict.update(x=other),
        lambda: executor.aux_dict.setdefault("y", other),
        lambda: executor.grad_arrays.__setitem__(0, other),
    ):
        with pytest.raises(mx.OpregError, match="write into them"):
            replace()
    with pytest.raises(AttributeError):
        executor.arg_dict = {"x": other}
    assert float(executor.forward()[0]) == 8


def test_no_array_shows_what_its_memory_held():
    for _ in range(5):
        nd.full(100, 7)  # Its memory is free for the next array.
        assert not (sym.var("x") + 1).simple_bind(x=(100,)).outputs[0].asnumpy().any()
        nd.full(100, 7)
        assert not nd.empty(100).asnumpy().any()


def test_backward_refuses_what_it_cannot_use():
    executor = sym.Dropout(sym.var("x"), name="drop").simple_bind(x=(2,))
    executor.forward(is_train=True)
    with pytest.raises(mx.OpregError, match="no output named other"):
        executor.backward({"drop_output": nd.ones(2), "other": nd.ones(2)})
    with pytest.raises(mx.OpregError, match="is_train=False"):
        executor.backward(nd.ones(2), is_train=False)


def test_names_cannot_steer_the_terminal():
    name = "\x1b[2Jx"
    net = sym.relu(sym.var(name), name=name + "y")
    with pytest.raises(mx.OpregError) as refusal:
        net.simple_bind()
    with pytest.warns(mx.OpregWarning) as warned:
        net.infer_shape()
    texts = [repr(net), repr(net.get_internals()), net.simple_bind(**{name: (1,)}).debug_str()]
    for text in (*texts, str(refusal.value), str(warned[0].message)):
        assert r"\x1b[2Jx" in text
        assert "\x1b" not in text


def test_a_symbol_is_bound_again_with_other_shapes_and_other_gradients():
    product = sym.var("a") * sym.var("b")
    for size, wanted, other in [(2, "a", "b"), (3, "a", "b"), (3, "b", "a")]:
        executor = product.simple_bind(grad_req={wanted: "write"}, a=(size,))
        executor.forward(is_train=True, **{other: np.arange(size)})
        executor.backward(nd.ones(size))
        assert_array_equal(executor.grad_dict[wanted].asnumpy(), np.arange(size))
        assert executor.grad_dict[other] is None
