"""The ops of mixed-precision training: casts that spare integers, and tests for overflow."""

from collections.abc import Sequence
from typing import Any

from operators.tensor.common import Data, ResultType, fixed_type, one_value, wide, written
from operators.tensor.parts import numbered
from opreg import Array, Input, Op, Param, array_op, on_every_device, parsers, register
from opreg.core.dtypes import FLOAT32, is_float
from opreg.core.gradient import Forward, zero_gradient
from opreg.core.inference import Shapes, Types, common_shape
from opreg.core.params import Params
from opreg.device.context import activated, array_module
from opreg.runtime.compute import Runner, Step
from opreg.storage import Storage, zeros


def _cast_back(forward: Forward, *grads: Any) -> list[Any]:
    return [*map(forward.ops._cast_like, grads, forward.inputs)]


def _amp_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    return inputs, [params.dtype if inputs[0] is not None and is_float(inputs[0]) else inputs[0]]


@array_op(infer_type=_amp_type, gradient=_cast_back)
def amp_cast(xp: Any, data: Data, *, dtype: ResultType, out: Array) -> Array:
    """Casts floats, and copies integers as they are."""
    return written(out, data)


def _common_type(params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
    known = [dtype for dtype in inputs if dtype is not None]
    if len(known) < len(inputs):
        return inputs, outputs
    floats = sorted(filter(is_float, known), key=lambda dtype: dtype.itemsize)
    return inputs, [floats[0 if params.cast_narrow else -1] if is_float(t) else t for t in known]


def _pairwise_shapes(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    shapes = [*map(common_shape, zip(inputs, outputs, strict=True))]
    return shapes, shapes


def counted(count: str, item: Input, *params: Param) -> dict[str, Any]:
    """The fields of an op that takes any number of arrays, which a parameter counts."""
    return {
        "inputs": (item,),
        "params": (Param(count, parsers.Int(1, 100_000), doc="The number of arrays."), *params),
        "count_inputs": lambda number: {count: number},
        "list_inputs": lambda given: [
            Input(f"array_{at}", mutated=item.mutated) for at in range(given[count])
        ],
    }


@array_op(
    **counted(
        "num_outputs",
        Input("data", "Any arrays."),
        Param("cast_narrow", parsers.Bool(), False, "Take the narrowest type instead."),
    ),
    outputs=lambda params: numbered(params.num_outputs),
    infer_shape=_pairwise_shapes,
    infer_type=_common_type,
    gradient=_cast_back,
)
def amp_multicast(xp: Any, *data: Array) -> Sequence[Array]:
    """Casts the floats among some arrays to the widest of their types."""
    return data


class _AllFinite(Runner):
    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        return lambda: self._test(inputs, outputs[0].array, params.init_output)

    def produce(self, params: Params, inputs: Sequence[Storage]) -> Sequence[Storage]:
        result = zeros(self.call.outputs[0])
        self._test(inputs, result.buffer(), afresh=True)
        return [result]

    def _test(self, inputs: Sequence[Storage], out: Array, afresh: bool) -> None:
        xp = array_module(self.call.ctx)
        with activated(self.call.ctx):
            finite = afresh or out != 0
            for storage in inputs:
                finite = finite & xp.isfinite(wide(storage.buffer())).all()
            out[...] = finite


def _all_finite(name: str, **fields: Any) -> None:
    register(
        Op(
            name=name,
            doc="1 if no element is NaN or infinite, else 0.",
            infer_shape=one_value,
            infer_type=fixed_type(FLOAT32),
            infer_storage=lambda params, stypes: ["default"],
            compute=on_every_device(_AllFinite, _AllFinite),
            gradient=zero_gradient,
            **fields,
        )
    )


_AFRESH = Param("init_output", parsers.Bool(), True, "If false, a 0 that is in `out` stays.")
_all_finite("all_finite", inputs=(Input("data", "The input."),), params=(_AFRESH,))
_all_finite("multi_all_finite", **counted("num_arrays", Input("data", "Any arrays."), _AFRESH))
