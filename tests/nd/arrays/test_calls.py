"""Calling ops: arguments, out and req, foreign arrays, and calls that repeat."""

import inspect
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nd
import opreg
from opreg import Tensor, elementwise_op


def adam(w, g, m, v, lr, wd=0.0):
    g = g + wd * w
    m[...], v[...] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    w -= lr * m / (np.sqrt(v) + 1e-8)


def operands(size=19):
    return np.random.default_rng(0).uniform(0.5, 1, (4, size)).astype("float32")


def test_functions_show_their_op():
    assert nd.adam_update is nd.op.adam_update is nd.sparse.adam_update
    assert nd.contrib.adamw_update is nd.op._adamw_update
    assert [*inspect.signature(nd.adam_update).parameters][:5] == [
        "weight", "grad", "mean", "var", "lr"
    ]  # fmt: skip
    assert {"adam_update", "array"} <= set(dir(nd))
    with pytest.raises(AttributeError, match="did you mean 'adam_update'"):
        nd.adam_updte()


def test_a_replaced_op_appears_at_once():
    for factor in (2, 3):

        @elementwise_op(gradient=None, replace=True)
        def scaled_by_a_test(data: Tensor) -> Tensor:
            return factor * data  # noqa: B023

        assert nd.scaled_by_a_test(nd.ones(1)).asscalar() == factor


def test_inputs_by_name_in_any_order():
    a, b = nd.array([5]), nd.array([3])
    for _ in range(2):
        assert nd.elemwise_sub(rhs=b, lhs=a).asscalar() == 2
        assert nd.elemwise_sub(lhs=b, rhs=a).asscalar() == -2
        assert nd.elemwise_sub(a, rhs=a).asscalar() == 0


def test_requests():
    x, out = nd.array([1, 2]), nd.array([10, 10])
    for request, expected in [("add", [9, 8]), ("null", [9, 8]), ("write", [-1, -2])] * 2:
        out[:] = [10, 10] if request == "add" else out
        assert nd.negative(x, out=out, req=request) is out
        assert_array_equal(out.asnumpy(), expected)


def test_a_list_of_outputs():
    outs = [nd.zeros(2), nd.zeros(2)]
    assert nd.split(nd.arange(4), num_outputs=2, axis=0, out=outs) is outs
    assert [out.asnumpy().tolist() for out in outs] == [[0, 1], [2, 3]]


def test_hidden_outputs_need_no_out_and_the_mode_comes_from_autograd():
    x, out = nd.ones(100), nd.zeros(100)
    assert_array_equal(nd.Dropout(x, out=out).asnumpy(), x.asnumpy())
    with nd.autograd.train_mode():
        assert set(nd.Dropout(x, out=out).asnumpy()) == {0, 2}


def test_out_may_overlap_an_input():
    x = nd.arange(40)
    for _ in range(2):
        expected = -x.asnumpy()[:-1]
        nd.negative(x[:-1], out=x[1:])
        assert_array_equal(x.asnumpy()[1:], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": nd.zeros(3)}, r"out has shape \(3,\)"),
        ({"out": nd.zeros(19, dtype="float64")}, "out has dtype float64"),
        ({"out": [nd.zeros(19)] * 2}, "out has 2"),
        ({"out": "w"}, "out must be an array"),
        ({"out": nd.zeros(19), "req": "append"}, "req must be one of"),
        ({"req": "add"}, "needs out"),
        ({"ctx": opreg.gpu(0)}, "the inputs are on cpu"),
        ({"beta_1": 0.5}, "did you mean 'beta1'"),
        ({"beta1": 2}, "beta1: expected"),
        ({"beta1": [0.5]}, "beta1: expected"),
    ],
)
def test_a_refused_call_writes_nothing(options, message):
    arrays = [nd.array(row) for row in operands()]
    with pytest.raises(opreg.OpregError, match=f"adam_update: .*{message}"):
        nd.adam_update(*arrays, lr=0.1, **options)
    assert_array_equal([array.asnumpy() for array in arrays], operands())


@pytest.mark.parametrize("layout", [np.copy, np.asfortranarray, lambda a: a.astype(">f4")])
def test_numpy_arrays_are_updated_in_place(layout):
    arrays, expected = layout(operands()), operands()
    weight = arrays[0]
    for _ in range(2):
        assert nd.adam_update(weight, *arrays[1:], lr=0.1, out=weight) is weight
        adam(*expected, 0.1)
    assert_allclose(arrays, expected, rtol=1e-5)


def test_a_read_only_numpy_array_is_not_written():
    w, g, m, v = operands()
    m.flags.writeable = False
    with pytest.raises(ValueError, match="mean is read-only"):
        nd.adam_update(w, g, m, v, lr=0.1, out=w)
    with pytest.raises(opreg.OpregError, match="read-only"):
        nd.from_numpy(m)[:] = 0


@pytest.mark.parametrize("size", [19, 100_000])
def test_repeated_calls_follow_every_change(size):
    expected = operands(size)
    w, g, m, v = (nd.array(row) for row in expected)
    steps = [{"lr": 0.1}] * 2 + [{"lr": 0.2}, {"lr": np.float32(0.25)}, {"lr": 0.25, "wd": 0.5}]
    steps += [{"wd": 0.25, "lr": 1}, {"lr": 0.1}, {"lr": "0.3"}, {"lr": nd.array([0.5])}]
    for number, options in enumerate(steps * 2):
        if number % 4 == 3:
            expected[1] += 1
            g = nd.array(expected[1])
        nd.adam_update(w, g, m, v, out=w, **options)
        adam(*expected, **{name: float(value) for name, value in options.items()})
        assert_allclose([a.asnumpy() for a in (w, g, m, v)], expected, rtol=1e-4, atol=1e-5)


def test_a_changed_rate_stays_with_its_own_call():
    first, second, grad = nd.zeros(1), nd.zeros(1), nd.ones(1)
    for weight, lr in [(first, 1), (second, 1), (first, 10), (second, 1), (nd.zeros(1), 1)]:
        nd.sgd_update(weight, grad, lr=lr, out=weight)
    assert (first.asscalar(), second.asscalar(), weight.asscalar()) == (-11, -2, -1)


@pytest.mark.parametrize("bad", [{"lr": float("nan")}, {"lr": True}, {"rate": 1}, {"wd": 1}])
def test_a_repeated_call_is_still_checked(bad):
    weight, grad = nd.zeros(1), nd.ones(1)
    nd.sgd_update(weight, grad, lr=1, out=weight)
    with pytest.raises(opreg.OpregError):
        nd.sgd_update(weight, grad, out=weight, **bad)
    assert nd.sgd_update(weight, grad, lr=1, out=weight).asscalar() == -2


def test_no_cache_keeps_an_array_alive():
    weight, grad, lr = nd.zeros(3), np.ones(3, "float32"), np.ones(1, "float32")
    shared = nd.from_numpy(grad)
    for _ in range(2):
        nd.sgd_update(weight, grad, lr=lr, out=weight)
        nd.sgd_update(weight=weight, grad=shared, lr=nd.from_numpy(lr), out=weight)
        nd.sgd_update(weight, shared, lr=1, out=weight)
    watched = [weakref.ref(grad), weakref.ref(lr)]
    del grad, lr, shared
    assert [reference() for reference in watched] == [None, None]


def test_threads_do_not_share_their_numbers():
    weights, grad = [nd.zeros(64) for _ in range(4)], nd.ones(64)

    def train(weight, lr):
        for step in range(200):
            nd.sgd_update(weight, grad, lr=lr * (step % 2), out=weight)

    threads = [threading.Thread(target=train, args=(w, lr)) for lr, w in enumerate(weights)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [set(weight.asnumpy()) for weight in weights] == [{0}, {-100}, {-200}, {-300}]


def test_a_repeated_call_owns_the_index_by_which_it_broadcasts():
    x, b = nd.zeros((32, 128, 64)), nd.array(np.arange(32 * 64).reshape(32, 1, 64))
    x += b
    for rows in range(2, 60):  # Other indexes push this one out of any cache,
        nd.ones((3, rows, 8)) + nd.ones((3, 1, 8))
    later = [np.zeros(32 * 128 + 8, "int64") for _ in range(100)]  # and these take its memory.
    x += b
    del later
    assert (x.asnumpy() == 2 * b.asnumpy()).all()
