"""A drop-in for torch.optim: `from nd.optim import pytorch as optim`."""

from collections.abc import Mapping
from typing import Any

from nd.optim.rules import class_from_rule as _class_from_rule
from operators.recipes import pytorch as _recipes
from opreg.core.packages import import_extra as _import_extra

# Before the modules that need PyTorch, so that its absence is explained.
_torch = _import_extra("torch", "torch")

from nd.optim.pytorch.adapter import Optimizer  # noqa: E402

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "Optimizer",
    "RMSprop",
    "RowWiseAdagrad",
    "SignSGD",
    "Signum",
    "SparseAdam",
    "from_rule",
    "lr_scheduler",
]

lr_scheduler = _torch.optim.lr_scheduler
"""PyTorch's own, so that `optim.lr_scheduler.StepLR` still reads as it did."""


class Adadelta(Optimizer, method=_recipes.adadelta): ...


class Adagrad(Optimizer, method=_recipes.adagrad): ...


class Adam(Optimizer, method=_recipes.adam): ...


class AdamW(Adam, method=_recipes.adamw): ...


class Lion(Optimizer, method=_recipes.lion): ...


class RMSprop(Optimizer, method=_recipes.rmsprop): ...


class RowWiseAdagrad(Optimizer, method=_recipes.rowwise_adagrad): ...


class SGD(Optimizer, method=_recipes.sgd):
    def _exported(self, param: Any, state: dict[str, Any]) -> dict[str, Any]:
        state = super()._exported(param, state)
        # PyTorch's Nesterov step cannot add a dense buffer to a sparse gradient.
        if param in self._engine.sparse and "momentum_buffer" in state:
            state["momentum_buffer"] = state["momentum_buffer"].to_sparse(1)
        return state


class SignSGD(Optimizer, method=_recipes.signsgd): ...


class Signum(Optimizer, method=_recipes.signum): ...


class SparseAdam(Optimizer, method=_recipes.sparse_adam):
    def _exported(self, param: Any, state: dict[str, Any]) -> dict[str, Any]:
        return {name: int(value) if name == "step" else value for name, value in state.items()}


def from_rule(
    rule: Any, *, name: str | None = None, states: Mapping[str, float] | None = None
) -> type[Optimizer]:
    """Like nd.optim.from_rule, but the class is a torch.optim.Optimizer."""
    return _class_from_rule(Optimizer, rule, name, states)
