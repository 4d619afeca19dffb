"""Metrics whose labels are classes."""

import math
from collections import Counter
from typing import Any

import numpy as np

from nd.metric.base import Names, Tally, Values, alias, like, register
from opreg.core.errors import OpregValueError
from opreg.core.parsers import Choice, Int, parsed

AVERAGES = Choice("macro", "micro")


def _classes(label: Values, pred: Values, axis: int = 1) -> tuple[Values, Values]:
    """The true and the predicted classes. A prediction is a class, or scores along axis."""
    scored = pred.shape != label.shape and -pred.ndim <= axis < pred.ndim
    found = like(label, pred.argmax(axis) if scored else pred, pred)
    return label.astype("int64").reshape(-1), found.astype("int64").reshape(-1)


def _scores_of(label: Values, pred: Values, axis: int = -1) -> Values:
    """The score that each item gives its true class."""
    scores = np.moveaxis(pred, axis, -1).reshape(-1, pred.shape[axis])
    rows, classes = like(label, np.arange(len(scores)), pred), label.astype("int64")
    if (outside := classes[(classes < 0) | (classes >= scores.shape[1])]).size:
        raise OpregValueError(f"the label {outside[0]} is none of {scores.shape[1]} classes")
    return np.asarray(scores[rows, classes], "float64")


@alias("acc")
class Accuracy(Tally):
    """The share of items whose class is predicted. A prediction is a class, or a score for each.

    Args:
        axis: The axis of the scores.
        name, output_names, label_names: As for `EvalMetric`.

    Example:
        >>> metric = mx.metric.Accuracy()
        >>> metric.update([nd.array([1, 1])], [nd.array([[0.3, 0.7], [0.6, 0.4]])])
        >>> metric.get()
        ('accuracy', 0.5)
    """

    def __init__(
        self,
        axis: int = 1,
        name: str = "accuracy",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(name, output_names, label_names, axis=axis)
        self.axis = axis

    def _measure(self, label: Values, pred: Values) -> tuple[float, int]:
        return int(np.equal(*_classes(label, pred, self.axis)).sum()), label.size


@alias("top_k_accuracy", "top_k_acc")
class TopKAccuracy(Tally):
    """The share of items whose class has one of their highest scores. Ties go to the first.

    Args:
        top_k: How many of the highest scores count.
        name, output_names, label_names: As for `EvalMetric`.

    Example:
        >>> metric = mx.metric.TopKAccuracy(2)
        >>> metric.update([nd.array([1])], [nd.array([[0.5, 0.3, 0.2]])])
        >>> metric.get()
        ('top_k_accuracy_2', 1.0)
    """

    def __init__(
        self,
        top_k: int = 1,
        name: str = "top_k_accuracy",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        self.top_k = parsed("top_k", Int(1), top_k)
        name = f"{name.removesuffix(f'_{self.top_k}')}_{self.top_k}"
        super().__init__(name, output_names, label_names, top_k=top_k)

    def _measure(self, label: Values, pred: Values) -> tuple[float, int]:
        scores = pred.reshape(-1, pred.shape[-1])
        like(label, scores[:, 0], pred)
        if np.isnan(scores.max(initial=0)):  # A NaN is the lowest score.
            scores = np.where(np.isnan(scores), -np.inf, scores)
        classes = label.astype("int64").reshape(-1, 1)
        known = (classes >= 0) & (classes < scores.shape[1])
        own = np.take_along_axis(scores, classes * known, axis=1)
        # Counting the classes that come first needs no sort.
        ahead = (scores > own) | ((scores == own) & (np.arange(scores.shape[1]) < classes))
        return int((known[:, 0] & (ahead.sum(axis=1) < self.top_k)).sum()), label.size


@alias("ce")
class CrossEntropy(Tally):
    """The mean of `-log(p + eps)`, where p is the probability given to an item's class.

    Args:
        eps: Keeps the logarithm finite.
        name, output_names, label_names: As for `EvalMetric`.

    Example:
        >>> metric = mx.metric.CrossEntropy()
        >>> metric.update([nd.array([1])], [nd.array([[0.5, 0.5]])])
        >>> round(metric.get()[1], 3)
        0.693
    """

    def __init__(
        self,
        eps: float = 1e-12,
        name: str = "cross-entropy",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(name, output_names, label_names, eps=eps)
        self.eps = eps

    def _measure(self, label: Values, pred: Values) -> tuple[float, int]:
        return -float(np.log(_scores_of(label, pred) + self.eps).sum()), label.size


@alias("nll_loss")
class NegativeLogLikelihood(CrossEntropy):
    """CrossEntropy under another name.

    Args:
        eps: Keeps the logarithm finite.
        name, output_names, label_names: As for `EvalMetric`.

    Example:
        >>> metric = mx.metric.NegativeLogLikelihood()
        >>> metric.update([nd.array([1])], [nd.array([[0.5, 0.5]])])
        >>> round(metric.get()[1], 3)
        0.693
    """

    def __init__(
        self,
        eps: float = 1e-12,
        name: str = "nll-loss",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        super().__init__(eps, name, output_names, label_names)


@register
class Perplexity(Tally):
    """The exponential of the cross-entropy.

    Args:
        ignore_label: A label whose items do not count, such as that of padding, or None.
        axis: The axis of the probabilities.
        name, output_names, label_names: As for `EvalMetric`.

    Example:
        >>> metric = mx.metric.Perplexity(None)
        >>> metric.update([nd.array([1])], [nd.array([[0.75, 0.25]])])
        >>> round(metric.get()[1], 3)
        4.0
    """

    def __init__(
        self,
        ignore_label: int | None,
        axis: int = -1,
        name: str = "perplexity",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        options = {"ignore_label": ignore_label, **({} if axis == -1 else {"axis": axis})}
        super().__init__(name, output_names, label_names, **options)
        self.ignore_label, self.axis = ignore_label, axis

    def _measure(self, label: Values, pred: Values) -> tuple[float, int]:
        counted = label != self.ignore_label
        scores = _scores_of(label * counted, pred, self.axis)[counted]
        return -float(np.log(np.maximum(scores, 1e-10)).sum()), scores.size

    def _value(self, total: float, count: int) -> float:
        return math.exp(total / count)


class _Confusion(Counter[tuple[int, int]]):
    """How often each (true class, predicted class) has occurred."""

    def __radd__(self, total: "float | _Confusion") -> "_Confusion":
        """A metric's sum starts as the number 0."""
        return _Confusion(self + total) if isinstance(total, Counter) else self


def _correlation(confusion: Counter[tuple[int, int]], undefined: float) -> float:
    """Matthews's correlation, for any number of classes."""
    true, predicted, count = Counter[int](), Counter[int](), confusion.total()
    for (label, guess), times in confusion.items():
        true[label] += times
        predicted[guess] += times
    covariance = sum(count * confusion[k, k] - true[k] * predicted[k] for k in true)
    spreads = (count**2 - sum(n**2 for n in each.values()) for each in (true, predicted))
    scale = math.sqrt(math.prod(spreads))
    return covariance / scale if scale else undefined


class _OfConfusion(Tally):
    """A score of the confusion matrix: its mean over batches ("macro"), or that of all items."""

    average, _binary = "micro", True

    def _score(self, confusion: Counter[tuple[int, int]]) -> float:
        raise NotImplementedError

    def _measure(self, label: Values, pred: Values) -> tuple[Any, int]:
        true, predicted = _classes(label, pred)
        if self._binary:
            low, high = true.min(initial=1), true.max(initial=0)
            if high - low > 1 and len(np.unique(true)) > 2:
                raise OpregValueError(f"{type(self).__name__} is for two classes; PCC takes more")
            counts = np.bincount(2 * (true == 1) + (predicted == 1), minlength=4).tolist()
            confusion = _Confusion({divmod(at, 2): count for at, count in enumerate(counts)})
        else:
            confusion = _Confusion(zip(true.tolist(), predicted.tolist(), strict=True))
        return (self._score(confusion), 1) if self.average == "macro" else (confusion, label.size)

    def _value(self, total: Any, count: int) -> float:
        return float(total / count) if self.average == "macro" else self._score(total)


@register
class F1(_OfConfusion):
    """The harmonic mean of precision and recall, for class 1 of two.

    Args:
        name, output_names, label_names: As for `EvalMetric`.
        average: "macro" for the mean of each batch's score, or "micro" for the score of all items
            together.

    Example:
        >>> metric = mx.metric.F1()
        >>> metric.update([nd.array([1, 1, 0, 0])], [nd.array([1, 0, 1, 0])])
        >>> metric.get()
        ('f1', 0.5)
    """

    def __init__(
        self,
        name: str = "f1",
        output_names: Names = None,
        label_names: Names = None,
        average: str = "macro",
    ) -> None:
        self.average = parsed("average", AVERAGES, average)
        super().__init__(name, output_names, label_names, average=average)

    def _score(self, confusion: Counter[tuple[int, int]]) -> float:
        hits = 2 * confusion[1, 1]
        return hits / max(hits + confusion[0, 1] + confusion[1, 0], 1)


@register
class MCC(_OfConfusion):
    """Matthews's correlation for two classes, or 0 where it is undefined.

    Args:
        name, output_names, label_names: As for `EvalMetric`.
        average: "macro" for the mean of each batch's score, or "micro" for the score of all items
            together.

    Example:
        >>> metric = mx.metric.MCC()
        >>> metric.update([nd.array([1, 1, 0])], [nd.array([0, 0, 1])])
        >>> metric.get()
        ('mcc', -1.0)
    """

    def __init__(
        self,
        name: str = "mcc",
        output_names: Names = None,
        label_names: Names = None,
        average: str = "macro",
    ) -> None:
        self.average = parsed("average", AVERAGES, average)
        super().__init__(name, output_names, label_names, average=average)

    def _score(self, confusion: Counter[tuple[int, int]]) -> float:
        return _correlation(confusion, 0.0)


@register
class PCC(_OfConfusion):
    """Matthews's correlation for any number of classes, over all items.

    Args:
        name, output_names, label_names: As for `EvalMetric`.

    Example:
        >>> metric = mx.metric.PCC()
        >>> metric.update([nd.array([0, 1, 2])], [nd.array([0, 1, 2])])
        >>> metric.get()
        ('pcc', 1.0)
    """

    _binary = False

    def __init__(
        self, name: str = "pcc", output_names: Names = None, label_names: Names = None
    ) -> None:
        super().__init__(name, output_names, label_names)

    def _score(self, confusion: Counter[tuple[int, int]]) -> float:
        return _correlation(confusion, math.nan)
