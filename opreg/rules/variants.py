"""Makes one update op of another, by wrapping its rule or changing its layouts.

None of the results is registered. Each is made once, so that it keeps its plans.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from opreg.core.dtypes import DType
from opreg.core.params import Param
from opreg.core.parsers import Bool, Float, Int, Optional, Parser
from opreg.core.record import Input, Op
from opreg.kernel.expression import Axes
from opreg.kernel.functions import isfinite, minimum, sqrt, where
from opreg.kernel.quantizing import constant_tile, decoded, encoded
from opreg.kernel.reductions import global_sum, only_if
from opreg.kernel.rounding import rounds_to
from opreg.kernel.tracer import State, Tensor, Value
from opreg.rules.layouts import Encoding, Layout, Width
from opreg.rules.update import LAZY_PARAM, op_with
from opreg.rules.update_rule import LAZY, SEED, Function, UpdateRule, check_written

MASTER = Layout(
    Input("weight32", "A float32 copy of the weight, which the rule reads.", mutated=True),
    dtype=Width.WIDE,
    initial="weight",
)
_SEED = Param(SEED, Int(0, 2**32 - 1), 0, "Seeds the rounding; vary it each step.", runtime=True)
_HANDLING = (
    Param("maximize", Bool(), False),
    Param("max_grad_norm", Optional(Float(0)), None, runtime=True),
    Param("skip_nonfinite", Bool(), False),
)


def _changed(op: Op, **changes: Any) -> Op:
    return op_with(dataclasses.replace(op.rule, **changes), op.name, op.doc)


def _states_in(rule: UpdateRule, dtype: Width) -> tuple[Layout, ...]:
    return tuple(
        dataclasses.replace(each, dtype=dtype)
        if each.input.mutated and each.dtype is Width.SAME
        else each
        for each in rule.inputs
    )


@functools.cache
def with_wide_states(op: Op) -> Op:
    """Each state may be float32 or 16-bit, whatever the weight is. By default it is wide."""
    return _changed(op, inputs=_states_in(op.rule, Width.EITHER))


@functools.cache
def with_any_gradient(op: Op) -> Op:
    """The gradient, and all else that is only read, may be any float, whatever the weight is."""
    weight, *others = op.rule.inputs
    free = (x if x.input.mutated else dataclasses.replace(x, dtype=Width.ANY) for x in others)
    return _changed(op, inputs=(weight, *free))


@functools.cache
def unbounded(op: Op) -> Op:
    """Takes floats outside the ranges that the rule declares."""

    def loosened(parser: Parser) -> Parser:
        if isinstance(parser, Optional):
            return Optional(loosened(parser.parser))
        return Float(finite=parser.finite) if type(parser) is Float else parser

    params = (dataclasses.replace(each, parser=loosened(each.parser)) for each in op.rule.params)
    return _changed(op, params=tuple(params))


@functools.cache
def with_master(op: Op, following: DType | None = None, function: Function | None = None) -> Op:
    """Adds the input weight32, which the rule sees in the weight's place, and widens the states.

    Given the weight's dtype as `following`, weight32 takes the weight's value wherever something
    else has written to the weight. A function, which takes weight32 too, replaces the rule's.
    """
    rule: UpdateRule = op.rule

    def on_master(weight: Tensor, *others: Any, **params: Any) -> Value | tuple[Value, ...]:
        *others_, master = others
        seen = master[...]
        if following is not None:
            seen = where(rounds_to(seen, weight, following), seen, weight)
        if function:
            master[...] = seen
            return function(weight, *others, **params)
        results = rule.function(seen, *others_, **params)
        master[...] = results[0] if isinstance(results, tuple) else results
        return results

    inputs = (*_states_in(rule, Width.WIDE), MASTER)
    return _changed(op, function=on_master, inputs=inputs)


@functools.cache
def rounding_stochastically(op: Op) -> Op:
    """Adds the parameter seed, for all that is stored in 16 bits but a weight with a master."""
    rule: UpdateRule = op.rule

    def noisy(layouts: tuple[Layout, ...]) -> tuple[Layout, ...]:
        return tuple(
            dataclasses.replace(each, encoding=Encoding.STOCHASTIC)
            if each.axes is Axes.ELEMENT
            else each
            for each in layouts
        )

    outputs = rule.outputs if MASTER in rule.inputs else noisy(rule.outputs)
    return _changed(op, inputs=noisy(rule.inputs), outputs=outputs, params=(*rule.params, _SEED))


def fits_eight_bits(layout: Layout) -> bool:
    """A state that tracks the weight needs the weight's precision."""
    free = layout.dtype in (Width.SAME, Width.EITHER) and layout.initial != "weight"
    return free and layout.input.mutated and layout.axes is Axes.ELEMENT


@functools.lru_cache(maxsize=256)
def codes_and_scales(state: Layout) -> tuple[Layout, Layout]:
    """They have names of their own, so that nothing can take the codes for the values."""
    codes, scales = state.named(f"{state.name}_codes"), state.named(f"{state.name}_scales")
    code, scale = constant_tile(float(state.initial))
    return (
        dataclasses.replace(codes, dtype=np.dtype("int8"), encoding=Encoding.CODES, initial=code),
        dataclasses.replace(
            scales, dtype=np.dtype("int16"), encoding=Encoding.SCALES, initial=scale
        ),
    )


@functools.cache
def in_eight_bits(op: Op) -> Op:
    """Puts codes and scales in the place of each state that fits them. The op must have a seed."""
    rule: UpdateRule = op.rule
    coded = list(map(fits_eight_bits, rule.inputs))

    def on_codes(*given: Any, **params: Any) -> Value | tuple[Value, ...]:
        arrays, seed, arguments, states = iter(given), params.pop(SEED), [], []
        for layout, in_codes in zip(rule.inputs, coded, strict=True):
            arguments.append(next(arrays))
            if in_codes and (scales := next(arrays)) is not None:
                codes, arguments[-1] = (
                    arguments[-1],
                    State(decoded(arguments[-1], scales).expression),
                )
                states.append((layout.name, arguments[-1], codes, scales))
        results = rule.function(*arguments, **params)
        for stream, (name, state, codes, scales) in enumerate(states):
            check_written(name, state)
            codes[...], scales[...] = encoded(state, seed, stream)
        return results

    pairs = zip(rule.inputs, coded, strict=True)
    inputs = (each for own, fits in pairs for each in (codes_and_scales(own) if fits else [own]))
    return _changed(op, function=on_codes, inputs=tuple(inputs), keywords=(*rule.keywords, SEED))


@functools.cache
def handling_gradients(op: Op) -> Op:
    """Adds maximize, max_grad_norm and skip_nonfinite, for an update in place.

    Both of the last need every call of the step to have a max_grad_norm, if only an infinite one.
    The square of the norm is then the step's first global sum.
    """
    rule: UpdateRule = op.rule

    def handled(
        weight: Tensor,
        grad: Tensor,
        *others: Tensor,
        maximize: bool,
        max_grad_norm: Tensor | None,
        skip_nonfinite: bool,
        **params: Any,
    ) -> Value | tuple[Value, ...]:
        if max_grad_norm is not None:
            norm = sqrt(global_sum(grad * grad))
            if skip_nonfinite:
                only_if(isfinite(norm))
            share = minimum(max_grad_norm / (norm + 1e-6), 1)
            grad = where(max_grad_norm == math.inf, 1, share) * grad
        return rule.function(weight, -grad if maximize else grad, *others, **params)

    keywords = (*rule.keywords, *(param.name for param in _HANDLING))
    return _changed(op, function=handled, params=rule.params + _HANDLING, keywords=keywords)


@functools.cache
def with_lazy_rows(op: Op) -> Op:
    """Has the parameter lazy_update, so that a step can visit only the rows that it lists."""
    return op if LAZY in op.params_by_name else _changed(op, params=(*op.rule.params, LAZY_PARAM))
