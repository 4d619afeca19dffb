"""Measures of a network's predictions, as MXNet's `mx.metric` has them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opreg.core.errors import OpregKeyError, OpregTypeError, OpregValueError, did_you_mean

__all__ = ["MSE", "Accuracy", "CompositeEvalMetric", "EvalMetric", "create"]

Names = Sequence[str] | None


class EvalMetric:
    """An average over batches. A subclass's update() adds to sum_metric and num_inst.

    output_names and label_names pick from a network's outputs and labels; by default, all count.
    """

    def __init__(self, name: str, output_names: Names = None, label_names: Names = None) -> None:
        self.name, self.output_names, self.label_names = name, output_names, label_names
        self.reset()

    def __repr__(self) -> str:
        return f"EvalMetric: {dict(self.get_name_value())}"

    def reset(self) -> None:
        self.sum_metric, self.num_inst = 0.0, 0

    def update(self, labels: Any, preds: Any) -> None:
        """Takes in one batch: a list of labels, and a list with the prediction for each."""
        raise NotImplementedError

    def update_dict(self, label: Mapping[str, Any], pred: Mapping[str, Any]) -> None:
        """Takes in one batch, from labels and outputs by name."""
        self.update(_picked(label, self.label_names), _picked(pred, self.output_names))

    def get(self) -> tuple[Any, Any]:
        """The name and the value, which is NaN before the first batch."""
        return self.name, self.sum_metric / self.num_inst if self.num_inst else math.nan

    def get_name_value(self) -> list[tuple[str, float]]:
        name, value = self.get()
        return list(zip(name, value, strict=True)) if isinstance(name, list) else [(name, value)]


class Accuracy(EvalMetric):
    """The share of right classes. A prediction is a class, or scores along `axis`."""

    def __init__(
        self,
        axis: int = 1,
        name: str = "accuracy",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(name, output_names, label_names)
        self.axis = axis

    def update(self, labels: Any, preds: Any) -> None:
        for label, pred in _pairs(labels, preds):
            scored = pred.shape != label.shape and -pred.ndim <= self.axis < pred.ndim
            classes = _like(label, pred.argmax(self.axis) if scored else pred, pred)
            self.sum_metric += int((classes.astype("int64") == label.astype("int64")).sum())
            self.num_inst += label.size


class MSE(EvalMetric):
    """The mean of the squared errors."""

    def __init__(
        self, name: str = "mse", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)

    def update(self, labels: Any, preds: Any) -> None:
        for label, pred in _pairs(labels, preds):
            errors = _like(label, pred, pred).astype("float64") - label.astype("float64")
            self.sum_metric += float(np.square(errors).sum())
            self.num_inst += label.size


class CompositeEvalMetric(EvalMetric):
    """Several metrics at once. get() gives a list of names and a list of values."""

    def __init__(self, metrics: Iterable[Any] | None = None) -> None:
        self.metrics = [create(metric) for metric in metrics or ()]
        super().__init__("composite")

    def add(self, metric: Any) -> None:
        self.metrics.append(create(metric))

    def reset(self) -> None:
        for metric in self.metrics:
            metric.reset()

    def update(self, labels: Any, preds: Any) -> None:
        for metric in self.metrics:
            metric.update(labels, preds)

    def update_dict(self, label: Mapping[str, Any], pred: Mapping[str, Any]) -> None:
        for metric in self.metrics:
            metric.update_dict(label, pred)

    def get(self) -> tuple[Any, Any]:
        pairs = [pair for metric in self.metrics for pair in metric.get_name_value()]
        return [name for name, _ in pairs], [value for _, value in pairs]


_BY_NAME: dict[str, Any] = {"acc": Accuracy, "accuracy": Accuracy, "mse": MSE}


def create(metric: Any, **options: Any) -> EvalMetric:
    """A metric from its name, "acc" or "mse", or from a list of metrics or names."""
    if isinstance(metric, EvalMetric) and not options:
        return metric
    if isinstance(metric, list | tuple):
        return CompositeEvalMetric(create(each, **options) for each in metric)
    if not isinstance(metric, str):
        raise OpregTypeError(
            f"expected a metric's name, or an EvalMetric alone, not {metric!r:.80}"
        )
    if metric.lower() not in _BY_NAME:
        raise OpregValueError(
            f"there is no metric {metric!r}: use 'acc', 'mse' or a subclass of EvalMetric"
        )
    made: EvalMetric = _BY_NAME[metric.lower()](**options)
    return made


def _picked(arrays: Mapping[str, Any], names: Names) -> list[Any]:
    for name in names or ():
        if name not in arrays:
            raise OpregKeyError(
                f"the metric reads {name!r}, which is absent{did_you_mean(name, arrays)}"
            )
    return [arrays[name] for name in (arrays if names is None else names)]


def _pairs(labels: Any, preds: Any) -> Iterator[tuple[Any, Any]]:
    labels, preds = (each if isinstance(each, list | tuple) else [each] for each in (labels, preds))
    if len(labels) != len(preds):
        raise OpregValueError(
            f"there are {len(labels)} labels for {len(preds)} outputs; "
            "pick them with the metric's label_names and output_names"
        )
    return zip(map(_on_host, labels), map(_on_host, preds), strict=True)


def _on_host(array: Any) -> Any:
    return array.asnumpy() if hasattr(array, "asnumpy") else np.asarray(array)


def _like(label: Any, values: Any, pred: Any) -> Any:
    """Reshaped rather than broadcast, which would compare each label with every value."""
    if values.size != label.size:
        raise OpregValueError(
            f"a label of shape {label.shape} does not fit an output of {pred.shape}"
        )
    return values.reshape(label.shape)
