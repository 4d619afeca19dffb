"""The prepared call: work that has been checked once, and can run again and again.

Array calls that repeat, executors, nets and every kind of optimizer run through it.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opreg.core.errors import OpregError, placed
from opreg.core.params import Params
from opreg.device.gpus import refuse_capture
from opreg.device.memory import Memory, note_writes
from opreg.kernel.program import Batch, Launch
from opreg.runtime.compute import Step, Steps
from opreg.runtime.dispatch import Plan, plan_for
from opreg.runtime.packing import flattened, in_rounds, interleaved, packed, together
from opreg.runtime.staging import is_direct
from opreg.runtime.totals import Part, Peers, Shard, Totals
from opreg.storage import Dense, Outline, Storage, converted
from opreg.storage.overlap import Footprint, are_apart, extent


class Work(NamedTuple):
    """One call of an op, with the storage that it runs on."""

    plan: Plan
    params: Params
    inputs: Sequence[Storage]
    outputs: Sequence[Storage]
    request: str = "write"
    label: str = ""
    """How errors name it."""
    shard: Shard | None = None


class Prepared:
    """Calls that run in order. It keeps alive all that it points to, but for placeholders.

    `slots` numbers the inputs that `feed` replaces before each run: placeholders for dense ones,
    and empty storage for sparse ones. With `joint`, the calls are the updates of one step: their
    global sums span them all, and those of any `peers`, and they run in any order. `note` counts
    the writes, where that is another library's to do.
    """

    def __init__(
        self,
        works: Sequence[Work],
        slots: Mapping[Storage, int] | None = None,
        *,
        joint: bool = False,
        peers: Peers | None = None,
        copies: Sequence[int] = (),
        note: Callable[[], None] | None = None,
    ) -> None:
        self._slots = slots = slots or {}
        self._dense = {each: at for each, at in slots.items() if isinstance(each, Dense)}
        self._sparse = {each: at for each, at in slots.items() if not isinstance(each, Dense)}
        self._written_by = [work.plan.written(work.inputs, work.outputs) for work in works]
        self._written = list(itertools.chain.from_iterable(self._written_by))
        self._counted = [] if note else list({storage.memory: None for storage in self._written})
        self._notes = [note] if note else []
        self.totals = Totals(len(works) * joint, peers, copies)
        self._waiting: list[tuple[Work, Part, bool]] = []
        """The calls on a sparse input that is fed, and whether they need no staging."""
        self._calls: dict[int, Sequence[Step]] = {}
        """The rounds of the other joint calls, by their numbers."""
        rounds = self._jointly(works) if joint else [Steps(map(_in_order, works))]
        self._rounds = [list(packed(flattened(each), self._dense)) for each in rounds]
        self._batches = [step for own in self._rounds for step in own if isinstance(step, Batch)]
        self._sums = [self.totals.steps(number) for number in range(len(rounds))]
        self._addresses: list[int] | None = None
        self.run = self._step(())
        """Takes the step. Where there are slots, use what `feed` returns instead."""

    @property
    def only_launches(self) -> bool:
        """Whether a run does nothing but launch compiled kernels on the arrays that it keeps."""
        steps = itertools.chain(*self._rounds, *self._sums)
        kernels = all(isinstance(each, Launch | Batch) for each in steps)
        return kernels and not self._waiting and Batch not in map(type, self._batches)

    def _jointly(self, works: Sequence[Work]) -> list[Steps]:
        calls, count = self._calls, 0
        for number, work in enumerate(works):
            plan, params, inputs, outputs, _, label, shard = work
            part = Part(self.totals, number, shard)
            try:
                rounds = plan.rounds(params, inputs, outputs, part)
            except OpregError as error:
                raise error.within(label) from None
            count = max(count, len(rounds))
            if self._sparse.keys().isdisjoint(inputs):
                calls[number] = rounds
            else:
                self._waiting.append((work, part, is_direct(plan, inputs, outputs)))
        if pauses := self.totals.pauses:
            return in_rounds([(steps, pauses.get(number, {})) for number, steps in calls.items()])
        return [interleaved([rounds[at] for rounds in calls.values()]) for at in range(count)]

    def among(self, running: Sequence[bool], note: Callable[[], None] | None) -> "Prepared":
        """Some of these joint calls, at a fraction of the cost of preparing them.

        Each call must have one slot, in the calls' order, and none a shard or a shared state.
        Only the latest result may run.
        """
        some = copy.copy(self)
        slots = set(itertools.compress(self._slots, running))
        some._dense = {each: at for each, at in self._dense.items() if each in slots}
        some._footprint, some._addresses = self._footprint, None
        some._waiting = [each for each in self._waiting if running[each[1].number]]
        some._rounds = [[] for _ in self._rounds]
        for steps, callers, kept in zip(self._rounds, self._callers, some._rounds, strict=True):
            for step, numbers in zip(steps, callers, strict=True):
                if any(runs := [running[number] for number in numbers]):
                    kept.append(step.only(runs, some._dense) if isinstance(step, Batch) else step)
        some._batches = [step for own in some._rounds for step in own if isinstance(step, Batch)]
        some._notes = [self.totals.clear, *filter(None, [note])]
        if not note:
            written = itertools.compress(self._written_by, running)
            some._counted = [storage.memory for own in written for storage in own]
        some.run = some._step(())
        return some

    @functools.cached_property
    def _callers(self) -> list[list[list[int]]]:
        """For each step of each round: the number of its call, or of each of its launches'."""
        calls = ((number, flattened(Steps(rounds))) for number, rounds in self._calls.items())
        callers = {id(step): number for number, own in calls for step in own}
        parts = ([s.launches if isinstance(s, Batch) else [s] for s in own] for own in self._rounds)
        return [[[callers[id(each)] for each in part] for part in own] for own in parts]

    def feed(self, addresses: list[int], storages: Mapping[int, Storage] | None = None) -> Step:
        """The step on new inputs, which the caller keeps alive while it runs.

        They have the specs of the old ones, but that sparse ones may be stored in another way.
        Each slot has its input among the storages or, if that lies plainly, its address. An input
        that a kernel cannot walk, or that lies in what is written, is copied first.
        """
        kept = {at: self._usable(each) for at, each in storages.items()} if storages else {}
        if kept:
            dense = {at: each.address for at, each in kept.items() if isinstance(each, Dense)}
            addresses = [dense.get(at, address) for at, address in enumerate(addresses)]
        if self._dense and addresses != self._addresses:
            kept |= self._point(addresses)
        if not kept:
            return self.run
        calls = []
        for (plan, params, inputs, outputs, *_), part, direct in self._waiting:
            fed = [kept[self._sparse[each]] if each in self._sparse else each for each in inputs]
            if (specs := [each.spec for each in fed]) != plan.call.inputs:
                plan, direct = plan_for(plan.call.op, params, specs), False
            calls.append((plan.runner if direct else plan).rounds(params, fed, outputs, part))
        return self._step(calls, kept)

    def _usable(self, storage: Storage) -> Storage:
        walkable = not isinstance(storage, Dense) or storage.plain
        if walkable and not self._footprint.touches(*extent(storage)):
            return storage
        return converted(storage, storage.spec)

    def _point(self, addresses: list[int]) -> dict[int, Storage]:
        """Gives the placeholders their addresses. Returns the copies that it has had to make."""
        self._addresses, copies = None, dict[int, Storage]()
        for placeholder, at in self._dense.items():
            placeholder.address = addresses[at]
        for placeholder in self._unfit(addresses):
            refuse_capture("an input is misaligned, or lies in what is written")
            copy = copies[self._dense[placeholder]] = Dense.copy_of(placeholder.array)
            placeholder.address = copy.address
        for batch in self._batches:
            batch.point()
        self._addresses = None if copies else addresses
        return copies

    def _unfit(self, addresses: list[int]) -> list[Dense]:
        """The placeholders that are misaligned, or lie in what is written."""
        if len(self._dense) < 8:  # NumPy's calls would cost more than its loops save.
            touches = self._footprint.touches
            return [
                each
                for each in self._dense
                if each.address % each.spec.dtype.itemsize or touches(*extent(each))
            ]
        slots, lengths, itemsizes = self._layout
        starts = np.array(addresses, np.int64)[slots]
        unfit = self._footprint.touching(starts, starts + lengths) | (starts % itemsizes != 0)
        return list(itertools.compress(self._dense, unfit)) if unfit.any() else []

    @functools.cached_property
    def _are_apart(self) -> bool:
        """Whether no two calls write the same memory."""
        return are_apart([each for own in self._written_by for each in dict.fromkeys(own)], [])

    @functools.cached_property
    def _footprint(self) -> Footprint:
        return Footprint(self._written)

    @functools.cached_property
    def _layout(self) -> NDArray[np.int64]:
        """Three rows: each placeholder's slot, its bytes, and those of an element."""
        specs = ((at, each.spec.size, each.spec.dtype.itemsize) for each, at in self._dense.items())
        return np.array([(at, size * item, item) for at, size, item in specs], np.int64).T.copy()

    def _step(self, calls: Sequence[Sequence[Step]], fed: object = None) -> Step:
        steps: list[Step] = self._notes[:]
        for number, own in enumerate(self._rounds):
            steps += [step.run if isinstance(step, Batch) else step for step in own]
            fed_calls = [rounds[number] for rounds in calls]
            steps += together(fed_calls) if len(calls) > 1 and self._are_apart else fed_calls
            steps += self._sums[number]
        steps += filter(None, [self.totals.finale])
        return functools.partial(_run, self._counted, steps, (self._rounds, fed))


def _run(counted: Sequence[Memory], steps: Sequence[Step], kept_alive: object) -> None:
    note_writes(counted)
    for step in steps:
        step()


def _in_order(work: Work) -> Step:
    plan, params, inputs, outputs, request, label, _ = work
    dense = all(isinstance(storage, Dense | Outline) for storage in (*inputs, *outputs))
    if not (dense or (plan.runner.lasting and not plan.warning)):
        # What a sparse array stores changes from run to run.
        return _labelled(lambda: plan.prepare(params, inputs, outputs, request)(), label)
    with placed(label):
        step = plan.prepare(params, inputs, outputs, request)
    return Steps(_labelled(each, label) for each in flattened(step))


def _labelled(step: Step, label: str) -> Step:
    def run() -> None:
        try:
            step()
        except OpregError as error:
            raise error.within(label) from None

    return run if label and not isinstance(step, Launch) else step
