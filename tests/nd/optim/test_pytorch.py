"""The drop-in takes part in all that PyTorch does with an optimizer."""

import copy
import io
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import nd
import opreg
from nd.optim import pytorch as optim
from opreg import OpregError
from opreg.device import threads
from tests.nd.optim.fronts import (
    DROP_IN,
    EVERY,
    TORCH,
    assert_close,
    everything,
    params_of,
    start,
    train,
    weights,
)
from tests.paths import ROOT


def test_every_optimizer_is_there():
    assert opreg.torch_optim is optim
    assert set(nd.optim.__all__) - {"Optimizer", "Schedule", "from_rule"} == set(EVERY)
    assert all(issubclass(getattr(optim, name), torch.optim.Optimizer) for name in EVERY)


def test_only_the_drop_in_imports_pytorch():
    code = """
import sys, nd, sym, opreg
weight = nd.ones(2)
weight.grad = nd.ones(2)
nd.optim.SGD([weight]).step()
print("torch" in sys.modules)
sys.modules["torch"] = None
try:
    opreg.torch_optim
except ImportError as error:
    print(error)
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert run.stdout.startswith("False\n"), run.stderr
    assert "pip install '.[torch]'" in run.stdout


@pytest.mark.parametrize("tensor_rate", [False, True])
def test_a_scheduler_sets_the_rate_and_the_momentum(tensor_rate):
    results = []
    for side in (DROP_IN, TORCH):
        optimizer = start(side, "AdamW", lr=torch.tensor(0.1) if tensor_rate else 0.1)
        scheduler = side.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.3, total_steps=8)
        for step in range(6):
            train(side, optimizer, [step])
            scheduler.step()
        results.append(weights(side, optimizer))
    assert_close(*results)


def test_a_closure_runs_with_gradients_on():
    weight = DROP_IN.param([3.0])
    optimizer = optim.SGD([weight], lr=0.25)

    def closure():
        (loss := weight.square().sum()).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() == 9
    assert weight.item() == 1.5


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_hooks_run_once_each(name):
    logs = []
    for side in (DROP_IN, TORCH):
        optimizer, log = start(side, name), []
        for event in ("step", "state_dict", "load_state_dict"):
            for hook in (f"{event}_pre", f"{event}_post"):
                getattr(optimizer, f"register_{hook}_hook")(
                    lambda own, *_, hook=hook, log=log: log.append((hook, len(own.state)))
                )
        train(side, optimizer, [0])
        optimizer.load_state_dict(optimizer.state_dict())
        logs.append(log)
    assert logs[0] == logs[1]
    assert len(logs[0]) == 6


def test_a_grad_scaler_unscales_and_skips():
    results = []
    for side in (DROP_IN, TORCH):
        optimizer = start(side, "SGD", lr=0.1, momentum=0.9)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)
        table, bias = params_of(optimizer)
        for factor in (1, float("inf"), 1, 1, 1):
            optimizer.zero_grad()
            rows = torch.nn.functional.embedding(torch.tensor([3, 1, 3]), table, sparse=True)
            scaler.scale(rows.square().sum() + factor * bias.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append([*weights(side, optimizer), scaler.get_scale()])
    assert_close(*results)


@pytest.mark.parametrize("name", [name for name in EVERY if hasattr(torch.optim, name)])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_a_run_passes_to_pytorch_and_back(name):
    options = {"lr": 0.05, **EVERY[name], **({"nesterov": True} if name == "SGD" else {})}
    results = []
    for sides in ([DROP_IN, TORCH, DROP_IN], [TORCH] * 3):
        model, file = (
            torch.nn.Embedding(5, 3, sparse=name in ("SGD", "SparseAdam", "Adagrad")),
            None,
        )
        model.weight.data = torch.linspace(-1, 2, 15).reshape(5, 3)
        for side in sides:
            optimizer = getattr(side.optim, name)(
                model.named_parameters(), **{} if file else options
            )
            if file:
                optimizer.load_state_dict(
                    torch.load(io.BytesIO(file.getvalue()), weights_only=True)
                )
            for ids in ([0, 3, 3], [1, 3]):
                optimizer.zero_grad()
                model(torch.tensor(ids)).square().sum().backward()
                optimizer.step()
            torch.save(optimizer.state_dict(), file := io.BytesIO())
        assert optimizer.param_groups[0]["param_names"] == ["weight"]
        results.append(weights(side, optimizer))
    assert_close(*results)


@pytest.mark.parametrize("options", [{"foreach": True}, {"foreach": False}, {"fused": True}])
def test_foreach_and_fused_change_nothing(options):
    found, expected = (train(DROP_IN, start(DROP_IN, "Adam", **o), [0]) for o in (options, {}))
    assert (found == expected).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2, device="meta"), "device meta"),
        (lambda: torch.ones(1).expand(2), "elements overlap"),
    ],
)
def test_a_tensor_that_kernels_cannot_update_is_refused_by_name(make, message):
    good, bad = DROP_IN.param([1.0]), torch.nn.Parameter(make())
    good.grad, bad.grad = torch.ones(1), torch.ones_like(bad)
    with pytest.raises(OpregError, match=f"parameter 'bad': .*{message}"):
        optim.Lion([("good", good), ("bad", bad)]).step()
    assert good.item() == 1


@pytest.mark.parametrize("rows", [None, range(5)], ids=["dense", "sparse"])
def test_autograd_notices_each_step(rows):
    optimizer = start(DROP_IN, "Adam")
    used, idle = params_of(optimizer)
    for _ in range(3):
        loss, versions = used.square().sum(), [s._version for s in optimizer.state[used].values()]
        DROP_IN.give(used, torch.ones(5, 3).numpy(), rows)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert optimizer.state[used]["exp_avg"]._version > versions[1]
    assert idle._version == 0


@pytest.mark.parametrize("openmp", [False, True])
def test_pytorchs_thread_count_is_followed(openmp, monkeypatch):
    helpers = []
    monkeypatch.setattr(threads._pool, "team_rests_until", 0.0)
    if not openmp:
        monkeypatch.setattr("nd.torch_bridge.running._team", [])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(threads, "offer", lambda count, *_: helpers.append(count))
    train(DROP_IN, start(DROP_IN, "SGD", [(1 << 20,)]), [0])
    assert helpers == ([] if openmp else [2])  # With OpenMP, its own threads do the helping.


def test_our_helpers_stand_in_for_a_team_that_was_absent(monkeypatch):
    helpers, optimizer = [], start(DROP_IN, "SGD", [(1 << 20,)])
    monkeypatch.setattr(threads._pool, "team_rests_until", 0.0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(threads, "offer", lambda count, *_: helpers.append(count))
    monkeypatch.setattr(threads, "time", mock.Mock(perf_counter=lambda: now))
    now = 100.0
    threads.team_was_absent(0.004)
    for step in (0, 1):
        train(DROP_IN, optimizer, [step])
        now += 1
    assert helpers == [2]


def test_a_model_and_its_optimizer_are_copied_together():
    model = torch.nn.Linear(3, 2)
    optimizer = optim.Adam(model.parameters())
    train(DROP_IN, optimizer, [0])
    model_twin, twin = copy.deepcopy((model, optimizer))
    for each in (optimizer, twin):
        train(DROP_IN, each, [1])
    assert everything(DROP_IN, twin) == everything(DROP_IN, optimizer)
    assert torch.equal(model_twin.weight, model.weight)


def test_global_hooks_and_the_profiler_see_a_step():
    param, seen = torch.nn.Parameter(torch.ones(3)), []
    param.grad, optimizer = torch.ones(3), optim.Adam([param])
    optimizer.step()
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda *_: seen.append(int(optimizer.state[param]["step"]))):
            optimizer.step()
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert seen == [1, 3]
    assert "Optimizer.step#Adam.step" in [event.name for event in profile.function_events]
