"""The remaining update operators, over several steps, with row_sparse where MXNet has it.

Not covered, because MXNet is wrong there: wd in mp_nag_mom_update, and in nag_mom_update with
out=weight (the momentum is decayed with the new weight); the gradient after adamw_update (it is
overwritten); the multi_ operators without out (they fail).
"""

import functools
import operator

import numpy as np

from . import _nd
from ._nd import chance, integer, number, pick, some

PEER = "legacy"

# Parameter ranges. The adaptive rules get a small wd, which cannot cancel a gradient.
WD, SMALL_WD, MOMENTUM = {"wd": (0.03, 0.4)}, {"wd": (0.02, 0.06)}, {"momentum": (0.4, 0.95)}
EPSILON = {"epsilon": (1e-4, 0.1)}
BETAS = {"beta1": (0.5, 0.95), "beta2": (0.7, 0.99), **EPSILON}
RMSPROP = {"gamma1": (0.7, 0.95), "clip_weights": (0.7, 1.4), **EPSILON, **SMALL_WD}

# The path below mx.nd: (states, optional parameters, dense cases, row_sparse cases)
OPS = {
    "sgd_update": ([], WD, 10, 12),
    "sgd_mom_update": (["mom"], {**WD, **MOMENTUM}, 10, 16),
    "mp_sgd_update": (["weight32"], WD, 8, 0),
    "mp_sgd_mom_update": (["mom", "weight32"], {**WD, **MOMENTUM}, 8, 0),
    "nag_mom_update": (["mom"], {**WD, **MOMENTUM}, 14, 0),
    "mp_nag_mom_update": (["mom", "weight32"], MOMENTUM, 8, 0),
    "rmsprop_update": (["n"], RMSPROP, 14, 0),
    "rmspropalex_update": (["n", "g", "delta"], {**RMSPROP, "gamma2": (0.5, 0.95)}, 14, 0),
    "ftrl_update": (["z", "n"], {"lamda1": (0.01, 1), "beta": (0.3, 2), **WD}, 10, 8),
    "ftml_update": (["d", "v", "z"], {**BETAS, **SMALL_WD}, 14, 0),
    "sparse.adagrad_update": (["history"], EPSILON, 0, 12),
    "contrib.group_adagrad_update": (["history"], EPSILON, 0, 10),
    "contrib.adamw_update": (["mean", "var"], {**BETAS, **SMALL_WD}, 14, 0),
    "contrib.mp_adamw_update": (["mean", "var", "weight32"], {**BETAS, **SMALL_WD}, 10, 0),
    "lamb_update_phase1": (["mean", "var"], {**BETAS, **WD}, 14, 0),
}
MULTI_OPS = {
    "multi_sgd_update": [],
    "multi_sgd_mom_update": ["mom"],
    "multi_mp_sgd_update": ["weight32"],
    "multi_mp_sgd_mom_update": ["mom", "weight32"],
}
POSITIVE_STATES = {"n", "d", "v", "var", "history"}
# These subtract nearly equal numbers, 1 - beta2 ** t for one.
LOOSE = {
    "ftrl_update": {"rtol": 4e-5, "atol": 4e-5},
    "ftml_update": {"rtol": 2e-4, "atol": 4e-4},
    "lamb_update_phase1": {"rtol": 1e-4, "atol": 4e-5},
}


def tolerance(op, dtype):
    if "mp_" in op:
        return _nd.TOLERANCE["mixed"]
    return LOOSE[op] if op in LOOSE and dtype == "float32" else _nd.TOLERANCE[dtype]


def draw_dtypes(rng, op):
    """The dtype of the weight and the dtype of the arithmetic."""
    if "mp_" in op:
        return "float16", "float32"
    half = "float16" if "sgd" in op or "nag" in op else "float32"
    return (pick(rng, "float32", "float32", "float64", half),) * 2


def draw_state(rng, name, weight, dtype, fresh):
    if name == "weight32":  # a little off the weight, so it shows which of the two is read
        return (weight * rng.uniform(0.98, 1.02, weight.shape)).astype("float32")
    if fresh:
        return np.zeros(weight.shape, dtype)
    low, high = (0.5, 1.5) if name in POSITIVE_STATES else (-0.4, 0.4)
    return _nd.uniform(rng, weight.shape, low, high, dtype)


def draw_params(rng, ranges, dtype):
    params = {name: number(rng, *span, dtype) for name, span in ranges.items()}
    if dtype == "float32":  # most defaults are not exact in the other types
        params = some(rng, **params)
    scaling = {
        "rescale_grad": number(rng, 0.4, 2, dtype),
        "clip_gradient": _nd.draw_clip(rng, dtype),
    }
    return {**params, **some(rng, **scaling)}


def draw_single(rng, op, sparse):
    names, ranges = OPS[op][:2]
    dtype, exact = draw_dtypes(rng, op)
    shape, fresh = _nd.weight_shape(rng, sparse), chance(rng, 0.4)
    out = "weight" if sparse else pick(rng, "weight", "weight", None, "other")
    params = {"lr": number(rng, 0.07, 0.3, exact), **draw_params(rng, ranges, exact)}
    if "group" in op:
        shape = (shape[0], integer(rng, 1, 9))
    weight = _nd.draw_weight(rng, shape, dtype)
    like = weight[:, :1] if "group" in op else weight
    states = [draw_state(rng, name, like, exact, fresh) for name in names]
    grads = [_nd.draw_gradient(rng, shape, dtype) for _ in range(integer(rng, 2, 3))]

    if op == "nag_mom_update" and out == "weight":
        params.pop("wd", None)
    if op == "ftml_update" and "clip_gradient" in params:
        params["clip_grad"] = params.pop("clip_gradient")
    if op in ("ftml_update", "lamb_update_phase1"):
        params["t"] = 1 if fresh else integer(rng, 2, 30)
    if op == "lamb_update_phase1":
        del params["lr"]
        params, out = {"wd": 0, **params, **some(rng, bias_correction=chance(rng))}, None
    if "adamw" in op:
        params = {"rescale_grad": 1.0, **params, "eta": number(rng, 0.3, 1.5, exact)}
        _nd.tame_default_beta2(params)
    if fresh and dtype == "float32" and "epsilon" in ranges and chance(rng, 0.5):
        grads = [grad * np.float32(10.0 ** -integer(rng, 3, 5)) for grad in grads]
        params.pop("epsilon", None)  # gradients this small show the default, and where it is added
        params.update({"wd": 0} if "wd" in params else {})

    if sparse:
        grads = [_nd.row_sparse(grad, _nd.draw_rows(rng, shape[0])) for grad in grads]
        if "sgd" in op:
            params.update(some(rng, lazy_update=chance(rng, 0.35)))
        if op == "ftrl_update" or ("group" not in op and chance(rng)):
            weight = _nd.row_sparse(weight, range(shape[0]))
            if "sgd" not in op or chance(rng, 0.6):
                states = [
                    _nd.row_sparse(state, [] if fresh else range(shape[0])) for state in states
                ]

    case = {"op": op, "weight": weight, "states": states, "grads": grads, "out": out}
    case["names"] = ["weight", "grad", *names] if chance(rng, 0.15) else None
    if "adamw" not in op:
        params = _nd.spelled(rng, params)
    elif chance(rng):  # the scale as an array; zero, infinity or NaN there skips the update
        scale = params.pop("rescale_grad")
        if out == "weight" and chance(rng, 0.4):
            scale = pick(rng, 0, np.inf, np.nan)
        case["rescale_grad"] = np.array([scale], "float32")
    return {**case, "params": params, **tolerance(op, exact)}


def draw_multi(rng, op):
    dtype, exact = draw_dtypes(rng, op)
    count, fresh = integer(rng, 1, 4), chance(rng, 0.3)
    weights = [_nd.draw_weight(rng, _nd.dims(rng, high=4), dtype) for _ in range(count)]
    params = draw_params(rng, MOMENTUM if "mom" in op else {}, exact)
    params["lrs"] = [number(rng, 0.07, 0.3, exact) for _ in weights]
    params["wds"] = [pick(rng, 0, number(rng, 0.03, 0.4, exact)) for _ in weights]
    return {
        "op": op,
        "weights": weights,
        "states": [
            [draw_state(rng, name, w, exact, fresh) for name in MULTI_OPS[op]] for w in weights
        ],
        "grads": [[_nd.draw_gradient(rng, w.shape, dtype) for w in weights] for _ in range(2)],
        "params": {**params, "num_weights": count},
        **tolerance(op, exact),
    }


def draw_phase2(rng):
    dtype, shape = pick(rng, "float32", "float32", "float64"), _nd.weight_shape(rng)
    draw = functools.partial(number, rng, dtype=dtype)
    norms = [np.array([0 if chance(rng, 0.12) else draw(0.3, 4)], dtype) for _ in range(2)]
    bounds = some(rng, lower_bound=draw(0.7, 1.2), upper_bound=draw(1.2, 2))
    return {
        "op": "lamb_update_phase2",
        "weight": _nd.draw_weight(rng, shape, dtype),
        "states": norms,
        "grads": [_nd.draw_gradient(rng, shape, dtype) for _ in range(2)],
        "params": _nd.spelled(rng, {"lr": draw(0.01, 0.2), **bounds}),
        "out": pick(rng, "weight", None),
        **_nd.TOLERANCE[dtype],
    }


def named_cases(rng):
    for op, (_, _, dense, sparse) in OPS.items():
        name = op.rpartition(".")[2]
        yield from ((name + "/dense", draw_single(rng, op, False)) for _ in range(dense))
        yield from ((name + "/row_sparse", draw_single(rng, op, True)) for _ in range(sparse))
    yield from (("lamb_update_phase2", draw_phase2(rng)) for _ in range(12))
    for op in MULTI_OPS:
        yield from ((op, draw_multi(rng, op)) for _ in range(8))


def cases(rng):
    return _nd.numbered(named_cases(rng))


def run_multi(mx, update, case):
    weights = [_nd.load(mx, weight) for weight in case["weights"]]
    states = [[_nd.load(mx, state) for state in group] for group in case["states"]]
    steps = []
    for grads in case["grads"]:
        groups = [[w, _nd.load(mx, g), *s] for w, g, s in zip(weights, grads, states)]
        update(*[array for group in groups for array in group], out=weights, **case["params"])
        steps.append(_nd.observe(weights))
    return {"steps": steps, "states": _nd.observe(states)}


def run(case, peer):
    mx = _nd.library(peer)
    update = operator.attrgetter(case["op"])(mx.nd)
    if case["op"] in MULTI_OPS:
        return run_multi(mx, update, case)
    if "rescale_grad" in case:
        update = functools.partial(update, rescale_grad=_nd.load(mx, case["rescale_grad"]))
    return _nd.run_steps(mx, update, case, grad_survives=case["op"] != "contrib.adamw_update")
