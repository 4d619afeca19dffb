"""Everyday calls of MXNet's API, which opreg also offers: these take either module.

Each function sets one call up, and returns it. The call returns an array, for the check.
"""

import itertools
import os
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.contenders.inputs import Timed, normal

ROWS, FIELDS, STORED = 100_000, 40, 4096
_seeds = itertools.count()
_folder = tempfile.TemporaryDirectory()


def call(mx, name, *arguments):
    """The contender. Its weights are zeros until its first step, and then the latest result."""
    work = globals()[name](mx, *arguments)
    latest = [np.zeros_like(_values(work()))]

    def step():
        latest[0] = work()

    return step, lambda: _values(latest[0])


def _values(result):
    if getattr(result, "stype", None) == "csr":  # As a dense array, it would fill the memory.
        return result.data.asnumpy() * result.indices.asnumpy()
    return result if isinstance(result, np.ndarray) else result.asnumpy()


def start_up(library, setup, timed):
    """The CPU time of some code in a new process, which leaves a number in `result`."""
    source = (
        f"import time; {setup}; began = time.process_time(); import {library.__name__} as library; "
        f"{timed}; print(time.process_time() - began, float(result))"
    )
    result = np.zeros(1)

    def step():
        seconds, result[0] = map(
            float, subprocess.check_output([sys.executable, "-c", source]).split()
        )
        return Timed(seconds)

    return step, result.copy


def _dense(mx, *shape, dtype="float32"):
    return mx.nd.array(np.random.RandomState(next(_seeds)).random_sample(shape), dtype=dtype)


def _ids(mx):
    chosen = np.random.RandomState(next(_seeds)).choice(ROWS, STORED, replace=False)
    return mx.nd.array(np.sort(chosen), dtype="int64")


def _rows(mx, width=16):
    return mx.nd.sparse.row_sparse_array((_dense(mx, STORED, width), _ids(mx)), shape=(ROWS, width))


def _features(items):
    """Each item has one feature of each field, and a field's first features are the usual ones."""
    within = np.random.RandomState(next(_seeds)).random_sample((items, FIELDS)) ** 3
    return ((within + np.arange(FIELDS)) * (ROWS // FIELDS)).astype("int64")


def _csr(mx, items):
    parts = np.ones(items * FIELDS), _features(items).ravel(), FIELDS * np.arange(items + 1)
    return mx.nd.sparse.csr_matrix(parts, shape=(items, ROWS), dtype="float32")


def _gradient(mx, function, weight, stype="default"):
    weight.attach_grad(stype=stype)

    def work():
        with mx.autograd.record():
            result = function(weight)
        result.backward()
        return weight.grad

    return work


# Sparse arrays


def csr_product(mx, items, width, transposed=False):
    matrix, other = _csr(mx, items), _dense(mx, items if transposed else ROWS, width)
    return lambda: mx.nd.dot(matrix, other, transposed)


def embedding(mx, items):
    ids = mx.nd.array(_features(items))

    def looked_up(table):
        return mx.nd.Embedding(ids, table, input_dim=ROWS, output_dim=16, sparse_grad=True)

    return _gradient(mx, looked_up, _dense(mx, ROWS, 16), "row_sparse")


def take(mx):
    ids = _ids(mx)
    return _gradient(mx, lambda table: mx.nd.take(table, ids), _dense(mx, ROWS, 16))


def cast(mx, stype):
    dense = _dense(mx, 512, 2048) > 0.99 if stype == "csr" else _rows(mx).tostype("default")
    return lambda: dense.tostype(stype)


def retain(mx):
    rows, ids = _rows(mx), _ids(mx)
    return lambda: mx.nd.sparse.retain(rows, ids)


def rows_add(mx):
    first, second = _rows(mx), _rows(mx)
    return lambda: mx.nd.elemwise_add(first, second)


def rows_create(mx):
    parts = _dense(mx, STORED, 16), _ids(mx)
    return lambda: mx.nd.sparse.row_sparse_array(parts, shape=(ROWS, 16))


def csr_slice(mx):
    matrix = _csr(mx, 8192)
    return lambda: matrix[1024:2048]


def update(mx, rule, width, dtype="float32", sparse=False, stype="default"):
    grad = _rows(mx, width) if sparse else _dense(mx, 1000, width, dtype=dtype)
    count = 1 + ["signsgd", "signum", "adam"].index(rule)
    weight, *states = (_dense(mx, *grad.shape, dtype=dtype).tostype(stype) for _ in range(count))
    function = getattr(mx.nd, f"{rule}_update")
    return lambda: function(weight, grad, *states, lr=1e-3, out=weight)


# Dense arrays


def op(mx, name, shapes, options):
    function, arrays = getattr(mx.nd, name), [_dense(mx, *shape) for shape in shapes]
    return lambda: function(*arrays, **options)


def small_sum(mx):
    first, second = _dense(mx, 8, 8), _dense(mx, 8, 8)
    return lambda: first + second


def convolution(mx):
    work = op(mx, "Convolution", [(8, 32, 28, 28), (32, 32, 3, 3), (32,)], _FILTERS)
    return lambda: work().asnumpy()  # Until then, MXNet keeps the result in oneDNN's layout.


_FILTERS = {"kernel": (3, 3), "num_filter": 32}


def perceptron(mx):
    data, last = _dense(mx, 32, 64), _dense(mx, 64, 10)

    def loss(weight):
        return mx.nd.dot(mx.nd.dot(data, weight).relu(), last).square().mean()

    return _gradient(mx, loss, _dense(mx, 64, 64))


# Graphs


def _classifier(mx):
    layer = mx.sym.var("data")
    for number, width in enumerate([128, 64, 64, 10]):
        layer = mx.sym.FullyConnected(mx.sym.relu(layer), num_hidden=width, name=f"fc{number}")
    return mx.sym.SoftmaxOutput(layer, name="softmax")


def bind(mx):
    net = _classifier(mx)

    def work():
        executor = net.simple_bind(mx.cpu(), data=(64, 128))
        return np.array([array.size for array in executor.arg_arrays])

    return work


def passes(mx):
    executor = _classifier(mx).simple_bind(mx.cpu(), data=(64, 128))
    for name, array in sorted(executor.arg_dict.items()):
        if name != "softmax_label":
            array[:] = 0.1 * normal(next(_seeds), *array.shape)

    def work():
        executor.forward(is_train=True)
        executor.backward()
        return executor.grad_dict["fc0_weight"]

    return work


def module(mx, items, rank):
    """A step of logistic regression or, given a rank, of a factorization machine."""
    sym, features = mx.sym, mx.sym.var("data", stype="csr")
    shapes = {"w_weight": (ROWS, 1), "v_weight": (ROWS, rank)} if rank else {"w_weight": (ROWS, 1)}
    linear, *factors = (sym.var(n, shape=shape, stype="row_sparse") for n, shape in shapes.items())
    score = sym.sparse.dot(features, linear)
    for table in factors:
        squares = sym._internal._square_sum(table, axis=1, keepdims=True)
        pairs = sym.sparse.dot(features, table).square().sum(axis=1, keepdims=True)
        score = score + 0.5 * (pairs - sym.sparse.dot(features.square(), squares))
    model = mx.mod.Module(sym.LogisticRegressionOutput(score, sym.var("softmax_label")))
    model.bind([("data", (items, ROWS))], [("softmax_label", (items,))])
    start = {name: mx.nd.array(0.01 * normal(0, *shape)) for name, shape in shapes.items()}
    model.init_params(arg_params={n: array.tostype("row_sparse") for n, array in start.items()})
    model.init_optimizer(mx.kv.create("local"), "adam")
    batch = mx.io.DataBatch([_csr(mx, items)], [_dense(mx, items).round()])
    wanted = dict.fromkeys(shapes, batch.data[0].indices)

    def work():
        model.prepare(batch, lambda _: wanted)
        model.forward_backward(batch)
        model.update()
        return model.get_outputs()[0]

    return work


def store(mx, pulls):
    kv, out = mx.kv.create("local"), _rows(mx)
    kv.init("w", _dense(mx, ROWS, 16).tostype("row_sparse"))
    kv.set_optimizer(mx.optimizer.Adam())
    ids, grads = _ids(mx), [_rows(mx), _rows(mx)]

    class Stored:
        """What a push has left, which is pulled only for the check."""

        def asnumpy(self):
            kv.row_sparse_pull("w", out, row_ids=grads[0].indices)
            return out.asnumpy()

    def push():
        kv.push("w", grads)
        return Stored()

    def pull():
        kv.row_sparse_pull("w", out, row_ids=ids)
        return out

    return pull if pulls else push


def accuracy(mx):
    metric, labels, scores = mx.metric.Accuracy(), _ids(mx) % 2, _dense(mx, STORED, 2)

    def work():
        metric.update([labels], [scores])
        return np.array([metric.sum_metric / metric.num_inst])

    return work


# Readers and files


def _epoch(batches):
    def work():
        batches.reset()
        for batch in batches:
            last = batch.data[0]
            last.wait_to_read()
        return last

    return work


def text(mx, kind):
    path = os.path.join(_folder.name, kind)
    line = ",".join(["%d.25"] * FIELDS) if kind == "csv" else "1" + " %d:1" * FIELDS
    np.savetxt(path, _features(8192), line)
    if kind == "csv":
        return _epoch(mx.io.CSVIter(data_csv=path, data_shape=(FIELDS,), batch_size=1024))
    return _epoch(mx.io.LibSVMIter(data_libsvm=path, data_shape=(ROWS,), batch_size=1024))


def shuffled(mx):
    """The libraries shuffle differently, so all items are alike."""
    return _epoch(mx.io.NDArrayIter(mx.nd.ones((8192, FIELDS)), None, 128, shuffle=True))


def save_and_load(mx, many):
    path = os.path.join(_folder.name, "arrays")
    if many:
        arrays = {f"w{number}": _dense(mx, 256) for number in range(200)}
    else:
        arrays = {"w0": _dense(mx, ROWS, 64), "rows": _rows(mx)}

    def work():
        mx.nd.save(path, arrays)
        return mx.nd.load(path)["w0"]

    return work
