"""MXNet's update ops and Lion: known answers, sparse gradients and the derived forms."""

import ml_dtypes
import numpy as np
import pytest

import nd
from opreg import OpregError
from tests.samples.mxnet_updates import MASTERED, RULES, prefixed


def arrays(*values, dtype="float32"):
    return [nd.array(np.asarray(value, dtype), dtype=dtype) for value in values]


def close(array, expected, rtol=1e-5):
    np.testing.assert_allclose(array.asnumpy(), expected, rtol=rtol, atol=1e-6)


def operands(name, shape=(6, 3), seed=0):
    rng = np.random.default_rng(seed)
    weight, grad = rng.standard_normal((2, *shape)).astype("float32")
    return weight, grad, list(rng.uniform(0.3, 0.5, (RULES[name][0], *shape)).astype("float32"))


def test_sgd_clips_before_the_decay():
    close(nd.sgd_update(*arrays([10], [3]), lr=0.1, wd=0.5, clip_gradient=1), [9.4])


@pytest.mark.parametrize(("lazy", "expected"), [(True, [1, 0.85, 1]), (False, [0.95, 0.85, 0.95])])
def test_a_lazy_update_decays_only_the_listed_rows(lazy, expected):
    weight = nd.ones((3, 1))
    grad = nd.sparse.row_sparse_array((np.ones((1, 1), "float32"), [1]), shape=(3, 1))
    nd.sgd_update(weight, grad, lr=0.1, wd=0.5, lazy_update=lazy, out=weight)
    close(weight, np.reshape(expected, (3, 1)))


def test_adagrad_sums_a_repeated_row_first():
    weight, history = arrays([[1]], [[0]])
    grad = nd.sparse.row_sparse_array((np.float32([[3], [4]]), [0, 0]), shape=(1, 1))
    nd.sparse.adagrad_update(weight, grad, history, lr=0.1, epsilon=0, out=weight)
    close(history, [[49]])
    close(weight, [[0.9]])


def test_nag_decays_with_the_old_weight_even_in_place():
    weight, grad, mom = arrays([2], [1], [0.5])
    nd.nag_mom_update(weight, grad, mom, lr=0.1, momentum=0.9, wd=0.5, out=weight)
    close(mom, [0.25])
    close(weight, [2.025])


def test_lion_follows_its_paper():
    weight, grad, (mom,) = operands("lion_update")
    state = nd.array(mom)
    result = nd.lion_update(*arrays(weight, grad), state, lr=0.1, beta1=0.8, beta2=0.95, wd=0.3)
    close(result, weight - 0.1 * (np.sign(0.8 * mom + 0.2 * grad) + 0.3 * weight))
    close(state, 0.95 * mom + 0.05 * grad)


def test_adamax_leaves_a_weight_without_gradients_alone():
    close(nd.adamax_update(*arrays([1, 1], [0, 2], [0, 0], [0, 0]), lr=1), [1, 0.9])


@pytest.mark.parametrize("scale", [0, np.inf, np.nan])
def test_adamw_skips_a_step_with_an_unusable_scale(scale):
    given = arrays([1], [2], [3], [4])
    for spelt in (scale, *arrays([scale])):
        nd.contrib.adamw_update(*given, rescale_grad=spelt, lr=1, eta=1, wd=1, out=given[0])
        assert [each.asnumpy()[0] for each in given] == [1, 2, 3, 4]


@pytest.mark.parametrize("name", RULES)
def test_a_sparse_gradient_acts_as_the_dense_one_on_its_rows(name):
    (weight, grad, states), params, rows = operands(name), RULES[name][1], [1, 4]
    sparse = nd.sparse.row_sparse_array((grad[rows], rows), shape=grad.shape)
    update = getattr(nd.op, name)
    expected = update(*arrays(weight, sparse.asnumpy(), *states), **params).asnumpy()
    if "lamb" not in name:
        close(
            update(*arrays(weight), sparse, *arrays(*states), lazy_update=False, **params), expected
        )
        others = np.delete(np.arange(len(weight)), rows)
        expected[others] = weight[others]
    close(update(*arrays(weight), sparse, *arrays(*states), **params), expected)


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", MASTERED)
def test_an_mp_op_is_the_plain_op_on_the_master_weight(name, dtype):
    (weight, grad, states), params = operands(name), RULES[name][1]
    if name == "lamb_update":  # It takes the norm of the 16-bit weight, so pin that norm.
        params = {**params, "lower_bound": 2, "upper_bound": 2}
    narrow, master = arrays(weight, grad, dtype=dtype), nd.array(weight)
    expected = getattr(nd.op, name)(*arrays(weight, narrow[1].asnumpy(), *states), **params)
    update = getattr(nd.op, prefixed("mp_", name))
    update(*narrow, *arrays(*states), master, out=narrow[0], **params)
    close(master, expected.asnumpy())
    assert np.array_equal(narrow[0].asnumpy(), master.asnumpy().astype(dtype))


def test_lamb_measures_the_16_bit_weight_as_mxnet_does():
    weight, grad = arrays([2], [1], dtype="float16")
    master = nd.ones(1)
    nd.mp_lamb_update(weight, grad, nd.zeros(1), nd.zeros(1), master, lr=0.1, t=1, wd=0, out=weight)
    close(master, [0.8])


def test_lambs_mp_phases_make_a_whole_step():
    weight, grad, states = operands("lamb_update")
    narrow, master = arrays(weight, grad, dtype="float16"), nd.array(weight)
    wide = arrays(weight, narrow[1].asnumpy(), *states)
    expected = nd.lamb_update(*wide, t=2, wd=0.1, lr=0.1, upper_bound=2)
    direction = nd.mp_lamb_update_phase1(*narrow, *arrays(*states), master, t=2, wd=0.1)
    norms = arrays([np.linalg.norm(weight)], [np.linalg.norm(direction.asnumpy())])
    nd.mp_lamb_update_phase2(
        narrow[0], direction, *norms, master, lr=0.1, upper_bound=2, out=narrow[0]
    )
    close(master, expected.asnumpy())
    close(narrow[0], expected.asnumpy(), rtol=1e-3)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("name", "shared", "each"),
    [
        ("sgd_mom_update", {"momentum": 0.9}, {"lr": "lrs", "wd": "wds"}),
        ("_adamw_update", {"rescale_grad": 0.5}, {"lr": "lrs", "wd": "wds", "eta": "etas"}),
        ("lamb_update", {}, {"lr": "learning_rates", "wd": "wds", "t": "step_count"}),
    ],
)
def test_a_multi_op_is_the_single_op_on_each_weight(name, shared, each, in_place):
    def groups():
        drawn = [operands(name, shape, seed) for seed, shape in enumerate([(4, 2), (0,), (5, 1)])]
        made = [arrays(weight, grad, *states) for weight, grad, states in drawn]
        made[2][1] = nd.sparse.row_sparse_array((np.float32([[2]]), [3]), shape=(5, 1))
        return made

    if "rescale_grad" in shared:
        shared = {"rescale_grad": nd.array([shared["rescale_grad"]])}
    singles, joined = groups(), groups()
    results = getattr(nd.op, prefixed("multi_", name))(
        *(array for group in joined for array in group),
        out=[group[0] for group in joined] if in_place else None,
        **dict.fromkeys(each.values(), (1, 2, 3)),
        **shared,
    )
    for number, (single, group, result) in enumerate(zip(singles, joined, results, strict=True), 1):
        close(
            result, getattr(nd.op, name)(*single, **dict.fromkeys(each, number), **shared).asnumpy()
        )
        close(group[2], single[2].asnumpy())


@pytest.mark.parametrize(
    ("second", "rates", "message"),
    [
        (([1, 1], [1]), (1, 1), r"grad_1 has shape \(1,\), but weight_1 has \(2,\)"),
        (([1], [1]), (1,), "lrs has 1 values for 2 weights"),
    ],
)
def test_a_multi_op_checks_every_weight_before_it_writes_any(second, rates, message):
    given = arrays([1], [1], *second)
    with pytest.raises(OpregError, match=message):
        nd.multi_sgd_update(*given, lrs=rates, wds=(0, 0), out=given[::2])
    close(given[0], [1])


def test_a_multi_op_refuses_a_weight_that_is_listed_twice():
    weight, grad = arrays([1], [1])
    with pytest.raises(OpregError, match="overlap"):
        nd.multi_sgd_update(
            weight, grad, weight, grad, lrs=(1, 1), wds=(0, 0), out=[weight, weight]
        )


def test_centered_rmsprop_survives_a_steady_gradient():
    """Its variance rounds below zero."""
    weight, states = nd.zeros(64), [nd.zeros(64) for _ in range(3)]
    grad = nd.array(np.linspace(0.5, 3, 64))
    for _ in range(300):
        nd.rmspropalex_update(weight, grad, *states, lr=1e-6, gamma1=0.9, out=weight)
    assert (weight.asnumpy() < 0).all()


@pytest.mark.parametrize(
    ("name", "states", "decay"),
    [
        ("sgd_update", 0, "wd"),
        ("signsgd_update", 0, "wd"),
        ("signum_update", 1, "wd_lh"),
        ("lion_update", 1, "wd"),
    ],
)
def test_a_small_decay_is_not_rounded_into_a_factor(name, states, decay):
    """As a float32, 1 - 1e-7 takes away 1.19e-7."""
    start = np.geomspace(1, 2, 1000, dtype="float32")
    weight, grad, *others = nd.array(start), *(nd.zeros(1000) for _ in range(1 + states))
    for _ in range(300):
        getattr(nd, name)(weight, grad, *others, lr=1e-3, out=weight, **{decay: 1e-4})
    assert np.mean(1 - weight.asnumpy() / start) == pytest.approx(3e-5, rel=0.13)
