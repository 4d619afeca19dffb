"""The random ops follow their distributions, and a seed repeats them."""

import numpy as np
import pytest
import scipy.stats

import nd
import opreg as mx


def test_distributions():
    mx.random.seed(1)
    uniform, normal = mx.random.uniform(-1, 3, 5000), nd.random.normal(2, 0.5, 5000)
    assert scipy.stats.kstest(uniform.asnumpy(), "uniform", (-1, 4)).pvalue > 0.001
    assert scipy.stats.kstest(normal.asnumpy(), "norm", (2, 0.5)).pvalue > 0.001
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
