"""Unregistered rules that, between them, use all that a kernel can be asked to do."""

import functools

import numpy as np

import opreg
from opreg import Rate, RowState, State, Tensor
from opreg.core.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64
from opreg.core.params import FROM_INPUT
from opreg.kernel import row_mean, row_sum, sqrt
from opreg.kernel.program import Reach
from opreg.kernel.rows import gathering_kernel, pooling_kernel
from opreg.rules import variants
from opreg.rules.update import record_of
from tests.gpu.cases import Case, cases_of
from tests.gpu.dtypes import BFLOAT16


def _row_wise(weight: Tensor, grad: Tensor, history: RowState, trace: State, *, lr: Rate):
    """Two sums, the second of which needs the first."""
    history += row_mean(grad * grad)
    step = grad / (sqrt(history) + 1)
    trace[...] = row_sum(step * step)
    return weight + (1 - lr) * step


ROW_WISE = record_of(_row_wise, "row_wise", lazy_rows=True)


def _values(count):
    return list(np.random.default_rng(0).uniform(0.5, 2, (count, 97)).astype("float32"))


def _adam(dtypes, reach=None, lr=0.1, keywords=(), variant=lambda op: op):
    op = variant(opreg.get_op("adam_update"))
    params = op.parse({"lr": lr, "wd": 0.01, **dict(keywords)})
    return Case(op.rule.kernel(op.name, params, dtypes, reach), params, _values(len(dtypes)))


@functools.cache
def driver_cases():
    plain = opreg.get_op("signum_update")
    tables = [
        cases_of(ROW_WISE, _values(4), {"lr": 0.25}),
        cases_of(plain, _values(3), {"lr": 0.25, "momentum": 0.5, "wd": 0.125}),
    ]
    cases = [case for table in tables for row in table for case in row]
    seeded = {"seed": 2**32 - 5}
    for half in (FLOAT16, BFLOAT16):
        cases += [
            _adam([half, half, FLOAT32, FLOAT32, FLOAT32], variant=variants.with_master),
            _adam([half] * 4, keywords=seeded, variant=variants.rounding_stochastically),
            _adam(
                [half] * 4, Reach.DIRECT, keywords=seeded, variant=variants.rounding_stochastically
            ),
            _adam([FLOAT32, FLOAT32, half, half], variant=variants.with_wide_states),
        ]
    for rate in (FLOAT32, FLOAT64, FLOAT16, BFLOAT16, INT64, np.dtype("uint8")):
        cases.append(_adam([*[FLOAT32] * 4, rate], lr=FROM_INPUT))
    cases.append(_adam([*[FLOAT64] * 4, FLOAT32], Reach.SUMMED, lr=FROM_INPUT))
    for dtype in (FLOAT32, FLOAT64, FLOAT16, BFLOAT16):
        kernels = [pooling_kernel(dtype, option, option) for option in (False, True)]
        for kernel in (gathering_kernel(dtype), *kernels):
            cases.append(Case(kernel, plain.parse({"lr": 0}), _values(1)))
    return cases
