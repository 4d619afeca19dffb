"""The initializers, against their formulas."""

import json

import numpy as np
import pytest

import opreg as mx

SHAPE = (40, 100, 2, 2)
FAN_IN, FAN_OUT = 400, 160


def filled(initializer, shape=SHAPE, name="layer_weight"):
    array = mx.nd.full(shape, 7)
    mx.random.seed(0)
    initializer(name, array)
    return array.asnumpy()


@pytest.mark.parametrize(
    ("initializer", "bound"),
    [
        (mx.init.Uniform(), 0.07),
        (mx.init.Xavier(), (6 / (FAN_IN + FAN_OUT)) ** 0.5),
        (mx.init.Xavier(factor_type="out", magnitude=2), (2 / FAN_OUT) ** 0.5),
    ],
)
def test_uniform_ones(initializer, bound):
    quantiles = np.quantile(filled(initializer), [0, 0.25, 0.5, 1])
    np.testing.assert_allclose(quantiles / bound, [-1, -0.5, 0, 1], atol=0.025)


@pytest.mark.parametrize(
    ("initializer", "deviation"),
    [
        (mx.init.Normal(3), 3),
        (mx.init.Xavier("gaussian", "in", 2), (2 / FAN_IN) ** 0.5),
        (mx.init.MSRAPrelu("in", slope=0.5), (2 / 1.25 / FAN_IN) ** 0.5),
    ],
)
def test_normal_ones(initializer, deviation):
    quantiles = np.quantile(filled(initializer), [0.025, 0.5, 0.841])
    np.testing.assert_allclose(quantiles / deviation, [-1.96, 0, 1], atol=0.06)


@pytest.mark.parametrize("shape", [(3, 2, 4), (8, 3)])
def test_orthogonal(shape):
    matrix = filled(mx.init.Orthogonal(2), shape).reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-5)


def test_bilinear():
    line = [0.25, 0.75, 0.75, 0.25]
    assert (filled(mx.init.Bilinear(), (2, 1, 4, 4)) == np.outer(line, line)).all()


def test_the_name_decides_what_is_no_weight():
    names = {"weight": 5, "bias": 0, "beta": 0, "gamma": 1, "moving_mean": 0, "moving_var": 1}
    assert {name: filled(mx.init.Constant(5), 1, f"a_{name}")[0] for name in names} == names


def test_a_variables_own_initializer_comes_first():
    attrs = mx.sym.var("a_bias", init=mx.init.Constant([1, 2])).attr_dict()["a_bias"]
    assert filled(mx.init.Zero(), 2, mx.init.InitDesc("a_bias", attrs)).tolist() == [1, 2]


def test_mixed_takes_the_first_match():
    mixed = mx.init.Mixed(["top_", ".*"], [mx.init.One(), mx.init.Zero()])
    assert [filled(mixed, 1, name)[0] for name in ("top_weight", "low_weight")] == [1, 0]


def test_the_stored_form_is_mxnets():
    text = mx.init.Xavier(magnitude=2).dumps()
    options = {"rnd_type": "uniform", "factor_type": "avg", "magnitude": 2}
    assert json.loads(text) == ["xavier", options]
    assert (filled(mx.init.create(text)) == filled(mx.init.create("Xavier", magnitude=2))).all()


def test_a_registered_subclass_is_found_by_name():
    @mx.init.register
    class Ramp(mx.init.Initializer):
        def __init__(self, step):
            super().__init__(step=step)
            self.step = step

        def _init_weight(self, name, arr):
            arr[:] = self.step * np.arange(len(arr))

    assert filled(mx.init.create(Ramp(2).dumps()), 3).tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: filled(mx.init.One(), name="table"), "table: its name does not tell"),
        (lambda: filled(mx.init.Xavier(), 3), "layer_weight: .* two axes or more"),
        (lambda: filled(mx.init.Xavier("normal")), "got 'normal'"),
        (lambda: filled(mx.init.Uniform(-1)), "got -1"),
        (lambda: filled(mx.init.Mixed(["a"], [mx.init.One()])), "no pattern matches"),
        (lambda: mx.init.create("xaver"), "no initializer 'xaver'.*xavier"),
        (lambda: mx.init.create('["one", {"a": 1}]'), "is invalid"),
        (lambda: mx.init.create("[" * 10_000), "is invalid"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(mx.OpregError, match=message):
        attempt()
