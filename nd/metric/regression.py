"""Metrics whose labels are numbers."""

import math
from typing import Any

import numpy as np

from nd.metric.base import Names, Tally, Values, alias, as_list, like, on_host, register
from nd.metric.classification import AVERAGES
from opreg.core.parsers import parsed


def _errors(label: Values, pred: Values) -> Values:
    return np.asarray(like(label, pred, pred).astype("float64") - label.astype("float64"))


@register
class MAE(Tally):
    """The mean of the absolute errors.

    Args:
        name, output_names, label_names: As for `EvalMetric`.

    Example:
        >>> metric = mx.metric.MAE()
        >>> metric.update([nd.array([1, 2])], [nd.array([1, 5])])
        >>> metric.get()
        ('mae', 1.5)
    """

    def __init__(
        self, name: str = "mae", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)

    def _measure(self, label: Values, pred: Values) -> tuple[float, int]:
        return float(np.abs(_errors(label, pred)).sum()), label.size


@register
class MSE(Tally):
    """The mean of the squared errors.

    Args:
        name, output_names, label_names: As for `EvalMetric`.

    Example:
        >>> metric = mx.metric.MSE()
        >>> metric.update([nd.array([1, 2])], [nd.array([1, 5])])
        >>> metric.get()
        ('mse', 4.5)
    """

    def __init__(
        self, name: str = "mse", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)

    def _measure(self, label: Values, pred: Values) -> tuple[float, int]:
        return float(np.square(_errors(label, pred)).sum()), label.size


@register
class RMSE(Tally):
    """As in MXNet, the mean over batches of each batch's root mean squared error.

    Args:
        name, output_names, label_names: As for `EvalMetric`.

    Example:
        >>> metric = mx.metric.RMSE()
        >>> metric.update([nd.array([1, 2])], [nd.array([4, 5])])
        >>> metric.get()
        ('rmse', 3.0)
    """

    def __init__(
        self, name: str = "rmse", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)

    def _measure(self, label: Values, pred: Values) -> tuple[float, int]:
        return math.sqrt(np.square(_errors(label, pred)).mean()), 1


@alias("pearsonr")
class PearsonCorrelation(Tally):
    """Pearson's correlation between the labels and the predictions.

    Args:
        name, output_names, label_names: As for `EvalMetric`.
        average: "macro" for the mean of each batch's score, or "micro" for the score of all items
            together.

    Example:
        >>> metric = mx.metric.PearsonCorrelation()
        >>> metric.update([nd.array([1, 2, 3])], [nd.array([1, 3, 2])])
        >>> metric.get()
        ('pearsonr', 0.5)
    """

    def __init__(
        self,
        name: str = "pearsonr",
        output_names: Names = None,
        label_names: Names = None,
        average: str = "macro",
    ) -> None:
        self.average = parsed("average", AVERAGES, average)
        super().__init__(name, output_names, label_names, average=average)

    def _measure(self, label: Values, pred: Values) -> tuple[Any, int]:
        both = np.stack([label, like(label, pred, pred)], dtype="float64").reshape(2, -1)
        if not self.global_num_inst:  # Moments about a far origin would cancel.
            self._origin = both.mean(1, keepdims=True)
        rows = np.vstack([np.ones(label.size), both - self._origin])
        moments = rows @ rows.T
        return (_correlation(moments), 1) if self.average == "macro" else (moments, label.size)

    def _value(self, total: Any, count: int) -> float:
        return float(total / count) if self.average == "macro" else _correlation(total)


def _correlation(moments: Values) -> float:
    """From the summed products of (1, x, y) with itself."""
    (xx, xy), (_, yy) = moments[1:, 1:] * moments[0, 0] - np.outer(moments[0, 1:], moments[0, 1:])
    return float(xy / math.sqrt(xx * yy)) if xx > 0 and yy > 0 else math.nan


@register
class Loss(Tally):
    """The mean of the outputs, for a network that computes its own loss. Labels are not read.

    Args:
        name, output_names, label_names: As for `EvalMetric`.

    Example:
        >>> metric = mx.metric.Loss()
        >>> metric.update(None, [nd.array([1, 2])])
        >>> metric.get()
        ('loss', 1.5)
    """

    def __init__(
        self, name: str = "loss", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)

    def update(self, labels: Any, preds: Any) -> None:
        for pred in map(on_host, as_list(preds)):
            self._add(float(pred.sum(dtype="float64")), pred.size)
