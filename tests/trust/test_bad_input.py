"""Whatever an op is given, it gives the reference answer, or our error with nothing written."""

import contextlib

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import nd
import opreg
import sym
from opreg.core.errors import OpregIndexError
from opreg.device.randomness import seeded
from tests.trust.buffers import UNWRITABLE, WRITABLE, Guarded
from tests.trust.calls import (
    RESHAPING,
    SAMPLES,
    SPOILERS,
    assert_close,
    calls,
    copy_of,
    listed,
    reference,
)

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore::opreg.StorageFallbackWarning"
)

LAYOUTS = st.sampled_from(WRITABLE * 3 + UNWRITABLE)


def run(name, arrays, params, **options):
    with seeded(0):
        return listed(getattr(nd.op, name)(*arrays, **params, **options))


def in_any_layout(name, draw):
    inputs, params = draw(calls(name, SPOILERS))
    buffers = [Guarded(each, draw(LAYOUTS)) for each in inputs]
    arrays = [buffer.array for buffer in buffers]
    answer = reference(name, arrays, params)
    # A call that is refused gets the outputs of the sample, where there is most to damage.
    shaped = answer or reference(name, *SAMPLES[name][0])
    outs = [Guarded(np.ones_like(each), draw(LAYOUTS)) for each in shaped.outputs]
    written = [*outs, *(buffers[at] for at in answer.states)] if answer else []

    if answer and all(buffer.array.flags.writeable for buffer in written):
        run(name, arrays, params, out=[buffer.array for buffer in outs])
        for buffer, values in zip(written, [*answer.outputs, *answer.states.values()], strict=True):
            assert_close(buffer.array, values)
            assert buffer.guards_are_intact()
        assert all(buffer.is_unchanged() for buffer in buffers if buffer not in written)
    else:
        with pytest.raises(opreg.OpregError):
            run(name, arrays, params, out=[buffer.array for buffer in outs])
        assert all(buffer.is_unchanged() for buffer in (*buffers, *outs))


def in_a_graph(name, draw):
    """An executor checks once, at binding, and may fuse the op with the copy that follows it."""
    inputs, params = draw(calls(name, SPOILERS))
    buffers = [Guarded(each, draw(LAYOUTS)) for each in inputs]
    answer = reference(name, [buffer.array for buffer in buffers], params)
    arrays = {f"input{at}": nd.from_numpy(buffer.array) for at, buffer in enumerate(buffers)}

    def forward():
        results = getattr(sym.op, name)(*map(sym.var, arrays), **params)
        graph = sym.Group([sym.identity(each) for each in results])
        with seeded(0):
            return graph.bind(opreg.cpu(), arrays).forward()

    if answer and all(buffers[at].array.flags.writeable for at in answer.states):
        for found, expected in zip(forward(), answer.outputs, strict=True):
            assert_close(found, expected)
        for at, buffer in enumerate(buffers):
            if at in answer.states:
                assert_close(buffer.array, answer.states[at])
            assert buffer.guards_are_intact() if at in answer.states else buffer.is_unchanged()
    else:
        with pytest.raises(opreg.OpregError):
            forward()
        assert all(buffer.is_unchanged() for buffer in buffers)


def with_out_over_an_input(name, draw):
    inputs, params = draw(calls(name, RESHAPING[:1]))
    answer = reference(name, inputs, params)
    if not (answer and inputs):
        return
    at, first = draw(st.integers(0, len(inputs) - 1)), answer.outputs[0]
    memory = Guarded(np.zeros(max(inputs[at].nbytes, first.nbytes) + 32, "uint8"))
    shared = np.ndarray(inputs[at].shape, inputs[at].dtype, memory.array, 16)
    shared[...] = inputs[at]
    inputs[at] = shared
    start = draw(st.sampled_from([16, 0, 8, 24, 17]))
    outs = [np.ndarray(first.shape, first.dtype, memory.array, start)]
    outs += map(np.empty_like, answer.outputs[1:])
    run(name, inputs, params, out=outs)
    for found, expected in zip(outs, answer.outputs, strict=True):
        assert_close(found, expected)
    assert memory.guards_are_intact()


def in_any_storage(name, draw):
    inputs, params = draw(calls(name, RESHAPING[:1]))
    if "lazy_update" in opreg.get_op(name).params_by_name:
        params["lazy_update"] = False
    stypes = []
    for each in inputs:
        possible = ["row_sparse"] * (each.ndim > 0) + ["default"] + ["csr"] * (each.ndim == 2)
        stypes.append(draw(st.sampled_from(possible)))
        if stypes[-1] != "default" and each is not inputs[-1]:  # The last may be a divisor.
            each[1::2] = 0
    arrays = [copy_of(each).tostype(stype) for each, stype in zip(inputs, stypes, strict=True)]
    answer = reference(name, inputs, params)
    try:
        results = run(name, arrays, params)
    except opreg.OpregError as error:
        assert not answer or "dense" in str(error) or "sparse" in str(error)
        answer = None
    else:
        for found, expected in zip(results, answer.outputs, strict=True):
            assert_close(found, expected)
    for at, array in enumerate(arrays):
        assert_close(array, answer.states.get(at, inputs[at]) if answer else inputs[at])


def and_back_again(name, draw):
    """A call that works has a gradient, even if it is empty or of an odd rank."""
    inputs, params = draw(calls(name, RESHAPING))
    answer = opreg.get_op(name).gradient and reference(name, inputs, params)
    arrays = [copy_of(each) for each in inputs]
    variables = [array for array in arrays if np.dtype(array.dtype).kind == "f"]
    if not (answer and variables):
        return
    for array in variables:
        array.attach_grad()
    with nd.autograd.record():
        results = run(name, arrays, params)
    with contextlib.suppress(OpregIndexError):  # A loss reads its labels only on the way back.
        nd.autograd.backward(results)
    for at, array in enumerate(arrays):
        if at not in answer.states:
            assert_close(array, inputs[at])


TRIALS = [in_any_layout, in_a_graph, with_out_over_an_input, in_any_storage, and_back_again]


@pytest.mark.parametrize("examples", [2, pytest.param(15, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SAMPLES)
def test_an_op_answers_or_refuses(name, examples):
    @seed(name)
    @settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def walk(data):
        for trial in TRIALS:
            trial(name, data.draw)

    walk()
