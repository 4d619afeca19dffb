"""A drop-in for torch.optim: `from nd.optim import pytorch as optim`.

It has every public name and submodule of torch.optim. What has no fused form is PyTorch's own.
"""

import importlib as _importlib
import pkgutil as _pkgutil
import sys as _sys
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from nd.optim import classes as _classes
from opreg.core.packages import import_extra as _import_extra

# Before the modules that need PyTorch, so that its absence is explained.
_theirs = _import_extra("torch", "torch").optim

from nd.optim.pytorch._declared import DECLARED as _DECLARED  # noqa: E402
from nd.optim.pytorch.adapter import FusedOptimizer as _Fused  # noqa: E402

_PUBLIC = {name: getattr(_theirs, name) for name in _theirs.__all__}
globals().update(_PUBLIC | _DECLARED)

__all__ = ["from_rule"]
__all__ += _PUBLIC | _DECLARED

if TYPE_CHECKING:
    from torch.optim import Optimizer

    def __getattr__(name: str) -> Any: ...


def from_rule(
    rule: Any, *, name: str | None = None, states: Mapping[str, float | str] | None = None
) -> "type[Optimizer]":
    """Makes a subclass of `torch.optim.Optimizer` of an update rule.

    Args:
        rule, name, states: As for `nd.optim.from_rule`.

    Example:
        >>> @mx.update_op
        ... def squashed(weight: mx.Tensor, grad: mx.Tensor, *, lr: mx.Rate):
        ...     return weight - lr * mx.kernel.tanh(grad)
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = mx.torch_optim.from_rule(squashed)(model.parameters(), lr=0.1)
        >>> model(torch.ones(4)).backward()
        >>> optimizer.step()
    """
    return _classes.class_from_rule(_Fused, rule, name, states)


def _submodule(name: str) -> ModuleType:
    """PyTorch's, or a copy of it in which our class stands for the one that it defines."""
    theirs = _importlib.import_module(f"torch.optim.{name}")
    replaced = _DECLARED.keys() & vars(theirs)
    if not replaced or name in _PUBLIC:
        return theirs
    module = ModuleType(f"{__name__}.{name}", theirs.__doc__)
    vars(module).update(vars(theirs) | {each: _DECLARED[each] for each in replaced})
    return module


_sys.modules.update(
    (f"{__name__}.{name}", _submodule(name))
    for _, name, _ in _pkgutil.iter_modules(_theirs.__path__)
    if not name.startswith("_")
)
