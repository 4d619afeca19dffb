"""The record that declares an operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from opreg.core.errors import OpregError, OpregTypeError, OpregValueError, did_you_mean
from opreg.core.inference import (
    InferShape,
    InferStorage,
    InferType,
    dense_only,
    same_shape,
    same_type,
)
from opreg.core.params import FROM_INPUT, REQUIRED, Param, Params
from opreg.core.parsers import parsed

if TYPE_CHECKING:
    from opreg.core.gradient import Gradient
    from opreg.runtime.compute import Compute

COUNT = "num_args"
"""The parameter that tells how often a variadic input repeats."""
MAX_ARITY = 100_000


@dataclass(frozen=True)
class Input:
    """One array that an op takes."""

    name: str = ""
    doc: str = ""
    mutated: bool = False
    """The op writes to it. In a graph it is an auxiliary state."""
    shape_only: bool = False
    """The op needs its shape and type, never its values."""
    on_cpu: bool = False
    """It stays on the CPU wherever the op runs."""
    when: Callable[[Params], bool] | None = None
    """For an optional input: whether a call with these parameters has it."""
    variadic: bool = False
    """It repeats num_args times."""
    init: str = ""
    """The initializer, as its dumps() gives it, of the variable that a graph makes for it."""
    or_number: str = ""
    """A parameter that takes a plain number given in its place. Its name stands for both."""


@dataclass(frozen=True)
class WhenGiven:
    """An Input's `when` that is a flag, which a call sets by giving the input."""

    flag: str

    def __call__(self, params: Params) -> bool:
        return bool(params[self.flag])


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Op:
    """All that is known of an operator. docs/custom-operators.md explains the fields."""

    name: str
    doc: str = ""
    aliases: tuple[str, ...] = ()
    inputs: tuple[Input, ...]
    params: tuple[Param, ...] = ()
    outputs: tuple[str, ...] | Callable[[Params], Sequence[str]] = ("output",)
    visible_outputs: Callable[[Params], int] | None = None
    """How many outputs users see; the rest serve the gradient."""
    infer_shape: InferShape = same_shape
    infer_type: InferType = same_type
    infer_storage: InferStorage = dense_only
    storage_by_value: bool = False
    """infer_storage reads run-time numbers, as that of `x > scalar` does."""
    compute: Mapping[tuple[str, str], Compute]
    """By device ("cpu" or "gpu") and storage ("dense" or "sparse")."""
    gradient: Gradient | None
    """None declares that the op cannot be differentiated."""
    random: bool = False
    check: Callable[[Params], None] | None = None
    """Raises if parameters that are each valid do not fit together."""
    find_param: Callable[[str], Param | None] | None = None
    """Declares open-ended keywords, such as numbered ones."""
    count_inputs: Callable[[int], Mapping[str, Any]] | None = None
    """The parameters that so many arrays imply, unless given. For variadic ops: num_args."""
    list_inputs: Callable[[Params], Sequence[Input]] | None = None
    """The inputs of a call, where `when` and `variadic` cannot describe them."""
    rule: Any = None
    """The traced rule behind the op, if it has one."""
    plans: dict[Any, Any] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<Op {self.name}>"

    @functools.cached_property
    def params_by_name(self) -> dict[str, Param]:
        return {param.name: param for param in self.params}

    @functools.cached_property
    def runtime_params(self) -> tuple[str, ...]:
        return tuple(param.name for param in self.params if param.runtime)

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        return {param.name: param.default for param in self.params}

    @property
    def mutated_inputs(self) -> tuple[str, ...]:
        return tuple(item.name for item in self.inputs if item.mutated)

    def parse(self, given: Mapping[str, Any]) -> Params:
        """Checks the keywords of a call, as Python values or text, and fills in the defaults."""
        values = dict(self._defaults)
        try:
            for name, value in given.items():
                values[name] = self._parse_one(name, value)
            missing = [name for name, value in values.items() if value is REQUIRED]
            if missing:
                raise OpregTypeError(f"{', '.join(missing)} must be given")
            params = Params(values, self.runtime_params)
            if self.check:
                self.check(params)
        except OpregError as error:
            raise error.within(self.name) from None
        return params

    def reparse(self, params: Params, numbers: Mapping[str, Any]) -> Params:
        """What parse gives when only run-time numbers differ from those of params, but sooner."""
        try:
            parsed = {name: self._parse_one(name, value) for name, value in numbers.items()}
            params = params.with_numbers(parsed, self.runtime_params)
            if self.check:
                self.check(params)
        except OpregError as error:
            raise error.within(self.name) from None
        return params

    def _parse_one(self, name: str, value: Any) -> Any:
        param = self.params_by_name.get(name) or (self.find_param and self.find_param(name))
        if not param:
            known = [*self.params_by_name, *(item.name for item in self.inputs)]
            raise OpregTypeError(f"there is no parameter {name!r}{did_you_mean(name, known)}")
        if value is FROM_INPUT:
            if not param.accepts_array:
                raise OpregTypeError(f"{name} must be a plain value, not an array")
            return value
        return parsed(name, param.parser, value)

    def inputs_for(self, params: Params) -> list[Input]:
        """The inputs of one call: the declared ones, then the parameters that came as arrays."""
        found: list[Input] = []
        for item in self.list_inputs(params) if self.list_inputs else self.inputs:
            if item.variadic:
                if params[COUNT] > MAX_ARITY:
                    raise OpregValueError(f"{self.name}: {COUNT} may be {MAX_ARITY} at most")
                found += [replace(item, name=f"arg{i}") for i in range(params[COUNT])]
            elif item.when is None or item.when(params):
                found.append(item)
        return found + [Input(name) for name in self.runtime_params if params[name] is FROM_INPUT]

    def outputs_for(self, params: Params) -> Sequence[str]:
        """The names of one call's outputs, hidden ones included."""
        return self.outputs(params) if callable(self.outputs) else self.outputs

    def visible_count(self, params: Params) -> int:
        if self.visible_outputs:
            return self.visible_outputs(params)
        return len(self.outputs_for(params))
