"""What a metric is, how metrics combine, and the table of their names."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy
from numpy.typing import NDArray

from opreg.core.errors import (
    OpregAssertionError,
    OpregKeyError,
    OpregTypeError,
    OpregValueError,
    did_you_mean,
)

Names: TypeAlias = Sequence[str] | None
Values: TypeAlias = NDArray[Any]
_Class = TypeVar("_Class", bound="type[EvalMetric]")

_classes: dict[str, "type[EvalMetric]"] = {}


class EvalMetric:
    """The base of metrics, which average over batches.

    A subclass's `update` adds to `sum_metric` and `num_inst`.

    Args:
        name: The name that it reports its value under.
        output_names, label_names: Which of a network's outputs and labels it reads. By default it
            reads all.
        **options: The subclass's arguments, which `get_config` records. With
            `has_global_stats=True`, its `update` also adds to `global_sum_metric` and
            `global_num_inst`, which outlast `reset_local`.

    Example:
        >>> class Bias(mx.metric.EvalMetric):
        ...     def update(self, labels, preds):
        ...         self.sum_metric += float((preds[0] - labels[0]).sum())
        ...         self.num_inst += len(labels[0])
        >>> metric = Bias("bias")
        >>> metric.update([nd.array([1, 2])], [nd.array([2, 4])])
        >>> metric.get()
        ('bias', 1.5)
    """

    def __init__(
        self, name: str, output_names: Names = None, label_names: Names = None, **options: Any
    ) -> None:
        self.name, self.output_names, self.label_names = name, output_names, label_names
        self._has_global_stats = options.pop("has_global_stats", isinstance(self, Tally))
        self._options = options
        self.reset()

    def __repr__(self) -> str:
        return f"EvalMetric: {dict(self.get_name_value())}"

    def get_config(self) -> dict[str, Any]:
        """What create() needs to make another such metric."""
        picks = {"output_names": self.output_names, "label_names": self.label_names}
        return {**self._options, "metric": type(self).__name__, "name": self.name, **picks}

    def reset(self) -> None:
        """Forgets all batches."""
        self.global_sum_metric: Any = 0.0
        self.global_num_inst = 0
        EvalMetric.reset_local(self)

    def reset_local(self) -> None:
        """Starts get() afresh, but not get_global()."""
        self.sum_metric: Any = 0.0
        self.num_inst = 0

    def update(self, labels: Any, preds: Any) -> None:
        """Takes in one batch: a list of labels, and a list with the prediction for each."""
        raise NotImplementedError

    def update_dict(self, label: Mapping[str, Any], pred: Mapping[str, Any]) -> None:
        """Takes in one batch, from labels and outputs by name."""
        picked = _picked(label, self.label_names), _picked(pred, self.output_names)
        self.update(*(list(arrays.values()) for arrays in picked))

    def _value(self, total: Any, count: int) -> Any:
        return total / count

    def get(self) -> tuple[Any, Any]:
        """The name and the value, which is NaN before the first batch."""
        return self.name, self._value(self.sum_metric, self.num_inst) if self.num_inst else math.nan

    def get_global(self) -> tuple[Any, Any]:
        """As get(), for all batches since reset()."""
        if not (self._has_global_stats and self.global_num_inst):
            return self.get()
        return self.name, self._value(self.global_sum_metric, self.global_num_inst)

    def get_name_value(self) -> list[tuple[str, float]]:
        """What `get` gives, as a list of pairs of a name and a value."""
        return _listed(*self.get())

    def get_global_name_value(self) -> list[tuple[str, float]]:
        """What `get_global` gives, as a list of pairs of a name and a value."""
        return _listed(*self.get_global())


class Tally(EvalMetric):
    """A metric of sums. A subclass says what one batch adds, and perhaps what the sums mean."""

    def update(self, labels: Any, preds: Any) -> None:
        labels, preds = check_label_shapes(as_list(labels), as_list(preds))
        for label, pred in zip(labels, preds, strict=True):
            self._add(*self._measure(on_host(label), on_host(pred)))

    def _measure(self, label: Values, pred: Values) -> tuple[Any, int]:
        """What to add to sum_metric, and to num_inst."""
        raise NotImplementedError

    def _add(self, total: Any, count: int) -> None:
        self.sum_metric = self.sum_metric + total
        self.global_sum_metric = self.global_sum_metric + total
        self.num_inst += count
        self.global_num_inst += count


def register(klass: _Class, name: str | None = None) -> _Class:
    """A class decorator that lets `create` find a metric by name.

    Args:
        klass: A subclass of `EvalMetric`.
        name: The name, by default that of the class.

    Example:
        >>> @mx.metric.register
        ... class Error(mx.metric.MAE):
        ...     pass
        >>> metric = mx.metric.create("error")
    """
    if not (isinstance(klass, type) and issubclass(klass, EvalMetric)):
        raise OpregTypeError(f"register takes a subclass of EvalMetric, not {klass!r:.80}")
    _classes[(name or klass.__name__).lower()] = klass
    return klass


def alias(*names: str) -> Callable[[_Class], _Class]:
    """Makes a class decorator that registers a metric under its own name and further ones.

    Args:
        *names: The further names.

    Example:
        >>> @mx.metric.alias("log_loss")
        ... class LogLoss(mx.metric.CrossEntropy):
        ...     pass
        >>> metric = mx.metric.create("log_loss")
    """

    def decorate(klass: _Class) -> _Class:
        for name in (klass.__name__, *names):
            register(klass, name)
        return klass

    return decorate


def create(metric: Any, *args: Any, **options: Any) -> EvalMetric:
    """Makes a metric.

    Args:
        metric: Its name, what its `get_config` has given or the JSON of that, or a function for
            `CustomMetric`. A list of these gives a `CompositeEvalMetric`.
        *args, **options: The class's arguments.

    Example:
        >>> mx.metric.create("top_k_accuracy", top_k=5).name
        'top_k_accuracy_5'
    """
    if isinstance(metric, EvalMetric) and not (args or options):
        return metric
    if isinstance(metric, list | tuple):
        return CompositeEvalMetric(create(each, *args, **options) for each in metric)
    if isinstance(metric, str) and metric.startswith("{"):
        try:
            metric = json.loads(metric)
        except ValueError as error:
            raise OpregValueError(f"the metric {metric!r:.80} is invalid: {error}") from None
    if isinstance(metric, Mapping) and "metric" in metric:
        return create(**{**metric, **options})
    if callable(metric) and not isinstance(metric, type):
        return CustomMetric(metric, *args, **options)
    if not isinstance(metric, str):
        raise OpregAssertionError(
            f"expected a metric's name, a function, or an EvalMetric alone, not {metric!r:.80}"
        )
    if metric.lower() not in _classes:
        raise OpregAssertionError(f"there is no metric {metric!r}{did_you_mean(metric, _classes)}")
    return _classes[metric.lower()](*args, **options)


@alias("composite")
class CompositeEvalMetric(EvalMetric):
    """Several metrics at once. get() gives a list of names and a list of values.

    Args:
        metrics: The metrics, or anything that `create` takes for each.
        name, output_names, label_names: As for `EvalMetric`.

    Example:
        >>> metric = mx.metric.CompositeEvalMetric(["mae", "mse"])
        >>> metric.update([nd.array([1, 2])], [nd.array([1, 5])])
        >>> metric.get()
        (['mae', 'mse'], [1.5, 4.5])
    """

    def __init__(
        self,
        metrics: Iterable[Any] | None = None,
        name: str = "composite",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        self.metrics = [create(metric) for metric in metrics or ()]
        super().__init__(name, output_names, label_names)

    def add(self, metric: Any) -> None:
        """Adds a metric, or anything that `create` takes."""
        self.metrics.append(create(metric))

    def get_metric(self, index: int) -> EvalMetric:
        """The metric at a position."""
        return self.metrics[index]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "metrics": [each.get_config() for each in self.metrics]}

    def reset(self) -> None:
        for metric in self.metrics:
            metric.reset()

    def reset_local(self) -> None:
        for metric in self.metrics:
            metric.reset_local()

    def update(self, labels: Any, preds: Any) -> None:
        for metric in self.metrics:
            metric.update(labels, preds)

    def update_dict(self, label: Mapping[str, Any], pred: Mapping[str, Any]) -> None:
        for metric in self.metrics:
            metric.update_dict(_picked(label, self.label_names), _picked(pred, self.output_names))

    def get(self) -> tuple[Any, Any]:
        return _columns([pair for each in self.metrics for pair in each.get_name_value()])

    def get_global(self) -> tuple[Any, Any]:
        return _columns([pair for each in self.metrics for pair in each.get_global_name_value()])


@register
class CustomMetric(Tally):
    """A metric that averages a function of yours over the batches.

    Args:
        feval: Takes a batch's labels and predictions as NumPy arrays. It gives a number, or a pair
            of a sum and a count.
        allow_extra_outputs: Whether to ignore outputs that have no label.
        name, output_names, label_names: As for `EvalMetric`.

    Example:
        >>> metric = mx.metric.CustomMetric(lambda y, pred: float(abs(y - pred).max()), "worst")
        >>> metric.update([nd.array([1, 2])], [nd.array([1, 5])])
        >>> metric.get()
        ('worst', 3.0)
    """

    def __init__(
        self,
        feval: Callable[[Values, Values], Any],
        name: str | None = None,
        allow_extra_outputs: bool = False,
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        own = getattr(feval, "__name__", "custom")
        name = name or (own if own.isidentifier() else f"custom({own})")
        self._feval, self._allows_extra = feval, allow_extra_outputs
        options = {"feval": feval, "allow_extra_outputs": allow_extra_outputs}
        super().__init__(name, output_names, label_names, **options)

    def update(self, labels: Any, preds: Any) -> None:
        count = len(as_list(labels)) if self._allows_extra else None
        super().update(labels, as_list(preds)[:count])

    def _measure(self, label: Values, pred: Values) -> tuple[Any, int]:
        result = self._feval(label, pred)
        return result if isinstance(result, tuple) else (result, 1)


def np(
    numpy_feval: Callable[[Values, Values], Any],
    name: str | None = None,
    allow_extra_outputs: bool = False,
) -> CustomMetric:
    """A `CustomMetric`, from a function on NumPy arrays.

    Args:
        numpy_feval: The function, of a batch's labels and predictions.
        name, allow_extra_outputs: As for `CustomMetric`.

    Example:
        >>> metric = mx.metric.np(lambda y, pred: float(abs(y - pred).max()), "worst")
        >>> metric.update([nd.array([1, 2])], [nd.array([1, 5])])
        >>> metric.get()
        ('worst', 3.0)
    """
    return CustomMetric(numpy_feval, name, allow_extra_outputs)


def check_label_shapes(
    labels: Any, preds: Any, wrap: bool = False, shape: bool = False
) -> tuple[Any, Any]:
    """Returns the labels and the predictions if their lengths agree, and otherwise raises.

    Args:
        labels, preds: Two arrays, or two lists of them.
        wrap: Whether to return a lone array in a list.
        shape: Whether two arrays must have the same shape too.

    Example:
        >>> labels, preds = mx.metric.check_label_shapes(nd.ones(2), nd.ones(2), wrap=True)
        >>> len(labels)
        1
    """
    if shape and labels.shape != preds.shape:
        raise OpregValueError(f"the labels have shape {labels.shape}, the outputs {preds.shape}")
    if len(labels) != len(preds):
        raise OpregValueError(
            f"there are {len(labels)} labels for {len(preds)} outputs; "
            "pick them with the metric's label_names and output_names"
        )
    return (as_list(labels), as_list(preds)) if wrap else (labels, preds)


def as_list(arrays: Any) -> Sequence[Any]:
    return arrays if isinstance(arrays, list | tuple) else [arrays]


def on_host(array: Any) -> Values:
    return numpy.asarray(array.asnumpy() if hasattr(array, "asnumpy") else array)


def like(label: Values, values: Values, pred: Values) -> Values:
    """Reshaped rather than broadcast, which would compare each label with every value."""
    if values.size != label.size:
        raise OpregValueError(
            f"a label of shape {label.shape} does not fit an output of {pred.shape}"
        )
    return values.reshape(label.shape)


def _picked(arrays: Mapping[str, Any], names: Names) -> dict[str, Any]:
    for name in names or ():
        if name not in arrays:
            raise OpregKeyError(
                f"the metric reads {name!r}, which is absent{did_you_mean(name, arrays)}"
            )
    return {name: arrays[name] for name in (arrays if names is None else names)}


def _listed(name: Any, value: Any) -> list[tuple[str, float]]:
    return list(zip(name, value, strict=True)) if isinstance(name, list) else [(name, value)]


def _columns(pairs: Sequence[tuple[str, float]]) -> tuple[list[str], list[float]]:
    return [name for name, _ in pairs], [value for _, value in pairs]
