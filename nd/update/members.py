"""One parameter with its states, as kernels see them."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Generic

from numpy.typing import NDArray

from nd.update.front import A, Front
from nd.update.method import Setup
from nd.update.precision import MASTER, other_forms, recoded, state_specs
from nd.update.sharding import Gathered, splits_of, with_whole_blocks
from opreg.core.dtypes import FLOAT64, is_float
from opreg.core.errors import OpregTypeError, OpregValueError, placed
from opreg.core.inference import Shape
from opreg.core.params import Params
from opreg.core.parsers import Int, parsed
from opreg.core.record import Op
from opreg.device.context import activated
from opreg.kernel.expression import Axes
from opreg.rules import variants
from opreg.rules.counting import counting
from opreg.rules.layouts import Layout
from opreg.rules.update_rule import SEED
from opreg.rules.update_runners import DenseUpdate
from opreg.runtime.dispatch import Plan, plan_for
from opreg.storage import Dense, Spec, Storage, assign

STEP = "step"
__all__ = ["MASTER", "STEP", "Member", "check_state", "check_weight", "count_of", "state_specs"]


def check_weight(spec: Spec) -> None:
    if not is_float(spec.dtype):
        raise OpregTypeError(f"it must hold floats, not {spec.dtype}")


def check_state(name: str, shape: Shape, wanted: Shape) -> None:
    if shape != wanted:
        raise OpregValueError(f"{name} has shape {shape}, but the parameter needs {wanted}")


def count_of(value: Any) -> int:
    """A step count, from a number or from an array of one element."""
    value = value.asnumpy() if hasattr(value, "asnumpy") else value
    single = hasattr(value, "item") and all(size == 1 for size in value.shape)
    count: int = parsed(STEP, Int(0, 2**53), value.item() if single else value)
    return count


def _op_for(setup: Setup, weight: Spec, states: Sequence[Layout]) -> Op:
    """The recipe's op, for states that are stored in this way."""
    op = variants.with_wide_states(variants.with_any_gradient(setup.recipe.op))
    mastered = any(each.name == MASTER for each in states)
    if mastered:
        op = variants.with_master(op, weight.dtype)
    narrow = setup.handling.state_dtype not in (None, "float32")
    if narrow or (weight.dtype.itemsize == 2 and not mastered):
        op = variants.rounding_stochastically(op)
    if any(each.in_bits for each in states):
        op = variants.in_eight_bits(op)
    return variants.handling_gradients(op) if setup.handled else op


class Member(Generic[A]):
    """Making one changes nothing: `entries` is what its parameter's state is to hold."""

    def __init__(
        self,
        front: Front[A],
        setup: Setup,
        param: A,
        state: Mapping[str, Any],
        shared: dict[str, Any],
        *,
        by_rows: bool = False,
    ) -> None:
        """shared has the states that all parameters share."""
        self._front, self._param = front, param
        self.weight = weight = front.memory(param)
        check_weight(weight.spec)
        if not getattr(weight.array.flags, "writeable", True):
            raise OpregValueError("it is read-only")
        split = front.shard(param)
        self.shard = split if split and split.axes else None
        setup = with_whole_blocks(setup, self.shard)
        try:
            specs = state_specs(setup, weight.spec, by_rows=by_rows)
        except OpregValueError:  # The shape that was refused may not be the one that users see.
            front.check_real(param)
            raise
        self.op = _op_for(setup, weight.spec, [layout for layout, _ in specs])
        self.noise = (split.number if split else 0) if SEED in self.op.params_by_name else None
        self.flat_codes = len(weight.spec.shape) == 1 and any(each.in_bits for each, _ in specs)
        self.flags = setup.recipe.flags(weight.spec.shape)

        wanted = {layout.name: spec for layout, spec in specs}
        forms = other_forms(setup, weight.spec.shape)
        layouts = [*setup.recipe.states(weight.spec.shape), *itertools.chain(*forms.values())]
        self.outdated = {each.name for each in layouts} - wanted.keys()
        """The names of its states at other precisions."""
        self._splits = splits_of(split, setup, [*layouts, *(layout for layout, _ in specs)])
        found: dict[str, A] = {}
        for name in (*wanted, *sorted(self.outdated)):
            if (old := state.get(name)) is not None:
                old = front.state_for(param, old)
                found[name] = self._splits[name].fitted(old) if split else old
        has_other_form = not self.outdated.isdisjoint(found) or any(e.in_bits for e, _ in specs)
        converted = (
            recoded(found, setup, weight.spec, wanted, front.storage) if has_other_form else {}
        )
        arrays: dict[str, A] = {}
        self.operands: dict[str, Dense] = {}
        """The memory of each state, by its name."""
        for layout, spec in specs:
            common = shared if layout.axes is Axes.GLOBAL else {}
            old = common.get(layout.name, found.get(layout.name))
            array, self.operands[layout.name] = self._state(
                layout, spec, old, converted.get(layout.name)
            )
            arrays[layout.name] = common[layout.name] = array
        self.states = list(arrays.values())
        self._axes: list[int] | None = None

        # The count is the age of the states. PyTorch's SGD keeps none; its buffer means one step.
        own = {each.name for each, _ in specs if each.input.mutated} - {MASTER}
        begun = bool(converted or own & found.keys())
        count = state.get(STEP, int(begun)) if begun or not own else 0
        self.cell: NDArray[Any] | None = None
        """The memory of its count, unless kernels do the counting."""
        self._clock: list[Dense] = []
        """If they do: the count, any rate that is an array, and any veto."""
        if setup.counted:
            rate, veto = setup.counted.rate, setup.counted.veto
            self.op = counting(self.op, setup.counted.formulas, veto is not None)
            self.states.append(count := self._count_beside(count))
            self._clock = [front.storage(count), *filter(None, [rate, veto])]
        else:
            count, self.cell = front.counter(state.get(STEP), count_of(count))
        self.entries = {STEP: count, **arrays}

    def _count_beside(self, old: Any) -> Any:
        """The count as an array beside the weight. A captured step may point to the old one."""
        wanted = self.weight.spec.but(shape=(), dtype=FLOAT64)
        if isinstance(old, type(new := self._front.zeros(self._param, (), FLOAT64))):
            with contextlib.suppress(OpregTypeError):
                if self._front.storage(old).spec is wanted:
                    return old
        with activated(wanted.ctx):
            self._front.storage(new).array.fill(count_of(old))
        return new

    def _state(
        self, layout: Layout, wanted: Spec, old: A | None, source: Storage | None
    ) -> tuple[A, Dense]:
        """Keeps a state that suits the weight, or else makes it. Gives its memory too."""
        with placed(layout.name):
            source = source if old is None else self._front.memory(old)
        if source is not None:
            if not layout.input.mutated and is_float(source.spec.dtype):
                wanted = wanted.but(dtype=source.spec.dtype)  # A copy would miss users' writes.
            if old is not None and isinstance(source, Dense) and source.spec is wanted:
                return old, source
            check_state(layout.name, source.spec.shape, wanted.shape)
            if source.spec.dtype != wanted.dtype and not (
                is_float(source.spec.dtype) and is_float(wanted.dtype)
            ):
                raise OpregTypeError(f"{layout.name} holds {source.spec.dtype}, not {wanted.dtype}")
        new = self._front.zeros(self._param, wanted.shape, wanted.dtype)
        if source is not None or layout.initial == "weight":
            if old is not None or source is None:
                source = self._front.storage(self._param if old is None else old)
            check_state(layout.name, wanted.shape, source.spec.shape)
            assign(self._front.memory(new), source)
        elif layout.initial:
            with activated(wanted.ctx):
                self._front.memory(new).array[...] = layout.initial
        state: A = self._splits[layout.name].spread(new) if self._splits else new
        return state, self._front.memory(state)

    def must_go_by_rows(self, keywords: Mapping[str, object], gradient: Storage) -> bool:
        """Whether this update takes a vector's elements one by one, which its codes cannot be."""
        runner = self.planned(self.op.parse(keywords), gradient)[0].runner
        stages = runner.stages if isinstance(runner, DenseUpdate) else ()
        return any(stage.kernel.by_rows and not stage.kernel.ragged for stage in stages)

    def inputs(self, gradient: Storage) -> list[Storage]:
        return [self.weight, gradient, *self.operands.values(), *self._clock]

    def planned(self, params: Params, gradient: Storage) -> tuple[Plan, list[Storage]]:
        """The plan for such a gradient, and the inputs. The weight, first, is the output too."""
        for field, noun in (("shape", "shape"), ("dtype", "dtype"), ("ctx", "device")):
            given, wanted = getattr(gradient.spec, field), getattr(self.weight.spec, field)
            if given != wanted and not (field == "dtype" and self._front.mixes_dtypes):
                raise OpregValueError(f"it has {noun} {wanted}, but its gradient has {given}")
        inputs, self._axes = self.inputs(gradient), None
        plan = plan_for(self.op, params, [self.arranged(each).spec for each in inputs])
        runner, strides = plan.runner, self.weight.array.strides
        if isinstance(runner, DenseUpdate) and runner.fixed_axes > 1:
            self._front.check_real(self._param)
        if self.shard:
            states = map(self._splits.get, list(self.entries)[1:])
            splits = [self.shard, self.shard, *states, *[None] * len(self._clock)]
            if gathered := Gathered.if_needed(self.op, params, inputs, splits):
                return gathered, inputs
        if type(runner) is DenseUpdate and not self.weight.plain:
            # In the order of its memory, a transposed or channels-last weight needs no copy.
            fixed, axes = runner.fixed_axes, range(len(strides))
            self._axes = [*axes[:fixed], *sorted(axes[fixed:], key=lambda axis: -strides[axis])]
            plan = plan_for(self.op, params, [self.arranged(each).spec for each in inputs])
        return plan, list(map(self.arranged, inputs))

    def arranged(self, storage: Storage) -> Storage:
        """An input as the last plan sees it."""
        if not isinstance(storage, Dense):
            return storage
        if not self.weight.spec.shape:  # One row, so that rules with a state per row apply.
            return storage.view(storage.array.reshape(1))
        if self._axes and len(storage.spec.shape) == len(self._axes):
            return storage.view(storage.array.transpose(self._axes))
        return storage
