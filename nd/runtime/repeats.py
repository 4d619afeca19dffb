"""Keeps the prepared call that last wrote an array, for when that call comes back.

A training loop updates each weight from the same states at every step, and for a small weight the
checks cost more than the kernel. They hold for as long as what is written is the same storage.
"""

import collections
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from nd.arrays.handle import Handle
from nd.runtime.calls import is_constant
from opreg.core.params import Params
from opreg.runtime.dispatch import Plan
from opreg.runtime.numbers import Numbers
from opreg.runtime.prepared import Prepared, Work
from opreg.storage import Dense, Storage
from opreg.storage.placeholder import Placeholder

serial_of = operator.attrgetter("_storage.serial")
"""Raises AttributeError for all but dense NDArrays."""


class Repeat:
    """A prepared call that can run again without its checks.

    It knows arrays by serial number, so it keeps none alive but the one that holds it.
    """

    def __init__(
        self,
        plan: Plan,
        params: Params,
        args: Sequence[Handle],
        keywords: Mapping[str, Any],
        outs: Sequence[Handle],
    ) -> None:
        self.op, self.numbers = plan.call.op, Numbers(plan.call.op, keywords, params)
        self.keywords = self.numbers.keywords
        self._outs = [*map(serial_of, outs)]
        self.out = outs[0]._storage if len(outs) == 1 else None
        inputs, outputs = [each._storage for each in args], [each._storage for each in outs]
        targets = set(outputs)
        uses = collections.Counter[Any]([*inputs, *plan.written(inputs, outputs)])
        stand_ins = {
            each: Placeholder(each, moves=count == 1 and each not in targets)
            for each, count in uses.items()
        }
        moving = [each for each in inputs if uses[each] == 1]
        slots: dict[Storage, int] = {stand_ins[each]: at for at, each in enumerate(moving)}
        self._expected = [each.spec if uses[each] == 1 else each.serial for each in inputs]
        """For each argument: the serial that it must have or, if it may be another, the spec."""
        sources, results = ([stand_ins[each] for each in own] for own in (inputs, outputs))
        self._prepared = Prepared([Work(plan, self.numbers.params, sources, results)], slots)
        self.serials: list[int] = []
        """The serial numbers of the arrays that `run` now works on."""
        self.run = self._prepared.run

    def ran(self, args: Sequence[Any], keywords: Mapping[str, Any], outs: Sequence[Any]) -> bool:
        """Runs the call if it is this one, but for numbers and for arrays that are only read."""
        try:
            serials = [each._storage.serial for each in args]  # For many, map() is slower.
            alike = [each._storage.serial for each in outs] == self._outs
        except AttributeError:
            return False
        if not (alike and self.numbers.update(keywords)):
            return False
        if serials == self.serials:
            self.run()
            return True
        if len(args) != len(self._expected):
            return False
        addresses = []
        for array, expected in zip(args, self._expected):  # noqa: B905 - strict costs time
            storage = array._storage
            if storage.spec is expected and storage.plain:
                addresses.append(storage.address)
            elif storage.serial != expected:
                return False
        self.serials = []
        step = self._prepared.feed(addresses)
        if step is self.run:  # Otherwise it reads copies, which are for this run alone.
            self.serials = serials
        step()
        return True


def note_call(
    plan: Plan,
    params: Params,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    outs: Sequence[Handle],
) -> None:
    """Prepares a call once it has come twice. That needs plain arrays, given by position."""
    first = outs[0]
    if len(args) != len(plan.call.inputs):
        return
    try:
        seen = (plan, *[serial_of(args[at]) for at in plan.mutated])
    except AttributeError:
        return
    if seen != first._seen:
        first._seen = seen
        return
    first._seen, storages = None, [getattr(each, "_storage", None) for each in (*args, *outs)]
    if all(type(s) is Dense and s.plain for s in storages) and all(
        map(is_constant, keywords.values())
    ):
        first._repeat = Repeat(plan, params, args, keywords, outs)
