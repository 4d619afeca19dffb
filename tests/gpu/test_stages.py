"""Rules with reductions give on the GPU what they give on the CPU, and never wait for it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nd
import opreg
from nd.runtime.invoke import function_of
from operators.optimizers.muon import muon
from opreg.core.dtypes import FLOAT32
from opreg.device.context import CPU, moved
from opreg.kernel.cuda import source_of
from opreg.kernel.cuda.launching import span_summer
from opreg.kernel.folds import fold, folding_kernel
from opreg.kernel.program import Operand, Reach
from opreg.rules.update import op_of
from opreg.storage import Dense
from tests.gpu.programs import program_of
from tests.gpu.test_nvrtc import compiled
from tests.opreg.rules.whole import STATES, everything, products, stack, stacked_products


def results(rule, shapes, ctx, **keywords):
    arrays = [
        nd.array(np.random.default_rng(at).normal(size=s), ctx) for at, s in enumerate(shapes)
    ]
    function = function_of(op_of(rule))
    return lambda: [function(*arrays, **keywords), *arrays[2:]]


@pytest.mark.parametrize(
    ("rule", "shapes", "keywords"),
    [
        *((everything, [s, s, *STATES(s)], {"lr": 0.1}) for s in [(5, 3), (70, 40), (37, 131)]),
        (everything, [(530, 3), (530, 3), *STATES((530, 3))], {"lr": 0.1}),
        (everything, [(3, 700), (3, 700), *STATES((3, 700))], {"lr": 0.1}),
        (stack, [(3, 4, 8), (3, 4, 8), (3, 4, 1), (3, 1, 8)], {}),
        *((products, [s] * 3, {"lr": 0.5}) for s in [(5, 3), (19, 37)]),
        (stacked_products, [(2, 4, 5)] * 2, {}),
        *(
            ("lamb_update", [(n,)] * 2 + [(n,)] * 2, {"lr": 0.1, "t": 900, "wd": 0.1, "beta2": 0})
            for n in (5, 9001)
        ),
    ],
)
def test_reductions(rule, shapes, keywords, gpu):
    ours, theirs = (results(rule, shapes, ctx, **keywords)() for ctx in (gpu, opreg.cpu()))
    for found, expected in zip(ours, theirs, strict=True):
        assert_allclose(found.asnumpy(), expected.asnumpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("reduction", "shape", "oracle", "levels"),
    [
        ("row_sum", (40_001,), np.sum, 2),
        ("row_max", (40_001,), np.max, 2),
        ("column_sum", (1100, 5), np.sum, 3),
    ],
)
def test_many_parts_are_folded_as_a_tree(reduction, shape, oracle, levels, gpu):
    parts = -np.random.default_rng(0).uniform(1, 2, shape)
    total = Dense(moved(np.zeros(shape[1:] or 1), gpu))
    launches = fold(reduction, Dense(moved(parts, gpu)), total)
    for launch in launches:
        launch()
    assert len(launches) == levels
    assert_allclose(moved(total.array, CPU), oracle(parts, axis=0), rtol=1e-12)


def test_muon_multiplies_in_bfloat16_and_does_not_wait(gpu, record):
    steps = []
    for ctx in (opreg.cpu(), gpu):
        weight = nd.zeros((12, 7), ctx)
        weight.grad = nd.array(np.random.default_rng(0).normal(size=(12, 7)), ctx)
        record.waits.clear()
        nd.optim.Muon([weight], lr=1).step()
        assert not record.waits
        steps.append(weight.asnumpy())
    assert np.linalg.norm(steps[1] - steps[0]) < 0.03 * np.linalg.norm(steps[0])


@pytest.mark.parametrize("rule", [everything, products], ids=["reductions", "products"])
def test_check_op_compares_the_gpu_with_numpy(rule, gpu, record):
    with gpu:
        opreg.testing.check_op(rule, lr=0.5)
    assert record.launches


def test_no_reduction_waits(gpu, record):
    step = results(everything, [(5, 3), (5, 3), *STATES((5, 3))], gpu, lr=0.1)
    record.waits.clear()
    step()
    assert record.launches
    assert not record.waits


def test_nvrtc_compiles_every_kind_of_stage():
    op = everything.op
    kernels = [s.kernel for s in op.rule.stages(op.name, op.parse({"lr": 1}), [FLOAT32] * 6, None)]
    for op, keywords in [(products.op, {"lr": 1}), (muon().op, muon().keywords(1))]:
        kernels += [
            s.kernel for s in op.rule.stages(op.name, op.parse(keywords), [FLOAT32] * 3, None)
        ]
    kernels += [folding_kernel(name, FLOAT32) for name in ("row_sum", "row_max", "column_sum")]
    kernels.append(span_summer(FLOAT32, Operand(FLOAT32, reach=Reach.SUMMED)).kernel)
    ptx, _ = compiled(program_of(list(map(source_of, kernels))), "compute_80")
    assert ptx.count(".entry") == len(kernels)
