"""Every sort of optimizer state follows a table's rows, and is saved with them."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import opreg
from opreg import torch_nn, torch_optim
from tests.nd.files.making import STORED
from tests.nd.tables.keyed import stored
from tests.nd.tables.keyed.training import ArrayRun, TorchRun, assert_same

INT8 = {"state_dtype": "int8", "dtype": "float32"}


@pytest.mark.parametrize("Run", [TorchRun, ArrayRun])
@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("Prodigy", {"lr": 1.0, "d0": 0.01}, 1e-9),  # states from the weight, and for all weights
        ("NAdam", {}, 1e-9),  # a state for the tensor
        ("Rprop", {}, 1e-9),  # one that starts from the rate
        ("Adagrad", {"initial_accumulator_value": 0.3, **INT8}, 1e-3),  # rounded by place
        ("Adam", {"sparse": True, **INT8}, 0.05),
    ],
)
def test_states_grow_reopen_and_resume(Run, name, options, tolerance, tmp_path):
    first = Run("keyed files", tmp_path / "files", name, **options).train(0, 7)
    for step in (7, 8):
        first.train(step, step + 1).table.save(tmp_path / "saved")
    first.table.close()
    reopened = Run("keyed files", tmp_path / "files", name, **options).train(9, 14)
    loaded = Run("keyed", None, name, **options)
    loaded.table.load(tmp_path / "saved")
    assert_same(loaded.train(9, 14), reopened, 0)
    assert_same(loaded, Run("keyed", None, name, **options).train(0, 14), 0)
    assert_same(loaded, ArrayRun("plain", None, name, **options).train(0, 14), tolerance)


@pytest.mark.parametrize("kind", ["files", "keyed"])
@pytest.mark.parametrize("forms", [(None, "int8"), ("int8", None), ("bfloat16", "int8")])
def test_states_keep_their_values_at_another_precision(kind, forms, tmp_path):
    def run_of(folder, form):
        return ArrayRun(kind, tmp_path / folder, "Adam", True, dtype="float32", state_dtype=form)

    first, second = run_of("a", forms[0]).train(0, 9), run_of("b", forms[1])
    first.table.save(tmp_path / "saved"), second.table.load(tmp_path / "saved")
    assert_same(second.train(9, 12), first.train(9, 12), 0.01)
    names = {"exp_avg_codes", "exp_avg_scales"} if forms[1] else {"exp_avg"}
    assert {n for n in second.optimizer.state[second.table] if "sq" not in n} == {"step", *names}


def test_a_state_dict_in_eight_bits_loads_into_a_table_that_then_grows():
    first, second = TorchRun("keyed", **INT8).train(0, 5), TorchRun("keyed", **INT8)
    second.table.load_state_dict(first.table.state_dict())
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert_same(second.train(5, 14), first.train(5, 14), 0)


@pytest.mark.parametrize("library", [torch_optim, torch.optim])
def test_an_optimizers_state_dict_suits_the_checkpoint_saved_beside_it(library, tmp_path):
    def make():
        layer = torch_nn.Embedding(None, 3, capacity=20, seed=0)
        return layer, library.Adagrad(layer.parameters(), lr=0.5)

    def train(layer, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            ids = np.random.default_rng(step).integers(30, size=3)
            layer(torch.from_numpy(ids)).square().sum().backward()
            optimizer.step()
            if step in (15, 16, 17):
                layer.save(tmp_path)
        return layer.eval()(torch.arange(30)).detach(), layer.train()

    first, second = make(), make()
    train(*first, range(18))
    second[0].load(tmp_path)
    assert torch.equal(second[0].ids, first[0].ids)
    second[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
    assert torch.equal(train(*second, range(18, 25))[0], train(*first, range(18, 25))[0])


@pytest.mark.parametrize("Run", [TorchRun, ArrayRun])
@pytest.mark.parametrize("kind", ["files", "keyed files"])
def test_a_schedule_free_optimizer_resumes_from_either_mode(Run, kind, tmp_path):
    def run_of(kind, folder=""):
        return Run(kind, tmp_path / folder, "AdamWScheduleFree", warmup_steps=6)

    def trained(run, start, stop):
        run.optimizer.train()
        return run.train(start, stop)

    expected, first = trained(run_of("keyed"), 0, 9), trained(run_of(kind, "a"), 0, 4)
    for name in ("training", "evaluation"):
        first.table.save(tmp_path / name)
    first.table.flush(), first.optimizer.eval()
    first.table.save(tmp_path / "evaluation"), first.table.close()
    assert_same(trained(run_of(kind, "a"), 4, 9), expected, 1e-12)
    for name in ("training", "evaluation"):
        (second := run_of(kind, f"from {name}")).table.load(tmp_path / name)
        assert_same(trained(second, 4, 9), expected, 1e-12)


def test_a_rule_that_counts_rows_needs_a_fixed_number_of_them(tmp_path):
    in_files = ArrayRun("files", tmp_path, "Adafactor").train(0, 5)
    assert_same(in_files, TorchRun("oracle", None, "Adafactor").train(0, 5))
    with pytest.raises(opreg.OpregError, match="depends on the number of rows"):
        ArrayRun("keyed", None, "Adafactor").train(0, 1)


def test_a_stored_checkpoint_in_eight_bits_keeps_opening():
    table, optimizer = stored.make_in_eight_bits()
    table.load(STORED / "table_checkpoint_int8")
    again = stored.train(*stored.make_in_eight_bits(), stored.BATCHES[:3])
    assert_array_equal(table.ids.asnumpy(), again.ids.asnumpy())
    found = stored.train(table, optimizer, stored.BATCHES[3:])
    expected = stored.train(*stored.make_in_eight_bits(), stored.BATCHES)
    assert_allclose(found.asnumpy(), expected.asnumpy(), atol=0.01)
