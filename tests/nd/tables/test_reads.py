"""Whatever reads a weight that has rows behind must see what it would under PyTorch."""

import copy
import io
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch

from opreg import torch_nn, torch_optim
from tests.nd.tables.pairs import OURS, THEIRS, distance, matrix, run_pair
from tests.paths import ROOT

ALL = torch.arange(30)


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def swapped(layer):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        layer.zero_grad()
        layer.load_state_dict(layer.float().double().cpu().state_dict())
        return layer(ALL)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


READS = {
    "tensor": lambda layer: torch.tensor(layer.weight),
    "as_tensor": lambda layer: torch.as_tensor(layer.weight, dtype=torch.float32),
    "numpy": lambda layer: torch.tensor(np.asarray(layer.weight.data)),
    "storage": lambda layer: torch.empty(0).double().set_(layer.weight.untyped_storage()),
    "vector": lambda layer: torch.nn.utils.parameters_to_vector(layer.parameters()),
    "rows": lambda layer: torch.stack(list(layer.weight)),
    "saved weight": lambda layer: reloaded(layer.weight),
    "saved layer": lambda layer: reloaded(layer, weights_only=False)(ALL),
    "safetensors": lambda layer: safetensors.torch.load(safetensors.torch.save(layer.state_dict()))[
        "weight"
    ],
    "shared": lambda layer: layer.share_memory()(ALL),
    "swapped": swapped,
    "twin": lambda layer: type(layer).from_pretrained(layer.weight)(ALL),
    "part": lambda layer: type(layer).from_pretrained(layer.weight[10:])(ALL[:20]),
    "vmap": lambda layer: torch.vmap(layer)(ALL.view(5, 6)),
    "functional": lambda layer: torch.func.functional_call(layer, layer.state_dict(), ALL),
    "traced": lambda layer: torch.jit.trace(layer, ALL[:2])(ALL),
    "scripted": lambda layer: torch.jit.script(torch.nn.Sequential(layer))(ALL),
    "fx": lambda layer: torch.fx.symbolic_trace(torch.nn.Sequential(layer))(ALL),
    "exported": lambda layer: torch.export.export(layer, (ALL,)).module()(ALL),
    "parametrized": lambda layer: torch.nn.utils.parametrizations.weight_norm(layer)(ALL),
}


@pytest.mark.parametrize("read", READS.values(), ids=list(READS))
def test_reads(read):
    with warnings.catch_warnings(action="ignore"):
        assert distance(*(read(run.train().layer) for run in run_pair())) < 1e-7


@pytest.mark.parametrize(
    ("keep", "path"),
    [
        (lambda run: run.layer.state_dict()["weight"], "catch-up"),
        (lambda run: run.layer.weight[3:].T, "catch-up"),
        (lambda run: run.optimizer.state_dict()["state"][0]["exp_avg"], "catch-up"),
        (lambda run: run.layer.weight.detach().numpy(), "every row"),
        (lambda run: run.optimizer.state[run.layer.weight]["exp_avg"].numpy(), "every row"),
    ],
)
def test_what_was_taken_earlier_stays_current(keep, path):
    runs = run_pair()
    kept = [keep(run.train()) for run in runs]
    for run in runs:
        run.train()
    assert runs[0].layer.update_path.startswith(path)
    assert distance(*map(torch.as_tensor, kept)) < 1e-7
    del kept
    assert runs[0].train().layer.update_path == "catch-up"


def test_a_weight_that_comes_from_elsewhere_still_catches_up():
    layers = [torch_nn.Embedding.from_pretrained(matrix(0, 30, 5)[:9], freeze=False)]
    layers += [torch_nn.convert(reloaded(torch_nn.Embedding(9, 5), weights_only=False))]
    layers += [copy.deepcopy(torch_nn.Embedding(9, 5)), torch_nn.Embedding(9, 5).bfloat16()]
    layers += [torch_nn.Embedding(9, 5, device="meta").to_empty(device="cpu")]
    layers += [torch_nn.Embedding(9, 5)]
    layers[-1].weight = given = torch.nn.Parameter(torch.ones(9, 5))
    assert layers[-1].weight is given
    for layer in layers:
        layer(ALL[:3]).sum().backward()
        torch_optim.AdamW(layer.parameters()).step()
        assert layer.update_path == "catch-up"


def test_two_optimizers_in_turn():
    runs = run_pair()
    for run, (_, library) in zip(runs, (OURS, THEIRS), strict=True):
        optimizers = run.optimizer, library.SGD(run.layer.parameters(), lr=0.1, momentum=0.9)
        for run.optimizer in optimizers * 3:
            run.train(3)
    assert distance(*(run.layer.weight for run in runs)) < 1e-7


def test_layers_that_share_a_weight():
    runs = run_pair()
    for run, (layers, _) in zip(runs, (OURS, THEIRS), strict=True):
        other = layers.Embedding(30, 5, sparse=True)
        other.weight = run.layer.weight
        for order in [(other, run.layer), (run.layer, other)] * 3:
            run.optimizer.zero_grad()
            for layer in order:
                run.loss(layer).backward()
            run.optimizer.step()
    assert distance(*(run.layer.weight for run in runs)) < 1e-7


def test_threads_that_only_look_up():
    ours, theirs = (run.train(20).layer for run in run_pair(rows=20_000))
    found, ids = [], torch.arange(20_000)
    threads = [threading.Thread(target=lambda: found.append(ours(ids))) for _ in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert [distance(each, theirs.weight) < 1e-7 for each in found] == [True] * 4


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("tied", [False, True])
def test_compiled(tied, backend):
    runs, seen = run_pair(), []
    for run in runs:

        def score(x, layer=run.layer):
            return (x @ layer.weight.T).sin()

        compiled = run is runs[0]
        model = torch.nn.Sequential(run.layer, torch.nn.Tanh())
        model, score = (
            torch.compile(f, backend=backend) if compiled else f for f in (model, score)
        )
        for step in range(9):
            run.optimizer.zero_grad()
            extra = score(matrix(0, 5)).mean() if tied and step % 3 == 2 else 0
            (run.loss(model) + extra).backward()
            run.optimizer.step()
        seen.append(score(matrix(1, 5)))
    assert distance(*seen) < 1e-7
    assert tied or runs[0].layer.update_path == "catch-up"


RANK = """
import sys, torch
from tests.nd.tables.pairs import OURS, THEIRS, distance, matrix
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
for sparse, options in [(False, {}), (False, {"gradient_as_bucket_view": True}), (True, {})]:
    weights = []
    for layers, library in OURS, THEIRS:
        layer = layers.Embedding.from_pretrained(matrix(rank, 30, 5), False, sparse=sparse)
        model = torch.nn.parallel.DistributedDataParallel(layer, **options)
        optimizer = (library.SparseAdam if sparse else library.AdamW)(model.parameters(), lr=0.1)
        for step in range(6):
            optimizer.zero_grad()
            with model.no_sync():
                model(torch.tensor([rank, 20])).sin().sum().backward()
            model(torch.tensor([3 * step + rank, 29])).sin().sum().backward()
            optimizer.step()
        weights.append(layer.weight)
    assert distance(*weights) < 1e-7, (sparse, options)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    commands = [[sys.executable, "-c", RANK, str(n), str(tmp_path / "meeting")] for n in range(2)]
    ranks = [subprocess.Popen(command, cwd=ROOT) for command in commands]
    try:
        assert [rank.wait(150) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
