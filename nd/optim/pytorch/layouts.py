"""How tensors lie in memory, which every step has to know of every parameter and gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nd.tables.pytorch.gradient import TableGradient
from nd.tables.pytorch.watched import Watched
from nd.torch_bridge import private
from nd.update.front import IRREGULAR


def layout_of(tensor: Any) -> Any:
    """All that a step rests on, but for the address."""
    if tensor is None:
        return None
    if tensor.layout is not torch.strided or tensor.is_neg() or tensor.is_conj():
        return IRREGULAR
    return type(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.get_device()


def gradient_layout_of(tensor: Any) -> Any:
    return IRREGULAR if type(tensor) in (TableGradient, Watched) else layout_of(tensor)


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
            if private.TensorGuards and tensors and self.regular:
                self._guards = private.TensorGuards(
                    *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
                )
        return self._layouts
