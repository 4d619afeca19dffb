"""Sample calls of the rules behind nd.optim."""

import numpy as np

# For each op: the lowest value of each state, and options.
CALLS = {
    "_torch_sgd_mom_update": ([-1], {"momentum": 0.9, "nesterov": True}),
    "_torch_adadelta_update": ([1, 1], {}),
    "_torch_adagrad_update": ([1], {}),
}


def samples(rng):
    def uniform(low, shape=(4, 5)):
        return rng.uniform(low, low + 1, shape).astype(np.float32)

    for name, (lows, options) in CALLS.items():
        for decay in ({}, {"wd": 0.1}):
            yield name, [*map(uniform, [-0.5, 0.5, *lows])], {"lr": 0.1, **options, **decay}
    inputs = [uniform(-0.5), uniform(0.5), uniform(1, (4,))]
    yield "_torch_rowwise_adagrad_update", inputs, {"lr": 0.1, "wd": 0.1}
