"""Seeded random programs over an EmbeddingDict, against separate layers of torch.nn."""

import itertools
import random
import threading

import pytest
import torch
from torch import nn

import opreg
from nd.tables.history import History
from nd.tables.pytorch import functional
from opreg import torch_nn, torch_optim
from tests.nd.tables.pairs import distance, matrix
from tests.trust.histories.history import interrupted

OPTIMIZERS = [
    ("AdamW", {"weight_decay": 0.1}),
    ("Adam", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.01}),
    ("Adagrad", {}),
    ("Adamax", {}),
]
ROWS = 40


def layer_pair(chance, number):
    width, pooled = chance.choice([4, 4, 8, 3]), chance.random() < 0.5
    options = {"padding_idx": chance.choice([None, None, 2])}
    if pooled:
        options["mode"] = chance.choice(["sum", "sum", "mean", "max"])
    kind, first = "EmbeddingBag" if pooled else "Embedding", matrix(number, ROWS, width)
    first[2] = 0
    theirs = getattr(nn, kind).from_pretrained(first.clone(), freeze=False, **options)
    if chance.random() < 0.3:
        init = first.numpy().__getitem__
        ours = getattr(torch_nn, kind)(None, width, dtype=first.dtype, init=init, **options)
        ours(torch.arange(ROWS)[:, None])
    else:
        ours = getattr(chance.choice([nn, torch_nn]), kind).from_pretrained(
            first.clone(), False, **options
        )
    return ours, theirs


def arguments(chance, layer):
    def ids(*shape):
        count = torch.Size(shape).numel()
        return torch.tensor([int(ROWS ** chance.random()) for _ in range(count)]).view(shape)

    if isinstance(layer, nn.Embedding):
        return (ids(3),)
    weighted = layer.mode == "sum" and chance.random() < 0.3
    ragged = ids(7), torch.tensor([0, 0, 4]), matrix(0, 7) if weighted else None
    return chance.choice([(ids(3, 2),), ragged])


def check_program(seed):
    chance = random.Random(seed)
    pairs = {f"t{number}": layer_pair(chance, number) for number in range(5)}
    features = {"again": "t0", **{name: name for name in pairs}}
    ours = torch_nn.EmbeddingDict({n: pair[0] for n, pair in pairs.items()}, {"again": "t0"})
    theirs = nn.ModuleDict({name: pair[1] for name, pair in pairs.items()})
    name, options = OPTIMIZERS[seed % len(OPTIMIZERS)]
    optimizers = []
    for library, tables in ((torch_optim, ours), (torch.optim, theirs)):
        weights = list(tables.parameters())
        groups = [{"params": weights[:3]}, {"params": weights[3:], "lr": 0.01}]
        optimizers.append(getattr(library, name)(groups, lr=0.05, **options))
    for step in range(25):
        present = [each for each in features if chance.random() < 0.9] or ["t1"]
        inputs = {each: arguments(chance, theirs[features[each]]) for each in present}
        expected = [theirs[features[each]](*given) for each, given in inputs.items()]
        if chance.random() < 0.5:
            found, expected = [ours(inputs, concat=True)], [torch.cat(expected, -1)]
        else:  # The first result may go unused.
            skipped = int(len(expected) > 1 and chance.random() < 0.3)
            found, expected = list(ours(inputs).values())[skipped:], expected[skipped:]
        assert max(map(distance, found, expected)) < 1e-7
        for results, optimizer in zip((found, expected), optimizers, strict=True):
            optimizer.zero_grad()
            sum(each.sin().sum() for each in results).backward()
            optimizer.param_groups[0]["lr"] = 0.05 / (1 + step % 4)
            optimizer.step()
        if chance.random() < 0.1:
            ours[chance.choice(list(pairs))].state_dict()["weight"].sum()
    for own, other in pairs.values():
        assert distance(own.weight[:ROWS], other.weight) < 1e-7


@pytest.mark.parametrize("seed", range(10))
def test_random_programs(seed, monkeypatch):
    monkeypatch.setattr(History, "capacity_for", lambda rows: 9)
    check_program(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 400))
def test_more_random_programs(seed, monkeypatch):
    monkeypatch.setattr(functional, "SMALL", seed % 2 * ROWS * 4)
    check_program(seed)


def test_it_is_one_node_and_has_a_module_dicts_state():
    layers = {"a": nn.Embedding(9, 2), "b": torch_nn.EmbeddingBag(9, 3), "c": nn.Embedding(9, 2)}
    tables, ids = torch_nn.EmbeddingDict(layers), torch.tensor([[1], [2]])
    layers["c"].requires_grad_(False)
    rows = tables({"b": ids, "a": ids, "c": ids})
    assert list(rows) == ["b", "a", "c"] and not rows["c"].requires_grad
    assert rows["a"].grad_fn is rows["b"].grad_fn
    assert list(tables.state_dict()) == list(nn.ModuleDict(layers).state_dict())
    plain = torch.export.export(torch_nn.to_torch(tables), ({"a": ids, "b": ids},)).module()
    torch.testing.assert_close(plain({"a": ids, "b": ids})["b"], rows["b"])


def test_a_layers_hooks_run():
    tables = torch_nn.EmbeddingDict({"a": nn.Embedding(9, 2), "b": nn.Embedding(9, 2)})
    tables["b"].register_forward_hook(lambda layer, inputs, rows: 0 * rows)
    rows = tables(dict.fromkeys("ab", torch.tensor([1])), concat=True)
    assert rows[0, :2].all() and not rows[0, 2:].any()


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_a_bad_id_names_its_feature_and_changes_nothing(mode):
    layers = {"keyed": torch_nn.Embedding(None, 2), "short": nn.Embedding(9, 2, max_norm=0.1)}
    tables = torch_nn.EmbeddingDict({**layers, "bags": nn.EmbeddingBag(9, 2, mode=mode)})
    before, good = layers["short"].weight.detach().clone(), torch.tensor([3])
    with pytest.raises(IndexError, match=r"feature 'bags': .*id 9 is outside \[0, 9\)"):
        tables({"keyed": good, "short": good, "bags": torch.tensor([[1, 9]])})
    assert not len(layers["keyed"].ids) and torch.equal(layers["short"].weight, before)


def test_other_mistakes():
    ids, keyed = torch.tensor([1, 2]), torch_nn.Embedding(None, 2, capacity=3)
    tables = torch_nn.EmbeddingDict({"users": keyed}, {"friends": "users"})
    for message, attempt in {
        "no feature 'user'; did you mean 'users'": lambda: tables({"user": ids}),
        "more ids than its table's capacity": lambda: tables({"users": ids, "friends": ids + 5}),
        "'a' has no layer 'b'": lambda: torch_nn.EmbeddingDict({}, {"a": "b"}),
        "no embedding layer": lambda: torch_nn.EmbeddingDict({"a": nn.Linear(1, 1)}),
    }.items():
        with pytest.raises(opreg.OpregError, match=message):
            attempt()


def test_ctrl_c_anywhere_in_a_lookup_leaves_the_tables_to_other_threads():
    tables = torch_nn.EmbeddingDict({name: torch_nn.Embedding(9, 2) for name in "ab"})
    inputs = dict.fromkeys("ab", torch.tensor([1]))
    tables(inputs)
    for moment in itertools.count():
        if not interrupted(lambda: tables(inputs), moment):
            break
    reader = threading.Thread(target=tables, args=(inputs,), daemon=True)
    reader.start()
    reader.join(30)
    assert moment > 50 and not reader.is_alive()
