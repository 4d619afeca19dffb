"""Turns the arguments of a call into a plan, and remembers that for calls of the same kind."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nd.arrays.handle import Handle, wrap
from opreg.core.binding import bind
from opreg.core.errors import OpregError, OpregTypeError, OpregValueError
from opreg.core.params import Params
from opreg.core.record import Op
from opreg.device.context import Context, as_context, current_context
from opreg.runtime.dispatch import Plan, plan_for
from opreg.runtime.numbers import REALS
from opreg.storage import Dense

MAX_REMEMBERED = 512  # per op, so that ever-changing shapes do not leak
CONSTANTS = REALS | {bool, str, type, type(None), np.int32, np.int64, Context}
"""Types whose values cannot change, and hold no array."""


def is_foreign(value: object) -> bool:
    """Whether value is a NumPy or CuPy array."""
    cupy = sys.modules.get("cupy")
    return isinstance(value, np.ndarray) or (cupy is not None and isinstance(value, cupy.ndarray))


def borrowed(op: Op, foreign: Any) -> Handle:
    """An array over the memory of a NumPy or CuPy array."""
    try:
        return wrap(Dense.sharing(foreign))
    except OpregError as error:
        raise error.within(op.name) from None


class _Place(NamedTuple):
    """Stands for the array with this number, while a call is being bound."""

    number: int


class _Known(NamedTuple):
    params: Params
    plan: Plan
    order: Sequence[int] | None
    """The number of the array for each input, unless they came in that order."""
    numbers: Mapping[str, Any]
    """The run-time numbers that params was parsed from."""


class Resolver:
    """Binds, parses and plans the calls of one op. It keeps specs and parameters, never arrays."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self._known: dict[tuple[Any, ...], _Known] = {}
        self._runtime = frozenset(op.runtime_params)
        self._placed = any(not item.on_cpu and not item.when for item in op.inputs)
        self._variadic = bool(op.list_inputs) or any(item.variadic for item in op.inputs)

    def resolve(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Params, Plan, list[Handle]]:
        """The parameters, the plan and the inputs in their declared order."""
        key: list[Any] = [] if self._placed else [current_context()]
        arrays, numbers = [], {}
        for value in args:
            if isinstance(value, Handle):
                arrays.append(value)
                key.append(value._storage.spec)
            else:
                key += type(value), value
        for name, value in keywords.items():
            if name in self._runtime and type(value) in REALS:
                numbers[name] = value
                key.append(name)
            elif name in self._runtime and _are_reals(value):
                numbers[name] = tuple(value)
                key += name, len(value)
            elif isinstance(value, Handle):
                arrays.append(value)
                key += name, value._storage.spec
            else:
                key += name, type(value), value
        try:
            known = self._known[tuple(key)]
        except (KeyError, TypeError):  # The latter for values that cannot be hashed.
            known = None
        if known is None:
            if any(map(is_foreign, (*args, *keywords.values()))):
                return self.resolve(*self._without_foreign(args, keywords))
            known = self._learn(args, keywords, numbers)
            varies = self.op.storage_by_value and any(
                a._storage.spec.stype != "default" for a in arrays
            )
            if not varies and all(map(_is_rememberable, (*args, *keywords.values()))):
                if len(self._known) >= MAX_REMEMBERED:
                    self._known.clear()
                with contextlib.suppress(TypeError):  # A list that is not of run-time numbers.
                    self._known[tuple(key)] = known
        params, plan, order, parsed = known
        for name, value in numbers.items():
            if value is not parsed[name]:
                params = self.op.reparse(params, numbers)
                break
        return params, plan, arrays if order is None else [arrays[at] for at in order]

    def _without_foreign(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """A NumPy or CuPy array is borrowed where an input goes, and elsewhere spells a value."""
        op = self.op

        def replaced(value: Any, is_input: bool) -> Any:
            if not is_foreign(value):
                return value
            return borrowed(op, value) if is_input else value.tolist()

        def takes_array(name: str) -> bool:
            return name not in op.params_by_name or op.params_by_name[name].accepts_array

        return (
            [replaced(v, self._variadic or at < len(op.inputs)) for at, v in enumerate(args)],
            {name: replaced(value, takes_array(name)) for name, value in keywords.items()},
        )

    def _learn(
        self, args: Sequence[Any], keywords: Mapping[str, Any], numbers: Mapping[str, Any]
    ) -> _Known:
        op, specs = self.op, []

        def placed(value: Any) -> Any:
            if not isinstance(value, Handle):
                return value
            specs.append(value._storage.spec)
            return _Place(len(specs) - 1)

        positional = [placed(value) for value in args]
        named = {name: placed(value) for name, value in keywords.items()}
        ctx = named.pop("ctx", None)
        named.pop("name", None)  # As in MXNet, so that code can serve both fronts.
        bound = bind(op, positional, named, lambda value: isinstance(value, _Place))
        for item, place in zip(bound.declared, bound.inputs, strict=True):
            if place is None:
                raise OpregTypeError(f"{op.name}: {item.name} must be given")
        order = [place.number for place in bound.inputs]
        plan = plan_for(op, bound.params, [specs[at] for at in order], as_context(ctx))
        if ctx is not None and as_context(ctx) != plan.call.ctx:
            raise OpregValueError(f"{op.name}: ctx is {ctx}, but the inputs are on {plan.call.ctx}")
        return _Known(bound.params, plan, None if order == [*range(len(specs))] else order, numbers)


def _are_reals(value: Any) -> bool:
    return type(value) in (tuple, list) and REALS.issuperset(map(type, value))


def is_constant(value: Any) -> bool:
    """Whether a value holds no array. Only a list of them can change."""
    return CONSTANTS.issuperset(map(type, value if type(value) in (tuple, list) else [value]))


def _is_rememberable(value: Any) -> bool:
    return is_constant(value) or isinstance(value, Handle | np.dtype)
