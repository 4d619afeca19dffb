"""One version counter for all the states that an optimizer makes.

Touching a tensor costs a step as much as updating a few hundred numbers does. With one counter, a
single write tells autograd of the step, and a single read tells the step of users' edits.
"""

from collections.abc import Sequence

import torch
from torch.autograd.graph import increment_version


class Versions:
    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._root, self._own = torch.empty(0, device="cpu"), 0

    def joined(self, new: torch.Tensor) -> torch.Tensor:
        """The tensor under the common counter. It keeps a storage of its own."""
        if new.is_inference():
            return new
        with torch.inference_mode(False):
            state = self._root.detach()
            state.data = new
        return state

    def bump(self, others: Sequence[torch.Tensor] = ()) -> None:
        increment_version([self._root, *others])
        self._own += 1

    @property
    def edits(self) -> int:
        """How often anything else has written to a state in place, resized or transposed it."""
        return self._root._version - self._own

    def shared_by(self, tensors: Sequence[torch.Tensor]) -> list[bool]:
        """Which of these have the common counter."""
        before = [each.is_inference() or each._version for each in tensors]
        self.bump()
        after = (each.is_inference() or each._version for each in tensors)
        return [old != new for old, new in zip(before, after, strict=True)]
