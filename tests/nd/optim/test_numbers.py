"""Every optimizer's numbers, with dense and sparse gradients, against PyTorch."""

import numpy as np
import pytest
import torch

import opreg
from opreg.kernel.backends import cpu_backend
from tests.nd.optim.fronts import (
    ARRAYS,
    EVERY,
    EVERY_ROW,
    TORCH,
    assert_close,
    normal,
    params_of,
    start,
    train,
    weights,
)

SHARED = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "betas": (0.5, 0.6), "maximize": True}),
    ("Adam", {"decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
    ("Adadelta", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
]


@pytest.mark.parametrize(("name", "options"), SHARED)
def test_dense_steps_are_pytorchs(front, name, options):
    shapes = [(5, 3), (67,), (), (0, 2)]
    found, expected = (
        train(side, start(side, name, shapes, lr=0.05, weight_decay=0.1, **options), range(5))
        for side in (front, TORCH)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("name", [name for name in EVERY if hasattr(torch.optim, name)])
def test_defaults_are_pytorchs(front, name):
    ours, theirs = start(front, name).defaults, start(TORCH, name).defaults
    shared = ours.keys() & theirs.keys()
    assert "lr" in shared
    assert "maximize" in shared or name == "Muon"
    assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}


def signsgd(w, g, state):
    return w * (1 - 0.05 * 0.1) - 0.05 * np.sign(g), state


def signum(w, g, m):
    m = 0.9 * m + 0.1 * (g + 0.1 * w)
    return w - 0.05 * np.sign(m), m


def lion(w, g, m):
    return w * (1 - 0.05 * 0.1) - 0.05 * np.sign(0.9 * m + 0.1 * g), 0.99 * m + 0.01 * g


def rowwise_adagrad(w, g, total):
    g = g + 0.1 * w
    total = total + (g * g).mean(axis=1, keepdims=True)
    return w - 0.05 * g / (np.sqrt(total) + 1e-10), total


@pytest.mark.parametrize(
    ("name", "formula"),
    [("SignSGD", signsgd), ("Signum", signum), ("Lion", lion), ("RowWiseAdagrad", rowwise_adagrad)],
)
def test_those_that_pytorch_lacks_follow_their_papers(front, name, formula):
    optimizer = start(front, name, [(5, 3)], lr=0.05, weight_decay=0.1)
    expected, state = normal(0, 5, 3), 0.0
    for step in range(6):
        expected, state = formula(expected, normal([step, 0, 1], 5, 3), state)
    assert_close(train(front, optimizer, range(6)), expected.ravel())


@pytest.mark.parametrize("name", [name for name in EVERY if name not in EVERY_ROW])
def test_a_sparse_gradient_updates_its_rows_as_a_dense_one_would(front, name):
    """With weight decay too. Repeats are summed first, and the other rows are not touched."""
    options = {"lr": 0.05, **({} if name == "Rprop" else {"weight_decay": 0.1}), **EVERY[name]}
    lazy = {"lazy_update": True} if name == "SGD" else {}
    oracle = TORCH if hasattr(torch.optim, name) and name != "SparseAdam" else ARRAYS
    table, rows = front.param(normal(0, 6, 3)), oracle.param(normal(0, 6, 3)[[1, 4]])
    before = front.read(table)
    ours = getattr(front.optim, name)([table], **options, **lazy)
    theirs = getattr(oracle.optim, name)([rows], **options)
    for step in range(4):
        slices = normal(step + 1, 3, 3)
        front.give(table, slices, [4, 1, 4])
        oracle.give(rows, [slices[1], slices[0] + slices[2]])
        ours.step()
        theirs.step()
    assert_close(front.read(table)[[1, 4]], oracle.read(rows))
    assert (front.read(table)[[0, 2, 3, 5]] == before[[0, 2, 3, 5]]).all()


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("name", "options"),
    [("SparseAdam", {}), ("Adagrad", {"lr_decay": 0.1}), ("SGD", {}), ("SGD", {"momentum": 0.9})],
)
def test_changing_rows_are_pytorchs(front, name, options):
    """SGD's momentum moves rows that are not listed, and a step with no rows is counted."""
    results = []
    for side in (front, TORCH):
        optimizer = start(side, name, [(6, 3)], lr=0.05, **options)
        for step, rows in enumerate([[0, 2], [5, 5, 1], [], [2, 3]]):
            side.give(params_of(optimizer)[0], normal(step + 1, len(rows), 3), rows)
            optimizer.step()
        results.append(weights(side, optimizer))
    assert_close(*results)


def test_lazy_momentum_leaves_other_rows_alone(front):
    table = front.param([[1.0], [1.0]])
    optimizer = front.optim.SGD([table], lr=0.5, momentum=0.5, lazy_update=True)
    for row in (0, 1, 0):
        front.give(table, [[1.0]], [row])
        optimizer.step()
    assert front.read(table).tolist() == [[1 - 0.5 - 0.75], [0.5]]


def test_repeated_rows_are_summed_before_they_are_squared(front):
    table = front.param([[1.0]])
    optimizer = front.optim.Adagrad([table], lr=0.1, eps=0)
    front.give(table, [[3.0], [4.0]], [0, 0])
    optimizer.step()
    assert front.read(optimizer.state[table]["sum"]).item() == 49
    assert_close(front.read(table), [[0.9]])


@pytest.mark.parametrize(("name", "expected"), [("Adam", -0.5), ("SparseAdam", -0.030653)])
def test_the_two_adams_place_eps_differently(front, name, expected):
    table = front.param([[0.0]])
    front.give(table, [[1e-8]], [0])
    getattr(front.optim, name)([table], lr=1, eps=1e-8).step()
    assert_close(front.read(table), [[expected]])


def test_the_gradient_is_not_written(front):
    optimizer = start(front, "Adam", [(4,)], weight_decay=0.5, maximize=True, max_grad_norm=0.1)
    front.give(param := params_of(optimizer)[0], [1.0, 2.0, 3.0, 4.0])
    optimizer.step()
    assert front.read(param.grad).tolist() == [1, 2, 3, 4]


def test_the_numpy_back_end_is_pytorchs_too(front, native_calls):
    with cpu_backend("numpy"):
        found = train(front, start(front, "Adam", lr=0.05), range(3))
    assert {launch.executable.backend for call in native_calls for launch in call} == {"numpy"}
    assert_close(found, train(TORCH, start(TORCH, "Adam", lr=0.05), range(3)))


def test_the_thread_count_changes_no_bit():
    options = {"max_grad_norm": 1, "state_dtype": "bfloat16"}
    results, before = [], opreg.get_num_threads()
    try:
        for count in (1, 3):
            opreg.set_num_threads(count)
            results.append(train(ARRAYS, start(ARRAYS, "Adam", [(150_001,)], **options), range(2)))
    finally:
        opreg.set_num_threads(before)
    assert (results[0] == results[1]).all()
