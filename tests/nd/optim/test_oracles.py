"""The optimizers beside their oracles, over random options and shapes."""

import copy
import random
import types

import numpy as np
import prodigyopt
import pytest
import schedulefree
import torch
from numpy.testing import assert_allclose

from opreg import OpregError
from tests.nd.optim.fronts import (
    ARRAYS,
    DROP_IN,
    EVERY,
    EVERY_ROW,
    TORCH,
    Tensors,
    assert_close,
    normal,
    params_of,
    start,
    train,
    weights,
)

PACKAGES = Tensors(
    types.SimpleNamespace(
        Prodigy=prodigyopt.Prodigy, AdamWScheduleFree=schedulefree.AdamWScheduleFree
    )
)
SHAPES = [(), (1,), (67,), (5, 3), (1, 9), (40, 33), (3, 4, 5), (2, 3, 2, 17)]
EITHER = [False, True]
ADAM = {"betas": [(0.9, 0.999), (0.5, 0.7)], "eps": [1e-8, 1e-2], "weight_decay": [0, 0.1]}
COMMON = {"lr": [0.003, 0.05], "maximize": EITHER}
CHOICES = {
    "NAdam": {**COMMON, **ADAM, "momentum_decay": [0.004, 2], "decoupled_weight_decay": EITHER},
    "RAdam": {**COMMON, **ADAM, "decoupled_weight_decay": EITHER},
    "Adamax": {**COMMON, **ADAM},
    "Rprop": {**COMMON, "etas": [(0.5, 1.2), (0.1, 3)], "step_sizes": [(1e-6, 50), (0.01, 0.06)]},
    "ASGD": {
        **COMMON,
        "lambd": [1e-4, 0.5],
        "alpha": [0.75, 2],
        "t0": [1e6, 2],
        "weight_decay": [0, 0.1],
    },
    "Adafactor": {
        "lr": [0.01, 0.5],
        "maximize": EITHER,
        "beta2_decay": [-0.8, -0.1],
        "eps": [(None, 1e-3), (0.9, 2.0)],
        "d": [1, 1.1],
        "weight_decay": [0, 0.1],
    },
    "Prodigy": {
        **ADAM,
        "lr": [1, 0.5],
        "betas": [(0.9, 0.999), (0, 0.7)],
        "beta3": [None, 0.5],
        "decouple": EITHER,
        "use_bias_correction": EITHER,
        "safeguard_warmup": EITHER,
        "d0": [1e-3, 0.01],
        "d_coef": [1, 2],
        "growth_rate": [np.inf, 1.1],
        "slice_p": [1, 1, 2, 11],
    },
    "AdamWScheduleFree": {
        **ADAM,
        "lr": [0.0025, 0.05],
        "warmup_steps": [0, 4],
        "r": [0, 0.5],
        "weight_lr_power": [2, 0],
    },
}
MUON = {
    "lr": [0.001, 0.05],
    "weight_decay": [0, 0.1],
    "momentum": [0, 0.5, 0.95],
    "nesterov": EITHER,
    "ns_coefficients": [(3.4445, -4.775, 2.0315), (1.875, -1.25, 0.375)],
    "eps": [1e-7, 4.3],
    "ns_steps": [0, 2, 5],
    "adjust_lr_fn": [None, "original", "match_rms_adamw"],
}
SEEDS = [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 24))]


def descend(side, optimizer, steps=10):
    """Noisy gradients of a bowl, under a rate that starts at 0 for those that can take it."""
    rate = optimizer.param_groups[0]["lr"]
    getattr(optimizer, "train", bool)()
    for step in range(steps):
        for at, param in enumerate(params_of(optimizer)):
            side.give(param, side.read(param) + 0.5 * normal([step, at], *param.shape))
        optimizer.param_groups[0]["lr"] = rate * (1, 0, 0.5, 1)[step % 4]
        optimizer.step()
    return weights(side, optimizer)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", CHOICES)
def test_weights_and_states_are_the_oracles(name, seed):
    draw = random.Random(f"{name}{seed}")
    options = {key: draw.choice(values) for key, values in CHOICES[name].items()}
    shapes, dtype = draw.sample(SHAPES, 3), "float64" if seed % 4 == 1 else "float32"
    front, oracle = (
        (ARRAYS, DROP_IN)[seed % 3 > 0],
        TORCH if hasattr(torch.optim, name) else PACKAGES,
    )
    ours, theirs = (start(side, name, shapes, dtype, **options) for side in (front, oracle))
    assert_allclose(descend(front, ours), descend(oracle, theirs), rtol=1e-4, atol=1e-5)
    for mine, other in zip(params_of(ours), params_of(theirs), strict=True):
        assert oracle is PACKAGES or ours.state[mine].keys() == theirs.state[other].keys()
        for key in theirs.state[other].keys() - {"step"}:
            found, expected = (
                front.read(ours.state[mine][key]),
                oracle.read(theirs.state[other][key]),
            )
            assert oracle is PACKAGES or found.shape == expected.shape
            if key in ("s", "p0"):
                found = found.ravel()[:: options["slice_p"]]
            assert_allclose(found.ravel(), expected.ravel(), 1e-3, 1e-4 * abs(expected).max())


@pytest.mark.parametrize("seed", SEEDS)
def test_muon_is_pytorchs(front, seed):
    """One sum in another order can round a bfloat16 the other way, which each iteration spreads.

    So the steps are compared as wholes. One in float32 would be 0.01 to 0.03 away.
    """
    draw = random.Random(seed)
    options = {key: draw.choice(values) for key, values in MUON.items()}
    shapes = draw.sample([(1, 1), (5, 3), (1, 9), (9, 1), (8, 8), (40, 33), (17, 70)], 3)
    dtype = "float64" if seed % 4 == 1 else "float32"
    ours, theirs = (start(side, "Muon", shapes, dtype, **options) for side in (front, TORCH))
    first = weights(front, ours)
    found, expected = train(front, ours, range(6)), train(TORCH, theirs, range(6))
    assert np.linalg.norm(found - expected) < 0.005 * np.linalg.norm(expected - first)
    for mine, other in zip(params_of(ours), params_of(theirs), strict=True):
        name = "momentum_buffer"
        assert_close(front.read(ours.state[mine][name]), TORCH.read(theirs.state[other][name]))


@pytest.mark.parametrize("shape", [(70, 90), (90, 70)])
def test_muon_multiplies_large_matrices_in_strips(shape, monkeypatch):
    monkeypatch.setattr("nd.torch_bridge.products._LARGE", 0)
    monkeypatch.setattr("nd.torch_bridge.products._is_native", lambda dtype: True)
    found, expected = (
        train(side, start(side, "Muon", [shape], lr=1, weight_decay=1), [0])
        for side in (DROP_IN, TORCH)
    )
    assert np.linalg.norm(found - expected) < 0.015 * np.linalg.norm(expected)


def test_lamb_follows_its_paper(front):
    optimizer = start(front, "LAMB", [(5, 3)], lr=0.05, weight_decay=0.1)
    w, m, v = normal(0, 5, 3), 0, 0
    for t in range(1, 6):
        g = normal([t, 0, 1], 5, 3)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        u = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + 0.1 * w
        w = w - 0.05 * u * np.linalg.norm(w) / np.linalg.norm(u)
    assert_close(train(front, optimizer, range(1, 6)), w.ravel())


def test_prodigy_shares_its_estimate_and_leaves_a_frozen_group_alone(front):
    results = []
    for side in (front, PACKAGES):
        frozen, *others = (side.param(normal(at, 6)) for at in range(3))
        groups = [{"params": others}, {"params": [frozen], "lr": 0}]
        optimizer = side.optim.Prodigy(groups, d0=1e-3)
        results.append(descend(side, optimizer, 12))
        if side is front:
            (d,) = {side.read(state["d"]).item() for state in optimizer.state.values()}
            shown = [group["d"] for group in optimizer.param_groups]
    assert_allclose(*results, rtol=1e-4, atol=1e-5)
    assert d == pytest.approx(optimizer.param_groups[0]["d"], rel=1e-3)
    assert shown == [d, d]
    assert d > 2e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_schedule_free_modes_with_groups_and_missing_gradients(front, dtype):
    """A 16-bit weight is followed through its master."""
    results = []
    for side, own in ((front, dtype), (PACKAGES, "float32")):
        params = [side.param(np.round(8 * normal(at, 4, 3)) / 8, own) for at in range(3)]
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.3, "betas": (0.5, 0.9)}]
        optimizer, seen = side.optim.AdamWScheduleFree(groups, lr=0.1, warmup_steps=3), []
        for step in range(6):
            optimizer.train()
            for at, param in enumerate(params):
                side.give(param, np.round(8 * normal([step, at], 4, 3)) / 8)
            params[1].grad = None if step in (0, 3) else params[1].grad
            optimizer.step()
            for _ in range(step % 3):
                optimizer.eval()
            held = [optimizer.state.get(p, {}).get("master_weight", p) for p in params]
            assert_allclose(weights(side, optimizer), np.ravel([*map(side.read, held)]), 2**-8)
            seen += map(side.read, held)
        keys = "k", "lr_max", "weight_sum", "scheduled_lr", "train_mode"
        results.append((seen, [[group[key] for key in keys] for group in optimizer.param_groups]))
    for found, expected in zip(*results, strict=True):
        assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_schedule_free_steps_only_in_training_and_counts_only_steps_taken(front):
    optimizer = start(front, "AdamWScheduleFree", skip_nonfinite=True)
    with pytest.raises(OpregError, match=r"call train\(\) first"):
        train(front, optimizer, [0])
    optimizer.train()
    front.give(params_of(optimizer)[1], np.full(7, np.nan))
    optimizer.step()
    assert optimizer.param_groups[0]["k"] == 0
    assert not hasattr(start(front, "AdamW"), "train")


@pytest.mark.parametrize("sides", [(DROP_IN, PACKAGES), (PACKAGES, DROP_IN)], ids=["out", "in"])
def test_schedule_free_passes_its_state_to_and_from_the_package(sides):
    first, second = (start(side, "AdamWScheduleFree", lr=0.1) for side in sides)
    first.train()
    train(TORCH, first, range(3))
    first.eval()
    for old, new in zip(params_of(first), params_of(second), strict=True):
        new.data.copy_(old.data)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    first.train()
    second.train()
    assert_close(train(TORCH, second, range(3, 6)), train(TORCH, first, range(3, 6)))


@pytest.mark.parametrize("name", EVERY_ROW)
def test_a_sparse_gradient_gives_the_dense_numbers(name):
    sparse, dense = (start(ARRAYS, name, [(6, 3)], **EVERY[name]) for _ in range(2))
    for step, rows in enumerate([[0, 2], [5], [], [2, 3]]):
        ARRAYS.give(param := params_of(sparse)[0], normal(step, len(rows), 3), rows)
        ARRAYS.give(params_of(dense)[0], param.grad.asnumpy())
        sparse.step()
        dense.step()
    assert_close(weights(ARRAYS, sparse), weights(ARRAYS, dense))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Rprop", {"etas": (1.0, 1.5)}, r"etas: expected two floats with 0 < etas\[0\] < 1"),
        ("NAdam", {"betas": (0.9,)}, "betas: expected two floats"),
        ("Adafactor", {"eps": (1e-30, None)}, "eps: expected a float >= 0 or None, and"),
        ("Adafactor", {"beta2_decay": 1}, "beta2_decay"),
        ("Muon", {"ns_coefficients": (1, 2)}, "expected three floats"),
        ("AdamWScheduleFree", {"capturable": True}, "cannot be capturable"),
        ("Prodigy", {"fsdp_in_use": True}, "fsdp_in_use"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(OpregError, match=message):
        start(ARRAYS, name, **options)


def test_muon_refuses_what_is_no_matrix_at_once(front):
    with pytest.raises(ValueError, match=r"a matrix|2D"):
        front.optim.Muon([front.param(np.ones(3))])
