"""The bases of the classes that need more than their row of the table says."""

import functools
from typing import Any

from nd import op
from nd.ndarray import NDArray, storage_of
from nd.optimizer.fused import Fused
from nd.optimizer.multipliers import Index
from nd.sparse import RowSparseNDArray
from opreg.core.dtypes import widened
from opreg.core.interrupts import uninterrupted
from opreg.rules.recipes import Recipe


class Layerwise(Fused):
    """LARS, which goes by a weight's name, and by the rate of its last step."""

    _decayed = ("_weight",)
    _progress = (*Fused._progress, "_last_rates")

    @functools.cached_property
    def _last_rates(self) -> dict[Index, float]:
        return {}

    def _step(self, index: Index, weight: Any, grad: Any, state: Any, *master: NDArray) -> None:
        with uninterrupted:
            super()._step(index, weight, grad, state, *master)
            self._last_rates[index] = self.learning_rate

    def _recipe_for(self, index: Index, lr: float, weight: NDArray, grad: NDArray) -> Recipe:
        rate, scheduler = self.learning_rate, self.lr_scheduler
        resumed = scheduler and self._index_update_count[index] > 1
        last = self._last_rates.get(index, scheduler(self.num_update - 1) if resumed else rate)
        adapts = not self.idx2name.get(index, str(index)).endswith(("gamma", "beta", "bias"))
        whole = _norm_of(weight) if adapts and storage_of(grad).spec.stype != "default" else None
        own = {"adapts": adapts, "weight_norm": whole, "change": rate / last if last else 1.0}
        return self._recipe(lr, self._get_wd(index), weight, **own)


class LargeBatches(Fused):
    """LBSGD, whose lazy step moves every row that any of its summed gradients has listed."""

    _progress = (*Fused._progress, "_summed_rows")
    batch_scale: int
    warmup_strategy: str

    @functools.cached_property
    def _summed_rows(self) -> dict[Index, NDArray | None]:
        """The ids that are listed since each weight's last step, or None after a dense gradient."""
        return {}

    def _step(self, index: Index, weight: Any, grad: Any, state: Any, *master: NDArray) -> None:
        if self.batch_scale > 1 and isinstance(grad, RowSparseNDArray):
            grad = self._with_summed_rows(index, grad)
        with uninterrupted:
            super()._step(index, weight, grad, state, *master)
            if self._recipe(self.lr, self.wd).keywords(self._index_update_count[index])["due"]:
                self._summed_rows.pop(index, None)
            else:
                sparse = isinstance(grad, RowSparseNDArray)
                self._summed_rows[index] = grad.indices if sparse else None

    def _with_summed_rows(self, index: Index, grad: RowSparseNDArray) -> NDArray:
        if index not in self._summed_rows:
            # States from before these ids were saved may hold a sum for any row.
            count = self._index_update_count.get(index, self.begin_num_update)
            fresh = count == self.begin_num_update
            whole = fresh or self._recipe(self.lr, self.wd).keywords(count)["due"]
            return grad if whole else grad.tostype("default")
        if (earlier := self._summed_rows[index]) is None:
            return grad.tostype("default")
        ids = op.concat(earlier.as_in_context(grad.context), grad.indices, dim=0)
        padded: NDArray = op._sparse_retain(grad, ids)
        return padded

    def _recipe_for(self, index: Index, lr: float, weight: NDArray, grad: NDArray) -> Recipe:
        lazy_norm = self.warmup_strategy == "lars" and isinstance(grad, RowSparseNDArray)
        whole = _norm_of(weight) if lazy_norm else None
        return self._recipe(lr, self._get_wd(index), weight, weight_norm=whole)


def _norm_of(weight: NDArray) -> NDArray:
    """In 16 bits a large table's norm would overflow."""
    wide = weight.detach().astype(widened(storage_of(weight).spec.dtype), copy=False)
    norm: NDArray = wide.norm()
    return norm


class Noisy(Fused):
    """SGLD, whose rule reads fresh noise where another reads its state."""

    def _step(self, index: Index, weight: Any, grad: Any, state: Any, *master: NDArray) -> None:
        spec = storage_of(weight).spec
        noise = op.random_normal(shape=spec.shape, dtype=widened(spec.dtype), ctx=spec.ctx)
        super()._step(index, weight, grad, noise, *master)


BASES = {"LARS": Layerwise, "LBSGD": LargeBatches, "SGLD": Noisy}
