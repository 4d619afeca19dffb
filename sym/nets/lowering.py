"""Turns a net's ops into symbols that write in place into the blobs, and binds them."""

import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nd.ndarray import NDArray, storage_of, wrap
from operators.tensor.slices import fill_slices
from opreg.core.errors import OpregKeyError, did_you_mean, placed
from opreg.core.registry import get_op
from opreg.device.context import CPU
from opreg.runtime.dispatch import plan_for
from opreg.storage import Dense, Spec, Storage, empty, overlapping, zeros
from opreg.storage.overlap import Footprint, extent
from sym.execution.executor import Executor
from sym.graph.creation import Group, Variable, _after
from sym.nets.net import Blob, OpCall, Temporary
from sym.symbol import Symbol, compose


class _FedSlices(NamedTuple):
    """A GradientSlice that the net only reads. It is grouped before the executors run.

    They then depend on neither its arrays nor its length, which is apt to change at every step.
    """

    call: OpCall
    target: Storage

    def parts(self, blobs: Mapping[str, NDArray], written: Footprint) -> tuple[Dense, Dense] | None:
        """Its ids and values, unless the executors must be bound anew for them."""
        ids, values = (getattr(blobs.get(name), "_storage", None) for name in self.call.inputs[:2])
        if not (isinstance(ids, Dense) and isinstance(values, Dense)):
            return None
        table, given = self.target.spec, values.spec
        fits = given.shape == (*ids.spec.shape, *table.shape[1:]) and given.dtype == table.dtype
        if not fits or given.ctx is not CPU or ids.spec.ctx is not CPU:
            return None
        apart = not (written.touches(*extent(ids)) or written.touches(*extent(values)))
        return (ids, values) if apart else None


class BoundCalls:
    """Consecutive ops, and their executors for as long as the blobs stay the same arrays."""

    def __init__(self, calls: Sequence[OpCall]) -> None:
        self.calls = calls
        self._bound: _Lowering | None = None

    def run(self, blobs: dict[str, NDArray]) -> None:
        bound = self._bound
        if not (bound and bound.serves(blobs) and bound.feed(blobs)):
            bound = self._lowered(blobs, feeds_slices=True)
            if not bound.feed(blobs):  # The net writes their memory under another name.
                bound = self._lowered(blobs, feeds_slices=False)
            self._bound = bound
        for executor in bound.executors:
            executor.forward(is_train=True)
        blobs.update(bound.made)

    def _lowered(self, blobs: Mapping[str, NDArray], *, feeds_slices: bool) -> "_Lowering":
        lowering = _Lowering(blobs)
        outputs = {name for call in self.calls for name in call.outputs}
        for call in self.calls:
            with placed(f"writing {call.outputs[0]}"):
                is_fed = call.op.name == "_row_slices" and outputs.isdisjoint(call.inputs[:2])
                if not (feeds_slices and is_fed and lowering.add_fed_slices(call)):
                    lowering.add(call)
        lowering.finish()
        return lowering


def _holds(blobs: Mapping[str, NDArray], arrays: Mapping[str, NDArray]) -> bool:
    return all(map(operator.is_, map(blobs.get, arrays), arrays.values()))


class _Lowering:
    """An executor serves one device, so a new graph begins wherever the device changes."""

    def __init__(self, blobs: Mapping[str, NDArray]) -> None:
        self.blobs, self.ctx = blobs, CPU
        self.executors: list[Executor] = []
        self.read: dict[str, NDArray] = {}
        """The blobs that are read before they are written."""
        self.written: dict[str, NDArray] = {}
        self.temporaries: dict[str, tuple[Symbol, Spec]] = {}
        self.arguments: dict[str, NDArray] = {}
        self.variables: dict[Storage, Symbol] = {}
        self.latest: dict[Storage, Symbol] = {}
        """The value of each array that this graph has written. Two blobs may be one array."""
        self.views = overlapping(map(storage_of, blobs.values()))
        self.behind: dict[Storage, dict[Storage, None]] = {}
        """For each array, those in its memory that have a later value."""
        self.slices: dict[str, _FedSlices] = {}
        self.changed: list[Storage] = []

    def add_fed_slices(self, call: OpCall) -> bool:
        """False on a GPU, whose executor checks all ids with one wait."""
        ids, values = (storage_of(self._blob(name)).spec for name in call.inputs[:2])
        specs = [ids, values, self._spec(call.inputs[2])]
        spec, name = plan_for(call.op, call.params, specs, call.ctx).outputs[0], call.outputs[0]
        if spec.ctx is not CPU:
            return False
        self.slices[name] = _FedSlices(call, empty(spec))
        self.temporaries[name] = Variable(str(name)), spec
        return True

    def add(self, call: OpCall) -> None:
        plan = plan_for(call.op, call.params, list(map(self._spec, call.inputs)), call.ctx)
        if plan.call.ctx != self.ctx:
            self.bind()
            self.ctx = plan.call.ctx
        inputs = list(map(self._value, call.inputs))
        fed = {k: self._value(v) for k, v in call.keywords.items() if isinstance(v, Blob)}
        states = [(self._array(call.inputs[at]), inputs[at]) for at in plan.mutated]
        first, spec = call.outputs[0], plan.outputs[0]
        out = None if isinstance(first, Temporary) else self._target(first, spec)

        pairs = zip(plan.call.declared, inputs, strict=True)
        arguments = [value for item, value in pairs if item.name not in fed]
        keywords = {**call.keywords, **fed, "name": str(first), "out": out}
        results = compose(call.op, call.op.name, arguments, keywords)
        if out is None:
            self.temporaries[first] = results[0], spec
        else:
            self._advance(storage_of(self.written[first]), results[0])
        for array, state in states:
            self._advance(storage_of(array), _after(state, results[0]))
        for at, name in enumerate(call.outputs[1:], 1):
            keywords = {"name": str(name), "out": self._target(name, plan.outputs[at])}
            copy = compose(get_op("_snapshot"), "", [results[at]], keywords)
            self._advance(storage_of(self.written[name]), copy)

    def _advance(self, storage: Storage, value: Symbol) -> None:
        self.latest[storage] = value
        for view in self.views.get(storage, ()):
            self.behind.setdefault(view, {})[storage] = None

    def bind(self) -> None:
        """Ends the present graph."""
        if self.latest:
            fed = {str(name): wrap(each.target) for name, each in self.slices.items()}
            self.executors.append(Group(self.latest.values()).bind(self.ctx, self.arguments | fed))
            self.changed += self.latest
        self.arguments, self.variables, self.latest, self.behind = {}, {}, {}, {}

    def finish(self) -> None:
        self.bind()
        self.made = {k: v for k, v in self.written.items() if self.read.get(k) is not v}
        """The written blobs that are not among the read ones."""
        self.footprint = Footprint([each for each in self.changed if isinstance(each, Dense)])
        self.views = {}  # It would keep all of the workspace's arrays alive.

    def serves(self, blobs: Mapping[str, NDArray]) -> bool:
        return _holds(blobs, self.read) and _holds(blobs, self.made)

    def feed(self, blobs: Mapping[str, NDArray]) -> bool:
        """Groups the slices. False if one does not suit these executors."""
        for each in self.slices.values():
            if not (parts := each.parts(blobs, self.footprint)):
                return False
            with placed(each.call.inputs[0]):
                fill_slices(each.target, *parts)
        return True

    def _array(self, name: str) -> NDArray:
        if name in self.written:
            return self.written[name]
        return self.read.setdefault(str(name), self._blob(name))

    def _blob(self, name: str) -> NDArray:
        if name not in self.blobs:
            hint = did_you_mean(name, self.blobs) or "; feed it, or run the net that makes it first"
            raise OpregKeyError(f"there is no blob {str(name)!r}{hint}")
        return self.blobs[name]

    def _spec(self, name: str) -> Spec:
        if name in self.temporaries:
            return self.temporaries[name][1]
        return storage_of(self._array(name)).spec

    def _value(self, name: str) -> Symbol:
        if name in self.temporaries:
            return self.temporaries[name][0]
        array = self._array(name)
        storage = storage_of(array)
        if storage not in self.variables:
            # A blob that changes its shape is one array after another.
            unique = name if name not in self.arguments else f"{name}\0{len(self.arguments)}"
            self.arguments[unique], self.variables[storage] = array, Variable(str(unique))
        value = self.latest.get(storage, self.variables[storage])
        for view in self.behind.pop(storage, ()):
            self._advance(storage, value := _after(value, self.latest[view]))
        return value

    def _target(self, name: str, spec: Spec) -> Symbol:
        """What a result overwrites: the blob's present array if it fits, or else a new one."""
        array = self.written.get(name, self.blobs.get(name))
        fits = array is not None and storage_of(array).spec is spec
        self.written[str(name)] = array if array is not None and fits else wrap(zeros(spec))
        return self._value(name)
