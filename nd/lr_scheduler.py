"""MXNet's learning rate schedules. Each maps the number of updates so far to a rate."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeGuard

from opreg.core.errors import OpregValueError
from opreg.core.parsers import Choice, Float, Int, Tuple, parsed

__all__ = [
    "CosineScheduler",
    "FactorScheduler",
    "LRScheduler",
    "MultiFactorScheduler",
    "PolyScheduler",
]

_RATE = Float(0, finite=True)


class LRScheduler:
    """The base of MXNet's schedules. `scheduler(num_update)` is the rate after so many updates.

    Args:
        base_lr: The rate at the start, or after the warm-up. By default it is the optimizer's
            `learning_rate`, or else 0.01.
        warmup_steps: The number of updates that the warm-up lasts.
        warmup_begin_lr: The rate at which the warm-up starts.
        warmup_mode: "linear", to rise from there to the base rate, or "constant", to stay there.

    Example:
        >>> class Inverse(mx.lr_scheduler.LRScheduler):
        ...     def __call__(self, num_update):
        ...         return self.base_lr / (1 + num_update)
        >>> Inverse(base_lr=0.1)(3)
        0.025
    """

    _takes_default_rate = True
    """Whether, as in MXNet, an optimizer class's default rate replaces the 0.01."""

    def __init__(
        self,
        base_lr: float | None = None,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        rate: float = parsed("base_lr", _RATE, 0.01 if base_lr is None else base_lr)
        self._has_own_rate = base_lr is not None
        self._base_lr = self.warmup_final_lr = self.base_lr_orig = rate
        self.warmup_steps: int = parsed("warmup_steps", Int(0), warmup_steps)
        self.warmup_begin_lr: float = parsed(
            "warmup_begin_lr",
            Float(0, self.base_lr) if self._has_own_rate else _RATE,
            warmup_begin_lr,
        )
        self.warmup_mode: str = parsed("warmup_mode", Choice("linear", "constant"), warmup_mode)

    @property
    def base_lr(self) -> float:
        """The rate at the start, or after the warm-up. Setting it moves the whole schedule."""
        return self._base_lr

    @base_lr.setter
    def base_lr(self, rate: float) -> None:
        self._base_lr, self._has_own_rate = rate, True
        # A __call__ that was written for MXNet keeps the present rate in base_lr.
        if type(self).__call__ is LRScheduler.__call__:
            self.warmup_final_lr = self.base_lr_orig = rate

    def _start_at(self, rate: float) -> None:
        self.base_lr = self.warmup_final_lr = self.base_lr_orig = rate

    def get_warmup_lr(self, num_update: int) -> float:
        """warmup_begin_lr or, in linear mode, the way from there to the base rate."""
        if self.warmup_mode == "constant":
            return self.warmup_begin_lr
        rise = self.warmup_final_lr - self.warmup_begin_lr
        return self.warmup_begin_lr + rise * num_update / self.warmup_steps

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        return self._after_warmup(num_update)

    def _after_warmup(self, num_update: int) -> float:
        raise NotImplementedError(f"{type(self).__name__} must define __call__")


class FactorScheduler(LRScheduler):
    """Multiplies the rate by a factor at regular intervals.

    Args:
        step: The number of updates between two drops.
        factor: The factor, from 0 to 1.
        stop_factor_lr: The rate below which it does not drop.
        base_lr: The rate at the start, or after the warm-up. By default it is the optimizer's
            `learning_rate`, or else 0.01.
        *rest, **warmup: `warmup_steps`, `warmup_begin_lr` and `warmup_mode`, as for `LRScheduler`.

    Example:
        >>> schedule = mx.lr_scheduler.FactorScheduler(10, factor=0.5, base_lr=1)
        >>> [schedule(count) for count in (10, 11, 21)]
        [1.0, 0.5, 0.25]
    """

    def __init__(
        self,
        step: int,
        factor: float = 1,
        stop_factor_lr: float = 1e-8,
        base_lr: float | None = None,
        *rest: Any,
        **warmup: Any,
    ) -> None:
        super().__init__(base_lr, *rest, **warmup)
        self.step: int = parsed("step", Int(1), step)
        self.factor: float = parsed("factor", Float(0, 1), factor)
        self.stop_factor_lr: float = parsed("stop_factor_lr", _RATE, stop_factor_lr)

    def _after_warmup(self, num_update: int) -> float:
        drops = (num_update - 1) // self.step
        if drops < 1:
            return self.base_lr
        return max(self.base_lr * self.factor**drops, self.stop_factor_lr)


class MultiFactorScheduler(LRScheduler):
    """Multiplies the rate by a factor after each of some updates.

    Args:
        step: The numbers of those updates, in increasing order.
        factor: The factor, from 0 to 1.
        base_lr: The rate at the start, or after the warm-up. By default it is the optimizer's
            `learning_rate`, or else 0.01.
        *rest, **warmup: `warmup_steps`, `warmup_begin_lr` and `warmup_mode`, as for `LRScheduler`.

    Example:
        >>> schedule = mx.lr_scheduler.MultiFactorScheduler([10, 50], factor=0.5, base_lr=1)
        >>> [schedule(count) for count in (10, 11, 51)]
        [1.0, 0.5, 0.25]
    """

    def __init__(
        self,
        step: Sequence[int],
        factor: float = 1,
        base_lr: float | None = None,
        *rest: Any,
        **warmup: Any,
    ) -> None:
        super().__init__(base_lr, *rest, **warmup)
        self.step: list[int] = list(parsed("step", Tuple(Int(1)), step))
        self.factor: float = parsed("factor", Float(0, 1), factor)
        if not self.step or any(a >= b for a, b in itertools.pairwise(self.step)):
            raise OpregValueError(f"step must list updates in increasing order, not {step!r}")

    def _after_warmup(self, num_update: int) -> float:
        return self.base_lr * self.factor ** bisect.bisect_left(self.step, num_update)


class _Descent(LRScheduler):
    """Falls from the base rate, after the warm-up, to final_lr at max_update, and stays there."""

    _takes_default_rate = False

    def __init__(
        self, max_update: int, base_lr: float | None, final_lr: float, *rest: Any, **warmup: Any
    ) -> None:
        super().__init__(base_lr, *rest, **warmup)
        self.max_update: int = parsed("max_update", Int(max(1, self.warmup_steps)), max_update)
        self.final_lr: float = parsed("final_lr", _RATE, final_lr)

    def _after_warmup(self, num_update: int) -> float:
        if num_update >= self.max_update:
            return self.final_lr
        done = (num_update - self.warmup_steps) / (self.max_update - self.warmup_steps)
        return self.final_lr + (self.base_lr_orig - self.final_lr) * self._height(done)

    def _height(self, done: float) -> float:
        raise NotImplementedError


class PolyScheduler(_Descent):
    """Lowers the rate along a power of the share of updates that is left.

    Args:
        max_update: The update at which the rate reaches `final_lr`, and from which it stays there.
        base_lr: The rate at the start, or after the warm-up. By default it is the optimizer's
            `learning_rate`, or else 0.01.
        pwr: The power. With 1, the rate falls in a straight line.
        final_lr: The last rate.
        *rest, **warmup: `warmup_steps`, `warmup_begin_lr` and `warmup_mode`, as for `LRScheduler`.

    Example:
        >>> schedule = mx.lr_scheduler.PolyScheduler(100, base_lr=1)
        >>> [schedule(count) for count in (0, 50, 100)]
        [1.0, 0.25, 0.0]
    """

    def __init__(
        self,
        max_update: int,
        base_lr: float | None = None,
        pwr: float = 2,
        final_lr: float = 0,
        *rest: Any,
        **warmup: Any,
    ) -> None:
        super().__init__(max_update, base_lr, final_lr, *rest, **warmup)
        self.power: float = parsed("pwr", _RATE, pwr)

    def _height(self, done: float) -> float:
        return math.pow(1 - done, self.power)


class CosineScheduler(_Descent):
    """Lowers the rate along half a period of a cosine.

    Args:
        max_update: The update at which the rate reaches `final_lr`, and from which it stays there.
        base_lr: The rate at the start, or after the warm-up. By default it is the optimizer's
            `learning_rate`, or else 0.01.
        final_lr: The last rate.
        *rest, **warmup: `warmup_steps`, `warmup_begin_lr` and `warmup_mode`, as for `LRScheduler`.

    Example:
        >>> schedule = mx.lr_scheduler.CosineScheduler(110, base_lr=1, warmup_steps=10)
        >>> [schedule(count) for count in (5, 10, 60, 110)]
        [0.5, 1.0, 0.5, 0.0]
    """

    def __init__(
        self,
        max_update: int,
        base_lr: float | None = None,
        final_lr: float = 0,
        *rest: Any,
        **warmup: Any,
    ) -> None:
        super().__init__(max_update, base_lr, final_lr, *rest, **warmup)

    def _height(self, done: float) -> float:
        return (1 + math.cos(math.pi * done)) / 2


def lacks_rate(scheduler: object) -> TypeGuard[LRScheduler]:
    """Whether no one has given it a base_lr yet."""
    return isinstance(scheduler, LRScheduler) and not getattr(scheduler, "_has_own_rate", True)


def settle_rate(scheduler: object, given: float | None, default: float | None) -> None:
    """Makes a scheduler start from the rate given to its optimizer, or refuses to have two."""
    if lacks_rate(scheduler):
        rate = default if given is None and scheduler._takes_default_rate else given
        if rate is not None:
            scheduler._start_at(rate)
    elif given is not None and not hasattr(scheduler, "base_lr"):
        raise OpregValueError(
            f"this lr_scheduler has no base_lr, so learning_rate={given} would have no effect; "
            "leave it out"
        )
    elif given is not None and (base := getattr(scheduler, "base_lr", given)) != given:
        raise OpregValueError(
            f"learning_rate={given} differs from the scheduler's base_lr={base}; give one of them, "
            "and give each optimizer a scheduler of its own"
        )
