"""Keyed tables, and tables in files, train to the numbers of PyTorch's plain ones."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nd
import opreg
from opreg import torch_nn, torch_optim
from tests.nd.tables.keyed.training import (
    KEYS,
    ROWS,
    START,
    WIDTH,
    ArrayRun,
    TorchRun,
    assert_same,
    from_keys,
)

KINDS = ["keyed", "files", "keyed files"]
OPTIMIZERS = [
    ("AdamW", {"weight_decay": 0.2, "amsgrad": True}, "catch-up"),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, "catch-up"),
    ("Adagrad", {"initial_accumulator_value": 0.3}, "listed rows"),
    ("SGD", {"sparse": True}, "listed rows"),
    ("Adamax", {}, "replay"),
]


@pytest.mark.parametrize("Run", [TorchRun, ArrayRun])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "options", "path"), OPTIMIZERS)
def test_each_kind_gives_pytorchs_numbers(Run, kind, name, options, path, tmp_path):
    ours = Run(kind, tmp_path, name, **options).train(0, 14)
    assert ours.table.update_path.startswith(path)
    assert_same(ours, TorchRun("oracle", None, name, **options).train(0, 14))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["Adam", "Adagrad", "Rprop"])
def test_pytorchs_own_optimizers_follow_the_growth(kind, name, tmp_path):
    ours = TorchRun(kind, tmp_path, name, library=torch.optim).train(0, 8)
    assert_same(ours, TorchRun("oracle", None, name).train(0, 8))


@pytest.mark.parametrize("Run", [TorchRun, ArrayRun])
def test_a_table_in_files_reads_by_id_at_any_moment(Run, tmp_path):
    ours, theirs = Run("files", tmp_path).train(0, 5), TorchRun("oracle").train(0, 5)
    theirs.optimizer.zero_grad(), ours.optimizer.zero_grad()
    theirs.loss([9, 2]).backward()
    with nd.autograd.record():
        loss = ours.loss([9, 2])
    whole = ours.table.asnumpy() if Run is ArrayRun else ours.table.state_dict()["weight"]
    assert_allclose(whole, theirs.table.weight.detach(), atol=1e-6)
    loss.backward()
    grad = ours.table.grad.asnumpy() if Run is ArrayRun else ours.table.weight.grad.numpy()
    assert_allclose(grad, theirs.table.weight.grad, atol=1e-6)
    assert_same(ours.train(5, 9), theirs.train(5, 9))


def test_a_row_depends_on_its_id_and_the_seed_alone():
    ids = torch.from_numpy(KEYS)
    first, second, other = (torch_nn.Embedding(None, 8, seed=seed) for seed in (3, 3, 4))
    second(ids.flip(0)[:50])
    assert torch.equal(first(ids), second(ids))
    assert not torch.equal(first(ids), other(ids))
    assert len(first(ids).unique(dim=0)) == ROWS
    with nd.autograd.train_mode():
        assert_array_equal(nd.Table(None, 8, seed=3)(KEYS).asnumpy(), first(ids).detach())
    drawn = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        drawn.append(torch_nn.Embedding(None, 8)(ids).sum().item())
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"max_norm": 1.5}])
def test_bags_match_pytorchs_and_leave_unknown_ids_out_in_evaluation(mode, options):
    keyed = {k: int(KEYS[v]) if k == "padding_idx" else v for k, v in options.items()}
    ours = torch_nn.EmbeddingBag(None, WIDTH, mode=mode, init=from_keys, **keyed).double()
    theirs = torch.nn.EmbeddingBag.from_pretrained(torch.tensor(START), False, mode=mode, **options)
    rows, offsets = torch.tensor([7, 2, 7, 1, 5, 2]), torch.tensor([0, 3, 3])
    for layer, ids in ((ours, torch.from_numpy(KEYS)[rows]), (theirs, rows)):
        layer(ids, offsets).square().sum().backward()
        torch_optim.SGD(layer.parameters(), lr=0.1).step()
    mixed = torch.from_numpy(KEYS)[[90, 7, 1, 2, 91, 92, 5]]
    found = ours.eval()(mixed, torch.tensor([0, 4, 5]))
    assert_allclose(
        found.detach(),
        theirs(torch.tensor([7, 1, 2, 5]), offsets.new([0, 3, 3])).detach(),
        atol=1e-12,
    )
    assert sorted(ours.ids) == sorted(KEYS[[1, 2, 5, 7]])


def test_an_unknown_id_adds_nothing_outside_training():
    table, layer = nd.Table(None, 2, seed=0), torch_nn.Embedding(None, 2, seed=0)
    assert not table([5]).asnumpy().any() and not layer.eval()(torch.tensor([5])).any()
    with nd.autograd.record():
        row = table([5]).asnumpy()[0]
    layer.train()(torch.tensor([5]))
    assert_array_equal(table([[6, 5]]).asnumpy(), [[0 * row, row]])
    assert_array_equal(layer.eval()(torch.tensor([[6, 5]])).detach(), [[0 * row, row]])
    assert_array_equal(table.pool([6, 5, 7], [0, 2], mode="mean").asnumpy(), [row, 0 * row])
    assert_array_equal(table.pool([6, 5], [0], nd.array([3, 2])).asnumpy(), [2 * row])
    assert_array_equal(table.pool([6], [0], nd.array([3])).asnumpy(), [0 * row])
    assert table.ids.asnumpy().tolist() == layer.ids.tolist() == [5]


@pytest.mark.parametrize("library", [torch_optim, torch.optim])
def test_an_evicted_id_comes_back_with_fresh_states(library):
    def step(layer, optimizer, ids):
        optimizer.zero_grad()
        layer(torch.tensor(ids)).square().sum().backward()
        optimizer.step()
        return layer.eval()(torch.tensor(ids)).detach(), layer.train()

    layer = torch_nn.Embedding(None, 3, capacity=3, seed=1)
    optimizer = library.Adagrad(layer.parameters(), lr=0.5, initial_accumulator_value=0.2)
    first, _ = step(layer, optimizer, [10])
    for ids in ([10, 11], [12, 11], [13]):
        step(layer, optimizer, ids)
    assert sorted(layer.ids.tolist()) == [11, 12, 13] and len(layer.weight) == 3
    assert torch.equal(step(layer, optimizer, [10])[0], first)
    assert sorted(layer.ids.tolist()) == [10, 11, 13]


def test_no_gradient_is_lost_to_eviction_in_silence():
    layer = torch_nn.Embedding(None, 3, capacity=2)
    loss = layer(torch.tensor([1, 2])).sum() + layer(torch.tensor([3])).sum()
    with pytest.raises(opreg.OpregError, match="more ids than the capacity"):
        loss.backward()
    table = nd.Table(None, 3, capacity=2)
    with nd.autograd.record():
        table([1, 2]).backward()
        with pytest.raises(opreg.OpregError, match="more ids than the capacity"):
            table([3])
    assert table.ids.asnumpy().tolist() == [1, 2]


@pytest.mark.parametrize("kind", KINDS)
def test_state_dicts_resume(kind, tmp_path):
    first, file = TorchRun(kind, tmp_path / "a", weight_decay=0.2).train(0, 6), io.BytesIO()
    torch.save([first.table.state_dict(), first.optimizer.state_dict()], file)
    model, states = torch.load(io.BytesIO(file.getvalue()))
    second = TorchRun(kind, tmp_path / "b")
    second.table.load_state_dict(model)
    second.optimizer.load_state_dict(states)
    assert_same(second.train(6, 20), TorchRun("oracle", weight_decay=0.2).train(0, 20))
    assert second.table.update_path == "catch-up"


@pytest.mark.parametrize("Run", [TorchRun, ArrayRun])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_trains_on_by_itself(Run, duplicate):
    first = Run("keyed").train(0, 4)
    second = duplicate(first)
    if Run is ArrayRun:
        second.table.attach_grad("add")
    assert_same(second.train(4, 14), TorchRun("oracle").train(0, 14))
    assert_same(first, TorchRun("oracle").train(0, 4))


def test_sixteen_bit_weights_match_a_plain_tables():
    def trained(layer, ids):
        optimizer = torch_optim.AdamW(layer.parameters(), lr=0.01, weight_decay=0.3)
        for step in range(10):
            optimizer.zero_grad()
            layer(ids[step : 3 * step + 1]).float().square().sum().backward()
            optimizer.step()
        return layer(ids).detach().float()

    keyed = torch_nn.Embedding(None, WIDTH, init=from_keys).bfloat16()
    plain = torch_nn.Embedding.from_pretrained(torch.tensor(START).bfloat16(), False)
    found = trained(keyed, torch.from_numpy(KEYS))
    assert_allclose(found, trained(plain, torch.arange(ROWS)), rtol=2**-7)


@pytest.mark.parametrize("foreach", [False, True])
def test_weights_are_averaged_only_while_the_ids_are_the_same(foreach):
    swa, layer = torch.optim.swa_utils, torch_nn.Embedding(None, 2)
    layer(torch.tensor([5, 9]))
    first = layer(ids := torch.tensor([5, 9, 2])).detach()  # One row is now spare.
    average = swa.AveragedModel(layer, multi_avg_fn=swa.get_swa_multi_avg_fn() if foreach else None)
    average.update_parameters(layer)
    layer.weight.data += 2
    average.update_parameters(layer)
    assert_allclose(average(ids).detach(), first + 1, atol=1e-6)
    layer(torch.tensor([7]))
    with pytest.raises(opreg.OpregError, match="belong to different ids"):
        average.update_parameters(layer)


def test_what_cannot_work_is_refused(tmp_path):
    layer = torch_nn.Embedding(None, 2)
    ids, other = torch.tensor([1]), torch_nn.Embedding(None, 2)
    other.weight = torch.nn.Parameter(torch.zeros(4, 2))
    for message, attempt in {
        "capacity is for a keyed": lambda: nd.Table(9, 2, capacity=3),
        "seed and init are for": lambda: torch_nn.Embedding(9, 2, seed=3),
        "must be integers, not float32": lambda: nd.Table(None, 2)(nd.array([1])),
        "plain tensors of int32 or int64": lambda: layer(ids.float()),
        "init gave the shape": lambda: torch_nn.Embedding(None, 2, init=abs)(ids),
        "cannot be scripted": lambda: torch.jit.script(layer),
        "shares a weight only with": lambda: other(ids),
        "keyed, or has a path": lambda: nd.Table(9, 2).save(tmp_path),
    }.items():
        with pytest.raises(opreg.OpregError, match=message):
            attempt()
    twice = {"weight": torch.zeros(2, 2), "ids": torch.tensor([4, 4])}
    with pytest.raises(RuntimeError, match="listed twice"):
        layer.load_state_dict(twice)
    assert not len(layer.ids)
    assert np.array_equal(layer(ids.int()).detach(), layer(ids).detach())
