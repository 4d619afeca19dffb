"""Measures opreg against the machine's limits, and against itself at other sizes."""

import ctypes
import statistics
import subprocess
import sys
import time
import tracemalloc

import numpy as np

import opreg as mx
from benchmarks import fronts
from benchmarks.contenders import inputs, with_mxnet
from benchmarks.contenders.worker import seconds_per_call
from benchmarks.workloads import LARGE, MILLION
from opreg import State, Tensor, nd, sym
from opreg.kernel import where


@mx.update_op
def adams_traffic(weight: Tensor, grad: Tensor, mean: State, var: State) -> Tensor:
    """Adam's four reads and three writes. The selection keeps the gradient's read alive."""
    mean[...], var[...] = var[...], mean[...]
    return where(grad == 0, grad, weight)


def time_ratio(first, second, rounds: int) -> float:
    """The time of first over that of second, taken in turns."""
    return statistics.median(
        seconds_per_call(first) / seconds_per_call(second) for _ in range(rounds)
    )


def _adam_arrays(size: int, state: float = 1.0):
    weight, grad = (nd.array(inputs.normal(seed, size)) for seed in (0, 1))
    return weight, grad, nd.full(size, state), nd.full(size, state)


def _adam(arrays):
    return lambda: nd.adam_update(*arrays, lr=1e-3, out=arrays[0])


def memory_limit(rounds: int):
    arrays = _adam_arrays(LARGE)
    arrays[1][:] = 1  # Both states then stay at 1, whichever way round they are.
    share = time_ratio(lambda: nd.adams_traffic(*arrays, out=arrays[0]), _adam(arrays), rounds)
    return "Adam's speed at 2^25 floats, of a kernel that only moves the same bytes", f"{share:.0%}"


def larger_table(rounds: int):
    (small, _), (large, _) = (with_mxnet.rows(mx, "adam", k * inputs.TABLE) for k in (1, 10))
    ratio = time_ratio(large, small, rounds)
    return "Time of rows-adam with a table ten times larger", f"{ratio:.2f}x"


def small_pages(rounds: int):
    what = "The same without huge pages"
    if sys.platform != "linux":
        return what, "only measured on Linux"
    small, _ = with_mxnet.rows(mx, "adam")
    control, no_huge_pages = ctypes.CDLL(None).prctl, 41  # PR_SET_THP_DISABLE
    control(no_huge_pages, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    try:
        large, _ = with_mxnet.rows(mx, "adam", 10 * inputs.TABLE)
        return what, f"{time_ratio(large, small, rounds):.2f}x"
    finally:
        control(no_huge_pages, *map(ctypes.c_ulong, (0, 0, 0, 0)))


def larger_dense_table(rounds: int):
    from benchmarks.contenders import with_layers  # It loads PyTorch, which the others do without.

    known = inputs.TABLE // 4
    small, large = (
        with_layers.dense_tables(mx.torch_optim, "opreg.torch_nn", k * known, known)[0]
        for k in (1, 10)
    )
    what = "Time of tables-dense-adamw on the same number of ids, with 2.5M rows over 250,000"
    return what, f"{time_ratio(large, small, rounds):.2f}x"


def allocation(rounds: int):
    def peak(step) -> int:
        for _ in range(3):  # The first compiles, and the second prepares the call.
            step()
        tracemalloc.start()
        step()
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    steps = [_adam(_adam_arrays(MILLION)), _adam(_adam_arrays(LARGE))]
    steps += [with_mxnet.rows(mx, "adam", rows)[0] for rows in (inputs.TABLE // 10, inputs.TABLE)]
    what = "Bytes allocated by a step of Adam: 2^20 and 2^25 floats; rows of 100k and 1M"
    return what, "{:,} and {:,}; {:,} and {:,}".format(*map(peak, steps))


def decayed_states(rounds: int):
    idle, busy = _adam_arrays(MILLION // 32, state=1e-37), _adam_arrays(MILLION // 32)
    idle[1][:] = 0
    for _ in range(5000):  # Long enough for both states to sink below the normal numbers.
        _adam(idle)()
    ratio = time_ratio(_adam(idle), _adam(busy), rounds)
    return "Time of Adam once its states have decayed away under zero gradients", f"{ratio:.2f}x"


def other_fronts(rounds: int):
    steps = [make() for make in (fronts.graph, *fronts.BESIDE_GRAPH.values())]
    for step in steps * 4:  # The first few compile, and prepare the call.
        step()
    what = f"Time of Adam on 300 arrays, over a bound graph's: {', '.join(fronts.BESIDE_GRAPH)}"
    return what, ", ".join(f"{time_ratio(step, steps[0], rounds):.1f}x" for step in steps[1:])


def fused_chain(rounds: int):
    def chain(module, x, y):
        return module.sqrt(module.abs(module.tanh(x * y + 0.5) * 3 - y) + 1) / 2 + x

    x, y = (inputs.normal(seed, 4 * MILLION) for seed in (0, 1))
    executor = chain(sym, sym.var("x"), sym.var("y")).bind(mx.cpu(), [nd.array(x), nd.array(y)])
    np.testing.assert_allclose(executor.forward()[0].asnumpy(), chain(np, x, y), atol=1e-5)
    ratio = time_ratio(lambda: chain(np, x, y), executor.forward, rounds)
    return "Speed of ten bound elementwise ops on 2^22 floats, over NumPy's", f"{ratio:.1f}x"


def long_graph(rounds: int):
    def seconds(length: int) -> float:
        start, value = time.perf_counter(), sym.var("x")
        for _ in range(length):
            value = value + 1
        sym.load_json(value.tojson()).simple_bind(mx.cpu(), "null", x=(2,)).forward()
        return time.perf_counter() - start

    what = "Composing, saving, loading, binding and running 10,000 and 100,000 nodes"
    return what, f"{seconds(10_000):.1f} s and {seconds(100_000):.1f} s"


def start_up(rounds: int):
    code = (
        "import nd; w, g, m, v = (nd.ones(256) for _ in 'wgmv'); nd.adam_update(w, g, m, v, lr=1)"
    )
    seconds = seconds_per_call(lambda: subprocess.run([sys.executable, "-c", code], check=True))
    return "From starting Python to the first compiled update", f"{seconds:.2f} s"


MEASURES = (
    memory_limit,
    larger_table,
    small_pages,
    larger_dense_table,
    allocation,
    decayed_states,
    other_fronts,
    fused_chain,
    long_graph,
    start_up,
)
