"""MXNet's API, which opreg also offers: these take either module."""

import itertools

from benchmarks.contenders import inputs
from benchmarks.contenders.inputs import BATCH, RATE, TABLE, WIDTH, normal


def dense(mx, rule, size):
    weight, grad = mx.nd.array(normal(0, size)), mx.nd.array(normal(1, size))
    states = [mx.nd.zeros(size) for _ in range(["signsgd", "signum", "adam"].index(rule))]
    options = {"momentum": 0.9} if rule == "signum" else {}
    return _stepping(getattr(mx.nd, f"{rule}_update"), rule, weight, [grad], states, options)


def rows(mx, rule, count=TABLE):
    weight = mx.nd.array(normal(0, count, WIDTH))
    states = [mx.nd.full(weight.shape, start) for start in ([0, 0] if rule == "adam" else [1])]
    grads = [
        mx.nd.sparse.row_sparse_array(g, shape=weight.shape) for g in inputs.row_gradients(count)
    ]
    return _stepping(getattr(mx.nd.sparse, f"{rule}_update"), rule, weight, grads, states, {})


def _stepping(update, rule, weight, grads, states, options):
    rates = inputs.adam_rates() if rule == "adam" else itertools.repeat(RATE)
    grads = itertools.cycle(grads)

    def step():
        update(weight, next(grads), *states, lr=next(rates), out=weight, **options)
        weight.wait_to_read()

    return step, weight.asnumpy


def pair_model(mx):
    """A logistic loss on the product of two looked-up rows: its symbol, arrays and batches."""
    sym, names = mx.sym, ("first", "second", "label")
    options = {"input_dim": TABLE, "output_dim": WIDTH, "sparse_grad": True}
    first, second = (sym.Embedding(sym.var(n), sym.var(f"{n}_table"), **options) for n in names[:2])
    loss = sym.LogisticRegressionOutput(sym.sum(first * second, axis=1), sym.var("label"))
    batches = [
        {name: mx.nd.array(part.astype("float32")) for name, part in zip(names, batch)}
        for batch in inputs.labelled_pairs()
    ]
    tables = {f"{names[k]}_table": mx.nd.array(0.1 * normal(k, TABLE, WIDTH)) for k in (0, 1)}
    return loss, tables, {name: mx.nd.zeros(BATCH) for name in names}, itertools.cycle(batches)


def training(mx):
    loss, tables, slots, batches = pair_model(mx)
    grads = {name: mx.nd.sparse.zeros("row_sparse", (TABLE, WIDTH)) for name in tables}
    states = {name: [mx.nd.full((TABLE, WIDTH), 0) for _ in "mv"] for name in tables}
    executor, rates = loss.bind(mx.cpu(), {**tables, **slots}, grads), inputs.adam_rates()

    def step():
        executor.forward(is_train=True, **next(batches))
        executor.backward()
        rate = next(rates)
        for name, table in tables.items():
            mx.nd.adam_update(table, grads[name], *states[name], lr=rate, out=table)
        mx.nd.waitall()

    return step, tables["first_table"].asnumpy
