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
    """One array that an op takes.

    Args:
        name: Its name, which is also its keyword in a call.
        doc: Its line of documentation.
        mutated: Whether the op writes to it. In a graph it is then an auxiliary state.
        shape_only: Whether the op needs only its shape and dtype, and never its values.
        on_cpu: Whether it stays on the CPU wherever the op runs.
        when: For an optional input, a function of the parameters that says whether a call has it.
        variadic: Whether it repeats, as often as the parameter `num_args` says.
        init: The initializer of the variable that a graph makes for it, as `dumps()` gives it.
        or_number: A parameter that takes a plain number given in the input's place. That
            parameter's name then stands for both.

    Example:
        >>> bias = mx.Input("bias", "Added at the end.", when=lambda params: not params.no_bias)
        >>> [each.name for each in mx.get_op("sgd_mom_update").inputs if each.mutated]
        ['mom']
    """

    name: str = ""
    doc: str = ""
    mutated: bool = False
    shape_only: bool = False
    on_cpu: bool = False
    when: Callable[[Params], bool] | None = None
    variadic: bool = False
    init: str = ""
    or_number: str = ""


@dataclass(frozen=True)
class WhenGiven:
    """An Input's `when` that is a flag, which a call sets by giving the input."""

    flag: str

    def __call__(self, params: Params) -> bool:
        return bool(params[self.flag])


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Op:
    """The record of an operator, from which both fronts, inference and documentation are made.

    `update_op`, `elementwise_op` and `array_op` fill it in from a function's signature.

    Args:
        name, aliases: Its name, and further names for it.
        doc: Its documentation.
        inputs: An `Input` for each array that it takes.
        params: A `Param` for each of its keywords.
        outputs: The names of its outputs, or a function of the parameters that gives them.
        visible_outputs: A function of the parameters that says how many outputs users see. The rest
            serve the gradient.
        infer_shape, infer_type: Functions `(params, inputs, outputs) -> (inputs, outputs)` that
            fill in all that follows from what is known. An unknown size, shape or dtype is None. By
            default, all inputs and outputs are alike.
        infer_storage: A function `(params, stypes)` that gives the outputs' storage types, to pick
            the sparse compute function, or None, to pick the dense one.
        compute: A compute function for each pair of a device ("cpu" or "gpu") and a storage
            ("dense" or "sparse"), as `on_every_device` gives them.
        gradient: A function `(forward, *output_gradients)` that gives a value or None for each
            input. None in its place declares that the op cannot be differentiated.
        random: Whether two calls differ, so that graphs neither merge nor drop it.
        check: A function that raises an error if parameters, each valid, do not fit together.
        find_param: A function that gives the `Param` for an open-ended keyword, such as a numbered
            one, or None.
        count_inputs: A function that gives the parameters that so many arrays imply, unless the
            call gives them. For a variadic op that is `num_args`.
        list_inputs: A function of the parameters that gives the inputs of a call, where `when` and
            `variadic` cannot describe them.
        rule: The traced rule behind the op, if it has one.
        storage_by_value: Whether `infer_storage` reads run-time numbers, as that of `x > 0.5` does.

    Example:
        >>> def rolled(xp, data, *, shift):
        ...     return xp.roll(data, shift)
        >>> op = mx.Op(
        ...     name="rolled",
        ...     inputs=(mx.Input("data"),),
        ...     params=(mx.Param("shift", mx.parsers.Int(), 1),),
        ...     compute=mx.on_every_device(mx.array_compute(rolled)),
        ...     gradient=None,
        ... )
        >>> mx.register(op)
        <Op rolled>
        >>> nd.rolled(nd.arange(3), shift=2)
        [1. 2. 0.]
        <NDArray 3 float32 @cpu(0)>
    """

    name: str
    doc: str = ""
    aliases: tuple[str, ...] = ()
    inputs: tuple[Input, ...]
    params: tuple[Param, ...] = ()
    outputs: tuple[str, ...] | Callable[[Params], Sequence[str]] = ("output",)
    visible_outputs: Callable[[Params], int] | None = None
    infer_shape: InferShape = same_shape
    infer_type: InferType = same_type
    infer_storage: InferStorage = dense_only
    compute: Mapping[tuple[str, str], Compute]
    gradient: Gradient | None
    random: bool = False
    check: Callable[[Params], None] | None = None
    find_param: Callable[[str], Param | None] | None = None
    count_inputs: Callable[[int], Mapping[str, Any]] | None = None
    list_inputs: Callable[[Params], Sequence[Input]] | None = None
    rule: Any = None
    storage_by_value: bool = False
    plans: dict[Any, Any] = field(default_factory=dict, init=False)
    inferences: dict[Any, Any] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<Op {self.name}>"

    @functools.cached_property
    def params_by_name(self) -> dict[str, Param]:
        """Each `Param`, by its keyword."""
        return {param.name: param for param in self.params}

    @functools.cached_property
    def runtime_params(self) -> tuple[str, ...]:
        """The names of the numbers that reach a kernel at run time."""
        return tuple(param.name for param in self.params if param.runtime)

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        return {param.name: param.default for param in self.params}

    @functools.cached_property
    def has_fixed_inputs(self) -> bool:
        """Whether every call has just the declared inputs."""
        varying = any(item.variadic or item.when for item in self.inputs)
        return not (varying or self.list_inputs or any(p.accepts_array for p in self.params))

    @functools.cached_property
    def mutated_inputs(self) -> tuple[str, ...]:
        """The names of the inputs that the op writes to."""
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
        if self.has_fixed_inputs:
            return list(self.inputs)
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
        """How many of one call's outputs users see."""
        if self.visible_outputs:
            return self.visible_outputs(params)
        return len(self.outputs_for(params))
