"""A keyed table behind a Parameter, which grows in place."""

import functools
import weakref
from typing import Any, Self

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nd.tables.keyed.core import KeyedTable
from nd.tables.pytorch.gradient import Pending, TableGradient
from nd.tables.pytorch.watched import TensorTable, Watched, layout_of
from nd.torch_bridge.memory import tensor_over
from nd.update.method import HasMethod
from opreg.core.errors import OpregValueError
from opreg.storage import Dense, RowSlices, RowSparse
from opreg.storage.id_map import Ids


class KeyedTensorTable(KeyedTable, TensorTable):
    def array_over(self, dense: Dense) -> Watched:
        with torch.inference_mode(False):
            return Watched.of(self, tensor_over(dense))

    def rebind(self) -> None:
        param, tensor = self.param, tensor_over(self.weight)
        with torch.inference_mode(False), torch.no_grad():
            gradient, param.grad = _lengthened(param.grad, tensor), None
            with torch._C._DisableTorchDispatch():
                # Only another dtype makes autograd forget the shape that it expects of a gradient.
                other = torch.float64 if param.dtype != torch.float64 else torch.float32
                param.data = torch.empty(0, dtype=other, device=param.device)
                param.data = tensor
            param.grad, self._layout = gradient, layout_of(param)
        self.bound_to(param)
        _follow_other_optimizers()

    def check_rows_match(self, other: TensorTable) -> None:
        if other is self or self.limit is not None or not isinstance(other, KeyedTensorTable):
            return
        if not np.array_equal(self.rows.ids, other.rows.ids):
            raise OpregValueError(
                "the rows of these keyed tables belong to different ids, so they cannot be "
                "combined; to copy one, use load_state_dict()"
            )

    def bound_to(self, weight: Watched) -> Self:
        if weight is not self.param or layout_of(weight) != self._layout:
            raise OpregValueError(
                "the weight of a keyed table, or of one in files, cannot be given other memory; "
                "copy_() into it"
            )
        super().bound_to(weight)
        return self


def _lengthened(gradient: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor | None:
    if gradient is None:
        return None
    shape = tuple(like.shape)
    if isinstance(gradient, TableGradient):
        if isinstance(slices := gradient._slices(), RowSlices | RowSparse):
            summed = slices.summed() if isinstance(slices, RowSlices) else slices
            part = RowSparse(summed.values, summed.rows, shape)
            return TableGradient.of(Pending([part], gradient._pending.sparse, like))
        gradient = gradient._plain()
    if gradient.is_sparse:
        return gradient.clone().sparse_resize_(shape, 1, 1)
    return torch.nn.functional.pad(gradient, (0, 0, 0, shape[0] - len(gradient)))


_Seen = dict[KeyedTensorTable, tuple[dict[str, Any], Ids]]
_seen: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Seen] = weakref.WeakKeyDictionary()
"""For an optimizer of another library: its states for each table, and whose rows they were."""


@functools.cache
def _follow_other_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for group in () if isinstance(optimizer, HasMethod) else optimizer.param_groups:
        for param in group["params"]:
            table = param._table if isinstance(param, Watched) else None
            if isinstance(table, KeyedTensorTable) and table.limit is None:
                _renew_states(optimizer, group, table)
                table.stepped(None)


def _renew_states(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], table: KeyedTensorTable
) -> None:
    """Lengthens the states that have a row for each of the weight's, and resets new ids' rows."""
    state, ids, seen = optimizer.state[table.param], table.rows.ids, _seen.setdefault(optimizer, {})
    known, before = seen.get(table, (None, ids))
    before = before[: len(ids)] if known is state else ids
    seen[table], (size, width) = (state, ids.copy()), table.weight.spec.shape
    fresh = torch.arange(size) >= len(before)
    fresh[: len(before)] = torch.from_numpy(before != ids[: len(before)])
    fresh[table.reused.sorted()] = True  # States that were loaded come with no ids to compare.
    # Of PyTorch's states, only Adagrad's and Rprop's do not start at zero.
    initials = {"sum": group.get("initial_accumulator_value", 0), "step_size": group.get("lr", 0)}
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and value.dim() == 2 and value.shape[1] in (1, width):
            initial = float(initials.get(name, 0))
            longer = (0, 0, 0, size - len(value))
            state[name] = torch.nn.functional.pad(value.to_dense(), longer, value=initial)
            state[name][fresh] = initial
