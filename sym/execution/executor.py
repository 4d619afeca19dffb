"""A graph bound to arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nd.arrays.aliasing import clashes, read_first
from nd.arrays.conversion import assign_exactly, overwrite
from nd.ndarray import NDArray, storage_of, wrap
from nd.runtime import tape
from opreg.core.errors import OpregRuntimeError, OpregValueError, listed, placed
from opreg.core.inference import SHAPE
from opreg.core.params import MODE
from opreg.device.context import Context
from opreg.storage import Dense, Storage, converted, empty, overlapping, zeros
from sym.execution.bound import BoundDict, BoundList
from sym.execution.instructions import BACKWARD, FORWARD, Listing, Value
from sym.execution.lowering import Lowering
from sym.execution.program import Program
from sym.graph.attributes import partial_shape
from sym.graph.inference import Knowledge, check_names
from sym.graph.node import runnable, split_variables

if TYPE_CHECKING:
    from sym.symbol import Symbol


class Executor:
    """Runs one graph in fixed arrays. `Symbol.bind` and `Symbol.simple_bind` make it.

    Write into its arrays, as in `arg_dict["x"][:] = value`. They cannot be replaced by others.

    Example:
        >>> executor = sym.square(sym.var("x")).simple_bind(x=(2,))
        >>> executor.forward(is_train=True, x=[1, 3])[0]
        [1. 9.]
        <NDArray 2 float32 @cpu(0)>
        >>> executor.backward(nd.ones(2))
        >>> executor.grad_dict["x"]
        [2. 6.]
        <NDArray 2 float32 @cpu(0)>
    """

    def __init__(
        self,
        heads: Symbol,
        ctx: Context,
        arrays: Mapping[str, NDArray],
        grads: Mapping[str, NDArray | None],
        requests: Mapping[str, str],
        optimize: bool,
    ) -> None:
        """requests names the wanted gradients. Those without an array in grads get a new one."""
        self._symbol, self._ctx, self._requests, self._optimize = heads, ctx, requests, optimize
        self._heads = heads._heads
        self._nodes = runnable(self._heads)
        arguments, states = split_variables(self._nodes)
        self._arguments = BoundDict({name: arrays[name] for name in arguments})
        self._states = BoundDict({name: arrays[name] for name in states})
        self._grads = {name: grads.get(name) for name in arguments}
        self._arrays = {**self._arguments, **self._states}
        self._has_modes = any(MODE in node.params for node in self._nodes)
        self._programs: dict[bool, Program] = {}
        self._last: Program | None = None
        self._seconds: dict[str, float] | None = None

        self._seed_arrays: list[NDArray] = []
        self._backward = heads._backward_graph(tuple(requests))
        self._outputs = [wrap(storage) for storage in self._program(bool(requests)).outputs]
        self._grads = BoundDict(self._grads)
        self._needs_seed = [
            self._program(bool(requests)).reads(storage_of(s)) for s in self._seed_arrays
        ]

    def _program(self, is_train: bool) -> Program:
        """Ops such as Dropout differ by mode. The second mode is planned when first used."""
        is_train = is_train and self._has_modes
        if is_train not in self._programs:
            storages = {name: storage_of(array) for name, array in self._arrays.items()}
            lowering = Lowering(storages, self._ctx, is_train)
            results = lowering.add(self._heads, FORWARD)
            if self._backward.gradients:
                self._add_backward(lowering, results)
            shared = next((program.outputs for program in self._programs.values()), None)
            listing = Listing(lowering.instructions, results)
            self._programs[is_train] = Program(listing, shared, self._optimize)
        return self._programs[is_train]

    def _add_backward(self, lowering: Lowering, results: Sequence[Value]) -> None:
        if not self._seed_arrays:
            self._seed_arrays = [wrap(empty(value.spec.but(stype="default"))) for value in results]
        for seed, storage in zip(
            self._backward.seeds, map(storage_of, self._seed_arrays), strict=True
        ):
            lowering.values[seed.node.name] = Value(storage.spec, storage)
        values = lowering.add(self._backward.gradients, BACKWARD)
        bound = set(map(storage_of, self._arrays.values()))
        others = overlapping([*bound, *(g._storage for g in self.grad_arrays if g is not None)])
        for (name, request), value in zip(self._requests.items(), values, strict=True):
            array = self._grads[name]
            if array is None:
                array = self._grads[name] = wrap(zeros(value.spec))
            storage = storage_of(array)
            in_place = not bound.isdisjoint([storage, *others.get(storage, ())])
            lowering.deliver(name, value, storage, request, in_place)

    @property
    def arg_dict(self) -> dict[str, NDArray]:
        """The array of each argument, by name."""
        return self._arguments

    @property
    def aux_dict(self) -> dict[str, NDArray]:
        """The array of each auxiliary state, by name."""
        return self._states

    @property
    def grad_dict(self) -> dict[str, NDArray | None]:
        """The gradient of each argument, by name, or None where none is wanted."""
        return self._grads

    @property
    def outputs(self) -> list[NDArray]:
        """The results, which start as zeros. Each `forward` writes into the same arrays."""
        return list(self._outputs)

    @property
    def arg_arrays(self) -> list[NDArray]:
        """The values of `arg_dict`, as a list."""
        return BoundList(self.arg_dict.values())

    @property
    def grad_arrays(self) -> list[NDArray | None]:
        """The values of `grad_dict`, as a list."""
        return BoundList(self.grad_dict.values())

    @property
    def aux_arrays(self) -> list[NDArray]:
        """The values of `aux_dict`, as a list."""
        return BoundList(self.aux_dict.values())

    @property
    def output_dict(self) -> dict[str, NDArray]:
        """The outputs, by name."""
        names = [node.output_name(position) for node, position in self._heads]
        if len(set(names)) < len(names):
            raise OpregValueError(f"some outputs share a name: {listed(names)}")
        return dict(zip(names, self.outputs, strict=True))

    def forward(self, is_train: bool = False, **feed: Any) -> list[NDArray]:
        """Runs the graph, and returns `outputs`.

        Args:
            is_train: Whether ops such as Dropout act as in training.
            **feed: Values to copy into the bound arrays first, by name.
        """
        if not feed.keys() <= self._arrays.keys():
            check_names(feed, self._arrays)
        _copy_in([(name, self._arrays[name], source) for name, source in feed.items()])
        self._last = None
        program = self._program(bool(is_train))
        program.run(FORWARD, self._seconds)
        self._last = program
        return self.outputs

    def backward(self, out_grads: Any = None, is_train: bool = True) -> None:
        """Fills `grad_dict`, in the mode of the last `forward`.

        Args:
            out_grads: The gradient of the output, or a list or a dict with one for each. Losses
                such as `SoftmaxOutput` need none.
            is_train: False is refused if `forward` ran ops such as Dropout as in training.
        """
        if (problem := self._backward.problem) or not self._last:
            raise OpregRuntimeError(f"backward: {problem or 'forward() must run first'}")
        if not is_train and self._last is self._programs.get(True):
            raise OpregValueError("backward: for is_train=False, give that to forward() too")
        if not self._requests:
            return
        names = [node.output_name(position) for node, position in self._heads]
        if isinstance(out_grads, Mapping):
            if unknown := [str(name) for name in out_grads if name not in names]:
                raise OpregValueError(f"backward: there is no output named {listed(unknown)}")
            out_grads = [out_grads.get(name) for name in names]
        elif not isinstance(out_grads, list | tuple):
            out_grads = [None] * len(names) if out_grads is None else [out_grads]
        if len(out_grads) > len(names):
            raise OpregValueError(f"backward: {len(out_grads)} gradients for {len(names)} outputs")
        copies = []
        for at, name in enumerate(names):
            given = out_grads[at] if at < len(out_grads) else None
            if given is not None:
                copies.append(
                    (f"the gradient of output {at}, {name}", self._seed_arrays[at], given)
                )
            elif self._needs_seed[at]:
                raise OpregValueError(f"backward: {name} is not a loss, so give its gradient")
        _copy_in(copies)
        self._last.run(BACKWARD, self._seconds)

    def copy_params_from(
        self,
        arg_params: Mapping[str, Any],
        aux_params: Mapping[str, Any] | None = None,
        allow_extra_params: bool = False,
    ) -> None:
        """Copies values into the bound arrays, by name: all of them or, on an error, none.

        Args:
            arg_params, aux_params: The values of arguments and of auxiliary states, by name.
            allow_extra_params: Whether to ignore names that the graph lacks.
        """
        given = {**arg_params, **(aux_params or {})}
        if not allow_extra_params:
            check_names(given, self._arrays)
        _copy_in([(n, self._arrays[n], source) for n, source in given.items() if n in self._arrays])

    def reshape(
        self, partial_shaping: bool = False, allow_up_sizing: bool = False, **shapes: Any
    ) -> Executor:
        """An executor for other input shapes, which shares every array that still fits.

        Args:
            partial_shaping: Whether arrays that are not named may change shape too.
            allow_up_sizing: Whether arrays may grow, which makes new ones.
            **shapes: The new shapes, by name.
        """
        given = {name: partial_shape(shape) for name, shape in shapes.items()}
        known = Knowledge(SHAPE, self._nodes, given)
        if unknown := known.unknown():
            kept = {name: self._arrays[name].shape for name in unknown}
            known = Knowledge(SHAPE, self._nodes, {**kept, **given})

        def resized(name: str, array: NDArray) -> NDArray:
            shape = known.values[name]
            if shape != array.shape and not (partial_shaping or name in shapes):
                raise OpregValueError(
                    f"{name} would change from {array.shape} to {shape}: "
                    "name it, or pass partial_shaping=True"
                )
            return (
                array
                if shape == array.shape
                else wrap(_resized(name, array, shape, allow_up_sizing))
            )

        arrays = {name: resized(name, array) for name, array in self._arrays.items()}
        grads = {name: resized(name, g) for name, g in self.grad_dict.items() if g is not None}
        return Executor(self._symbol, self._ctx, arrays, grads, self._requests, self._optimize)

    def _buffer_bytes(self) -> int:
        return sum(sum(program.buffer_sizes()) for program in self._programs.values())

    def debug_str(self) -> str:
        """The plan of the mode last run: each step's kernel, storage types, fallback and bytes."""
        return (self._last or self._program(bool(self._requests))).describe()

    @contextlib.contextmanager
    def profile(self) -> Iterator[dict[str, float]]:
        """Times each step run inside the block. Gives a dict of total seconds by node name."""
        seconds = self._seconds = {}
        try:
            yield seconds
        finally:
            self._seconds = None


def _copy_in(copies: Sequence[tuple[str, NDArray, Any]]) -> None:
    """Reads all sources before it writes any, so a refusal changes nothing, and a swap works."""
    if not copies:
        return
    targets, sources = {}, []
    for name, target, source in copies:
        targets[name] = storage = storage_of(target)
        if not (isinstance(source, NDArray) and storage_of(source).spec is storage.spec):
            given, source = source, wrap(empty(storage.spec))
            with placed(name):
                assign_exactly(source, given)
        tape.require_untracked("assignment", target, source)
        sources.append(storage_of(source))
    values = dict(zip(targets, read_first(sources, list(targets.values())), strict=True))
    shared = clashes(targets)  # Tied weights are given alike, and that is no fault.
    before = {name: converted(each, each.spec) for name, each in targets.items() if shared}
    for name, storage in targets.items():
        overwrite(storage, values[name])
    for pair in shared:
        if any(_bytes_of(targets[name]) != _bytes_of(values[name]) for name in pair):
            for name, old in before.items():
                overwrite(targets[name], old)
            raise OpregValueError(f"{' and '.join(pair)} share memory, but got different values")


def _bytes_of(storage: Storage) -> bytes:
    return bytes(wrap(storage).asnumpy().tobytes())


def _resized(name: str, array: NDArray, shape: tuple[int, ...], may_grow: bool) -> Storage:
    old = storage_of(array)
    spec = old.spec.but(shape=shape)
    if spec.size > old.spec.size and not may_grow:
        raise OpregValueError(f"{name} would grow to {shape}: pass allow_up_sizing=True")
    if spec.size > old.spec.size or not (isinstance(old, Dense) and old.plain):
        return zeros(spec)
    return old.view(old.array.reshape(-1)[: spec.size].reshape(shape))
