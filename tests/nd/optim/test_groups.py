"""Parameter groups, their options, and what a step checks."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch

import nd
from nd.update import calls
from opreg import OpregError
from opreg.runtime.prepared import Prepared
from tests.nd.optim.fronts import (
    ARRAYS,
    EVERY,
    TORCH,
    assert_close,
    everything,
    normal,
    params_of,
    start,
    train,
    weights,
)


def test_a_late_group_has_its_own_age_and_the_constructors_options(front):
    results = []
    for side in (front, TORCH):
        first = {"params": [side.param(normal(0, 3))], "betas": (0.1, 0.2), "lr": 0.5}
        optimizer = side.optim.Adam([first], lr=0.05)
        train(side, optimizer, range(3))
        optimizer.add_param_group({"params": [side.param(normal(1, 4))], "weight_decay": 0.3})
        results.append(train(side, optimizer, range(3, 6)))
    assert_close(*results)


def test_a_late_group_starts_its_states_from_its_own_options(front):
    optimizer = start(front, "Adagrad", initial_accumulator_value=1)
    late = front.param([1.0])
    optimizer.add_param_group({"params": [late], "initial_accumulator_value": 16, "lr": 0.5})
    front.give(late, [3.0])
    optimizer.step()
    assert_close(front.read(late), [1 - 0.5 * 3 / 5])


def test_each_step_rereads_the_options(front):
    results = []
    for side in (front, TORCH):
        optimizer = start(side, "SGD", lr=0.1)
        changes = [{"lr": 0.3}, {"momentum": 0.5}, {"weight_decay": 0.2}, {"maximize": True}, {}]
        for step, change in enumerate(changes):
            optimizer.param_groups[0].update(change)
            train(side, optimizer, [step])
        results.append(weights(side, optimizer))
    assert_close(*results)


def test_a_parameter_without_a_gradient_does_not_age(front):
    results = []
    for side in (front, TORCH):
        optimizer = start(side, "Adam", lr=0.1)
        for step, present in enumerate([[0], [0, 1], [], [1], [0, 1], [0, 1]]):
            optimizer.zero_grad()
            for at in present:
                param = params_of(optimizer)[at]
                side.give(param, normal([step, at], *param.shape))
            optimizer.step()
        results.append(weights(side, optimizer))
    assert_close(*results)


@pytest.mark.parametrize("limit", [None, 2.0])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "NAdam", "Adafactor"])
def test_the_set_of_gradients_may_change_at_every_step(front, name, limit):
    """It then settles, and changes again. One gradient is sparse at times, and one is huge."""
    results, shapes = [], [(4, 3), (5,), (), (6, 2), (70_000,), *[(3,)] * 6]
    for side in (front, TORCH):
        clipping = {} if side is TORCH else {"max_grad_norm": limit}
        optimizer = start(side, name, shapes, "float64", lr=0.01, **EVERY[name], **clipping)
        for step in range(40):
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= 0.95
            chosen = normal(10 if 10 < step < 32 else step, len(shapes)) > (
                3 if step == 5 else -0.5
            )
            for at, param in itertools.compress(enumerate(params_of(optimizer)), chosen):
                sparse = at == 0 and step % 3 and side is front
                side.give(param, normal([step, at], *param.shape), range(4) if sparse else None)
            if side is TORCH and limit:
                torch.nn.utils.clip_grad_norm_(params_of(optimizer), limit)
            optimizer.step()
        results.append(weights(side, optimizer))
    assert_close(*results)


def test_and_is_not_prepared_anew_each_time(front, monkeypatch):
    made, optimizer = [], start(front, "Adam", [(3,)] * 12)
    monkeypatch.setattr(calls, "Prepared", lambda *a, **k: made.append(1) or Prepared(*a, **k))
    train(front, optimizer, [0])
    for idle in params_of(optimizer):
        gradient, idle.grad, before = idle.grad, None, front.read(idle)
        optimizer.step()
        idle.grad = gradient
        assert (front.read(idle) == before).all()
    assert len(made) == 2


def test_edited_states_are_followed(front):
    results = []
    for side in (front, TORCH):
        optimizer = start(side, "Adam", lr=0.1)
        first, second = params_of(optimizer)
        train(side, optimizer, range(3))
        del optimizer.state[first]
        train(side, optimizer, [3])
        optimizer.state[second]["step"][...] = 1
        train(side, optimizer, [4])
        optimizer.state[second] = {**optimizer.state[second]}
        train(side, optimizer, [5])
        optimizer.state[second]["exp_avg"] = optimizer.state[second]["exp_avg"] * 3
        results.append(train(side, optimizer, [6, 7]))
    assert_close(*results)


def test_a_tied_parameter_is_refused(front):
    tied = front.param([1.0])
    with pytest.raises(ValueError, match="listed twice"):
        nd.optim.SGD([nd.ones(1)] * 2)
    optimizer = front.optim.SGD([tied])
    with pytest.raises(ValueError, match="group"):
        optimizer.add_param_group({"params": [front.param([2.0]), tied]})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_decya": 0.1}, "'weight_decya'; did you mean 'weight_decay'"),
        ({"lr": -1}, "lr"),
        ({"lr": float("nan")}, "lr"),
        ({"betas": (0.9, 1)}, "betas"),
        ({"state_dtype": "float16"}, "state_dtype"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
    ],
)
def test_a_bad_option_is_named(front, options, message):
    with pytest.raises(OpregError, match=message):
        start(front, "Adam", **options)


def test_a_misspelt_option_of_a_group_is_named(front):
    """The drop-in only warns, since PyTorch's users keep keys of their own in groups."""
    with pytest.raises((OpregError, UserWarning), match="'momentun'; did you mean 'momentum'"):
        front.optim.SGD([{"params": [front.param([1.0])], "momentun": 0.9}])


def test_a_bad_option_of_a_later_group_stops_the_whole_step(front):
    optimizer = front.optim.Adam([{"params": [front.param([1.0])]} for _ in range(2)])
    train(front, optimizer, [0])
    optimizer.param_groups[1]["eps"] = -1
    before = everything(front, optimizer)
    with pytest.raises(OpregError, match="group 1: eps"):
        optimizer.step()
    assert everything(front, optimizer) == before


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (lambda: nd.zeros((0,)), r"shape \(3,\), but its gradient has \(0,\)"),
        (lambda: nd.zeros((3,), dtype="float64"), "float32, but its gradient has float64"),
        (lambda: np.zeros(3), "must be an NDArray"),
    ],
)
def test_a_bad_gradient_stops_the_step_before_any_write(gradient, message, steps):
    good, bad = nd.ones((3,)), nd.ones((3,))
    optimizer = nd.optim.Adam([("good", good), ("bad", bad)])
    train(ARRAYS, optimizer, range(steps))
    before = everything(ARRAYS, optimizer)
    good.grad, bad.grad = nd.ones((3,)), gradient()
    with pytest.raises(OpregError, match=f"parameter 'bad': .*{message}"):
        optimizer.step()
    assert everything(ARRAYS, optimizer) == before


def test_a_group_is_one_native_call(front, native_calls):
    optimizer = start(front, "Adam", [(size,) for size in range(1, 21)])
    train(front, optimizer, range(2))
    assert [len(call) for call in native_calls] == [20, 20]


def test_zero_grad_drops_or_fills():
    optimizer = start(ARRAYS, "SGD")
    table, bias = params_of(optimizer)
    ARRAYS.give(table, np.ones((1, 3)), [2])
    bias.grad = kept = nd.ones(7)
    optimizer.zero_grad(set_to_none=False)
    assert bias.grad is kept
    assert not kept.asnumpy().any()
    assert (table.grad.stype, table.grad.indices.size) == ("row_sparse", 0)
    optimizer.zero_grad()
    assert table.grad is bias.grad is None


def test_a_closure_trains_with_autograd():
    weight = nd.array([3.0, -2.0])
    weight.attach_grad()
    optimizer = nd.optim.SGD([weight], lr=0.25)

    def closure():
        optimizer.zero_grad()
        with nd.autograd.record():
            loss = (weight * weight).sum()
        loss.backward()
        return float(loss)

    assert [optimizer.step(closure) for _ in range(3)] == [13, 13 / 4, 13 / 16]


def test_autograd_notices_a_step():
    weight = nd.ones(2)
    weight.attach_grad()
    with nd.autograd.record():
        loss = (weight * weight).sum()
    nd.optim.SGD([weight]).step()
    with pytest.raises(OpregError, match="written|changed|modified"):
        loss.backward()


def test_views_and_overlapping_gradients_give_what_copies_do():
    table, shifted = nd.array(normal(0, 4, 6)), nd.array(normal(1, 9))
    params = [nd.from_numpy(normal(2, 3, 4).astype("f4").T), table[:, ::2], shifted[:8]]
    gradients = [nd.array(normal(3, 4, 3)), nd.array(normal(4, 3, 4)).T, shifted[1:]]
    copies = [TORCH.param(param.asnumpy()) for param in params]
    for param, twin, gradient in zip(params, copies, gradients, strict=True):
        param.grad = gradient
        TORCH.give(twin, gradient.asnumpy())
    ours, theirs = nd.optim.Adam(params, lr=0.1), torch.optim.Adam(copies, lr=0.1)
    ours.step()
    theirs.step()
    assert_close(weights(ARRAYS, ours), weights(TORCH, theirs))


def test_a_policy_drives_one_groups_rate():
    schedule = nd.optim.Schedule("step", stepsize=2, gamma=0.5)
    groups = [{"params": [nd.ones(3)], "schedule": schedule}, {"params": [nd.ones(3)]}]
    ours = nd.optim.Adam(groups, lr=0.1)
    theirs = torch.optim.Adam([{"params": [TORCH.param([1.0] * 3)]} for _ in range(2)], lr=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(theirs, [lambda t: 0.5 ** (t // 2), lambda t: 1])
    for step in range(5):
        assert_close(train(ARRAYS, ours, [step]), train(TORCH, theirs, [step]))
        scheduler.step()
    assert [(g["initial_lr"], g["lr"]) for g in ours.param_groups] == [(0.1, 0.025), (0.1, 0.1)]


@pytest.mark.parametrize("limit", [0.5, 1000])
def test_clipping_is_by_the_norm_over_all_groups(front, limit):
    ours = start(front, "SGD", [(6, 3), (5000,)], lr=0.1, weight_decay=0.1, max_grad_norm=limit)
    theirs = start(TORCH, "SGD", [(6, 3), (5000,)], lr=0.1, weight_decay=0.1)
    for side, optimizer in ((front, ours), (TORCH, theirs)):
        optimizer.add_param_group({"params": [side.param(normal(2, 4, 2))], "weight_decay": 0})
    for step in range(2):
        for side, optimizer in ((front, ours), (TORCH, theirs)):
            *dense, table = params_of(optimizer)
            for at, param in enumerate(dense):
                side.give(param, normal([step, at], *param.shape))
            side.give(table, 30 * normal(step, 3, 2), [3, 0, 3])
        table.grad = table.grad.to_dense()
        norm = torch.nn.utils.clip_grad_norm_(params_of(theirs), limit)
        ours.step()
        theirs.step()
        assert_close(ours.grad_norm, norm.item())
    assert_close(weights(front, ours), weights(TORCH, theirs))


@pytest.mark.parametrize("rows", [None, range(5)], ids=["dense", "sparse"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_step_that_is_not_finite_leaves_no_trace(front, value, rows):
    optimizer = start(front, "Adam", lr=0.1, skip_nonfinite=True)
    for step in range(3):
        before = everything(front, optimizer)
        front.give(params_of(optimizer)[0], np.full((5, 3), value), rows)
        optimizer.step()
        assert everything(front, optimizer) == before
        train(front, optimizer, [step])
    assert optimizer.skipped_steps == 3
    assert_close(weights(front, optimizer), train(TORCH, start(TORCH, "Adam", lr=0.1), range(3)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "RowWiseAdagrad"])
def test_a_copy_goes_on_alike_and_apart(front, name, clone):
    optimizer = start(front, name, dtype="bfloat16", **EVERY[name])
    train(front, optimizer, range(2))
    twin, before = clone(optimizer), everything(front, optimizer)
    train(front, twin, range(2, 4))
    assert everything(front, optimizer) == before
    train(front, optimizer, range(2, 4))
    assert everything(front, twin) == everything(front, optimizer)
