"""The arrays that hold a parameter's states at each precision, and conversion between them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from nd.update.method import Setup
from opreg.core.dtypes import FLOAT32, FLOAT64, DType, named, widened
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.inference import Shape
from opreg.core.record import Op
from opreg.kernel.expression import Axes
from opreg.kernel.tracer import State, Tensor
from opreg.rules import variants
from opreg.rules.launches import Matrix
from opreg.rules.layouts import Layout, Width
from opreg.rules.update import record_of
from opreg.runtime.dispatch import plan_for
from opreg.storage import Dense, Spec, Storage, converted, zeros

MASTER = "master_weight"
NARROWEST = 3
"""In shorter rows, codes and their scales would take as much room as bfloat16."""


def state_specs(setup: Setup, weight: Spec, *, by_rows: bool = False) -> list[tuple[Layout, Spec]]:
    """The states of a weight in the op's order, with any master weight last.

    by_rows says that the elements of a vector are updated one by one, so cannot share a scale.
    """
    setup.recipe.check(weight.shape)
    narrow, wide = setup.handling.state_dtype, widened(weight.dtype)
    narrow, stacked = None if narrow == "float32" else narrow, setup.recipe.op.rule.stacked
    if setup.handling.state_dtype and weight.dtype == FLOAT64:
        raise OpregTypeError("state_dtype is for parameters of 32 bits or fewer, not float64")
    flat = len(weight.shape) == 1 and not by_rows
    width = weight.size if flat else Matrix.of(weight.shape, stacked=stacked).columns

    def stored(layout: Layout) -> tuple[Layout, ...]:
        in_codes = narrow == "int8" and width >= NARROWEST and variants.fits_eight_bits(layout)
        return variants.codes_and_scales(layout) if in_codes else (layout,)

    def spec_of(layout: Layout) -> Spec:
        dtype: DType = FLOAT64 if layout.axes is Axes.GLOBAL else wide
        if not isinstance(layout.dtype, Width):
            dtype = layout.dtype
        elif narrow and variants.fits_eight_bits(layout):
            dtype = named("bfloat16")
        return weight.but(shape=layout.shape_for(weight.shape, stacked=stacked), dtype=dtype)

    mastered = weight.dtype != wide and not setup.handling.stochastic_rounding
    layouts = setup.recipe.states(weight.shape) + [variants.MASTER.named(MASTER)] * mastered
    return [(each, spec_of(each)) for layout in layouts for each in stored(layout)]


def other_forms(setup: Setup, shape: Shape) -> dict[str, tuple[Layout, Layout]]:
    """For each state that can be kept in 8 bits, its codes and its scales."""
    states = filter(variants.fits_eight_bits, setup.recipe.states(shape))
    return {each.name: variants.codes_and_scales(each) for each in states}


def _swap(values: Tensor, state: State) -> Tensor:
    old, state[...] = state[...], values
    return old


@functools.cache
def _swapping(stacked: bool) -> Op:
    op = record_of(_swap, "recode", stacked=stacked)
    return variants.in_eight_bits(variants.rounding_stochastically(op))


def swapped(values: Storage, codes: Storage, scales: Storage, *, stacked: bool) -> Storage:
    """Encodes values into codes and scales, and gives what those held before."""
    op, values = _swapping(stacked), converted(values, values.spec.but(dtype=FLOAT32))
    inputs, params = [values, codes, scales], op.parse({})
    return plan_for(op, params, [each.spec for each in inputs]).run(params, inputs, [values])[0]


def recoded(
    state: Mapping[str, Any],
    setup: Setup,
    weight: Spec,
    wanted: Mapping[str, Spec],
    storage_of: Callable[[Any], Dense],
) -> dict[str, Storage]:
    """The wanted arrays that a state lacks, because it has their values in the other form."""
    found, stacked = dict[str, Storage](), setup.recipe.op.rule.stacked
    for name, layouts in other_forms(setup, weight.shape).items():
        names = [each.name for each in layouts]
        held = [state.get(each) for each in names]
        if (held[0] is None) != (held[1] is None):
            raise OpregValueError(f"{names[0]} and {names[1]} must come together")
        if name in wanted and state.get(name) is None and held[0] is not None:
            sources = map(storage_of, held)
            copies = [converted(each, each.spec.but(ctx=weight.ctx)) for each in sources]
            found[name] = swapped(zeros(weight), *copies, stacked=stacked)
        elif name not in wanted and state.get(name) is not None and held[0] is None:
            found.update({each: zeros(wanted[each]) for each in names})
            source = storage_of(state[name])
            values = converted(source, source.spec.but(ctx=weight.ctx))
            swapped(values, *(found[each] for each in names), stacked=stacked)
    return found
