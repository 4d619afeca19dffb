"""A step waits for the device at most once, to check its ids, and never for dense gradients."""

import runpy
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nd
import opreg
import sym
from nd.optim.arrays import Arrays
from opreg.device.context import CPU, activated, moved
from opreg.kernel import tensor_max, tensor_mean
from opreg.rules.update import update_rule
from opreg.storage import Dense, RowSlices, checked_indices
from tests.paths import ROOT


def counted(record, step):
    record.waits.clear()
    record.launches.clear()
    record.calls.clear()
    step()
    return len(record.waits), len(record.launches) + len(record.calls)


def demo_step(ctx, optimizer="adam"):
    demo = runpy.run_path(str(ROOT / "examples" / "word_vectors.py"))
    options = types.SimpleNamespace(optimizer=optimizer, steps=20)
    model = demo["build_model"](50, 4)
    trainer, step = demo["bind_step"](model, (50, 4), options, ctx, opreg.kv.create("local"))
    trainer.arg_dict["vectors"][:] = 0.5
    ids = np.arange(demo["BATCH"]) % 50
    return trainer, step, {"word": ids, "context": ids[::-1], "label": (ids % 2).astype("float32")}


def test_the_demos_step_waits_once_and_a_bad_id_changes_nothing(gpu, record):
    trainer, step, batch = demo_step(gpu)
    step(batch)
    waits, launches = counted(record, lambda: step(batch))
    assert waits == 1
    assert launches <= 34

    kept = {name: array.asnumpy() for name, array in trainer.arg_dict.items() if name not in batch}
    with pytest.raises(IndexError, match=r"node .*id 50 is outside \[0, 50\)"):
        step(batch | {"context": batch["context"] + 1})
    for name, values in kept.items():
        assert_array_equal(trainer.arg_dict[name].asnumpy(), values, name)


def test_bags_are_checked_in_one_wait(gpu, record):
    ids, offsets = nd.array([3, 1, 3, 0], gpu, "int64"), nd.array([0, 1, 1], gpu, "int64")
    table, sizes = nd.ones((4, 2), gpu), {"input_dim": 4, "output_dim": 2}
    nd.EmbeddingBag(ids, offsets, table, **sizes)
    assert counted(record, lambda: nd.EmbeddingBag(ids, offsets, table, **sizes)) == (1, 3)

    bags = sym.EmbeddingBag(*map(sym.var, ("ids", "offsets", "table")), **sizes)
    weight = sym.var("table")
    update = sym.sgd_update(weight, *sym.grad(sym.sum(bags), ["table"]), lr=1, out=weight)
    executor = update.bind(gpu, {"ids": ids, "offsets": offsets, "table": table})
    assert counted(record, executor.forward)[0] == 1
    assert table.asnumpy()[:, 0].tolist() == [0, 0, 1, -1]
    with pytest.raises(ValueError, match="offsets must start at 0 and never fall"):
        executor.forward(offsets=np.array([1, 4, 2]))
    assert table.asnumpy()[:, 0].tolist() == [0, 0, 1, -1]


@pytest.mark.parametrize(
    ("ids", "problem"),
    [
        (np.array([0, -1]), "-1 is outside"),
        (np.array([2**64 - 1], "uint64"), "is outside"),
        (np.array([1, np.nan], "float32"), "nan is outside"),
        (np.array([1, 2.5], "float16"), "2.5 is not a whole number"),
    ],
)
def test_one_comparison_finds_every_kind_of_bad_id(ids, problem, gpu):
    with activated(gpu), pytest.raises(IndexError, match=problem):
        checked_indices(moved(ids, gpu), 4)


@pytest.fixture
def uncoalesced(monkeypatch):
    """Makes nd.optim take a pair of ids and values, as the drop-in takes PyTorch's gradients."""

    def gradient(front, pair, param):
        return RowSlices.from_parts(Dense(pair[1]), pair[0], (9, 3))

    monkeypatch.setattr(Arrays, "gradient", gradient)

    def stepper(ctx, make, ids=(7, 2, 7, 7, 0)):
        params = [nd.array(np.arange(27).reshape(9, 3) / 9 + at, ctx) for at in range(3)]
        values = moved(np.linspace(-2, -1, 15, dtype="float32").reshape(5, 3), ctx)
        for param, own in zip(params, [(1, 1, 1, 1, 1), (8, 4, 3, 2, 0), ids], strict=True):
            param.grad = moved(np.array(own), ctx), values
        return params, make(params).step

    return stepper


@update_rule(lazy_rows=True)
def counts_its_rows(weight: opreg.Tensor, grad: opreg.Tensor):
    return weight - tensor_mean(weight) * tensor_max(grad)


@pytest.mark.parametrize(
    ("make", "waits"),
    [
        (nd.optim.SparseAdam, 1),
        (lambda params: nd.optim.SGD(params, lr=0.1, momentum=0.9), 1),
        (lambda params: nd.optim.RowWiseAdagrad(params, max_grad_norm=1), 1),
        (lambda params: nd.optim.from_rule(counts_its_rows)(params), 4),
    ],
)
def test_uncoalesced_gradients_share_one_wait(make, waits, uncoalesced, gpu, record):
    (ours, step), (theirs, reference) = (uncoalesced(ctx, make) for ctx in (gpu, CPU))
    for _ in range(2):
        assert counted(record, step)[0] == waits
        reference()
    for found, expected in zip(ours, theirs, strict=True):
        assert_allclose(found.asnumpy(), expected.asnumpy(), rtol=1e-5)


@pytest.mark.parametrize("distinct", [1, 3, 2000])
def test_groups_that_only_the_device_has_counted_are_summed_in_spans(distinct, gpu):
    """There are fewer groups than spans, or more. Small integers add exactly."""
    ids = np.random.default_rng(0).integers(distinct, size=3000) * (np.arange(3000) % 2)
    values, expected = np.arange(6000, dtype="float32").reshape(-1, 2) % 7, np.zeros((2000, 2))
    np.add.at(expected, ids, values)
    slices = RowSlices.from_parts(Dense(moved(values, gpu)), moved(ids, gpu), expected.shape)
    with activated(gpu):
        assert_array_equal(moved(slices.to_dense(), CPU), expected)


def test_a_bad_row_names_its_parameter_and_nothing_moves(uncoalesced, gpu):
    params, step = uncoalesced(gpu, nd.optim.SparseAdam, ids=(0, 1, 9, 3, 4))
    before = params[0].asnumpy()
    with pytest.raises(IndexError, match=r"parameter 2 of group 0: row 9 is outside"):
        step()
    assert_array_equal(params[0].asnumpy(), before)


def test_clipping_never_waits_and_its_norm_is_read_after_every_stream(gpu, record):
    params = [nd.ones(size, gpu) for size in (9, 16)]
    for param in params:
        param.grad = nd.ones(param.shape, gpu)
    optimizer = nd.optim.Adam(params, max_grad_norm=1)
    waits, _ = counted(record, optimizer.step)
    assert (waits, len(record.launches) <= 5) == (0, True)
    assert optimizer.grad_norm == 5
    assert record.waits == ["Device.synchronize", "item"]
