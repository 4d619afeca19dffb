"""Metrics, and those of one's own. The recorded cases compare their values with MXNet's."""

import json
import math

import numpy as np
import pytest

import opreg as mx

SCORES = mx.nd.array([[0.3, 0.7], [0, 1], [0.6, 0.4]])


def test_accuracy_counts_items_over_batches():
    metric = mx.metric.create("acc")
    assert math.isnan(metric.get()[1])
    metric.update([mx.nd.array([0, 1, 0])], [SCORES])
    metric.update(np.array([[1]]), SCORES[:1])
    assert metric.get() == ("accuracy", 3 / 4)
    metric.reset()
    metric.update([mx.nd.array([2, 5])], [mx.nd.array([2, 4])])
    assert metric.get_name_value() == [("accuracy", 1 / 2)]


def test_accuracy_along_another_axis():
    metric = mx.metric.Accuracy(axis=-1)
    metric.update([np.array([[1, 1, 1]])], [SCORES.reshape(1, 3, 2)])
    assert metric.get()[1] == 2 / 3


def test_mse_does_not_broadcast_a_vector_against_a_column():
    metric = mx.metric.MSE()
    metric.update([mx.nd.array([1, 2, 3])], [mx.nd.array([[1], [2], [5]])])
    metric.update([np.array([0], "uint8")], [np.array([20], "uint8")])
    assert metric.get() == ("mse", (4 + 400) / 4)


def test_several_metrics_pick_their_arrays_by_name():
    class Largest(mx.metric.EvalMetric):
        def update(self, labels, preds):
            self.sum_metric += preds[0].asnumpy().max()
            self.num_inst += 1

    metric = mx.metric.create([mx.metric.Accuracy(output_names=["scores"]), Largest("largest")])
    metric.update_dict({"label": mx.nd.ones(3)}, {"other": SCORES * 2, "scores": SCORES})
    assert metric.get() == (["accuracy", "largest"], [2 / 3, 2])
    metric.reset()
    assert np.isnan(metric.get()[1]).all()


def test_a_registered_metric_is_made_again_from_its_config():
    @mx.metric.register
    @mx.metric.alias("scaled")
    class ScaledSum(mx.metric.EvalMetric):
        def __init__(self, scale, name="sum", **picks):
            super().__init__(name, scale=scale, **picks)
            self.scale = scale

        def update(self, labels, preds):
            self.sum_metric += self.scale * preds[0].asnumpy().sum()
            self.num_inst += 1

    first = mx.metric.create([mx.metric.create("scaled", scale=2), mx.metric.TopKAccuracy(2)])
    again = mx.metric.create(json.dumps(first.get_config()))
    again.update([mx.nd.zeros(3)], [SCORES])
    assert again.get_global() == (["sum", "top_k_accuracy_2"], [6, 1])


def test_a_function_is_a_metric():
    metric = mx.metric.create(lambda label, pred: (pred[:, 1].sum(), len(label)))
    metric.update([mx.nd.zeros(3)], [SCORES])
    assert metric.get() == ("custom(<lambda>)", pytest.approx(0.7))
    metric = mx.metric.np(np.vdot, allow_extra_outputs=True)
    metric.update([np.ones(6)], [SCORES, SCORES * 9])
    assert metric.get() == ("vdot", pytest.approx(3))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: mx.metric.create("rsme"), "no metric 'rsme'; did you mean 'rmse'"),
        (lambda: mx.metric.create(3), "expected a metric's name"),
        (lambda: mx.metric.create("ce").update([np.array([0, 1, -1])], [SCORES]), "label -1"),
        (lambda: mx.metric.F1().update([np.arange(3)], [SCORES]), "two classes"),
        (lambda: mx.metric.MSE().update([SCORES], [SCORES] * 2), "1 labels for 2 outputs"),
        (lambda: mx.metric.Accuracy().update([np.ones(2)], [SCORES]), r"\(2,\) does not fit"),
        (lambda: mx.metric.MSE(output_names=["out"]).update_dict({}, {}), "'out', which is absent"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(mx.OpregError, match=message):
        attempt()


@pytest.mark.parametrize("top_k", [1, 3, 9])
def test_top_k_is_that_of_a_stable_sort(top_k):
    rng = np.random.default_rng(top_k)
    scores, labels = rng.choice([0, 1, 2, np.nan], (200, 6)), rng.integers(-1, 7, 200)
    metric = mx.metric.TopKAccuracy(top_k)
    metric.update([labels], [scores])
    best = np.argsort(-scores, kind="stable")[:, :top_k]
    assert metric.get()[1] == (best == labels[:, None]).any(axis=1).mean()
