"""The random ops follow their distributions, and a seed repeats them."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.stats

import nd
import opreg as mx
import sym
from tests.paths import ROOT


def test_distributions():
    mx.random.seed(1)
    uniform, normal = mx.random.uniform(-1, 3, 5000), nd.random.normal(2, 0.5, 5000)
    assert scipy.stats.kstest(uniform.asnumpy(), scipy.stats.uniform(-1, 4).cdf).pvalue > 0.001
    assert scipy.stats.kstest(normal.asnumpy(), scipy.stats.norm(2, 0.5).cdf).pvalue > 0.001
    values, counts = np.unique(nd.random.randint(-2, 3, 5000).asnumpy(), return_counts=True)
    assert values.tolist() == [-2, -1, 0, 1, 2]
    assert scipy.stats.chisquare(counts).pvalue > 0.001


def test_a_seed_repeats_the_stream():
    def draws(*seed):
        mx.random.seed(*seed)
        return [nd.random.uniform().asscalar(), nd.random.uniform().asscalar()]

    assert draws(5) == draws(5) == draws(5, mx.cpu()) != draws(-5)
    assert len(set(draws(5))) == 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_never_reaches_the_upper_bound(dtype):
    mx.random.seed(0)
    values = nd.random.uniform(shape=50_000, dtype=dtype).asnumpy()
    assert values.dtype.name == dtype
    assert 0.99 < values.max() < 1


def test_shapes_and_types():
    assert (nd.random.uniform().shape, nd.random.normal(shape=()).shape) == ((1,), ())
    assert (nd.random.randn(2, 0).shape, nd.random.randint(0, 2).dtype) == ((2, 0), np.int32)
    out = nd.zeros((2, 3), dtype="float64")
    assert nd.random.uniform(1, 2, out=out) is out
    assert out.asnumpy().min() >= 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: nd.random.uniform(2, 1), "above high"),
        (lambda: nd.random.uniform(dtype="int32"), "must be a float"),
        (lambda: nd.random.normal(scale=-1), "scale"),
        (lambda: nd.random.randint(3, 3), "no range"),
        (lambda: nd.random.randint(0, 2**40), "no range of int32"),
        (lambda: nd.random.seed(0.5), "expected int"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(mx.OpregError, match=message):
        misuse()


@pytest.mark.parametrize(
    ("name", "arguments", "mean", "variance"),
    [("exponential", [3], 3, 9), ("gamma", [2, 3], 6, 18), ("poisson", [4], 4, 4)],
)
def test_more_distributions_in_both_fronts(name, arguments, mean, variance):
    nd.random.seed(0)
    symbol = getattr(sym.random, name)(*arguments, shape=50_000)
    for values in (getattr(nd.random, name)(*arguments, shape=50_000), symbol.eval()[0]):
        assert (values.asnumpy().mean(), values.asnumpy().var()) == pytest.approx(
            (mean, variance), rel=0.05
        )


def test_each_pair_of_parameters_gets_its_own_draws():
    nd.random.seed(0)
    first, second = nd.array([0, 10]), nd.array([1, 14])
    uniform = nd.random.uniform(first, second, 10_000).asnumpy()
    assert [*uniform.min(1), *uniform.max(1)] == pytest.approx([0, 10, 1, 14], abs=0.01)
    normal = nd.random.normal(first, second, 50_000).asnumpy()
    assert [*normal.mean(1), *normal.std(1)] == pytest.approx([0, 10, 1, 14], abs=0.2)
    like = nd.random.normal_like(nd.zeros((2, 3), dtype="float16"), 5, 0)
    assert (like.dtype, like.asnumpy().tolist()) == (np.float16, [[5] * 3] * 2)
    assert nd.random.uniform_like(first, 2, 2).asnumpy().tolist() == [2, 2]


def test_shuffle_moves_whole_rows():
    nd.random.seed(0)
    rows = nd.arange(100).reshape(50, 2)
    shuffled = nd.random.shuffle(rows).asnumpy().tolist()
    assert sorted(shuffled) == rows.asnumpy().tolist() != shuffled


def test_multinomial_follows_the_probabilities_and_differentiates_their_logarithms():
    nd.random.seed(0)
    table = np.array([[0, 0.1, 0, 0.9, 0], [0.2, 0.2, 0.1, 0, 0.5]], "float32")
    chances = nd.array(table)
    chances.attach_grad()
    with nd.autograd.record():
        classes, logarithms = nd.random.multinomial(chances, 20_000, get_prob=True)
    logarithms.backward()
    counts = np.array([np.bincount(row, minlength=5) for row in classes.asnumpy()])
    assert counts / 20_000 == pytest.approx(table, abs=0.01) and not counts[table == 0].any()
    assert logarithms.exp().asnumpy()[1, :9] == pytest.approx(table[1, classes.asnumpy()[1, :9]])
    assert chances.grad.asnumpy() * table == pytest.approx(counts, rel=1e-3)
    for bad in ([0, 0], [2, -1], [1, np.nan]):
        with pytest.raises(ValueError, match="probabilities must be"):
            nd.random.multinomial(nd.array(bad))


WORKERS = """
import os, opreg as mx
for seed in (None, 1):
    mx.random.uniform() if seed is None else mx.random.seed(seed)
    for _ in range(2):
        if not os.fork():
            print(mx.random.uniform(shape=4).asnumpy().tobytes().hex(), flush=True)
            os._exit(0)
        os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_draw_alike_only_after_a_seed():
    drawn = subprocess.check_output([sys.executable, "-c", WORKERS], cwd=ROOT).split()
    assert drawn[0] != drawn[1]
    assert drawn[2] == drawn[3]
