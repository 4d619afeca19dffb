"""The table of operators, by name and alias."""

import contextlib
import contextvars
import importlib
from collections.abc import Callable, Iterable, Iterator

from opreg.core.errors import OpregTypeError, OpregValueError, did_you_mean
from opreg.core.forking import forkable_lock
from opreg.core.packages import import_own
from opreg.core.record import Op
from opreg.core.scopes import setting

BUILT_INS, PLUGINS = "operators", "opreg.operators"
RESERVED = frozenset({"out", "req", "ctx", "name", "attr"})
"""Keywords that the fronts take for every op."""
_SPARSE = "_sparse_"

_ops: dict[str, Op] = {}
_replaced: list[str] = []
_lock = forkable_lock()
_started: set[str] = set()
_built_in = contextvars.ContextVar("declaring built-ins", default=False)
watchers: list[Callable[[], None]] = []
"""Each is called when an op has been registered."""


def register(op: Op, *, replace: bool = False) -> Op:
    """Adds an op to the registry, and so to `nd` and `sym`. Returns the op.

    Args:
        op: The op's whole record.
        replace: Whether to replace an op of the same name, rather than raise an error.

    Example:
        >>> import dataclasses
        >>> mx.register(dataclasses.replace(mx.get_op("relu"), name="ramp", aliases=()))
        <Op ramp>
        >>> nd.ramp(nd.array([-1, 2]))
        [0. 2.]
        <NDArray 2 float32 @cpu(0)>
    """
    if not isinstance(op, Op):
        raise OpregTypeError(f"register takes an Op, not {type(op).__name__}")
    _check_declaration(op)
    if not _built_in.get():
        _load_built_ins()  # Their names are taken.
    names = (op.name, *op.aliases)
    with _lock:
        taken = [name for name in names if name in _ops]
        if taken and not replace:
            raise OpregValueError(f"an op named {taken[0]!r} exists; pass replace=True to swap it")
        _replaced.extend(taken)
        _ops.update(dict.fromkeys(names, op))
        for watcher in watchers:
            watcher()
    return op


def edition() -> int:
    """A number that changes whenever a name comes to mean another op."""
    return len(_replaced)


def is_declaring_built_ins() -> bool:
    return _built_in.get()


def _check_declaration(op: Op) -> None:
    keywords = [item.name for item in op.inputs] + [param.name for param in op.params]
    for name in (op.name, *op.aliases, *keywords):
        if not name.isidentifier():
            raise OpregValueError(f"{op.name}: {name!r} is not a Python identifier")
    for name in keywords:
        if name in RESERVED or keywords.count(name) > 1:
            raise OpregValueError(f"{op.name}: the name {name!r} is reserved or used twice")
    if not op.compute:
        raise OpregValueError(f"{op.name}: there is no compute function")


def find_op(name: str) -> Op | None:
    """The op with this name or alias, if there is one."""
    if name not in _ops:
        _load_built_ins(until=name)
    if name not in _ops:
        _load_plugins()
    if name not in _ops and name.startswith(_SPARSE):  # Each op takes sparse input.
        return _ops.get(name.removeprefix(_SPARSE))
    return _ops.get(name)


def hint_about(name: str, known: Iterable[str], prefix: str = "") -> str:
    """The end of a message about an op that is not there, in a namespace with some prefix."""
    reason = importlib.import_module(f"{BUILT_INS}.absent").why_absent(f"{prefix}{name}")
    return f"; {reason}" if reason else did_you_mean(name, known)


def get_op(name: str) -> Op:
    """The record of an op.

    Args:
        name: The op's name, or one of its aliases.

    Example:
        >>> mx.get_op("adam_update").mutated_inputs
        ('mean', 'var')
    """
    op = find_op(name)
    if op is None:
        raise OpregValueError(f"there is no op {name!r}{hint_about(name, _ops)}")
    return op


def list_ops(*, aliases: bool = False) -> list[str]:
    """The names of all ops, sorted. Those that start with an underscore serve other ops.

    Args:
        aliases: Whether to list the aliases too.

    Example:
        >>> "signum_update" in mx.list_ops()
        True
    """
    _load_built_ins()
    _load_plugins()
    return sorted(name for name, op in _ops.items() if aliases or name == op.name)


def _load_built_ins(until: str | None = None) -> None:
    """Declaring them all takes longer than compiling one, so a search stops at its op."""
    if BUILT_INS not in _started:
        for module in import_own(BUILT_INS).modules():
            importlib.import_module(module)
            if until in _ops:
                return
        _started.add(BUILT_INS)


@contextlib.contextmanager
def declaring_built_ins() -> Iterator[None]:
    """Inside the block, registering an op does not first load the built-in ones."""
    with setting(_built_in, True):
        yield


def _load_plugins() -> None:
    """Scanning installed packages is slow, so it waits for a name that is not built in."""
    with _lock:
        if PLUGINS not in _started:
            _started.add(PLUGINS)
            for entry in importlib.import_module("importlib.metadata").entry_points(group=PLUGINS):
                entry.load()
