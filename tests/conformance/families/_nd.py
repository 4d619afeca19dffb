"""What the families recorded from MXNet's imperative front have in common."""

import collections
import math

import numpy as np

# ---- Drawing cases. Scalars are plain Python values, so they print alike under every NumPy.


def pick(rng, *options):
    return options[rng.integers(len(options))]


def chance(rng, probability=0.5):
    return bool(rng.random() < probability)


def integer(rng, low, high):
    """Both ends are included."""
    return int(rng.integers(low, high + 1))


def number(rng, low, high, dtype="float32"):
    """A positive parameter of an operator on dtype, spread evenly over the logarithm.

    MXNet rounds parameters to float32 and then to dtype. For float16 and float64 we draw five
    significant bits, which that rounding leaves alone, so the answer does not depend on it.
    """
    value = math.exp(rng.uniform(math.log(low), math.log(high)))
    if dtype == "float32":
        return float(f"{value:.3g}")
    fraction, exponent = math.frexp(value)
    return math.ldexp(math.floor(fraction * 32) / 32, exponent)


def some(rng, **options):
    """Each of the options or, two times in five, its absence."""
    return {key: value for key, value in options.items() if chance(rng, 0.6)}


def dims(rng, least=1, most=3, low=1, high=5):
    return tuple(integer(rng, low, high) for _ in range(integer(rng, least, most)))


def subset(rng, size):
    """Sorted distinct positions below size: at least one and, if there is a choice, not all."""
    return sorted(rng.permutation(size)[: integer(rng, 1, max(1, size - 1))].tolist())


def uniform(rng, shape, low=-2.0, high=2.0, dtype="float32"):
    return rng.uniform(low, high, shape).astype(dtype)


def signed(rng, shape, low=0.1, high=2.0, dtype="float32"):
    """Values of either sign whose magnitude lies between low and high."""
    return (rng.uniform(low, high, shape) * rng.choice([-1, 1], shape)).astype(dtype)


def whole(rng, shape, low, high, dtype="float32"):
    return rng.integers(low, high + 1, shape).astype(dtype)


def row_sparse(dense, rows):
    """Describes the row_sparse array that stores exactly these rows of dense."""
    rows = np.array(rows, "int64")
    return {"data": dense[rows], "indices": rows, "shape": list(dense.shape)}


def csr(dense):
    """Describes the csr array that stores the non-zero elements of dense."""
    rows, columns = np.nonzero(dense)
    indptr = np.searchsorted(rows, np.arange(len(dense) + 1))
    return {
        "data": dense[rows, columns],
        "indices": columns.astype("int64"),
        "indptr": indptr.astype("int64"),
        "shape": list(dense.shape),
    }


def holey(rng, shape, dtype="float32"):
    """A matrix of at least 2 x 2, never all zero, with an empty row and an empty column."""
    keep, rows, columns = rng.random(shape) < 0.6, *map(rng.permutation, shape)
    keep[rows[0]] = keep[:, columns[0]] = False
    keep[rows[1], columns[1]] = True
    return np.where(keep, signed(rng, shape), 0).astype(dtype)


def call(function, *arguments, **keywords):
    """The source text of a call. Arguments are text already; keywords are values."""
    parts = list(arguments) + [f"{key}={value!r}" for key, value in keywords.items()]
    return f"{function}({', '.join(parts)})"


def numbered(named_cases):
    """Turns (name, case) pairs into cases with the ids name/0, name/1 and so on."""
    seen = collections.Counter()
    for name, case in named_cases:
        yield {"id": f"{name}/{seen[name]}", **case}
        seen[name] += 1


# ---- Running cases.


def library(peer):
    if peer:
        import mxnet as mx
    else:
        import opreg as mx
    return mx


def load(mx, spec):
    """The NDArray for a NumPy array, or for what row_sparse() or csr() describes."""
    if isinstance(spec, np.ndarray):
        return mx.nd.array(spec, dtype=spec.dtype)
    data, shape = spec["data"], tuple(spec["shape"])
    if "indptr" in spec:
        parts = (data, spec["indices"], spec["indptr"])
        return mx.nd.sparse.csr_matrix(parts, shape=shape, dtype=data.dtype)
    if not len(data):
        return mx.nd.sparse.zeros("row_sparse", shape, dtype=data.dtype)
    return mx.nd.sparse.row_sparse_array((data, spec["indices"]), shape=shape, dtype=data.dtype)


def observe(value, indices=False):
    """Replaces each NDArray by its stype, its dense values and, if asked, what it stores."""
    if isinstance(value, (list, tuple)):
        return [observe(item, indices) for item in value]
    if not hasattr(value, "asnumpy"):
        return value
    seen = {"stype": value.stype, "values": np.array(value.asnumpy())}
    if indices and value.stype != "default":
        seen["indices"] = value.indices.asnumpy().tolist()
    if indices and value.stype == "csr":
        seen["indptr"] = value.indptr.asnumpy().tolist()
    return seen


def evaluate(mx, code, names):
    """Runs the statements in code, which "; " separates, and returns the value of the last."""
    scope = {"mx": mx, "nd": mx.nd, "np": np, **names}
    statements, _, last = code.rpartition("; ")
    exec(statements, scope)
    return eval(last, scope)


# ---- Update operators.

TOLERANCE = {
    "float16": {"rtol": 4e-3, "atol": 3e-3},
    "float32": {"rtol": 4e-5, "atol": 5e-6},  # 1 - 0.999 moves by 1.3e-5 when rounded to float32
    "float64": {"rtol": 1e-10, "atol": 1e-11},
    "mixed": {
        "rtol": 1e-3,
        "atol": 1e-5,
    },  # the last bit of a float32 can move its float16 one step
}


def weight_shape(rng, sparse=False):
    if sparse:
        return (integer(rng, 2, 9), *pick(rng, (1,), (3,), (7,), (17,), (2, 3), dims(rng, 1, 1)))
    if chance(rng, 0.06):
        return pick(rng, (integer(rng, 129, 300),), (integer(rng, 9, 17), 17))
    return pick(
        rng, (1,), (7,), (17,), (67,), (integer(rng, 2, 40),), dims(rng), dims(rng, 2, 4, high=3)
    )


def draw_weight(rng, shape, dtype):
    return signed(rng, shape, 0.1, 1.5, dtype)


def draw_gradient(rng, shape, dtype, zeros=True):
    """Zero or far from it, so that rescale_grad * grad + wd * weight never nearly cancels."""
    share = pick(rng, 0, 0, 0, 0, 0, 0.3, 0.3, 1) if zeros else 0
    return np.where(rng.random(shape) < share, 0, signed(rng, shape, 0.5, 2)).astype(dtype)


def draw_rows(rng, size):
    """The rows of a row_sparse gradient: now and then none, or all."""
    return pick(rng, [], list(range(size))) if chance(rng, 0.2) else subset(rng, size)


def draw_clip(rng, dtype):
    bound = number(rng, 0.3, 1.5, dtype)
    return pick(rng, bound, bound, bound, bound, -bound, -1, 0)


def tame_default_beta2(params):
    """Without bias correction, beta2 = 0.999 makes the first steps some 30 times lr: shrink lr."""
    if "beta2" not in params:
        params["lr"] = round(params["lr"] / 30, 5)


def clear_of_zero(weight, mom, grads, rows, params):
    """Marks the elements whose signum momentum is, at every step, safe from a change of sign.

    Safe means that each of its terms is exactly zero, or that their sum is not small beside them.
    rows holds an index for each step: the part of the arrays that the step updates.
    """
    p = {"momentum": 0, "wd": 0, "wd_lh": 0, "rescale_grad": 1, "clip_gradient": -1, **params}
    margin, floor = (0.02, 1e-3) if weight.dtype == "float16" else (1e-3, 0)
    limit = p["clip_gradient"] if p["clip_gradient"] >= 0 else np.inf
    keep, lr = p["momentum"], p["lr"]
    weight, mom = weight.astype("f8"), mom.astype("f8")
    scale, safe = np.abs(mom), np.ones(weight.shape, bool)
    for grad, at in zip(grads, rows):
        g, w = np.clip(p["rescale_grad"] * grad[at].astype("f8"), -limit, limit), weight[at]
        mom[at] = keep * mom[at] - (1 - keep) * (g + p["wd"] * w)
        scale[at] = keep * scale[at] + (1 - keep) * (np.abs(g) + p["wd"] * (np.abs(w) + 1))
        safe[at] &= (scale[at] == 0) | (np.abs(mom[at]) > margin * scale[at] + floor)
        weight[at] = (1 - lr * p["wd_lh"]) * w + lr * np.sign(mom[at])
    return safe


def settle_signs(rng, weight, mom, grads, rows, params):
    """Redraws, in place, the elements that clear_of_zero() rejects. Zeros stay zero."""
    for _ in range(1000):
        unsafe = ~clear_of_zero(weight, mom, grads, rows, params)
        if not unsafe.any():
            return
        for array in [weight, mom, *grads]:
            at = unsafe & (array != 0)
            array[at] = signed(rng, int(at.sum()), 0.5, 1.5)
    raise ValueError(f"no safe values for {params}")


def spelled(rng, params):
    """The parameters as they are or, one time in five, as strings."""
    return {key: str(value) for key, value in params.items()} if chance(rng, 0.2) else params


def run_steps(mx, update, case, grad_survives=True):
    """Calls update once for each of the case's gradients, on the same weight and states.

    "out" is "weight", "other" (an array of its own) or None. With "names", the arrays are passed
    by keyword. A step counter "t" among the parameters goes up by one with each call.
    """
    weight, states = load(mx, case["weight"]), [load(mx, state) for state in case["states"]]
    params, results = dict(case["params"]), []
    if case["out"]:
        params["out"] = weight if case["out"] == "weight" else mx.nd.ones_like(weight)
    for spec in case["grads"]:
        grad = load(mx, spec)
        before, arrays = np.array(grad.asnumpy()), [weight, grad, *states]
        if case.get("names"):
            result = update(**dict(zip(case["names"], arrays)), **params)
        else:
            result = update(*arrays, **params)
        step = {**observe(result), "is out": result is params.get("out")}
        if grad_survives:
            step["grad untouched"] = np.array_equal(grad.asnumpy(), before)
        results.append(step)
        if "t" in params:
            params["t"] = int(params["t"]) + 1
    return {"steps": results, "weight": observe(weight), "states": observe(states)}
