"""Optimizers with parameter groups, with PyTorch's names, defaults and numbers.

The same classes for PyTorch's own tensors are in nd.optim.pytorch.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nd.optim import classes as _classes
from nd.optim.optimizer import Optimizer
from operators.schedules.policies import Schedule

_DECLARED = _classes.declared_classes(Optimizer, __name__)
globals().update(_DECLARED)

__all__ = ["Optimizer", "Schedule", "from_rule"]
__all__ += _DECLARED

if TYPE_CHECKING:

    def __getattr__(name: str) -> type[Optimizer]: ...


def from_rule(
    rule: Any, *, name: str | None = None, states: Mapping[str, float | str] | None = None
) -> type[Optimizer]:
    """The optimizer class for an update_op rule(weight, grad, *states), or for such an op's name.

    The rule's parameters are its options, except that one annotated StepCount is given the step's
    number. `states` has the initial values of those states that do not start at zero: a number, or
    "weight". An optional state is there if `states` names it, or with the option `with_NAME=True`.
    """
    return _classes.class_from_rule(Optimizer, rule, name, states)
