"""What a step needs so that a CUDA graph can replay it, with no help from the host."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from opreg import Tensor
from opreg.device.context import CPU, Context
from opreg.device.gpus import synchronize
from opreg.kernel.functions import isfinite, where
from opreg.rules.counting import Formulas, traced
from opreg.rules.recipes import Recipe
from opreg.rules.sweep import fill
from opreg.runtime.totals import number_in, zeroed
from opreg.storage import Dense


class Counted(NamedTuple):
    """A capturable group's numbers."""

    formulas: Formulas
    keywords: Mapping[str, object]
    recipe_at: Callable[[float], Recipe] | None
    """The recipe at a rate, if that is an array and a state starts from it."""
    rate: Dense | None = None
    """The memory of an lr that is an array."""
    veto: Dense | None = None
    """A number that makes kernels skip the step, unless it is 0."""

    @classmethod
    def of(cls, recipe: Callable[..., Recipe], options: Mapping[str, Any], fed: bool) -> "Counted":
        """fed says that lr is an array."""

        def at(rate: Any) -> Recipe:
            return recipe(**{**options, "lr": rate} if fed else options)

        formulas, keywords = traced(lambda rate, step: at(rate).keywords(step), fed)
        starts_from_rate = fed and at(1.0).states(()) != at(0.5).states(())
        return cls(formulas, keywords, at if starts_from_rate else None)

    def outline(self) -> object:
        return self.formulas, [
            each and (each.address, each.spec) for each in (self.rate, self.veto)
        ]


def has_array_rate(group: Mapping[str, Any]) -> bool:
    """Whether kernels are to read its lr where that lies."""
    rate = group.get("lr")
    return bool(group.get("capturable")) and hasattr(rate, "shape") and not np.isscalar(rate)


def settled(number: Dense) -> float:
    """A number that a step has left, whichever stream or graph it ran on."""
    if (ctx := number.spec.ctx) is not CPU:
        synchronize(ctx.device_id)
    return number_in(number)


class Skips:
    """Counts the steps that kernels have skipped without the host's knowing."""

    def __init__(self) -> None:
        self._counts: dict[Context, Dense] = {}

    def make_room(self, ctx: Context) -> None:
        if ctx not in self._counts:
            self._counts[ctx] = zeroed((1,), ctx)

    def note(self, squares: Dense) -> None:
        """Takes the square of a step's norm."""
        count = self._counts[squares.spec.ctx]
        fill(count, _count_skip, [count, squares])

    def read(self) -> int:
        return int(sum(map(settled, self._counts.values())))


def _count_skip(count: Tensor, squares: Tensor) -> Tensor:
    return where(isfinite(squares), count, count + 1)
