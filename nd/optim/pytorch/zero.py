"""ZeroRedundancyOptimizer deals whole parameters to one optimizer in each process."""

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from nd.torch_bridge.dtensor import Ranks
from nd.update.parameters import Groups
from nd.update.states import State


class Zero:
    """The other ranks of a ZeroRedundancyOptimizer, whose parameters the global sums must span."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._empty, self._state = torch.empty(0, 1, device=ranks.device), State()
        self._empty.grad = torch.empty_like(self._empty)

    @contextlib.contextmanager
    def joined(self, groups: Groups, states: MutableMapping[Any, Any]) -> Iterator[Groups]:
        """Adds an empty parameter, so that a rank with no gradient still takes part in the sums."""
        states[self._empty] = self._state
        try:
            yield [*groups, {**groups[0], "params": [self._empty], "param_names": ()}]
        finally:
            del states[self._empty]
