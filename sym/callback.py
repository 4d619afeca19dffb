"""What `Module.fit` can call after a batch or an epoch, as MXNet's `mx.callback` has it."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from opreg.core.files import PathLike
from sym.model import Arrays, BatchEndParam, save_checkpoint
from sym.module import Module
from sym.symbol import Symbol

__all__ = [
    "LogValidationMetricsCallback",
    "ProgressBar",
    "Speedometer",
    "do_checkpoint",
    "log_train_metric",
    "module_checkpoint",
]


def do_checkpoint(
    prefix: PathLike, period: int = 1
) -> Callable[[int, Symbol, Arrays, Arrays], None]:
    """Makes an `epoch_end_callback` that saves checkpoints.

    Args:
        prefix: The start of the files' paths.
        period: The number of epochs between two saves.

    Example:
        >>> scores = sym.FullyConnected(sym.var("data"), num_hidden=2)
        >>> net = sym.SoftmaxOutput(scores, name="softmax")
        >>> batches = mx.io.NDArrayIter(np.eye(2), np.array([0, 1]), batch_size=2)
        >>> callback = mx.callback.do_checkpoint("net")
        >>> mx.mod.Module(net).fit(batches, num_epoch=1, epoch_end_callback=callback)
        >>> symbol, args, aux = mx.model.load_checkpoint("net", 1)
    """

    def callback(epoch: int, symbol: Symbol, args: Arrays, aux: Arrays) -> None:
        if (epoch + 1) % max(1, int(period)) == 0:
            save_checkpoint(prefix, epoch + 1, symbol, args, aux)

    return callback


def module_checkpoint(
    mod: Module, prefix: PathLike, period: int = 1, save_optimizer_states: bool = False
) -> Callable[..., None]:
    """As `do_checkpoint`, but it saves from the Module, and so can save the optimizer's states.

    Args:
        mod: The Module.
        prefix: The start of the files' paths.
        period: The number of epochs between two saves.
        save_optimizer_states: Whether to save those too.

    Example:
        >>> scores = sym.FullyConnected(sym.var("data"), num_hidden=2)
        >>> net = sym.SoftmaxOutput(scores, name="softmax")
        >>> batches = mx.io.NDArrayIter(np.eye(2), np.array([0, 1]), batch_size=2)
        >>> module = mx.mod.Module(net)
        >>> callback = mx.callback.module_checkpoint(module, "net", save_optimizer_states=True)
        >>> module.fit(batches, num_epoch=1, epoch_end_callback=callback)
    """

    def callback(epoch: int, *unused: object) -> None:
        if (epoch + 1) % max(1, int(period)) == 0:
            mod.save_checkpoint(prefix, epoch + 1, save_optimizer_states)

    return callback


def _scores(param: BatchEndParam, reset: bool = False) -> list[tuple[str, float]]:
    if param.eval_metric is None:
        return []
    scores: list[tuple[str, float]] = param.eval_metric.get_name_value()
    if reset:
        param.eval_metric.reset_local()
    return scores


def log_train_metric(period: int, auto_reset: bool = False) -> Callable[[BatchEndParam], None]:
    """Makes a `batch_end_callback` that logs the training metric.

    Args:
        period: The number of batches between two lines.
        auto_reset: Whether a line covers only the batches since the last one.

    Example:
        >>> scores = sym.FullyConnected(sym.var("data"), num_hidden=2)
        >>> net = sym.SoftmaxOutput(scores, name="softmax")
        >>> batches = mx.io.NDArrayIter(np.eye(2), np.array([0, 1]), batch_size=2)
        >>> callback = mx.callback.log_train_metric(100)
        >>> mx.mod.Module(net).fit(batches, num_epoch=1, batch_end_callback=callback)
    """

    def callback(param: BatchEndParam) -> None:
        if param.nbatch % period == 0:
            for score in _scores(param, auto_reset):
                logging.info("Iter[%d] Batch[%d] Train-%s=%f", param.epoch, param.nbatch, *score)

    return callback


class LogValidationMetricsCallback:
    """An `eval_end_callback` that logs the validation metric.

    Example:
        >>> scores = sym.FullyConnected(sym.var("data"), num_hidden=2)
        >>> net = sym.SoftmaxOutput(scores, name="softmax")
        >>> batches = mx.io.NDArrayIter(np.eye(2), np.array([0, 1]), batch_size=2)
        >>> callback = mx.callback.LogValidationMetricsCallback()
        >>> mx.mod.Module(net).fit(batches, batches, num_epoch=1, eval_end_callback=callback)
    """

    def __call__(self, param: BatchEndParam) -> None:
        for score in _scores(param):
            logging.info("Epoch[%d] Validation-%s=%f", param.epoch, *score)


@dataclass
class ProgressBar:
    """A `batch_end_callback` that logs a progress bar.

    Args:
        total: The number of batches in an epoch.
        length: The bar's width in characters.

    Example:
        >>> scores = sym.FullyConnected(sym.var("data"), num_hidden=2)
        >>> net = sym.SoftmaxOutput(scores, name="softmax")
        >>> batches = mx.io.NDArrayIter(np.eye(2), np.array([0, 1]), batch_size=2)
        >>> callback = mx.callback.ProgressBar(total=1)
        >>> mx.mod.Module(net).fit(batches, num_epoch=1, batch_end_callback=callback)
    """

    total: int
    length: int = 80

    def __call__(self, param: BatchEndParam) -> None:
        done = param.nbatch / self.total
        bar = ("=" * round(self.length * done)).ljust(self.length, "-")
        logging.info("[%s] %d%%\r", bar, math.ceil(100 * done))


@dataclass
class Speedometer:
    """A `batch_end_callback` that logs the speed and the metric, in MXNet's format.

    Args:
        batch_size: The number of items in a batch.
        frequent: The number of batches between two lines.
        auto_reset: Whether a line's metric covers only the batches since the last one.

    Example:
        >>> scores = sym.FullyConnected(sym.var("data"), num_hidden=2)
        >>> net = sym.SoftmaxOutput(scores, name="softmax")
        >>> batches = mx.io.NDArrayIter(np.eye(2), np.array([0, 1]), batch_size=2)
        >>> callback = mx.callback.Speedometer(batch_size=2, frequent=100)
        >>> mx.mod.Module(net).fit(batches, num_epoch=1, batch_end_callback=callback)
    """

    batch_size: int
    frequent: int = 50
    auto_reset: bool = True
    _latest: int | None = field(default=None, init=False, repr=False)

    def __call__(self, param: BatchEndParam) -> None:
        now, batch = time.perf_counter(), param.nbatch
        if self._latest is None or batch < self._latest:  # An epoch has begun.
            self._since = batch, now
        elif batch % self.frequent == 0:
            (first, start), self._since = self._since, (batch, now)
            logging.info(
                "Epoch[%d] Batch [%d-%d]\tSpeed: %.2f samples/sec%s",
                param.epoch,
                batch - self.frequent if self.auto_reset else 0,
                batch,
                (batch - first) * self.batch_size / max(now - start, 1e-9),
                "".join(f"\t{name}={value:f}" for name, value in _scores(param, self.auto_reset)),
            )
        self._latest = batch
