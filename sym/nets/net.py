"""Caffe2's way to write a graph: a list of ops on named blobs, which a Workspace runs."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nd.ndarray import NDArray
from opreg.core.binding import bind, with_numbers_named
from opreg.core.errors import OpregAttributeError, OpregTypeError, OpregValueError, did_you_mean
from opreg.core.params import Params
from opreg.core.record import Op
from opreg.core.registry import find_op, get_op, list_ops
from opreg.device.context import Context, as_context

__all__ = ["Blob", "GradientSlice", "Net"]

_numbers = itertools.count()


class Blob(str):
    """The name of an array in a `Workspace`, as a string. A net's ops return these.

    As a parameter of an op, it stands for the one element of that array.

    Example:
        >>> net = sym.Net()
        >>> net.sgd_update(["w", "g"], "w", lr=sym.Blob("rate"))
        'w'
    """

    __slots__ = ()


class Temporary(Blob):
    """A value that only the ops right after its own read. No workspace holds it."""

    __slots__ = ()


class GradientSlice(NamedTuple):
    """A sparse gradient in a `Net`.

    Args:
        indices: The name of a blob of row ids, which may repeat.
        values: The name of a blob with a row for each id.

    Example:
        >>> net, init = sym.Net(), sym.Net()
        >>> sym.optim.AdagradOptimizer()(net, init, "table", sym.optim.GradientSlice("ids", "rows"))
    """

    indices: str
    values: str


class OpCall(NamedTuple):
    """An op in a net. The blobs of parameters come last among its inputs."""

    op: Op
    params: Params
    inputs: tuple[Blob, ...]
    outputs: tuple[Blob, ...]
    keywords: Mapping[str, Any]
    ctx: Context


class HostCall(NamedTuple):
    """What no symbol can do: read a file, or give arrays whose shapes depend on values."""

    function: Callable[..., Sequence[NDArray]]
    inputs: tuple[Blob, ...]
    outputs: tuple[Blob, ...]


def as_blob(name: object) -> Blob:
    if not isinstance(name, str) or not name:
        raise OpregTypeError(f"a blob is named by a string that is not empty, not {name!r:.80}")
    return name if isinstance(name, Blob) else Blob(name)


def private_name(role: str) -> str:
    """A name that no other blob has."""
    return f"_{role}_{next(_numbers)}"


def _listed(names: Any) -> list[Any]:
    return list(names) if isinstance(names, list | tuple) else [names]


class Net:
    """A list of ops on named arrays, or blobs, as in Caffe2. A `Workspace` runs it.

    `net.OP(inputs, outputs, **params)` appends any registered op, and returns the name of its
    output, or a tuple of names. An op sees what the ops before it wrote. One without inputs runs on
    the device that was the default when it was appended. A `GradientSlice` among the inputs holds
    rows of the first input, which are applied one by one.

    Args:
        name: Appears in errors, and when the net is printed.

    Example:
        >>> net = sym.Net("forward")
        >>> net.relu(net.dot(["x", "w"], "product"), "y")
        'y'
        >>> print(net)
        <Net forward: 2 ops>
          product = dot(x, w)
          y = relu(product)
    """

    def __init__(self, name: str = "net") -> None:
        self.name = name
        self._calls: list[OpCall | HostCall] = []
        self._writers: dict[str, int] = {}

    def __repr__(self) -> str:
        return f"<Net {self.name}: {len(self._calls)} ops>"

    def __str__(self) -> str:
        lines = [repr(self)]
        for call in self._calls:
            name = call.op.name if isinstance(call, OpCall) else call.function.__name__
            lines.append(f"  {', '.join(call.outputs)} = {name}({', '.join(call.inputs)})")
        return "\n".join(lines)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if op := find_op(name):
            return functools.partial(self._append, op)
        hint = "" if name.startswith("__") else did_you_mean(name, list_ops(aliases=True))
        raise OpregAttributeError(f"Net has no op or attribute {name!r}{hint}")

    def BlobIsDefined(self, name: str) -> bool:
        """Whether an op of this net writes the blob."""
        return name in self._writers

    def _append(self, op: Op, inputs: Any, outputs: Any, /, **keywords: Any) -> Any:
        with self._all_or_nothing():
            call = self._checked(op, _listed(inputs), _listed(outputs), keywords)
            self._add(call)
        return call.outputs[0] if len(call.outputs) == 1 else call.outputs

    def _ensure(self, name: str, inputs: Sequence[str], output: str, /, **keywords: Any) -> Blob:
        """Appends an op, unless the output is still what that very call has made it."""
        call, at = (
            self._checked(get_op(name), inputs, [output], keywords),
            self._writers.get(output),
        )
        fresh = at is not None and all(self._writers.get(each, -1) < at for each in call.inputs)
        if not (fresh and self._writer(output) == call):
            self._add(call)
        return call.outputs[0]

    def _call(
        self, function: Callable[..., Sequence[NDArray]], inputs: Sequence[str], *outputs: str
    ) -> None:
        """Appends function(*arrays of inputs), which returns the arrays of the outputs."""
        self._add(HostCall(function, tuple(map(as_blob, inputs)), tuple(map(as_blob, outputs))))

    def _slices(self, grad: GradientSlice, table: str, *, in_turn: bool) -> Blob:
        """The gradient as one input of an update op."""
        name = Temporary(private_name(f"{table}_slices"))
        return self._ensure("_row_slices", [*grad, table], name, in_turn=in_turn)

    def _writer(self, name: str) -> OpCall | HostCall:
        return self._calls[self._writers[name]]

    def _checked(
        self, op: Op, inputs: Sequence[Any], outputs: Sequence[Any], keywords: Mapping[str, Any]
    ) -> OpCall:
        if any(item.or_number for item in op.inputs):
            inputs = [Blob(each) if isinstance(each, str) else each for each in inputs]
            rest, keywords = with_numbers_named(op, inputs, keywords, lambda x: isinstance(x, Blob))
            inputs = [each for each in rest if each is not None]
        blobs = [
            self._slices(each, inputs[0], in_turn=True)
            if isinstance(each, GradientSlice)
            else as_blob(each)
            for each in inputs
        ]
        params, _, declared, found = bind(op, blobs, keywords, lambda x: isinstance(x, Blob))
        for item, blob in zip(declared, found, strict=True):
            if blob is None:
                raise OpregTypeError(f"{op.name}: {item.name} must be given")
        written, visible = tuple(map(as_blob, outputs)), op.visible_count(params)
        if not 1 <= len(written) <= visible or len(set(written)) < len(written):
            raise OpregValueError(
                f"{op.name}: has {visible} output(s) to give different names, not {list(written)}"
            )
        return OpCall(op, params, tuple(found), written, dict(keywords), as_context(None))

    def _add(self, call: OpCall | HostCall) -> None:
        self._note(call, len(self._calls))
        self._calls.append(call)

    def _note(self, call: OpCall | HostCall, at: int) -> None:
        self._writers.update(dict.fromkeys(call.outputs, at))
        if isinstance(call, OpCall):
            pairs = zip(call.op.inputs_for(call.params), call.inputs, strict=True)
            self._writers.update({blob: at for item, blob in pairs if item.mutated})

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Takes back what the block has appended, if it raises."""
        count = len(self._calls)
        try:
            yield
        except BaseException:
            del self._calls[count:]
            self._writers.clear()
            for at, call in enumerate(self._calls):
                self._note(call, at)
            raise
