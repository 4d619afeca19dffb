"""One step of Adam on 300 arrays of 1,024, through each front that takes them all at once."""

import opreg as mx
from benchmarks.contenders import inputs
from opreg import nd, sym

COUNT, SIZE = 300, 1024
KEYS = list(range(COUNT))


def _arrays(seed: int):
    return [nd.array(row) for row in inputs.normal(seed, COUNT * SIZE).reshape(COUNT, SIZE)]


def graph():
    updates, arrays = [], {}
    for key, weight, grad in zip(KEYS, _arrays(0), _arrays(1), strict=True):
        names = [f"{role}{key}" for role in "wgmv"]
        arrays.update(zip(names, (weight, grad, nd.zeros(SIZE), nd.zeros(SIZE)), strict=True))
        variables = list(map(sym.var, names))
        updates.append(sym.adam_update(*variables, lr=1e-3, out=variables[0]))
    return sym.Group(updates).bind(mx.cpu(), arrays).forward


def optimizer():
    weights = _arrays(0)
    for weight, grad in zip(weights, _arrays(1), strict=True):
        weight.grad = grad
    return nd.optim.Adam(weights).step


def net():
    step, init, space, adam = sym.Net(), sym.Net(), sym.Workspace(), sym.optim.AdamOptimizer()
    for key, weight, grad in zip(KEYS, _arrays(0), _arrays(1), strict=True):
        space[f"w{key}"], space[f"g{key}"] = weight, grad
        adam(step, init, f"w{key}", f"g{key}")
    space.run(init)
    return lambda: space.run(step)


def updater():
    update, weights, grads = mx.optimizer.get_updater(mx.optimizer.Adam()), _arrays(0), _arrays(1)
    return lambda: update(KEYS, grads, weights)


def store():
    kvstore, grads = mx.kv.create(), _arrays(1)
    kvstore.init(KEYS, _arrays(0))
    kvstore.set_optimizer(mx.optimizer.Adam())
    return lambda: kvstore.push(KEYS, grads)


BESIDE_GRAPH = {"`nd.optim`": optimizer, "a net": net, "`mx.optimizer`": updater, "a push": store}
