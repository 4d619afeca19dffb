"""Stands, in a prepared call, for an array that the caller passes at each run."""

from typing import Any

from opreg.device.memory import Memory
from opreg.storage.base import Dense
from opreg.storage.borrowed import borrowed


class Placeholder(Dense):
    """It has the spec and the address of plain storage, and does not keep that storage alive.

    Many training loops free their gradients after each step, and holding on to the old ones would
    double their memory.
    """

    __slots__ = ()

    def __init__(self, model: Dense, *, moves: bool) -> None:
        """One that moves has no address until it is fed, and is then kept apart from all else."""
        self.spec, self.plain, self.memory = model.spec, True, model.memory
        self.address, self.owner = (0, Memory()) if moves else (model.address, model.owner)

    @property
    def array(self) -> Any:
        return borrowed(self.address, self.spec).array
