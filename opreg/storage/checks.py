"""Lets one wait for a GPU serve all the checks of a step's ids."""

import collections
import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from opreg.core.annotations import Array
from opreg.core.errors import OpregIndexError
from opreg.core.scopes import setting
from opreg.device import gpus
from opreg.device.context import CPU, Context, activated, array_module, context_of
from opreg.kernel.backends import backend

T = TypeVar("T")


class _Postponed:
    """The checks of one piece of work."""

    def __init__(self, *, together: bool) -> None:
        self.verdicts: dict[Context, list[Array]] = {}
        self.shared: dict[Context, Array] = {}
        """The one among them that all of our own kernels write."""
        self.tasks: list[object] | None = [] if together else None
        """Those kernels' work, if it can wait."""


_postponed = contextvars.ContextVar[_Postponed | None]("checks", default=None)
_spare = collections.defaultdict[Context, list[Array]](list)
"""Verdicts that have been read and are still true. Making a new one takes a launch."""


def passes(verdict: Any) -> bool:
    """A truth that a device has computed. Within checked_at_once, a GPU's is taken on trust.

    So whoever asks must stay within its arrays even if the true answer is no.
    """
    postponed = _postponed.get()
    if postponed is None or (ctx := context_of(verdict)) is CPU:
        return bool(verdict)
    postponed.verdicts.setdefault(ctx, []).append(verdict)
    return True


def checked_on_gpu(flat: Array, limit: int, *, bounds: bool = False) -> Array | None:
    """An int64 copy of indices or bounds. None if a kernel cannot tell that they are valid."""
    routines, ctx, postponed = backend("cuda").routines, context_of(flat), _postponed.get()
    if flat.dtype not in routines.CHECKED or not 0 < limit < 2**63:
        return None
    verdict = postponed.shared.get(ctx) if postponed else None
    if verdict is None:
        verdict = _true_on(ctx)
    whole, task = routines.checking(flat, limit, verdict, bounds=bounds)
    if postponed and postponed.tasks is not None:
        postponed.tasks.append(task)
    else:
        routines.run([task])
    if postponed:
        postponed.shared[ctx] = verdict
    elif task.count and not verdict:
        return None
    else:
        _spare[ctx].append(verdict)
    return whole


def _true_on(ctx: Context) -> Array:
    try:
        return _spare[ctx].pop()
    except IndexError:
        with activated(ctx):
            return array_module(ctx).ones((), np.bool_)


def checked_at_once(work: Callable[[], T], *, together: bool = False) -> T:
    """Does some work that changes nothing lasting, and then reads the verdicts of its checks.

    If any failed, the work is done again with a wait at each, for the error that names the cause.
    With `together` the checks share a launch, so the work must not read what they return.
    """
    if not gpus.in_use:
        return work()
    postponed = _Postponed(together=together)
    with setting(_postponed, postponed):
        result = work()
    if postponed.tasks:
        backend("cuda").routines.run(postponed.tasks)
    for ctx, verdict in postponed.shared.items():
        postponed.verdicts.setdefault(ctx, []).append(verdict)
    for ctx, (first, *others) in postponed.verdicts.items():
        with activated(ctx):
            fine = passes(array_module(ctx).stack([first, *others]).all() if others else first)
        if not fine:
            work()
            raise OpregIndexError("an index is out of range")
    if postponed.shared and _postponed.get() is None:
        for ctx, verdict in postponed.shared.items():
            _spare[ctx].append(verdict)
    return result
