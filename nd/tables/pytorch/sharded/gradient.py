"""What a sharded weight has for a gradient: that of the rows which this rank has looked up.

It stays here until the step, so a backward pass waits for no other rank, and rows that several
passes have reached travel once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nd.tables.pytorch.sharded.share import Sharding
from nd.torch_bridge import private
from nd.torch_bridge.memory import dense_of, never_compiled, tensor_over
from nd.torch_bridge.running import as_pytorch_runs
from opreg import Array
from opreg.core.errors import OpregValueError
from opreg.device.context import array_module, context_of, moved
from opreg.kernel.rows import sum_rows
from opreg.storage import Dense, RowGroups, group_rows
from opreg.storage.id_map import Ids

MOST_PARTS = 8


class Part(NamedTuple):
    """The gradient of ids[i] is the sum of the slices in group i. Nothing writes to a part."""

    ids: Ids
    counts: Ids
    """As in Distinct."""
    slices: Dense
    groups: RowGroups


def merged(sharding: Sharding, parts: Sequence[Part]) -> Part:
    if len(parts) == 1:
        return parts[0]
    ids, counts, places = sharding.distinct(np.concatenate([part.ids for part in parts]))
    spec, start = parts[0].slices.spec, 0
    with as_pytorch_runs(spec.ctx):
        each = Dense.empty(spec.but(shape=(len(places), spec.width)))
        for part in parts:
            sum_rows(part.slices, part.groups, Dense(each.array[start : start + len(part.ids)]))
            start += len(part.ids)
        sums = Dense.empty(spec.but(shape=(len(ids), spec.width)))
        sum_rows(each, group_rows(moved(places, spec.ctx), len(ids)), sums)
        return Part(ids, counts, sums, one_each(moved(np.arange(len(ids)), spec.ctx)))


def one_each(order: Array) -> RowGroups:
    """Groups that have one of these slices each."""
    starts = array_module(context_of(order)).arange(len(order) + 1, dtype=np.int64)
    return RowGroups(Dense(starts[:-1]), Dense(order), Dense(starts))


class Unsent:
    """The parts of one gradient, already divided by the number of ranks."""

    def __init__(self, sharding: Sharding, parts: list[Part], *, sparse: bool) -> None:
        self.sharding, self.parts, self.sparse = sharding, parts, sparse

    def add(self, other: Unsent) -> None:
        self.parts, self.sparse = self.parts + other.parts, self.sparse and other.sparse
        if len(self.parts) > MOST_PARTS:
            self.parts = [merged(self.sharding, self.parts)]

    def scale(self, factor: float) -> None:
        def scaled(part: Part) -> Part:
            return part._replace(slices=dense_of(tensor_over(part.slices) * factor))

        self.parts = [scaled(part) if len(part.ids) else part for part in self.parts]


class UnsentGradient(torch.Tensor):
    """It can be accumulated, scaled and cleared. No rank knows more of it before the step."""

    _unsent: Unsent
    __torch_function__ = private.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @staticmethod
    def of(unsent: Unsent, shape: Sequence[int], like: torch.Tensor) -> UnsentGradient:
        gradient: UnsentGradient = private.wrapper_of(
            UnsentGradient, shape, dtype=like.dtype, device=like.device
        )
        gradient._unsent = unsent
        return gradient

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<this rank's gradient of {self._unsent.sharding.name}>"

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *others = args
        name = func.overloadpacket.__name__
        if name in ("_foreach_zero_", "_foreach_mul_", "_foreach_div_") and not kwargs:
            for each in first:
                getattr(each, name.removeprefix("_foreach_"))(*others)
            return None
        if type(first) is cls and not kwargs:
            result = _served(name, first, *others)
            if result is not None:
                return result
        given = next(each for each in private.tree_flatten((args, kwargs))[0] if type(each) is cls)
        raise OpregValueError(
            f"{name} cannot use the gradient of {given._unsent.sharding.name}, which reaches the "
            "rows' owners only in the step. To clip, give the optimizer max_grad_norm; in place of "
            "a GradScaler, skip_nonfinite"
        )


def _served(name: str, gradient: UnsentGradient, other: Any = None, *_: object) -> object:
    unsent = gradient._unsent
    if name in ("detach", "alias"):
        return UnsentGradient.of(unsent, gradient.shape, gradient)
    if name == "isnan" and torch.is_anomaly_enabled():  # Anomaly mode asks only whether any is.
        flags = [tensor_over(part.slices).isnan().any() for part in unsent.parts if len(part.ids)]
        return torch.tensor(any(flags))
    if name == "zero_":
        unsent.parts = []
        return gradient
    if name in ("add", "add_") and type(other) is UnsentGradient:
        if name == "add":
            unsent = Unsent(unsent.sharding, unsent.parts, sparse=unsent.sparse)
            gradient = UnsentGradient.of(unsent, gradient.shape, gradient)
        unsent.add(other._unsent)
        return gradient
    is_number = isinstance(other, int | float) or (type(other) is torch.Tensor and not other.dim())
    if (
        name in ("mul_", "div_")
        and is_number
        and math.isfinite(other)
        and (other or name == "mul_")
    ):
        unsent.scale(float(other) if name == "mul_" else 1 / float(other))
        return gradient
    return None
