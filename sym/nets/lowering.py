"""Turns a net's ops into symbols that write in place into the blobs, and binds them."""

import operator
from collections.abc import Mapping, Sequence

from nd.ndarray import NDArray, storage_of, wrap
from opreg.core.errors import OpregError, OpregKeyError, did_you_mean
from opreg.core.registry import get_op
from opreg.device.context import CPU
from opreg.runtime.dispatch import plan_for
from opreg.storage import Spec, Storage, overlapping, zeros
from sym.execution.executor import Executor
from sym.graph.creation import Group, Variable, _after
from sym.nets.net import Blob, OpCall, Temporary
from sym.symbol import Symbol, compose


class BoundCalls:
    """Consecutive ops, and their executors for as long as the blobs stay the same arrays."""

    def __init__(self, calls: Sequence[OpCall]) -> None:
        self.calls = calls
        self.executors: list[Executor] = []
        self.read: dict[str, NDArray] = {}
        self.written: dict[str, NDArray] = {}
        """Those that are not among the read ones."""

    def run(self, blobs: dict[str, NDArray]) -> None:
        if not (self.executors and _holds(blobs, self.read) and _holds(blobs, self.written)):
            lowering = _Lowering(blobs)
            for call in self.calls:
                try:
                    lowering.add(call)
                except OpregError as error:
                    raise error.within(f"writing {call.outputs[0]}") from None
            lowering.bind()
            self.executors, self.read = lowering.executors, lowering.read
            self.written = {k: v for k, v in lowering.written.items() if self.read.get(k) is not v}
        for executor in self.executors:
            executor.forward(is_train=True)
        blobs.update(self.written)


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
            self.executors.append(Group(self.latest.values()).bind(self.ctx, self.arguments))
        self.arguments, self.variables, self.latest, self.behind = {}, {}, {}, {}

    def _array(self, name: str) -> NDArray:
        if name in self.written:
            return self.written[name]
        if name not in self.blobs:
            hint = did_you_mean(name, self.blobs) or "; feed it, or run the net that makes it first"
            raise OpregKeyError(f"there is no blob {str(name)!r}{hint}")
        return self.read.setdefault(str(name), self.blobs[name])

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
