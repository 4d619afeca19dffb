"""One parameter with its states, as kernels see them."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from nd.optim.front import Front
from operators.recipes import Slot
from opreg import Op
from opreg.core.dtypes import FLOAT64, DType, is_float, named, widened
from opreg.core.errors import OpregTypeError, OpregValueError, placed
from opreg.core.inference import Shape
from opreg.core.params import Params
from opreg.core.parsers import Int, parsed
from opreg.device.context import activated
from opreg.kernel.batches import Vacancy
from opreg.kernel.program import Launch
from opreg.rules.update import variant_of
from opreg.runtime.compute import Step
from opreg.runtime.dispatch import Plan, plan_for
from opreg.storage import Dense, RowSlices, RowSparse, Spec, Storage, assign

STEP, MASTER = "step", "master_weight"


class Setup(NamedTuple):
    """All of a group's options that decide which states and kernels its parameters have."""

    op: Op
    slots: tuple[Slot, ...]
    stochastic_rounding: bool
    narrow_states: bool
    scaled: bool


@functools.cache
def _variant(op: Op, master: bool, stochastic: bool, scaled: bool) -> Op:
    return variant_of(
        op,
        op.name,
        master=master,
        following=master,
        mixed=True,
        stochastic=stochastic,
        scaled=scaled,
    )


def check_weight(spec: Spec) -> None:
    if not is_float(spec.dtype):
        raise OpregTypeError(f"it must hold floats, not {spec.dtype}")


def check_state(name: str, shape: Shape, wanted: Shape) -> None:
    if shape != wanted:
        raise OpregValueError(f"{name} has shape {shape}, but the parameter needs {wanted}")


def count_of(value: Any) -> int:
    """A step count, from a number or from an array of one element."""
    single = hasattr(value, "item") and all(size == 1 for size in value.shape)
    count: int = parsed(STEP, Int(0, 2**53), value.item() if single else value)
    return count


class Member:
    """Making one changes nothing: `entries` is what its parameter's state is to hold."""

    def __init__(
        self, front: Front, setup: Setup, param: Any, state: Mapping[str, Any], cell: Any
    ) -> None:
        self._front, self._param = front, param
        weight = front.storage(param)
        self.spec = spec = weight.spec
        check_weight(spec)
        if not getattr(weight.array.flags, "writeable", True):
            raise OpregValueError("it is read-only")
        if setup.narrow_states and spec.dtype == FLOAT64:
            raise OpregTypeError("state_dtype is for parameters of 32 bits or fewer, not float64")
        short, wide = spec.dtype.itemsize == 2, widened(spec.dtype)
        master = short and not setup.stochastic_rounding
        stochastic = setup.narrow_states or (short and not master)
        self.op = _variant(setup.op, master, stochastic, setup.scaled)

        # The count is the age of the states. PyTorch's SGD keeps none; its buffer means one step.
        begun = any(state.get(slot.name) is not None for slot in setup.slots)
        cell[...] = count_of(state.get(STEP, int(begun))) if begun or not setup.slots else 0
        self.entries = {STEP: front.counter(cell)}
        self._operands = [weight]
        for slot in setup.slots:
            dtype = named("bfloat16") if setup.narrow_states and not slot.per_row else wide
            self._add(slot, state.get(slot.name), dtype)
        if master:
            self._add(Slot(MASTER, 0.0, False), state.get(MASTER), wide)
            if state.get(MASTER) is None:
                assign(self._operands[-1], weight)
        self.states = list(self.entries.values())[1:]
        self._launch: tuple[Any, Launch | None] = (None, None)

    def _add(self, slot: Slot, old: Any, dtype: DType) -> None:
        """Keeps a state that suits the weight, and otherwise makes or converts it."""
        wanted = self.spec.but(shape=slot.shape_for(self.spec.shape), dtype=dtype)
        with placed(slot.name):
            found = None if old is None else self._front.storage(old)
        if found is None or found.spec is not wanted:
            check_state(
                slot.name, wanted.shape if found is None else found.spec.shape, wanted.shape
            )
            old = self._front.zeros(self._param, wanted.shape, dtype)
            source, found = found, self._front.storage(old)
            if source is not None:
                assign(found, source)
            elif slot.initial:
                with activated(wanted.ctx):
                    found.array[...] = slot.initial
        self.entries[slot.name] = old
        self._operands.append(found)

    def step(self, params: Params, gradient: Storage) -> Step:
        """The update by any gradient, with every check made."""
        plan, inputs = self._planned(params, gradient)
        if isinstance(gradient, RowSparse | RowSlices) and self._separate_from(gradient.values):
            return plan.runner.prepare(params, inputs, inputs[:1])
        return plan.prepare(params, inputs, inputs[:1])

    def _separate_from(self, values: Dense) -> bool:
        """Whether all lie plainly and apart. A plan is slow to see that in borrowed memory."""
        operands = [values, *self._operands]
        spans = sorted((each.address, each.address + each.array.nbytes) for each in operands)
        return all(each.plain for each in operands) and all(
            stop <= start for (_, stop), (start, _) in itertools.pairwise(spans)
        )

    def launch(self, params: Params, layout: Any, gradient: Any) -> Launch | None:
        """The update by any gradient of this layout, if one kernel can do it in place.

        The caller sees to it that nothing overlaps.
        """
        if self._launch[0] != (layout, params.static):
            plan, inputs = self._planned(params, self._front.gradient(gradient))
            launch: Any = None
            if all(isinstance(each, Dense) and each.plain for each in inputs):
                inputs[1] = Vacancy(inputs[1].spec)
                launch = plan.runner.prepare(params, inputs, inputs[:1])
            self._launch = (layout, params.static), launch
        return self._launch[1]

    def _planned(self, params: Params, gradient: Storage) -> tuple[Plan, list[Any]]:
        for field, noun in (("shape", "shape"), ("dtype", "dtype"), ("ctx", "device")):
            given, wanted = getattr(gradient.spec, field), getattr(self.spec, field)
            if given != wanted:
                raise OpregValueError(f"it has {noun} {wanted}, but its gradient has {given}")
        inputs: list[Any] = [self._operands[0], gradient, *self._operands[1:]]
        if not self.spec.shape:  # One row, so that rules with a state per row apply.
            inputs = [each.view(each.array.reshape(1)) for each in inputs]
        plan = plan_for(self.op, params, [each.spec for each in inputs])
        if isinstance(gradient, Dense) and not inputs[0].plain:
            inputs = _in_memory_order(inputs, by_rows=plan.runner.kernel.by_rows)  # type: ignore[attr-defined]
            plan = plan_for(self.op, params, [each.spec for each in inputs])
        return plan, inputs


def _in_memory_order(inputs: list[Dense], *, by_rows: bool) -> list[Dense]:
    """Views in which a transposed or channels-last weight is contiguous, so it needs no copy."""
    strides = inputs[0].array.strides
    axes = sorted(range(len(strides)), key=lambda axis: (axis > 0 or not by_rows, -strides[axis]))
    return [
        each.view(each.array.transpose(axes)) if each.array.ndim == len(axes) else each
        for each in inputs
    ]
