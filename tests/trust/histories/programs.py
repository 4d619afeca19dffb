"""Work that a front prepares once and keeps.

Each function takes its operands and returns run(rate, *operands). The letters say what those are:

    w  a weight           m  a state          v  a state of squares   t  a count
    g  is only read       b  is broadcast     s  may be row_sparse    i  ids
    W  a weight that may be row_sparse        M, V  states stored like it
    r  a row_sparse array that is read        R  one that is written
"""

import functools

import numpy as np

import opreg as mx
from opreg import autograd, nd, sym

PROGRAMS = {}


def program(letters, *, bound=False):
    """A bound one holds on to its operands, so they cannot be swapped."""

    def register(function):
        PROGRAMS[function.__name__] = function, letters, bound
        return function

    return register


def call(letters):
    def register(function):
        return program(letters)(functools.wraps(function)(lambda *_: function))

    return register


@call("wb")
def add_in_place(rate, x, b):
    x += b


@call("wg")
def scale_in_place(rate, x, g):
    x -= g
    x *= rate


@call("wgb")
def write_out(rate, x, g, b):
    nd.broadcast_maximum(g, b, out=x)


@call("wgb")
def add_to_out(rate, x, g, b):
    nd.broadcast_hypot(nd.tanh(g), nd.tanh(b), out=x, req="add")


@call("WsM")
def momentum(rate, w, g, m):
    nd.sgd_mom_update(w, g, m, lr=rate, momentum=0.5, wd=0.1, out=w)


@call("WsMV")
def adam(rate, w, g, m, v):
    nd.adam_update(w, g, m, v, lr=rate, epsilon=0.01, out=w)


@call("wgmv")
def lamb(rate, w, g, m, v):
    nd.lamb_update(w, g, m, v, lr=rate, t=3, wd=0.1, epsilon=0.01, out=w)


@call("wgmwgm")
def many(rate, *arrays):
    outs = list(arrays[::3])
    nd.multi_sgd_mom_update(*arrays, lrs=(rate, 0.1), wds=(0, rate), momentum=0.5, out=outs)


@call("Rr")
def accumulate_rows(rate, total, part):
    total += part


@program("wsmvwgmvt")
def mxnet_optimizer(*operands):
    count = int(operands[-1].asscalar())
    optimizer = mx.optimizer.Adam(epsilon=0.01, begin_num_update=count, wd=0.1)

    def run(rate, w, g, m, v, other, h, n, u, t):
        optimizer.set_learning_rate(rate)
        shown = np.asarray(t)  # Ctrl-C would land in an assignment of ours, and leave it behind.
        try:
            optimizer.update([0, 1], [w, other], [g, h], [(m, v), (n, u)])
        finally:
            shown[:] = optimizer.num_update

    return run


@program("gbwm", bound=True)
def executor(g, b, x, total):
    data, bias = sym.var("data"), sym.var("bias")
    graph = sym.tanh(sym.broadcast_add(data, bias)) * sym.sigmoid(data)
    bound = graph.bind(mx.cpu(), {"data": g, "bias": b}, {"data": total}, {"data": "add"})

    def run(rate, *_):
        x[:] = bound.forward(is_train=True)[0]
        bound.backward(x * rate)

    return run


@program("wmgb", bound=True)
def training_graph(w, m, g, b):
    weight, state, data, bias = map(sym.var, "wmgb")
    loss = sym.sin(sym.broadcast_add(weight, bias)) * sym.tanh(data)
    step = sym.sgd_mom_update(weight, sym.grad(loss, weight), state, 0.1, 0.5, out=weight)
    bound = step.bind(mx.cpu(), {"w": w, "g": g, "b": b}, aux_states={"m": m})
    return lambda *_: bound.forward()


@call("wgb")
def backward(rate, x, g, b):
    leaf = g.copy()
    leaf.attach_grad()
    with autograd.record():
        loss = nd.broadcast_mul(nd.sin(leaf), nd.tanh(b))
    loss.backward()
    x[:] = leaf.grad


def _net(optimizer, gradient, names):
    net, init, workspace = sym.Net("train"), sym.Net("init"), sym.Workspace()
    optimizer(net, init, "w", gradient)

    def run(rate, *operands):
        new = len(workspace) == 0
        for name, array in zip(names, operands, strict=True):
            workspace[name] = array.copy() if new else array
        if new:
            workspace.run(init)
            return run(rate, *operands)
        return workspace.run(net)

    return run


@program("wgmvt")
def dense_net(*_):
    names = ["w", "g", "w_first_moment", "w_second_moment", "optimizer_iteration"]
    return _net(sym.optim.AdamOptimizer(0.1, epsilon=0.01, policy="exp", gamma=0.9), "g", names)


@program("wigv")
def sparse_net(*_):
    slices = sym.optim.GradientSlice("ids", "g")
    return _net(sym.optim.AdagradOptimizer(0.1, 0.01), slices, ["w", "ids", "g", "w_squared_sum"])
