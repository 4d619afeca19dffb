"""Every built-in op has sample calls, and each of them passes check_op."""

import subprocess
import sys

import pytest

import opreg
from opreg.testing import check_op
from tests.samples import all_samples

# By definition, what these pass back is not the derivative of their output.
OWN_GRADIENT = {
    "BlockGrad",
    "LinearRegressionOutput",
    "LogisticRegressionOutput",
    "MAERegressionOutput",
    "MakeLoss",
    "SoftmaxOutput",
}
SAMPLES = all_samples()


@pytest.mark.parametrize(("name", "inputs", "params"), SAMPLES, ids=[s[0] for s in SAMPLES])
def test_sample_passes_check_op(name, inputs, params):
    op = opreg.get_op(name)
    check_op(op, inputs, skip=["gradient"] if op.name in OWN_GRADIENT else [], **params)


def test_every_built_in_op_has_a_sample():
    # Other tests register ops in this process, so a new one lists the built-in ops.
    code = "import sym, opreg; print(*opreg.list_ops())"
    names = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    sampled = {opreg.get_op(name).name for name, _, _ in SAMPLES}
    assert len(names.stdout.split()) > 100
    assert sorted(set(names.stdout.split()) - sampled) == []
