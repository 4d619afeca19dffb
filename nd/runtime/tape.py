"""The tape: the calls that autograd has recorded, and the mode of the running thread."""

import contextlib
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from nd.arrays.handle import Handle
from opreg.core.errors import OpregRuntimeError
from opreg.core.graph import Entry, Node
from opreg.core.params import Params
from opreg.core.record import Input, Op
from opreg.storage import Storage, converted

H = TypeVar("H", bound=Handle)


class Mode(threading.local):
    """Each thread has its own."""

    def __init__(self) -> None:
        self.recording = self.training = False
        self.differentiating = False
        """A backward pass is running, so the values that it reads are checked."""


mode = Mode()


class switched(contextlib.ContextDecorator):  # noqa: N801 - As a generator, it would take longer.
    """Sets fields of the mode for the length of a block."""

    def __init__(self, **changes: bool) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        fields = vars(mode)
        self._before = {name: fields[name] for name in self._changes}
        fields.update(self._changes)

    def __exit__(self, *error: object) -> None:
        vars(mode).update(self._before)

    def _recreate_cm(self) -> "switched":
        return switched(**self._changes)  # Each call of a decorated function has its own past.


_version_of = operator.attrgetter("memory.version")
_NO_PARAMS = Params({})
# Stands for what arrays do without an op: views, indexing and moves between devices.
_LINEAR = Op(
    name="a view or copy",
    inputs=(Input("data"),),
    compute={},
    gradient=lambda forward, grad: [forward.transposed(grad)],
)
_UNCHANGED = Params({"transposed": lambda grad: grad})


class Taped(Node):
    """A recorded call or, without an op, a constant. It notes the version of each value it made."""

    __slots__ = ("values", "variables", "versions")

    def __init__(
        self,
        values: Sequence[Storage],
        op: Op | None = None,
        params: Params = _NO_PARAMS,
        inputs: Sequence["Entry[Taped]"] = (),
    ) -> None:
        self.op, self.params, self.values = op, params, values
        self.inputs: Sequence[Entry[Any]] = inputs
        self.versions: list[int] = [*map(_version_of, values)]
        self.variables = [n.array() for n, _ in inputs if type(n) is Variable] if inputs else []
        """Keeps alive the arrays whose gradients a backward pass through here will set."""

    def is_stale(self, position: int) -> bool:
        return self.values[position].memory.version != self.versions[position]

    def release(self) -> None:
        """Frees what the call saved. Its results are constants from now on."""
        self.inputs = self.values = ()
        self.variables = []


class Variable(Taped):
    """An array whose gradient is wanted."""

    __slots__ = ("array", "request", "stype")

    def __init__(self, array: Handle, request: str, stype: str) -> None:
        super().__init__([array._storage])
        self.array = weakref.ref(array)  # A cycle would keep large arrays until a collection.
        self.request, self.stype = request, stype


def is_tracked(array: object) -> bool:
    """Whether a gradient can flow back from array."""
    return isinstance(array, Handle) and array._entry is not None and bool(array._entry.node.values)


def entry_of(array: Handle) -> Entry[Taped]:
    """The place on the tape of the values that array has now."""
    entry = array._entry
    if entry is None or not entry.node.values:
        return Entry(Taped([array._storage]))
    if entry.node.is_stale(entry.position):
        # Written since, as a weight is by each update. Earlier readers keep the earlier version.
        return Entry(Taped([array._storage], _LINEAR, _UNCHANGED, [entry]))
    return entry


def variable_at(entry: Entry[Taped]) -> Variable | None:
    """The variable whose values, old or new, are at a place on the tape."""
    node = entry.node
    if node.params is _UNCHANGED and node.inputs:
        node = node.inputs[0].node
    return node if isinstance(node, Variable) else None


def inputs_of(op: Op, declared: Sequence[Input], arrays: Sequence[Handle]) -> list[Entry[Taped]]:
    """The entries for a call that is about to run. States that it will change are copied."""
    if not (op.mutated_inputs or op.list_inputs):
        return [*map(entry_of, arrays)]
    return [
        Entry(Taped([converted(array._storage, array._storage.spec)]))
        if item.mutated and op.gradient
        else entry_of(array)
        for item, array in zip(declared, arrays, strict=True)
    ]


def record_call(
    op: Op, params: Params, inputs: Sequence[Entry[Taped]], outputs: Sequence[Handle]
) -> None:
    node = Taped([array._storage for array in outputs], op, params, inputs)
    for position, array in enumerate(outputs):
        array._entry = Entry(node, position)


def linked(source: Handle, result: H, transposed: Callable[[Any], Any]) -> H:
    """Records that result is a linear function of source, given that function's transpose."""
    if mode.differentiating:
        require_intact(source)
    if mode.recording and is_tracked(source):
        record_call(_LINEAR, Params({"transposed": transposed}), [entry_of(source)], [result])
    return result


def require_intact(array: Handle) -> None:
    """Raises if array is a saved value that has been written since."""
    if array._entry is None:
        return
    node, position = array._entry
    if node.values and node.is_stale(position):
        made = f"the result of {node.op.name}" if node.op and node.op is not _LINEAR else "an input"
        raise OpregRuntimeError(
            f"the gradient needs {made}, of shape {array._storage.spec.shape}, which has been "
            "overwritten in place since it was recorded; write to a copy, or after backward()"
        )


def require_untracked(what: str, *arrays: object) -> None:
    """Raises if a write that involves these arrays would leave the tape wrong."""
    if mode.recording and any(map(is_tracked, arrays)):
        raise OpregRuntimeError(
            f"{what}: a write in place cannot be recorded; compute a new array (x = x + y), "
            "or write inside autograd.pause()"
        )
