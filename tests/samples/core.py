"""The sign updates, Adam, Embedding, and the ops that serve graphs."""

import numpy as np


def samples(rng):
    def away_from_zero(*shape):
        return (rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)).astype("float32")

    weight, grad, mean = (away_from_zero(5, 7) for _ in range(3))
    yield "signsgd_update", [weight, grad], {"lr": 0.1, "wd": 0.01}
    yield "signum_update", [weight, grad, mean], {"lr": 0.1, "momentum": 0.9, "wd_lh": 0.1}
    yield "adam_update", [weight, grad, mean, mean**2], {"lr": 0.1, "clip_gradient": 1.0}
    ids = np.array([[4, 0], [4, 2]])
    for sparse in (False, True):
        yield "Embedding", [ids, weight], {"input_dim": 5, "output_dim": 7, "sparse_grad": sparse}
    yield "_row_slices", [ids, away_from_zero(2, 2, 7), weight], {}
    yield "_sum_slices", [grad], {}
    yield "_snapshot", [weight], {}
    yield "_after", [weight, grad], {}
