"""Lets one wait for a GPU serve all the checks of a step's ids."""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

from opreg.core.errors import OpregIndexError
from opreg.core.scopes import setting
from opreg.device.context import CPU, Context, activated, array_module, context_of

T = TypeVar("T")

_postponed = contextvars.ContextVar[dict[Context, list[Any]] | None]("verdicts", default=None)


def passes(verdict: Any) -> bool:
    """A truth that a device has computed. Within checked_at_once, a GPU's is taken on trust.

    So whoever asks must stay within its arrays even if the true answer is no.
    """
    postponed = _postponed.get()
    if postponed is None or (ctx := context_of(verdict)) is CPU:
        return bool(verdict)
    postponed.setdefault(ctx, []).append(verdict)
    return True


def checked_at_once(work: Callable[[], T]) -> T:
    """Does some work that changes nothing lasting, and then reads the verdicts of its checks.

    If any failed, the work is done again with a wait at each, for the error that names the cause.
    """
    postponed: dict[Context, list[Any]] = {}
    with setting(_postponed, postponed):
        result = work()
    for ctx, verdicts in postponed.items():
        with activated(ctx):
            fine = passes(array_module(ctx).stack(verdicts).all())
        if not fine:
            work()
            raise OpregIndexError("an index is out of range")
    return result
