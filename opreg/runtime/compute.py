"""What a compute function is, and how to make one from a function on arrays."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opreg.core.annotations import Array
from opreg.core.dtypes import DType, widened
from opreg.core.errors import OpregError, OpregValueError
from opreg.core.params import MODE, Params
from opreg.core.record import COUNT, Input, Op
from opreg.device.context import CPU, Context, activated, array_module
from opreg.device.memory import overlap
from opreg.runtime.totals import Part
from opreg.storage import Dense, Spec, Storage, assign, converted, empty

T = TypeVar("T")
Step: TypeAlias = Callable[[], None]
"""Work that has been checked, and only needs doing."""


class Steps(list[Step]):
    """Steps in order, as one. A prepared call sees into them, and packs their launches."""

    def __call__(self) -> None:
        for step in self:
            step()


@dataclass(frozen=True)
class Call:
    """All that is known of a call before its values are."""

    op: Op
    params: Params
    """Its run-time numbers are those of the first such call, so do not rely on them."""
    declared: Sequence[Input]
    inputs: Sequence[Spec]
    outputs: Sequence[Spec]
    ctx: Context


class Runner:
    """Computes calls of one kind.

    Dense operands arrive contiguous and aligned. Nothing that is written overlaps anything else,
    except that an output may be one of the inputs that `in_place` lists for it.
    """

    in_place: Sequence[Sequence[int]] = ()
    description = "array function"
    lasting = False
    """Its steps look at what sparse operands store only when they run, so they can be kept."""
    compiled = False
    """Its steps take numbers from params.scalars, and dense operands by address, as they run."""
    warning = ""
    """Given at every call, where sparse input costs as much as dense."""

    def __init__(self, call: Call) -> None:
        self.call = call

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        """The step that fills outputs. Preparing it changes no value."""
        raise NotImplementedError

    def rounds(
        self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any], part: Part
    ) -> Sequence[Step]:
        """The same as part of a joint step, cut wherever it needs a sum over all the parts."""
        return [self.prepare(params, inputs, outputs)]

    def produce(self, params: Params, inputs: Sequence[Storage]) -> Sequence[Storage]:
        """Computes into fresh storage."""
        outputs = [*map(empty, self.call.outputs)]
        self.prepare(params, inputs, outputs)()
        return outputs


Compute: TypeAlias = Callable[[Call], Runner]


def quietly(function: Callable[..., T]) -> Callable[..., T]:
    """The function without NumPy's warnings of overflow and NaN, which kernels do not give."""
    return np.errstate(all="ignore")(function)


def array_compute(
    function: Callable[..., Any], *, on_storage: bool = False, widen: bool = True
) -> Compute:
    """Makes a compute function, for an `Op`, from a function on NumPy or CuPy arrays.

    Args:
        function: It is called as `function(xp, *arrays, **params)`, where `xp` is NumPy or CuPy,
            and gets only the keywords that it names. Those may include `ctx`, and `out`, a buffer
            that it can fill and return. An absent input is None, and a shape-only one has just a
            shape and a dtype. It returns its output, or a tuple of them.
        on_storage: Whether the inputs come as opreg's storage objects, as the outputs then may.
        widen: Whether arrays of 16-bit floats come as float32, so that the result is rounded only
            once. A function that only moves values is faster without that.

    Example:
        >>> backwards = mx.array_compute(lambda xp, data: xp.flip(data, 0))
        >>> compute = mx.on_every_device(backwards)
        >>> mx.register(mx.Op(name="back", inputs=(mx.Input("x"),), compute=compute, gradient=None))
        <Op back>
        >>> nd.back(nd.arange(3))
        [2. 1. 0.]
        <NDArray 3 float32 @cpu(0)>
    """
    parameters = inspect.signature(function).parameters.values()
    named = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)

    def compute(call: Call) -> Runner:
        narrow = any(_is_narrow(spec.dtype) for spec in (*call.inputs, *call.outputs))
        run = _in_float32(function, call) if widen and narrow and not on_storage else function
        return _ArrayRunner(call, quietly(run), named, takes_all, on_storage)

    return compute


def _is_narrow(dtype: DType) -> bool:
    return widened(dtype) != dtype


def _in_float32(function: Callable[..., Any], call: Call) -> Callable[..., Any]:
    """NumPy would round each partial sum to 16 bits. The runner narrows the results."""

    def wide(array: Array) -> Array:
        if array is None:
            return None
        dtype = widened(array.dtype)
        return (
            array.but(dtype=dtype) if isinstance(array, Spec) else array.astype(dtype, copy=False)
        )

    def run(xp: Any, *arrays: Array, **keywords: Any) -> Any:
        copies = [wide(array) for array in arrays]
        if "out" in keywords:
            keywords["out"] = wide(keywords["out"])
        results = function(xp, *copies, **keywords)
        given = [pair for pair in zip(arrays, copies, strict=True) if pair[0] is not None]
        for item, (array, copy) in zip(call.declared, given, strict=True):
            if item.mutated and copy is not array:
                array[...] = copy
        return results

    return run


class _ArrayRunner(Runner):
    lasting = True

    def __init__(
        self,
        call: Call,
        function: Callable[..., Any],
        named: set[str],
        takes_all: bool,
        on_storage: bool,
    ) -> None:
        super().__init__(call)
        self.function, self.on_storage, self.fills = function, on_storage, "out" in named
        self.extras = {"ctx": call.ctx} if "ctx" in named else {}
        implied = (COUNT, MODE)
        self.names = [
            name for name in call.params if name in named or (takes_all and name not in implied)
        ]
        self.keywords = self._keywords(call.params)
        self.shape_only = [at for at, item in enumerate(call.declared) if item.shape_only]
        optional = enumerate(call.op.inputs)
        self.absent = [at for at, item in optional if item.when and not item.when(call.params)]
        self.shapes = [spec.shape for spec in call.outputs]
        self.xp = array_module(call.ctx)

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        out = self._argument(outputs[0]) if self.fills else None
        work = self._bound(params, inputs, out)

        def step() -> None:
            returned = self._run(work)
            if returned is out and len(outputs) == 1:
                return
            for output, result in zip(outputs, self._checked(returned), strict=True):
                if result is not out:
                    source = result if isinstance(result, Storage) else Dense(result)
                    assign(output, source, take_over=not _borrowed(source.buffer(), inputs))

        return step

    def produce(self, params: Params, inputs: Sequence[Storage]) -> Sequence[Storage]:
        if self.fills:
            return super().produce(params, inputs)
        outputs: list[Storage] = []
        results = self._checked(self._run(self._bound(params, inputs, None)))
        for spec, result in zip(self.call.outputs, results, strict=True):
            found = result if isinstance(result, Storage) else Dense.adopt(result)
            fresh = found.spec is spec and not _borrowed(found.buffer(), [*inputs, *outputs])
            outputs.append(found if fresh else converted(found, spec))
        return outputs

    def _argument(self, storage: Storage) -> Any:
        return storage if self.on_storage else storage.buffer()

    def _bound(self, params: Params, inputs: Sequence[Storage], out: Any) -> Callable[[], Any]:
        """The function with its arguments. Only one on storage is ever given a sparse input."""
        arguments: list[Any] = list(inputs)
        if not self.on_storage:
            arguments = [storage.buffer() for storage in inputs]
        for position in self.shape_only:
            arguments[position] = inputs[position].spec
        for position in self.absent:
            arguments.insert(position, None)
        keywords = self._keywords(params) if self.call.op.runtime_params else self.keywords
        if self.fills:
            return functools.partial(self.function, self.xp, *arguments, **keywords, out=out)
        return functools.partial(self.function, self.xp, *arguments, **keywords)

    def _keywords(self, params: Params) -> dict[str, Any]:
        return {name: params[name] for name in self.names} | self.extras

    def _run(self, work: Callable[[], Any]) -> Any:
        try:
            if self.call.ctx is CPU:
                return work()
            with activated(self.call.ctx):
                return work()
        except OpregError as error:
            raise error.within(self.call.op.name) from None

    def _checked(self, returned: Any) -> list[Any]:
        results = returned if isinstance(returned, tuple | list) else [returned]
        shapes = [(r.spec if isinstance(r, Storage) else r).shape for r in results]
        if shapes != self.shapes:
            name = self.call.op.name
            raise OpregValueError(f"{name}: computed {shapes}, but inferred {self.shapes}")
        return [np.asarray(r) if isinstance(r, np.generic) else r for r in results]


def _borrowed(array: Any, others: Sequence[Storage]) -> bool:
    buffers = (other.backing() for other in others)
    return any(type(buffer) is type(array) and overlap(array, buffer) for buffer in buffers)


def on_every_device(
    dense: Compute, sparse: Compute | None = None
) -> dict[tuple[str, str], Compute]:
    """The `compute` field of an `Op` whose compute functions serve both the CPU and the GPU.

    Args:
        dense: The compute function for dense inputs.
        sparse: The one for the calls that `infer_storage` picks it for, if there is one.

    Example:
        >>> sorted(mx.on_every_device(mx.array_compute(lambda xp, data: xp.sort(data))))
        [('cpu', 'dense'), ('gpu', 'dense')]
    """
    given = {"dense": dense, "sparse": sparse}
    return {
        (device, storage): compute
        for device in ("cpu", "gpu")
        for storage, compute in given.items()
        if compute
    }
