"""A drop-in for torch.optim: `from nd.optim import pytorch as optim`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nd.optim import classes as _classes
from opreg.core.packages import import_extra as _import_extra

# Before the modules that need PyTorch, so that its absence is explained.
_torch = _import_extra("torch", "torch")

from nd.optim.pytorch.adapter import Optimizer  # noqa: E402

_DECLARED = _classes.declared_classes(Optimizer, __name__)
globals().update(_DECLARED)

__all__ = ["Optimizer", "from_rule", "lr_scheduler"]
__all__ += _DECLARED

lr_scheduler = _torch.optim.lr_scheduler
"""PyTorch's own, so that `optim.lr_scheduler.StepLR` still reads as it did."""

if TYPE_CHECKING:

    def __getattr__(name: str) -> type[Optimizer]: ...


def from_rule(
    rule: Any, *, name: str | None = None, states: Mapping[str, float | str] | None = None
) -> type[Optimizer]:
    """Like nd.optim.from_rule, but the class is a torch.optim.Optimizer."""
    return _classes.class_from_rule(Optimizer, rule, name, states)
