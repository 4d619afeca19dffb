"""mx.optimizer and mx.lr_scheduler."""

import functools
import math
import pickle

import numpy as np
import pytest
import torch

import opreg as mx
from tests.paths import ROOT

NAMES = sorted(mx.optimizer.Optimizer.opt_registry)
GRADS = np.random.default_rng(0).standard_normal((6, 4, 3)).astype("float32")


def train(updater, weight, grads, index=0):
    mx.random.seed(0)  # for SGLD
    for grad in grads:
        updater(index, mx.nd.array(grad, dtype=weight.dtype), weight)
    return weight.asnumpy()


def updater_for(name, **options):
    return mx.optimizer.get_updater(mx.optimizer.create(name, **options))


@pytest.fixture
def registry(monkeypatch):
    base = mx.optimizer.Optimizer
    monkeypatch.setattr(base, "opt_registry", dict(base.opt_registry))


@pytest.mark.parametrize(
    ("name", "options", "peer", "its_options"),
    [
        ("sgd", {"momentum": 0.9, "wd": 0.1}, "SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("nag", {"momentum": 0.9}, "SGD", {"momentum": 0.9, "nesterov": True}),
        ("adam", {"epsilon": 0}, "Adam", {"eps": 0}),
        ("adamw", {"epsilon": 0, "wd": 0.2}, "AdamW", {"eps": 0, "weight_decay": 0.2}),
        ("adamax", {}, "Adamax", {"eps": 0}),
        ("nadam", {}, "NAdam", {}),
        ("adagrad", {"eps": 0}, "Adagrad", {"eps": 0}),
        ("rmsprop", {"epsilon": 0}, "RMSprop", {"eps": 0, "alpha": 0.9}),
    ],
)
def test_classes_agree_with_pytorch_where_the_formulas_do(name, options, peer, its_options):
    theirs = torch.ones(4, 3)
    optimizer = getattr(torch.optim, peer)([theirs], lr=0.1, **its_options)
    for grad in GRADS:
        theirs.grad = torch.tensor(grad)
        optimizer.step()
    updater = updater_for(name, learning_rate=0.1, **options)
    for index in (0, 1):  # The second weight must not inherit the first one's step count.
        ours = train(updater, mx.nd.ones((4, 3)), GRADS, index)
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-5, atol=1e-6)


def test_adams_epsilon_is_not_bias_corrected():
    moved = train(updater_for("adam", learning_rate=1), mx.nd.zeros((1,)), [[1e-8]])
    np.testing.assert_allclose(moved, [-0.030653], rtol=1e-4)


def test_signum_without_momentum_still_decays():
    updater = updater_for("signum", learning_rate=0.1, momentum=0, wd_lh=0.5)
    np.testing.assert_allclose(train(updater, mx.nd.ones((1,)), [[3]]), [0.85])


@pytest.mark.parametrize("name", NAMES)
def test_multi_precision_rounds_a_float32_run(name):
    grads = GRADS.astype("float16")
    wide = train(updater_for(name), mx.nd.ones((4, 3)), grads)
    narrow = train(
        updater_for(name, multi_precision=True), mx.nd.ones((4, 3), dtype="float16"), grads
    )
    assert np.array_equal(narrow, wide.astype("float16"))


def test_sgld_samples_the_distribution_whose_energy_it_descends():
    mx.random.seed(0)
    updater, x = updater_for("sgld", learning_rate=0.02), mx.nd.zeros(4000)
    for _ in range(200):
        updater(0, 4 * (x - 3), x)
    assert x.asnumpy().mean() == pytest.approx(3, abs=0.03)
    assert x.asnumpy().std() == pytest.approx(0.5, abs=0.03)


def test_dcasgd_with_momentum_follows_its_formula():
    weight = previous = np.ones((4, 3))
    velocity = 0
    for grad in GRADS:
        velocity = 0.9 * velocity - 0.1 * (grad + 2 * grad**2 * (weight - previous))
        previous, weight = weight, weight + velocity
    updater = updater_for("dcasgd", learning_rate=0.1, momentum=0.9, lamda=2)
    np.testing.assert_allclose(train(updater, mx.nd.ones((4, 3)), GRADS), weight, 1e-5, 1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_update_takes_lists(name):
    found = []
    for together in (False, True):
        mx.random.seed(0)
        optimizer, weights = mx.optimizer.create(name), [mx.nd.ones((4, 3)) for _ in range(2)]
        columns = [0, 1], weights, [*mx.nd.array(GRADS[:2])]
        columns += ([*map(optimizer.create_state, (0, 1), weights)],)
        for arguments in [columns] if together else zip(*columns, strict=True):
            optimizer.update(*arguments)
        found.append([weight.asnumpy() for weight in weights])
    np.testing.assert_array_equal(*found)


def test_errors_are_also_what_mxnet_raises():
    with pytest.raises(UserWarning):
        mx.optimizer.SGD(lr_scheduler=lambda count: 1).set_learning_rate(2)
    with pytest.raises(AssertionError, match="wd must be 0"):
        mx.optimizer.contrib.GroupAdaGrad(wd=0.1)


@pytest.mark.parametrize(("options", "end"), [({}, 0.98), ({"multi_precision": False}, 1)])
def test_small_steps_in_16_bits_add_up_by_default(options, end):
    updater = updater_for("sgd", learning_rate=1e-4, **options)
    moved = train(updater, mx.nd.ones((1,), dtype="float16"), [[1]] * 200)
    assert moved == np.float16(end)


class Descent(mx.optimizer.Optimizer):
    def update(self, index, weight, grad, state):
        self._update_count(index)
        mx.nd.sgd_update(weight, grad, lr=self._get_lr(index), out=weight)


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize("make", [mx.optimizer.SGD, mx.optimizer.LAMB, Descent])
def test_a_master_gives_way_to_what_is_written_to_its_weight(make, stype):
    updater = mx.optimizer.get_updater(make(learning_rate=1e-6))
    weights = [mx.nd.ones((2, 1), dtype="float16").tostype(stype) for _ in range(2)]
    grad = mx.nd.ones((2, 1), dtype="float16").tostype(stype)
    for value in range(2, 6):
        mx.nd.array([[value], [1]], dtype="float16").copyto(weights[1])
        updater([0, 1], [grad, grad], weights)
        assert weights[1].asnumpy().tolist() == [[value], [1]]


@pytest.mark.parametrize(("name", "at"), [("sgd", 1), ("nag", 1), ("lars", 1), ("signum", 0)])
def test_the_master_weight_is_where_mxnet_has_it(name, at):
    updater = updater_for(name, momentum=0.5)
    moved = train(updater, mx.nd.ones((4, 3), dtype="float16"), GRADS[:1])
    assert np.array_equal(updater.states[0][at].asnumpy().astype("float16"), moved)


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("lamb", "lars", "sgld")])
def test_a_sparse_gradient_moves_only_its_rows(name, stype):
    weight = mx.nd.ones((4, 3)).tostype(stype)
    updater = updater_for(name, lazy_update=name != "dcasgd")
    updater(0, mx.nd.sparse.row_sparse_array((GRADS[0, 2:3], [2]), shape=(4, 3)), weight)
    expected = np.ones((4, 3), "float32")
    expected[2] = train(updater_for(name), mx.nd.ones((4, 3)), GRADS[:1])[2]
    np.testing.assert_allclose(weight.asnumpy(), expected, rtol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_a_resumed_run_continues_bit_for_bit(name):
    options = {"multi_precision": True}
    first, second = updater_for(name, rescale_grad=0.5, **options), updater_for(name, **options)
    weight = mx.nd.ones((4, 3), dtype="bfloat16")
    train(first, weight, GRADS[:3], "w")
    second.set_states(first.get_states(dump_optimizer=True))
    copy = weight.copy()
    assert np.array_equal(train(second, copy, GRADS[3:], "w"), train(first, weight, GRADS[3:], "w"))
    assert second.get_states() == first.get_states()
    assert second.optimizer.num_update == 6


def test_stored_states_open():
    updater = updater_for("adam")
    updater.set_states((ROOT / "tests" / "stored" / "updater.states").read_bytes())
    mean, var = (state.asnumpy() for state in updater.states["w"])
    assert np.allclose(mean, [[0.1, -0.2]]) and np.allclose(var, [[0.001, 0.004]])
    assert (updater.optimizer.learning_rate, updater.optimizer.num_update) == (0.25, 1)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", ["mixed", "half"])
def test_stored_states_of_16_bit_weights_go_on(kind, version):
    """SGD with a rate of 0.25 and a momentum of 0.5 took one step from 1, on a gradient of 1."""
    updater, weight = updater_for("sgd"), mx.nd.full((2,), 0.75, dtype="float16")
    updater.set_states(
        (ROOT / "tests" / "stored" / f"updater-{kind}-{version}.states").read_bytes()
    )
    assert train(updater, weight, [[1, 1]]).tolist() == [0.375, 0.375]


def test_states_without_a_master_gain_one_and_none_is_dropped():
    def started(multi_precision):
        return updater_for("adam", multi_precision=multi_precision)

    weight, plain, mixed = mx.nd.ones((4, 3), dtype="float16"), started(False), started(None)
    train(plain, weight, GRADS[:2])
    mixed.set_states(plain.get_states())
    copy = weight.copy()
    assert np.allclose(train(mixed, copy, GRADS[2:3]), train(plain, weight, GRADS[2:3]), atol=2e-3)
    plain.set_states(mixed.get_states())
    with pytest.raises(mx.OpregError, match="has a master weight"):
        train(plain, weight, GRADS[:1])


class Halving(mx.lr_scheduler.LRScheduler):
    """It keeps state, as MXNet's own do."""

    count = 0

    def __call__(self, num_update):
        while self.count < num_update:
            self.count, self.base_lr = self.count + 1, self.base_lr / 2
        return self.base_lr


@pytest.mark.parametrize(
    ("schedule", "again"),
    [
        (lambda: mx.lr_scheduler.FactorScheduler(1, 0.5, base_lr=1), lambda: None),
        (lambda: mx.lr_scheduler.MultiFactorScheduler([2, 4], 0.5, 1), lambda: None),
        (lambda: mx.lr_scheduler.PolyScheduler(9, 1, pwr=3, warmup_steps=4), Halving),
        (lambda: mx.lr_scheduler.CosineScheduler(9, 1), lambda: None),
        (lambda: Halving(1), Halving),
        (lambda: None, Halving),
    ],
)
def test_a_dumped_optimizer_brings_its_schedule_and_multipliers(schedule, again):
    first = updater_for("lbsgd", lr_scheduler=schedule(), wd=0.1, warmup_strategy="lars")
    first.optimizer.set_lr_mult({0: 0.5})
    first.optimizer.set_wd_mult({0: 3})
    second, weight = updater_for("lbsgd", lr_scheduler=again()), mx.nd.ones((4, 3))
    train(first, weight, GRADS[:3])
    second.set_states(first.get_states(dump_optimizer=True))
    assert np.array_equal(train(second, weight.copy(), GRADS[3:]), train(first, weight, GRADS[3:]))


@pytest.mark.parametrize("other", [None, lambda count: 2.0])
def test_a_schedule_that_no_file_can_hold_must_be_there(other):
    saved = updater_for("sgd", lr_scheduler=lambda count: 1.0, wd=1).get_states(True)
    updater = updater_for("sgd", lr_scheduler=other)
    with pytest.raises(mx.OpregError, match="make the optimizer with that same one"):
        updater.set_states(saved)
    assert updater.optimizer.wd == 0


def test_lars_resumes_with_the_rate_of_its_last_step():
    first, second = (updater_for("lars", momentum=0.9, eta=1) for _ in range(2))
    train(first, weight := mx.nd.ones((4, 3)), GRADS[:3])
    second.set_states(first.get_states())
    for updater in (first, second):
        updater.optimizer.set_learning_rate(0.5)
    assert np.array_equal(train(second, weight.copy(), GRADS[3:]), train(first, weight, GRADS[3:]))


def test_states_go_by_name():
    first = updater_for("adam", param_idx2name={0: "a", 1: "b"})
    train(first, weight := mx.nd.ones((4, 3)), GRADS[:3], 0)
    train(first, mx.nd.ones((4, 3)), GRADS[3:4], 1)
    second = updater_for("adam", param_idx2name={0: "b", 1: "a"})
    second.set_states(saved := first.get_states())
    assert np.array_equal(train(second, weight.copy(), GRADS, 1), train(first, weight, GRADS, 0))
    with pytest.raises(mx.OpregError, match="'b', which is no parameter"):
        updater_for("adam", param_idx2name={0: "a", 1: "c"}).set_states(saved)


def test_sparse_states_stay_sparse_when_saved():
    first, second = updater_for("adagrad"), updater_for("adagrad")
    grad = mx.nd.sparse.row_sparse_array((np.float32([[2]]), [7]), shape=(10**9, 1))
    first(0, grad, mx.nd.sparse.zeros("row_sparse", grad.shape))
    second.set_states(first.get_states())
    assert second.states[0].indices.asnumpy().tolist() == [7]
    assert second.states[0].data.asnumpy().tolist() == [[4]]


def test_foreign_or_damaged_states_are_refused():
    updater = updater_for("adam")
    train(updater, mx.nd.ones((4, 3)), GRADS[:1])
    for data in (
        pickle.dumps({0: None}),
        updater.get_states()[:-3],
        updater_for("sgd").get_states(),
    ):
        with pytest.raises(mx.OpregError, match="states"):
            updater.set_states(data)
    assert updater.optimizer.num_update == len(updater.states) == 1


def test_multipliers_come_from_names_symbols_and_calls():
    net = mx.sym.Variable("a_weight", lr_mult=2) + mx.sym.Variable("b_bias", wd_mult=3)
    names = dict(enumerate(["a_weight", "b_bias", "c_bias", "d_gamma"]))
    updater = updater_for("sgd", learning_rate=0.1, wd=1, sym=net, param_idx2name=names)
    updater.optimizer.set_lr_mult({3: 0.5})
    moved = [train(updater, mx.nd.ones((1,)), [[1]], index)[0] for index in names]
    np.testing.assert_allclose(moved, [0.6, 0.6, 0.9, 0.9], rtol=1e-6)


def test_a_multiplier_that_matches_nothing_is_refused():
    with pytest.raises(mx.OpregError, match="'fc_wieght'.*'fc_weight'"):
        mx.optimizer.SGD(param_idx2name={0: "fc_weight"}).set_lr_mult({"fc_wieght": 2})
    updater = updater_for("sgd")
    updater.optimizer.set_wd_mult({"fc_weight": 2})
    with pytest.raises(mx.OpregError, match="'fc_weight'.*param_idx2name"):
        train(updater, mx.nd.ones((4, 3)), GRADS[:1])
    with pytest.warns(mx.OpregWarning, match="'fc_weight', which has had no update"):
        train(updater, mx.nd.ones((4, 3)), GRADS[:2], "other")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("adan", {}, "did you mean"),
        ("sgd", {"momentun": 0.9}, "'momentun'; did you mean 'momentum'"),
        ("sgd", {"momentum": 1.5}, "SGD: .*momentum"),
        ("adam", {"beta1": 1}, "beta1 must be below 1"),
        ("adam", {"beta2": 2}, "beta2"),
        ("adam", {"learning_rate": "fast"}, "learning_rate"),
        ("lamb", {"lazy_update": True}, "moves every row"),
        ("sgd", {"learning_rate": 1, "lr_scheduler": abs}, "no base_lr"),
        ("groupadagrad", {"wd": 0.1}, "no weight decay"),
    ],
)
def test_bad_options_are_refused_at_once(name, options, message):
    with pytest.raises(mx.OpregError, match=message):
        mx.optimizer.create(name, **options)


def test_a_refused_step_changes_nothing():
    updater, weight = updater_for("adam"), mx.nd.ones((2,))
    with pytest.raises(mx.OpregError, match="index 1"):
        updater([0, 1], [mx.nd.ones((2,)), mx.nd.ones((3,))], [weight, mx.nd.ones((2,))])
    with pytest.raises(mx.OpregError, match="float64"):
        updater([0, 1], [weight, mx.nd.ones((2,), dtype="float64")], [weight, mx.nd.ones((2,))])
    assert updater.optimizer.num_update == 0
    assert weight.asnumpy().tolist() == [1, 1]


def test_a_class_written_for_mxnet_works(registry):
    @mx.optimizer.register
    class Averaged(mx.optimizer.Optimizer):
        def create_state(self, index, weight):
            return mx.nd.zeros(weight.shape, dtype=weight.dtype)

        def update(self, index, weight, grad, state):
            self._update_count(index)
            state += grad
            weight -= self._get_lr(index) * state / self._index_update_count[index]

    updater = updater_for("averaged", learning_rate=0.25, multi_precision=True)
    assert train(updater, mx.nd.ones((1,), dtype="float16"), [[1], [3]]) == 0.25


def test_a_subclass_of_a_built_in_gets_its_update_called():
    class Ascent(mx.optimizer.SGD):
        def update(self, index, weight, grad, state):
            super().update(index, weight, -grad, state)

    updater = mx.optimizer.get_updater(Ascent(learning_rate=0.5, multi_precision=True))
    assert train(updater, mx.nd.ones((1,), dtype="float16"), [[1]]) == 1.5


def test_aggregate_num_batches_the_calls():
    calls = []

    class Batched(mx.optimizer.Optimizer):
        aggregate_num = 2

        def update(self, index, weight, grad, state):
            calls.append(index)

    mx.optimizer.get_updater(Batched())([0, 1, 2], *[[mx.nd.ones((1,))] * 3] * 2)
    assert calls == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("name", "options", "rates"),
    [
        ("Factor", {"step": 2, "factor": 0.5, "stop_factor_lr": 0.3}, [1, 1, 1, 0.5, 0.5, 0.3]),
        ("MultiFactor", {"step": [1, 3], "factor": 0.5}, [1, 1, 0.5, 0.5, 0.25, 0.25]),
        ("Poly", {"max_update": 4, "warmup_steps": 2}, [0, 0.5, 1, 0.25, 0, 0]),
        ("Poly", {"max_update": 2, "warmup_steps": 2, "final_lr": 0.1}, [0, 0.5, 0.1, 0.1]),
        ("Cosine", {"max_update": 4}, [(1 + math.cos(math.pi * t / 4)) / 2 for t in range(5)]),
    ],
)
def test_schedules_give_their_rates_in_any_order(name, options, rates):
    scheduler = getattr(mx.lr_scheduler, name + "Scheduler")(base_lr=1, **options)
    assert [scheduler(t) for t in reversed(range(len(rates)))] == pytest.approx(rates[::-1])


def test_bad_schedules_are_refused():
    for name, make in [
        ("step", lambda: mx.lr_scheduler.FactorScheduler(0)),
        ("increasing", lambda: mx.lr_scheduler.MultiFactorScheduler([3, 3])),
        ("max_update", lambda: mx.lr_scheduler.PolyScheduler(2, warmup_steps=3)),
        ("warmup_mode", lambda: mx.lr_scheduler.CosineScheduler(2, warmup_mode="cubic")),
    ]:
        with pytest.raises(mx.OpregError, match=name):
            make()


@pytest.mark.parametrize("name", ["adam", "sgd", "ftrl"])
@pytest.mark.parametrize("kind", ["FactorScheduler", "CosineScheduler"])
def test_the_one_rate_that_is_given_is_used(name, kind):
    make = functools.partial(getattr(mx.lr_scheduler, kind), 100, warmup_steps=2)
    assigned = make()
    assigned.base_lr = 0.5
    for options in (
        {"learning_rate": 0.5, "lr_scheduler": make()},
        {"lr_scheduler": make(base_lr=0.5)},
        {"lr_scheduler": assigned},
    ):
        scheduler = mx.optimizer.create(name, **options).lr_scheduler
        assert [scheduler(1), scheduler(2)] == [0.25, 0.5]


def test_a_scheduler_owns_the_rate():
    scheduler = mx.lr_scheduler.FactorScheduler(1, 0.5, base_lr=1)
    with pytest.raises(mx.OpregError, match="learning_rate=0.3 differs .* base_lr=1"):
        mx.optimizer.SGD(learning_rate=0.3, lr_scheduler=scheduler)
    optimizer = mx.optimizer.SGD(learning_rate=1, lr_scheduler=scheduler)
    assert train(mx.optimizer.get_updater(optimizer), mx.nd.zeros((1,)), [[1], [1]]) == -1.5
    with pytest.raises(mx.OpregError, match="lr_scheduler"):
        optimizer.set_learning_rate(0.1)
    with pytest.raises(mx.OpregError, match="base_lr=1"):
        optimizer.lr = 0.1


def test_a_scheduler_that_is_assigned_starts_from_the_given_rate():
    optimizer = mx.optimizer.SGD(learning_rate=0.5)
    optimizer.lr_scheduler = mx.lr_scheduler.CosineScheduler(10)
    assert optimizer.learning_rate == 0.5


def test_a_list_follows_edited_options_and_a_copy_goes_on_alone():
    updater, weights = updater_for("sgd", learning_rate=1), [mx.nd.zeros(1), mx.nd.zeros(1)]
    grads = [mx.nd.ones(1)] * 2
    for scale in (1, 1, 1, 10, 100):
        updater.optimizer.rescale_grad = scale
        updater([0, 1], grads, weights)
    twin, copies = pickle.loads(pickle.dumps((updater, weights)))
    twin([0, 1], grads, copies)
    assert [each.asscalar() for each in weights + copies] == [-113, -113, -213, -213]
    updater.optimizer.momentum = 0.5  # There is no state for it.
    with pytest.raises(mx.OpregError, match="mom"):
        updater([0, 1], grads, weights)
    assert (weights[0].asscalar(), updater.optimizer.num_update) == (-113, 5)
