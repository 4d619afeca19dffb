"""Keeps the last kernel that wrote an array, for when the very same call comes back.

A training loop updates each weight from the same arrays at every step, and for a small weight the
checks cost more than the kernel. They hold for as long as the storages are the same ones.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

from nd.runtime.calls import CONSTANTS, REALS
from opreg.core.errors import OpregError
from opreg.core.record import Op
from opreg.device.memory import Memory
from opreg.kernel.program import Launch
from opreg.runtime.dispatch import Plan

serial_of = operator.attrgetter("_storage.serial")
"""Raises AttributeError for all but dense NDArrays."""


@dataclasses.dataclass(slots=True)
class Repeat:
    """A checked launch. It knows its arrays by serial number, and keeps none of them alive."""

    op: Op
    serials: list[int]
    keywords: dict[str, Any]
    scalars: Any
    step: Any
    written: list[Memory]
    indexes: Sequence[Any]
    """The launch reads these too, and no caller holds them."""

    def adapt(self, name: str, value: Any) -> bool:
        """Takes a new value for a keyword, if that changes only a run-time number."""
        op = self.op
        if type(value) not in REALS or type(self.keywords.get(name)) not in REALS or op.check:
            return False
        try:
            self.scalars[op.runtime_params.index(name)] = op.params_by_name[name].parser(value)
        except (OpregError, KeyError, ValueError):  # The full path says what is wrong.
            return False
        self.keywords[name] = value
        return True


def repeat_of(
    plan: Plan, launch: Launch, args: Sequence[Any], keywords: dict[str, Any], out: Any
) -> Repeat | None:
    """What can run a call again. That needs dense arrays by position, and constants by keyword."""
    if plan.warning or not CONSTANTS.issuperset(map(type, keywords.values())):
        return None
    try:
        _, *serials = map(serial_of, (out, *args))
    except AttributeError:
        return None
    launch.scalars = launch.scalars[:]  # Its own, for adapt() to write.
    step = launch.executable.backend != "numpy" and launch.executable.batch([launch], {}).run
    written = [out._storage.memory]
    for at in plan.mutated:
        written.append(args[at]._storage.memory)
    op = plan.call.op
    return step and Repeat(  # type: ignore[return-value]
        op, serials, keywords, launch.scalars, step, written, launch.indexes
    )
