"""The blobs that nets work on, and the running of nets."""

import itertools
import typing
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np

import nd
from nd.arrays.conversion import store, values_of
from nd.ndarray import NDArray, storage_of
from nd.runtime import tape
from opreg.core.errors import OpregError, OpregKeyError, OpregTypeError, did_you_mean
from opreg.core.interrupts import Guard
from opreg.device.context import as_context
from opreg.storage import Dense
from sym.nets.lowering import BoundCalls
from sym.nets.net import HostCall, Net, OpCall, as_blob

__all__ = ["Workspace"]


class Workspace(MutableMapping[str, NDArray]):
    """A dict of arrays by name. Nets read them, and write into them wherever the result fits.

    Assigning an NDArray shares it, and assigning a NumPy array copies it.

    Example:
        >>> net, ws = sym.Net(), sym.Workspace()
        >>> net.relu("x", "y")
        'y'
        >>> ws["x"] = nd.array([-1, 2])
        >>> ws.run(net)
        >>> ws["y"]
        [0. 2.]
        <NDArray 2 float32 @cpu(0)>
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self) -> None:
        self._blobs: dict[str, NDArray] = {}
        self._fed: set[str] = set()
        self._guard = Guard()
        self._parts = weakref.WeakKeyDictionary[Net, tuple[int, list[HostCall | BoundCalls]]]()

    def __repr__(self) -> str:
        return f"<Workspace of {len(self)} blobs>"

    def __getitem__(self, name: str) -> NDArray:
        if name not in self._blobs:
            raise OpregKeyError(f"there is no blob {name!r}{did_you_mean(name, self._blobs)}")
        return self._blobs[name]

    def __setitem__(self, name: str, value: Any) -> None:
        """Shares an NDArray. Copies a NumPy array: into the last such copy, if that fits it."""
        name = str(as_blob(name))
        if isinstance(value, NDArray):
            self._blobs[name] = value
            self._fed.discard(name)
        elif not isinstance(value, np.ndarray):
            raise OpregTypeError(f"{name} needs an NDArray or a NumPy array, not {value!r:.80}")
        elif name in self._fed and _fits(self._blobs[name], value):
            tape.require_untracked("assignment", self._blobs[name], value)
            store(typing.cast(Dense, storage_of(self._blobs[name])), ..., values_of(value))
        else:
            self._blobs[name] = nd.array(value, dtype=value.dtype)
            self._fed.add(name)

    def __delitem__(self, name: str) -> None:
        self[name]
        del self._blobs[name]
        self._fed.discard(name)

    def __contains__(self, name: object) -> bool:
        return name in self._blobs

    def __iter__(self) -> Iterator[str]:
        return iter(self._blobs)

    def __len__(self) -> int:
        return len(self._blobs)

    def run(self, net: Net) -> None:
        """Runs a net once. It is bound anew only if it has grown, or a blob is another array.

        Ctrl-C, signal handlers and other threads' runs wait until it has ended.
        """
        if not isinstance(net, Net):
            raise OpregTypeError(f"run takes a sym.Net, not {type(net).__name__}")
        with self._guard:
            self._run(net)

    def _run(self, net: Net) -> None:
        length, parts = self._parts.get(net, (0, []))
        if length != len(net._calls):
            _, parts = self._parts[net] = len(net._calls), list(_parts_of(net))
        try:
            for part in parts:
                if isinstance(part, HostCall):
                    results = part.function(*map(self.__getitem__, part.inputs))
                    self.update(zip(part.outputs, results, strict=True))
                else:
                    part.run(self._blobs)
        except OpregError as error:
            raise error.within(f"net {net.name}") from None


def _fits(array: NDArray, value: Any) -> bool:
    spec = storage_of(array).spec
    return (spec.shape, spec.dtype, spec.ctx) == (value.shape, value.dtype, as_context(None))


def _parts_of(net: Net) -> Iterator[HostCall | BoundCalls]:
    for are_ops, group in itertools.groupby(net._calls, lambda call: isinstance(call, OpCall)):
        calls: list[Any] = list(group)
        yield from [BoundCalls(calls)] if are_ops else calls
