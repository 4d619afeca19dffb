"""The three core updates: their numbers, storage types, requests and refusals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nd
import opreg


def adam(weight, grad, mean, var, lr):
    mean, var = 0.9 * mean + 0.1 * grad, 0.999 * var + 0.001 * grad**2
    return weight - lr * mean / (np.sqrt(var) + 1e-8), mean, var


def drawn(shape, dtype="float32"):
    """A weight, a gradient and Adam's two states."""
    rng = np.random.default_rng(0)
    return [rng.uniform(0.5, 2, shape).astype(dtype) for _ in range(4)]


def arrays(values):
    return [nd.array(value, dtype=value.dtype) for value in values]


def rows(values, ids, shape):
    return nd.sparse.row_sparse_array((np.array(values, "float32"), ids), shape=shape)


def test_only_declared_inputs_are_mutated():
    weight, grad, mean, var = nd.array([2]), nd.array([4]), nd.zeros(1), nd.zeros(1)
    new = nd.adam_update(weight, grad, mean, var, lr=0.1, rescale_grad=0.5, wd=0.1)
    assert_allclose(new.asnumpy(), 1.68377, rtol=1e-5)
    assert (weight.asscalar(), grad.asscalar()) == (2, 4)
    assert_allclose(mean.asnumpy(), 0.22, rtol=1e-6)


def test_adam_clips_after_the_decay_and_signum_before():
    mean, mom, options = nd.zeros(1), nd.zeros(1), {"lr": 0.1, "wd": 0.5, "clip_gradient": 1}
    nd.adam_update(nd.array([10]), nd.array([3]), mean, nd.zeros(1), **options)
    nd.signum_update(nd.array([10]), nd.array([3]), mom, **options)
    assert_allclose([mean.asscalar(), mom.asscalar()], [0.1, -6], rtol=1e-6)


def test_the_sign_of_nan_is_zero():
    new = nd.signsgd_update(nd.ones(3), nd.array([np.nan, 0, 2]), lr=0.1)
    assert_allclose(new.asnumpy(), [1, 1, 0.9])


@pytest.mark.parametrize("lr", [0.25, "0.25", np.float32(0.25), np.float64(0.25), "array"])
def test_every_spelling_of_a_rate_gives_one_result(lr):
    lr = nd.array([0.25]) if lr == "array" else lr
    assert nd.signsgd_update(nd.ones(1), nd.ones(1), lr=lr).asscalar() == 0.75


def test_a_schedule_drives_the_rate():
    step = nd.array([2], dtype="int64")
    rate = nd.learning_rate(step, base_lr=1, policy="exp", gamma=0.5)
    assert nd.signsgd_update(nd.ones(1), nd.ones(1), lr=rate).asscalar() == 0.75


@pytest.mark.parametrize("position", range(4))
def test_out_may_be_any_input(position):
    values = drawn(37)
    given = arrays(values)
    nd.adam_update(*given, lr=0.1, out=given[position])
    assert_allclose(given[position].asnumpy(), adam(*values, 0.1)[0], rtol=1e-5)


@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("shift", [-3, 3])
def test_out_may_overlap_any_input(position, shift):
    values, memory = drawn(64), nd.zeros(70)
    given = arrays(values)
    given[position] = memory[3:67]
    given[position][:] = values[position]
    out = nd.adam_update(*given, lr=0.1, out=memory[3 + shift : 67 + shift])
    assert_allclose(out.asnumpy(), adam(*values, 0.1)[0], rtol=1e-5)


def test_a_state_may_be_the_gradient():
    weight, grad, _, var = drawn(40)
    given = arrays([weight, grad, var])
    new = nd.adam_update(given[0], given[1], given[1], given[2], lr=0.1)
    assert_allclose(new.asnumpy(), adam(weight, grad, grad, var, 0.1)[0], rtol=1e-5)


@pytest.mark.parametrize(("req", "expected"), [("write", 0.9), ("add", 5.9), ("null", 5)])
def test_requests(req, expected):
    out, mom = nd.full(2, 5), nd.zeros(2)
    nd.signum_update(nd.ones(2), nd.ones(2), mom, lr=0.1, out=out, req=req)
    assert_allclose(out.asnumpy(), expected, rtol=1e-6)
    assert_array_equal(mom.asnumpy(), -1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grad": nd.zeros(0)}, r"grad has shape \(0,\), but weight has \(3,\)"),
        ({"var": nd.ones(3, dtype="float64")}, "var has dtype float64, but weight has float32"),
        ({"out": nd.ones(4)}, r"out has shape \(4,\)"),
        ({"lr": nd.ones(2)}, r"lr has shape \(2,\)"),
        ({"beta1": 1.5}, r"beta1: expected float in \[0, 1\]"),
        ({"lr": float("nan")}, "lr: expected finite float"),
        ({"bta1": 0.5}, "did you mean 'beta1'"),
        ({"var": None}, "var must be given"),
        ({"req": "append"}, "req must be one of"),
    ],
)
def test_a_refused_call_names_the_cause_and_writes_nothing(change, message):
    given = {name: nd.ones(3) for name in ("weight", "grad", "mean", "var")}
    with pytest.raises(opreg.OpregError, match=message):
        nd.adam_update(**{**given, "lr": 0.1, "out": given["weight"], **change})
    assert all((array.asnumpy() == 1).all() for array in given.values())


def test_two_states_may_not_be_one_array():
    state = nd.ones(3)
    with pytest.raises(ValueError, match="mean and var overlap"):
        nd.adam_update(nd.ones(3), nd.ones(3), state, state, lr=0.1)


@pytest.mark.parametrize(("lazy", "expected"), [(True, [1, 0.85, 1]), (False, [0.95, 0.85, 0.95])])
@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize("in_place", [True, False])
def test_lazy_updates_touch_only_listed_rows(lazy, expected, stype, in_place):
    weight = nd.ones((3, 1)).tostype(stype)
    options = {"lr": 0.1, "wd": 0.5, "lazy_update": lazy, "out": weight if in_place else None}
    new = nd.signsgd_update(weight, rows([[1]], [1], (3, 1)), **options)
    assert new.stype == stype
    assert_allclose(new.asnumpy()[:, 0], expected, rtol=1e-6)
    assert in_place or (weight.asnumpy() == 1).all()


def test_a_full_update_of_a_large_table_equals_the_dense_one():
    values = drawn((40_000, 64))
    values[1][::3] = 0
    dense, sparse = arrays(values), arrays(values)
    sparse[1] = sparse[1].tostype("row_sparse")
    for given in (dense, sparse):
        nd.adam_update(*given, lr=0.1, wd=0.1, lazy_update=False, out=given[0])
    for first, second in zip(dense, sparse, strict=True):
        assert_array_equal(first.asnumpy(), second.asnumpy())


def test_a_sparse_weight_gains_the_rows_that_it_lacks():
    weight, mom = rows([[5]], [2], (4, 1)), nd.sparse.zeros("row_sparse", (4, 1))
    nd.signum_update(weight, rows([[1], [-1]], [0, 2], (4, 1)), mom, lr=0.5, out=weight)
    assert_array_equal(weight.asnumpy()[:, 0], [-0.5, 0, 5.5, 0])
    assert weight.indices.asnumpy().tolist() == mom.indices.asnumpy().tolist() == [0, 2]


def test_unlike_storage_updates_every_row_and_warns_at_the_callers_line():
    weight, mom = nd.ones((3, 1)).tostype("row_sparse"), nd.zeros((3, 1))
    with pytest.warns(opreg.StorageFallbackWarning, match="updates every row") as caught:
        nd.signum_update(weight, rows([[1]], [1], (3, 1)), mom, lr=0.1, wd=1, out=weight)
    assert caught[0].filename == __file__
    assert_allclose(weight.asnumpy(), 0.9)


def test_a_fallback_turned_into_an_error_writes_nothing():
    weight = nd.ones((2, 2))
    with pytest.raises(opreg.StorageFallbackWarning, match="grad made dense"):
        nd.signsgd_update(weight, nd.ones((2, 2)).tostype("csr"), lr=0.1, out=weight)
    assert_array_equal(weight.asnumpy(), 1)


def test_repeated_rows_are_summed_and_bad_ones_refused():
    assert_array_equal(rows([[1], [2], [5]], [2, 0, 0], (3, 1)).asnumpy()[:, 0], [7, 0, 1])
    for row in (3, -1):
        with pytest.raises(IndexError, match=f"row {row} is outside"):
            rows([[1]], [row], (3, 1))


def test_the_last_row_of_a_table_of_more_than_two_billion_elements():
    # Pages that are never touched take no memory.
    table = nd.zeros((20_000_000, 128))
    nd.signsgd_update(table, rows(np.ones((1, 128)), [19_999_999], table.shape), lr=1, out=table)
    wrapped = (19_999_999 * 128 - 2**31) // 128
    assert_array_equal(table[-2:].asnumpy().mean(axis=1), [0, -1])
    assert not table[wrapped - 1 : wrapped + 2].asnumpy().any()


def test_embedding_refuses_ids_that_name_no_row():
    table = nd.ones((3, 2))
    for ids, message in [
        ([3], "outside"),
        ([-1], "outside"),
        ([0.5], "whole"),
        ([np.nan], "outside"),
    ]:
        with pytest.raises(IndexError, match=message):
            nd.Embedding(nd.array(ids), table, input_dim=3, output_dim=2)


def test_an_id_beyond_float32_is_exact_as_an_integer():
    table = nd.zeros((2**24 + 2, 1))
    table[2**24 + 1] = 7
    ids = nd.array([2**24 + 1], dtype="int32")
    assert nd.Embedding(ids, table, input_dim=len(table), output_dim=1).asscalar() == 7


@pytest.mark.parametrize("dtype", ["int64", "int32", "float32", "float64", "int16"])
@pytest.mark.parametrize("rows", [1, 2047, 2048, 2049, 2**22 + 1, 2**45])
def test_rows_are_sorted_and_merged_in_a_table_of_any_height(rows, dtype):
    rng = np.random.default_rng(0)
    highest = min(
        rows - 1, {"int32": 2**31 - 1, "float32": 2**24 - 1, "int16": 2**15 - 1}.get(dtype, rows)
    )
    ids = rng.choice([0, highest, *rng.integers(0, highest + 1, 300)], 1000)
    values = rng.integers(1, 9, 1000).astype("float32")
    merged = nd.sparse.row_sparse_array((values, ids.astype(dtype)), shape=(rows,))
    distinct, places = np.unique(ids, return_inverse=True)
    assert_array_equal(merged.indices.asnumpy(), distinct)
    assert_array_equal(merged.data.asnumpy(), np.bincount(places, values))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("bad", [-1, 4, 0.5, -0.5, 1e30, -1e30, 2.0**63, np.inf, np.nan])
def test_an_id_that_is_no_row_is_refused(bad, dtype):
    with pytest.raises(IndexError, match="Embedding: id"):
        nd.Embedding(nd.array([3, bad, 0], dtype=dtype), nd.ones((4, 2)), input_dim=4, output_dim=2)
