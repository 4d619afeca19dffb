"""Automatic differentiation of array code."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nd import op
from nd.arrays.aliasing import check_gradients_apart, read_first
from nd.arrays.conversion import overwrite
from nd.arrays.handle import Handle, storage_of, wrap
from nd.runtime import tape
from nd.runtime.custom_gradient import Function
from nd.runtime.tape import Taped, Variable, mode
from opreg.core.dtypes import is_float
from opreg.core.errors import OpregRuntimeError, OpregTypeError, OpregValueError
from opreg.core.gradient import backpropagate
from opreg.core.graph import Entry, walk
from opreg.device.context import activated
from opreg.device.memory import note_writes
from opreg.runtime.staging import REQUESTS
from opreg.storage import STYPES, Dense, Spec, Storage, accumulate, converted, zeros

if TYPE_CHECKING:
    from nd.ndarray import NDArray

__all__ = [
    "Function",
    "backward",
    "grad",
    "is_recording",
    "is_training",
    "mark_variables",
    "pause",
    "predict_mode",
    "record",
    "set_recording",
    "set_training",
    "train_mode",
]

Scope = contextlib.AbstractContextManager[None]


def record(train_mode: bool = True) -> Scope:
    """A `with` block whose calls are recorded, so that `backward` can differentiate them.

    Args:
        train_mode: Whether ops such as Dropout act as in training inside it.

    Example:
        >>> x = nd.array([3])
        >>> x.attach_grad()
        >>> with mx.autograd.record():
        ...     y = x * x
        >>> y.backward()
        >>> float(x.grad)
        6.0
    """
    return tape.switched(recording=True, training=bool(train_mode))


def pause(train_mode: bool = False) -> Scope:
    """A `with` block whose calls are not recorded.

    Args:
        train_mode: Whether ops such as Dropout act as in training inside it.

    Example:
        >>> with mx.autograd.record(), mx.autograd.pause():
        ...     mx.autograd.is_recording()
        False
    """
    return tape.switched(recording=False, training=bool(train_mode))


def train_mode() -> Scope:
    """A block in which ops such as Dropout act as in training, recorded or not.

    Example:
        >>> with mx.autograd.train_mode():
        ...     float(nd.Dropout(nd.ones(100), p=0.5).max())
        2.0
    """
    return tape.switched(training=True)


def predict_mode() -> Scope:
    """A block in which ops such as Dropout act as in prediction, recorded or not.

    Example:
        >>> with mx.autograd.record(), mx.autograd.predict_mode():
        ...     nd.Dropout(nd.ones(3), p=0.5)
        [1. 1. 1.]
        <NDArray 3 float32 @cpu(0)>
    """
    return tape.switched(training=False)


def is_recording() -> bool:
    """Whether this thread's calls are being recorded.

    Example:
        >>> with mx.autograd.record():
        ...     mx.autograd.is_recording()
        True
    """
    return mode.recording


def is_training() -> bool:
    """Whether this thread is in train mode, which ops such as Dropout and BatchNorm follow.

    Example:
        >>> with mx.autograd.record(train_mode=False):
        ...     mx.autograd.is_training()
        False
    """
    return mode.training


def set_recording(is_recording: bool) -> bool:
    """Turns recording on or off for this thread, and returns what it was.

    Args:
        is_recording: Whether to record from now on.

    Example:
        >>> before = mx.autograd.set_recording(True)
        >>> mx.autograd.set_recording(before)
        True
    """
    before, mode.recording = mode.recording, bool(is_recording)
    return before


def set_training(train_mode: bool) -> bool:
    """Turns train mode on or off for this thread, and returns what it was.

    Args:
        train_mode: Whether to be in train mode from now on.

    Example:
        >>> before = mx.autograd.set_training(True)
        >>> mx.autograd.set_training(before)
        True
    """
    before, mode.training = mode.training, bool(train_mode)
    return before


def attach(array: Handle, request: str, stype: str | None) -> None:
    """What NDArray.attach_grad does."""
    if stype is not None and stype not in STYPES:
        raise OpregValueError(f"stype must be one of {', '.join(STYPES)}, not {stype!r}")
    spec = array._storage.spec
    mark_variables(array, wrap(zeros(spec.but(stype=stype or spec.stype))), request)


def mark_variables(variables: Any, gradients: Any, grad_reqs: Any = "write") -> None:
    """Does what `attach_grad` does, with arrays of your own for the gradients.

    Args:
        variables: An array, or a list of them.
        gradients: An array for the gradient of each. Two may share memory only if both add.
        grad_reqs: "write", "add" or "null": one for all, or a list with one for each.

    Example:
        >>> x, total = nd.array([3]), nd.ones(1)
        >>> mx.autograd.mark_variables([x], [total], "add")
        >>> with mx.autograd.record():
        ...     y = x * x
        >>> y.backward()
        >>> float(total)
        7.0
    """
    arrays, buffers = _listed(variables), _listed(gradients)
    requests = [grad_reqs] * len(arrays) if isinstance(grad_reqs, str) else _listed(grad_reqs)
    if not len(arrays) == len(buffers) == len(requests):
        raise OpregValueError(
            f"there are {len(arrays)} variables, {len(buffers)} gradients "
            f"and {len(requests)} grad_reqs"
        )
    for array, buffer, request in zip(arrays, buffers, requests, strict=True):
        spec = storage_of(array).spec
        if request not in REQUESTS:
            raise OpregValueError(f"grad_req must be one of {', '.join(REQUESTS)}, not {request!r}")
        if not is_float(spec.dtype):
            raise OpregTypeError(f"only floats have gradients, not {spec.dtype}")
        _check_gradient(buffer, spec, "a gradient")
    for array, buffer, request in zip(arrays, buffers, requests, strict=True):
        array.grad = buffer
        array._entry = Entry(Variable(array, request, buffer.stype))


def backward(
    heads: Any, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True
) -> None:
    """Sets `grad` of every variable that the heads were computed from.

    Args:
        heads: A recorded array, or a list of them.
        head_grads: The gradient of each head, by default ones.
        retain_graph: Whether to keep the record of the calls, for another backward pass.
        train_mode: Whether the gradients are computed in train mode.

    Example:
        >>> x = nd.array([3])
        >>> x.attach_grad()
        >>> with mx.autograd.record():
        ...     losses = [x * x, 4 * x]
        >>> mx.autograd.backward(losses)
        >>> float(x.grad)
        10.0
    """
    seeds = _seeds(heads, head_grads)
    nodes = _behind(seeds)
    variables = [
        (node, array)
        for node in nodes
        if isinstance(node, Variable)
        and node.request != "null"
        and (array := node.array()) is not None
    ]
    buffers, wanted = _buffers(variables), [Entry(node) for node, _ in variables]
    found = _propagate(_STORING, seeds, nodes, wanted, False, train_mode)
    # A head gradient may arrive unchanged, and may itself be one of the buffers.
    safe = read_first([gradient._storage for gradient in found.values()], buffers)
    gradients = dict(zip(found, safe, strict=True))
    for entry, (node, array) in zip(wanted, variables, strict=True):
        _deliver(node, array, gradients.get(entry))
    if not retain_graph:
        _release(nodes)


def grad(
    heads: Any,
    variables: Any,
    head_grads: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    train_mode: bool = True,
) -> list[NDArray]:
    """Returns a list of gradients, as new arrays. No array's `grad` changes.

    Args:
        heads: A recorded array, or a list of them.
        variables: The array, or the list of arrays, to differentiate with respect to.
        head_grads: The gradient of each head, by default ones.
        retain_graph: Whether to keep the record of the calls. By default it is `create_graph`.
        create_graph: Whether to record the gradients too, so that they can be differentiated.
        train_mode: Whether the gradients are computed in train mode.

    Example:
        >>> x = nd.array([1])
        >>> x.attach_grad()
        >>> with mx.autograd.record():
        ...     (slope,) = mx.autograd.grad(x**3, [x], create_graph=True)
        >>> slope.backward()
        >>> float(slope), float(x.grad)
        (3.0, 6.0)
    """
    seeds, arrays = _seeds(heads, head_grads), _listed(variables)
    nodes = _behind(seeds)
    reached = set(nodes)
    for number, array in enumerate(arrays):
        if not tape.is_tracked(array) or array._entry.node not in reached:
            raise OpregValueError(
                f"the heads were not computed from variable {number}, or it had no attach_grad()"
            )
    wanted = [array._entry for array in arrays]
    found = _propagate(_ARRAYS, seeds, nodes, wanted, create_graph, train_mode)
    with tape.switched(recording=create_graph):
        # Gradients pass through sums unchanged, so without copies results could share memory.
        results = [found[e].copy() if e in found else _ARRAYS.zeros(e) for e in wanted]
    if not (create_graph if retain_graph is None else retain_graph):
        _release(nodes)
    return results


class _Arrays:
    """What differentiation asks of this front."""

    ops: Any = op

    def value(self, entry: Entry[Taped]) -> NDArray:
        array = wrap(entry.node.values[entry.position])
        array._entry = entry
        return array

    def zeros(self, entry: Entry[Taped]) -> NDArray:
        return wrap(zeros(entry.node.values[entry.position].spec))

    def takes_rows(self, entry: Entry[Taped]) -> bool:
        return False


class _Storing(_Arrays):
    """The front of a pass that stores gradients. Sparse rows go straight into a dense `grad`."""

    def takes_rows(self, entry: Entry[Taped]) -> bool:
        variable = tape.variable_at(entry)
        return variable is not None and variable.stype == "default"


_ARRAYS, _STORING = _Arrays(), _Storing()
_Seeds = list[tuple[Entry[Taped], Any]]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _check_gradient(gradient: Any, spec: Spec, what: str) -> None:
    given = storage_of(gradient).spec
    if given is not spec and (given.shape, given.dtype, given.ctx) != (
        spec.shape,
        spec.dtype,
        spec.ctx,
    ):
        raise OpregValueError(f"{what} is {given}, but its array is {spec}")


def _seeds(heads: Any, head_grads: Any) -> _Seeds:
    arrays = _listed(heads)
    gradients = [None] * len(arrays) if head_grads is None else _listed(head_grads)
    if len(arrays) != len(gradients):
        raise OpregValueError(f"there are {len(arrays)} heads and {len(gradients)} head gradients")
    seeds = []
    for head, gradient in zip(arrays, gradients, strict=True):
        spec = storage_of(head).spec
        if head._entry is None:
            raise OpregRuntimeError(
                "cannot differentiate an array that was not recorded: call attach_grad() on the "
                "inputs, then compute inside `with autograd.record():`"
            )
        if gradient is None:
            ones = Dense.empty(spec)
            with activated(spec.ctx):
                ones.array[...] = 1
            seed = wrap(ones)
        else:
            _check_gradient(gradient, spec, "a head gradient")
            seed = _ARRAYS.value(tape.entry_of(gradient))
        seeds.append((head._entry, seed))
    return seeds


def _behind(seeds: _Seeds) -> list[Taped]:
    nodes = walk(entry for entry, _ in seeds)
    if not all(node.values for node in nodes):
        raise OpregRuntimeError(
            "an earlier backward pass has freed this graph; give that pass retain_graph=True"
        )
    return nodes


def _propagate(
    front: _Arrays,
    seeds: _Seeds,
    nodes: list[Taped],
    wanted: Sequence[Entry[Taped]],
    create_graph: bool,
    train_mode: bool,
) -> dict[Entry[Any], Any]:
    mode = tape.mode
    before = mode.recording, mode.training, mode.differentiating
    try:  # Ctrl-C can come between a context manager's methods and its block.
        mode.recording, mode.training, mode.differentiating = create_graph, train_mode, True
        return backpropagate(front, seeds, wanted, nodes)
    finally:
        mode.recording, mode.training, mode.differentiating = before


def _buffers(variables: Sequence[tuple[Variable, Handle]]) -> list[Storage]:
    """Checks the arrays that a backward pass will write."""
    buffers, requests = {}, {}
    latest = {id(array): (node, array) for node, array in variables}  # attach_grad may be repeated.
    for at, (node, array) in enumerate(latest.values()):
        if array.grad is not None:
            _check_gradient(array.grad, array._storage.spec, "grad")
            buffers[f"variable {at}"], requests[f"variable {at}"] = (
                array.grad._storage,
                node.request,
            )
    check_gradients_apart(buffers, requests)
    return list(buffers.values())


def _deliver(node: Variable, array: Handle, gradient: Storage | None) -> None:
    if array.grad is not None and gradient is not None and node.request == "write":
        overwrite(array.grad._storage, gradient)
        return
    spec = array._storage.spec.but(stype=node.stype)
    if array.grad is None:  # An optimizer's zero_grad() has dropped it.
        array.grad = wrap(zeros(spec) if gradient is None else converted(gradient, spec))
    elif node.request == "write":
        overwrite(array.grad._storage, zeros(spec))
    elif gradient is not None:
        accumulate(array.grad._storage, gradient)
        note_writes([array.grad._storage.memory])


def _release(nodes: Sequence[Taped]) -> None:
    for node in nodes:
        if node.op:
            node.release()
