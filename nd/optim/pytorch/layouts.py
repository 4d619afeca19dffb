"""How tensors lie in memory, which every step has to know of every parameter and gradient."""

from collections.abc import Sequence
from typing import Any

import torch

from nd.optim.front import IRREGULAR

# Compares a list of tensors with an earlier one in a single native call, and holds neither. It is
# not public, so everything works without it, more slowly.
_Guards = getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), "TensorGuards", None)


def _layout(tensor: Any) -> Any:
    if tensor is None:
        return None
    if tensor.layout is not torch.strided or tensor.is_neg():
        return IRREGULAR
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.get_device()


class Layouts:
    """Gives a Survey's layouts for lists of one length, quickly while they stay the same."""

    def __init__(self) -> None:
        self._layouts: list[Any] = []
        self._guards: Any = None
        self.regular = False
        """Whether all of the last list were there, and dense."""

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        if self._guards is None or not self._guards.check(*tensors):
            self._layouts, self._guards = list(map(_layout, tensors)), None
            self.regular = all(self._layouts)
            if _Guards and tensors and self.regular:
                self._guards = _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return self._layouts
