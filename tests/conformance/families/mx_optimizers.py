"""mx.optimizer through create() and get_updater(), and mx.lr_scheduler.

Not covered: nag with both momentum and wd (MXNet decays the momentum with the new weight), signum
with wd_lh but no momentum (it raises), signum with row_sparse gradients (MXNet densifies them;
opreg's operators are lazy), and nadam with several indices (they share one momentum schedule).
"""

import numpy as np

from . import _nd
from ._nd import chance, integer, number, pick, some

PEER = "legacy"

BETAS = {"beta1": (0.5, 0.95), "beta2": (0.7, 0.99)}
EPSILON, MOMENTUM = {"epsilon": (1e-6, 0.1)}, {"momentum": (0.4, 0.95)}
# name: (optional parameters, dense cases, multi_precision cases, row_sparse cases)
OPTIMIZERS = {
    "sgd": (MOMENTUM, 7, 3, 6),
    "nag": (MOMENTUM, 5, 2, 0),
    "signum": ({**MOMENTUM, "wd_lh": (0.03, 0.4)}, 9, 2, 0),
    "adam": ({**BETAS, **EPSILON}, 7, 2, 6),
    "adagrad": ({"eps": (1e-6, 0.1)}, 4, 1, 3),
    "adadelta": ({"rho": (0.7, 0.95), "epsilon": (1e-4, 0.1)}, 4, 1, 0),
    "rmsprop": (
        {"gamma1": (0.7, 0.95), "gamma2": (0.5, 0.9), "clip_weights": (0.7, 1.4), **EPSILON},
        7,
        1,
        0,
    ),
    "ftrl": ({"lamda1": (0.01, 1), "beta": (0.3, 2)}, 4, 1, 2),
    "ftml": ({**BETAS, **EPSILON}, 4, 1, 0),
    "lamb": ({**BETAS, **EPSILON, "lower_bound": (1, 2), "upper_bound": (2, 3)}, 6, 2, 0),
    "adamax": (BETAS, 4, 1, 0),
    "nadam": ({**BETAS, **EPSILON, "schedule_decay": (0.004, 0.5)}, 4, 1, 0),
}
SCHEDULERS = ["FactorScheduler", "MultiFactorScheduler", "PolyScheduler", "CosineScheduler"]
NAMES = ["fc_weight", "fc_bias", "norm_gamma", "norm_beta", "embedding"]  # the ending decides wd


def draw_scheduler(rng, name, length):
    """A schedule that changes within length updates."""
    params = some(rng, base_lr=number(rng, 0.03, 0.3))
    base, warmup = params.get("base_lr", 0.01), 0
    if chance(rng, 0.6):
        warmup = params["warmup_steps"] = integer(rng, 2, max(2, length // 3))
        params["warmup_begin_lr"] = number(rng, base / 10, base / 2)
        params.update(some(rng, warmup_mode=pick(rng, "linear", "constant")))
    if name == "FactorScheduler":
        params.update(step=integer(rng, 1, max(1, length // 4)), factor=number(rng, 0.4, 0.9))
        params.update(some(rng, stop_factor_lr=number(rng, base / 8, base / 2)))
    elif name == "MultiFactorScheduler":
        steps = sorted({integer(rng, 1, length - 1) for _ in range(3)})
        params.update(step=steps, factor=number(rng, 0.2, 0.9))
    else:
        params["max_update"] = integer(rng, warmup + 1, length)
        params["final_lr"] = number(rng, base / 10, base / 2)
    if name == "PolyScheduler":
        params.update(some(rng, pwr=pick(rng, 1, 3, 0.5)))
    return {"name": name, "params": params}


def draw_schedule_case(rng, name):
    length = integer(rng, 12, 40)
    scheduler = draw_scheduler(rng, name, length)
    for key in (
        "warmup_begin_lr",
        "final_lr",
    ):  # their default, zero, is no use to an optimizer case
        if chance(rng, 0.4):
            scheduler["params"].pop(key, None)
    updates, last = list(range(length + 4)), scheduler["params"].get("max_update", 0)
    if chance(rng, 0.3):  # skip some, as a resumed run does; MXNet needs to see max_update itself
        updates = [update for update in updates if update == last or chance(rng, 0.3)]
    return {"scheduler": scheduler, "updates": updates, "rtol": 1e-12, "atol": 1e-15}


def draw_params(rng, name, kind):
    params = some(rng, **{key: number(rng, *span) for key, span in OPTIMIZERS[name][0].items()})
    params.update(some(rng, wd=number(rng, 0.02, 0.05), rescale_grad=number(rng, 0.5, 2)))
    params.update(some(rng, clip_gradient=number(rng, 0.4, 1.5)))
    if chance(rng, 0.8):
        params["learning_rate"] = number(rng, 0.02, 0.2)
    if chance(rng, 0.2):
        params["begin_num_update"] = integer(rng, 1, 20)
    if name == "signum" and "wd" in params:
        params["wd"] = number(rng, 0.4, 1.5)  # large enough to decide a sign
    if name == "signum" and chance(rng, 0.3):
        params["momentum"] = 0.0
        params.pop("wd_lh", None)
    if name == "rmsprop":
        params["centered"] = chance(rng)
    if name == "lamb":
        params.update(some(rng, bias_correction=chance(rng)))
    if kind == "multi_precision":
        params["multi_precision"] = True
    if kind == "row_sparse" and name in ("sgd", "adam"):
        params.update(some(rng, lazy_update=chance(rng, 0.3)))
    if (name == "nag" and "momentum" in params) or (name, kind) == ("adagrad", "row_sparse"):
        params.pop("wd", None)
    return params


def draw_extras(rng, name, params, indices):
    """Names, multipliers and a scheduler. Dictionaries with integer keys are stored as pairs."""
    keys, extras = list(indices), {}
    if chance(rng):
        names = [NAMES[at] for at in rng.permutation(len(NAMES))]
        extras["param_idx2name"] = list(zip(indices, names))
        keys = [pick(rng, index, text, text) for index, text in zip(indices, names)]
    for setting in ("lr_mult", "wd_mult"):
        if chance(rng):
            extras[setting] = [(key, number(rng, 0.3, 1.5)) for key in keys if chance(rng, 0.7)]
    if name != "ftrl" and chance(rng, 0.3):
        extras["scheduler"] = draw_scheduler(rng, pick(rng, *SCHEDULERS), 4)
        params.pop("begin_num_update", None)
        params["learning_rate"] = extras["scheduler"]["params"].get("base_lr", 0.01)
    elif chance(rng, 0.2):
        extras["later_learning_rate"] = number(rng, 0.02, 0.2)
    return extras


def draw_optimizer_case(rng, name, kind):
    sparse, dtype = kind == "row_sparse", "float16" if kind == "multi_precision" else "float32"
    params = draw_params(rng, name, kind)
    indices = rng.permutation(8)[: 1 if name == "nadam" else integer(rng, 2, 3)].tolist()
    shapes = [_nd.weight_shape(rng, True) if sparse else _nd.dims(rng, 1, 2) for _ in indices]
    weights = [_nd.draw_weight(rng, shape, dtype) for shape in shapes]
    # Each step lists [position in weights, gradient]. Some weights sit out, so their counts differ.
    steps = []
    for _ in range(8 if dtype == "float16" else integer(rng, 3, 5)):  # time for float16 to drift
        active = [at for at in range(len(weights)) if at == 0 or chance(rng, 0.8)]
        steps.append(
            [[at, _nd.draw_gradient(rng, shapes[at], dtype, zeros=False)] for at in active]
        )

    if name == "signum":  # no extras: settle_signs() has to know each step's lr and wd
        extras, rule = {}, {"momentum": 0.9, "lr": params.get("learning_rate", 0.01), **params}
        for at, weight in enumerate(weights):
            grads = [grad for step in steps for position, grad in step if position == at]
            _nd.settle_signs(
                rng, weight, np.zeros_like(weight), grads, [slice(None)] * len(grads), rule
            )
    else:
        extras = draw_extras(rng, name, params, indices)
    if sparse:
        steps = [
            [[at, _nd.row_sparse(g, _nd.draw_rows(rng, len(g)))] for at, g in step]
            for step in steps
        ]
        if name == "ftrl" or chance(rng):
            weights = [_nd.row_sparse(weight, range(len(weight))) for weight in weights]
    return {
        "name": pick(rng, name, name, name.upper()),
        "params": params,
        "indices": indices,
        "weights": weights,
        "steps": steps,
        "batched": chance(rng, 0.25),
        **extras,
        "rtol": 1e-3 if dtype == "float16" else 4e-5,
        "atol": 3e-5,
    }


def named_cases(rng):
    for name, (_, *counts) in OPTIMIZERS.items():
        for kind, count in zip(["dense", "multi_precision", "row_sparse"], counts):
            yield from (
                (f"{name}/{kind}", draw_optimizer_case(rng, name, kind)) for _ in range(count)
            )
    for name in SCHEDULERS:
        yield from ((name, draw_schedule_case(rng, name)) for _ in range(6))


def cases(rng):
    return _nd.numbered(named_cases(rng))


def make_scheduler(mx, spec):
    return getattr(mx.lr_scheduler, spec["name"])(**spec["params"])


def make_optimizer(mx, case):
    params = dict(case["params"])
    if "scheduler" in case:
        params["lr_scheduler"] = make_scheduler(mx, case["scheduler"])
    if "param_idx2name" in case:
        params["param_idx2name"] = dict(case["param_idx2name"])
    optimizer = mx.optimizer.create(case["name"], **params)
    if "lr_mult" in case:
        optimizer.set_lr_mult(dict(case["lr_mult"]))
    if "wd_mult" in case:
        optimizer.set_wd_mult(dict(case["wd_mult"]))
    return optimizer


def run(case, peer):
    mx = _nd.library(peer)
    if "updates" in case:
        scheduler = make_scheduler(mx, case["scheduler"])
        return {"rates": np.array([scheduler(update) for update in case["updates"]], "float64")}

    optimizer = make_optimizer(mx, case)
    updater, history = mx.optimizer.get_updater(optimizer), []
    weights = [_nd.load(mx, weight) for weight in case["weights"]]
    for step in case["steps"]:
        calls = [(case["indices"][at], _nd.load(mx, grad), weights[at]) for at, grad in step]
        if case["batched"]:  # one call with a list of indices, of gradients and of weights
            calls = [[list(column) for column in zip(*calls)]]
        for arguments in calls:
            updater(*arguments)
        rate = float(optimizer.learning_rate)
        history.append(
            {"weights": _nd.observe(weights), "num_update": optimizer.num_update, "lr": rate}
        )
        if "later_learning_rate" in case:
            optimizer.set_learning_rate(case["later_learning_rate"])
    return {"steps": history}
