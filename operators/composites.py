"""MXNet's functions that call ops, for arrays and symbols alike."""

import math
from collections.abc import Callable
from typing import TypeVar

from operators.syntax import Arithmetic
from opreg.core.parsers import Int, parsed

T = TypeVar("T", bound=Arithmetic)


def zipfian_candidates(
    uniform: Callable[..., T], true_classes: T, num_sampled: int, range_max: int
) -> tuple[T, T, T]:
    """What rand_zipfian gives, from a front's uniform sampler."""
    count = parsed("num_sampled", Int(1), num_sampled)
    span = math.log1p(parsed("range_max", Int(1), range_max))
    drawn = uniform(0, span, shape=(count,), dtype="float64").expm1()
    sampled = drawn.clip(0, range_max - 1).astype("int64")

    def expected(classes: T) -> T:
        counts: T = (1 / (classes.astype("float64") + 1)).log1p() * (count / span)
        return counts

    return sampled, expected(true_classes), expected(sampled)
