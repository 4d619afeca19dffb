"""Autograd never sees a keyed table grow, and its states have one owner."""

import copy
import gc
import threading
import weakref
from collections import defaultdict

import pytest
import torch

import nd
import opreg
from nd.update import calls
from opreg import torch_nn, torch_optim
from tests.nd.tables.keyed.training import ArrayRun, TorchRun, assert_same
from tests.needs import needs_table_files

FIRST, SECOND = torch.tensor([0, 1]), torch.tensor([5, 6, 7])


def two_lookups(layer):
    return layer(FIRST).sum() + 2 * layer(SECOND).sum()


def by_place(gradient):
    return gradient.to_dense()[:, 0].tolist()


@pytest.mark.parametrize("sparse", [False, True])
def test_every_way_to_a_gradient_gives_all_of_it(sparse):
    expected = [1, 1, 2, 2, 2, 0, 0, 0]
    layer = torch_nn.Embedding(None, 2, sparse=sparse)
    assert by_place(*torch.autograd.grad(two_lookups(layer), layer.weight)) == expected
    layer = torch_nn.Embedding(None, 2, sparse=sparse)
    two_lookups(layer).backward(inputs=[layer.weight])
    assert by_place(layer.weight.grad) == expected
    layer = torch_nn.Embedding(None, 2, sparse=sparse)
    for loss in [layer(FIRST).sum(), 2 * layer(SECOND).sum()]:  # Two graphs are in flight.
        loss.backward()
    assert by_place(layer.weight.grad) == expected
    assert layer.weight.shape == layer.weight.grad.shape == (8, 2)


def test_hooks_run_once_with_the_whole_gradient():
    layer, seen = torch_nn.Embedding(None, 2), []
    layer.weight.register_hook(lambda grad: seen.append(by_place(grad)) or grad * 3)
    layer.weight.register_post_accumulate_grad_hook(
        lambda weight: seen.append(by_place(weight.grad))
    )
    two_lookups(layer).backward()
    assert seen == [[1, 1, 2, 2, 2, 0, 0, 0], [3, 3, 6, 6, 6, 0, 0, 0]]


@pytest.mark.parametrize("library", [torch_optim, torch.optim])
def test_the_whole_weight_may_be_used_between_lookups(library):
    layer = torch_nn.Embedding(None, 2, init=lambda ids: 1 + 0 * ids[:, None].repeat(2, 1))
    optimizer = library.SGD(layer.parameters(), lr=1)
    layer(FIRST).sum().backward()
    optimizer.step()  # The first two rows are now 0.
    optimizer.zero_grad()
    layer.weight.sum().backward()
    view, before = layer.weight.detach()[1:], layer.weight.sum()
    (before + layer(SECOND).sum() + layer.weight.square().sum()).backward()
    optimizer.step()
    assert by_place(layer.weight.detach())[:5] == [-2] * 5
    assert view.tolist() == [[-2, -2]]


@pytest.mark.parametrize("Run", [TorchRun, ArrayRun])
def test_a_second_optimizer_starts_afresh_or_is_refused(Run):
    run, oracle = Run("keyed").train(0, 4), TorchRun("oracle").train(0, 4)
    old, params = run.optimizer, run.optimizer.param_groups[0]["params"]
    run.optimizer, idle = type(old)(params, lr=0.05), type(old)(params)
    oracle.optimizer = torch.optim.AdamW(oracle.table.parameters(), lr=0.05)
    run.train(4, 6)
    for other, message in ((old, "made way for another"), (idle, "drop_states")):
        with pytest.raises(opreg.OpregError, match=message):
            other.step()
    assert_same(run.train(6, 8), oracle.train(4, 8))


@pytest.mark.parametrize("Run", [TorchRun, ArrayRun])
@pytest.mark.parametrize("kind", ["keyed", "keyed files"])
def test_another_kind_of_optimizer_drops_stored_states_only_if_asked(Run, kind, tmp_path):
    Run("keyed").train(0, 3).table.save(tmp_path / "saved")
    run = Run(kind, tmp_path / "files", "Adagrad")
    run.table.load(tmp_path / "saved")
    with pytest.raises(opreg.OpregError, match=r"another optimizer \(adamw\).*drop_states"):
        run.train(3, 4)
    run.table.save(tmp_path / "saved")
    (resumed := Run("keyed")).table.load(tmp_path / "saved")
    assert_same(resumed.train(3, 5), Run("keyed").train(0, 5), 0)
    run.table.drop_states()
    (state,) = run.train(3, 5).optimizer.state.values()
    assert set(state) == {"step", "sum"} and state["step"] == 2


RESETS = {
    "clear": lambda optimizer: optimizer.state.clear(),
    "clear one": lambda optimizer: next(iter(optimizer.state.values())).clear(),
    "pop": lambda optimizer: optimizer.state.popitem(),
    "assign": lambda optimizer: setattr(optimizer, "state", defaultdict(dict)),
}


@pytest.mark.parametrize("Run", [TorchRun, ArrayRun])
@pytest.mark.parametrize("reset", RESETS.values(), ids=list(RESETS))
def test_dropped_states_do_not_come_back(Run, reset, tmp_path):
    run, oracle = Run("keyed").train(0, 4), TorchRun("oracle").train(0, 4)
    reset(run.optimizer), reset(oracle.optimizer)
    run.table.save(tmp_path), run.table.load(tmp_path)
    assert_same(run.train(4, 8), oracle.train(4, 8))


def test_states_that_were_dropped_cannot_be_put_back_empty():
    optimizer = TorchRun("keyed").train(0, 2).optimizer
    old = dict(optimizer.state)
    optimizer.state.clear()
    with pytest.raises(opreg.OpregError, match="have been dropped"):
        optimizer.state.update(old)


@pytest.mark.parametrize("layer_first", [False, True])
def test_state_dicts_roll_back_in_either_order(layer_first):
    def train(layer, optimizer, batches):
        for ids in batches:
            optimizer.zero_grad()
            layer(torch.tensor(ids)).square().sum().backward()
            optimizer.step()
        return layer.eval()(torch.arange(9)), layer.train()

    layer = torch_nn.Embedding(None, 2, capacity=4)
    optimizer, later = torch_optim.Adam(layer.parameters(), lr=0.1), [[3, 7], [8, 1], [2, 3]]
    train(layer, optimizer, [[1, 2], [3, 4], [1]])
    saved = [(each, copy.deepcopy(each.state_dict())) for each in (optimizer, layer)]
    expected, _ = train(layer, optimizer, later)
    for each, state in saved[:: -1 if layer_first else 1]:
        each.load_state_dict(state)
    torch.testing.assert_close(train(layer, optimizer, later)[0], expected)


def test_a_late_row_starts_from_the_first_rate_after_any_resume():
    def run_at(rate):
        run = TorchRun("keyed", None, "Rprop")
        run.optimizer.param_groups[0]["lr"] = rate
        return run

    first, second = run_at(0.05).train(0, 3), run_at(0.01)
    first.optimizer.param_groups[0]["lr"] = 0.01
    second.table.load_state_dict(first.table.state_dict())
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert_same(second.train(3, 9), first.train(3, 9), 0)


def test_a_write_that_would_not_take_effect_is_refused():
    empty, used = torch_nn.Embedding(None, 2), torch_nn.Embedding(None, 2)
    used(FIRST)
    for message, attempts in {
        "pass init=": [
            lambda: torch.nn.init.normal_(used.weight),
            lambda: empty.weight.data.mul_(0.1),
            lambda: nd.Table(None, 2).__setitem__(slice(None), 0),
        ],
        "a copy of its rows": [lambda: used.state_dict()["weight"].add_(1)],
        "only its own layer": [lambda: torch.nn.functional.embedding(FIRST, used.weight)],
    }.items():
        for attempt in attempts:
            with pytest.raises(opreg.OpregError, match=message):
                attempt()


def test_a_frozen_table_admits_no_id():
    layer = torch_nn.Embedding(None, 2).requires_grad_(False)
    assert not layer(FIRST).any() and not len(layer.ids)


@pytest.mark.parametrize("Run", [TorchRun, ArrayRun])
def test_a_table_is_freed_with_its_last_reference(Run):
    gc.disable()
    try:
        run = Run("keyed").train(0, 3)
        table = weakref.ref(run.table._table)
        del run
        assert table() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("Run", [TorchRun, ArrayRun])
@pytest.mark.parametrize("name", ["AdamW", "Adamax"])
def test_threads_that_read_and_save_see_whole_steps(Run, name, tmp_path):
    run, done, errors = Run("keyed", None, name).train(0, 1), threading.Event(), []
    ids = torch.from_numpy(run.keys) if Run is TorchRun else run.keys

    def read():
        try:
            while not done.is_set():
                with torch.no_grad():
                    run.table(torch.as_tensor(run.table.ids) if Run is TorchRun else ids)
                run.table.save(tmp_path)
        except Exception as error:
            errors.append(error)

    (reader := threading.Thread(target=read)).start()
    run.train(1, 30)
    done.set(), reader.join()
    assert not errors
    assert_same(run, expected := Run("keyed", None, name).train(0, 30))
    (resumed := Run("keyed", None, name)).table.load(tmp_path)
    step = int(*(state["step"] for state in resumed.optimizer.state.values()))
    assert_same(resumed.train(step, 30), expected)


@pytest.mark.parametrize("in_files", [False, True])
def test_steps_on_known_ids_prepare_nothing_anew(in_files, tmp_path, monkeypatch):
    if in_files:
        needs_table_files()
    layer = torch_nn.Embedding(None, 2, path=tmp_path if in_files else None)
    optimizer, prepared = torch_optim.AdamW(layer.parameters()), []
    for step in range(6):
        if step == 3:
            monkeypatch.setattr(calls, "Prepared", lambda *given, **_: prepared.append(given))
        optimizer.zero_grad()
        layer(torch.tensor([5, 9])).sum().backward()
        optimizer.step()
    assert not prepared
