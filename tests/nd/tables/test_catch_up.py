"""Dense training's numbers at sparse cost, against torch.optim on torch.nn."""

import math
import re
import tracemalloc

import pytest
import torch

import opreg
from opreg import Rate, State, Tensor, torch_nn, torch_optim, update_op
from tests.nd.tables.pairs import OURS, Run, distance, matrix, run_pair

CLOSED_FORMS = [
    ("Adam", {}),
    ("Adam", {"betas": (0.0, 0.9)}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "amsgrad": True}),
    ("AdamW", {"betas": (0.9, 0.95), "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.99, "dampening": 0.5, "lr": 0.01}),
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    ("RMSprop", {"lr": 0.003}),
    ("RMSprop", {"lr": 0.001, "momentum": 0.9, "centered": True}),
    ("Adadelta", {}),
]


def scheduled(run, steps, factor=1.0):
    """Warm-up and a cosine for the rate, and waves for whatever else can change."""
    group = run.optimizer.param_groups[0]
    first = dict(group)
    for step in range(steps):
        wave = math.sin(step / 7)
        group["lr"] = first["lr"] * min(step / 10, (1 + math.cos(math.pi * step / steps)) / 2)
        for key in {"weight_decay", "momentum", "alpha"} & group.keys():
            group[key] = first[key] * (0.95 + 0.05 * wave)
        if "betas" in group:
            group["betas"] = (
                first["betas"][0] * (0.95 + 0.05 * wave),
                first["betas"][1] ** (0.9 - wave / 9),
            )
        run.train(1, factor)


def assert_alike(ours, theirs, tolerance):
    assert distance(ours.layer.weight, theirs.layer.weight) < tolerance
    found = ours.optimizer.state[ours.layer.weight]
    for name, expected in theirs.optimizer.state[theirs.layer.weight].items():
        assert distance(found[name], expected) < 30 * tolerance, name


@pytest.mark.parametrize(("name", "options"), CLOSED_FORMS, ids=str)
def test_closed_forms_under_schedules(name, options):
    runs = run_pair(name, rows=60, **options)
    for run in runs:
        scheduled(run, 80)
    assert runs[0].layer.update_path == "catch-up"
    assert_alike(*runs, 1e-7)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95)], ids=str)
def test_gradients_as_small_as_eps(betas):
    """This is where the closed form is an approximation, and the weights are all movement."""
    runs = run_pair(rows=200, scale=0.0, betas=betas, lr=1e-3)
    for run in runs:
        run.train(100, factor=1e-7)
    assert runs[0].layer.update_path == "catch-up"
    assert_alike(*runs, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), CLOSED_FORMS, ids=str)
def test_thousands_of_steps_in_float32(name, options):
    runs = run_pair(name, rows=3000, dtype=torch.float32, **{"lr": 0.003} | options)
    for run in runs:
        scheduled(run, 4000)
    assert distance(*(run.layer.weight for run in runs)) < 1e-4


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_steady_decay_in_float64(name):
    runs = [run.train(1500) for run in run_pair(name, rows=3000, lr=1e-3, weight_decay=0.01)]
    assert runs[0].layer.update_path == "catch-up"
    assert distance(*(run.layer.weight for run in runs)) < 1e-9


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1, "state_dtype": "bfloat16"}),
        ("Adamax", {}),
        ("NAdam", {}),
        ("Lion", {"weight_decay": 0.1}),
        ("Signum", {}),
    ],
    ids=str,
)
def test_replay_gives_the_bits_of_steps_on_every_row(name, options):
    runs = []
    for viewed in (False, True):
        opreg.random.seed(0), torch.manual_seed(0)
        runs.append(run := Run(OURS, name, rows=200, dtype=torch.float32, lr=0.01, **options))
        view = run.layer.weight.detach().numpy() if viewed else None
        scheduled(run, 60)
    assert runs[0].layer.update_path == "replay"
    assert runs[1].layer.update_path.startswith("every row")
    assert runs[0].layer.weight.tolist() == view.tolist()


@pytest.mark.parametrize(
    ("name", "options", "path"),
    [
        ("Adagrad", {}, "listed rows"),
        ("SGD", {}, "listed rows"),
        ("Adagrad", {"weight_decay": 0.1}, "replay"),
        ("Adam", {"weight_decay": 0.1}, "replay"),
        ("Adam", {"betas": (0.9, 0.8)}, "replay"),
        ("AdamW", {"weight_decay": 25.0}, "replay"),
        ("Adamax", {}, "replay"),
        ("Adafactor", {}, "every row: .*column"),
    ],
    ids=str,
)
def test_other_paths(name, options, path):
    runs = run_pair(name, **options)
    assert runs[0].layer.update_path is None
    assert_alike(*(run.train(20) for run in runs), 1e-12)
    assert re.match(path, runs[0].layer.update_path)


@update_op(lazy_rows=True)
def _drifting_update(weight: Tensor, grad: Tensor, trail: State, *, lr: Rate) -> Tensor:
    trail[...] = trail / 2 + grad + 0.01
    return weight - lr * trail


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"weight_decay": 0.5}),
        ("AdamW", {"max_grad_norm": 0.1, "skip_nonfinite": True}),
        ("AdamW", {"state_dtype": "bfloat16", "stochastic_rounding": True}),
        ("RowWiseAdagrad", {}),
        ("SignSGD", {"weight_decay": 0.5}),
        ("Lion", {}),
        ("own", {}),
    ],
    ids=str,
)
def test_as_our_optimizers_step_pytorchs_layer(name, options, dtype, sparse):
    kind = torch_optim.from_rule(_drifting_update) if name == "own" else getattr(torch_optim, name)
    weights = []
    for layers in (torch_nn, torch.nn):
        layer = layers.Embedding.from_pretrained(matrix(0, 9, 5, dtype=dtype), False, sparse=sparse)
        optimizer = kind(layer.parameters(), lr=0.05, **options)
        for step in range(12):
            optimizer.zero_grad()
            poisoned = step == 5 and "skip_nonfinite" in options
            head = matrix(step, 2, 5, dtype=dtype) * (torch.nan if poisoned else 1)
            layer(torch.tensor([step % 3, 3 + step**2 % 5])).backward(head)
            optimizer.step()
            if step == 7:
                layer.weight.data[3] = 2
        weights.append(layer.weight)
    assert distance(*weights) < (1e-6 if dtype is torch.float32 else 1e-4)


def test_a_step_touches_only_its_rows():
    run = Run(OURS, rows=100_000, dtype=torch.float32).train(2)
    memory = run.layer.weight._table.weight.array
    before = memory.copy()
    tracemalloc.start()
    for _ in range(3):
        run.optimizer.zero_grad(set_to_none=False)
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(2):
            scaler.scale(run.loss() + run.loss()).backward()
        scaler.unscale_(run.optimizer)
        torch.nn.utils.clip_grad_norm_(run.layer.parameters(), 0.1)
        scaler.step(run.optimizer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < before.nbytes / 4
    assert run.layer.weight.grad._sum.real is None
    assert 0 < (memory != before).any(axis=1).sum() <= 48


@pytest.mark.parametrize("values", [(1e-8, 1e-2), (1e-2, 1e-8)], ids=str)
def test_eps_may_change_at_once(values):
    runs = run_pair()
    for run in runs:
        for eps in values:
            run.optimizer.param_groups[0]["eps"] = eps
            run.train()
    assert runs[0].layer.update_path == "catch-up"
    assert distance(runs[0].layer.weight, runs[1].layer.weight) < 1e-6


def test_amsgrad_after_its_maximum_is_reset():
    runs = run_pair("Adam", amsgrad=True)
    for run in runs:
        run.train().optimizer.state[run.layer.weight]["max_exp_avg_sq"].zero_()
        run.train()
    assert runs[0].layer.update_path == "catch-up"
    assert distance(runs[0].layer.weight, runs[1].layer.weight) < 1e-8


def test_a_full_history_starts_again():
    runs = run_pair("SGD", momentum=0.9, weight_decay=0.01, lr=0.01)
    for run in runs:
        run.train(3)
        for _ in range(1030):
            run.optimizer.step()
    assert runs[0].layer.weight._table.pending.history.steps < 20
    assert_alike(*runs, 1e-10)


def test_pytorchs_threads_change_no_number():
    weights = []
    for count in (1, 3):
        torch.set_num_threads(count)
        layer = torch_nn.EmbeddingBag.from_pretrained(matrix(0, 9000, 64), freeze=False)
        optimizer = torch_optim.AdamW(layer.parameters())
        for step in range(3):
            optimizer.zero_grad()
            ids = (matrix(step, 2048, 3).abs() * 1500).long()
            layer(ids).backward(matrix(step, 2048, 64))
            optimizer.step()
        weights.append(layer.weight.tolist())
    assert weights[0] == weights[1]
