"""Gives compute functions the plain, separate operands that they expect, whatever came in.

Strided, unaligned, byte-swapped, overlapping and unexpectedly sparse operands go through
temporaries, as do the add and null requests. All other calls go direct.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from opreg.core.errors import OpregValueError
from opreg.device.memory import overlaps_itself
from opreg.kernel.program import run_each
from opreg.runtime.compute import Step
from opreg.storage import Dense, Spec, Storage, accumulate, assign, empty, shares_memory
from opreg.storage.overlap import are_apart
from opreg.storage.placeholder import Placeholder

if TYPE_CHECKING:
    from opreg.runtime.dispatch import Plan

REQUESTS = ("write", "add", "null")


def is_direct(plan: Plan, inputs: Sequence[Storage], outputs: Sequence[Storage]) -> bool:
    """A quick test that passes the usual call: every operand in plain memory of its own."""
    if len(outputs) != len(plan.outputs) or plan.densified:
        return False
    owners = {storage.owner for storage in inputs}
    expected = len(inputs)
    for storage, spec in zip(outputs, plan.outputs):  # noqa: B905 - strict costs time
        if storage.spec is not spec:
            return False
        owners.add(storage.owner)
        expected += 1
    replaced = set(plan.mutated)
    for storage, safe in zip(outputs, plan.runner.in_place):  # noqa: B905
        if safe and storage is inputs[safe[0]]:
            expected -= 1
            replaced.add(safe[0])
    if len(owners) == expected and None not in owners:
        return True
    written = [*outputs, *[inputs[at] for at in plan.mutated]]
    read = [storage for at, storage in enumerate(inputs) if at not in replaced]
    usable = all(map(_is_plain, read)) and all(map(_is_plain_and_writable, written))
    return usable and are_apart(written, read)


def staged(
    plan: Plan,
    inputs: Sequence[Storage],
    outputs: Sequence[Storage],
    request: str,
    rounds_of: Callable[[Sequence[Storage], Sequence[Storage]], Sequence[Step]],
    *,
    early: bool,
    scratch: Callable[[int, Spec], Storage] = lambda place, spec: empty(spec),
) -> Sequence[Step]:
    """The rounds of any call. Its result is that of reading every input before writing anything.

    rounds_of prepares it on plain operands: at once if early, and otherwise, in one round, only
    when those have their values. scratch makes the temporary for an operand, by its place.
    """
    declared = plan.call.declared
    written = [(declared[at].name, inputs[at]) for at in plan.mutated]
    _check_writable(written)
    _check_writable([("out", storage) for storage in outputs])
    states = [storage for _, storage in written]

    sources = list(inputs)
    for at, (item, storage) in enumerate(zip(declared, inputs, strict=True)):
        clobbered = not item.mutated and any(shares_memory(storage, state) for state in states)
        if not item.shape_only and (at in plan.densified or clobbered or not _is_plain(storage)):
            sources[at] = scratch(at, plan.call.inputs[at])

    targets = list(outputs)
    for index, (storage, spec) in enumerate(zip(outputs, plan.outputs, strict=True)):
        safe = plan.runner.in_place[index] if index < len(plan.runner.in_place) else ()
        clashing = [
            at
            for at, source in enumerate(sources)
            if not declared[at].shape_only and shares_memory(storage, source)
        ]
        twins = [at for at in clashing if at in safe and _same_elements(storage, sources[at])]
        usable = request == "write" and storage.spec is spec and _is_plain(storage)
        if (
            not usable
            or clashing != twins
            or any(shares_memory(storage, state) for state in states)
        ):
            targets[index] = scratch(len(inputs) + index, spec)
        elif twins:
            targets[index] = sources[twins[0]]

    copied = [at for at, storage in enumerate(inputs) if sources[at] is not storage]
    apart = [(o, t) for o, t in zip(outputs, targets, strict=True) if not _same_elements(o, t)]
    if not copied and not apart:
        return rounds_of(sources, targets)

    def fetch() -> None:
        for at in copied:
            assign(sources[at], inputs[at])

    def deliver() -> None:
        for at in copied:
            if declared[at].mutated:
                assign(inputs[at], sources[at])
        for output, target in apart:
            if request == "write":
                assign(output, target, take_over=True)
            elif request == "add":
                accumulate(output, target)

    *first, last = (
        rounds_of(sources, targets) if early else [lambda: rounds_of(sources, targets)[0]()]
    )
    # These are not Steps, so that no other call comes between a copy and its use.
    whole = [*([fetch, each] for each in first), [fetch, last, deliver]]
    return [functools.partial(run_each, steps) for steps in whole]


def _check_writable(written: Sequence[tuple[str, Storage]]) -> None:
    for name, storage in written:
        if isinstance(storage, Dense) and storage.owner is None:
            if not _is_writable(storage):
                raise OpregValueError(f"{name} is read-only")
            if overlaps_itself(storage.array):
                raise OpregValueError(f"{name} cannot be written: its elements overlap each other")
    owners = {storage.owner for _, storage in written}
    if None in owners or len(owners) < len(written):
        for (name, storage), (other_name, other) in itertools.combinations(written, 2):
            if shares_memory(storage, other):
                raise OpregValueError(f"{name} and {other_name} overlap, and both are written")


def _is_plain(storage: Storage) -> bool:
    return not isinstance(storage, Dense) or storage.plain


def _is_writable(storage: Storage) -> bool:
    if storage.owner or not isinstance(storage, Dense) or isinstance(storage, Placeholder):
        return True
    return getattr(storage.array.flags, "writeable", True)


def _is_plain_and_writable(storage: Storage) -> bool:
    return _is_plain(storage) and _is_writable(storage)


def _same_elements(first: Storage, second: Storage) -> bool:
    if isinstance(first, Dense) and isinstance(second, Dense) and first.plain and second.plain:
        return first.address == second.address and first.spec is second.spec
    return first is second
