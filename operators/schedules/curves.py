"""The shapes that a schedule can have. Each class's fields are its policy's arguments."""

import bisect
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, dataclass_transform

from opreg.core.errors import OpregValueError
from opreg.core.parsers import Float, Int


class _Positive(Float):
    def __str__(self) -> str:
        return "finite float > 0"


Factor = Annotated[float, Float(finite=True), "A multiplier of base_lr."]
Level = Annotated[Factor, Float(0, finite=True)]
Share = Annotated[Factor, Float(0, 1)]
Positive = Annotated[Factor, _Positive(math.ulp(0), finite=True)]
Gamma = Annotated[Positive, "Sets the speed of the decay."]
Power = Annotated[Positive, "The exponent of the decay."]
Shrink = Annotated[Level, "Multiplies the height after each cycle."]
Peak = Annotated[Factor, "The top of a cycle: a rate for cyclical, a multiplier for cosine."]
Growth = Annotated[Positive, "Multiplies the period after each cycle."]
Count = Annotated[int, Int(0), "A number of iterations."]
Length = Annotated[Count, Int(1)]


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Curve:
    """The factor on the base rate, as a function of the iteration."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    def __call__(self, t: int, base_lr: float) -> float:
        raise NotImplementedError

    def check_base(self, base_lr: float) -> None:
        """Raises if some iteration has no rate with this base."""


def _ramp(start: float, t: int, length: int) -> float:
    return start + (1 - start) * t / length if t < length else 1.0


class Fixed(Curve):
    def __call__(self, t: int, base_lr: float) -> float:
        return 1.0


class Step(Curve):
    stepsize: Length
    gamma: Gamma

    def __call__(self, t: int, base_lr: float) -> float:
        return self.gamma ** (t // self.stepsize)


class Exp(Curve):
    gamma: Gamma

    def __call__(self, t: int, base_lr: float) -> float:
        return self.gamma**t


class Inv(Curve):
    gamma: Gamma
    power: Power

    def __call__(self, t: int, base_lr: float) -> float:
        return math.pow(1 + self.gamma * t, -self.power)


class Poly(Curve):
    max_iter: Length
    power: Power

    def __call__(self, t: int, base_lr: float) -> float:
        return math.pow(max(self.max_iter - t, 0) / self.max_iter, self.power)


class Gate(Curve):
    num_iter: Count = 0
    multiplier_1: Factor = 1.0
    multiplier_2: Factor = 1.0

    def __call__(self, t: int, base_lr: float) -> float:
        return self.multiplier_1 if t < self.num_iter else self.multiplier_2


class Alter(Curve):
    active_period: Count
    inactive_period: Count
    active_first: Annotated[bool, "Begin with the active period."] = True

    def __post_init__(self) -> None:
        if not (self.active_period or self.inactive_period):
            raise OpregValueError("active_period and inactive_period cannot both be 0")

    def __call__(self, t: int, base_lr: float) -> float:
        t %= self.active_period + self.inactive_period
        return float(t < self.active_period if self.active_first else t >= self.inactive_period)


class ConstantWarmup(Curve):
    num_iter: Count = 0
    multiplier: Positive = 0.5

    def __call__(self, t: int, base_lr: float) -> float:
        return self.multiplier if t < self.num_iter else 1.0


class LinearWarmup(Curve):
    num_iter: Count = 0
    start_multiplier: Level = 0.0

    def __call__(self, t: int, base_lr: float) -> float:
        return _ramp(self.start_multiplier, t, self.num_iter)


class PieceWarmup(Curve):
    n1: Count = 0
    n2: Count = 0
    m1: Factor = 0.5
    m2: Factor = 0.5
    m3: Factor = 0.5

    def __call__(self, t: int, base_lr: float) -> float:
        return self.m1 if t < self.n1 else self.m2 if t < self.n2 else self.m3


class Hill(Inv):
    num_iter: Length
    start_multiplier: Share = 0.0
    end_multiplier: Share = 0.0

    def __call__(self, t: int, base_lr: float) -> float:
        if t < self.num_iter:
            return _ramp(self.start_multiplier, t, self.num_iter)
        return max(self.end_multiplier, super().__call__(t - self.num_iter, base_lr))


class Slope(Curve):
    num_iter_1: Length
    num_iter_2: Length
    multiplier_1: Factor = 0.0
    multiplier_2: Factor = 0.0

    def __post_init__(self) -> None:
        if self.num_iter_1 >= self.num_iter_2:
            raise OpregValueError(
                f"num_iter_1 ({self.num_iter_1}) must be less than num_iter_2 ({self.num_iter_2})"
            )

    def __call__(self, t: int, base_lr: float) -> float:
        first, second = self.multiplier_1, self.multiplier_2
        if t < self.num_iter_1:
            return first
        elapsed = (t - self.num_iter_1) / (self.num_iter_2 - self.num_iter_1)
        return max(second, first + (second - first) * elapsed)


class Cyclical(Curve):
    stepsize: Length
    max_lr: Peak = 0.005
    decay: Shrink = 1.0

    def __call__(self, t: int, base_lr: float) -> float:
        cycle, t = divmod(t, 2 * self.stepsize)
        height = 1 - abs(t / self.stepsize - 1)
        return 1 + (abs(self.max_lr / base_lr) - 1) * height * self.decay**cycle

    def check_base(self, base_lr: float) -> None:
        if base_lr == 0:
            raise OpregValueError("a cyclical rate takes its sign from base_lr, which cannot be 0")


class Cosine(Curve):
    min_lr: Factor = 0.1
    max_lr: Peak = 0.5
    period: Length = 50
    t_mult: Growth = 1.0
    lr_shrink: Shrink = 0.99

    def __post_init__(self) -> None:
        if self.min_lr > self.max_lr:
            raise OpregValueError(f"min_lr ({self.min_lr}) exceeds max_lr ({self.max_lr})")

    def __call__(self, t: int, base_lr: float) -> float:
        stretch = t * (self.t_mult - 1) / self.period
        if stretch <= -1:  # Shrinking periods have a finite sum.
            return 0.0
        if self.t_mult == 1:
            cycle, elapsed = t // self.period, t % self.period / self.period
        else:
            cycle = int(math.log1p(stretch) / math.log(self.t_mult))
            # The logarithms can miss a restart that falls right on t.
            elapsed = self._elapsed(t, cycle)
            cycle += (elapsed >= 1) - (elapsed < 0)
            elapsed = self._elapsed(t, cycle)
        height = (1 + math.cos(math.pi * elapsed)) / 2
        return self.lr_shrink**cycle * (self.min_lr + (self.max_lr - self.min_lr) * height)

    def _elapsed(self, t: int, cycle: int) -> float:
        growth = self.t_mult**cycle
        return (t - self.period * (growth - 1) / (self.t_mult - 1)) / (self.period * growth)


class ConstantThenLinearWarmup(Curve):
    start_warmup_multiplier: Factor = 0.1
    constant_warmup_num_iter: Count = 10**7
    linear_warmup_num_iter: Count = 10**7

    def __call__(self, t: int, base_lr: float) -> float:
        t -= self.constant_warmup_num_iter
        if t < 0:
            return self.start_warmup_multiplier
        if t < self.linear_warmup_num_iter:
            return _ramp(self.start_warmup_multiplier, t, self.linear_warmup_num_iter)
        return self.later(t - self.linear_warmup_num_iter, base_lr)

    def __post_init__(self) -> None:
        _ = self.later  # Making it checks its arguments.

    @cached_property
    def later(self) -> Curve:
        """What comes after the warm-up, counting from 0."""
        return Fixed()

    def check_base(self, base_lr: float) -> None:
        self.later.check_base(base_lr)


class CompositeCyclical(ConstantThenLinearWarmup):
    cyclical_step_size: Length = 10**6
    cyclical_max_lr: Annotated[Factor, "The rate at the top of a cycle."] = 0.05
    cyclical_decay: Shrink = 1.0

    @cached_property
    def later(self) -> Curve:
        return Cyclical(
            stepsize=self.cyclical_step_size, max_lr=self.cyclical_max_lr, decay=self.cyclical_decay
        )


class CompositeCosine(ConstantThenLinearWarmup):
    cosine_min_lr: Factor = Cosine.min_lr
    cosine_max_lr: Factor = Cosine.max_lr
    cosine_period: Length = Cosine.period
    cosine_t_mult: Growth = Cosine.t_mult
    cosine_lr_shrink: Shrink = Cosine.lr_shrink

    @cached_property
    def later(self) -> Curve:
        return Cosine(
            min_lr=self.cosine_min_lr,
            max_lr=self.cosine_max_lr,
            period=self.cosine_period,
            t_mult=self.cosine_t_mult,
            lr_shrink=self.cosine_lr_shrink,
        )


class Pieces(Curve):
    """Each piece lasts up to and including its end, the last for ever. All see the global t."""

    ends: tuple[int, ...]
    scales: tuple[float, ...]
    curves: tuple[Curve, ...]

    def __call__(self, t: int, base_lr: float) -> float:
        piece = bisect.bisect_left(self.ends, t, hi=len(self.ends) - 1)
        return self.scales[piece] * self.curves[piece](t, base_lr)

    def check_base(self, base_lr: float) -> None:
        for curve in self.curves:
            curve.check_base(base_lr)
