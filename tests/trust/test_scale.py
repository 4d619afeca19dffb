"""Memory stays flat over long runs, and sizes do not wrap at 32 bits."""

import sys

import numpy as np
import pytest

import nd
from tests.trust.processes import output_of

pytestmark = pytest.mark.slow
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SETUP = """
import gc, os, sym

def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

def growth(step, count):
    for number in range(count // 5):
        step(number)
    before = resident()
    for number in range(count // 5, count // 5 + count):
        step(number)
    return resident() - before

weight, grad, mean, var = (nd.ones((8, 4)) for _ in range(4))
ids = nd.array([1, 5, 1])
sizes = {"input_dim": 8, "output_dim": 4, "sparse_grad": True}

def update(number):
    nd.adam_update(weight, grad, mean, var, lr=1 / (1 + number), out=weight)

def training_graph(scale=1):
    table = sym.var("table")
    loss = sym.sum(sym.tanh(sym.Embedding(sym.var("ids"), table, **sizes) * scale))
    return sym.sgd_update(table, sym.grad(loss, table), lr=0.1, out=table)

w = sym.var("w")
bound = sym.adam_update(w, sym.tanh(w), lr=0.1, out=w).simple_bind(opreg.cpu(), w=(8,))

def run_graph(number):
    bound.forward()

def record(number):
    with nd.autograd.record():
        loss = (nd.Embedding(ids, weight, **sizes) * number).sum()
    loss.backward()
    nd.sgd_update(weight, weight.grad, lr=0, out=weight)

def bind(number):
    training_graph(number).simple_bind(opreg.cpu(), ids=(1 + number % 50,)).forward()

def new_shape(number):
    (nd.ones((1 + number % 199, 1)) * nd.ones(1 + number % 211)).sum(axis=0)
"""


@linux
@pytest.mark.parametrize(
    ("step", "count"),
    [
        ("update", 1_000_000),
        ("run_graph", 1_000_000),
        ("record", 30_000),
        ("bind", 10_000),
        ("new_shape", 20_000),
    ],
)
def test_memory_is_flat(step, count):
    attach = "weight.attach_grad(stype='row_sparse')\n" * (step == "record")
    (grown,) = output_of(f"{SETUP}{attach}print(growth({step}, {count}))", timeout=1800)
    assert int(grown) < 2 * 2**20


def test_every_one_of_more_than_two_billion_elements():
    """Takes a little over 4 GiB."""
    size, edge = 2**31 + 2**20 + 5, 2**31
    weight = nd.zeros(size, dtype="float16")
    weight[edge - 1 : edge + 1] = 8
    weight[-1] = 16
    weight += 2
    nd.sgd_update(weight, weight, lr=0.5, out=weight)
    assert weight[edge - 2 : edge + 2].asnumpy().tolist() == [1, 5, 5, 1]
    bits, one = np.asarray(weight).view("uint16"), np.float16(1).view("uint16")
    blocks = range(0, size, 2**24)
    assert sum(np.count_nonzero(bits[at : at + 2**24] != one) for at in blocks) == 3

    last = nd.array([size - 1], dtype="int64")
    column = weight.reshape(-1, 1)
    gradient = nd.sparse.row_sparse_array((np.ones((1, 1), "float16"), last), shape=column.shape)
    nd.sgd_update(column, gradient, lr=2, out=column)
    assert nd.Embedding(last, column, input_dim=size, output_dim=1).asscalar() == 7
    assert nd.take(weight, last).asscalar() == 7
    assert nd.size_array(weight).asscalar() == size
