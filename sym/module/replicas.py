"""One executor for each device of a Module, which gets its share of every batch."""

import contextlib
import functools
import itertools
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import nd
from nd import NDArray
from nd.io import DataDesc
from nd.ndarray import storage_of
from opreg.core.errors import OpregValueError
from opreg.core.inference import Shape
from opreg.core.interrupts import Guard
from opreg.device.context import Context
from opreg.storage import RowSparse
from sym.execution.executor import Executor
from sym.model import Arrays
from sym.symbol import Symbol

_JOINED_AT_ONCE = 512  # An op takes a bounded number of inputs, and its plan grows with them.


@dataclass(frozen=True)
class Sharing:
    """How a batch is dealt out."""

    devices: Sequence[Context]
    workloads: Sequence[float]

    def cuts(self, size: int) -> list[tuple[int, int]]:
        """The first item of each device, and the one after its last. They round as MXNet's do."""
        counts = (round(load * size / sum(self.workloads)) for load in self.workloads[:-1])
        cuts = list(itertools.pairwise([*itertools.accumulate(counts, initial=0), size]))
        if any(start >= stop for start, stop in cuts):
            raise OpregValueError(f"a batch of {size} leaves one of {len(cuts)} devices no item")
        return cuts

    def shapes(self, shape: Shape, axis: int) -> list[Shape]:
        if axis < 0 or len(self.devices) == 1:
            return [shape] * len(self.devices)
        return [(*shape[:axis], b - a, *shape[axis + 1 :]) for a, b in self.cuts(shape[axis])]

    def parts(self, array: Any, axis: int) -> list[Any]:
        if axis < 0 or len(self.devices) == 1:
            return [array] * len(self.devices)
        cuts = itertools.starmap(slice, self.cuts(array.shape[axis]))
        return [array[(*[slice(None)] * axis, cut) if axis else cut] for cut in cuts]


class ExecutorGroup(NamedTuple):
    """A Module's arrays as MXNet lists them. Each is listed once, not once for each device."""

    execs: Sequence[Executor]
    param_names: list[str]
    aux_names: list[str]
    param_arrays: list[list[NDArray]]
    grad_arrays: list[list[NDArray | None]]
    aux_arrays: list[list[NDArray]]


@dataclass(frozen=True)
class Replicas:
    """The first executor holds the parameters, and after backward() the sums of their gradients."""

    executors: Sequence[Executor]
    sharing: Sharing
    shapes: Mapping[str, Shape]
    """The inputs' shapes, for a whole batch."""
    axes: Mapping[str, int]
    """The batch's axis in each input."""
    param_names: Sequence[str]

    @classmethod
    def bound(
        cls,
        symbol: Symbol,
        sharing: Sharing,
        inputs: Sequence[DataDesc],
        param_names: Sequence[str],
        requests: Mapping[str, str],
        types: Mapping[str, Any],
        shared: Arrays,
    ) -> "Replicas":
        """The first executor works in the shared arrays instead of new ones."""
        shapes, executors = dict(inputs), list[Executor]()
        axes = {each.name: DataDesc.get_batch_axis(each.layout) for each in inputs}
        for ctx, own in zip(sharing.devices, _dealt(sharing, shapes, axes), strict=True):
            executor = symbol.simple_bind(ctx, requests, types, **own)
            taken = shared
            if executors:  # Only the first accumulates, and one device holds a parameter once.
                requests = {
                    name: "write" if name in param_names and request == "add" else request
                    for name, request in requests.items()
                }
                names = param_names if ctx is sharing.devices[0] else ()
                taken = {name: executors[0].arg_dict[name] for name in names}
            if executors or taken:
                arrays = executor.arg_dict | executor.aux_dict | taken
                grads: Any = executor.grad_dict
                executor = symbol.bind(ctx, arrays, grads, requests)
            executors.append(executor)
        return cls(executors, sharing, shapes, axes, param_names)

    def reshaped(self, shapes: Mapping[str, Shape]) -> "Replicas":
        """Replicas that share these parameters, and take batches of other shapes."""
        pairs = zip(self.executors, _dealt(self.sharing, shapes, self.axes), strict=True)
        executors = [executor.reshape(True, True, **own) for executor, own in pairs]
        return Replicas(executors, self.sharing, shapes, self.axes, self.param_names)

    @functools.cached_property
    def params(self) -> tuple[Arrays, Arrays]:
        """The parameters and the auxiliary states themselves, not copies."""
        first = self.executors[0]
        return {name: first.arg_dict[name] for name in self.param_names}, first.aux_dict

    @functools.cached_property
    def grads(self) -> Arrays:
        """Those of the parameters that have one."""
        grads = self.executors[0].grad_dict
        return {name: g for name in self.param_names if (g := grads[name]) is not None}

    def group(self) -> ExecutorGroup:
        (args, aux), grads = self.params, self.grads
        return ExecutorGroup(
            self.executors,
            list(args),
            list(aux),
            [[array] for array in args.values()],
            [[grads.get(name)] for name in args],
            [[array] for array in aux.values()],
        )

    def forward(self, is_train: bool, feed: Mapping[str, Any]) -> None:
        first, *others = self.executors
        for executor in others:
            args, aux = self.params
            executor.copy_params_from(
                {
                    name: array
                    for name, array in args.items()
                    if executor.arg_dict[name] is not array
                },
                aux,
            )
        parts = {name: self.sharing.parts(array, self.axes[name]) for name, array in feed.items()}
        for at, executor in enumerate(self.executors):
            executor.forward(is_train, **{name: each[at] for name, each in parts.items()})
        if is_train and others:
            for name, state in first.aux_dict.items():
                states = _beside(state, [executor.aux_dict[name] for executor in self.executors])
                state[...] = nd.op.add_n(*states) / len(states)

    def backward(self, out_grads: Any, axes: Sequence[int]) -> None:
        first, *others = self.executors
        if not others:
            first.backward(out_grads)
            return
        given = out_grads if isinstance(out_grads, list | tuple) else [out_grads]
        parts = [
            self.sharing.parts(grad, -1 if grad is None else axis)
            for grad, axis in zip(given, itertools.chain(axes, itertools.repeat(0)), strict=False)
        ]
        for at, executor in enumerate(self.executors):
            executor.backward([each[at] for each in parts])
        for name, total in self.grads.items():
            grads = _beside(total, [executor.grad_dict[name] for executor in self.executors])
            nd.op.add_n(*grads, out=total)


def _dealt(
    sharing: Sharing, shapes: Mapping[str, Shape], axes: Mapping[str, int]
) -> list[dict[str, Any]]:
    parts = {name: sharing.shapes(shape, axes[name]) for name, shape in shapes.items()}
    return [{name: parts[name][at] for name in parts} for at in range(len(sharing.devices))]


def _beside(model: NDArray, arrays: Sequence[Any]) -> list[NDArray]:
    return [array.as_in_context(model.context) for array in arrays]


def joined(parts: Sequence[NDArray], axis: int = 0) -> NDArray:
    """One array from the parts of a batch, or from several batches."""
    if len(parts) == 1 or axis < 0:
        return parts[0]
    if len(parts) > _JOINED_AT_ONCE:
        starts = range(0, len(parts), _JOINED_AT_ONCE)
        return joined([joined(parts[at : at + _JOINED_AT_ONCE], axis) for at in starts], axis)
    whole = (part if part.ndim else part.reshape(1) for part in _beside(parts[0], parts))
    result: NDArray = nd.op.concat(*whole, dim=axis)
    return result


@contextlib.contextmanager
def standing_in(params: Arrays, pulled: Arrays, guard: Guard) -> Iterator[None]:
    """Inside the block, some row_sparse parameters store only the rows pulled, without a copy.

    The guard keeps signal handlers and other threads from seeing them so.
    """

    def swap() -> None:
        for name, rows in pulled.items():
            whole, part = (typing.cast(RowSparse, storage_of(x)) for x in (params[name], rows))
            whole.swap(part)

    with guard if pulled else contextlib.nullcontext():
        swap()
        try:
            yield
        finally:
            swap()
