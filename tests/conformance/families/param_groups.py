"""nd.optim against torch.optim, with parameter groups; see docs/optimizers.md.

Groups name their parameters by position in the case's "params". Before it takes its "grads",
a step may add a group, change a group's rate, or move to a new optimizer by way of state_dict.
"""

from types import SimpleNamespace

import numpy as np

from .learning_rate import count, pick, some

PEER = "modern"

STEPS = 8
OPTIONS = {
    "Adam": "lr betas eps weight_decay amsgrad maximize",
    "AdamW": "lr betas eps weight_decay amsgrad maximize",
    "RMSprop": "lr alpha eps weight_decay momentum centered maximize",
    "SGD": "lr momentum dampening weight_decay nesterov maximize",
    "Adadelta": "lr rho eps weight_decay maximize",
    "Adagrad": "lr lr_decay weight_decay initial_accumulator_value eps maximize",
    "SparseAdam": "lr betas eps maximize",
}
TOLERANCES = {"float32": {"rtol": 1e-4, "atol": 1e-5}, "float64": {"rtol": 1e-9, "atol": 1e-11}}
RECIPES = [
    "defaults",
    "flat",
    "flat gaps",
    "groups",
    "groups gaps",
    "groups rates",
    "flat add",
    "groups add",
    "groups add again",
    "groups add gaps rates",
    "flat reload",
    "groups rates reload",
    "groups add gaps reload",
    "groups add gaps rates reload",
    "groups add gaps rates reload",
]
SPARSE_RECIPES = ["flat sparse", "groups gaps sparse", "groups add rates reload sparse"]
SWITCHES = {
    "Adam": ["amsgrad", "maximize"],
    "AdamW": ["amsgrad"],
    "RMSprop": ["centered"],
    "SGD": ["nesterov", "maximize"],
}


def draw_options(rng, name, share, sparse, inherited=None):
    """Options for the constructor or, given what it inherits, for a group."""
    values = {
        "lr": rng.uniform(0.01, 0.2),
        "betas": [rng.uniform(0.5, 0.95), rng.uniform(0.5, 0.999)],
        "eps": 10 ** rng.uniform(-6, -1),
        "alpha": rng.uniform(0.8, 0.99),
        "rho": rng.uniform(0.5, 0.95),
    }
    for key in ("weight_decay", "momentum", "dampening", "lr_decay", "initial_accumulator_value"):
        values[key] = pick(rng, 0.0, *rng.uniform(0.05, 0.9, 3).tolist())
    for key in ("amsgrad", "maximize", "centered", "nesterov"):
        values[key] = pick(rng, True, False)
    own = some(rng, share, **{key: values[key] for key in OPTIONS[name].split()})
    if sparse:
        own.pop("weight_decay", None)
    if inherited is not None:  # PyTorch accepts this option in a group and then ignores it.
        own.pop("initial_accumulator_value", None)
    return allow_nesterov(own, inherited or {})


def allow_nesterov(own, inherited):
    merged = {**inherited, **own}
    if merged.get("nesterov"):
        own.update(momentum=merged.get("momentum") or 0.9, dampening=0.0)
    return own


def draw_groups(rng, name, features, sparse):
    """The constructor's options, its groups (None for a flat list) and a group to add later."""
    defaults = draw_options(rng, name, 0 if "defaults" in features else 0.7, sparse)
    defaults.update({key: True for key in features if key in SWITCHES.get(name, [])})
    allow_nesterov(defaults, {})
    first, second, late = (
        dict(draw_options(rng, name, share, sparse, defaults), params=members)
        for share, members in ((0.2, [0, 1]), (0.6, [2]), (pick(rng, 0, 0.4), [3]))
    )
    return defaults, [first, second] if "groups" in features else None, late


def draw_gradient(rng, x, sparse, scale):
    if not sparse:
        return (scale * rng.standard_normal(x.shape)).astype(x.dtype)
    ids = np.flatnonzero(rng.random(len(x)) < 0.5)
    return {"ids": ids, "values": draw_gradient(rng, x[ids], False, scale)}


def draw(rng, name, features):
    sparse = name == "SparseAdam" or "sparse" in features
    dtype = "float64" if "defaults" in features else pick(rng, "float32", "float64")
    shapes = [(count(rng, 2, 5), count(rng, 1, 4)), (4,), (3, 2, 2), (count(rng, 2, 5), 2)]
    params = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    scales = [1, pick(rng, 1, 1e-6), 1, 1]  # Small gradients show where eps enters.
    defaults, groups, late = draw_groups(rng, name, features, sparse)
    steps = []
    for _ in range(STEPS):
        grads = [draw_gradient(rng, x, sparse, scale) for x, scale in zip(params, scales)]
        gaps = rng.random(len(grads)) < (0.3 if "gaps" in features else 0)
        steps.append({"grads": [None if gap else g for g, gap in zip(grads, gaps)]})
    if "add" in features:
        steps[count(rng, 1, 5)]["add"] = late
    if "again" in features:
        steps[count(rng, 1, 7)]["add_again"] = count(rng, 0, 3)
    if "reload" in features:
        steps[count(rng, 2, 7)]["reload"] = True
    for i in rng.choice(STEPS, 3 if "rates" in features else 0, replace=False):
        steps[i]["rate"] = [pick(rng, 0, -1), pick(rng, 0.0, *rng.uniform(0.01, 0.3, 4).tolist())]
    case = {"optimizer": name, "defaults": defaults, "groups": groups, "params": params}
    return dict(case, steps=steps, **TOLERANCES[dtype])


def cases(rng):
    for name in OPTIONS:
        recipes = RECIPES + ["groups " + switch for switch in SWITCHES.get(name, [])]
        recipes += SPARSE_RECIPES if name in ("SGD", "Adagrad") else []
        for i, recipe in enumerate(recipes):
            features = recipe.split()
            yield dict(draw(rng, name, features), id=f"{name}-{'-'.join(features)}-{i}")


def torch_front():
    import torch

    def rows(values, ids, shape):
        return torch.sparse_coo_tensor(ids[None], values, shape, check_invariants=True)

    def note_rates(opt):  # PyTorch leaves this to the first scheduler; nd.optim does it itself.
        for group in opt.param_groups:
            group.setdefault("initial_lr", group["lr"])

    return SimpleNamespace(
        optim=torch.optim,
        array=torch.tensor,
        rows=rows,
        numpy=lambda p: p.numpy().copy(),
        note_rates=note_rates,
    )


def opreg_front():
    import nd

    return SimpleNamespace(
        optim=nd.optim,
        array=lambda x: nd.array(x, dtype=x.dtype),
        rows=lambda values, ids, shape: nd.sparse.row_sparse_array((values, ids), shape=shape),
        numpy=lambda p: np.array(p.asnumpy()),
        note_rates=lambda opt: None,
    )


def keywords(options):
    return {key: tuple(value) if key == "betas" else value for key, value in options.items()}


def with_params(group, params):
    return dict(keywords(group), params=[params[i] for i in group["params"]])


def first_argument(groups, params):
    return [with_params(group, params) for group in groups] if groups else params[:3]


def bare_groups(opt, old, new):
    """The groups of opt without their options, each parameter in old replaced from new."""
    swap = {id(p): q for p, q in zip(old, new)}
    return [{"params": [swap[id(p)] for p in group["params"]]} for group in opt.param_groups]


def run(case, peer):
    front = torch_front() if peer else opreg_front()
    make, defaults = getattr(front.optim, case["optimizer"]), keywords(case["defaults"])
    params = [front.array(x) for x in case["params"]]
    opt = make(first_argument(case["groups"], params), **defaults)
    front.note_rates(opt)
    result = {"steps": []}
    for step in case["steps"]:
        if "add" in step:
            opt.add_param_group(with_params(step["add"], params))
            front.note_rates(opt)
        if "add_again" in step:
            try:
                opt.add_param_group({"params": [params[step["add_again"]]]})
            except ValueError:
                result["refused"] = True
        if "rate" in step:
            opt.param_groups[step["rate"][0]]["lr"] = step["rate"][1]
        if "reload" in step:
            state, copies = opt.state_dict(), [front.array(front.numpy(p)) for p in params]
            opt, params = make(bare_groups(opt, params, copies), **defaults), copies
            opt.load_state_dict(state)
        for p, x, g in zip(params, case["params"], step["grads"]):
            if isinstance(g, dict):
                p.grad = front.rows(g["values"], g["ids"], x.shape)
            else:
                p.grad = None if g is None else front.array(g)
        opt.step()
        result["steps"].append([front.numpy(p) for p in params])
    keys = ["initial_lr", *OPTIONS[case["optimizer"]].split()]
    result["groups"] = [{key: group[key] for key in keys} for group in opt.param_groups]
    return result
