"""How tensors lie in memory, which every step has to know of every parameter and gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nd.torch_bridge.memory import TableTensor
from nd.update.front import IRREGULAR

# Compares a list of tensors with an earlier one in a single native call, and holds neither. It is
# not public, so everything works without it, more slowly.
_Guards = getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), "TensorGuards", None)


def layout_of(tensor: Any) -> Any:
    """All that a step rests on, but for the address."""
    if tensor is None:
        return None
    if tensor.layout is not torch.strided or tensor.is_neg() or tensor.is_conj():
        return IRREGULAR
    return type(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.get_device()


def gradient_layout_of(tensor: Any) -> Any:
    return IRREGULAR if isinstance(tensor, TableTensor) else layout_of(tensor)


class Layouts:
    """Gives a GradientInfo's layouts for lists of one length, quickly while they stay the same."""

    def __init__(self, describe: Callable[[Any], Any]) -> None:
        self._describe = describe
        self._layouts: list[Any] = []
        self._guards: Any = None
        self.regular = False
        """Whether all of the last list were there, and dense."""

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        if self._guards is None or not self._guards.check(*tensors):
            self._layouts, self._guards = list(map(self._describe, tensors)), None
            self.regular = all(self._layouts)
            if _Guards and tensors and self.regular:
                self._guards = _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return self._layouts
