"""The bases of the classes that need more than their row of the table says."""

from collections.abc import Mapping
from typing import Any

from nd import op
from nd.ndarray import NDArray, storage_of
from nd.optimizer.base import Index
from nd.optimizer.fused import Fused
from opreg.core.dtypes import widened
from opreg.rules.recipes import Recipe


class Layerwise(Fused):
    """LARS, which goes by a weight's name, and by the rate of its last step."""

    _decayed = ("_weight",)
    _last_rates: Mapping[Index, float] = {}

    def _recipe_for(self, index: Index, lr: float, weight: NDArray, grad: NDArray) -> Recipe:
        rate, scheduler = self.learning_rate, self.lr_scheduler
        resumed = scheduler and self._index_update_count[index] > 1
        last = self._last_rates.get(index, scheduler(self.num_update - 1) if resumed else rate)
        vars(self).setdefault("_last_rates", {})[index] = rate
        adapts = not self.idx2name.get(index, str(index)).endswith(("gamma", "beta", "bias"))
        whole = weight.norm() if adapts and storage_of(grad).spec.stype != "default" else None
        own = {"adapts": adapts, "weight_norm": whole, "change": rate / last if last else 1.0}
        return self._recipe(lr, self._get_wd(index), **own)


class Noisy(Fused):
    """SGLD, whose rule reads fresh noise where another reads its state."""

    def _step(self, index: Index, weight: Any, grad: Any, state: Any, *master: NDArray) -> None:
        spec = storage_of(weight).spec
        noise = op.random_normal(shape=spec.shape, dtype=widened(spec.dtype), ctx=spec.ctx)
        super()._step(index, weight, grad, noise, *master)


BASES = {"LARS": Layerwise, "SGLD": Noisy}
