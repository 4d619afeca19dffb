import numpy as np


def samples(rng):
    def normal(*shape):
        return rng.standard_normal(shape).astype("float32")

    def positive(*shape):
        return rng.uniform(0.5, 2, shape).astype("float32")

    def step(*more):
        return [normal(4, 3), normal(4, 3), *more]

    def at(t):
        return np.array([t], "int64")

    def mask():
        return (rng.random((4, 3)) < 0.6).astype("float32")

    def ids():
        return np.array([2, 0, 2], "int64")

    pieces = {"sub_policy_num_iters": [3, 4], "sub_policy_0_policy": "fixed"}
    pieces |= {"sub_policy_1_policy": "exp", "sub_policy_1_gamma": 0.9}
    yield "learning_rate", [at(7)], {"base_lr": 0.1, "policy": "cosine", "period": 5}
    yield "learning_rate", [at(5)], {"base_lr": -0.5, "policy": "composite", **pieces}
    yield "_scale_rate", [positive(1), positive(1)], {}
    yield "_scale_rate_from_cpu", [positive(1), positive(1)], {}
    yield "_adam_rate", [positive(1), at(3)], {"beta1": 0.9, "beta2": 0.99}
    yield "_lars_factor", step(positive(1), positive(1), 9 * positive(1)), {"offset": 0.25}

    rate = {"lr": 0.1}
    yield "_caffe2_momentum_update", step(normal(4, 3)), {**rate, "momentum": 0.9}
    yield "_caffe2_rmsprop_update", step(positive(4, 3), normal(4, 3)), {**rate, "momentum": 0.5}
    yield "_caffe2_row_adam_update", step(normal(4, 3), positive(4)), rate
    yield "_caffe2_adagrad_update", step(positive(4, 3)), {**rate, "decay": 0.9, "wd": 0.1}
    yield "_caffe2_open_adagrad_update", step(positive(4, 3)), rate
    yield "_caffe2_masked_adagrad_update", step(positive(4, 3), mask()), rate
    yield "_caffe2_masked_row_adagrad_update", step(positive(4), mask()), rate
    yield "_caffe2_rare_row_adagrad_update", step(positive(4), positive(4)), rate

    yield "_average_update", step(), {"kept": 0.75}
    yield "_swa_update", step(at(3)), {"feedback_start_it": 3}
    yield "_ema_update", step(at(3)), {"ema_alpha": 0.75}
    yield (
        "_weight_scale",
        [normal(4, 3), at(3)],
        {"stepsize": 2, "upper_bound_iter": 9, "scale": 0.5},
    )
    pruning = {"prune_delays": [3], "prune_ratios": [0.5], "prune_block_size": 5}
    yield "_prune_update", [normal(4, 3), mask(), at(3)], pruning

    yield "_state_like", [normal(4, 3)], {"value": 0.5, "per_row": True}
    yield "_decay_for", [normal(4, 3)], {"weight_decay": 0.25}
    yield "_increment", [at(3)], {}
    halflife = {"counter_halflife": 4}
    yield "_count_rows", [rng.random(4), np.arange(4, dtype="int64"), ids(), at(5)], halflife
    yield "_decay_by_rarity", [positive(4), 1 + rng.random(4), ids(), rng.random(1)], halflife
    yield "_share_slices", [normal(3, 2), ids()], {}
