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
    """Saves every `period` epochs: `fit(..., epoch_end_callback=do_checkpoint("net"))`."""

    def callback(epoch: int, symbol: Symbol, args: Arrays, aux: Arrays) -> None:
        if (epoch + 1) % max(1, int(period)) == 0:
            save_checkpoint(prefix, epoch + 1, symbol, args, aux)

    return callback


def module_checkpoint(
    mod: Module, prefix: PathLike, period: int = 1, save_optimizer_states: bool = False
) -> Callable[..., None]:
    """As do_checkpoint, but from the Module itself, so it can save the optimizer's states too."""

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
    """Logs the metric every `period` batches; with auto_reset, that of just those batches."""

    def callback(param: BatchEndParam) -> None:
        if param.nbatch % period == 0:
            for score in _scores(param, auto_reset):
                logging.info("Iter[%d] Batch[%d] Train-%s=%f", param.epoch, param.nbatch, *score)

    return callback


class LogValidationMetricsCallback:
    """Logs the metric; pass an instance as eval_end_callback."""

    def __call__(self, param: BatchEndParam) -> None:
        for score in _scores(param):
            logging.info("Epoch[%d] Validation-%s=%f", param.epoch, *score)


@dataclass
class ProgressBar:
    """Logs a bar of `length` characters for an epoch of `total` batches, after each of them."""

    total: int
    length: int = 80

    def __call__(self, param: BatchEndParam) -> None:
        done = param.nbatch / self.total
        bar = ("=" * round(self.length * done)).ljust(self.length, "-")
        logging.info("[%s] %d%%\r", bar, math.ceil(100 * done))


@dataclass
class Speedometer:
    """Logs the speed and the metric every `frequent` batches, in MXNet's format.

    With auto_reset, the metric covers only the batches since the last line:
    `fit(..., batch_end_callback=Speedometer(batch_size=128, frequent=100))`.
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
