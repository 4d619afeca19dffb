"""Sample calls of MXNet's update ops, and of Lion."""

import numpy as np

STEP = {"lr": 0.1, "rescale_grad": 0.5, "clip_gradient": 0.6}
DECAYED = {**STEP, "wd": 0.05}
LAMB = {"t": 3, "wd": 0.05}
# name: (number of states, parameters)
RULES = {
    "sgd_update": (0, DECAYED),
    "sgd_mom_update": (1, {**DECAYED, "momentum": 0.9}),
    "nag_mom_update": (1, {**DECAYED, "momentum": 0.9}),
    "lion_update": (1, DECAYED),
    "_adamw_update": (2, {**DECAYED, "eta": 0.7}),
    "adamax_update": (2, DECAYED),
    "nadam_update": (2, {**DECAYED, "t": 2, "grad_share": 0.6, "mean_share": 0.5}),
    "_sparse_adagrad_update": (1, DECAYED),
    "rmsprop_update": (1, {**DECAYED, "clip_weights": 1.0}),
    "rmspropalex_update": (3, DECAYED),
    "adadelta_update": (2, {"wd": 0.05}),
    "ftrl_update": (2, DECAYED),
    "ftml_update": (3, {"lr": 0.1, "t": 2, "wd": 0.05}),
    "lamb_update_phase1": (2, LAMB),
    "lamb_update": (2, {**LAMB, "lr": 0.1}),
}
MASTERED = ["sgd_update", "sgd_mom_update", "nag_mom_update", "_adamw_update", "lamb_update"]
RATES = {"lrs": (0.1, 0.2), "wds": (0.0, 0.05)}
MULTI = {
    "sgd_update": RATES,
    "sgd_mom_update": {**RATES, "momentum": 0.9},
    "_adamw_update": {**RATES, "etas": (1.0, 0.5)},
    "lamb_update": {"learning_rates": (0.1, 0.2), "wds": (0.0, 0.05), "step_count": (1, 4)},
}


def prefixed(prefix, name):
    return "_" * name.startswith("_") + prefix + name.lstrip("_")


def samples(rng):
    def inputs(states, shape=(4, 3), master=False):
        weight, grad = rng.standard_normal((2, *shape)).astype("float32")
        # Small positive states keep every root real.
        rest = list(rng.uniform(0.3, 0.5, (states, *shape)).astype("float32"))
        if master:
            return [weight.astype("float16"), grad.astype("float16"), *rest, weight]
        return [weight, grad, *rest]

    for name, (states, params) in RULES.items():
        yield name, inputs(states), params
    for name in MASTERED:
        states, params = RULES[name]
        yield prefixed("mp_", name), inputs(states, master=True), params
    for name, params in MULTI.items():
        states, hidden = RULES[name][0], "_" * (name == "lamb_update")
        count = {"num_tensors" if hidden else "num_weights": 2}
        for prefix, master in (("multi_", False), ("multi_mp_", True)):
            arrays = [*inputs(states, master=master), *inputs(states, (5,), master)]
            yield hidden + prefixed(prefix, name), arrays, {**params, **count}
            if name.startswith("sgd"):
                rates = np.array([*RATES.values()], "float32")
                yield f"preloaded_{prefix}{name}", [*arrays, *rates], count
    yield "multi_sum_sq", [*inputs(0), *inputs(0, (5,))], {"num_arrays": 4}
    yield "multi_lars", inputs(4, (3,))[2:], {"eta": 0.1, "eps": 0.01, "rescale_grad": 0.5}

    yield "_contrib_group_adagrad_update", [*inputs(0), np.ones((4, 1), "float32")], STEP
    yield "lamb_update_phase2", inputs(0), {"lr": 0.1, "r1": 2.0, "r2": 3.0, "upper_bound": 1.5}
    yield "mp_lamb_update_phase1", inputs(2, master=True), LAMB
    weight, _, direction, weight32 = inputs(1, master=True)
    norms = [np.array([norm], "float32") for norm in (2, 3)]
    yield "mp_lamb_update_phase2", [weight, direction, *norms, weight32], {"lr": 0.1}
