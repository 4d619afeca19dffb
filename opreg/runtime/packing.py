"""Packs steps into as few native calls as keep their order of reads and writes."""

import collections
import functools
import itertools
import typing
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import starmap

from opreg.kernel.backends import run_together
from opreg.kernel.program import Batch, Launch
from opreg.runtime.compute import Step, Steps
from opreg.runtime.totals import Pause, Peers
from opreg.storage import Dense
from opreg.storage.overlap import Footprint, are_apart, extent

_Phases: typing.TypeAlias = list[tuple[Step, Pause | None]]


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


def together(calls: Sequence[Step]) -> list[Step]:
    """As interleaved and packed, for calls that run once and touch nothing of each other's."""
    open_ = [flattened(call) for call in calls if isinstance(call, Launch | Steps)]
    stages = (list(filter(None, stage)) for stage in itertools.zip_longest(*open_))
    closed = (call for call in calls if not isinstance(call, Launch | Steps))
    return [*(functools.partial(run_together, stage) for stage in stages), *closed]


def in_rounds(calls: Sequence[tuple[Sequence[Step], Mapping[int, Pause]]]) -> list[Steps]:
    """The rounds of a joint step, from each call's steps and the pauses that follow some of them.

    A step that no pause follows ends a round. Calls pause together, so one exchange serves them
    all, and every process makes the same exchanges whatever the sizes of its shards.
    """
    split = [list(_rounds_of(steps, pauses)) for steps, pauses in calls]
    return [_in_phases(own) for own in zip(*split, strict=True)]


def _rounds_of(steps: Sequence[Step], pauses: Mapping[int, Pause]) -> Iterator[_Phases]:
    phases: _Phases = []
    for at, step in enumerate(steps):
        phases.append((step, pauses.get(at)))
        if at not in pauses:
            yield phases
            phases = []


def _in_phases(calls: Sequence[_Phases]) -> Steps:
    steps = Steps()
    for phase in itertools.zip_longest(*calls):
        present = [each for each in phase if each]
        pooled = collections.defaultdict[Peers, list[tuple[str, Dense]]](list)
        for _, pause in present:
            if pause:
                pooled[pause.peers] += pause.results
        steps.append(interleaved([step for step, _ in present]))
        steps += [peers.combining(results) for peers, results in pooled.items()]
    return steps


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
