"""What a compute function is, and how to make one from a function on arrays."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opreg.core.annotations import Array
from opreg.core.dtypes import DType, widened
from opreg.core.errors import OpregError, OpregValueError
from opreg.core.params import MODE, Params
from opreg.core.record import COUNT, Input, Op
from opreg.device.context import Context, activated, array_module
from opreg.device.memory import overlap
from opreg.runtime.totals import Part
from opreg.storage import Dense, Spec, Storage, assign, converted, empty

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
        outputs = [empty(spec) for spec in self.call.outputs]
        self.prepare(params, inputs, outputs)()
        return outputs


Compute: TypeAlias = Callable[[Call], Runner]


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
        return _ArrayRunner(call, run, named, takes_all, on_storage)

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
        self.keywords = [
            name for name in call.params if name in named or (takes_all and name not in implied)
        ]
        optional = enumerate(call.op.inputs)
        self.absent = [at for at, item in optional if item.when and not item.when(call.params)]

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        def step() -> None:
            out = self._argument(outputs[0]) if self.fills else None
            for output, result in zip(outputs, self._results(params, inputs, out), strict=True):
                if result is not out:
                    source = result if isinstance(result, Storage) else Dense(result)
                    assign(output, source, take_over=not _borrowed(source.buffer(), inputs))

        return step

    def produce(self, params: Params, inputs: Sequence[Storage]) -> Sequence[Storage]:
        if self.fills:
            return super().produce(params, inputs)
        outputs: list[Storage] = []
        for spec, result in zip(self.call.outputs, self._results(params, inputs), strict=True):
            found = result if isinstance(result, Storage) else Dense.adopt(result)
            fresh = found.spec is spec and not _borrowed(found.buffer(), [*inputs, *outputs])
            outputs.append(found if fresh else converted(found, spec))
        return outputs

    def _argument(self, storage: Storage) -> Any:
        return storage if self.on_storage else storage.buffer()

    def _results(self, params: Params, inputs: Sequence[Storage], out: Any = None) -> list[Any]:
        call = self.call
        arguments = [
            storage.spec if item.shape_only else self._argument(storage)
            for item, storage in zip(call.declared, inputs, strict=True)
        ]
        for position in self.absent:
            arguments.insert(position, None)
        keywords = {name: params[name] for name in self.keywords} | self.extras
        if self.fills:
            keywords["out"] = out
        try:
            with activated(call.ctx), np.errstate(all="ignore"):
                returned = self.function(array_module(call.ctx), *arguments, **keywords)
        except OpregError as error:
            raise error.within(call.op.name) from None
        results = returned if isinstance(returned, tuple | list) else [returned]
        shapes = [(r.spec if isinstance(r, Storage) else r).shape for r in results]
        inferred = [spec.shape for spec in call.outputs]
        if shapes != inferred:
            raise OpregValueError(f"{call.op.name}: computed {shapes}, but inferred {inferred}")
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
