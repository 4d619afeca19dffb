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
    """Makes an optimizer class of an update rule.

    The rule's parameters become the optimizer's options, beside those that every optimizer has. One
    that is annotated `StepCount` is given the step's number instead.

    Args:
        rule: A rule that `update_op` has returned, or the name of such an op.
        name: The name of the class, by default that of the op.
        states: The first value of each state that does not start at zero: a number, or "weight". An
            optional state is there if this names it, or with the option `with_NAME=True`.

    Example:
        >>> @mx.update_op
        ... def summed(weight: mx.Tensor, grad: mx.Tensor, total: mx.State, *, lr: mx.Rate = 0.1):
        ...     total += grad * grad
        ...     return weight - lr * grad / mx.kernel.sqrt(total)
        >>> Summed = nd.optim.from_rule(summed, states={"total": 9})
        >>> weight = nd.zeros(1)
        >>> weight.grad = nd.array([4])
        >>> Summed([weight], lr=1).step()
        >>> weight
        [-0.8]
        <NDArray 1 float32 @cpu(0)>
    """
    return _classes.class_from_rule(Optimizer, rule, name, states)
