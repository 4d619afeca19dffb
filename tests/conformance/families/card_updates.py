"""signsgd_update, signum_update and adam_update, over several steps, dense and row_sparse.

MXNet has no lazy form of the two sign operators. For a row_sparse gradient the right answer is its
dense rule on the rows in grad.indices alone or, with lazy_update=False, on the densified gradient.
"""

import functools

import numpy as np

from . import _nd
from ._nd import chance, integer, number, pick, some

PEER = "legacy"

STATES = {"signsgd_update": [], "signum_update": ["mom"], "adam_update": ["mean", "var"]}
COUNTS = {  # dense, row_sparse
    "signsgd_update": (34, 18),
    "signum_update": (48, 26),
    "adam_update": (48, 36),
}
DTYPES = ["float32", "float16", "float32", "float64", "float32"]


def draw_params(rng, op, dtype, sparse):
    draw = functools.partial(number, rng, dtype=dtype)
    params = {"lr": draw(0.07 if dtype == "float16" else 0.01, 0.3)}
    params.update(some(rng, rescale_grad=draw(0.4, 2), clip_gradient=_nd.draw_clip(rng, dtype)))
    if "rescale_grad" in params and chance(rng, 0.15):
        params["rescale_grad"] *= -1
    if op == "adam_update":
        epsilon = draw(0.02 if dtype == "float16" else 1e-8, 0.1)
        rates = {"beta1": draw(0.5, 0.95), "beta2": draw(0.7, 0.99), "epsilon": epsilon}
        params.update(some(rng, **rates) if dtype == "float32" else rates)
        params.update(some(rng, wd=draw(0.02, 0.06)))
        _nd.tame_default_beta2(params)
    else:
        params.update(some(rng, wd=draw(0.03, 0.4)))
    if op == "signum_update":
        params.update(some(rng, wd_lh=draw(0.03, 0.4)))
        if chance(rng, 0.85):
            params["momentum"] = draw(0.4, 0.95)
    if chance(rng, 0.65 if sparse else 0.15):
        params["lazy_update"] = chance(rng, 0.35)
    return params


def draw_case(rng, op, dtype, sparse):
    shape, params = _nd.weight_shape(rng, sparse), draw_params(rng, op, dtype, sparse)
    steps = integer(rng, 2, 3 if dtype == "float16" else 4)
    weight = _nd.draw_weight(rng, shape, dtype)
    grads = [_nd.draw_gradient(rng, shape, dtype) for _ in range(steps)]
    rows = [_nd.draw_rows(rng, shape[0]) if sparse else list(range(shape[0])) for _ in grads]
    for grad, present in zip(grads, rows):
        grad[np.setdiff1d(np.arange(shape[0]), present)] = 0
        if sparse and present and chance(rng, 0.4):
            grad[pick(rng, *present)] = 0  # stored, so a lazy update still visits it

    fresh = chance(rng, 0.4)
    states = [_nd.signed(rng, shape, 0.1, 1, dtype), _nd.uniform(rng, shape, 0.25, 1.5, dtype)]
    states = [np.zeros_like(state) if fresh else state for state in states[: len(STATES[op])]]
    if fresh and dtype == "float32" and op != "signum_update" and chance(rng, 0.4):
        grads = [grad * np.float32(10.0 ** -integer(rng, 4, 7)) for grad in grads]
        params.pop(
            "wd", None
        )  # gradients this small show the default epsilon, and where it is added
    if op == "signum_update":
        visited = rows if params.get("lazy_update", True) else [slice(None)] * steps
        _nd.settle_signs(rng, weight, states[0], grads, visited, params)

    if sparse:
        grads = [_nd.row_sparse(grad, present) for grad, present in zip(grads, rows)]
    if sparse and op == "adam_update" and chance(rng, 0.6):
        weight = _nd.row_sparse(weight, range(shape[0]))
        if chance(rng, 0.6):
            empty = fresh and params.get(
                "lazy_update", True
            )  # MXNet's full update needs stored rows
            states = [_nd.row_sparse(state, [] if empty else range(shape[0])) for state in states]
    return {
        "op": op,
        "weight": weight,
        "states": states,
        "grads": grads,
        "params": _nd.spelled(rng, params),
        "out": "weight" if sparse else pick(rng, "weight", "weight", "weight", None, None, "other"),
        "names": ["weight", "grad", *STATES[op]] if chance(rng, 0.15) else None,
        **_nd.TOLERANCE[dtype],
    }


def named_cases(rng):
    for op, counts in COUNTS.items():
        for storage, count in zip(["dense", "row_sparse"], counts):
            for index in range(count):
                dtype = DTYPES[index % len(DTYPES)]
                yield f"{op}/{storage}/{dtype}", draw_case(rng, op, dtype, storage != "dense")


def cases(rng):
    return _nd.numbered(named_cases(rng))


def with_lazy_form(mx, dense_update):
    """Extends one of MXNet's dense sign operators to row_sparse gradients, as opreg defines it."""

    def update(weight, grad, mom=None, lazy_update=True, **params):
        states = [] if mom is None else [mom]
        if grad.stype == "default" or str(lazy_update) == "False":
            return dense_update(weight, grad.tostype("default"), *states, **params)
        out, rows = params.pop("out"), grad.indices.asnumpy().tolist()
        if rows:
            gathered = [mx.nd.take(array, grad.indices) for array in [weight, *states]]
            dense_update(gathered[0], grad.data, *gathered[1:], out=gathered[0], **params)
            for array, part in zip([out, *states], gathered):
                array[rows] = part
        return out

    return update


def run(case, peer):
    mx = _nd.library(peer)
    update = getattr(mx.nd.op, case["op"])
    if peer and case["op"] != "adam_update":
        update = with_lazy_form(mx, update)
    return _nd.run_steps(mx, update, case)
