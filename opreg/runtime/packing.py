"""Packs steps into as few native calls as keep their order of reads and writes."""

import itertools
import typing
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import starmap

from opreg.kernel.program import Batch, Launch
from opreg.runtime.compute import Step, Steps
from opreg.storage import Dense
from opreg.storage.overlap import Footprint, are_apart, extent


def flattened(step: Step) -> list[Step]:
    return [*itertools.chain(*map(flattened, step))] if isinstance(step, Steps) else [step]


def interleaved(calls: Sequence[Step]) -> Steps:
    """The first step of each call, then the second of each, and so on, which packs best.

    Calls that cannot be seen into come last.
    """
    open_ = [flattened(call) for call in calls if isinstance(call, Launch | Steps)]
    stages = itertools.chain.from_iterable(itertools.zip_longest(*open_))
    closed = (call for call in calls if not isinstance(call, Launch | Steps))
    return Steps([*(step for step in stages if step is not None), *closed])


def packed(steps: Iterable[Step], moving: Container[Dense]) -> Iterator[Batch | Step]:
    """Consecutive launches make one batch, for as long as none touches what another writes."""
    for batch, group in itertools.groupby(steps, _batch_of):
        if batch is None:
            yield from group
        else:
            launches = typing.cast(list[Launch], list(group))
            yield from (batch(part, moving) for part in _independent(launches))


def _batch_of(step: Step) -> type[Batch] | None:
    return step.executable.batch if isinstance(step, Launch) else None


def _independent(launches: list[Launch]) -> Iterator[list[Launch]]:
    accesses = list(map(_accesses, launches))
    if are_apart(*([each for own in kind for each in own] for kind in zip(*accesses, strict=True))):
        yield launches
        return
    start, written, used = 0, Footprint(), Footprint()
    for at, (writes, reads) in enumerate(accesses):
        outputs, inputs = list(map(extent, writes)), list(map(extent, reads))
        if any(starmap(used.touches, outputs)) or any(starmap(written.touches, inputs)):
            yield launches[start:at]
            start, written, used = at, Footprint(), Footprint()
        for span in outputs:
            written.add(*span)
        for span in outputs + inputs:
            used.add(*span)
    yield launches[start:]


def _accesses(launch: Launch) -> tuple[set[Dense], set[Dense]]:
    """The operands that it writes, and those that it only reads."""
    written = set(map(launch.operands.__getitem__, launch.executable.kernel.written))
    return written, set(launch.operands) - written
