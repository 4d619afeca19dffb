"""LARS, LBSGD and DCASGD, and the ops with which MXNet updates many weights at once.

Not covered: DCASGD with momentum (MXNet raises), and LARS with a changing rate on more than one
weight (MXNet corrects only the momentum of those in a step's first call).
"""

from . import _nd, mx_optimizers
from ._nd import call, number, signed, some, subset, uniform

PEER = "legacy"

NAMES = ["fc_weight", "fc_bias", "norm_gamma", "embedding"]
SCHEDULE = {"name": "FactorScheduler", "params": {"step": 2, "factor": 0.6, "base_lr": 0.2}}
WARMUP = {"batch_scale": 3, "warmup_epochs": 2, "updates_per_epoch": 4}
# (name, options, the number of weights, whether gradients are row_sparse, whether scheduled)
RUNS = [
    ("lars", {"eta": 0.3}, 4, False, False),
    ("lars", {"eta": 0.3, "eps": 0.2, "momentum": 0.8}, 4, False, False),
    ("lars", {"eta": 0.3, "momentum": 0.8}, 1, False, True),
    ("lars", {"eta": 0.3, "momentum": 0.8, "momentum_correction": False}, 2, False, True),
    ("lars", {"eta": 0.3, "momentum": 0.8}, 2, True, False),
    ("lars", {"eta": 0.3, "lazy_update": False}, 2, True, False),
    ("lbsgd", {"momentum": 0.7}, 2, True, False),
    ("lbsgd", {**WARMUP, "momentum": 0.7}, 2, False, True),
    ("lbsgd", {**WARMUP, "warmup_strategy": "power2", "begin_epoch": 1}, 2, False, False),
    ("lbsgd", {**WARMUP, "warmup_strategy": "sqrt", "begin_num_update": 5}, 2, False, False),
    ("lbsgd", {"warmup_strategy": "lars", "batch_scale": 2, "momentum": 0.7}, 2, False, False),
    ("dcasgd", {"lamda": 0.5}, 2, False, True),
    ("dcasgd", {}, 2, True, False),
]


def runs(rng):
    for name, options, count, sparse, scheduled in RUNS:
        options = {**options, "wd": number(rng, 0.05, 0.2), "learning_rate": 0.2}
        options.update(some(rng, rescale_grad=number(rng, 0.5, 2), clip_gradient=1.2))
        grads = [list(signed(rng, (count, 4, 3))) for _ in range(9)]
        if sparse:
            grads = [[_nd.row_sparse(g, subset(rng, 4)) for g in step] for step in grads]
        arrays = {"weights": list(signed(rng, (count, 4, 3))), "grads": grads}
        yield name, {"name": name, "options": options, "scheduled": scheduled, **arrays}


def run_optimizer(mx, case):
    options = dict(case["options"], param_idx2name=dict(enumerate(NAMES)))
    if case["scheduled"]:
        options["lr_scheduler"] = mx_optimizers.make_scheduler(mx, SCHEDULE)
    updater = mx.optimizer.get_updater(mx.optimizer.create(case["name"], **options))
    weights, seen = [_nd.load(mx, weight) for weight in case["weights"]], []
    for grads in case["grads"]:
        updater(list(range(len(weights))), [_nd.load(mx, grad) for grad in grads], weights)
        seen.append(_nd.observe(weights))
    return seen


def calls(rng):
    arrays = {name: signed(rng, (2, 3)) for name in ("w", "g", "m")}
    arrays.update({name: signed(rng, 5) for name in ("v", "h", "n")})
    arrays.update(lrs=uniform(rng, 2, 0.1, 0.5), wds=uniform(rng, 2, 0, 0.2))
    half = "a, b, c, d = [x.astype('float16') for x in (w, g, v, h)]; "
    for kind, listed, out in (
        ("sgd", "w, g, v, h", "w, v"),
        ("sgd_mom", "w, g, m, v, h, n", "w, v"),
        ("mp_sgd", "a, b, w, c, d, v", "a, c"),
        ("mp_sgd_mom", "a, b, m, w, c, d, n, v", "a, c"),
    ):
        options = {"rescale_grad": 0.5, "clip_gradient": 0.7, "num_weights": 2}
        options.update({"momentum": 0.8} if "mom" in kind else {})
        op = f"nd.preloaded_multi_{kind}_update"
        code = call(op, listed, "lrs, wds", f"out=[{out}]", **options)
        yield "preloaded", {"code": f"{half}{code}; [w, v, m, n]", "inputs": arrays}
    sums = "nd.multi_sum_sq(w, v * 0, num_arrays=2), nd.multi_sum_sq(g, h, num_arrays=2)"
    lists, rates = "[w, v], [g, h], [m, n], [m * m, n * n]", "[0.1, 0.2], [0.05, 0]"
    for code in (
        f"[{sums}]",
        f"nd.multi_lars(lrs, {sums}, wds, eta=0.1, eps=0.01, rescale_grad=0.5)",
        f"nd.contrib.multi_adamw_update({lists}, 0.5, {rates}, [1, 0.5], out=[w, v]); [w, v, m]",
        f"nd.contrib.multi_lamb_update({lists}, [1, 3], {rates}, out=[w, v]); [w, v, m]",
        "nd.reset_arrays(w, v, num_arrays=2); [w, g, v]",
    ):
        yield "multi", {"code": code, "inputs": arrays}


def cases(rng):
    return _nd.numbered([*runs(rng), *calls(rng)])


def run(case, peer):
    mx = _nd.library(peer)
    if "code" not in case:
        return {"steps": run_optimizer(mx, case)}
    arrays = {name: _nd.load(mx, spec) for name, spec in case["inputs"].items()}
    return {"value": _nd.observe(_nd.evaluate(mx, case["code"], arrays))}
