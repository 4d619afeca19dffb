"""An update rule: how it is inferred, and how it is traced."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opreg.core.dtypes import FLOAT32, FLOAT64, DType, is_float
from opreg.core.errors import OpregTypeError
from opreg.core.inference import Shape, Shapes, Types, common_shape, first_known
from opreg.core.params import FROM_INPUT, Param, Params
from opreg.core.scopes import setting
from opreg.kernel.expression import Axes, Expression, Kind, expression
from opreg.kernel.functions import where
from opreg.kernel.program import Kernel, Reach, traced_numbers
from opreg.kernel.repeatability import traced_repeatably
from opreg.kernel.rounding import noise, round_stochastically
from opreg.kernel.tracer import State, Tensor, Tracing, Value, as_expression, tracing
from opreg.rules.layouts import COUNT, Encoding, Layout, Width
from opreg.rules.stages import GRADIENT, Stage, Trace, stages_of
from opreg.storage import ORDERED_SLICES, SUMMED_SLICES

__all__ = ["GRADIENT", "LAZY", "REACHES", "SEED", "WEIGHT", "Function", "UpdateRule"]

WEIGHT = 0
LAZY, SEED = "lazy_update", "seed"
REACHES = {"row_sparse": Reach.DIRECT, SUMMED_SLICES: Reach.SUMMED, ORDERED_SLICES: Reach.IN_TURN}
"""How the row driver reads each storage type of a sparse gradient."""

Function: TypeAlias = Callable[..., Value | tuple[Value, ...]]

_NUMBER = Layout(axes=Axes.GLOBAL, dtype=Width.ANY)  # a parameter that comes as an array
_ADVICE = {
    Axes.ROW: "one value a row: use row_mean or row_sum",
    Axes.COLUMN: "one value a column: use column_mean or column_sum",
    Axes.TENSOR: "one value: use tensor_mean, tensor_sum, tensor_max or norm",
    Axes.GLOBAL: "one value for all parameters: use global_sum",
}


@dataclass(frozen=True, eq=False)
class UpdateRule:
    """A function (weight, gradient, *others, **params) that returns the new weight."""

    function: Function
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    params: tuple[Param, ...]
    keywords: tuple[str, ...]
    """Those of the op's parameters that the function takes."""
    stacked: bool = False
    """The weight is a stack of matrices in its last two axes, rather than one of its first."""

    def present(self, params: Params) -> list[Layout]:
        """The inputs of one call, but for the numbers that come as arrays."""
        return [each for each in self.inputs if not each.input.when or each.input.when(params)]

    def _layouts(self, params: Params, inputs: int) -> list[Layout]:
        own = self.present(params)
        return [*own, *[_NUMBER] * (inputs - len(own)), *self.outputs]

    def infer_shape(self, params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
        pairs = list(zip(self._layouts(params, len(inputs)), [*inputs, *outputs], strict=True))
        weight = common_shape(
            [given for each, given in pairs if each.axes is Axes.ELEMENT and not each.in_bits]
        )
        found = [each.inferred_shape(weight, given, stacked=self.stacked) for each, given in pairs]
        return found[: len(inputs)], found[len(inputs) :]

    def infer_type(self, params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
        pairs = list(zip(self._layouts(params, len(inputs)), [*inputs, *outputs], strict=True))
        for each, given in pairs[: len(inputs)]:
            if (
                each is not _NUMBER
                and not each.in_bits
                and given is not None
                and not is_float(given)
            ):
                raise OpregTypeError(f"{each.name} must hold floats, not {given}")
        weight = first_known([given for each, given in pairs if each.dtype is Width.SAME])
        found = [
            given if each is _NUMBER else each.inferred_dtype(weight, given)
            for each, given in pairs
        ]
        return found[: len(inputs)], found[len(inputs) :]

    def infer_storage(self, params: Params, stypes: Sequence[str]) -> list[str] | None:
        """The sparse kernel needs a sparse gradient. The weight and states may be row_sparse."""
        layouts = self._layouts(params, len(stypes))
        found = self._sparse_outputs(layouts, stypes)
        for each, stype in zip(layouts, stypes, strict=False):
            if found is None and each.initial and stype != "default":
                raise OpregTypeError(
                    f"{each.name} does not start at zero, so it can be {stype} only in a sparse "
                    "update; make it dense, or give a row_sparse gradient"
                )
        return found

    def _sparse_outputs(self, layouts: list[Layout], stypes: Sequence[str]) -> list[str] | None:
        if len(self.inputs) <= GRADIENT or self.inputs[GRADIENT].input.mutated:
            return None
        for at, (each, stype) in enumerate(zip(layouts, stypes, strict=False)):
            in_rows = at == WEIGHT or (each.input.mutated and each.axes in (Axes.ROW, Axes.ELEMENT))
            if at == GRADIENT:
                allowed = stype in REACHES
            else:
                allowed = stype == "default" or (in_rows and stype == "row_sparse")
            if not allowed:
                return None
        like_weight = [(each.axes, each.dtype) for each in self.outputs] == [
            (Axes.ELEMENT, Width.SAME)
        ]
        return [stypes[WEIGHT]] if like_weight else None

    def trace(self, name: str, params: Params, dtypes: Sequence[DType], shape: Shape) -> Trace:
        """Runs the function on traced values. The trace's arrays are the inputs, then outputs."""
        return traced_repeatably(lambda: self._trace(name, params, dtypes, shape))

    def _trace(self, name: str, params: Params, dtypes: Sequence[DType], shape: Shape) -> Trace:
        layouts, count = self._layouts(params, len(dtypes)), len(dtypes)
        outputs = self.infer_type(params, dtypes, [None] * len(self.outputs))[1]
        types = [*dtypes, *(dtypes[WEIGHT] if each is None else each for each in outputs)]
        arrays = [
            expression(
                "load", kind=Kind.SHORT if each.in_bits else Kind.REAL, axes=each.axes, value=at
            )
            for at, each in enumerate(layouts)
        ]
        own = self.present(params)
        tensors = {
            each.name: (State if each.input.mutated else Tensor)(array)
            for each, array in zip(own, arrays, strict=False)
        }
        values = self._values(params, arrays[len(own) : count])
        if SEED in values and COUNT in own:
            values[SEED] = (values[SEED] + tensors[COUNT.name] + 1) % 2**32
        real = FLOAT64 if dtypes[WEIGHT] == FLOAT64 else FLOAT32
        with setting(tracing, noted := Tracing(shape, real)):
            arguments = [tensors.get(each.name) for each in self.inputs]
            returned = self.function(*arguments, **{key: values[key] for key in self.keywords})
        results = returned if isinstance(returned, tuple) else (returned,)
        if returned is None or len(results) != len(self.outputs):
            raise OpregTypeError(
                f"the rule must return {len(self.outputs)} value(s), the new weight first"
            )

        stores = {}
        for at, (state, tensor) in enumerate(tensors.items()):
            if isinstance(tensor, State):
                check_written(state, tensor)
            if tensor.expression is not arrays[at]:
                wide = FLOAT64 if types[at] == FLOAT64 else real
                stores[at] = tensor if layouts[at].in_bits else _flushed(tensor, wide)
        stores.update(enumerate((Tensor(as_expression(each)) for each in results), count))
        streams = 2 * sum(each.encoding is Encoding.CODES for each in layouts)
        for at, value in stores.items():
            layout = layouts[at]
            if value.expression.axes | layout.axes != layout.axes:
                whole = f"the weight's shape, not {value.expression.axes.description}"
                raise OpregTypeError(f"{layout.name} holds {_ADVICE.get(layout.axes, whole)}")
            if layout.encoding is Encoding.STOCHASTIC and types[at].itemsize == 2:
                stores[at] = round_stochastically(value, types[at], noise(values[SEED], streams))
                streams += 1
        return Trace(
            name,
            tuple(zip(arrays, types, strict=True)),
            tuple((arrays[at], value.expression) for at, value in stores.items()),
            real,
            noted.condition,
            frozenset(
                a
                for a, each in zip(arrays, layouts, strict=True)
                if each.encoding is Encoding.SCALES
            ),
        )

    def _values(self, params: Params, fed: Sequence[Expression]) -> dict[str, Any]:
        """The parameters as the rule sees them: numbers are traced, the rest are themselves."""
        runtime = tuple(param.name for param in self.params if param.runtime)
        as_arrays = (name for name in runtime if params[name] is FROM_INPUT)
        arrays = dict(zip(as_arrays, map(Tensor, fed), strict=True))
        return {**params, **traced_numbers(params, runtime), **arrays}

    def stages(
        self, name: str, params: Params, dtypes: Sequence[DType], reach: Reach | None
    ) -> Sequence[Stage]:
        """Its kernels on a matrix. With a reach, they visit listed rows."""
        return stages_of(self.trace(name, params, dtypes, (2, 2)), reach, False, reach is not None)

    def kernel(
        self, name: str, params: Params, dtypes: Sequence[DType], reach: Reach | None
    ) -> Kernel:
        """The kernel that writes the weight, which is the last stage to visit the elements."""
        stages = self.stages(name, params, dtypes, reach)
        return [stage.kernel for stage in stages if stage.over is Axes.ELEMENT][-1]


def check_written(name: str, state: State) -> None:
    """`m = ...` is an easy slip for `m[...] = ...`, and would train without the state."""
    if not state._assigned:
        raise OpregTypeError(
            f"the rule never writes its state {name}; assign it as {name}[...] = value. To leave "
            f"it as it is, write {name}[...] = {name}, or annotate it as Tensor"
        )


def _flushed(state: Tensor, real: DType) -> Tensor:
    """A decaying average would stay subnormal for ever, which is slow on many processors."""
    return where(abs(state) < float(np.finfo(real).tiny), 0, state)
