"""Draws schedules.svg beside this file: every policy of learning_rate, from the op itself."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

import nd

WARMUP = {"constant_warmup_num_iter": 12, "linear_warmup_num_iter": 18}
POLICIES = {
    "fixed": {},
    "step": {"stepsize": 25, "gamma": 0.5},
    "exp": {"gamma": 0.96},
    "inv": {"gamma": 0.1, "power": 0.75},
    "poly": {"max_iter": 80, "power": 0.5},
    "gate": {"num_iter": 40, "multiplier_1": 1, "multiplier_2": 0.3},
    "alter": {"active_period": 20, "inactive_period": 10},
    "constantWarmup": {"num_iter": 30, "multiplier": 0.3},
    "linearWarmup": {"num_iter": 40},
    "pieceWarmup": {"n1": 20, "n2": 50, "m1": 0.2, "m2": 0.6, "m3": 1},
    "hill": {"num_iter": 20, "gamma": 0.05, "power": 1.5, "end_multiplier": 0.2},
    "slope": {"num_iter_1": 25, "num_iter_2": 70, "multiplier_1": 1, "multiplier_2": 0.2},
    "cyclical": {"base_lr": 0.2, "max_lr": 1, "stepsize": 12, "decay": 0.7},
    "cosine": {"min_lr": 0, "max_lr": 1, "period": 15, "t_mult": 2, "lr_shrink": 0.8},
    "constantThenLinearWarmup": WARMUP,
    "compositeCyclical": {**WARMUP, "base_lr": 0.5, "cyclical_max_lr": 1, "cyclical_step_size": 12},
    "compositeCosine": {**WARMUP, "cosine_min_lr": 0, "cosine_max_lr": 1, "cosine_period": 40},
    "composite": {
        "sub_policy_num_iters": [20, 30, 50],
        "sub_policy_0_policy": "linearWarmup",
        "sub_policy_0_num_iter": 20,
        "sub_policy_1_policy": "fixed",
        "sub_policy_2_policy": "poly",
        "sub_policy_2_max_iter": 100,
        "sub_policy_2_power": 2,
        "sub_policy_2_lr_scale": 4,
    },
}


def draw() -> Figure:
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    panels = figure.subplots(3, 6, sharex=True, sharey=True)
    counters = [nd.array([t], dtype="int64") for t in range(101)]
    for panel, (policy, args) in zip(panels.flat, POLICIES.items(), strict=True):
        rates = [nd.learning_rate(t, policy=policy, **{"base_lr": 1, **args}) for t in counters]
        panel.plot([rate.asscalar() for rate in rates], color="#1f5fa8", linewidth=1.5)
        panel.set_title(policy, fontsize=9)
        panel.set(xticks=[0, 50, 100], yticks=[0, 0.5, 1])
        panel.tick_params(labelsize=8)
        panel.grid(color="0.92")
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("iteration", fontsize=10)
    figure.supylabel("learning rate", fontsize=10)
    return figure


if __name__ == "__main__":
    # With a fixed salt and no date, the same curves give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "schedules"}):
        draw().savefig(Path(__file__).with_name("schedules.svg"), metadata={"Date": None})
