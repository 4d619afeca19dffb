"""An update rule: how it is inferred, and how it becomes a kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opreg.core.dtypes import FLOAT32, FLOAT64, DType, is_float, widened
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.inference import Shapes, Types, common_shape, first_known, is_known, size_of
from opreg.core.params import FROM_INPUT, Params
from opreg.kernel.expression import Expression, Level
from opreg.kernel.functions import where
from opreg.kernel.program import Kernel, Operand, Reach, load, scalar
from opreg.kernel.rounding import noise, round_stochastically, rounds_to
from opreg.kernel.tracer import RowState, State, Tensor, as_expression
from opreg.storage import ORDERED_SLICES, SUMMED_SLICES

WEIGHT, GRADIENT = 0, 1
LAZY, SEED, SCALE = "lazy_update", "seed", "gradient_scale"
REACHES = {"row_sparse": Reach.DIRECT, SUMMED_SLICES: Reach.SUMMED, ORDERED_SLICES: Reach.IN_TURN}
"""How the row driver reads each storage type of a sparse gradient."""


@dataclass(frozen=True)
class UpdateRule:
    """A function (weight, gradient, *others, **params) that returns the new weight."""

    function: Callable[..., Any]
    names: tuple[str, ...]
    classes: tuple[type[Tensor], ...]
    """Tensor, State or RowState, for each input of the op."""
    keywords: tuple[str, ...]
    numbers: tuple[str, ...]
    """The op's run-time parameters."""
    outputs: int = 1
    master: bool = False
    """The last input is a float32 copy of the weight, which the rule sees in its place."""
    mixed: bool = False
    """States may have another float type than the weight."""
    stochastic: bool = False
    """Values stored in 16 bits are rounded stochastically."""
    scaled: bool = False
    """The gradient is multiplied by a run-time number before the rule sees it."""
    following: bool = False
    """The master copy gives way wherever something else has written to the weight."""

    def infer_shape(self, params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
        whole = [s for s, kind in zip(inputs, self.classes, strict=False) if kind is not RowState]
        shape = common_shape([*whole, *outputs])
        if shape == () and RowState in self.classes:
            raise OpregValueError("a weight of rank 0 has no rows")
        found = []
        for kind, given in zip(self.classes, inputs, strict=False):
            # A state per row may be a vector or, as in MXNet, a column.
            per_row = shape and (shape[0], *(1,) * (len(given or (0,)) - 1))
            found.append(per_row if kind is RowState else shape)
        for given in inputs[len(self.classes) :]:
            found.append(
                given if given is not None and is_known(given) and size_of(given) == 1 else (1,)
            )
        return found, [shape] * len(outputs)

    def infer_type(self, params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
        own = list(zip(inputs, self.classes, strict=False))
        loose = [kind is not Tensor and (self.master or self.mixed) for _, kind in own]
        dtype = first_known(
            [*(t for t, free in zip(inputs, loose, strict=False) if not free), *outputs]
        )
        for name, (given, _) in zip(self.names, own, strict=True):
            if given is not None and not is_float(given):
                raise OpregTypeError(f"{name} must hold floats, not {given}")
        wide = None if dtype is None else widened(dtype)
        found: list[DType | None] = []
        for (given, _), free in zip(own, loose, strict=True):
            narrow = self.mixed and given is not None and given.itemsize == 2 and dtype != FLOAT64
            found.append(dtype if not free else given if narrow else wide)
        if self.master:
            found[len(own) - 1] = wide
        return [*found, *inputs[len(own) :]], [dtype] * len(outputs)

    def infer_storage(self, params: Params, stypes: Sequence[str]) -> list[str] | None:
        """The sparse kernel needs a sparse gradient. The weight and states may be row_sparse."""
        if len(self.classes) <= GRADIENT or self.classes[GRADIENT] is not Tensor:
            return None
        for at, stype in enumerate(stypes):
            written = at == WEIGHT or (at < len(self.classes) and self.classes[at] is not Tensor)
            allowed = REACHES if at == GRADIENT else ("default", "row_sparse")[: 1 + written]
            if stype not in allowed:
                return None
        return [stypes[WEIGHT]] if self.outputs == 1 else None

    def kernel(
        self, name: str, params: Params, dtypes: Sequence[DType], reach: Reach | None
    ) -> Kernel:
        """The kernel on the inputs, then the outputs. With a reach, it visits listed rows."""
        operands = [self._operand(at, dtype, reach) for at, dtype in enumerate(dtypes)]
        operands += [operands[WEIGHT]] * self.outputs
        tensors = [kind(load(at, operands[at])) for at, kind in enumerate(self.classes)]
        values = self._values(params, operands)
        arguments = self._arguments(tensors, values, dtypes[WEIGHT])
        returned = self.function(*arguments, **{key: values[key] for key in self.keywords})
        results = returned if isinstance(returned, tuple) else (returned,)
        if returned is None or len(results) != self.outputs:
            raise OpregTypeError(
                f"the rule must return {self.outputs} value(s), the new weight first"
            )
        if self.master:
            tensors[-1][...] = results[0]

        real = FLOAT64 if dtypes[WEIGHT] == FLOAT64 else FLOAT32
        stores = [
            (at, self._settled(at, state, real))
            for at, state in enumerate(tensors)
            if isinstance(state, State) and state.expression is not load(at, operands[at])
        ]
        stores += [(at, as_expression(result)) for at, result in enumerate(results, len(dtypes))]
        if self.stochastic:
            stores = self._rounded(stores, operands, values[SEED], len(dtypes))
        return Kernel(name, tuple(operands), tuple(stores), real)

    def _arguments(
        self, tensors: list[Tensor], values: dict[str, Any], dtype: DType
    ) -> list[Tensor]:
        arguments = [tensors[-1][...], *tensors[1:-1]] if self.master else list(tensors)
        if self.following:
            master, weight = arguments[WEIGHT], tensors[WEIGHT]
            arguments[WEIGHT] = where(rounds_to(master, weight, dtype), master, weight)
        if self.scaled:
            arguments[GRADIENT] = values[SCALE] * arguments[GRADIENT]
        return arguments

    def _operand(self, at: int, dtype: DType, reach: Reach | None) -> Operand:
        if at >= len(self.classes):
            return Operand(dtype, Level.UNIFORM)
        level = Level.ROW if self.classes[at] is RowState else Level.ELEMENT
        if reach is None:
            return Operand(dtype, level)
        return Operand(dtype, level, reach if at == GRADIENT else Reach.INDEXED)

    def _values(self, params: Params, operands: Sequence[Operand]) -> dict[str, Any]:
        """The parameters as the rule sees them: numbers are traced, the rest are themselves."""
        values, at = dict(params), len(self.classes)
        for number, name in enumerate(self.numbers):
            if params[name] is FROM_INPUT:
                values[name] = Tensor(load(at, operands[at]))
                at += 1
            elif params[name] is not None:
                values[name] = scalar(number)
        return values

    def _settled(self, at: int, state: State, real: DType) -> Expression:
        """A decaying average would stay subnormal for ever, which is slow on many processors."""
        if self.classes[at] is RowState and state.expression.level is Level.ELEMENT:
            raise OpregTypeError(f"{self.names[at]} holds one value a row: use row_mean or row_sum")
        return where(abs(state) < float(np.finfo(real).tiny), 0, state).expression

    def _rounded(
        self, stores: list[tuple[int, Expression]], operands: list[Operand], seed: Tensor, out: int
    ) -> list[tuple[int, Expression]]:
        rounded, stream = [], 0
        for at, node in stores:
            value, dtype = Tensor(node), operands[at].dtype
            if dtype.itemsize == 2 and not (self.master and at == out):
                value = round_stochastically(value, dtype, noise(seed, stream))
                stream += 1
            rounded.append((at, value.expression))
        return rounded
