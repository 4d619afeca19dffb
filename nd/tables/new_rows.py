"""What a row starts as, in a table whose rows are made as their ids arrive."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from nd.tables.index import WEIGHT
from opreg import Array
from opreg.core.dtypes import DType, widened
from opreg.core.errors import OpregValueError
from opreg.rules.idle import Idle
from opreg.storage.id_map import Ids
from opreg.storage.initial import normal_rows


@dataclass
class Decay:
    """What the steps so far would have made of a row without gradients, as factors."""

    weight: float = 1.0
    pulled: dict[str, float] = field(default_factory=dict)
    """The share of the first weight that is in a state."""
    kept: dict[str, float] = field(default_factory=dict)
    """The share of its own first value that is left in a state."""

    def advance(self, idle: Idle, real: DType) -> None:
        for name, share in idle.kept.items():
            self.kept[name] = self.kept.get(name, 1.0) * share
        momentum = 0.0
        if idle.momentum and not idle.squares:
            momentum = self.pulled.get(idle.momentum, 0.0) * idle.kept.get(idle.momentum, 1.0)
            self.pulled[idle.momentum] = momentum = momentum + idle.pull * self.weight
        scale = float(real.type(idle.scale)) - idle.decay
        self.weight = scale * self.weight - idle.rate * momentum


@dataclass
class NewRows:
    """A row that arrives late is as it would be, had it been there from the start."""

    width: int
    dtype: DType
    seed: int
    init: Callable[[Ids], ArrayLike] | None = None
    needs_init: bool = False
    """Whether such a function made the rows so far, though it may not have been given again."""
    padding: int | None = None
    """The id whose row starts as zeros."""
    decay: Decay = field(default_factory=Decay)
    initials: dict[str, float | str] = field(default_factory=dict)
    """Each state's value before the first step: a number, or "weight"."""
    first_id: int = 0
    """What id 0 is in the larger table of which this is a share."""

    def weights(self, ids: Ids) -> Array:
        return self.drawn(ids, self.decay.weight)

    def states(self, name: str, ids: Ids) -> Array:
        if (initial := self.initials[name]) == WEIGHT:
            return self.weights(ids)
        if share := self.decay.pulled.get(name):
            return self.drawn(ids, share)
        return float(initial) * self.decay.kept.get(name, 1.0)

    def drawn(self, ids: Ids, factor: float) -> Array:
        """A multiple of the weights that these ids have before the first step."""
        ids = ids + self.first_id
        if self.init:
            rows = np.array(self.init(ids.copy()))
        elif self.needs_init and len(ids):
            raise OpregValueError(
                f"id {ids[0]} needs a new row, and this table's rows were made by init=; "
                "give that function again"
            )
        else:
            rows = normal_rows(ids, self.width, self.seed)
        if rows.shape != (len(ids), self.width):
            raise OpregValueError(
                f"init gave the shape {rows.shape} for {len(ids)} rows of width {self.width}"
            )
        rows = rows.astype(self.dtype, copy=False).astype(widened(self.dtype), copy=False)
        if self.padding is not None:
            rows[ids == self.padding] = 0
        return rows if factor == 1 else rows * factor
