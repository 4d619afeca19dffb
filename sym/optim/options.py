"""Reads the groups of options that Adagrad takes as dicts and objects."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from operators.updates.periodic import NEVER
from opreg.core.errors import OpregTypeError, did_you_mean

SWA_KEYS = (
    "swa_avg_start_it",
    "swa_avg_end_it",
    "swa_feedback_start_it",
    "swa_feedback_end_it",
    "swa_feedback_step",
)
EMA_KEYS = (
    "ema_start",
    "ema_end",
    "ema_step",
    "ema_alpha",
    "ema_teacher_alpha",
    "ema_teacher_module_name",
)


def options_of(name: str, given: object, keys: Sequence[str]) -> dict[str, Any]:
    """A copy without the entries that are None, and with an iteration for infinity."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise OpregTypeError(f"{name} must be a dict, not {type(given).__name__}")
    for key in given:
        if key not in keys:
            raise OpregTypeError(f"{name} has no key {key!r}{did_you_mean(key, keys)}")
    return {
        key: NEVER if isinstance(value, float) and value == math.inf else value
        for key, value in given.items()
        if value is not None
    }


def attributes_of(name: str, given: object, keys: Sequence[str]) -> dict[str, Any]:
    """The same for an object, which must have every key as an attribute."""
    if missing := [key for key in keys if getattr(given, key, None) is None]:
        raise OpregTypeError(f"{name} must be an object with the attributes {', '.join(missing)}")
    return options_of(name, {key: getattr(given, key) for key in keys}, keys)
