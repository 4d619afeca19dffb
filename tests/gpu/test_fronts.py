"""Whole scenes, played on the GPU and on the CPU, give the same arrays."""

import pickle
import re
import runpy
import sys

import numpy as np
import pytest
import scipy.sparse

import nd
import nd.optim
import opreg
import sym
from opreg import Array, Rate, RowState, Tensor
from opreg.device.context import CPU
from opreg.kernel import row_mean, sqrt, tanh
from tests.gpu.scenes import MATRIX, STYPES, play, random
from tests.paths import ROOT


def creation():
    yield from (nd.zeros((2, 0)), nd.ones(()), nd.full(3, 2.5, dtype="bfloat16"), nd.arange(5))
    yield nd.array([16_777_217], dtype="int32")
    yield nd.sparse.row_sparse_array(([[1], [2], [5]], [2, 0, 0]), shape=(3, 1))
    yield nd.sparse.csr_matrix(([1, 2, 3], [2, 0, 2], [0, 3, 3]), shape=(2, 3))
    yield nd.sparse.csr_matrix(([1, 2, 3], ([1, 0, 1], [2, 0, 2])), shape=(2, 3))
    yield nd.sparse.array(scipy.sparse.coo_matrix(MATRIX))
    yield nd.sparse.row_sparse_array((np.arange(3), [1, 1, 0]), shape=(2,), dtype="int32")


def conversion():
    for source in (nd.array(MATRIX).tostype(stype) for stype in STYPES):
        yield from (source.tostype(stype) for stype in ("default", source.stype))
        yield from (source.astype(dtype) for dtype in ("float16", "bfloat16", "int32", "bool"))
        yield from (source.copy(), pickle.loads(pickle.dumps(source)), source + source, -source)
        assert "gpu" in repr(source) or source.context is CPU
    rows, matrix = nd.array(MATRIX).tostype("row_sparse"), nd.array(MATRIX).tostype("csr")
    yield from (rows.data, rows.indices, rows.retain(nd.array([0, 1, 3])))
    yield from (matrix.data, matrix.indices, matrix.indptr, matrix[1:3], nd.array(matrix.asscipy()))


def indexing():
    a = random(4, 6)
    for key in (1, (1, 2), np.s_[::-1, 1::2], [3, -1, 0], nd.array([2, 0]), a.asnumpy() > 0):
        yield a[key]
        a[key] = 2 * a[key]
    a[1:] = a[:-1]
    a[0] = np.arange(6)
    a[2, ::2] = 7
    a += a[0]
    yield from (a, a.T, a.reshape(3, -1), nd.array([a.sum().asscalar(), float(a[0, 0])]))


def gradients():
    table, ids = random(9, 4), nd.array([[1, 7], [1, 3]])
    table.attach_grad(stype="row_sparse")
    scale = random(4)
    scale.attach_grad("add")
    for _ in range(2):
        with nd.autograd.record():
            found = nd.Embedding(ids, table, input_dim=9, output_dim=4, sparse_grad=True)
            loss = (nd.tanh(found * scale)[[0, 0, 1]] ** 2).sum()
        loss.backward()
        yield from (loss, table.grad, scale.grad)


def staged_updates():
    """Strided, unaligned and overlapping operands, and tables that really are sparse."""
    block, grad = random(7, 8), nd.array(MATRIX).tostype("row_sparse")
    flat = block.reshape(-1)
    nd.signum_update(flat[1:18], flat[2:19], flat[30:47], lr=0.1, momentum=0.5, out=flat[3:20])
    yield block
    for lazy in (True, False):
        weight = nd.sparse.row_sparse_array(
            (np.ones((2, 3)), [1, 2]), shape=(4, 3), dtype="float32"
        )
        state = nd.sparse.zeros("row_sparse", (4, 3))
        nd.signum_update(weight, grad, state, lr=0.1, wd=0.5, lazy_update=lazy, out=weight)
        yield from (weight, state)


def rates():
    weight, grad = random(5), random(5) + 2
    for rate in (0.25, np.float32(0.25), np.float64(0.5), 1, nd.array([0.125])):
        for _ in range(2):
            yield nd.signsgd_update(weight, grad, lr=rate, out=weight)


def graph(optimize):
    data = sym.Variable("data")
    hidden = sym.relu(sym.FullyConnected(data, num_hidden=5, name="first") * 2 + 1)
    scores = sym.FullyConnected(hidden, num_hidden=2, name="second")
    loss = sym.MakeLoss(sym.sum(sym.square(scores)))
    executor = loss.simple_bind(opreg.current_context(), data=(3, 4), optimize=optimize)
    for array in executor.arg_arrays:
        array[:] = random(*array.shape)
    for scale in (1, 2):
        yield from executor.forward(is_train=True, data=MATRIX.T * scale)
        executor.backward()
        yield from executor.grad_arrays


def scheduled_graph():
    rate = sym.learning_rate(sym.Variable("iteration"), base_lr=0.5, policy="exp", gamma=0.5)
    update = sym.signum_update(*map(sym.Variable, ("w", "g", "mom")), lr=rate, momentum=0.9)
    executor = update.simple_bind(opreg.current_context(), grad_req="null", w=(6,))
    assert executor.arg_dict["iteration"].context is CPU
    for iteration in range(3):
        yield from executor.forward(iteration=np.array([iteration]), g=random(6))
    yield from executor.aux_arrays


def files(path):
    nd.save(path, {stype: nd.array(MATRIX).tostype(stype) for stype in STYPES})
    yield from (a.as_in_context(opreg.current_context()) for a in nd.load(path).values())


@pytest.mark.parametrize(
    "scene", [creation, conversion, indexing, gradients, staged_updates, rates, scheduled_graph]
)
def test_scene(scene, gpu):
    play(scene, gpu)


@pytest.mark.parametrize("optimize", [True, False])
def test_bound_graph(optimize, gpu):
    play(graph, gpu, optimize)


def test_files(gpu, tmp_path):
    play(files, gpu, tmp_path / "arrays.params")


@pytest.fixture
def own_ops(monkeypatch):
    monkeypatch.setattr(opreg.core.registry, "_ops", dict(opreg.core.registry._ops))

    @opreg.update_op(lazy_rows=True)
    def row_scaled(weight: Tensor, grad: Tensor, history: RowState, *, lr: Rate) -> Tensor:
        history += row_mean(grad * grad)
        return weight - lr * grad / (sqrt(history) + 1)

    @opreg.elementwise_op(gradient=None)
    def squashed(data: Tensor, *, scale: float = 1.0) -> Tensor:
        return tanh(scale * data)

    @opreg.array_op(gradient=None)
    def running_sum(xp, data: Array) -> Array:
        return xp.cumsum(data, axis=0)


def test_users_own_ops(gpu, own_ops):
    def scene():
        for stype in STYPES[:2]:
            weight, history = random(4, 3), nd.ones(4)
            grad = nd.array(MATRIX).tostype(stype)
            yield from (nd.op.row_scaled(weight, grad, history, lr=0.5, out=weight), history)
        yield nd.op.running_sum(nd.op.squashed(weight, scale=2))

    play(scene, gpu)


def test_the_demo(gpu, tmp_path, monkeypatch, capsys):
    demo = runpy.run_path(str(ROOT / "examples" / "word_vectors.py"))
    text, output = tmp_path / "text", tmp_path / "vectors"
    text.write_text(" ".join(f"a{n % 7} b{n % 7} c{n % 7} " * 5 for n in range(100)))
    arguments = ["demo", str(text), "--steps=6", "--size=8", f"--output={output}"]
    vectors, losses = [], []
    for where in (["--gpu"], []):
        monkeypatch.setattr(sys, "argv", [*arguments, *where])
        demo["main"]()
        vectors.append(np.loadtxt(output, skiprows=1, usecols=range(1, 9)))
        losses += re.findall(r"([\d.]+) before, ([\d.]+) after", capsys.readouterr().out)
    assert all(float(after) < float(before) for before, after in losses)
    # Signum moves by whole steps, so a sum that rounds across zero moves one weight visibly.
    assert np.isclose(*vectors, atol=1e-5).mean() > 0.95
