"""Draws calls of any op from its samples, spoils them, and finds what they should give."""

import collections
from typing import NamedTuple

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import nd
import opreg
from nd.runtime.calls import Resolver
from opreg.device.randomness import seeded
from opreg.kernel.backends import cpu_backend
from tests.samples import all_samples

FLOATS = ["float32", "float64", "float16", ml_dtypes.bfloat16]
DTYPES = [*FLOATS, "int32", "int64", "int8", "uint8", "bool"]
SPECIAL = [np.nan, np.inf, -np.inf, 0, -1, 0.5, 7, 2**31, -(2**31) - 1, 2**62]

SAMPLES = collections.defaultdict(list)
for _name, _inputs, _params in all_samples():
    SAMPLES[opreg.get_op(_name).name].append((_inputs, _params))


def cast(values, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype)


def one_other_shape(draw, inputs, params):
    at = draw(st.integers(0, len(inputs) - 1))
    shape = list(inputs[at].shape)
    place = draw(st.integers(0, len(shape)))
    shape[place : place + draw(st.integers(0, 2))] = draw(st.lists(st.integers(0, 5), max_size=1))
    inputs[at] = np.resize(inputs[at], shape)


def one_size_everywhere(draw, inputs, params):
    """The shapes tend to agree still, so this reaches the kernels: empty, or with odd tails."""
    old = draw(st.sampled_from(sorted({size for each in inputs for size in each.shape} or {1})))
    new = draw(st.sampled_from([0, 1, 17]))
    inputs[:] = [np.resize(a, [new if size == old else size for size in a.shape]) for a in inputs]


def one_other_dtype(draw, inputs, params):
    at = draw(st.integers(0, len(inputs) - 1))
    inputs[at] = cast(inputs[at], draw(st.sampled_from(DTYPES)))


def one_dtype_everywhere(draw, inputs, params):
    old, new = inputs[-1].dtype, draw(st.sampled_from(DTYPES))
    inputs[:] = [cast(each, new) if each.dtype == old else each for each in inputs]


def special_value(draw, inputs, params):
    """In an index or a label, most of these are out of range."""
    values = inputs[draw(st.integers(0, len(inputs) - 1))]
    if values.size:
        place = draw(st.integers(0, values.size - 1))
        values.flat[place] = cast(draw(st.sampled_from(SPECIAL)), values.dtype)


def other_integers(draw, inputs, params):
    names = [name for name, value in params.items() if type(value) in (int, tuple)]
    if names:
        name, small = draw(st.sampled_from(names)), st.integers(-4, 5)
        params[name] = draw(small if type(params[name]) is int else st.lists(small, max_size=3))


RESHAPING = [one_size_everywhere, one_other_shape, other_integers]
SPOILERS = [*RESHAPING, one_dtype_everywhere, one_other_dtype, special_value]


@st.composite
def calls(draw, name, spoilers):
    """The inputs and parameters of a sample, after up to two different spoilers."""
    inputs, params = draw(st.sampled_from(SAMPLES[name]))
    inputs, params = [each.copy() for each in inputs], dict(params)
    left = list(spoilers) if inputs else [other_integers]
    for _ in range(min(draw(st.sampled_from([1, 0, 1, 1, 2])), len(left))):
        left.pop(draw(st.integers(0, len(left) - 1)))(draw, inputs, params)
    return inputs, params


class Answer(NamedTuple):
    outputs: list
    states: dict
    """The new value of each mutated input, by position."""


def copy_of(values):
    return nd.from_numpy(values, zero_copy=False)


def listed(results):
    return results if isinstance(results, list) else [results]


def reference(name, inputs, params):
    """The Answer of the NumPy back end on plain copies, or None if it refuses the call."""
    arrays = [copy_of(each) for each in inputs]
    try:
        with cpu_backend("numpy"), seeded(0):
            parsed, plan, _ = Resolver(opreg.get_op(name)).resolve(arrays, params)
            outputs = plan.run(parsed, [array._storage for array in arrays])
    except opreg.OpregError:
        return None
    visible = [output.to_dense() for output in outputs[: plan.visible]]
    return Answer(visible, {at: arrays[at].asnumpy() for at in plan.mutated})


def assert_close(found, expected):
    """Sums may differ in order, and 16-bit results by one rounding."""
    found = np.asarray(found)
    assert (found.shape, found.dtype.name) == (expected.shape, expected.dtype.name)
    room = {"float64": 1e-11, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}
    tolerance = room.get(expected.dtype.name, 0)
    np.testing.assert_allclose(cast(found, "f8"), cast(expected, "f8"), tolerance, tolerance)
