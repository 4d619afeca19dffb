"""State dicts and files bring a run back exactly, or are refused with nothing changed."""

import copy
import gc
import itertools
import json
import os
import tracemalloc

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import nd
from nd.arrays.handle import wrap
from opreg import OpregError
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
)
from tests.paths import ROOT

STORED = ROOT / "tests" / "stored" / "optimizer.safetensors"
LEAN = {"stochastic_rounding": True, "state_dtype": "bfloat16", "seed": 7}
RUNS = [
    *((name, "float32", options) for name, options in EVERY.items()),
    ("Adam", "float64", {"lr": 1 / 3, "max_grad_norm": 0.1}),
    ("Adam", "float16", {}),
    ("AdamW", "bfloat16", LEAN),
    ("SGD", "bfloat16", LEAN),
]


def restarted(front, optimizer, name, dtype):
    """An optimizer with default options, over copies of the weights."""
    params = [front.param(front.read(param), dtype) for param in params_of(optimizer)]
    return getattr(front.optim, name)(params)


def named(front, names, kind="Adam", **options):
    params = [(name, front.param(normal(ord(name), 3))) for name in names]
    return getattr(front.optim, kind)(params, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "optimizer.safetensors"


@pytest.mark.parametrize(("name", "dtype", "options"), RUNS)
def test_a_file_resumes_bit_for_bit(name, dtype, options, path):
    schedule = nd.optim.Schedule("exp", gamma=0.9)
    optimizer = start(ARRAYS, name, dtype=dtype, schedule=schedule, **options)
    train(ARRAYS, optimizer, range(3))
    optimizer.save(path)
    resumed = restarted(ARRAYS, optimizer, name, dtype)
    resumed.load(path)
    for each in (optimizer, resumed):
        train(ARRAYS, each, range(3, 6))
    assert everything(ARRAYS, resumed)[:2] == everything(ARRAYS, optimizer)[:2]
    assert resumed.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(("name", "dtype", "options"), [RUNS[1], *RUNS[-4:]])
def test_a_state_dict_resumes_bit_for_bit_as_an_unrounded_copy(front, name, dtype, options):
    optimizer = start(front, name, dtype=dtype, **options)
    train(front, optimizer, range(3))
    resumed, before = restarted(front, optimizer, name, dtype), everything(front, optimizer)
    resumed.load_state_dict(optimizer.state_dict())
    assert everything(front, resumed) == before
    train(front, resumed, range(3, 6))
    assert everything(front, optimizer) == before
    train(front, optimizer, range(3, 6))
    assert everything(front, resumed) == everything(front, optimizer)


def test_loading_goes_back_in_mid_run(front):
    optimizer = start(front, "SGD", lr=0.1, momentum=0.9)
    early = train(front, optimizer, range(2))
    saved = copy.deepcopy(optimizer.state_dict())
    late = train(front, optimizer, [2])
    optimizer.load_state_dict(saved)
    assert_close(train(front, optimizer, [2]) - late, late - early)


def test_a_shared_state_stays_shared_after_a_load(front):
    optimizer = named(front, "ab", "Prodigy")
    train(front, optimizer, range(2))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    params_of(optimizer)[1].grad = None
    optimizer.step()
    assert [front.read(state["k"]).item() for state in optimizer.state.values()] == [3, 3]


def test_states_are_matched_by_name(front):
    optimizer, swapped = named(front, "ab"), named(front, "ba")
    train(front, optimizer, range(2))
    swapped.load_state_dict(optimizer.state_dict())
    assert everything(front, swapped)[1] == everything(front, optimizer)[1][::-1]


def test_groups_in_a_file_are_matched_by_name(path):
    def groups(rates):
        return [{"params": [(name, nd.ones(3))], "lr": lr} for name, lr in rates.items()]

    optimizer = nd.optim.Adam(groups({"a": 0.1, "b.c": 0.2}))
    swapped = nd.optim.Adam(groups({"b.c": 1, "a": 1}))
    train(ARRAYS, optimizer, range(2))
    optimizer.save(path)
    swapped.load(path)
    assert everything(ARRAYS, swapped)[1] == everything(ARRAYS, optimizer)[1][::-1]
    assert [group["lr"] for group in swapped.param_groups] == [0.2, 0.1]


def other_shape(front):
    return front.optim.Adam([("a", front.param([1.0] * 3)), ("b", front.param([1.0] * 4))], lr=1)


def two_groups(front):
    return front.optim.Adam([{"params": [(name, front.param([1.0] * 3))]} for name in "ab"])


MISFITS = [
    (other_shape, r"parameter 'b': exp_avg has shape \(4,\), but the parameter needs \(3,\)"),
    (lambda front: named(front, "abc"), "parameter 'c' was saved, but is not in group 0"),
    (lambda front: named(front, "a"), "parameter 'b' was not saved"),
    (
        lambda front: named(front, "ab", "RMSprop"),
        "another kind of optimizer|'rmsprop', not 'adam'",
    ),
    (two_groups, "2 groups were saved, but there are 1"),
]


@pytest.mark.parametrize(("make", "message"), MISFITS)
def test_a_misfit_is_refused_by_name_with_nothing_changed(front, make, message, path):
    optimizer, other = named(front, "ab"), make(front)
    train(front, optimizer, [0])
    train(front, other, [1])
    before = everything(front, optimizer)
    with pytest.raises(OpregError, match=message):
        optimizer.load_state_dict(other.state_dict())
    if front is ARRAYS:
        other.save(path)
        with pytest.raises(OpregError, match=message):
            optimizer.load(path)
    assert everything(front, optimizer) == before


def rewrite(path, edit):
    with safetensors.safe_open(path, "numpy") as file:
        arrays, metadata = safetensors.numpy.load(path.read_bytes()), file.metadata()
    edit(arrays, metadata)
    path.write_bytes(safetensors.numpy.save(arrays, metadata or None))


def group_with(**fields):
    def edit(arrays, metadata):
        metadata["param_groups"] = json.dumps([json.loads(metadata["param_groups"])[0] | fields])

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda arrays, metadata: metadata.clear(), "not written by an optimizer"),
        (lambda arrays, metadata: metadata.update(version="2"), "version '2'"),
        (lambda arrays, metadata: metadata.update(steps="[1]"), "step count"),
        (lambda arrays, metadata: metadata.update(steps="[1, -1]"), "parameter 'b': step"),
        (lambda arrays, metadata: metadata.update(param_groups="[3]"), "a group lacks"),
        (lambda arrays, metadata: arrays.pop("1.exp_avg"), "parameter 'b'.* lacks exp_avg"),
        (lambda arrays, metadata: arrays.update({"9.x": np.ones(3)}), "'9.x' is no state"),
        (lambda arrays, metadata: arrays.update({"0.exp_avg": np.arange(3)}), "must hold floats"),
        (group_with(lr="fast"), "lr"),
        (group_with(schedule={"policy": "nope"}), "policy"),
        (group_with(schedule="step"), "schedule"),
        (group_with(schedule={"policy": "fixed"}, schedule_step="x"), "schedule_step"),
    ],
)
def test_a_damaged_file_is_refused_with_nothing_changed(edit, message, path):
    optimizer = named(ARRAYS, "ab")
    train(ARRAYS, optimizer, [0])
    optimizer.save(path)
    rewrite(path, edit)
    train(ARRAYS, optimizer, [1])
    before = everything(ARRAYS, optimizer)
    with pytest.raises(OpregError, match=f"{path.name}: .*{message}"):
        optimizer.load(path)
    assert everything(ARRAYS, optimizer) == before


AWKWARD = [None, -1, 1e308, "x", [], [[]], ["b", "a"], ["a", "a"], {}, {"policy": [], "": 1}]
SOUND = {
    "betas": [],
    "state_dtype": [None],
    "params": [["b", "a"]],
    "param_names": [["b", "a"]],  # The names in "params" count.
    "initial_lr": [1e308],
    "schedule": [None],
    "schedule_step": [],
}


@pytest.mark.parametrize("field", SOUND)
def test_a_file_loads_only_if_its_group_is_sound(field, path):
    taken = []
    for value in AWKWARD:
        path.write_bytes(STORED.read_bytes())
        rewrite(path, group_with(**{field: value}))
        optimizer = named(ARRAYS, "ab", "AdamW")
        before = everything(ARRAYS, optimizer)
        try:
            optimizer.load(path)
            taken.append(value)
        except OpregError:
            assert everything(ARRAYS, optimizer) == before
        train(ARRAYS, optimizer, [0])
        optimizer.save(path)
    assert taken == SOUND[field]


@pytest.mark.parametrize("failure", [OSError(5, "I/O error"), MemoryError(), KeyboardInterrupt()])
@pytest.mark.parametrize("from_file", [True, False])
def test_a_load_that_fails_midway_refuses_to_go_on(from_file, failure, path, monkeypatch):
    def failing_third(*args):
        if next(calls) == 3:
            raise failure
        return wrap(*args)

    optimizer, twin = named(ARRAYS, "ab"), named(ARRAYS, "ab")
    for each in (optimizer, twin):
        train(ARRAYS, each, [0])
    optimizer.save(path)
    saved, content, calls = optimizer.state_dict(), path.read_bytes(), itertools.count(1)
    load, source = (optimizer.load, path) if from_file else (optimizer.load_state_dict, saved)
    module = nd.optim.checkpoint if from_file else nd.optim.optimizer
    monkeypatch.setattr(module, "wrap", failing_third)
    with pytest.raises(type(failure)):
        load(source)
    for refused in (optimizer.step, optimizer.state_dict, lambda: optimizer.save(path)):
        with pytest.raises(OpregError, match="Adam: a load into this optimizer failed halfway"):
            refused()
    assert path.read_bytes() == content
    load(source)
    for each in (optimizer, twin):
        train(ARRAYS, each, [1])
    assert everything(ARRAYS, optimizer) == everything(ARRAYS, twin)


def test_a_truncated_file_is_refused_with_nothing_changed(path):
    optimizer = named(ARRAYS, "ab")
    train(ARRAYS, optimizer, [0])
    optimizer.save(path)
    path.write_bytes(path.read_bytes()[:-5])
    before = everything(ARRAYS, optimizer)
    with pytest.raises(OpregError, match="truncated"):
        optimizer.load(path)
    assert everything(ARRAYS, optimizer) == before


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    optimizer = named(ARRAYS, "ab")
    optimizer.save(path)
    before = path.read_bytes()
    train(ARRAYS, optimizer, [0])
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OpregError, match="No space left"):
        optimizer.save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


@pytest.mark.parametrize("action", ["save", "load"])
def test_the_states_are_never_in_memory_twice(action, path):
    weight = nd.ones((2048, 1024))
    weight.grad, optimizer, size = nd.ones(weight.shape), nd.optim.Adam([weight]), 2 * 8 * 2**20
    gc.disable()  # The old states must not wait for a collection.
    tracemalloc.start()
    try:
        optimizer.step()
        optimizer.save(path)
        tracemalloc.reset_peak()
        getattr(optimizer, action)(path)
        optimizer.step()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert size < peak < 1.3 * size


def test_the_stored_file_keeps_loading():
    """It holds two steps of this optimizer, with the options and schedule that PyTorch's has."""
    theirs = named(TORCH, "ab", "AdamW", lr=0.1, betas=(0.8, 0.9), weight_decay=0.2)
    scheduler = TORCH.optim.lr_scheduler.ExponentialLR(theirs, 0.5)
    for step in range(2):
        train(TORCH, theirs, [step])
        scheduler.step()
    copies = [ARRAYS.param(TORCH.read(param)) for param in params_of(theirs)]
    ours = nd.optim.AdamW(zip("ab", copies, strict=True))
    ours.load(STORED)
    assert_close(train(ARRAYS, ours, [2]), train(TORCH, theirs, [2]))
