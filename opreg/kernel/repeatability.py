"""Refuses a rule that gives another formula each time that it runs."""

import random
import sys
from collections.abc import Callable
from typing import TypeVar

from opreg.core.errors import OpregValueError

Traced = TypeVar("Traced")

_AFTER_A_DRAW = 100  # A rule that only tosses a coin may give one formula several times in a row.


def _generators() -> tuple[object, ...]:
    """The states of Python's and NumPy's global generators."""
    if "numpy.random" not in sys.modules:
        return (random.getstate(),)
    _, words, *rest = sys.modules["numpy.random"].get_state()
    return random.getstate(), words.tobytes(), rest


def traced_repeatably(trace: Callable[[], Traced]) -> Traced:
    """What trace() gives, if it gives the same again. Equal formulas are one object.

    A draw from a generator proves nothing by itself, since another thread may have made it.
    """
    before, first = _generators(), trace()
    repeats = 1 if _generators() == before else _AFTER_A_DRAW
    if any(trace() != first for _ in range(repeats)):
        raise OpregValueError(
            "the rule gives another formula each time that it runs, but it is traced once and "
            "compiled, so a random number, a clock or a counter would keep one value for ever; "
            "pass such a number as a parameter, or noise as an input"
        )
    return first
