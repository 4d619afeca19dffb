"""sym.optim against Caffe2's graph-building optimizers; see docs/caffe2.md.

A case trains the parameters "w" and "v". Its "optimizers" are built in order; each one's
"calls" either attach a parameter or call a method. Each of its "feeds" precedes one run.
"""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from .learning_rate import POLICIES, count, pick, real, some

PEER = "legacy"

STEPS = 7
SCHEDULES = ["step", "exp", "inv", "hill", "slope", "alter", "linearWarmup", "cosine"]
ADAGRAD = "AdagradOptimizer"


def normal(rng, *shape):
    return rng.standard_normal(shape).astype("float32")


def base_options(rng, name, share):
    rate, epsilon, decay = real(rng, 0.01, 0.3), real(rng, 1e-4, 0.1), real(rng, 0.5, 0.95)
    momentum = real(rng, 0.3, 0.95)
    if name == "SgdOptimizer":
        nesterov = pick(rng, False, False, True)
        return some(rng, share, base_learning_rate=rate, momentum=momentum, nesterov=nesterov)
    own = {
        ADAGRAD: {},
        "AdamOptimizer": {"beta1": momentum, "beta2": decay},
        "RmsPropOptimizer": {"decay": decay, "momentum": momentum},
        "AdadeltaOptimizer": {"decay": decay},
    }
    return some(rng, share, alpha=rate, epsilon=epsilon, **own[name])


def schedule(rng):
    """A policy with its arguments, and a first iteration that puts its changes within reach."""
    policy = pick(rng, *SCHEDULES)
    args, marks, _ = POLICIES[policy](rng, 1)
    if policy == "cosine":
        args["t_mult"] = 2.0
    return dict(args, policy=policy, **({"iter_val": max(marks[0] - 3, 0)} if marks else {}))


def feature_options(rng, feature):
    scaling = {
        "stepsize": count(rng, 1, 4),
        "upper_bound_iter": count(rng, 4, 10),
        "scale": real(rng, 0.5, 1.2),
        "to_aux": pick(rng, True, False),
    }
    options = {
        "policy": schedule(rng),
        "decay": {"decay": real(rng, 0.5, 0.99)},
        "weight_decay": {"weight_decay": real(rng, 0.01, 0.5)},
        "lars": {"lars": pick(rng, 0.0, real(rng, 0.1, 1))},
        "sum": {"sparse_dedup_aggregator": "sum"},
        "mean": {"sparse_dedup_aggregator": "mean"},
        "rowWise": {"rowWise": True},
        "effective_lr": {"output_effective_lr": True},
        "update": {"output_effective_lr_and_update": True},
        "weight_scale": {"weight_scale": scaling},
        "halflife": {"counter_halflife": count(rng, 1, 10)},
        "engine": {"engine": pick(rng, "SIMD", "CUDNN")},
    }
    return options.get(feature, {})


def gradient(rng, name, shape, sparse, scale):
    if not sparse:
        return {name + "_grad": scale * normal(rng, *shape)}
    ids = rng.integers(shape[0], size=count(rng, 2, 7))
    ids[-1] = ids[0]
    return {name + "_ids": ids, name + "_values": scale * normal(rng, len(ids), *shape[1:])}


def draw(rng, name, features):
    options = base_options(rng, name, 0 if "defaults" in features else 0.8)
    for feature in features:
        options.update(feature_options(rng, feature))
    sparse = {"w": "sparse" in features or "mixed" in features, "v": "sparse" in features}
    shapes = {"w": (count(rng, 3, 7), pick(rng, 1, 3, 8, 11)), "v": pick(rng, (5,), (4, 2, 3))}
    if "weight_decay" in features:
        shapes["v"] = pick(rng, (5,), shapes["v"])
    scales = {"w": 1, "v": 1e-4 if "defaults" in features else 1}  # Small enough to show epsilon.
    params = {p: normal(rng, *shape) for p, shape in shapes.items()}
    if "lars" in features and rng.random() < 0.3:
        params["v"][:] = 0
    feeds = [{} for _ in range(STEPS)]
    for feed in feeds:
        for p, shape in shapes.items():
            feed.update(gradient(rng, p, shape, sparse[p], scales[p]))
        if "multiplier" in features:
            feed["factor"] = np.array([real(rng, 0.2, 2)], "float32")

    calls = [["attach", "w"], ["attach", "v"]]
    if "multiplier" in features:
        calls.insert(count(rng, 0, 2), ["add_lr_multiplier", "factor"])
    if "scale" in features:
        calls.insert(pick(rng, 0, 0, 0, 1), ["scale_learning_rate", real(rng, 0.2, 3)])
    if "frozen" in features:
        calls.insert(0, ["scale_learning_rate", 0.0])
    optimizers = [{"name": name, "options": options, "calls": calls}]
    if "two" in features:
        other = pick(rng, name, "AdamOptimizer")
        own = dict(base_options(rng, other, 1), policy="exp", gamma=real(rng, 0.7, 0.95))
        optimizers.append({"name": other, "options": own, "calls": [calls.pop()]})

    outputs = ["_effective_lr"] if {"effective_lr", "update"} & set(features) else []
    outputs += ["_update"] if "update" in features else []
    fetch = [*params, *(p + suffix for p in params for suffix in outputs)]
    case = {"optimizers": optimizers, "params": params, "feeds": feeds, "fetch": fetch}
    return dict(case, rtol=1e-4, atol=3e-6)


COMMON = "defaults,dense,policy,policy,multiplier,scale,two"
SLICES = "sparse,sparse sum,sparse mean,mixed policy,sparse sum multiplier"
RECIPES = {
    ADAGRAD: [
        (2, COMMON),
        (2, SLICES),
        (2, "decay,weight_decay,lars,effective_lr,update,weight_scale,sparse weight_decay"),
        (2, "sparse rowWise,sparse rowWise sum,sparse rowWise mean weight_decay"),
        (2, "sparse halflife,sparse rowWise sum halflife,sparse rowWise weight_scale"),
        (1, "frozen,engine,sparse engine,mixed halflife policy,mixed lars,lars multiplier policy"),
        (1, "decay weight_decay update,effective_lr lars,effective_lr update multiplier"),
        (1, "weight_scale update,sparse mean weight_scale,sparse rowWise weight_decay policy"),
    ],
    "AdamOptimizer": [(1, COMMON), (2, SLICES), (1, "frozen,sparse rowWise,sparse rowWise sum")],
    "SgdOptimizer": [(2, COMMON), (2, SLICES), (1, "frozen,lars,mixed lars,lars multiplier")],
    "RmsPropOptimizer": [(2, COMMON)],
    "AdadeltaOptimizer": [(1, COMMON), (1, SLICES), (1, "frozen")],
}


def cases(rng):
    for name, rows in RECIPES.items():
        recipes = [recipe for times, row in rows for recipe in row.split(",") * times]
        for i, recipe in enumerate(recipes):
            features = recipe.split()
            yield dict(draw(rng, name, features), id=f"{name}-{'-'.join(features)}-{i}")
    for i, feature in enumerate(DEFINED * 2):
        yield dict(draw_defined(rng, feature), id=f"{ADAGRAD}-defined-{feature}-{i}")


# Options that Caffe2 1.8 cannot run. Their answers come from the formulas in the reference.

DEFINED = ["mask", "mask_rows", "mask_file", "prune", "swa", "ema", "teacher", "counter", "rarity"]


def draw_defined(rng, feature):
    recipe = {"mask_rows": ["sparse"], "rarity": ["sparse", "rowWise", "halflife", "weight_decay"]}
    case = draw(rng, ADAGRAD, recipe.get(feature, ["weight_scale"] if feature == "counter" else []))
    optimizer = case["optimizers"][0]
    optimizer["calls"], case["fetch"] = [["attach", "w"]], ["w"]
    start, every, end = count(rng, 1, 4), count(rng, 1, 3), count(rng, 6, 9)
    mask = {"mask_tensor": (rng.random(case["params"]["w"].shape) < 0.6).astype("float32")}
    prune = {"prune_delays": [start, start + 3], "prune_ratios": [0.25, pick(rng, 0.5, 0.75)]}
    swa = {"swa_avg_start_it": start, "swa_avg_end_it": end, "swa_feedback_step": every}
    swa.update(swa_feedback_start_it=start + count(rng, 1, 3), swa_feedback_end_it=count(rng, 6, 9))
    ema = {"ema_start": start, "ema_end": end, "ema_step": every, "ema_alpha": real(rng, 0.5, 0.9)}
    counter = {"use_dedicated_lr_iteration_counter": True, "iter_val": count(rng, 1, 9)}
    options = {
        "prune": {"pruning_options": dict(prune, prune_block_size=count(rng, 1, 4))},
        "swa": {"swa_options": swa},
        "ema": {"ema_options": ema},
        "teacher": {"ema_options": dict(ema, ema_teacher_alpha=real(rng, 0.1, 0.5))},
        "counter": dict(counter, policy="exp", gamma=real(rng, 0.7, 0.95)),
        "rarity": {},
    }
    optimizer["options"].update(options.get(feature, {"pruning_options": mask}))
    if feature == "teacher":
        optimizer["calls"].insert(0, ["set_mapping_for_param2ema_teacher_param", {"w": "teacher"}])
    case["mask_in_file"] = feature == "mask_file"
    why = "Caffe2 1.8 cannot run this option; the formulas are in docs/caffe2.md"
    return dict(case, why=why, expect=by_formula(case, SimpleNamespace(**optimizer["options"])))


def pruning_mask(w, ratio, size):
    weights = np.add.reduceat(np.abs(w).ravel(), range(0, w.size, size))
    keep = np.ones(len(weights))
    keep[np.argsort(weights, kind="stable")[: int(ratio * len(weights))]] = 0
    return keep.repeat(size)[: w.size].reshape(w.shape)


def by_formula(case, given):
    option = vars(given).get
    pruning, swa, ema = (option(name + "_options", {}) for name in ("pruning", "swa", "ema"))
    halflife, scaling = option("counter_halflife"), option("weight_scale")
    w = case["params"]["w"].astype("float64")
    h = np.zeros(len(w) if halflife else w.shape)
    seen, last = np.zeros(len(w)), np.zeros(len(w), "int64")
    mask, mean = pruning.get("mask_tensor", np.ones_like(w)), np.zeros_like(w)
    moving = {key: np.zeros_like(w) for key in ("ema_alpha", "ema_teacher_alpha") if key in ema}
    history = []
    for t, feed in enumerate(case["feeds"], 1):
        rate = option("alpha", 0.01) * option("gamma", 1) ** (t + option("iter_val", 0))
        ids = feed.get("w_ids", range(len(w)))
        for i, g in zip(ids, feed.get("w_values", feed.get("w_grad"))):
            g = g + option("weight_decay", 0) * (halflife / seen[i] if seen[i] else 1) * w[i]
            h[i] += np.mean(g * g) if halflife else g * g
            w[i] = mask[i] * (w[i] - rate * g / (np.sqrt(h[i]) + option("epsilon", 1e-4)))
        for i in ids if halflife else []:
            seen[i], last[i] = 1 + seen[i] * 0.5 ** ((t - last[i]) / halflife), t
        if t in pruning.get("prune_delays", []):
            ratio = pruning["prune_ratios"][pruning["prune_delays"].index(t)]
            mask = pruning_mask(w, ratio, pruning["prune_block_size"])
            w *= mask
        if swa:
            if swa["swa_avg_start_it"] <= t < swa["swa_avg_end_it"]:
                mean += (w - mean) / (t - swa["swa_avg_start_it"] + 1)
            if t in range(*(swa["swa_feedback_" + key] for key in ("start_it", "end_it", "step"))):
                w = mean.copy()
        for key, average in moving.items():
            if t <= ema["ema_start"]:
                average[:] = w
            elif t in range(ema["ema_start"], ema["ema_end"], ema["ema_step"]):
                average += (1 - ema[key]) * (w - average)
        if scaling and (t + 1) % scaling["stepsize"] == 0 and t + 1 < scaling["upper_bound_iter"]:
            w *= scaling["scale"]
            h *= scaling["scale"] if scaling["to_aux"] else 1
        history.append({"w": w.astype("float32")})
    local = [x.astype("float32") for x in [h, *([mean] if swa else []), *moving.values()]]
    local += [seen, last] if halflife else []
    shared = [np.array([STEPS], "int64")] if halflife else []
    return {"steps": history, "auxiliary": [{"local": local, "shared": shared}]}


def caffe2_front():
    from caffe2.python import core, optimizer, workspace

    np.asscalar = np.generic.item  # Caffe2's lars code calls this, and NumPy 1.23 dropped it.
    workspace.ResetWorkspace()
    return SimpleNamespace(
        Net=core.Net,
        optim=optimizer,
        Slice=core.GradientSlice,
        feed=workspace.FeedBlob,
        fetch=workspace.FetchBlob,
        run=workspace.RunNetOnce,
    )


def opreg_front():
    import nd
    import sym

    ws = sym.Workspace()

    def feed(name, x):
        ws[name] = nd.array(x, dtype="int64") if x.dtype.kind == "i" else nd.array(x)

    return SimpleNamespace(
        Net=sym.Net,
        optim=sym.optim,
        Slice=sym.optim.GradientSlice,
        feed=feed,
        fetch=lambda name: np.array(ws[name].asnumpy()),
        run=ws.run,
    )


def build(front, net, init, spec, first_feed):
    options = dict(spec["options"])
    if "weight_scale" in options:
        options["weight_scale"] = SimpleNamespace(**options["weight_scale"])
    opt = getattr(front.optim, spec["name"])(**options)
    for method, arg in spec["calls"]:
        if method != "attach":
            getattr(opt, method)(arg)
        elif arg + "_ids" in first_feed:
            opt(net, init, arg, front.Slice(arg + "_ids", arg + "_values"))
        else:
            opt(net, init, arg, arg + "_grad")
    return opt


def train(case, front):
    for name, x in case["params"].items():
        front.feed(name, x)
    net, init = front.Net("train"), front.Net("init")
    built = [build(front, net, init, spec, case["feeds"][0]) for spec in case["optimizers"]]
    front.run(init)
    history = []
    for feed in case["feeds"]:
        for name, x in feed.items():
            front.feed(name, x)
        front.run(net)
        history.append({name: front.fetch(name) for name in case["fetch"]})
    auxiliary = [
        {kind: [front.fetch(name) for name in getattr(aux, kind)] for kind in ("local", "shared")}
        for aux in (opt.get_auxiliary_parameters() for opt in built)
    ]
    return {"steps": history, "auxiliary": auxiliary}


def run(case, peer):
    with tempfile.TemporaryDirectory() as folder:
        if case.get("mask_in_file"):
            options, path = case["optimizers"][0]["options"], str(Path(folder, "masks.npz"))
            np.savez(path, w_mask=options["pruning_options"]["mask_tensor"])
            options["pruning_options"] = {"mask_db_path": path, "mask_db_type": "npz"}
        return train(case, caffe2_front() if peer else opreg_front())
