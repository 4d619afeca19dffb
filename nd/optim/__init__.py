"""Optimizers with parameter groups, with PyTorch's names, defaults and numbers.

The same classes for PyTorch's own tensors are in nd.optim.pytorch.
"""

from collections.abc import Mapping
from typing import Any

from nd.optim.optimizer import Optimizer
from nd.optim.rules import class_from_rule as _class_from_rule
from operators.recipes import pytorch as _recipes
from operators.schedules.policies import Schedule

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
    "Schedule",
    "SignSGD",
    "Signum",
    "SparseAdam",
    "from_rule",
]


class Adadelta(Optimizer, method=_recipes.adadelta): ...


class Adagrad(Optimizer, method=_recipes.adagrad): ...


class Adam(Optimizer, method=_recipes.adam): ...


class AdamW(Adam, method=_recipes.adamw): ...


class Lion(Optimizer, method=_recipes.lion): ...


class RMSprop(Optimizer, method=_recipes.rmsprop): ...


class RowWiseAdagrad(Optimizer, method=_recipes.rowwise_adagrad): ...


class SGD(Optimizer, method=_recipes.sgd): ...


class SignSGD(Optimizer, method=_recipes.signsgd): ...


class Signum(Optimizer, method=_recipes.signum): ...


class SparseAdam(Optimizer, method=_recipes.sparse_adam): ...


def from_rule(
    rule: Any, *, name: str | None = None, states: Mapping[str, float] | None = None
) -> type[Optimizer]:
    """The optimizer class for an update_op rule(weight, grad, *states), or for such an op's name.

    The rule's parameters are its options, except that one annotated StepCount is given the step's
    number. `states` has the initial values of those states that do not start at zero.
    """
    return _class_from_rule(Optimizer, rule, name, states)
