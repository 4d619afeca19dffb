"""mx.optimizer's classes on row_sparse gradients, with the default of lazy_update.

Not covered: Signum, which is lazy here; NAG with momentum and wd, as in mx_optimizers; and AdaGrad
with wd, which MXNet refuses.
"""

import itertools

from . import _nd
from ._nd import signed, subset

PEER = "legacy"

PLAIN = ["sgd", "nag", "lars", "lbsgd", "dcasgd", "adam", "adamax", "nadam", "lamb"]
PLAIN += ["adadelta", "rmsprop", "ftrl", "ftml"]
RUNS = [(name, {}) for name in PLAIN] + [
    ("sgd", {"momentum": 0.9}),
    ("nag", {"momentum": 0.9, "wd": 0}),
    ("lars", {"momentum": 0.9, "eta": 0.3}),
    ("lbsgd", {"momentum": 0.9, "batch_scale": 2}),
    ("lbsgd", {"warmup_strategy": "lars"}),
    ("adagrad", {"wd": 0}),
    ("groupadagrad", {"wd": 0}),
    ("rmsprop", {"centered": True}),
]


def runs(rng):
    for (name, options), whole, dtype in itertools.product(RUNS, (True, False), ("f4", "f2")):
        weight = signed(rng, (5, 2)).astype(dtype)
        options = {"learning_rate": 0.1, "wd": 0.1, **options}
        grads = signed(rng, (4, 5, 2)).astype(dtype)
        case = {
            "name": name,
            "options": {**options, "multi_precision": dtype == "f2"},
            "weight": weight if whole else _nd.row_sparse(weight, range(5)),
            "grads": [_nd.row_sparse(grad, subset(rng, 5)) for grad in grads],
            "rtol": 1e-3 if dtype == "f2" else 4e-5,
            "atol": 3e-5,
        }
        yield name, case


def cases(rng):
    return _nd.numbered(runs(rng))


def run(case, peer):
    mx = _nd.library(peer)
    updater = mx.optimizer.get_updater(mx.optimizer.create(case["name"], **case["options"]))
    weight = _nd.load(mx, case["weight"])
    for grad in case["grads"]:
        updater(0, _nd.load(mx, grad), weight)
    return {"weight": weight.asnumpy()}
