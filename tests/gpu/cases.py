"""Every kernel that the registry's traced ops generate from their sample calls."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import pytest

import opreg
from opreg.core.binding import bind
from opreg.core.dtypes import FLOAT32
from opreg.core.params import Params
from opreg.kernel.program import Kernel
from opreg.rules.update_rule import REACHES, UpdateRule
from tests.gpu.dtypes import FLOATS
from tests.samples import all_samples


class Case(NamedTuple):
    kernel: Kernel
    params: Params
    inputs: list
    """Values that suit the op, for its first operands."""

    def __repr__(self):
        operands = self.kernel.operands
        reach = operands[1].reach.value + " rows" if self.kernel.indexed else "dense"
        return f"<{self.kernel.name}, {operands[0].dtype}, {reach}>"


def cases_of(op, inputs, keywords):
    """The op's kernels on one call: a row for each float type, with a column for each driver."""
    params, _, _, inputs = bind(op, inputs, keywords, lambda x: isinstance(x, np.ndarray))
    if not isinstance(op.rule, UpdateRule):
        kernels = [[op.rule.kernel(op.name, params, len(inputs), dtype)] for dtype in FLOATS]
        return [[Case(kernel, params, inputs) for kernel in row] for row in kernels]
    others, reaches = ["default"] * (len(inputs) - 2), [None]
    reaches += [r for s, r in REACHES.items() if op.infer_storage(params, ["default", s, *others])]
    table = []
    for dtype in FLOATS:
        own = len(op.rule.present(params))
        given = [dtype, *[None] * (own - 1), *(array.dtype for array in inputs[own:])]
        dtypes, _ = op.infer_type(params, given, [None] * len(op.rule.outputs))
        kernels = [op.rule.kernel(op.name, params, dtypes, reach) for reach in reaches]
        table.append([Case(kernel, params, inputs) for kernel in kernels])
    return table


@functools.cache
def _tables():
    """The table of each sample call whose kernels no earlier one has."""
    tables = {}
    for name, inputs, keywords in all_samples():
        if opreg.get_op(name).rule is not None:
            table = cases_of(opreg.get_op(name), inputs, keywords)
            tables.setdefault(table[0][0].kernel, table)
    return list(tables.values())


def every_case():
    return [case for table in _tables() for row in table for case in row]


def rotating_cases():
    """Each op once. From one op to the next, the float types and the drivers take turns."""
    rows = [table[turn % len(table)] for turn, table in enumerate(_tables())]
    return [row[turn // len(FLOATS) % len(row)] for turn, row in enumerate(rows)]


def plain_cases(drivers=1):
    """Each op in float32, under its first drivers: dense, and then that for row_sparse."""
    return [case for table in _tables() for case in table[FLOATS.index(FLOAT32)][:drivers]]


def batches(cases, *marks, size=48):
    """The cases as parameters of a test, some at a time, named after their first and last op."""
    cases = iter(cases)
    return [
        pytest.param(batch, id=f"{batch[0].kernel.name}..{batch[-1].kernel.name}", marks=marks)
        for batch in iter(lambda: list(itertools.islice(cases, size)), [])
    ]
