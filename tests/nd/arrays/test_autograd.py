"""The tape. Each op's own gradient is checked with the op."""

import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nd
import opreg
from nd import autograd

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]], "float32")


def variable(values=X, **options):
    array = nd.array(values)
    array.attach_grad(**options)
    return array


def test_first_and_second_derivatives_match_pytorch():
    def loss(x, library):
        hidden = library.tanh(x * x[1]).reshape(3, 2)
        return (hidden[[0, 0, 2]] * library.exp(hidden)).sum()

    x, twin = variable(), torch.tensor(X, requires_grad=True)
    with autograd.record():
        (first,) = autograd.grad(loss(x, nd), [x], create_graph=True)
        penalty = (first * first).sum()
    assert not x.grad.asnumpy().any()
    penalty.backward()
    (expected,) = torch.autograd.grad(loss(twin, torch), twin, create_graph=True)
    (expected * expected).sum().backward()
    assert_allclose(first.asnumpy(), expected.detach(), rtol=1e-5, atol=1e-6)
    assert_allclose(x.grad.asnumpy(), twin.grad, rtol=1e-4, atol=1e-5)


def test_modes_nest_and_belong_to_their_thread():
    def state():
        return autograd.is_recording(), autograd.is_training()

    seen = []
    with pytest.raises(KeyError), autograd.record():
        for scope in (autograd.pause(), autograd.predict_mode(), autograd.pause(train_mode=True)):
            with scope:
                seen.append(state())
        thread = threading.Thread(target=lambda: seen.append(state()))
        thread.start()
        thread.join()
        seen.append(state())
        raise KeyError
    assert seen == [(False, False), (True, False), (False, True), (False, False), (True, True)]
    assert state() == (False, False)


@pytest.mark.parametrize(("request_", "passes"), [("write", 1), ("add", 2), ("null", 0)])
def test_requests_and_retain_graph(request_, passes):
    x = variable(grad_req=request_)
    held = x.grad
    with autograd.record():
        y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert_array_equal(held.asnumpy(), passes * 2 * X)
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()


def test_a_freed_result_is_a_constant():
    x = variable()
    with autograd.record():
        state = x * x
    state.backward()
    with autograd.record():
        y = state * x
    y.backward()
    assert_array_equal(x.grad.asnumpy(), X * X)


def test_mark_variables_serves_a_variable_that_nobody_holds():
    x, buffer = nd.array(X), nd.ones(X.shape)
    autograd.mark_variables([x], [buffer], "add")
    with autograd.record():
        y = 3 * x
    del x
    autograd.backward([y, y], [None, nd.array(X)])
    assert_array_equal(buffer.asnumpy(), 4 + 3 * X)


def test_grad_gives_separate_arrays_and_reaches_intermediates():
    x, y, head = variable(), variable(), nd.ones(X.shape)
    with autograd.record():
        inner = 2 * x
        total = inner + y
    for gradient, expected in zip(
        autograd.grad(total, [inner, y, x], head), [1, 1, 2], strict=True
    ):
        assert_array_equal(gradient.asnumpy(), np.full(X.shape, expected))
        gradient[:] = 9
    assert head.asnumpy().max() == 1


def test_sparse_gradients_from_embedding_and_dot():
    table = variable(np.ones((5, 2)), stype="row_sparse")
    features = nd.sparse.csr_matrix(([2.0], [1], [0, 1]), shape=(1, 5))
    for _ in range(2):
        with autograd.record():
            rows = nd.Embedding(nd.array([3, 3]), table, 5, 2, sparse_grad=True)
            loss = rows.sum() + nd.dot(features, table).sum()
        loss.backward()
        assert table.grad.indices.asnumpy().tolist() == [1, 3]
        assert_array_equal(table.grad.data.asnumpy(), np.full((2, 2), 2))
        table.grad = None  # as zero_grad() leaves it


def test_copies_and_casts_pass_the_gradient():
    x = variable()
    with autograd.record():
        y = x.copy().astype("float64").copyto(nd.zeros(X.shape)).copyto(opreg.cpu()) * 2
    y.backward()
    assert_array_equal(x.grad.asnumpy(), np.full_like(X, 2), strict=True)


def test_weights_may_be_updated_between_passes():
    x = variable()
    for _ in range(3):
        with autograd.record():
            y = x * x
        y.backward()
        nd.sgd_update(x, x.grad, lr=0.25, out=x)
    assert_array_equal(x.asnumpy(), X / 8)


WRITES = {
    "assignment": lambda a: a.__setitem__(0, 1),
    "operator": lambda a: a.__imul__(2),
    "view": lambda a: a.reshape(-1)[1:2].__iadd__(1),
    "detached": lambda a: a.detach().__setitem__(..., 1),
    "copyto": lambda a: nd.ones(X.shape).copyto(a),
    "state": lambda a: nd.sgd_mom_update(nd.array(X), nd.array(X), a, lr=1),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("which", ["variable", "constant", "result"])
def test_a_needed_value_that_was_overwritten_is_an_error(write, which):
    x, constant = variable(), nd.array(X)
    with autograd.record():
        result = nd.exp(x * x * constant)
    write({"variable": x, "constant": constant, "result": result}[which])
    with pytest.raises(RuntimeError, match="overwritten in place"):
        result.backward()
    assert not x.grad.asnumpy().any()


def test_a_repeated_update_counts_as_a_write():
    x, step = variable(), nd.ones(X.shape)
    nd.sgd_update(x, step, lr=0.1, out=x)
    with autograd.record():
        y = x * x
    nd.sgd_update(x, step, lr=0.1, out=x)
    with pytest.raises(RuntimeError, match="overwritten in place"):
        y.backward()


def test_overwriting_what_is_needed_only_for_its_shape_is_fine():
    x = variable()
    with autograd.record():
        y = nd.reshape(x + x[0], shape=-1).sum()
    x[:] = 0
    y.backward()
    assert_array_equal(x.grad.asnumpy(), [[3, 3, 3], [1, 1, 1]])


def test_a_layer_with_states_may_run_twice():
    x, gamma, beta = variable(), variable([1, 1, 1]), variable([0, 0, 0])
    states = nd.zeros(3), nd.ones(3)
    with autograd.record():
        y = nd.BatchNorm(x, gamma, beta, *states) + nd.BatchNorm(x, gamma, beta, *states)
    y.backward()
    assert_array_equal(beta.grad.asnumpy(), [4, 4, 4])


def test_a_recorded_array_cannot_be_written_while_recording():
    x = variable()
    with autograd.record():
        for write in ("assignment", "operator", "view", "copyto"):
            with pytest.raises(RuntimeError, match="cannot be recorded"):
                WRITES[write](x)
        with pytest.raises(RuntimeError, match="cannot be recorded"):
            nd.zeros(X.shape)[:] = x
        y = nd.square(x, out=nd.zeros(X.shape))
    y.backward()
    assert_array_equal(x.grad.asnumpy(), 2 * X)


@pytest.mark.parametrize("differentiate", [True, False])
def test_a_deep_tape_is_walked_and_freed_without_recursion(differentiate):
    x = y = variable([1.0])
    with autograd.record():
        for _ in range(5_000 if differentiate else 40_000):
            y = -y
    if differentiate:
        y.backward()
        assert x.grad.asscalar() == 1
    watched = weakref.ref(x)
    gc.disable()
    try:
        del x, y
        assert watched() is None
    finally:
        gc.enable()


def recorded(function):
    with autograd.record():
        return function(variable())


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: (variable() * 2).backward(), "was not recorded"),
        (lambda: recorded(nd.exp).backward(nd.ones(3)), r"head gradient is .*\[3\]"),
        (lambda: autograd.backward([recorded(nd.exp)], [None, None]), "2 head gradients"),
        (lambda: autograd.grad(recorded(nd.exp), [variable()]), "not computed from variable 0"),
        (lambda: recorded(lambda x: nd.sgd_update(x, x, lr=1)).backward(), "has no gradient"),
        (lambda: variable(grad_req="sum"), "grad_req must be"),
        (lambda: variable(stype="coo"), "stype must be"),
        (lambda: nd.ones(2, dtype="int32").attach_grad(), "only floats"),
        (lambda: autograd.mark_variables(nd.ones(2), nd.ones(3)), "its array is"),
        (lambda: autograd.backward(X), "expected an NDArray"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(opreg.OpregError, match=message):
        misuse()


def test_the_gradients_of_a_shared_weight_are_summed_as_they_come():
    weight, state = variable(np.eye(128)), nd.ones((1, 128))
    with autograd.record():
        for _ in range(100):
            state = nd.dot(state, weight)
    nd.add_n(weight, weight)  # Compiling takes memory too.
    tracemalloc.start()
    state.backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(weight.grad.asnumpy(), np.full((128, 128), 100))
    assert peak < 15 * 4 * weight.size


def test_a_sum_of_many_gradients_does_not_stall_in_16_bits():
    weight = nd.ones(1, dtype="bfloat16")
    weight.attach_grad()
    with autograd.record():
        uses = [weight.copy() for _ in range(512)]
    autograd.backward(uses)
    assert float(weight.grad) == 512


@pytest.mark.parametrize("request_", ["write", "add"])
def test_looked_up_rows_reach_a_dense_gradient_beside_other_uses(request_):
    table, ids = variable(np.ones((4, 2)), grad_req=request_), nd.array([3, 9, 0])
    for step in (1, 2):
        with autograd.record():
            looked_up = nd.Embedding(nd.array([1]), table, input_dim=4, output_dim=2)
            loss = table.take(ids).sum() + 10 * looked_up.sum() + (step - 1) * table.sum()
        loss.backward()
        table[:] = 2  # as an update does
    expected = np.array([2, 11, 1, 3]) + (request_ == "add") * np.array([1, 10, 0, 2])
    assert table.grad.stype == "default"
    assert_array_equal(table.grad.asnumpy()[:, 0], expected)
