import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nd
import opreg
import sym
from sym import optim
from tests.sym.nets.training import SLICE, Training

CLASSES = [getattr(optim, name) for name in optim.__all__ if re.fullmatch(r".+Optimizer", name)]


def nets():
    return sym.Net("train"), sym.Net("init")


def test_blob_names_number_the_instances_of_each_class_and_follow_the_device():
    class Named(optim.Optimizer):
        pass

    first, second = Named(), Named()
    assert first.get_cpu_blob_name("lr", "node") == "Named_0_lrnode_cpu"
    assert second.get_gpu_blob_name("lr", 3, "node") == "Named_1_lrnode_gpu3"
    assert second.make_unique_blob_name("lr") == "Named_1_lr_cpu"
    with opreg.gpu(2):
        assert second.make_unique_blob_name("lr") == "Named_1_lr_gpu2"
    assert first.attributes == second.attributes
    with pytest.raises(NotImplementedError):
        first.scale_learning_rate(2)
    with pytest.raises(NotImplementedError):
        first(*nets(), "w", "g")


@pytest.mark.parametrize(
    ("opt", "grad", "local", "shared"),
    [
        (optim.SgdOptimizer(), "g", "", "ONE_0_0"),
        (optim.SgdOptimizer(momentum=0.5), "g", "momentum", "ONE_0_0"),
        (optim.AdamOptimizer(), "g", "first_moment second_moment", "optimizer_iteration"),
        (
            optim.AdamOptimizer(rowWise=True),
            SLICE,
            "first_moment avg_second_moment",
            "optimizer_iteration",
        ),
        (optim.RmsPropOptimizer(), "g", "mean_squares momentum", ""),
        (optim.AdadeltaOptimizer(), "g", "squared_moment squared_moment_update", ""),
        (optim.AdagradOptimizer(weight_decay=0.1), "g", "squared_sum", ""),
        (
            optim.AdagradOptimizer(rowWise=True, counter_halflife=5, weight_decay=0.1),
            SLICE,
            "avg_squared_sum update_counter prev_update_iter",
            "optimizer_iteration",
        ),
    ],
)
def test_states_have_the_names_that_caffe2_gives_them(opt, grad, local, shared):
    net, init = nets()
    opt(net, init, "w", grad)
    opt(net, init, optim.ParameterInfo("v", grad))
    expected = [f"{param}_{suffix}" for param in "wv" for suffix in local.split()]
    assert opt.get_auxiliary_parameters() == (expected, shared.split() * 2)


def test_attributes_are_a_deep_copy():
    opt = optim.AdagradOptimizer(alpha=0.5, policy="exp", gamma=0.9)
    fields = opt.attributes
    fields["init_kwargs"].clear()
    assert (fields["alpha"], opt.init_kwargs) == (0.5, {"gamma": 0.9})


def test_build_lr_makes_one_counter_and_one_negative_rate():
    (net, init), ws, opt = nets(), sym.Workspace(), optim.Optimizer()
    lr, counter = opt.build_lr(net, init, 2.0, policy="exp", gamma=0.5, iter_val=2)
    assert opt.build_lr(net, init, 7.0) == (opt.make_unique_blob_name("lr"), "optimizer_iteration")
    assert opt.build_lr(net, init, 7.0, "own")[0] == "own"
    with pytest.raises(opreg.OpregError, match="iter_val=5 cannot apply"):
        optim.Optimizer().build_lr(net, init, 1.0, iter_val=5)
    ws.run(init)
    ws.run(net)
    assert [ws[name].asscalar() for name in (counter, lr, "own")] == [3, -0.25, -7]
    assert (ws[counter].shape, ws[counter].dtype) == ((1,), np.int64)


def test_a_multiplier_applies_to_later_parameters_and_is_read_at_every_run():
    (net, init), ws, opt = nets(), sym.Workspace(), optim.SgdOptimizer(1.0)
    for param, multiplier in (("a", "half"), ("b", "triple"), ("c", "half"), ("d", "half")):
        opt(net, init, param, "g")
        opt.add_lr_multiplier(multiplier, is_gpu_blob=param == "b")
        ws[param] = nd.zeros(1)
    ws.update(g=nd.array([-1]), half=np.array(0.5), triple=nd.array([3]))
    ws.run(init)
    ws.run(net)
    ws["triple"][:] = 30
    ws.run(net)
    assert [ws[param].asscalar() for param in "abcd"] == [2, 1, 33, 1]


def test_parameters_share_the_ops_that_compute_their_rate():
    (net, init), opt = nets(), optim.AdamOptimizer()
    opt.add_lr_multiplier("factor")
    opt(net, init, "w", "g")
    before = len(str(net).splitlines())
    opt(net, init, "v", "h")
    assert len(str(net).splitlines()) == before + 1


def test_the_ordinary_counter_needs_a_dedicated_one_beside_it():
    (net, init), ws, opt = nets(), sym.Workspace(), optim.Optimizer()
    with pytest.raises(ValueError, match="use_dedicated_lr_iteration_counter"):
        opt.build_non_lr_iter(net, init)
    opt.use_dedicated_lr_iteration_counter = True
    counters = opt.build_lr(net, init, 1.0, iter_val=7)[1], opt.build_non_lr_iter(net, init)
    constants = opt.create_lars_inputs(init, 0.5, 2.0, 8.0)
    ws.run(init)
    ws.run(net)
    assert counters == ("optimizer_iteration_lr", "optimizer_iteration")
    assert [ws[name].asscalar() for name in counters + constants] == [8, 1, 0.5, 2, 8]


@pytest.mark.parametrize(("aggregator", "first"), [("sum", 4), ("mean", 2)])
def test_dedup_stores_each_id_once(aggregator, first):
    net, ws = sym.Net(), sym.Workspace()
    merged = optim.Optimizer.dedup(net, aggregator, SLICE)
    net.sgd_update(["w", merged], "w", lr=-1)
    ws.update(w=nd.zeros((6, 1)), rows=nd.array([[1], [7], [3]]), ids=np.array([2, 5, 2], "int32"))
    ws.run(net)
    assert [ws[name].asnumpy().tolist() for name in merged] == [[2, 5], [[first], [7]]]
    ws["ids"][:] = nd.array([0, 1, 3])
    ws.run(net)
    assert ws["w"].asnumpy().ravel().tolist() == [1, 7, first, 3, 0, 7]


def test_dedup_needs_a_slice_and_a_known_aggregator():
    assert optim.Optimizer.dedup(sym.Net(), None, SLICE) is SLICE
    for aggregator, grad in (("max", SLICE), ("sum", "g")):
        with pytest.raises(ValueError, match="aggregator|GradientSlice"):
            optim.Optimizer.dedup(sym.Net(), aggregator, grad)


@pytest.mark.parametrize(
    ("aggregator", "history", "weight"), [(None, 25, 0.82), ("sum", 49, 0.9), ("mean", 12.25, 0.9)]
)
def test_repeated_rows_go_one_by_one_unless_they_are_merged(aggregator, history, weight):
    opt = optim.AdagradOptimizer(0.1, epsilon=0, sparse_dedup_aggregator=aggregator)
    run = Training(opt, [[1], [1]], SLICE)
    assert_allclose(run.step([[3], [4]], [1, 1]), [[1], [weight]], rtol=1e-6)
    assert run["w_squared_sum"].tolist() == [[0], [history]]
    assert run["rows"].tolist() == [[3], [4]]
    assert_allclose(run.step(np.zeros((0, 1)), []), [[1], [weight]], rtol=1e-6)


@pytest.mark.parametrize("aggregator", [None, "mean"])
def test_a_bad_id_stops_the_step_before_anything_is_written(aggregator):
    run = Training(optim.AdamOptimizer(sparse_dedup_aggregator=aggregator), [[1], [1]], SLICE)
    with pytest.raises(IndexError, match=r"row 2 is outside \[0, 2\)"):
        run.step([[1], [1]], [0, 2])
    assert (run["w"].tolist(), run["optimizer_iteration"]) == ([[1], [1]], 0)


def test_signum_follows_its_formula_with_a_schedule():
    rng, options = np.random.default_rng(0), {"weight_decay": 0.2, "wd_lh": 0.1}
    w, m = rng.standard_normal(9), 0
    run = Training(optim.SignumOptimizer(0.5, 0.75, policy="exp", gamma=0.5, **options), w)
    for t, g in enumerate(rng.standard_normal((4, 9)), 1):
        m = 0.75 * m - 0.25 * (g + 0.2 * w)
        w = (1 - 0.1 * 0.5 ** (t + 1)) * w + 0.5 ** (t + 1) * np.sign(m)
        assert_allclose(run.step(g), w, atol=1e-6)


def test_lars_survives_a_zero_gradient():
    run = Training(optim.SgdOptimizer(2.0, lars=0.0), [3, 4])
    assert run.step([0, 0]).tolist() == [3, 4]
    assert run.step([1, 0]).tolist() == [-7, 4]


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_float_types_follow_float32(kind, dtype):
    runs = [Training(kind(0.1), [1, 1], dtype=each) for each in ("float32", dtype)]
    for grad in ([0, 0.001], [0.5, 0]):
        expected, found = (run.step(grad) for run in runs)
        assert found.dtype == dtype
        assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("kind", [k for k in CLASSES if k is not optim.RmsPropOptimizer])
def test_a_rate_of_zero_builds_nothing(kind):
    (net, init), opt = nets(), kind(0.5)
    opt.scale_learning_rate(0)
    opt(net, init, "w", "g")
    assert (str(net), str(init)) == tuple(map(str, nets()))


MASK = {"pruning_options": {"mask_tensor": np.ones(2)}}
DELAYS = {"pruning_options": {"prune_delays": [1], "prune_ratios": [0.5]}}


@pytest.mark.parametrize(
    ("opt", "grad", "message"),
    [
        (optim.SgdOptimizer(-1), "g", "negative"),
        (optim.SgdOptimizer(momentum=2), "g", "momentum: expected"),
        (optim.SgdOptimizer(lars=-1), "g", "lars: expected"),
        (optim.SgdOptimizer(momentun=0.9), "g", "momentun"),
        (optim.SgdOptimizer(iter_val=-1), "g", "iter_val"),
        (optim.SgdOptimizer(sparse_dedup_aggregator="max"), SLICE, "aggregator"),
        (optim.SgdOptimizer(), None, "needs a gradient"),
        (optim.RmsPropOptimizer(0), "g", "must be positive"),
        (optim.RmsPropOptimizer(), SLICE, "must be dense"),
        (optim.AdamOptimizer(rowWise=True), "g", "rowWise needs a GradientSlice"),
        (optim.AdamOptimizer(beta1=1), "g", "less than 1"),
        (optim.AdamOptimizer(policy="step"), "g", "stepsize must be given"),
        (optim.AdagradOptimizer(rowWise=True), "g", "rowWise needs a GradientSlice"),
        (optim.AdagradOptimizer(decay=0.9), SLICE, "decay other than 1"),
        (optim.AdagradOptimizer(weight_decay=0.1, lars=0.5), "g", "weight_decay with lars"),
        (optim.AdagradOptimizer(weight_decay=0.1, **MASK), "g", "weight_decay with pruning"),
        (optim.AdagradOptimizer(output_effective_lr=True, **MASK), "g", "lr with pruning"),
        (optim.AdagradOptimizer(**DELAYS), SLICE, "prune_delays with a GradientSlice"),
        (optim.AdagradOptimizer(ema_options={"ema_alpha": 2}), "g", "ema_alpha: expected"),
        (optim.AdagradOptimizer(weight_scale={"scale": 2}), "g", "attributes stepsize"),
    ],
)
def test_a_refused_attachment_changes_nothing(opt, grad, message):
    net, init = nets()
    with pytest.raises(ValueError, match=message):
        opt(net, init, "w", grad)
    assert (str(net), str(init)) == tuple(map(str, nets()))
    assert opt.get_auxiliary_parameters() == ([], [])
    assert not init.BlobIsDefined("optimizer_iteration")
