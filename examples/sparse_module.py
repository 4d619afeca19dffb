"""Trains a factorization machine from a LibSVM file, as MXNet's sparse programs do.

The same code runs on MXNet 1.9 with --library mxnet, and prints the same losses. Without a file,
it writes one of made-up clicks, in which what counts is which user meets which item.
"""

import argparse
import importlib
import logging
import tempfile
from pathlib import Path

import numpy as np

USERS, ITEMS = 120, 80


def write_clicks(path, count):
    rng = np.random.default_rng(0)
    tastes = rng.normal(size=(USERS + ITEMS, 2))
    users, items = rng.integers(USERS, size=count), USERS + rng.integers(ITEMS, size=count)
    clicks = (tastes[users] * tastes[items]).sum(1) + rng.logistic(0, 0.25, count) > 0
    np.savetxt(path, np.column_stack([clicks, users, items]), "%d %d:1 %d:1")


def factorization_machine(sym, features, rank):
    """Sums <v_i, v_j> x_i x_j over all pairs, as half of |sum v_i x_i|^2 - sum |v_i|^2 x_i^2."""
    x = sym.var("data", stype="csr")
    linear = sym.var("linear_weight", shape=(features, 1), stype="row_sparse")
    factors = sym.var("factor_weight", shape=(features, rank), stype="row_sparse")
    together = sym.sparse.dot(x, factors).square().sum(axis=1, keepdims=True)
    alone = sym.sparse.dot(x.square(), sym._internal._square_sum(factors, axis=1, keepdims=True))
    score = sym.sparse.dot(x, linear) + 0.5 * (together - alone)
    score = sym.broadcast_add(score, sym.var("bias", shape=(1,)))
    return sym.LogisticRegressionOutput(score, sym.var("softmax_label"))


def log_loss(label, pred):
    return -np.log(np.where(label > 0, pred[:, 0], 1 - pred[:, 0]) + 1e-12).mean()


def train(mx, path, features=USERS + ITEMS, rank=4, epochs=6, batch_size=96):
    """The mean loss of each epoch."""
    batches = mx.io.LibSVMIter(data_libsvm=str(path), data_shape=(features,), batch_size=batch_size)
    batches = mx.io.PrefetchingIter(batches)
    module = mx.mod.Module(factorization_machine(mx.sym, features, rank))
    module.bind(batches.provide_data, batches.provide_label)
    # The two libraries draw other random numbers, so NumPy draws these.
    factors = mx.nd.array(np.random.default_rng(1).normal(0, 0.1, (features, rank)))
    module.init_params(
        mx.init.Constant(0), {"factor_weight": factors.tostype("row_sparse")}, allow_missing=True
    )
    module.init_optimizer(mx.kv.create("local"), "adam", {"learning_rate": 0.03, "wd": 1e-4})

    def rows_of(batch):
        return dict.fromkeys(("linear_weight", "factor_weight"), batch.data[0].indices)

    metric, report, losses = mx.metric.np(log_loss), mx.callback.Speedometer(batch_size, 50), []
    for epoch in range(epochs):
        metric.reset()
        for number, batch in enumerate(batches):
            module.prepare(batch, sparse_row_id_fn=rows_of)
            module.forward_backward(batch)
            module.update()
            module.update_metric(metric, batch.label)
            report(mx.model.BatchEndParam(epoch, number, metric, None))
        losses.append(float(metric.get_global()[1]))
        batches.reset()
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="lines of `label index:value ...`, from index 0")
    parser.add_argument("--features", type=int, default=USERS + ITEMS)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--library", choices=["opreg", "mxnet"], default="opreg")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    with tempfile.TemporaryDirectory() as folder:
        path = args.file or Path(folder, "clicks.libsvm")
        if not args.file:
            write_clicks(path, 8000)
        losses = train(
            importlib.import_module(args.library), path, args.features, epochs=args.epochs
        )
    print("loss by epoch:", *(f"{loss:.5f}" for loss in losses))


if __name__ == "__main__":
    main()
