"""Accuracy, MSE, and metrics of one's own."""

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


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: mx.metric.create("f1"), "no metric 'f1'"),
        (lambda: mx.metric.create(len), "expected a metric's name"),
        (lambda: mx.metric.MSE().update([SCORES], [SCORES] * 2), "1 labels for 2 outputs"),
        (lambda: mx.metric.Accuracy().update([np.ones(2)], [SCORES]), r"\(2,\) does not fit"),
        (lambda: mx.metric.MSE(output_names=["out"]).update_dict({}, {}), "'out', which is absent"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(mx.OpregError, match=message):
        attempt()
