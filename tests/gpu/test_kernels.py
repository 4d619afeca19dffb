"""The CUDA source, run by the real launch code, against the NumPy back end."""

import array
import dataclasses

import numpy as np
import pytest

import opreg
from opreg.core.dtypes import FLOAT16, FLOAT32, FLOAT64, widened
from opreg.device.context import CPU, activated, array_module, moved
from opreg.kernel import arrays, cuda
from opreg.kernel.cuda import source_of, tasks
from opreg.kernel.expression import Level
from opreg.kernel.primitives import PRIMITIVES
from opreg.kernel.program import Kernel, Launch, Operand, Reach, load
from opreg.kernel.tracer import Tensor, as_expression
from opreg.storage import Dense, RowGroups, group_rows
from tests.gpu.cases import Case, batches, every_case, rotating_cases
from tests.gpu.dtypes import BFLOAT16, FLOATS
from tests.gpu.rules import driver_cases

INEXACT = {name for name, row in PRIMITIVES.items() if row.llvm.startswith("libm")} | {"row_sum"}
MARGIN = 16  # elements around each operand, which must not change
TABLE_ROWS, IDS = 11, [7, 2, 9, 2, 0, 10, 7, 2]


class Run:
    """One case's operands on one device, and the launch over them."""

    def __init__(self, case, ctx, width, shifted=(), ids=IDS, table_rows=TABLE_ROWS):
        kernel, ids = case.kernel, np.array(ids, "int64")
        groups = group_rows(ids, table_rows)
        count = groups.rows.spec.size if kernel.by_rows else 1
        self.buffers, operands = [], []
        for at, operand in enumerate(kernel.operands):
            rows = {Reach.DIRECT: count, Reach.INDEXED: table_rows}.get(operand.reach, len(ids))
            shape = {Level.UNIFORM: (1,), Level.ROW: (rows,)}.get(operand.level, (rows, width))
            values = case.inputs[at] if at < len(case.inputs) else np.float32(3)
            start, size = MARGIN + (at in shifted), np.prod(shape)
            host = np.full(size + 2 * MARGIN + 1, 5, operand.dtype)
            host[start : start + size] = np.resize(values, size)
            self.buffers.append(moved(host, ctx))
            operands.append(Dense(self.buffers[-1][start : start + size].reshape(shape)))
        groups = RowGroups(*(Dense(moved(part.array, ctx)) for part in groups[:3]))
        executable = (arrays if ctx is CPU else cuda).compile_kernel(kernel)
        extent = (count, width) if kernel.by_rows else (width, 1)
        indexes = [groups.rows] * len(kernel.indexed)
        self.launch = Launch(executable, operands, case.params.scalars, *extent, indexes, groups)

    def results(self):
        return [moved(buffer, CPU) for buffer in self.buffers]


def assert_same(case, found, expected):
    """To the last bit, unless the kernel sums a row or calls the mathematical library."""
    inexact = any(node.name in INEXACT for node in case.kernel.nodes)
    inexact |= any(operand.reach is Reach.SUMMED for operand in case.kernel.operands)
    for ours, theirs in zip(found, expected, strict=True):
        slack = {FLOAT64: 1e-13, FLOAT16: 2**-10, BFLOAT16: 2**-7}.get(ours.dtype, 1e-5) * inexact
        ours, theirs = ours.astype("float64"), theirs.astype("float64")
        np.testing.assert_allclose(ours, theirs, rtol=slack, atol=slack, err_msg=repr(case))


def compare(case, gpu, width, **layout):
    runs = [Run(case, ctx, width, **layout) for ctx in (gpu, CPU)]
    for run in runs:
        run.launch()
    assert_same(case, *(run.results() for run in runs))


@pytest.mark.parametrize(
    "cases",
    batches(rotating_cases()) + batches(every_case(), pytest.mark.slow),
)
def test_every_op(cases, gpu, compile_ahead):
    compile_ahead(source_of(case.kernel) for case in cases)
    for case in cases:
        for width, shifted in [(0, ()), (24, ()), (27, ()), (24, (1,))]:
            compare(case, gpu, width, shifted=shifted)


@pytest.mark.parametrize("cases", batches(driver_cases(), size=16))
def test_tails_unaligned_views_and_empty_arrays(cases, gpu, compile_ahead):
    compile_ahead(source_of(case.kernel) for case in cases)
    for case in cases:
        for width in (0, 1, 8, 9, 40, 1031):
            compare(case, gpu, width)
        for at in range(len(case.kernel.operands)):
            compare(case, gpu, 16, shifted=(at,))
        compare(case, gpu, 8, ids=[])


@pytest.mark.parametrize("number", [0, 3, 16, 18])
def test_a_grid_smaller_than_the_work_strides_over_it(number, gpu, monkeypatch):
    monkeypatch.setattr(tasks, "MAX_BLOCKS", 2)
    case, ids = driver_cases()[number], np.random.default_rng(0).integers(0, 90, 200)
    compare(case, gpu, 5003, ids=ids[:3], table_rows=90)
    compare(case, gpu, 132, ids=ids, table_rows=90)


def summing_cases():
    cases = driver_cases()
    return [c for c in cases if any(each.reach is Reach.SUMMED for each in c.kernel.operands)]


@pytest.mark.parametrize("width", [3, 8])
def test_long_runs_of_one_id_are_summed_in_spans(width, gpu, compile_ahead):
    """Runs start on a span and off one, and fill none, one or many. Small integers add exactly."""
    ids = np.random.default_rng(0).permutation(np.repeat(range(7), [32, 700, 31, 1, 64, 63, 300]))
    compile_ahead(source_of(case.kernel) for case in summing_cases())
    for case in summing_cases():
        inputs = [np.arange(at, at + 97, dtype="float32") % 5 for at in range(len(case.inputs))]
        compare(case._replace(inputs=inputs), gpu, width, ids=ids)


def test_a_hot_row_is_shared_among_many_threads(gpu, record):
    case = summing_cases()[-1]
    Run(case, gpu, 64, ids=[3] * 100_000).launch()
    spans, rows = record.launches
    assert (spans.name, rows.blocks) == ("opreg_sum_spans_kernel", 1)
    assert spans.blocks > 10
    assert not record.waits


@pytest.mark.parametrize(("width", "blocks"), [(512, 1), (516, 5), (4099, 5)])
def test_a_wide_row_that_is_reduced_gets_a_whole_block(width, blocks, gpu, record):
    compare(driver_cases()[0], gpu, width)
    assert [launch.blocks for launch in record.launches] == [blocks]


def unary_case(rule, dtype, values, stored=None):
    operands = (Operand(dtype), Operand(stored or dtype))
    result = as_expression(rule(Tensor(load(0, operands[0]))))
    kernel = Kernel("unary", operands, ((1, result),), widened(dtype))
    return Case(kernel, opreg.get_op("signsgd_update").parse({"lr": 0}), [values])


def arithmetic(x):
    kernel = opreg.kernel
    rounded = kernel.ceil(x) + kernel.floor(x) + kernel.trunc(x)
    scaled = kernel.where(x <= 0, -x * 3 - x, kernel.sqrt(x) * x / 7 + x)
    return kernel.where((x == 0) | (x == np.inf), np.nan, scaled) + kernel.sign(rounded) * abs(x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values_and_subnormals(dtype, gpu):
    sizes = [0, 1e-320, 1e-44, 1e-39, 6e-8, 3e-5, 0.5, 2.5, 65504, 3e38, np.inf, np.nan]
    with np.errstate(over="ignore"):
        values = np.array([*sizes, *np.negative(sizes)]).astype(dtype)
    compare(unary_case(arithmetic, dtype, values), gpu, len(values))


@pytest.mark.parametrize("half", [FLOAT16, BFLOAT16])
def test_all_16_bit_values_are_read_and_ties_round_to_even(half, gpu):
    with np.errstate(all="ignore"):
        values = np.arange(2**16, dtype="uint16").view(half)
        compare(unary_case(lambda x: x, half, values, FLOAT32), gpu, len(values))
        ties = values[:-1].astype("float32") / 2 + values[1:].astype("float32") / 2
        compare(unary_case(lambda x: x, FLOAT32, ties, half), gpu, len(ties))


@pytest.mark.parametrize("number", [1, 17])
@pytest.mark.parametrize("row", [-1, TABLE_ROWS, 2**32 + 1, -(2**63)])
def test_a_row_out_of_bounds_is_skipped(number, row, gpu):
    case = driver_cases()[number]
    ours, theirs = Run(case, gpu, 8, ids=[1, 4, 6]), Run(case, CPU, 8, ids=[1, 4, 6])
    indexes = [Dense(moved(np.array([1, 4, row]), gpu))] * len(case.kernel.indexed)
    dataclasses.replace(ours.launch, indexes=indexes)()
    dataclasses.replace(theirs.launch, count=2)()
    assert_same(case, ours.results(), theirs.results())


def test_a_row_beyond_32_bits_is_reached(gpu):
    """The table is real only where the kernel should go; the rest is a stride of zero."""
    case, row, width = driver_cases()[17], 20_000_000, 128
    ours, theirs = (Run(case, ctx, width, ids=[0], table_rows=1) for ctx in (gpu, CPU))
    for at in case.kernel.indexed:
        table = ours.launch.operands[at]
        table.address -= row * width * table.spec.dtype.itemsize
        table.spec = table.spec.but(shape=(row + 1, width))
    ours.launch.indexes = [Dense(moved(np.array([row]), gpu))] * len(case.kernel.indexed)
    ours.launch()
    theirs.launch()
    assert_same(case, ours.results(), theirs.results())


def together(launches):
    return launches[0].executable.batch(launches).run


def many_runs(ctx):
    """70 launches of one kernel and 3 of another, each with numbers of its own."""
    dense, rows = driver_cases()[16], driver_cases()[3]
    runs = [(dense, Run(dense, ctx, 37 * n, shifted=[n % 9])) for n in range(71)]
    runs += [(rows, Run(rows, ctx, width)) for width in (4, 70, 9)]
    shared = runs[0][1].launch.executable, runs[-1][1].launch.executable
    for number, (case, run) in enumerate(runs):
        run.launch.executable = shared[case is rows]
        run.launch.scalars = array.array("d", [1 / (number + 2), *case.params.scalars[1:]])
    return runs


def test_together_reads_each_launchs_numbers_at_each_run(gpu):
    both = [many_runs(ctx) for ctx in (gpu, CPU)]
    for runs in both:
        step = together([run.launch for _, run in runs])
        step()
        runs[5][1].launch.scalars[0] = 0.75
        step()
    for (case, ours), (_, theirs) in zip(*both, strict=True):
        assert_same(case, ours.results(), theirs.results())


def test_together_takes_few_launches_and_never_waits(gpu, record):
    launches = [run.launch for _, run in many_runs(gpu)]
    together(launches)()
    assert len(record.launches) == -(-70 // launches[0].executable.layout.capacity) + 1 <= 4
    assert not record.waits


def test_work_goes_on_the_arrays_device_and_its_current_stream(gpu, record):
    launch = Run(driver_cases()[16], gpu, 8).launch
    with activated(gpu), array_module(gpu).cuda.Stream() as stream, activated(opreg.gpu(0)):
        launch()
    assert [(each.device, each.stream) for each in record.launches] == [(gpu.device_id, stream)]


def test_a_kernel_with_too_many_operands_for_one_launch_still_runs(gpu):
    operands = (Operand(FLOAT32),) * 601
    total = sum(Tensor(load(at, operands[at])) for at in range(600))
    kernel = Kernel("long_sum", operands, ((600, total.expression),), FLOAT32)
    compare(driver_cases()[16]._replace(kernel=kernel), gpu, 5)
