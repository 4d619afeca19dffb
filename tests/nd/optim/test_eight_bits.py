"""state_dtype="int8": its size, its rounding, its training against float32, and its files."""

import re
from pydoc_data.topics import topics

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nd
from opreg import OpregError, Rate, RowState, State, Tensor
from opreg.kernel import row_mean, sqrt
from opreg.kernel.backends import cpu_backend
from opreg.rules.update import update_rule
from tests.nd.optim.fronts import (
    ARRAYS,
    EVERY,
    everything,
    normal,
    params_of,
    start,
    train,
    weights,
)
from tests.paths import ROOT

INT8 = {"state_dtype": "int8"}
SHAPES = [(77,), (5, 45), (3, 2, 32), (4, 2), ()]


def steps(front, optimizer, gradients):
    (param,) = params_of(optimizer)
    for gradient in gradients:
        front.give(param, np.broadcast_to(gradient, tuple(param.shape)))
        optimizer.step()
    return front.read(param)


def values_of(optimizer, name):
    """A state, decoded by an optimizer of full precision whose step leaves it as it is."""
    (param,) = params_of(optimizer)
    wide = type(optimizer)([param.copy()], state_dtype="float32")
    wide.load_state_dict(optimizer.state_dict())
    wide.param_groups[0].update(betas=(1 - 1e-12,) * 2)
    steps(ARRAYS, wide, [0.0])
    return wide.state[params_of(wide)[0]][name].asnumpy()


@pytest.mark.parametrize("shape", [(1000,), (50, 16), (20, 33), (8, 3, 3, 3)])
def test_adams_states_take_at_most_2_3_bytes_a_weight_in_one_kernel(front, shape, native_calls):
    optimizer = start(front, "Adam", [shape], **INT8)
    train(front, optimizer, [0])
    states = [v for k, v in optimizer.state[params_of(optimizer)[0]].items() if k != "step"]
    size = sum(np.dtype(front.dtype(each)).itemsize * np.prod(each.shape) for each in states)
    assert size <= 2.3 * np.prod(shape)
    assert [len(call) for call in native_calls] == [1]


@pytest.mark.parametrize("name", EVERY)
def test_every_optimizer_moves_as_in_float32(name):
    first = weights(ARRAYS, start(ARRAYS, name, SHAPES, **EVERY[name]))
    wide, narrow = (
        train(ARRAYS, start(ARRAYS, name, SHAPES, **EVERY[name], **more), range(8))
        for more in ({}, INT8)
    )
    # An update by signs differs by whole steps wherever its momentum is near zero.
    assert np.linalg.norm(narrow - wide) <= (
        0.2 if name in ("Signum", "Lion") else 0.05
    ) * np.linalg.norm(wide - first)


def test_the_back_ends_agree_to_the_bit():
    def run():
        optimizer = start(ARRAYS, "Adam", [*SHAPES, (70_001,)], max_grad_norm=1e9, **INT8)
        train(ARRAYS, optimizer, range(3))
        return everything(ARRAYS, optimizer)

    with cpu_backend("numpy"):
        expected = run()
    assert run() == expected


@pytest.mark.parametrize(("name", "options"), [("Adam", {}), ("SGD", {"momentum": 0.9})])
@pytest.mark.parametrize("width", [8, 45, 64])
def test_a_sparse_gradient_gives_what_the_dense_one_does(front, name, options, width):
    """Adam is lazy, and its rows without a gradient stay at rest; SGD steps every row."""
    found, rows = [], [1, 4, 5]
    for sparse in (False, True):
        optimizer = start(front, name, [(6, width)], **options, **INT8)
        for step in range(3):
            dense = np.zeros((6, width))
            dense[rows] = normal(step, 3, width)
            front.give(params_of(optimizer)[0], *((dense[rows], rows) if sparse else (dense,)))
            optimizer.step()
        found.append(weights(front, optimizer))
    assert_array_equal(*found)


@update_rule(lazy_rows=True)
def own_rule(weight: Tensor, grad: Tensor, trace: State, size: RowState, *, lr: Rate) -> Tensor:
    trace[...] = 0.5 * trace + grad
    size += row_mean(trace * trace)
    return weight - lr * trace / sqrt(size)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_users_rule_with_rows_and_a_first_value(front, sparse):
    found = []
    for more in ({}, INT8):
        params = [front.param(np.zeros(shape)) for shape in [(4, 50), (40,)]]
        optimizer = front.optim.from_rule(own_rule, states={"trace": -3})(params, lr=1, **more)
        for step in range(3):
            for param in params:
                front.give(
                    param, normal(step, *param.shape) / 4, range(len(param)) if sparse else None
                )
            optimizer.step()
        found.append(weights(front, optimizer))
    assert_allclose(*found, rtol=0.05)
    assert [set(optimizer.state[param]) - {"step", "size"} for param in params] == [
        {"trace_codes", "trace_scales"},
        {"trace"},  # Its rows are single elements.
    ]


def test_a_positive_square_never_becomes_zero_and_zero_stays_zero():
    optimizer = start(ARRAYS, "Adam", [(32,)], **INT8)
    steps(ARRAYS, optimizer, [[0, *np.geomspace(1e-15, 1e15, 31)]] * 3)
    assert (values_of(optimizer, "exp_avg_sq") > 0).tolist() == [False] + [True] * 31


def test_slow_averages_are_right_on_average():
    optimizer, sizes = start(ARRAYS, "Adam", [(2048, 4)], **INT8), np.array([1, -0.3, 0.1, 0.01])
    steps(ARRAYS, optimizer, [sizes] * 100 + [0.0] * 30)
    squares, mean = (values_of(optimizer, name).mean(0) for name in ("exp_avg_sq", "exp_avg"))
    assert_allclose(squares, (1 - 0.999**100) * 0.999**30 * sizes**2, rtol=0.02)
    assert_allclose(mean, 0.9**30 * sizes, rtol=0.03)


def test_a_nan_reaches_its_weight_and_no_other():
    gradient = np.where(np.arange(32) == 3, np.nan, 1)
    found = steps(ARRAYS, start(ARRAYS, "SGD", [(32,)], momentum=0.9, **INT8), [gradient, 1.0, 1.0])
    assert_array_equal(np.isnan(found), np.isnan(gradient))
    assert np.nanmax(np.abs(found)) < 10


@pytest.mark.parametrize("transposed", [False, True], ids=["along-one-scale", "across-scales"])
def test_training_on_badly_scaled_features_matches_float32(transposed):
    rng = np.random.default_rng(0)
    scales = rng.permutation(np.geomspace(0.03, 30, 64))
    x = rng.normal(size=(4096, 64)) * scales
    y = x @ (rng.normal(size=(64, 32)) * 0.1) + rng.normal(size=(4096, 32))
    turned, losses = np.transpose if transposed else np.asarray, []
    for more in ({}, INT8):
        param = nd.array(turned(np.zeros((64, 32))))
        optimizer, batches = nd.optim.Adam([param], **more), np.random.default_rng(1)
        for step in range(1000):
            rows = batches.integers(0, 4096, 64)
            param.grad = nd.array(turned(x[rows].T @ (x[rows] @ turned(param.asnumpy()) - y[rows])))
            optimizer.param_groups[0]["lr"] = 0.003 * (1 - step / 1000)
            optimizer.step()
        losses.append(np.square(x @ turned(param.asnumpy()) - y).mean())
    assert losses[0] < 1.1
    assert losses[1] == pytest.approx(losses[0], rel=0.005)


def test_training_on_real_text_matches_float32():
    """Each word of Python's documentation predicts the next."""
    words = re.findall("[a-z]+", " ".join(topics.values()).lower())
    _, ids, counts = np.unique(words, return_inverse=True, return_counts=True)
    ids, losses = np.minimum(np.argsort(np.argsort(-counts))[ids], 255), []

    def loss_and_gradients(table, head, at):
        logits = table[ids[at]] @ head.T
        chances = np.exp(logits - logits.max(1, keepdims=True))
        chances /= chances.sum(1, keepdims=True)
        loss = -np.log(chances[range(len(at)), ids[at + 1]]).mean()
        chances[range(len(at)), ids[at + 1]] -= 1
        return loss, chances @ head, chances.T @ table[ids[at]]

    for more in ({}, INT8):
        table, head = params = [nd.array(0.1 * normal(at, 256, 32)) for at in range(2)]
        optimizer, rng = nd.optim.AdamW(params, lr=0.01, **more), np.random.default_rng(0)
        for _ in range(400):
            at = 2 * rng.integers(0, len(ids) // 2 - 1, 128)
            _, rows, whole = loss_and_gradients(table.asnumpy(), head.asnumpy(), at)
            table.grad = nd.sparse.row_sparse_array((rows, ids[at]), shape=table.shape)
            head.grad = nd.array(whole)
            optimizer.step()
        held_out = np.arange(1, len(ids) - 1, 14)
        losses.append(loss_and_gradients(table.asnumpy(), head.asnumpy(), held_out)[0])
    assert losses[0] < 0.7 * np.log(256)
    assert losses[1] == pytest.approx(losses[0], rel=0.005)


def resumed(front, first, **options):
    second = type(first)([front.param(front.read(p)) for p in params_of(first)], **options)
    second.load_state_dict(first.state_dict())
    return second


def test_a_run_resumes_bit_for_bit(front):
    first = start(front, "Adam", SHAPES, amsgrad=True, **INT8)
    train(front, first, range(3))
    second = resumed(front, first)
    assert_array_equal(train(front, second, range(3, 6)), train(front, first, range(3, 6)))


@pytest.mark.parametrize(
    ("saved", "loaded", "name"),
    [
        ("int8", "float32", "exp_avg"),
        ("int8", "bfloat16", "exp_avg"),
        (None, "int8", "exp_avg_codes"),
    ],
)
def test_states_load_at_another_precision(front, saved, loaded, name):
    first = start(front, "Adam", SHAPES, lr=0.1, state_dtype=saved)
    before = train(front, first, range(5))
    second = resumed(front, first, state_dtype=loaded)
    found, expected = train(front, second, [5]), train(front, first, [5])
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected - before)
    state = second.state[params_of(second)[0]]
    assert front.dtype(state[name]) == loaded
    assert (int(state["step"]), len(state)) == (6, 5 if loaded == "int8" else 3)


def test_the_stored_file_keeps_opening():
    """It was saved after the first three of these steps."""
    first = start(ARRAYS, "Adam", SHAPES[:2], **INT8)
    train(ARRAYS, first, range(3))
    second = nd.optim.Adam([param.copy() for param in params_of(first)])
    second.load(ROOT / "tests" / "stored" / "optimizer-int8.safetensors")
    assert_array_equal(train(ARRAYS, second, [3]), train(ARRAYS, first, [3]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("exp_avg_scales"), "lacks exp_avg"),
        (lambda state: state.update(exp_avg_scales=nd.zeros(2, dtype="int16")), r"shape \(2,\)"),
        (lambda state: state.update(exp_avg_codes=nd.zeros(77)), "must hold int8"),
    ],
)
def test_damaged_codes_are_refused(change, message):
    optimizer = start(ARRAYS, "Adam", SHAPES[:1], **INT8)
    train(ARRAYS, optimizer, [0])
    saved, before = optimizer.state_dict(), everything(ARRAYS, optimizer)
    change(saved["state"][0])
    with pytest.raises(OpregError, match=message):
        optimizer.load_state_dict(saved)
    assert everything(ARRAYS, optimizer) == before
